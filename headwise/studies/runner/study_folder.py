"""A study's folder: its settings in `study.json`, and one or two files for each finished item."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.records.folder import Folder, as_json, reading, without_paths
from headwise.studies.runner.study import Done, Item, Result

FORMAT_VERSION = 2
MANIFEST = "study.json"


class Outcome(NamedTuple):
    result: Result | str
    """Or why the item failed."""
    machine: Mapping[str, Any] = {}


class Contents(NamedTuple):
    done: list[Done]
    failed: dict[str, str]
    """Each item's origin, and the cause."""
    unfinished: int
    machines: list[Mapping[str, Any]]


class StudyFolder(Folder):
    def saved(self) -> dict[str, Any] | None:
        """The manifest, or None for a folder that is free for a new study."""
        if (manifest := self.manifest(MANIFEST)) is None:
            return None
        if (version := manifest.get("format_version")) not in (1, FORMAT_VERSION):
            raise HeadwiseError(f"{self.path} has study format {version}. Upgrade headwise.")
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.write({MANIFEST: as_json({"format_version": FORMAT_VERSION, **manifest})})

    def begun(self) -> dict[str, Any] | None:
        """The manifest, unless nothing has come of it: then other settings can harm no work."""
        manifest = self.saved()
        if manifest is None or any(self.path.glob("unfinished/**/step-*")):
            return manifest
        return manifest if self.contents(manifest["planned"], arrays=False).done else None

    def scratch(self, item: Item) -> Path:
        return self.inside("unfinished").absolute() / f"{item.key}-{item.digest}"

    def add(self, item: Item, outcome: Outcome) -> None:
        result, files = outcome.result, {}
        entry: dict[str, Any] = {
            "digest": item.digest,
            "origin": without_paths(item.origin),
            "facts": item.facts,
        }
        if isinstance(result, str):
            entry["error"] = without_paths(result)
        else:
            has_arrays = result.arrays is not None
            entry |= {"values": result.values, "arrays": has_arrays, "machine": outcome.machine}
            if result.arrays is not None:
                files[f"items/{item.key}.nc"] = result.arrays.to_netcdf(engine="h5netcdf")
        self.write({**files, f"items/{item.key}.json": as_json(entry)})
        if not isinstance(result, str):
            shutil.rmtree(self.scratch(item), ignore_errors=True)
            with suppress(OSError):  # other items may still be using it
                self.scratch(item).parent.rmdir()

    def contents(self, planned: Mapping[str, str], *, arrays: bool = True) -> Contents:
        """`planned` has each item's digest. A file with another is of an item since replaced."""
        done, failed, machines = [], {}, []
        for key, digest in planned.items():
            path = self.path / "items" / f"{Path(key).name}.json"
            if not path.exists():
                continue
            with self._reading(path):
                entry = json.loads(path.read_bytes())
                if entry["digest"] != digest:
                    continue
                if "error" in entry:
                    failed[f"{key} ({entry['origin']})"] = entry["error"]
                    continue
                loaded = xr.Dataset()
                if arrays and entry["arrays"]:
                    loaded = xr.load_dataset(path.with_suffix(".nc"), engine="h5netcdf")
                done.append(Done(key, entry["facts"], entry["values"], loaded))
                machines += [] if entry["machine"] in machines else [entry["machine"]]
        return Contents(done, failed, len(planned) - len(done) - len(failed), machines)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            with reading(path):
                yield
        except HeadwiseError as error:
            raise HeadwiseError(
                f"{error}. Delete {path.name} and run the study again, which redoes only that item."
            ) from error


def digests(items: Sequence[Item]) -> dict[str, str]:
    return {item.key: item.digest for item in items}
