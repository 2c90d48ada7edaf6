"""Reading prompt files: CSV or JSON Lines, with question, target, and maybe system and image."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headwise.records.errors import HeadwiseError

if TYPE_CHECKING:
    from headwise.core.lens import Lens
    from headwise.records.prompt import Prompt

MAX_BYTES = 100_000_000
_REQUIRED = ("question", "target")
_COLUMNS = (*_REQUIRED, "system", "image")
_DELIMITERS = ",;\t|"
Records = Iterator[tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class Row:
    origin: str
    """The file and line, for messages."""
    question: str
    target: str
    system: str | None = None
    image: Path | None = None

    def prompt(self, lens: "Lens") -> "Prompt":
        """Without a chat template, one space joins the question and the target."""
        space = "" if lens.prompter.template else " "
        try:
            return lens.prompt(
                self.question, image=self.image, system=self.system, target=space + self.target
            )
        except HeadwiseError as error:
            raise HeadwiseError(f"{self.origin}: {error}") from None


def read_prompts(path: str | PathLike[str]) -> list[Row]:
    """White space around a cell is dropped, and no-break spaces become plain."""
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise HeadwiseError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    data = path.read_bytes()
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HeadwiseError(
            f'{path}, line {line}: this is not UTF-8 text. Save the file as "CSV UTF-8".'
        ) from None
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    records = _json_records(path, text) if is_json else _csv_records(path, text)
    if not (rows := [_row(origin, record, path.parent) for origin, record in records]):
        raise HeadwiseError(f"{path} holds no prompts.")
    return rows


def _name(heading: str) -> str:
    return heading.strip().lower()


def _row(origin: str, record: Mapping[str, Any], folder: Path) -> Row:
    cells = {}
    for name in _COLUMNS:
        value = record.get(name)
        if not isinstance(value, str | None):
            raise HeadwiseError(f"{origin}: the {name} must be text, not {json.dumps(value)}.")
        cells[name] = (value or "").replace("\xa0", " ").strip()
        if name in _REQUIRED and not cells[name]:
            raise HeadwiseError(f"{origin}: the {name} is empty.")
    image = folder / cells["image"].replace("\\", "/") if cells["image"] else None
    if image and not image.is_file():
        raise HeadwiseError(f"{origin}: there is no image at {image}.")
    return Row(origin, cells["question"], cells["target"], cells["system"] or None, image)


def _json_records(path: Path, text: str) -> Records:
    """One object after another, on a line each or not, or one list of them."""
    decoder, position = json.JSONDecoder(parse_int=str, parse_float=str), 0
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
            origin = f"{path}, item {index}" if isinstance(value, list) else f"{path}, line {line}"
            if not isinstance(record, dict):
                raise HeadwiseError(f"{origin}: expected an object with a question and a target.")
            yield origin, {_name(key): cell for key, cell in record.items()}


def _csv_records(path: Path, text: str) -> Records:
    lines = text.split("\n")
    first, delimiter, names = _header(path, lines)
    body = (line + "\n" for line in lines[first + 1 :])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    while True:
        start = first + 1 + reader.line_num
        origin = f"{path}, line {start + 1}"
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
        yield origin, dict(zip(names, cells, strict=False))


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names both columns, under whichever delimiter makes it do so."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS if "question" in line.lower() else ():
            names = list(
                map(
                    _name,
                    next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
                )
            )
            if set(_REQUIRED) <= set(names):
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise HeadwiseError(f"{path} has two columns named {twice[0]!r}.")
                while not names[-1]:
                    names.pop()
                return index, delimiter, names
    raise HeadwiseError(f"{path} has no header line with the columns question and target.")
