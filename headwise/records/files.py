"""Writing files so that a crash or a full disk leaves none half done, and reading them back."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from headwise.records.errors import HeadwiseError

STAGING, LOCK = ".saving-", ".lock"


def write_whole(folder: Path, contents: Mapping[str, bytes | memoryview]) -> None:
    """Nothing is replaced until every file is on the disk, and then they appear in order."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=STAGING) as staging:
            for name, content in contents.items():
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            for name in contents:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        message = f"Could not write to {folder}: {error.strerror}. What it held is unharmed."
        raise OSError(error.errno, message) from error


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except HeadwiseError:
        raise
    except Exception as error:  # three parsers, each with errors of its own
        raise HeadwiseError(f"{path} is missing or damaged: {error}") from error


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=1, default=lambda number: number.item()).encode()


def require_same(saved: Mapping[str, Any], present: Mapping[str, Any], folder: Path) -> None:
    """Refuse to go on with work that was begun under other settings."""
    present = json.loads(as_json(present))
    for name in {**saved, **present}:
        if (then := saved.get(name)) != (now := present.get(name)):
            raise HeadwiseError(
                f"{folder} was begun with other settings: {name} was {then!r:.80} and is now "
                f"{now!r:.80}. Use the same settings to resume, or choose a new folder."
            )
