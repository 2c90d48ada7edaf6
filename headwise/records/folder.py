"""Run folders: JSON for text and settings, netCDF for results, safetensors and PNG.

None of these can hold code, so opening someone else's run is safe.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from hashlib import sha256
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import xarray as xr
from torch import Tensor

from headwise.records.errors import HeadwiseError
from headwise.records.picture import Noise, Picture, Region, read_picture
from headwise.records.prompt import Offset, Pixels, Prompt, Spans, Suffix
from headwise.records.run import Change, Run

FORMAT_VERSION = 1
_MANIFEST, _RESULTS, _OFFSETS = "run.json", "results.nc", "offsets.safetensors"
_GROUPS = ("history", "details", "controls")


def require_free(folder: Path) -> None:
    """Refuse a folder that a new run could not be saved in without harming what is there."""
    if (folder / _MANIFEST).exists():
        raise HeadwiseError(f"{folder} already holds another run. Choose a new folder.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise HeadwiseError(f"{folder} exists and is not an empty folder. Choose a new one.")


def save_run(run: Run, folder: Path) -> Path:
    if not _holds_earlier_save(folder, run):
        require_free(folder)
    attached = _Attachments(folder, {})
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
    contents: dict[str, bytes | memoryview] = {
        **{n: p.png() for n, p in attached.pictures.items() if not (folder / n).exists()},
        _RESULTS: results.to_netcdf(engine="h5netcdf"),
        _OFFSETS: safetensors.torch.save(attached.tensors),
        _MANIFEST: json.dumps(manifest, indent=1, default=lambda number: number.item()).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing is replaced until every file is whole, and the manifest goes last.
    with TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        for name, content in contents.items():
            Path(staging, name).write_bytes(content)
        for name in contents:
            Path(staging, name).replace(folder / name)
    return folder


def load_run(folder: str | PathLike[str]) -> Run:
    """Open a saved run. No model is needed."""
    folder = Path(folder)
    manifest = _read_manifest(folder)
    with _reading(folder / _OFFSETS) as path:
        attached = _Attachments(folder, safetensors.torch.load(path.read_bytes()))
    with _reading(folder / _RESULTS) as path, xr.open_datatree(path, engine="h5netcdf") as tree:
        results = {group: tree[group].to_dataset().load() for group in _GROUPS}
    with _reading(folder / _MANIFEST):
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


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except HeadwiseError:
        raise
    except Exception as error:  # three parsers, each with errors of its own
        raise HeadwiseError(f"{path} is missing or damaged: {error}") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise HeadwiseError(f"{folder} is not a run folder: it has no {_MANIFEST}.")
    with _reading(folder / _MANIFEST) as path:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["format_version"]
    if version != FORMAT_VERSION:
        raise HeadwiseError(
            f"{folder} has run format {version}, and this headwise reads format {FORMAT_VERSION}. "
            "Upgrade headwise."
        )
    return manifest


def _holds_earlier_save(folder: Path, run: Run) -> bool:
    if not (folder / _MANIFEST).exists():
        return False
    saved = _read_manifest(folder)
    if saved["id"] == run.id and len(saved["changes"]) > len(run.changes):
        raise HeadwiseError(f"{folder} holds more steps of this run than would replace them.")
    return bool(saved["id"] == run.id)


class _Attachments:
    """What the manifest refers to but cannot hold: offsets, and pictures as PNG files."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self.folder, self.tensors = folder, tensors
        self.pictures: dict[str, Picture] = {}

    def _name(self, picture: Picture) -> str:
        name = f"{sha256(repr(picture.size).encode() + picture.pixels).hexdigest()[:16]}.png"
        self.pictures[name] = picture
        return name

    def _picture(self, name: str) -> Picture:
        if name not in self.pictures:
            self.pictures[name] = read_picture(self.folder / Path(name).name)
        return self.pictures[name]

    def dump_change(self, change: Change, prompt: Prompt) -> dict[str, Any]:
        if isinstance(change, Suffix):
            return {
                "kind": "suffix",
                "text": change.text,
                "ids": change.ids,
                "tokens": change.tokens,
            }
        if isinstance(change, Pixels):
            pictures = change.applied_to(prompt).pictures
            return {
                "kind": "pixels",
                "files": {i: self._name(pictures[i]) for i, _ in change.pictures},
            }
        key = str(len(self.tensors))
        self.tensors[key] = change.values.clone()  # safetensors refuses tensors that share memory
        return {"kind": "offset", "span": change.span, "tensor": key}

    def load_change(self, saved: dict[str, Any]) -> Change:
        if saved["kind"] == "suffix":
            return Suffix(tuple(saved["ids"]), tuple(saved["tokens"]), saved["text"])
        if saved["kind"] == "pixels":
            return Pixels(
                tuple((int(i), self._picture(n).pixels) for i, n in saved["files"].items())
            )
        return Offset(saved["span"], self.tensors[saved["tensor"]])

    def dump_prompt(self, prompt: Prompt) -> dict[str, Any]:
        return {field.name: getattr(prompt, field.name) for field in fields(prompt)} | {
            "spans": prompt.spans.as_lists(),
            "offsets": [self.dump_change(offset, prompt) for offset in prompt.offsets],
            "pictures": [
                {
                    "file": self._name(picture),
                    "n_tokens": picture.n_tokens,
                    "settings": picture.settings,
                    "noise": picture.noise,
                    "regions": picture.regions,
                }
                for picture in prompt.pictures
            ],
        }

    def load_prompt(self, saved: dict[str, Any]) -> Prompt:
        rebuilt: dict[str, Any] = {
            "token_ids": tuple(saved["token_ids"]),
            "tokens": tuple(saved["tokens"]),
            "spans": Spans(saved["spans"]),
            "offsets": tuple(map(self.load_change, saved["offsets"])),
            "pictures": tuple(
                replace(
                    self._picture(picture["file"]),
                    n_tokens=picture["n_tokens"],
                    settings=picture["settings"],
                    noise=picture["noise"] and Noise(*picture["noise"]),
                    regions=picture["regions"]
                    and tuple(r and Region(*r) for r in picture["regions"]),
                )
                for picture in saved["pictures"]
            ),
        }
        return Prompt(**saved | rebuilt)
