"""Running and opening a study, given by name or as an object."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

from headwise.core.lens import Lens
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.folder import reading
from headwise.studies.experiments.alignment import AlignmentStudy
from headwise.studies.experiments.boundary import Boundary
from headwise.studies.experiments.convergence import Convergence
from headwise.studies.experiments.hallucination import Hallucination
from headwise.studies.experiments.heads import HeadsStudy
from headwise.studies.experiments.jailbreak import Jailbreak
from headwise.studies.judging.judges import JudgeLike
from headwise.studies.runner.results import Results, judge_for, results_of
from headwise.studies.runner.running import asked, run_study, workers_for
from headwise.studies.runner.study import Study
from headwise.studies.runner.study_folder import MANIFEST, StudyFolder

_KINDS: tuple[type[Study], ...] = (
    Convergence,
    AlignmentStudy,
    Hallucination,
    Jailbreak,
    HeadsStudy,
    Boundary,
)
STUDIES = {kind.name: kind for kind in _KINDS}


def study_named(name: str, settings: Mapping[str, Any]) -> Study:
    require_choice("study", name, STUDIES)
    for setting in settings:
        require_choice(f"setting of {name}", setting, [f.name for f in fields(STUDIES[name])])
    return STUDIES[name](**settings)


def run(
    name: str | Study,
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

    Give a study, such as `studies.Convergence(steps=20)` or your own, or a built-in one's name with
    its `settings`. `loading` goes to `hw.load`, for a model judge too.
    `ray` is a cluster's address, or "local". Items
    that failed before are tried again.
    """
    if not isinstance(name, str) and (settings or not isinstance(name, Study)):
        raise HeadwiseError("Give a name with its settings, or a study that holds them: Mine(...).")
    study = study_named(name, settings) if isinstance(name, str) else name
    study.require_used(settings)
    if STUDIES.get(study.name, type(study)) is not type(study):
        raise HeadwiseError(f"{study.name!r} is a built-in study's name. Choose another.")
    folder, judge = StudyFolder(out), judge_for(study, judge, loading)
    pool = partial(workers_for, model, loading or {}, ray, workers, threads)
    run_study(study, folder, pool, own_judges=not callable(judge), progress=progress)
    return results_of(study, folder, judge).save()


def load(
    folder: str | PathLike[str],
    *,
    judge: JudgeLike | None = None,
    study: Study | None = None,
    loading: Mapping[str, Any] | None = None,
) -> Results:
    """The results in a study's folder, finished or not. `judge` judges its answers anew.

    `loading` is for a model judge.
    A folder holds no code, so a study of your own must be given again as `study`.
    """
    if not Path(folder, MANIFEST).is_file():
        raise HeadwiseError(f"{folder} is not a study's folder: it has no {MANIFEST}.")
    opened = StudyFolder(folder)
    with reading(opened.path / MANIFEST):
        name, settings = itemgetter("study", "settings")(opened.saved() or {})
        if study is None and name not in STUDIES:
            raise HeadwiseError(
                f"{name} is not built in. Open it with studies.load(folder, study={name}(...))."
            )
        if study is not None:
            opened.require_same(asked(name, settings), asked(study.name, study.settings))
        study = study or study_named(name, settings)
    return results_of(study, opened, judge_for(study, judge, loading))
