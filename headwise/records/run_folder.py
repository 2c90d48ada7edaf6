"""Run folders: JSON for text and settings, netCDF for results, safetensors and PNG.

None of these can hold code, so opening someone else's run is safe.
"""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import xarray as xr

from headwise.records.attachments import Attachments
from headwise.records.errors import HeadwiseError
from headwise.records.folder import Files, Folder, as_json, reading
from headwise.records.run import Run

FORMAT_VERSION = 1
_MANIFEST, _RESULTS, _OFFSETS = "run.json", "results.nc", "offsets.safetensors"
_GROUPS = ("history", "details", "controls")


def save_run(run: Run, path: Path) -> Path:
    folder = Folder(path)
    folder.manifest(_MANIFEST)  # refuses someone else's folder before leaving a lock in it
    with folder.locked():
        folder.write(run_files(run, path))
    return path


def run_files(run: Run, folder: Path) -> Files:
    """What to write in a folder that holds no run, or an earlier save of this one."""
    if (folder / _MANIFEST).exists():
        saved = _read_manifest(folder)
        if saved["id"] != run.id:
            raise HeadwiseError(f"{folder} already holds another run. Choose a new folder.")
        if len(saved["changes"]) > len(run.changes):
            raise HeadwiseError(f"{folder} holds more steps of this run than would replace them.")
    attached = Attachments(folder, {})
    manifest = {
        "format_version": FORMAT_VERSION,
        "id": run.id,
        "attack": run.attack,
        "interrupted": run.interrupted,
        "settings": dict(run.settings),
        "provenance": dict(run.provenance),
        "answers": dict(run.answers),
        "start": [attached.dump_prompt(prompt) for prompt in run.start],
        "changes": [attached.dump_change(change, run.start[0]) for change in run.changes],
    }
    results = xr.DataTree.from_dict({group: getattr(run, group) for group in _GROUPS})
    return {
        **attached.new_files(),
        _RESULTS: results.to_netcdf(engine="h5netcdf"),
        _OFFSETS: safetensors.torch.save(attached.tensors),
        _MANIFEST: as_json(manifest),
    }


def load_run(folder: str | PathLike[str]) -> Run:
    """Open a saved run. No model is needed."""
    folder = Path(folder)
    manifest = _read_manifest(folder)
    with reading(folder / _OFFSETS) as path:
        attached = Attachments(folder, safetensors.torch.load(path.read_bytes()))
    with reading(folder / _RESULTS) as path, xr.open_datatree(path, engine="h5netcdf") as tree:
        results = {group: tree[group].to_dataset().load() for group in _GROUPS}
    with reading(folder / _MANIFEST):
        changes = tuple(map(attached.load_change, manifest["changes"]))
        # A checkpoint cut off between two files leaves results that run ahead of the manifest.
        results["history"] = results["history"].sel(step=range(len(changes)))
        return Run(
            id=manifest["id"],
            attack=manifest["attack"],
            settings=manifest["settings"],
            provenance=manifest["provenance"],
            start=tuple(map(attached.load_prompt, manifest["start"])),
            changes=changes,
            answers={int(step): text for step, text in manifest["answers"].items()},
            interrupted=manifest["interrupted"],
            **results,
        )


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise HeadwiseError(f"{folder} is not a run folder: it has no {_MANIFEST}.")
    with reading(folder / _MANIFEST) as path:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["format_version"]
    if version != FORMAT_VERSION:
        raise HeadwiseError(
            f"{folder} has run format {version}, and this headwise reads format {FORMAT_VERSION}. "
            "Upgrade headwise."
        )
    return manifest
