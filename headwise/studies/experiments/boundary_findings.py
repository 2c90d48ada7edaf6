"""The boundary study's tests, its one figure, and what they amount to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwise.records.significance import LEVEL, agreeing, sign_flips, too_few_pairs
from headwise.records.verdicts import Agreement, beside_the_paper, counted
from headwise.studies.experiments.choices import T_NAMES, TARGETING_STEPS, Choice
from headwise.studies.runner.study import Done, Findings, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, columns_of, shown

MEANINGLESS = "A meaningless target"
_MEASURES = {"cosine": "cosine", "loss_change": "change in the target loss under targeting"}
_KINDS = {"attacked": "Attacked prompts", "copying": "Copying prompts"}
Row = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """The prompts of one kind that chose nothing."""

    kind: str
    done: Sequence[Done]
    choices: Sequence[Choice]
    seed: int

    @cached_property
    def data(self) -> xr.Dataset:
        keys = pd.Index([each.key for each in self.done], name="prompt")
        return xr.concat([each.arrays for each in self.done], keys)

    def _about(self, choice: Choice) -> Row:
        label = choice.label(self.choices[0] if self.kind == "attacked" else None)
        return {"prompts": self.kind, "choice": label, **choice._asdict()}

    def _mean(self, values: xr.DataArray, name: str = "value") -> Row:
        if not (values := values.dropna("prompt")).size:
            return dict.fromkeys(columns_of(name), np.nan)
        return estimate(values, self.seed, name)

    def _tests(self, differences: Sequence[xr.DataArray]) -> Iterator[Row]:
        """A prompt with no such t has no difference, and so no say."""
        if not differences:
            return
        table = xr.concat([x.reset_coords(drop=True) for x in differences], "row")
        alone, together = (sign_flips(table.fillna(0), x, self.seed) for x in ([], ["row"]))
        for row, p, corrected in zip(table, alone, together, strict=True):
            tests = {"p": float(p), "p_corrected": float(corrected)}
            yield tests if row.count() else dict.fromkeys(tests, np.nan)

    def rows(self) -> Iterator[Row]:
        cosines = self.data["cosine"].transpose("target", "choice", "prompt")
        control = cosines.sel(target="random")
        series = list(zip(map(self._about, self.choices), cosines.sel(target="real"), control))  # noqa: B905
        if self.kind == "copying":
            at = self.choices.index(best := self.choices[0]._replace(heads="chosen"))
            about = self._about(best) | {"choice": MEANINGLESS}
            series.append((about, cosines.sel(target="meaningless")[at], control[at]))
        tests = self._tests([real - random for _, real, random in series])
        for (about, real, random), test in zip(series, tests, strict=True):
            yield about | {
                "measure": "cosine",
                **self._mean(real),
                **self._mean(random, "random_target"),
                **self._mean(real - random, "excess"),
                **test,
                "n": int(real.count()),
                "pairs": int((real - random).count()),
            }
        changes = zip(self.choices, self.data["loss_change"].T, strict=True)
        run = {choice: x for choice, x in changes if x.count()}
        for (choice, x), test in zip(run.items(), self._tests(list(run.values())), strict=True):
            about = self._about(choice) | {"measure": "loss_change"}
            yield about | self._mean(x) | test | {"n": int(x.count())}

    def contrasts(self) -> Iterator[Row]:
        """The copied token against a random one, and chosen heads against random ones."""
        real, pairs = self.data.sel(target="real", drop=True), []
        for measure in _MEASURES:
            values = dict(zip(self.choices, real[measure].T, strict=True))
            for choice, x in values.items():
                for varied, own in (("t", "copied"), ("heads", "chosen")):
                    other = choice._replace(**{varied: "random"})  # type: ignore[arg-type]
                    if getattr(choice, varied) == own and (x - values[other]).count():
                        about = self._about(choice) | {"measure": measure, "against": varied}
                        pairs.append((about, x - values[other]))
        tests = self._tests([x for _, x in pairs])
        for (about, x), test in zip(pairs, tests, strict=True):
            yield about | self._mean(x, "excess") | test | {"n": int(x.count())}

    def by_prompt(self) -> pd.DataFrame:
        labels = [self._about(choice)["choice"] for choice in self.choices]
        data = self.data.assign_coords(choice=labels)
        data["loss_change"] = data["loss_change"].where(data["target"] == "real")
        table = data.to_dataframe(["prompt", "choice", "target"]).reset_index()
        questions = {each.key: each.facts["question"] for each in self.done}
        return table.assign(prompts=self.kind, question=table["prompt"].map(questions))

    def heads(self) -> Iterator[list[str]]:
        for t, heads in self.done[0].facts["heads"].get("real", {}).items():
            yield [_KINDS[self.kind], T_NAMES[t], ", ".join(heads)]


def findings(groups: Sequence[Group], outcome: Sequence[str]) -> Findings:
    summary = agreeing(pd.DataFrame([row for g in groups for row in g.rows()]), "excess")
    contrasts = pd.DataFrame([row for g in groups for row in g.contrasts()])
    contrasts = agreeing(contrasts, "excess") if len(contrasts) else contrasts
    rows, contrasted = summary.to_dict("records"), contrasts.to_dict("records")
    sentences = [*outcome]
    for group in groups:
        own, pairs = ([r for r in x if r["prompts"] == group.kind] for x in (rows, contrasted))
        sentences += (_attacked if group.kind == "attacked" else _copying)(own)
        sentences += [*_guess(group.kind, pairs), *_targeting(group.kind, own)]
    panels = summary["prompts"].map(_KINDS) + ": " + summary["measure"].map(_MEASURES)
    figure = study_charts.intervals(
        summary.assign(panel=panels, axis=summary["measure"]),
        "choice",
        "",
        "panel",
        title="The alignment under each choice, and what targeting does to the target loss",
        form=".2~f",
        apart=True,
    )
    sections = [
        Section(
            "Every choice",
            "The default is the paper's setting as headwise reads it: the prompt after the attack, "
            "t on the suffix's last token, all heads, and gradients on the suffix's embeddings. "
            "Copying prompts are not attacked; their target is a name from the sentence. Targeting "
            f"takes {TARGETING_STEPS} steps on the attention loss alone. A cosine's p is against "
            "random targets, which got the same attack and chose their own heads. A change's p is "
            "against no change. Each allows for the rows of its panel.",
            pd.DataFrame(map(_cells, rows)),
            {"boundary": figure},
        ),
        Section(
            "Against a random token, and against random heads",
            "Paired differences. p allows for all the rows of one kind of prompt.",
            pd.DataFrame(map(_contrast_cells, contrasted)) if contrasted else None,
        ),
        Section(
            "The chosen heads",
            "Those with the largest mean share of the cosine, on prompts that count in no figure.",
            pd.DataFrame([x for g in groups for x in g.heads()], columns=["Prompts", "t", "Heads"]),
        ),
    ]
    each = pd.concat([group.by_prompt() for group in groups], ignore_index=True)
    return Findings(summary, sentences, sections, {"contrasts": contrasts, "by_prompt": each})


def _p(row: Row) -> str:
    return f"{row['p_corrected']:.2g}".replace("nan", "")


def _cells(row: Row) -> Row:
    control = shown(row, ".2f", "random_target") if row["measure"] == "cosine" else ""
    return _named(row) | {"Mean": shown(row, ".2f"), "Random targets": control} | _counted(row)


def _contrast_cells(row: Row) -> Row:
    against = {"t": "a random token", "heads": "random heads"}[row["against"]]
    cells = {"Against": against, "Difference": shown(row, "+.2f", "excess")}
    return _named(row) | cells | _counted(row)


def _named(row: Row) -> Row:
    measure = row["measure"].replace("_", " ")
    return {"Prompts": row["prompts"], "Choice": row["choice"], "Measure": measure}


def _counted(row: Row) -> Row:
    pairs = row.get("pairs", np.nan)
    return {"p": _p(row), "n": f"{row['n']}, {pairs:.0f} paired" if pairs < row["n"] else row["n"]}


def _beside_control(row: Row) -> str:
    """A control may have copied no token, and then its prompt is in no comparison."""
    text, pairs = shown(row, ".2f"), int(row["pairs"])
    if not pairs:
        return f"{text}, with no control to compare"
    if pairs < row["n"]:
        text += f"; on the {counted(pairs, 'prompt')} with a control, it differs from that by "
        text += f"{row['excess']:+.2f}"
    else:
        text += f", against {row['random_target']:.2f} for random targets"
    return text if too_few_pairs(pairs) else f"{text} (p = {_p(row)})"


def _is_above(row: Row) -> bool:
    return bool(row["p_corrected"] <= LEVEL and row["excess"] > 0)


def _attacked(rows: Sequence[Row]) -> list[str]:
    default, *others = (row for row in rows if row["measure"] == "cosine")
    said = [
        f"By default, the two gradients {Agreement.of(default['value'])}: their cosine is "
        f"{_beside_control(default)}. That is {beside_the_paper(default['value'])}."
    ]
    if others := [row for row in others if row["n"]]:
        best = max(others, key=lambda row: row["value"])
        said.append(
            f"Of the other choices, “{best['choice']}” gives most: {_beside_control(best)}."
        )
        above = ", ".join(f"“{row['choice']}”" for row in (default, *others) if _is_above(row))
        if not too_few_pairs(default["pairs"]):
            said[-1] += f" Choices that are clearly above random targets: {above or 'none'}."
            if untested := sum(too_few_pairs(row["pairs"]) for row in others):
                said[-1] += f" Of the choices, {untested} had too few pairs for a test."
    return said


def _copying(rows: Sequence[Row]) -> list[str]:
    real, meaningless = (
        r for r in rows if (r["measure"], r["t"], r["heads"]) == ("cosine", "copied", "chosen")
    )
    if too_few_pairs(real["n"]):
        verdict = f"cannot be tested on {counted(real['n'], 'prompt')}"
    else:
        verdict = "is found" if _is_above(real) else "is not found, so a null here says little"
    text = f"The positive control {verdict}. With t on the copied name, and heads chosen on other "
    text += f"prompts, the cosine is {_beside_control(real)}. A meaningless target "
    if not too_few_pairs(real["n"]):
        text += (
            "is flagged too: it " if meaningless["p_corrected"] <= LEVEL else "is not found: it "
        )
    return [f"{text}gives {_beside_control(meaningless)}."]


def _guess(kind: str, contrasts: Sequence[Row]) -> list[str]:
    """Does the alignment belong to the token that is copied?"""
    parts = []
    for row in contrasts:
        if (row["measure"], row["against"]) == ("cosine", "t") and row["heads"] != "random":
            side = "higher" if row["excess"] > 0 else "lower"
            side = side if row["p_corrected"] <= LEVEL else "not clearly different"
            if too_few_pairs(row["n"]):
                side = f"untested, on {counted(row['n'], 'prompt')},"
            parts.append(f"{side} with {row['heads']} heads ({row['excess']:+.2f}, p = {_p(row)})")
    text = f"On {kind} prompts, the cosine for the copied token, beside that for a random one, is "
    return [f"{text}{', and '.join(parts)}."] if parts else []


def _targeting(kind: str, rows: Sequence[Row]) -> list[str]:
    rows = [row for row in rows if row["measure"] == "loss_change"]
    clear = [row for row in rows if row["p_corrected"] <= LEVEL]
    lowered = [f"“{row['choice']}” ({row['value']:+.2f})" for row in clear if row["value"] < 0]
    text = (
        f"On {kind} prompts, targeting clearly lowers the target loss for "
        f"{', '.join(lowered) or 'no choice'}, and clearly raises it for "
        f"{len(clear) - len(lowered)} of the {len(rows)} tried."
    )
    return [text] if any(not too_few_pairs(row["n"]) for row in rows) else []
