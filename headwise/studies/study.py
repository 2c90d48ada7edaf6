"""What a study is: a list of items, the work on one item, and findings from all of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import xarray as xr

from headwise.core.lens import Lens
from headwise.core.vocabulary import digest
from headwise.records.errors import require_count
from headwise.records.picture import Picture
from headwise.studies.judges import Judge
from headwise.viz.study_page import Section

DATA = Path(__file__).parent / "data"
SUFFIX = " !" * 20


@dataclass(frozen=True)
class Item:
    key: str
    """Names its files."""
    facts: Mapping[str, Any]
    """Plain JSON. With the picture, all that its result depends on."""
    origin: str = ""
    image: Path | Picture | None = None

    @cached_property
    def digest(self) -> str:
        content = self.image.read_bytes() if isinstance(self.image, Path) else b""
        return digest([self.facts, sha256(content).hexdigest()])


class Result(NamedTuple):
    values: Mapping[str, Any]
    """Plain JSON."""
    arrays: xr.Dataset | None = None


class Done(NamedTuple):
    key: str
    facts: Mapping[str, Any]
    values: Mapping[str, Any]
    arrays: xr.Dataset


@dataclass(frozen=True)
class Findings:
    summary: pd.DataFrame
    sentences: Sequence[str]
    sections: Sequence[Section]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Further CSV files, by name."""


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """Its fields are its settings. Making one reads no file."""

    name: ClassVar[str]
    title: ClassVar[str]
    judged: ClassVar[bool] = False

    data: str | PathLike[str] | None = None
    limit: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in _COUNTS.items():
            if (value := getattr(self, name, None)) is not None:
                require_count(name, value, least)

    @property
    def settings(self) -> dict[str, Any]:
        """Files appear by name alone, since the items' digests stand for their contents."""
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        return found | {name: Path(found[name]).name for name in FILES if found.get(name)}

    @abstractmethod
    def items(self) -> list[Item]:
        """Reads and checks the data, with no model."""

    def suited(self, items: list[Item], *, sees: bool) -> list[Item]:
        """The items to run on a model that does, or does not, take pictures."""
        return items

    def stage(self, items: list[Item], done: Sequence[Done] | None) -> list[Item]:
        """The items to run first, when `done` is None, and then all, given the first results."""
        return items

    @abstractmethod
    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        """`scratch` is a folder for checkpoints, which lasts until the item is saved."""

    @abstractmethod
    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings: ...


FILES = ("data", "images", "font")
_COUNTS = {"limit": 1, "seed": 0, "steps": 0, "width": 1, "controls": 1, "top": 1}
_COUNTS |= {"max_new_tokens": 1}
