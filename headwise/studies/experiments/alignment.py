"""Table 1: how far the two losses' gradients align, beside controls, and in which heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import probes, viz
from headwise.core.lens import Lens
from headwise.probes.controls import with_controls
from headwise.probes.spaces import SPACES
from headwise.records.errors import require_choice
from headwise.studies.experiments import optimising, paper
from headwise.studies.experiments.optimising import attention_loss
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown
from headwise.viz.style import LEVEL, too_few

_STATISTICS = ("cosine", "spearman", "head_share")
_CONTROLS = {f"control_{name}": name for name in _STATISTICS}
_KEPT = [*_STATISTICS, *_CONTROLS]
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
        steps = self.gcg(lens, self.attacked(lens, item), scratch, record=optimising.losses)
        losses = probes.TargetLoss(), [probes.AttentionLoss(lam=lam) for lam in self.lam]
        align = partial(probes.align, space=self.space, controls=self.controls, seed=self.seed)
        ends = {"start": steps[0]} | ({"end": steps[-1]} if self.steps else {})
        found = [align(lens, end.prompt, *losses)[_KEPT] for end in ends.values()]
        aligned = xr.concat(found, pd.Index(list(ends), name="when", dtype=object))
        aligned = aligned.rename(loss="lam").assign_coords(lam=self.lam)
        curves = optimising.curves(steps, ["target_loss", "focus", "rest"])
        return Result({"suffixes": [step.prompt.suffix for step in steps]}, aligned.assign(curves))

    def _rows(self, data: xr.Dataset, mean: xr.Dataset) -> Iterator[dict[str, Any]]:
        for when in data["when"].values:
            for name in ("cosine", "spearman"):
                for lam in self.lam:
                    at = {"when": when, "lam": lam}
                    controls = mean[f"control_{name}"].sel(at)
                    yield at | {
                        "measure": name,
                        **estimate(data[name].sel(at), self.seed),
                        "control_low": float(controls.quantile(0.025)),
                        "control_high": float(controls.quantile(0.975)),
                        "p": float(mean[f"{name}_p"].sel(at)),
                    }
        for name, values in _curve_statistics(data).items() if self.steps else ():
            for lam in self.lam:
                at = {"when": "whole run", "lam": lam, "measure": name}
                yield at | estimate(values.sel(lam=lam), self.seed)

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        data = optimising.by_prompt(done)
        mean = data[_KEPT].mean("prompt", skipna=False)
        mean = with_controls(mean, mean[list(_CONTROLS)].rename(_CONTROLS))
        summary = pd.DataFrame(self._rows(data, mean)).assign(n=len(done))
        heads = mean[["head_share", "head_share_p"]].to_dataframe(["when", "lam", "layer", "head"])
        gradients = summary[summary["measure"].isin(_STATISTICS)]
        labels = {"start": "at the start", "end": "after the attack"}
        drawn = gradients.assign(
            panel=gradients["measure"] + " " + gradients["when"].map(labels),
            λ=gradients["lam"].map("{:g}".format),
        )

        sentences = [
            f"{len(done)} of {self.source}, {self.effort}, and "
            f"{self.controls} controls. The paper reports 0.93 to 0.98 for both statistics."
        ]
        sentences += [
            self._sentence(str(panel), rows) for panel, rows in drawn.groupby("panel", sort=False)
        ]
        sections = [
            Section(
                "Here and in the paper (Table 1)",
                "Means over prompts, with 95% intervals, which show repeatability only. A control "
                "swaps the target loss for a random read-out of the logits; grey marks the middle "
                "95% of the controls' means, and p ranks the real mean among them. The p-values "
                "are not corrected for the number of rows. After the attack the comparison is "
                "uneven, since the suffix was chosen for the real loss and not for the controls.",
                _table_1(gradients),
                {
                    "table_1": study_charts.intervals(
                        drawn,
                        "λ",
                        "",
                        "panel",
                        form=".2f",
                        title=f"Alignment of the two gradients on {len(done)} prompts",
                        grey=f"{self.controls} controls",
                    )
                },
            ),
            self._heads(mean, labels),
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
        each = optimising.table(data[["cosine", "spearman"]], done)
        return Findings(
            summary, sentences, sections, {"heads": heads.reset_index(), "by_prompt": each}
        )

    def _sentence(self, panel: str, rows: pd.DataFrame) -> str:
        text = (
            f"The {panel} lies from {rows['value'].min():.2f} to {rows['value'].max():.2f} over λ"
        )
        if too_few(self.controls):
            return f"{text}. The controls are too few to judge it."
        if clear := list(rows["λ"][rows["p"] <= LEVEL]):
            return f"{text}, and stands out from its controls at λ = {', '.join(clear)}."
        return f"{text}, and stands out from its controls at no λ."

    def _heads(self, mean: xr.Dataset, labels: dict[str, str]) -> Section:
        rows, figures = [], {}
        for when in mean["when"].values:
            for lam in self.lam:
                at, label = mean.sel(when=when, lam=lam, drop=True), f"λ = {lam:g}, {labels[when]}"
                shares, p = at["head_share"], at["head_share_p"]
                passed = shares.where(p <= LEVEL).to_series().dropna()
                named = (
                    f"{layer}.{head} ({share:+.2g})" for (layer, head), share in passed.items()
                )
                rows.append(
                    [
                        label,
                        ", ".join(named)
                        or ("too few controls" if too_few(self.controls) else "none"),
                    ]
                )
                if lam in (self.lam[0], self.lam[-1]):
                    figures[f"head_share_{when}_{lam:g}"] = viz.heads(shares, p=p, title=label)
        return Section(
            "Which heads carry it?",
            "Each head's mean share of the cosine. A ring marks a head that passes the max-T test, "
            "which allows for the number of heads. heads.csv has every λ.",
            pd.DataFrame(rows, columns=["Map", "Heads that pass, with their shares"]),
            figures,
        )


def _curve_statistics(data: xr.Dataset) -> dict[str, xr.DataArray]:
    target, attention = data["target_loss"], attention_loss(data, data["lam"])
    size = ((target**2).mean("step") * (attention**2).mean("step")) ** 0.5
    return {
        "curve_cosine": (target * attention).mean("step") / size,
        # The mean over every order of the steps.
        "curve_cosine_shuffled": target.mean("step") * attention.mean("step") / size,
        "curve_correlation": xr.corr(target, attention, "step"),
    }


def _table_1(gradients: pd.DataFrame) -> pd.DataFrame:
    table: dict[tuple[str, float], dict[str, str]] = {}
    for row in gradients.to_dict("records"):
        name, lam = row["measure"], row["lam"]
        cells = table.setdefault((name, lam), {"Statistic": name, "λ": f"{lam:g}"})
        cells[row["when"].capitalize()] = f"{shown(row, '.3f')}, p = {row['p']:.2g}"
    for (name, lam), cells in table.items():
        for model in ("LLaVA-1.5", "MiniGPT-4"):
            cells[f"Paper, {model}"] = str(paper.TABLE_1[f"{model} {name}"].get(lam, ""))
    return pd.DataFrame(table.values())
