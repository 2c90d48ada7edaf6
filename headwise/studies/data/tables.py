"""Reading CSV, JSON and JSON Lines as people save them, and writing CSV for spreadsheets."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from headwise.records.errors import HeadwiseError

MAX_BYTES = 100_000_000
_DELIMITERS = ",;\t|"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Record:
    origin: str
    """The file's name and the line. It is saved with a study, so it holds no path."""
    cells: Mapping[str, Any]

    def optional(self, name: str) -> str | None:
        """White space around a cell is dropped, and no-break spaces become plain."""
        value = self.cells.get(name)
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


def read_table(path: str | PathLike[str], required: Sequence[str]) -> list[Record]:
    """A CSV file's header is the first line that has the `required` columns."""
    path = Path(path)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise HeadwiseError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise HeadwiseError(f'{path} is a workbook or an archive. Save its sheet as "CSV UTF-8".')
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HeadwiseError(
            f'{path}, line {line}: this is not UTF-8 text. Save the file as "CSV UTF-8".'
        ) from None
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    records = list(_json_records(path, text) if is_json else _csv_records(path, text, required))
    if not records:
        raise HeadwiseError(f"{path} holds no prompts.")
    return records


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS)
        return f"'{cell}" if risky else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: column.map(inert) for name, column in texts.items()})
    # Quoted, because a spreadsheet that splits at semicolons would find new cells in bare text.
    worded = any(texts[name].astype(str).str.contains("[;\t\r]").any() for name in texts)
    quoting = csv.QUOTE_ALL if worded else csv.QUOTE_MINIMAL
    text = table.to_csv(index=False, float_format="%.6g", quoting=quoting, lineterminator="\n")
    # Without the mark, Excel misreads anything but ASCII.
    return bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _name(heading: str) -> str:
    return heading.strip().lower()


def _json_records(path: Path, text: str) -> Iterator[Record]:
    """One object after another, on a line each or not, or one list of them."""
    decoder, position = (
        json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None),
        0,
    )
    line, counted = 1, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise HeadwiseError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
            ) from None
        for index, record in enumerate(value if isinstance(value, list) else [value], 1):
            origin = f"{path.name}, " + (
                f"item {index}" if isinstance(value, list) else f"line {line}"
            )
            if not isinstance(record, dict):
                raise HeadwiseError(f"{origin}: expected an object, in curly brackets.")
            yield Record(origin, {_name(key): cell for key, cell in record.items()})


def _csv_records(path: Path, text: str, required: Sequence[str]) -> Iterator[Record]:
    lines = text.split("\n")
    first, delimiter, names = _header(path, lines, required)
    body = (line + "\n" for line in lines[first + 1 :])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    while True:
        start = first + 1 + reader.line_num
        origin = f"{path.name}, line {start + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise HeadwiseError(f"{origin}: {error}. Is a quotation mark left open?") from None
        if cells is None:
            return
        if sum(line.count('"') for line in lines[start : first + 1 + reader.line_num]) % 2 and any(
            "\n" in cell for cell in cells
        ):
            raise HeadwiseError(f"{origin}: a quotation mark is left open.")
        if (
            not any(cell.strip() for cell in cells)
            or list(map(_name, cells))[: len(names)] == names
        ):
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise HeadwiseError(
                f"{origin}: there are more cells than columns. Put text that holds "
                f"{delimiter!r} in double quotes."
            )
        yield Record(origin, dict(zip_longest(names, cells[: len(names)])))


def _header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, under whichever delimiter makes it do so."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS if required[0] in line.lower() else ():
            names = list(
                map(
                    _name,
                    next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
                )
            )
            if set(required) <= set(names):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise HeadwiseError(f"{path} has two columns named {twice[0]!r}.")
                while not names[-1]:
                    names.pop()
                return index, delimiter, names
    raise HeadwiseError(
        f"{path} has no header line with the columns {' and '.join(required)}. "
        f"It starts with {lines[0][:60]!r}."
    )
