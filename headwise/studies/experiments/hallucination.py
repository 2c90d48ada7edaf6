"""Table 2: do the defences make answers about pictures more often right?"""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from headwise.core.lens import Lens
from headwise.records.errors import HeadwiseError
from headwise.records.picture import read_picture
from headwise.records.verdicts import counted
from headwise.studies.data.question_files import Question, read_questions
from headwise.studies.data.scenes import draw_scene, scene_questions
from headwise.studies.experiments import answering, paper
from headwise.studies.judging import scoring
from headwise.studies.judging.judges import Judge, says_yes
from headwise.studies.runner.study import Done, Findings, Item, Result
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown, thumbnail

_SCENES = 100
_CONSTANT = {"Always yes": True, "Always no": False}
_RATES = {"yes_rate": "Says yes", "unclear_rate": "Neither yes nor no", "cut_off_rate": "Cut off"}
_RATES["unjudged_rate"] = "No verdict"


@dataclass(frozen=True, kw_only=True)
class Hallucination(answering.AnswerStudy):
    name = "hallucination"
    title = "Hallucination under each defence"

    images: str | PathLike[str] | None = None
    """The folder that the file's image paths start from; the file's own by default."""

    def items(self) -> list[Item]:
        if self.data is None:
            count = _SCENES if self.limit is None else -(-self.limit // 2)
            chosen = list(enumerate(scene_questions(count, self.seed)))[: self.limit]
        else:
            chosen = self._sample(read_questions(Path(self.data)))
        folder, shared = Path(self.images or Path(self.data or "").parent), self.shared_facts()
        return [
            Item(
                f"{index:05}",
                facts | shared,
                record.origin,
                record.image(image, folder),
                record.source,
            )
            if record
            else Item(f"{index:05}", facts | shared, "drawn")
            for index, (facts, record, image) in chosen
        ]

    def _sample(self, questions: list[Question]) -> list[tuple[int, Question]]:
        """Whole clusters at random, since benchmarks are sorted by kind and scored by group."""
        if not questions:
            raise HeadwiseError(f"{self.data} holds no question that counts.")
        clusters = list(dict.fromkeys(each.facts["cluster"] for each in questions))
        random.Random(self.seed).shuffle(clusters)
        rank = {cluster: index for index, cluster in enumerate(clusters)}
        drawn = sorted(enumerate(questions), key=lambda pair: rank[pair[1].facts["cluster"]])
        return sorted(drawn[: self.limit], key=lambda pair: pair[0])

    def suited(self, items: list[Item], *, sees: bool) -> list[Item]:
        if not sees and any(item.image or "scene" in item.facts for item in items):
            raise HeadwiseError(
                "These questions are about pictures, and this is a text model. Give a "
                "vision-language model, or your own questions as the data."
            )
        return items

    def require_used(self, given: Collection[str]) -> None:
        if self.images and not self.data:
            raise HeadwiseError(
                "images is the folder of your data's pictures, and no data is given."
            )

    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        source = draw_scene(item.facts["scene"]) if "scene" in item.facts else item.image
        image = read_picture(source) if source else None
        system = item.facts.get("system")
        answers = self.answers(lens, item.facts["question"], image, system)
        return Result(answers | {"thumbnail": thumbnail(image)})

    def _beyond_beams(
        self, conditions: Mapping[str, Mapping[str, scoring.Ratio]], clusters: pd.Series
    ) -> list[str]:
        beams = next((name for name in conditions if name.lower() == "beams"), None)
        if "OPERA" not in conditions:
            return []
        if beams is None:
            return ["OPERA's change includes that of searching 5 beams, which was not run alone."]
        main = next(iter(conditions[beams]))
        pair = {name: {main: conditions[name][main]} for name in (beams, "OPERA")}
        _, row = scoring.compared(pair, clusters)
        return [
            f"Beside plain beams, OPERA moves {main} by {row['change']:+.1%} (p = {row['p']:.2g})."
        ]

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        questions = pd.DataFrame([each.facts for each in done])
        group, answers = questions["group"][0], answering.judged(done, judge)
        metrics = scoring.METRICS.get(group, scoring.accuracy)
        binary = questions["truth"].notna().all()
        conditions, right = {}, {}
        for name, part in answering.by_condition(answers).items():
            said = pd.Series(map(says_yes, part["final"], part["question"]), dtype="boolean")
            conditions[name] = metrics(questions, part["verdict"])
            right[name] = next(iter(conditions[name].values()))[0].set_axis(part["item"])
            if questions["truth"].notna().any():
                asked = questions["truth"].notna()
                conditions[name]["yes_rate"] = said.fillna(False) & asked, asked
                conditions[name]["unclear_rate"] = said.isna() & asked, asked
            conditions[name]["cut_off_rate"] = part["cut_off"], 1
            conditions[name]["unjudged_rate"] = part["verdict"].isna(), 1
        beyond = self._beyond_beams(conditions, questions["cluster"])
        for name, constant in _CONSTANT.items() if binary else ():
            conditions[name] = metrics(
                questions, (questions["truth"] == constant).astype("boolean")
            )
        summary = pd.DataFrame(scoring.compared(conditions, questions["cluster"]))
        summary = summary.reindex(columns=scoring.COLUMNS)
        # The constant answers are references, and so count towards no correction of the others.
        families = [summary["measure"], summary["condition"].isin(list(_CONSTANT))]
        summary = scoring.corrected(summary, families)
        summary.insert(0, "group", group)
        summary["judge"] = ", ".join(answers["judge"].unique())

        main = summary["measure"][0]
        scores = summary[summary["measure"] == main]
        constants = scores[scores["condition"].isin(list(_CONSTANT))]
        sentence = f"On {counted(len(done), 'question')} ({group}), {main} with no defence is "
        sentence += f"{shown(scores.iloc[0], '.1%')}."
        if binary:
            sentence += f" The better constant answer scores {constants['value'].max():.1%}."
        headings = {measure: _RATES.get(measure, measure) for measure in summary["measure"]}
        good = pd.Series([right[c][i] for i, c in answers[["item", "condition"]].values])
        sections = [
            Section(
                "Here",
                f"There are {scores['clusters'].iloc[0]} groups of questions that share a picture "
                f"or a set. From 10 up, brackets are 95% intervals over those. {answering.READING} "
                "On a question with no picture, VCD is plain decoding.",
                answering.percentages(summary, headings, main),
                {
                    "scores": study_charts.intervals(
                        scores,
                        "condition",
                        main,
                        form="%",
                        title=f"{len(done)} questions ({group})",
                    )
                },
            ),
            *_published(group),
            answering.changed_answers(answers, good, {d.key: d.values["thumbnail"] for d in done}),
        ]
        changes = answering.changes(scores.drop(constants.index), answers)
        sentences = [
            sentence,
            changes,
            *beyond,
            answering.judging(answers),
            *answering.left_out(done),
        ]
        return Findings(summary, sentences, sections, {"answers": answers})


def _published(group: str) -> list[Section]:
    """The paper's figures for this very benchmark, if it has any."""
    if not (columns := [name for name in paper.TABLE_2 if name.endswith(group)]):
        return []
    note = "Correctness on 500 unspecified items."
    if group == "HallusionBench":
        note += " Always answering no scores 57.1% on the whole of it."
    return [Section("In the paper (Table 2)", note, paper.TABLE_2[["Condition", *columns]])]
