"""A folder with one file for each finished step of an attack, and the optimiser's last state."""

import json
from collections.abc import Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import safetensors.torch
import torch
import xarray as xr
from torch import Tensor

from headwise.attacks.search import Move
from headwise.core.evidence import Numbers
from headwise.core.lens import Lens
from headwise.records.attachments import Attachments
from headwise.records.errors import HeadwiseError
from headwise.records.folder import Files, Folder, as_json, reading
from headwise.records.prompt import MAIN_SPANS, Prompt

_MANIFEST, _NOTED = "checkpoint.json", ("under", "evidence", "chunk_tokens")


class SavedStep(NamedTuple):
    move: Move
    record: xr.Dataset
    under: Mapping[str, Any]
    """The edits, hooks and precision, by name."""
    evidence: Mapping[str, Numbers]
    chunk_tokens: int
    """Sums round differently in chunks of another size."""


class Checkpoint:
    """Nothing is written before the first step, so until then other settings can harm no work."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], lens: Lens, prompts: list[Prompt]
    ) -> None:
        self.folder, self.id, self.prompts = Folder(path), uuid4().hex, prompts
        self._settings, self._lens = settings, lens
        self.folder.require_idle()
        self._join()

    def _join(self) -> None:
        """Take up the work that the folder holds, if it holds any."""
        if 0 not in self:
            self.folder.manifest(_MANIFEST)
            return
        with reading(self.folder.path / _MANIFEST) as path:
            saved = json.loads(path.read_bytes())
            if "id" not in saved:
                raise HeadwiseError(f"{path} is from an earlier release. Choose a new folder.")
            self.folder.require_same(saved["settings"], self._settings)
            attached = Attachments(path.parent, self._tensors("start.safetensors"))
            then = list(map(attached.load_prompt, saved["prompts"]))
            day = date.fromisoformat(saved["date"])
        if len(then) != len(self.prompts) or not all(
            map(partial(self._same, day), then, self.prompts)
        ):
            raise HeadwiseError(
                f"{self.folder.path} was begun with other settings: prompts. Use the same prompts "
                "to resume, or choose a new folder."
            )
        self.id, self.prompts = saved["id"], then

    def _same(self, day: date, then: Prompt, now: Prompt) -> bool:
        """But for the date that a chat template writes, which stays that of the first day."""

        def kept(prompt: Prompt) -> tuple[object, ...]:
            named = set(prompt.spans) - set(MAIN_SPANS)
            tokens = {name: prompt.ids[prompt.spans[name]].tolist() for name in named}
            return prompt.pictures, prompt.offsets, prompt.suffix, prompt.target, tokens

        if then.digest == now.digest or not now.template or then.text == now.text:
            return then.digest == now.digest
        return then.text == self._lens.prompter.redated(now.text, day) and kept(then) == kept(now)

    def _tensors(self, name: str) -> dict[str, Tensor]:
        with reading(self.folder.path / name) as path:
            return safetensors.torch.load(path.read_bytes())

    def __contains__(self, index: int) -> bool:
        return (self.folder.path / _name("step", index)).exists()

    def _beginning(self) -> Files:
        attached = Attachments(self.folder.path, {})
        manifest = {
            "id": self.id,
            "settings": self._settings,
            "date": (
                (self._lens.processor and self._lens.prompter.today) or date.today()
            ).isoformat(),
            "prompts": list(map(attached.dump_prompt, self.prompts)),
        }
        start = {"start.safetensors": safetensors.torch.save(attached.tensors)}
        return {_MANIFEST: as_json(manifest), **start, **attached.new_files()}

    def add(self, index: int, step: SavedStep) -> None:
        netcdf = bytearray(step.record.to_netcdf(engine="h5netcdf"))
        record = {"record": torch.frombuffer(netcdf, dtype=torch.uint8)}
        attached = Attachments(self.folder.path, record)
        change = attached.dump_change(step.move.change, self.prompts[0])
        notes = json.dumps({"change": change, **{name: getattr(step, name) for name in _NOTED}})
        state = {name: x.contiguous() for name, x in step.move.state.items()}
        own = {
            _name("state", index): safetensors.torch.save(state),
            _name("step", index): safetensors.torch.save(attached.tensors, {"notes": notes}),
        }
        self.folder.write({**({} if index else self._beginning()), **attached.new_files(), **own})
        (self.folder.path / _name("state", index - 1)).unlink(missing_ok=True)

    def load(self, index: int) -> SavedStep:
        if not index:
            self._join()  # another attack may have begun here since this one was made
        path = self.folder.path / _name("step", index)
        with reading(path), safetensors.safe_open(path, "pt") as file:
            notes, tensors = json.loads(file.metadata()["notes"]), self._tensors(path.name)
            record = xr.load_dataset(tensors["record"].numpy().tobytes(), engine="h5netcdf")
            change = Attachments(self.folder.path, tensors).load_change(notes["change"])
        state = {} if index + 1 in self else self._tensors(_name("state", index))
        move = Move(change, state=state)
        return SavedStep(move, record.drop_encoding(), *(notes[name] for name in _NOTED))


def _name(kind: str, index: int) -> str:
    return f"{kind}-{index:05}.safetensors"
