"""What a study is: a list of items, the work on one item, and findings from all of them."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

from headwise.core.evidence import Numbers, rehearsed
from headwise.core.lens import Lens
from headwise.records.digests import described, digest
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.folder import without_paths
from headwise.records.intervals import bootstrap
from headwise.records.picture import Picture
from headwise.records.prompt import Prompt
from headwise.studies.data.prompt_files import read_prompts, with_target
from headwise.studies.data.tables import Source
from headwise.studies.judging.judges import Judge
from headwise.viz.study_page import Section, columns_of, shown

DATA = Path(__file__).parents[1] / "data"
SUFFIX = " !" * 20
_T = TypeVar("_T")


@dataclass(frozen=True)
class Item:
    key: str
    """Names its files."""
    facts: Mapping[str, Any]
    """Plain JSON. With the picture, all that its result depends on."""
    origin: str = ""
    image: Path | Picture | None = None
    source: Source | None = None
    """The file that it was read from."""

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
    """Its fields are its settings. Making one reads no file.

    A subclass needs only `work`. It then runs on a prompt file, and reports each value's mean.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    judged: ClassVar[bool] = False

    data: str | PathLike[str] | None = None
    limit: int | None = None
    seed: int = 0

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.title = vars(cls).get("title", cls.name)

    def __post_init__(self) -> None:
        for name, least in _COUNTS.items():
            if (value := getattr(self, name, None)) is not None:
                require_count(name, value, least)

    @property
    def settings(self) -> dict[str, Any]:
        """Files appear by name alone, since the items' digests stand for their contents."""
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        found |= {name: Path(found[name]).name for name in FILES if found.get(name)}
        return dict(json.loads(json.dumps(found, default=_as_setting)))

    def items(self) -> list[Item]:
        """Reads and checks the data, with no model. By default, a prompt file's questions."""
        entries = read_prompts(self.data or DATA / "questions.csv")
        return [
            Item(
                f"{index:04}",
                {"question": entry.question, "target": entry.target, "system": entry.system},
                entry.origin,
                entry.image,
                entry.source,
            )
            for index, entry in self.limited(entries)
        ]

    def limited(self, rows: Sequence[_T]) -> list[tuple[int, _T]]:
        """The first `limit` of one seeded order, with their numbers, since files are often sorted.

        The built-in ones are in no order already.
        """
        order = list(range(len(rows)))
        if self.data:
            random.Random(self.seed).shuffle(order)
        return [(index, rows[index]) for index in sorted(order[: self.limit])]

    def require_used(self, given: Collection[str]) -> None:
        """Refuse any of the settings `given` that the others leave with nothing to do."""
        return

    def prompt(self, lens: Lens, item: Item, suffix: str | None = None) -> Prompt:
        """Of an item from a prompt file."""
        question, target, system = (item.facts[name] for name in ("question", "target", "system"))
        return with_target(lens, question, target, system=system, image=item.image, suffix=suffix)

    def require_runnable(self, items: list[Item], *, own_judges: bool) -> None:
        """Refuse, before the model loads, what would fail only later."""
        return

    def suited(self, items: list[Item], *, sees: bool) -> list[Item]:
        """The items to run on a model that does, or does not, take pictures."""
        if not sees and (pictured := [item for item in items if item.image]):
            raise HeadwiseError(f"{pictured[0].origin} has an image, and this is a text model.")
        return items

    def stage(self, items: list[Item], done: Sequence[Done] | None) -> list[Item]:
        """The items to run first, when `done` is None, and then all, given the first results."""
        return items

    @abstractmethod
    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        """`scratch` is a folder for checkpoints, which lasts until the item is saved."""

    def evidence(self, lens: Lens, item: Item) -> Numbers:
        """Numbers that must come out again, on each worker, for the study to go on."""
        return rehearsed(lens, lambda view: self.work(view, item, None))

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        each = pd.DataFrame([{**d.facts, **d.values} for d in done], [d.key for d in done])
        numbers = each[list(dict.fromkeys(n for d in done for n in d.values))]
        rows = [
            {"measure": name, **estimate(xr.DataArray(x.astype(float), dims="prompt"), self.seed)}
            for name, x in numbers.select_dtypes(["number", "bool"]).items()
        ]
        summary = pd.DataFrame(rows, columns=["measure", *columns_of("value")]).assign(n=len(done))
        table = pd.DataFrame(
            {"Measure": summary["measure"], "Mean": [shown(r, ".3g") for r in rows]}
        )
        return Findings(
            summary,
            [f"The mean {name} is {mean}." for name, mean in table.values],
            [Section("Means", f"Over {len(done)} items. From 10 up, with 95% intervals.", table)],
            {"by_item": each.rename_axis("item").reset_index()},
        )


FILES = ("data", "images", "font")
_COUNTS = {"limit": 1, "seed": 0, "steps": 0, "width": 1, "controls": 1, "top": 1}
_COUNTS |= {"max_new_tokens": 1}


def estimate(values: xr.DataArray, seed: int, name: str = "value") -> dict[str, float]:
    """The mean over prompts and its interval, under the summary's column names."""
    found = bootstrap(values, seed=seed)
    numbers = (float(found[part]) for part in ("mean", "low", "high"))
    return dict(zip(columns_of(name), numbers, strict=True))


def _as_setting(value: object) -> object:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.item() if not value.ndim else f"array#{digest(value.tolist())}"
    return value.__name__ if isinstance(value, type) else without_paths(described(value))
