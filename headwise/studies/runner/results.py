"""A study's tables, figures and report, made from its folder with no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from headwise.records.errors import HeadwiseError, require_choice, unknown
from headwise.records.folder import Folder, reading
from headwise.records.words import harmless
from headwise.studies.data.csv_output import as_csv
from headwise.studies.judging.judges import JudgeLike, as_judge
from headwise.studies.judging.verdicts import DEFAULT, Verdicts
from headwise.studies.runner.study import Study
from headwise.studies.runner.study_folder import MANIFEST, Contents, StudyFolder
from headwise.viz.study_page import Section, study_page
from headwise.viz.view import Page, View

# Format 1 has only a sample of the weights.
_ABOUT = (
    "model",
    "revision",
    "weights_digest",
    "weights_sample",
    "adapters",
    "dtype",
    "quantisation",
    "autocast",
)


class _Named(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise unknown("figure or table", name, self)


@dataclass(frozen=True, repr=False)
class Results:
    folder: Path
    summary: pd.DataFrame
    tables: Mapping[str, pd.DataFrame]
    figures: Mapping[str, View]
    sentences: list[str]
    failed: Mapping[str, str]
    """Each item that failed, and why."""
    report: Page
    verdicts: Verdicts | None

    def save(self, figures: str | None = None) -> "Results":
        """Write `summary.csv`, the other tables, `figures/` and `report.html` in the folder.

        The figures are SVG, and also `figures`, if that is "pdf", "png" or "html".
        """
        require_choice("file format", figures or "svg", ["svg", "pdf", "png", "html"])
        tables = {
            f"{n}.csv": as_csv(t) for n, t in {"summary": self.summary, **self.tables}.items()
        }
        drawn = {
            f"figures/{name}.{kind}": view.formats[f".{kind}"]()
            for name, view in self.figures.items()
            for kind in {"svg", figures or "svg"}
        }
        kept = self.verdicts.files() if self.verdicts else {}
        Folder(self.folder).write(
            drawn | kept | tables | {"report.html": self.report.html.encode()}
        )
        return self

    def __repr__(self) -> str:
        return harmless("\n".join(self.sentences))


def judge_for(
    study: Study, judge: JudgeLike | None, loading: Mapping[str, Any] | None
) -> JudgeLike | None:
    if judge is not None and not study.judged:
        raise HeadwiseError(f"The {study.name} study has no answers to judge.")
    return judge if judge is None or judge == DEFAULT else as_judge(judge, loading)


def results_of(study: Study, folder: StudyFolder, judge: JudgeLike | None) -> Results:
    manifest = folder.saved() or {}
    with reading(folder.path / MANIFEST):
        planned, model = dict(manifest["planned"]), dict(manifest["provenance"])
        about = {name: model[name] for name in _ABOUT if name in model}
        about["edits"] = manifest["identity"]["edits"]
    contents = folder.contents(planned)
    if not contents.done:
        causes = [f" Item {item} failed: {cause}" for item, cause in contents.failed.items()]
        raise HeadwiseError(f"No item in {folder.path} has finished.{''.join(causes[:1])}")
    verdicts = Verdicts(folder.path, judge) if study.judged else None
    found = study.findings(contents.done, verdicts and verdicts.judge)
    sentences = [*_cautions(contents), *found.sentences]
    sections = list(found.sections)
    if contents.failed:
        failures = pd.DataFrame(contents.failed.items(), columns=["Item", "Cause"])
        sections.append(
            Section("Items that failed", "The same command tries them again.", failures)
        )
    facts = [("Model", about), ("Settings", manifest["settings"])]
    facts += [("Data", {"read": manifest["read"]})] if manifest.get("read") else []
    facts += [("Machine", dict(machine)) for machine in contents.machines]
    title = f"{study.title} in {Path(model['model']).name or 'an unnamed model'}"
    return Results(
        folder.path,
        found.summary.assign(failed=len(contents.failed), unfinished=contents.unfinished),
        _Named(found.tables),
        _Named(pair for section in sections for pair in section.figures.items()),
        sentences,
        contents.failed,
        study_page(title, sentences, sections, facts),
        verdicts,
    )


def _cautions(contents: Contents) -> list[str]:
    total, said = len(contents.done) + len(contents.failed) + contents.unfinished, []
    if contents.failed:
        said.append(f"{len(contents.failed)} of {total} items failed, and count in no figure.")
    if contents.unfinished:
        said.append(f"{contents.unfinished} of {total} items have not been run yet.")
    if len(contents.machines) > 1:
        said.append(
            "Items ran on different devices, thread counts, chunk sizes or library versions, so "
            "an unbroken run may round differently."
        )
    return said
