"""Running a study to its end, from wherever its folder has got to."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import date
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from headwise.core.lens import Lens
from headwise.core.loading import load
from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.words import harmless
from headwise.studies.data.tables import what_was_read
from headwise.studies.runner.cluster import Cluster
from headwise.studies.runner.study import FILES, Item, Study
from headwise.studies.runner.study_folder import StudyFolder, digests
from headwise.studies.runner.worker import Job, Worker

_MOST_WITNESSES = 5


def run_study(
    study: Study,
    folder: StudyFolder,
    pool: Callable[[], Worker | Cluster],
    *,
    own_judges: bool,
    progress: bool,
) -> None:
    items = study.items()
    _require_keys(items)
    read = what_was_read([item.source for item in items], sum(bool(item.image) for item in items))
    if progress and read:
        tqdm.write(harmless(read), file=sys.stderr)
    head = {"study": study.name, "settings": study.settings, "items": digest(digests(items))}
    folder.require_idle()
    _begun(folder, head)  # before the model loads
    study.require_runnable(items, own_judges=own_judges)

    with closing(pool()) as workers:
        present = workers.describe()
        suited = study.suited(items, sees=present["identity"]["image_settings"] is not None)
        first = study.stage(suited, None)
        with folder.locked():
            if manifest := _begun(folder, head):
                workers.require_fit(_jobs(study, first, folder, manifest)[0])
            else:
                day = date.today().isoformat()
                evidence = _evidence(study, first, workers, day)
                manifest = head | present | {"date": day, "evidence": evidence, "planned": {}}
                manifest["read"] = read
            _finish(_jobs(study, first, folder, manifest), workers, folder, manifest, progress)
            every = study.stage(suited, folder.contents(digests(first)).done)
            rest = _jobs(study, every, folder, manifest)[len(first) :]
            _finish(rest, workers, folder, manifest, progress)


def _require_keys(items: list[Item]) -> None:
    keys = [item.key for item in items]
    plain = all(isinstance(key, str) and re.fullmatch(r"\w[\w.-]*", key) for key in keys)
    if not (keys and plain and len(set(map(str.casefold, keys))) == len(keys)):
        raise HeadwiseError("A study needs items, each with a key of its own that can name a file.")


def _evidence(study: Study, items: list[Item], pool: Worker | Cluster, day: str) -> dict[str, Any]:
    """From the first item that gives any."""
    for item in items[:_MOST_WITNESSES]:
        if numbers := pool.evidence(study, item, day):
            return {"item": item.key, "numbers": numbers}
    return {"item": None, "numbers": {}}


def _jobs(
    study: Study, items: list[Item], folder: StudyFolder, manifest: dict[str, Any]
) -> list[Job]:
    model = manifest["identity"], manifest["provenance"]["chunk_tokens"], manifest["date"]
    evidence = manifest["evidence"]
    witness = next((item for item in items if item.key == evidence["item"]), None)
    return [Job(study, i, folder.scratch(i), *model, witness, evidence["numbers"]) for i in items]


def _begun(folder: StudyFolder, head: dict[str, Any]) -> dict[str, Any] | None:
    if manifest := folder.begun():
        if manifest["format_version"] == 1:
            raise HeadwiseError(
                f"{folder.path} was begun by an earlier release, which kept too little to show "
                "that this is the same model. It still opens, with headwise report. To run the "
                "study, choose a new folder."
            )
        then, now = (
            asked(x["study"], x["settings"]) | {"the digest of the data": x["items"]}
            for x in (manifest, head)
        )
        folder.require_same(then, now)
    return manifest


def asked(study: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A file may be renamed or moved, so long as it holds the same."""
    return {"the study": study} | {name: x for name, x in settings.items() if name not in FILES}


def workers_for(
    model: str | PathLike[str] | Lens,
    loading: Mapping[str, Any],
    ray: str | None,
    workers: int | None,
    threads: int | None,
) -> Worker | Cluster:
    for name, count in (("workers", workers), ("threads", threads)):
        require_count(name, 1 if count is None else count)
    if workers and not ray:
        raise HeadwiseError('Workers need Ray. For this machine, give it the address "local".')
    if isinstance(model, Lens):
        if ray or loading:
            raise HeadwiseError("With ray= or loading=, give the model's name, and not a Lens.")
        return Worker(lambda: model, threads)
    if not ray:
        return Worker(partial(load, model, **loading), threads)
    # An actor has a working folder of its own.
    source = Path(model).resolve() if Path(model).exists() else model
    return Cluster(ray, partial(load, source, **loading), workers, threads)


def _finish(
    jobs: list[Job],
    pool: Worker | Cluster,
    folder: StudyFolder,
    manifest: dict[str, Any],
    progress: bool,
) -> None:
    """Do those that the folder lacks."""
    if not (items := [job.item for job in jobs]):
        return
    manifest["planned"] |= digests(items)
    folder.write_manifest(manifest)
    done = {each.key for each in folder.contents(digests(items), arrays=False).done}
    shown = {"desc": manifest["study"], "unit": "item", "smoothing": 0, "disable": not progress}
    with tqdm(total=len(items), initial=len(done), **shown) as bar:
        for job, outcome in pool.finish([job for job in jobs if job.item.key not in done]):
            folder.add(job.item, outcome)
            if isinstance(outcome.result, str) and progress:
                bar.write(
                    harmless(f"Item {job.item.key} ({job.item.origin}) failed: {outcome.result}")
                )
            bar.update()
