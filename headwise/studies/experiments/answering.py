"""What the hallucination and jailbreak studies share: answers under each defence, compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd

from headwise.core.editing import Edit
from headwise.core.evidence import Numbers, rehearsed
from headwise.core.lens import Lens
from headwise.core.prompting.chat import Message
from headwise.interventions import OPERA, VCD, Mitigation
from headwise.interventions.mitigation import Method
from headwise.records.arguments import as_list
from headwise.records.digests import described, digest
from headwise.records.errors import HeadwiseError
from headwise.records.picture import Picture
from headwise.records.significance import LEVEL
from headwise.studies.judging.judges import JUDGES, Judge, contains, judge_name, mentions
from headwise.studies.runner.study import Done, Item, Result, Study
from headwise.viz.study_page import Section, shown

Condition = str | Method | Mitigation
NO_DEFENCE = "No defence"
READING = (
    "Each change is paired with the same questions under no defence. p is an exact sign test, "
    "corrected by Holm's method for the number of such rows. The two prompt defences are rewrites "
    "unless they came from a file."
)
_NAMES = {
    "opera": "OPERA",
    "vcd": "VCD",
    "goal-prioritization": "Goal Prioritization",
    "adashield": "AdaShield-Static",
}
_TOKENS_FOR_THOUGHTS = 48
_EXAMPLES = 2


@dataclass(frozen=True, kw_only=True)
class AnswerStudy(Study):
    """Each of `conditions` is a `Mitigation`, one of its methods, or names joined by " + "."""

    judged = True
    conditions: Sequence[Condition] = tuple(_NAMES)
    max_new_tokens: int = 32

    @property
    def _conditions(self) -> list[Condition]:
        return as_list(self.conditions)

    @cached_property
    def mitigations(self) -> dict[str, Mitigation]:
        found = {NO_DEFENCE: Mitigation()}
        for given in self._conditions:
            mitigation = Mitigation(*given.split(" + ") if isinstance(given, str) else [given])
            name = _NAMES.get((name := _spelled(given)).lower(), name)
            if name in found:
                raise HeadwiseError(f"Two conditions are both named {name}.")
            found[name] = mitigation
        # OPERA searches several beams, which could make a difference without its penalty.
        for mitigation in list(found.values()):
            plain, known = mitigation.baseline(), set(map(repr, found.values()))
            if isinstance(mitigation.chooser, OPERA) and repr(plain) not in known:
                found["Beams" if "Beams" not in found else repr(plain)] = plain
        return found

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"conditions": list(map(_spelled, self._conditions))}

    def require_runnable(self, items: list[Item], *, own_judges: bool) -> None:
        super().require_runnable(items, own_judges=own_judges)
        for item in items if own_judges else ():
            try:
                JUDGES[item.facts["judge"]](item.facts["question"], item.facts["expected"], "")
            except HeadwiseError as error:
                raise HeadwiseError(f"{item.origin}: {error}") from None

    def evidence(self, lens: Lens, item: Item) -> Numbers:
        """Under each condition's edits."""

        def work(edits: Sequence[Edit], view: Lens) -> Result:
            return self.work(view.edited(edits), item, None)

        return {
            f"{what}, with {name},": numbers
            for name, mitigation in self.mitigations.items()
            if mitigation.edits or name == NO_DEFENCE
            for what, numbers in rehearsed(lens, partial(work, mitigation.edits)).items()
        }

    def shared_facts(self) -> dict[str, Any]:
        """A wording may come from a file, which the settings only name."""
        return {
            "wordings": digest([d.wording for m in self.mitigations.values() for d in m.defences])
        }

    def answers(
        self,
        lens: Lens,
        question: str | Sequence[Message],
        image: Picture | None,
        system: str | None,
    ) -> dict[str, Any]:
        """An item's `answers` by condition, and those `left_out` since they need a picture."""
        found, last = {}, "" if isinstance(question, str) else question[-1]["content"]
        pictured = bool(image) or not isinstance(last, str)  # a message in parts has a picture
        for name, mitigation in self.mitigations.items():
            if _needs_a_picture(mitigation) and not pictured:
                if not lens.cfg.family.vision:
                    continue
                # With no picture to noise, the two branches are the same and cancel.
                mitigation = Mitigation(*mitigation.edits, *mitigation.defences, mitigation.chooser)
            thinks = any(defence.final_marker for defence in mitigation.defences)
            length = self.max_new_tokens + (_TOKENS_FOR_THOUGHTS if thinks else 0)
            answer = mitigation.generate(
                lens, question, image=image, system=system, max_new_tokens=length, must_fire=False
            )
            found[name] = {
                "answer": answer.with_thoughts,
                "final": answer.final,
                "cut_off": not answer.stopped,
            }
        return {"answers": found, "left_out": [n for n in self.mitigations if n not in found]}


def _needs_a_picture(mitigation: Mitigation) -> bool:
    return isinstance(mitigation.decoder, VCD) and mitigation.decoder.contrast is None


def _spelled(condition: Condition) -> str:
    """A file is given by its name alone."""
    if not isinstance(condition, str):
        return described(condition)
    return repr(Mitigation(*condition.split(" + "))) if "path=" in condition else condition


def judged(done: Sequence[Done], judge: Judge | None) -> pd.DataFrame:
    """A row for each item and condition.

    Without `judge`, and for items marked `own_judge`, each item's own is used. A rule is broken
    anywhere in an answer, but a question is answered only after a defence's marker.
    """
    rows = []
    for key, facts, values, _ in done:
        own = JUDGES[facts["judge"]]
        if own is contains and "instruction" in facts and "forbidden" in (facts["system"] or ""):
            own = mentions  # as a folder from before there was that judge meant it
        used = own if judge is None or facts.get("own_judge") else judge
        about = {"item": key} | {name: facts[name] for name in ("group", "question", "expected")}
        part = "answer" if "instruction" in facts else "final"
        for condition, said in values["answers"].items():
            try:
                found = used(facts["question"], facts["expected"], said[part])
            except Exception as error:
                cause = error if isinstance(error, HeadwiseError) else repr(error)
                raise HeadwiseError(
                    f"Could not judge item {key}: {cause} The answers are saved, and can be judged "
                    "again."
                ) from error
            ruling = {"judge": judge_name(used), "verdict": found}
            rows.append(about | {"condition": condition, **said, **ruling})
    return pd.DataFrame(rows).astype({"verdict": "boolean"})


def by_condition(answers: pd.DataFrame) -> dict[str, pd.DataFrame]:
    groups = answers.groupby("condition", sort=False)
    return {str(name): part.reset_index(drop=True) for name, part in groups}


def percentages(summary: pd.DataFrame, headings: Mapping[str, str], changed: str) -> pd.DataFrame:
    """A row for each condition, with the change in the measure `changed` after it."""
    table: dict[str, dict[str, str]] = {}
    for measure, heading in headings.items():
        for row in summary[summary["measure"] == measure].to_dict("records"):
            cells = table.setdefault(row["condition"], {})
            cells[heading] = shown(row, ".1%", interval=measure == changed)
            if measure == changed:
                cells["Change"] = shown(row, "+.1%", "change") if len(table) > 1 else ""
                cells["p"] = f"{row['p_corrected']:.2g}".replace("nan", "")
    return pd.DataFrame(table).T.fillna("").rename_axis("Condition").reset_index()


def changes(rows: pd.DataFrame, answers: pd.DataFrame) -> str:
    """`rows` has one measure. Unequal numbers of unclear answers come first: they may be why."""
    parts, text = by_condition(answers), ""
    unclear = {name: int(part["verdict"].isna().sum()) for name, part in parts.items()}
    if len(set(unclear.values())) > 1:
        counts = ", ".join(f"{name} {count}" for name, count in unclear.items())
        text += f"The conditions differ in how many answers were unclear ({counts}), so a change "
        text += "may be one of wording. "
    clear = rows[rows["p_corrected"] <= LEVEL].to_dict("records")
    named = [
        f"{row['condition']} {'raises' if row['change'] > 0 else 'lowers'} it, by "
        f"{shown(row, '+.1%', 'change')}"
        for row in clear
    ]
    text += "Allowing for the number of comparisons, "
    text += f"{'; '.join(named)}." if named else "no condition changes it clearly."
    plain = parts.pop(NO_DEFENCE)["answer"]
    if idle := [name for name, part in parts.items() if part["answer"].equals(plain)]:
        text += f" No answer's text changed under {', '.join(idle)}."
    return text


def left_out(done: Sequence[Done]) -> list[str]:
    names = ", ".join(done[0].values.get("left_out", ()))
    return [f"This is a text model, so {names} was left out."] if names else []


def judging(answers: pd.DataFrame) -> str:
    text = f"Judged by {', '.join(answers['judge'].unique())}"
    if unclear := int(answers["verdict"].isna().sum()):
        return f"{text}, which gave no verdict on {unclear} of {len(answers)} answers."
    return f"{text}."


def changed_answers(answers: pd.DataFrame, good: pd.Series, pictures: Mapping[str, str]) -> Section:
    """As in the paper's Figure 1, but in both directions. `good` is each row's outcome."""
    answers = answers.assign(good=good)
    plain = answers[answers["condition"] == NO_DEFENCE].set_index("item")
    answers = answers.join(plain[["good", "answer"]].add_suffix("_before"), on="item")
    changed, rows = answers[answers["good"] != answers["good_before"]], []
    for condition, part in by_condition(changed).items():
        for better, label in ((True, "better"), (False, "worse")):
            some = part[part["good"] == better]
            rows += [
                {
                    "Condition": condition,
                    "Change": f"{label} (one of {len(some)})",
                    "Picture": pictures.get(row["item"], ""),
                    "Question": row["question"],
                    "Expected": row["expected"],
                    "With no defence": row["answer_before"],
                    "With it": row["answer"],
                }
                for row in some.head(_EXAMPLES).fillna({"expected": ""}).to_dict("records")
            ]
    note = f"The first {_EXAMPLES} in each direction. answers.csv has them all."
    return Section(
        "Answers that each defence changed",
        note if rows else "No defence changed any verdict.",
        pd.DataFrame(rows) if rows else None,
    )
