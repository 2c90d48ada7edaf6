"""The one way that headwise keeps work in a folder: runs, checkpoints, studies and ablations.

A manifest says whose the folder is. One process at a time works in it, and every file appears
whole or not at all, so a crash or a full disk leaves what was there.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from headwise.records.errors import HeadwiseError

Files = Mapping[str, bytes | memoryview]
"""Contents, by their paths within a folder."""

_STAGING, _LOCK = ".saving-", ".lock"


class Folder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)

    def manifest(self, name: str) -> dict[str, Any] | None:
        """The JSON file of that name, or None if the folder is free for new work."""
        if not (self.path / name).exists():
            self.require_free()
            return None
        with reading(self.path / name) as path:
            return dict(json.loads(path.read_bytes()))

    def require_free(self, *but: str) -> None:
        if (self.path / "run.json").exists():
            raise HeadwiseError(f"{self.path} already holds another run. Choose a new folder.")
        ours = (_STAGING, _LOCK, *but)
        if self.path.exists() and not (
            self.path.is_dir() and all(path.name.startswith(ours) for path in self.path.iterdir())
        ):
            raise HeadwiseError(f"{self.path} exists and is not an empty folder. Choose a new one.")

    def require_idle(self) -> None:
        """Refuse, without making it, a folder that another process is working in."""
        if (self.path / _LOCK).exists():
            with self.locked():
                pass

    @cached_property
    def _lock(self) -> FileLock:
        return FileLock(self.path / _LOCK, timeout=0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock if the process dies."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._lock)
            except Timeout:
                raise HeadwiseError(f"Another process is working in {self.path}.") from None
            for left_by_a_crash in self.path.glob(f"{_STAGING}*"):
                shutil.rmtree(left_by_a_crash, ignore_errors=True)
            yield

    def inside(self, name: str | Path) -> Path:
        """The place of a sub-folder, which must not lead out through a link."""
        if not (self.path / name).resolve().is_relative_to(self.path.resolve()):
            raise HeadwiseError(f"{self.path / name} leads out of its folder. Remove the link.")
        return self.path / name

    def write(self, files: Files) -> None:
        """Nothing is replaced until every file is on the disk, and then they appear in order."""
        try:
            for parent in {Path(name).parent for name in files}:
                self.inside(parent).mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=self.path, prefix=_STAGING) as staging:
                for index, content in enumerate(files.values()):
                    with Path(staging, str(index)).open("wb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                for index, name in enumerate(files):
                    Path(staging, str(index)).replace(self.path / name)
        except OSError as error:
            message = f"Could not write to {self.path}: {error.strerror}. What it held is unharmed."
            raise OSError(error.errno, message) from error

    def require_same(self, saved: Mapping[str, Any], present: Mapping[str, Any]) -> None:
        """Refuse to go on with work that was begun under other settings."""
        saved, present = json.loads(as_json([saved, present]))
        for name in {**saved, **present}:
            then, now = saved.get(name), present.get(name)
            if isinstance(then, dict) and isinstance(now, dict):
                self.require_same(*({f"{name}.{k}": v for k, v in x.items()} for x in (then, now)))
            elif then != now:
                raise HeadwiseError(
                    f"{self.path} was begun with other settings: {name} was {then!r:.80} and is "
                    f"now {now!r:.80}. Use the same settings to resume, or choose a new folder."
                )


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


def without_paths(text: str) -> str:
    """With each absolute path cut down to its last part, for a folder that may be shared."""
    return re.sub(r"""(?<![\w/:<.])(?:[A-Za-z]:|~)?[/\\](?:[^/\\'":\n]+[/\\])+""", "", text)
