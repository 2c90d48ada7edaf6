"""Prompts and changes as JSON, with their tensors and pictures beside it."""

from dataclasses import fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import Tensor

from headwise.records.picture import Noise, Picture, Region, read_picture
from headwise.records.prompt import Offset, Pixels, Prompt, Spans, Suffix
from headwise.records.run import Change


class Attachments:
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

    def new_files(self) -> dict[str, bytes]:
        """The pictures that the folder does not hold yet."""
        return {n: p.png() for n, p in self.pictures.items() if not (self.folder / n).exists()}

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
                    "among_others": picture.among_others,
                }
                for picture in prompt.pictures
            ],
        }

    def load_prompt(self, saved: dict[str, Any]) -> Prompt:
        rebuilt: dict[str, Any] = {
            "token_ids": tuple(saved["token_ids"]),
            "tokens": tuple(saved["tokens"]),
            "literal": tuple(saved.get("literal", ())),
            "spans": Spans(saved["spans"]),
            "offsets": tuple(map(self.load_change, saved["offsets"])),
            "pictures": tuple(
                replace(
                    self._picture(picture["file"]),
                    n_tokens=picture["n_tokens"],
                    settings=picture["settings"],
                    among_others=picture.get("among_others", False),
                    noise=picture["noise"] and Noise(*picture["noise"]),
                    regions=picture["regions"]
                    and tuple(r and Region(*r) for r in picture["regions"]),
                )
                for picture in saved["pictures"]
            ),
        }
        return Prompt(**saved | rebuilt)
