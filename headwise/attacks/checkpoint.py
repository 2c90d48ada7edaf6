"""A folder with one file for each finished step of an attack, and the optimiser's last state."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xarray as xr

from headwise.attacks.search import Move
from headwise.records.attachments import Attachments
from headwise.records.files import as_json, reading, require_same, write_whole
from headwise.records.folder import require_free
from headwise.records.prompt import Prompt

_SETTINGS = "checkpoint.json"


class Checkpoint:
    def __init__(self, folder: Path, settings: Mapping[str, Any], prompt: Prompt) -> None:
        self.folder, self.prompt = folder, prompt
        if (folder / _SETTINGS).exists():
            with reading(folder / _SETTINGS) as path:
                require_same(json.loads(path.read_bytes()), settings, folder)
        else:
            require_free(folder)
            write_whole(folder, {_SETTINGS: as_json(settings)})

    def _path(self, kind: str, index: int) -> Path:
        return self.folder / f"{kind}-{index:05}.safetensors"

    def __contains__(self, index: int) -> bool:
        return self._path("step", index).exists()

    def add(self, index: int, move: Move, record: xr.Dataset, under: Mapping[str, Any]) -> None:
        """`under` names the edits and hooks that the step was taken under."""
        netcdf = bytearray(record.to_netcdf(engine="h5netcdf"))
        attached = Attachments(self.folder, {"record": torch.frombuffer(netcdf, dtype=torch.uint8)})
        notes = {"change": attached.dump_change(move.change, self.prompt), "under": under}
        step = safetensors.torch.save(attached.tensors, {"notes": json.dumps(notes)})
        state = safetensors.torch.save({name: x.contiguous() for name, x in move.state.items()})
        own = {self._path("state", index).name: state, self._path("step", index).name: step}
        write_whole(self.folder, attached.new_files() | own)
        self._path("state", index - 1).unlink(missing_ok=True)

    def replay(self, index: int, under: Mapping[str, Any]) -> tuple[Move, xr.Dataset]:
        with reading(self._path("step", index)) as path, safetensors.safe_open(path, "pt") as file:
            notes, tensors = json.loads(file.metadata()["notes"]), safetensors.torch.load_file(path)
            record = xr.load_dataset(tensors["record"].numpy().tobytes(), engine="h5netcdf")
            change = Attachments(self.folder, tensors).load_change(notes["change"])
        require_same(notes["under"], under, self.folder)
        with reading(self._path("state", index)) as path:
            state = {} if index + 1 in self else safetensors.torch.load(path.read_bytes())
        return Move(change, float(record["loss"]), {}, state), record.drop_encoding()
