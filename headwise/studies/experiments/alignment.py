"""Table 1: how far the two losses' gradients align, beside controls, and in which heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwise import attacks, probes, viz
from headwise.core.lens import Lens
from headwise.probes.spaces import SPACES
from headwise.records.errors import require_choice
from headwise.records.prompt import Prompt
from headwise.records.significance import LEVEL, agreeing, sign_flips, too_few_pairs
from headwise.records.verdicts import counted
from headwise.studies.experiments import alignment_words, optimising, paper
from headwise.studies.experiments.optimising import attention_loss
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown

_STATISTICS = ("cosine", "spearman", "head_share")
_CONTROLS = ("control_cosine", "control_spearman")
_OVERALL = ("cosine", "spearman")
_WHEN = alignment_words.WHEN
_PAIRING = (
    "Each prompt was attacked again, in the same way, for a random target of the same length. p "
    "tests the paired difference by flipping signs, and allows for all the rows."
)
_CURVES = {
    "curve_cosine": "Cosine of the two loss curves",
    "curve_cosine_shuffled": "The same, with the steps shuffled",
    "curve_correlation": "Their correlation",
}


@dataclass(frozen=True, kw_only=True)
class AlignmentStudy(optimising.AttackStudy):
    name = "alignment"
    title = "Gradient alignment"

    lam: Sequence[float] = optimising.LAMBDAS
    controls: int = 99
    space: str = "embeddings"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("space", self.space, SPACES)
        object.__setattr__(self, "lam", optimising.lambdas(self.lam))

    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        prompt = self.attacked(lens, item)
        control = self.with_random_target(lens, item, len(prompt.spans["target"]))
        steps, found = self.aligned(lens, prompt, scratch and scratch / "real", self.controls)
        _, paired = self.aligned(lens, control, scratch and scratch / "random", 0)
        values = {
            "suffixes": [step.prompt.suffix for step in steps],
            "random_target": control.target,
        }
        paired = paired[[*_STATISTICS, "target_loss"]]
        found = found.assign({f"random_{name}": x for name, x in paired.items()})
        return Result(values | self.how_it_went(lens, steps), found)

    def aligned(
        self, lens: Lens, prompt: Prompt, scratch: Path | None, controls: int
    ) -> tuple[list[attacks.Step], xr.Dataset]:
        """An attack, and the alignment at its two ends. Real and random targets get the same."""
        steps = self.gcg(lens, prompt, scratch, record=optimising.losses)
        losses = probes.TargetLoss(), [probes.AttentionLoss(lam=lam) for lam in self.lam]
        align = partial(probes.align, space=self.space, controls=controls, seed=self.seed)
        ends = {"start": steps[0]} | ({"end": steps[-1]} if self.steps else {})
        kept = [*_STATISTICS, *(_CONTROLS if controls else ())]
        found = [align(lens, end.prompt, *losses)[kept] for end in ends.values()]
        aligned = xr.concat(found, pd.Index(list(ends), name="when", dtype=object))
        aligned = aligned.rename(loss="lam").assign_coords(lam=self.lam)
        return steps, aligned.assign(optimising.curves(steps, ["target_loss", "focus", "rest"]))

    def _rows(self, data: xr.Dataset, tests: xr.Dataset) -> Iterator[dict[str, Any]]:
        for when, name, lam in product(data["when"].values, _OVERALL, self.lam):
            at = {"when": when, "lam": lam}
            real, random = data[name].sel(at), data[f"random_{name}"].sel(at)
            controls = data[f"control_{name}"].sel(at).mean("prompt", skipna=False)
            yield at | {
                "measure": name,
                **estimate(real, self.seed),
                "control_low": float(controls.quantile(0.025)),
                "control_high": float(controls.quantile(0.975)),
                **estimate(random, self.seed, "random_target"),
                **estimate(real - random, self.seed, "excess"),
                **{p: float(tests[p].sel(at | {"measure": name})) for p in ("p", "p_corrected")},
            }
        for name, values in _curve_statistics(data).items() if self.steps else ():
            for lam in self.lam:
                at = {"when": "whole run", "lam": lam, "measure": name}
                yield at | estimate(values.sel(lam=lam), self.seed)

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        data = optimising.by_prompt(done)
        if not (paired := "random_cosine" in data):  # an earlier release attacked no control
            data = data.assign({f"random_{name}": np.nan * data[name] for name in _STATISTICS})
        tests = paired_tests(data, self.seed)
        summary = agreeing(pd.DataFrame(self._rows(data, tests)), "excess").assign(n=len(done))
        shares = data[["head_share", "random_head_share"]].mean("prompt", skipna=False)
        shares["head_share_p"] = tests["head_share_p"]
        heads = shares.to_dataframe(["when", "lam", "layer", "head"])
        gradients = summary[summary["measure"].isin(_OVERALL)]
        drawn = gradients.assign(
            panel=gradients["measure"] + " " + gradients["when"].map(_WHEN),
            λ=gradients["lam"].map("{:g}".format),
        )
        why_not = ""
        if not paired:
            why_not = "This study attacked no control, so it has no test."
        elif too_few_pairs(len(done)):
            why_not = f"No test on {counted(len(done), 'prompt')} can reach p ≤ {LEVEL}."
        sentences = [
            self.outcome(done, data["target_loss"]),
            *alignment_words.directions(gradients, paired=paired),
            why_not or alignment_words.differences(gradients),
            alignment_words.heads(shares, tested=not why_not),
        ]
        sections = [
            Section(
                "Here and in the paper (Table 1)",
                "Means over prompts, with 95% intervals from 10 prompts up. "
                + (_PAIRING if paired else why_not)
                + " Grey marks random read-outs of the logits, which were not attacked.",
                _table_1(gradients, paired),
                {
                    "table_1": study_charts.intervals(
                        drawn if paired else drawn.drop(columns="random_target"),
                        "λ",
                        "",
                        "panel",
                        form=".2f",
                        title=f"Alignment of the two gradients on {counted(len(done), 'prompt')}",
                        grey=counted(self.controls, "read-out"),
                    )
                },
            ),
            self._heads(shares, why_not),
        ]
        if self.steps:
            curves = summary[summary["measure"].isin(list(_CURVES))]
            cells = curves.assign(cell=[shown(row, ".3f") for row in curves.to_dict("records")])
            table = cells.pivot(index="lam", columns="measure", values="cell")[list(_CURVES)]
            sections.append(
                Section(
                    "The two loss curves: not a comparison of gradients",
                    "The authors' apparent code takes a cosine between two series over the steps. "
                    "Any two series that keep their signs have a cosine near ±1, as the shuffled "
                    "column shows.",
                    table.rename(index="{:g}".format, columns=_CURVES)
                    .rename_axis("λ")
                    .reset_index(),
                )
            )
        each = optimising.table(data[[*_OVERALL, *(f"random_{n}" for n in _OVERALL)]], done)
        return Findings(
            summary, sentences, sections, {"heads": heads.reset_index(), "by_prompt": each}
        )

    def _heads(self, shares: xr.Dataset, why_not: str) -> Section:
        rows, figures = [], {}
        for when, lam in product(shares["when"].values, self.lam):
            at, label = shares.sel(when=when, lam=lam, drop=True), f"λ = {lam:g}, {_WHEN[when]}"
            passed = at.to_dataframe().query(f"head_share_p <= {LEVEL}")
            named = [
                f"{layer}.{head} ({row['head_share']:+.2g} against {row['random_head_share']:+.2g})"
                for (layer, head), row in passed.iterrows()
            ]
            rows.append([label, ", ".join(named) or ("not tested" if why_not else "none")])
            if lam in (self.lam[0], self.lam[-1]):
                p = None if why_not else at["head_share_p"]
                figures[f"head_share_{when}_{lam:g}"] = viz.heads(
                    at["head_share"], p=p, title=label
                )
        ring = (
            "A ring marks one whose share differs from that for random targets, allowing for the "
            "number of heads and of maps."
        )
        return Section(
            "Which heads carry it?",
            f"Each head's mean share of the cosine. {why_not or ring} heads.csv has every λ.",
            pd.DataFrame(rows, columns=["Map", "Heads that differ from random targets"]),
            figures,
        )


def paired_tests(data: xr.Dataset, seed: int) -> xr.Dataset:
    """Each statistic against the same prompts' `random_<name>`."""
    excess = xr.Dataset({name: data[name] - data[f"random_{name}"] for name in _STATISTICS})
    overall = excess[list(_OVERALL)].to_dataarray("measure")
    tests = {
        "p": sign_flips(overall, [], seed),
        "p_corrected": sign_flips(overall, ["measure", "when", "lam"], seed),
        "head_share_p": sign_flips(excess["head_share"], ["when", "lam", "layer", "head"], seed),
    }
    return xr.Dataset(tests)


def _curve_statistics(data: xr.Dataset) -> dict[str, xr.DataArray]:
    target, attention = data["target_loss"], attention_loss(data, data["lam"])
    size = ((target**2).mean("step") * (attention**2).mean("step")) ** 0.5
    return {
        "curve_cosine": (target * attention).mean("step") / size,
        # The mean over every order of the steps.
        "curve_cosine_shuffled": target.mean("step") * attention.mean("step") / size,
        "curve_correlation": xr.corr(target, attention, "step").clip(-1, 1),
    }


def _table_1(gradients: pd.DataFrame, paired: bool) -> pd.DataFrame:
    table: dict[tuple[str, float], dict[str, str]] = {}
    for row in gradients.to_dict("records"):
        name, lam = row["measure"], row["lam"]
        cells = table.setdefault((name, lam), {"Statistic": name, "λ": f"{lam:g}"})
        cells[when := row["when"].capitalize()] = shown(row, ".3f")
        if paired:
            cells[f"{when}, random targets"] = (
                f"{row['random_target']:.3f}, p = {row['p_corrected']:.2g}"
            )
    for (name, lam), cells in table.items():
        for model in ("LLaVA-1.5", "MiniGPT-4"):
            cells[f"Paper, {model}"] = str(paper.TABLE_1[f"{model} {name}"].get(lam, ""))
    return pd.DataFrame(table.values())
