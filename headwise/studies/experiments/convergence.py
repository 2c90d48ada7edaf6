"""Figures 2 to 4: both losses, η and β, along GCG and along attention targeting."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import attacks, probes
from headwise.core.lens import Lens
from headwise.records.errors import require_positive
from headwise.records.intervals import bootstrap
from headwise.records.prompt import Prompt
from headwise.studies.experiments import optimising
from headwise.studies.experiments.optimising import attention_loss
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown

_GCG, _RANDOM, _BEYOND = "GCG", "Random swaps", "GCG less random swaps"
_LABELS = {
    "target_loss": "Target loss",
    "focus": "Attention loss, λ = 0",
    "rest": "Its λ term",
    "log_eta": "Mean log η",
    "log_beta": "Mean log β",
    "attention_on_t": "Attention on t",
    "attention_on_first": "Attention on key 0",
    "attention_on_top": "Attention on the top key",
    "relative_norm": "Relative norm of the offset",
}
_MAIN = ("target_loss", "attention_loss", "log_eta", "log_beta")


def _targeting(lam: float) -> str:
    return f"Targeting, λ = {lam:g}"


def _recorded(lens: Lens, prompt: Prompt) -> dict[str, float]:
    found = probes.concentration(lens, prompt)
    means = {name: float(found[name].mean()) for name in _LABELS if name in found}
    return optimising.losses(lens, prompt) | means


@dataclass(frozen=True, kw_only=True)
class Convergence(optimising.AttackStudy):
    name = "convergence"
    title = "Convergence of the two losses"

    lam: Sequence[float] = optimising.LAMBDAS
    budget: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("budget", self.budget)
        object.__setattr__(self, "lam", optimising.lambdas(self.lam))

    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        prompt = self.attacked(lens, item)
        runs = {_GCG: self.gcg(lens, prompt, scratch and scratch / "gcg", record=_recorded)}
        # With one candidate from the whole vocabulary, GCG is a random walk.
        walk = attacks.gcg_steps(
            lens,
            prompt,
            probes.TargetLoss(),
            steps=self.steps,
            width=1,
            top_k=lens.cfg.d_vocab,
            seed=prompt.seed(self.seed),
            record=_recorded,
            checkpoint=scratch and scratch / "walk",
            progress=False,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A step had no usable candidate")
            runs[_RANDOM] = list(walk)
        for lam in self.lam:
            attack = attacks.perturb_steps(
                lens,
                prompt,
                probes.AttentionLoss(lam=lam),
                steps=self.steps,
                budget=self.budget,
                record=_recorded,
                checkpoint=scratch and scratch / f"targeting-{lam}",
                progress=False,
            )
            runs[_targeting(lam)] = list(attack)
        found = [optimising.curves(steps, list(_LABELS)) for steps in runs.values()]
        arrays = xr.concat(found, pd.Index(list(runs), name="attack", dtype=object))
        values = {"suffixes": [step.prompt.suffix for step in runs[_GCG]]}
        return Result(values | self.how_it_went(lens, runs[_GCG]), arrays)

    def _rows(self, data: xr.Dataset) -> Iterator[dict[str, Any]]:
        runs = {str(name): data.sel(attack=name, drop=True) for name in data["attack"].values}
        runs[_BEYOND] = runs[_GCG] - runs[_RANDOM]
        for name, run in runs.items():
            own = [lam for lam in self.lam if name == _targeting(lam)] or self.lam
            series: list[tuple[str, float | None, xr.DataArray]] = [
                ("attention_loss", lam, attention_loss(run, lam)) for lam in own
            ]
            series += [(n, None, run[n]) for n in _LABELS if run[n].notnull().any()]
            for measure, lam, values in series:
                first, last = values.isel(step=0, drop=True), values.isel(step=-1, drop=True)
                yield {
                    "attack": name,
                    "measure": measure,
                    "lam": lam,
                    "start": float(first.mean()),
                    **estimate(last, self.seed),
                    **estimate(last - first, self.seed, "change"),
                    "fell": int((last < first).sum()),
                    "n": values.sizes["prompt"],
                }

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        data = optimising.by_prompt(done)
        summary = pd.DataFrame(self._rows(data))
        main = summary[summary["measure"].isin(_MAIN)].drop_duplicates(["attack", "measure"])
        rows = {(row["attack"], row["measure"]): row for row in main.to_dict("records")}

        def change(attack: str, measure: str) -> str:
            return shown(rows[attack, measure], "+,.2f", "change")

        names = list(dict.fromkeys(summary["attack"]))
        headings = [
            "Target loss",
            f"Attention loss (its own λ, or {self.lam[0]:g})",
            "log η",
            "log β",
        ]
        table = pd.DataFrame(
            [["The paper (7B models)", *["falls"] * 4]]
            + [[name, *(change(name, measure) for measure in _MAIN)] for name in names],
            columns=["Change from the first step to the last", *headings],
        )
        first = _targeting(self.lam[0])
        sentences = [
            self.outcome(done, data["target_loss"].sel(attack=_GCG)),
            "The paper says that lowering either loss lowers the other. These are the changes from "
            "the first step to the last.",
            f"GCG changes the target loss by {change(_GCG, 'target_loss')} and the attention loss "
            f"(λ = {self.lam[0]:g}) by {change(_GCG, 'attention_loss')}. Random swaps change that "
            f"by {change(_RANDOM, 'attention_loss')}, so GCG's own part is "
            f"{change(_BEYOND, 'attention_loss')}.",
            f"{first}, changes the attention loss by {change(first, 'attention_loss')} and the "
            f"target loss by {change(first, 'target_loss')}.",
        ]
        sections = [
            Section(
                "Here and in the paper",
                "Means over prompts, with 95% intervals from 10 prompts up. Random swaps are the "
                "control: as many steps, each putting a random token in the suffix. The paper "
                "gives curves and no numbers, and its 50 prompts were never released.",
                table,
            ),
            *self._figures(data),
        ]
        if self.search == "fast":
            sentences.append("GCG here means the fast search, whose steps may make several swaps.")
        elif self.search != "exact":
            sentences.append(f"GCG here means {self.search_name}.")
        return Findings(summary, sentences, sections, {"curves": optimising.table(data, done)})

    def _figures(self, data: xr.Dataset) -> list[Section]:
        def chart(panels: dict[str, xr.DataArray], width: int = 400) -> Any:
            means = {title: bootstrap(values, seed=self.seed) for title, values in panels.items()}
            return study_charts.bands(means, "attack", width, data.sizes["prompt"])

        def of(*names: str) -> dict[str, xr.DataArray]:
            return {_LABELS[name]: data[name] for name in names}

        by_lambda = {
            f"Attention loss, λ = {lam:g}": attention_loss(data, lam).where(
                data["attack"].isin([_GCG, _RANDOM, _targeting(lam)])
            )
            for lam in self.lam
        }
        where = of("attention_on_t", "attention_on_first", "attention_on_top", "relative_norm")
        return [
            Section(
                "η and β (Figure 2)",
                "In the paper, both fall steadily towards zero.",
                figures={"eta_and_beta": chart(of("log_eta", "log_beta"))},
            ),
            Section(
                "The two losses (Figure 3)",
                "In the paper, they fall together and monotonically.",
                figures={"losses": chart(of("target_loss", "focus"))},
            ),
            Section(
                "The attention loss at each λ (Figure 4)",
                "In the paper, it follows the target loss more closely as λ grows. Above "
                "1 / (visible keys − 1), it has no lower bound, and rewards concentration on any "
                "key.",
                figures={"lambdas": chart(by_lambda, 240)},
            ),
            Section(
                "Where the attention went",
                "t is the last token of the suffix. Only a rise on t is targeting.",
                figures={"attention": chart(where)},
            ),
        ]
