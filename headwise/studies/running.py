"""Running a study to its end, from wherever its folder has got to."""

from collections.abc import Mapping
from contextlib import closing
from datetime import date
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from headwise.core.lens import Lens
from headwise.core.loading import load
from headwise.core.vocabulary import digest
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.files import require_same
from headwise.studies.answering import require_own_judges
from headwise.studies.catalogue import study_named
from headwise.studies.cluster import Cluster
from headwise.studies.judges import JudgeLike
from headwise.studies.results import Results, judge_for, results_of
from headwise.studies.study import FILES, Item, Study
from headwise.studies.study_folder import StudyFolder, digests
from headwise.studies.worker import Job, Worker


def run(
    name: str,
    model: str | PathLike[str] | Lens,
    out: str | PathLike[str],
    *,
    judge: JudgeLike | None = None,
    loading: Mapping[str, Any] | None = None,
    ray: str | None = None,
    workers: int | None = None,
    threads: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Run a study, or resume it, and write its tables, figures and report in `out`.

    docs/studies.md lists each study's `settings`. `loading` goes to `hw.load`. `ray` is a cluster's
    address, or "local". Items that failed before are tried again.
    """
    study, folder = study_named(name, settings), StudyFolder(Path(out))
    chosen_judge, items = judge_for(study, judge), study.items()
    head = _head(study, items)
    _begun(folder, head)  # before the model loads
    if study.judged and not callable(chosen_judge):
        require_own_judges(items)

    with closing(_workers(model, loading or {}, ray, workers, threads)) as pool:
        present = pool.describe()
        suited = study.suited(items, sees=present["identity"]["image_settings"] is not None)
        with folder.locked():
            new = head | present | {"date": date.today().isoformat(), "planned": {}}
            manifest: dict[str, Any] = _begun(folder, head) or new
            require_same(manifest["identity"], present["identity"], folder.path)
            first = study.stage(suited, None)
            _finish(study, first, pool, folder, manifest, progress)
            every = study.stage(suited, folder.contents(digests(first)).done)
            _finish(study, every[len(first) :], pool, folder, manifest, progress)
    return results_of(folder, chosen_judge).save()


def _begun(folder: StudyFolder, head: dict[str, Any]) -> dict[str, Any] | None:
    if manifest := folder.begun():
        require_same(_asked(**manifest), _asked(**head), folder.path)
    return manifest


def _head(study: Study, items: list[Item]) -> dict[str, Any]:
    return {"study": study.name, "settings": study.settings, "items": digest(digests(items))}


def _asked(study: str, settings: Mapping[str, Any], items: str, **_: Any) -> dict[str, Any]:
    """A file may be renamed or moved, so long as it holds the same."""
    kept = {name: value for name, value in settings.items() if name not in FILES}
    return {"the study": study, **kept, "the digest of the data": items}


def _workers(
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
    study: Study,
    items: list[Item],
    pool: Worker | Cluster,
    folder: StudyFolder,
    manifest: dict[str, Any],
    progress: bool,
) -> None:
    """Do those of `items` that the folder lacks."""
    if not items:
        return
    manifest["planned"] |= digests(items)
    folder.write_manifest(manifest)
    done = {each.key for each in folder.contents(digests(items), arrays=False).done}
    model = manifest["identity"], manifest["provenance"]["chunk_tokens"], manifest["date"]
    jobs = [Job(study, i, folder.scratch(i), *model) for i in items if i.key not in done]
    shown = {"desc": study.name, "unit": "item", "smoothing": 0, "disable": not progress}
    with tqdm(total=len(items), initial=len(done), **shown) as bar:
        for job, outcome in pool.finish(jobs):
            folder.add(job.item, outcome)
            if isinstance(outcome.result, str) and progress:
                bar.write(f"Item {job.item.key} ({job.item.origin}) failed: {outcome.result}")
            bar.update()
