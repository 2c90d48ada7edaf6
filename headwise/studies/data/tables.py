"""The one reader of tables: CSV, TSV, JSON, JSON Lines and .xlsx, as people save them.

Nothing is lost silently. A column is read or is listed as ignored, and a doubtful row is refused.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from headwise.records.errors import HeadwiseError
from headwise.records.verdicts import counted
from headwise.studies.data.columns import PICTURE_FILE, stands_for, tidied
from headwise.studies.data.sheets import Formatted, read_sheet

_RULE = re.compile(r"\s*(:?[-=_*]{2,}:?|:-+:?|-+:|```\w*)?\s*")  # empty, or Markdown's marks


class Source(NamedTuple):
    file: str
    rows: int
    renamed: tuple[str, ...]
    ignored: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    origin: str
    """The file's name and the line. It is saved with a study, so it holds no path."""
    cells: Mapping[str, Any]
    source: Source

    def optional(self, name: str) -> str | None:
        """White space around a cell is dropped, and no-break spaces become plain."""
        value = self.cells.get(name)
        if isinstance(value, Formatted):
            raise HeadwiseError(
                f"{self.origin}: the {name} is stored as {value.value}, which may not be what it "
                "shows. Format the cell as text, and type it again."
            )
        if not isinstance(value, str | None):
            raise HeadwiseError(f"{self.origin}: the {name} must be text, not {json.dumps(value)}.")
        if value and value.encode(errors="ignore").decode() != value:
            raise HeadwiseError(f"{self.origin}: the {name} holds half of a Unicode character.")
        return (value or "").replace("\xa0", " ").rstrip("\0").strip() or None

    def text(self, name: str) -> str:
        if (value := self.optional(name)) is None:
            raise HeadwiseError(f"{self.origin}: the {name} is empty.")
        return value

    def image(self, written: str | None, folder: Path) -> Path | None:
        path = folder / written.replace("\\", "/") if written else None
        if path and not path.is_file():
            raise HeadwiseError(f"{self.origin}: there is no image at {path}.")
        return path


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame
    loose: pd.DataFrame | None

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Table":
        cells, loose = read_sheet(path := Path(path))
        cells = cells.astype(object).where(cells.notna(), None)
        blank = cells.map(lambda x: x is None or (isinstance(x, str) and bool(_RULE.fullmatch(x))))
        headers = (cells.map(tidied) == list(cells)).all(axis=1)
        kept = ~(blank.all(axis=1) | headers).to_numpy()
        if not kept.any():
            raise HeadwiseError(f"{path} holds no prompts.")
        return cls(path, cells[kept], None if loose is None else loose[kept])

    @property
    def names(self) -> list[str]:
        return list(self.cells)

    def _column(self, wanted: str) -> int | None:
        places = [i for i, name in enumerate(self.names) if name == wanted]
        places = places or [i for i, name in enumerate(self.names) if stands_for(name, wanted)]
        if len(names := list(dict.fromkeys(self.names[i] for i in places))) > 1:
            raise HeadwiseError(
                f"In {self.path}, {' and '.join(names)} could each be the {wanted}. "
                f"Rename one {wanted}."
            )
        if len(places) > 1:
            raise HeadwiseError(f"{self.path} has two columns named {names[0]!r}.")
        return places[0] if places else None

    def records(self, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
        found = {name: self._column(name) for name in (*required, *optional)}
        used = {name: place for name, place in found.items() if place is not None}
        if missing := [name for name in required if name not in used]:
            raise HeadwiseError(
                f"{self.path} has no column named {' or '.join(missing)}. It has: "
                f"{', '.join(filter(None, self.names))}."
            )
        others = [i for i in range(len(self.names)) if i not in used.values()]
        self._require_whole(list(used.values()), others)
        if "image" in optional and "image" not in used:
            self._require_no_pictures(others)
        renamed = [
            f"{self.names[i]} as {name}" for name, i in used.items() if self.names[i] != name
        ]
        ignored = dict.fromkeys(
            self.names[i] or "(unnamed)" for i in others if self._filled(i).any()
        )
        source = Source(self.path.name, len(self.cells), tuple(renamed), tuple(ignored))
        rows = self.cells.iloc[:, list(used.values())].itertuples(name=None)
        return [
            Record(f"{self.path.name}, {origin}", dict(zip(used, cells, strict=True)), source)
            for origin, *cells in rows
        ]

    def _filled(self, place: int) -> pd.Series:
        return self.cells.iloc[:, place].map(lambda x: bool(x.strip() if isinstance(x, str) else x))

    def _require_whole(self, used: list[int], others: list[int]) -> None:
        """Refuse a row in which a sentence's comma may have pushed its end into the next column."""
        for place in reversed(range(min(used) + 1, len(self.names))):
            doubtful, cause = self._filled(place) & False, "there are more cells than columns"
            if not self.names[place] and not any(self.names[place:]):
                doubtful = self._filled(place)
            elif self.loose is not None and place - 1 in used and (others or len(used) > 2):
                doubtful = self.loose.iloc[:, place]
                cause = f"the {self.names[place - 1]} seems to run on into the {self.names[place]}"
            if doubtful.any():
                raise HeadwiseError(
                    f"{self.path.name}, {doubtful.idxmax()}: {cause}. Put text that holds a comma "
                    "or semicolon in double quotes."
                )

    def _require_no_pictures(self, others: list[int]) -> None:
        for place in others:
            values = self.cells.iloc[:, place][self._filled(place)]
            if len(values) and all(PICTURE_FILE.fullmatch(str(x).strip()) for x in values):
                raise HeadwiseError(
                    f"In {self.path}, the column {self.names[place]} names pictures. Rename it "
                    "image, or remove it."
                )


def read_table(
    path: str | PathLike[str], required: Sequence[str], optional: Sequence[str] = ()
) -> list[Record]:
    return Table.read(path).records(required, optional)


def what_was_read(sources: Sequence[Source | None], pictures: int) -> str:
    """From each item's source, and how many have a picture. Empty if none came from a file."""
    if not (source := next(filter(None, sources), None)):
        return ""
    text = f"Read {counted(source.rows, 'row')} of {source.file}. That makes "
    text += f"{counted(len(sources), 'item')} to run, with {counted(pictures, 'picture')}."
    text += f" Took {', '.join(source.renamed)}." if source.renamed else ""
    return f"{text} Columns ignored: {', '.join(source.ignored) or 'none'}."
