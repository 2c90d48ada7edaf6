"""A file's cells as a DataFrame, whose index says where each row stands in the file."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from headwise.records.errors import HeadwiseError
from headwise.studies.data.columns import is_header, tidied

MAX_BYTES = 100_000_000
_DELIMITERS = ",;\t|"
_QUOTED = r'"(?:[^"]|"")*+"'
_AS_TYPED = re.compile(r"General|@|0")


class Formatted(NamedTuple):
    """A workbook's cell that shows otherwise than it is stored, as a date or a percentage does."""

    value: object


class Sheet(NamedTuple):
    cells: pd.DataFrame
    """Under the header's tidied names, which may repeat."""
    loose: pd.DataFrame | None = None
    """Where a cell follows a delimiter that may be a sentence's own comma."""


def read_sheet(path: Path) -> Sheet:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _require_small(path, len(data))
    if data.startswith(b"PK\x03\x04"):
        return Sheet(_workbook(path, data))
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise HeadwiseError(f"{path} is an old or encrypted workbook. Save it as .xlsx or CSV.")
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HeadwiseError(
            f'{path}, line {line}: this is not UTF-8 text. Save the file as "CSV UTF-8".'
        ) from None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        origins, rows = (
            zip(*found, strict=True) if (found := list(_json_rows(path, text))) else ((), ())
        )
        return Sheet(pd.DataFrame(list(rows), list(origins), dtype=object))
    return _delimited(path, text)


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise HeadwiseError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")


def _no_header(path: Path, start: object) -> HeadwiseError:
    return HeadwiseError(
        f"{path} has no header line with a column named question, or for pairs, with clean and "
        f"corrupt. It starts with {start!r:.60}."
    )


def _workbook(path: Path, data: bytes) -> pd.DataFrame:
    try:
        _require_small(
            path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist)
        )
        book = pd.ExcelFile(io.BytesIO(data), engine="openpyxl").book
        sheets = {
            sheet.title: [list(map(_shown, row)) for row in sheet.iter_rows()] for sheet in book
        }
    except HeadwiseError:
        raise
    except Exception as error:  # zip, XML and the workbook itself each fail in their own ways
        raise HeadwiseError(f"{path} is not an .xlsx workbook, or is damaged: {error}") from error
    found = {}
    for title, rows in sheets.items():
        headers = (i for i, row in enumerate(rows) if is_header(list(map(tidied, row))))
        if (first := next(headers, None)) is not None:
            table = pd.DataFrame(rows, [f"row {i + 1}" for i in range(len(rows))], dtype=object)
            found[title] = table[first + 1 :].set_axis(list(map(tidied, table.iloc[first])), axis=1)
    if len(found) > 1:
        raise HeadwiseError(
            f"{path} has questions on several sheets: {', '.join(found)}. Keep one."
        )
    if not found:
        raise _no_header(path, next((rows[0] for rows in sheets.values() if rows), ""))
    return found.popitem()[1]


def _shown(cell: Any) -> object:
    if cell.data_type == "e":
        return Formatted(cell.value)
    if isinstance(value := cell.value, str | None):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    plain = isinstance(value, int | float) and _AS_TYPED.fullmatch(cell.number_format)
    return f"{value:.15g}" if plain else Formatted(value)


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """One object after another, on a line each or not, or one list of them."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    line, counted, position = 1, 0, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise HeadwiseError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
            ) from None
        for index, row in enumerate(value if isinstance(value, list) else [value], 1):
            origin = f"item {index}" if isinstance(value, list) else f"line {line}"
            if not isinstance(row, dict):
                raise HeadwiseError(
                    f"{path.name}, {origin}: expected an object, in curly brackets."
                )
            yield origin, {tidied(key): cell for key, cell in row.items()}


def _delimited(path: Path, text: str) -> Sheet:
    lines = text.split("\n")
    first, delimiter, header = _header(path, lines)
    rows = dict(_raw_rows(path, "\n".join(lines[first + 1 :]), first + 2, delimiter, len(header)))
    raw = pd.DataFrame([dict(enumerate(row)) for row in rows.values()], list(rows), dtype=object)
    raw = raw.reindex(columns=range(max(len(header), raw.shape[1]))).astype(object).fillna("")
    names = [tidied(_unquoted(cell)) for cell in header] + [""] * (raw.shape[1] - len(header))
    loose = None
    if delimiter in ",;":
        unfinished = raw.shift(axis=1, fill_value="").map(lambda cell: cell[-1:].isalnum())
        spaced = any(cell.startswith(" ") for cell in header[1:])
        goes_on = raw.map(re.compile(r"0\d\d\b" if spaced else r' [^ "]|0\d\d\b').match).notna()
        loose = (unfinished & goes_on).set_axis(names, axis=1)
    return Sheet(raw.map(_unquoted).set_axis(names, axis=1), loose)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, under whichever delimiter gives it the most."""
    alone = None
    for index, line in enumerate(lines[:1000]):
        cuts = [(index, mark, line[:10_000].split(mark)) for mark in _DELIMITERS]
        if fitting := [cut for cut in cuts if is_header([tidied(_unquoted(x)) for x in cut[2]])]:
            best = max(fitting, key=lambda cut: len(cut[2]))
            if sum(bool(cell.strip()) for cell in best[2]) > 1:
                return best
            alone = alone or best  # or it is a title, such as "Questions"
    if alone is None:
        raise _no_header(path, lines[0])
    return alone


def _unquoted(cell: str) -> str:
    """Quotes that close before the cell ends, as in "Emma" was…, are the text's own."""
    bare = cell.strip(" ")
    return bare[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, bare) else cell


def _raw_rows(
    path: Path, text: str, line: int, delimiter: str, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Each cell as it was typed. A parser would hide the quotes and spaces that show a mistake."""
    mark = re.escape(delimiter)
    cell = re.compile(rf"( *{_QUOTED} *(?=[{mark}\n]|\Z)|[^{mark}\n]*)({mark}|\n|\Z)")
    cells, start = [], 0
    for found in cell.finditer(text):
        cells.append(typed := found[1])
        if typed.lstrip(" ").startswith('"') and typed.count('"') == 1:
            raise HeadwiseError(f"{path.name}, line {line}: a quotation mark is left open.")
        if found[2] == delimiter:
            continue
        spanned = text[start : found.end(1)].split("\n")
        if (
            len(spanned) > 1
            and width > 1
            and all(x.count(delimiter) == width - 1 for x in spanned if x)
        ):
            raise HeadwiseError(
                f"{path.name}, line {line}: a quotation mark is left open, and joins "
                f"{len(spanned)} lines that each look like a row. Double it, or remove it."
            )
        yield f"line {line}", cells
        cells, start, line = [], found.end(), line + len(spanned)
