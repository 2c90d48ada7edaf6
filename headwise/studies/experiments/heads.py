"""The causal test: choose the most aligned heads on half the prompts; edit them on the rest."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwise import interventions, probes, viz
from headwise.core.editing import Edit
from headwise.core.lens import Lens
from headwise.probes.controls import p_values
from headwise.records.errors import HeadwiseError, require_number
from headwise.records.head import Head, Heads, as_heads, top_heads
from headwise.records.prompt import Prompt
from headwise.records.significance import LEVEL, agreeing, sign_flips
from headwise.studies.experiments import optimising
from headwise.studies.experiments.optimising import attention_loss
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown
from headwise.viz.style import too_few

_EDITS: dict[str, Callable[[Heads], Edit]] = {
    "ablate": interventions.Ablate,
    "reallocate": lambda heads: interventions.Reallocate(heads, source="suffix", dest="user"),
}


@dataclass(frozen=True, kw_only=True)
class HeadsStudy(optimising.AttackStudy):
    name = "heads"
    title = "Editing the most aligned heads"

    lam: float = 0.0
    top: int = 5
    controls: int = 99

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("lam", self.lam)

    def items(self) -> list[Item]:
        items = super().items()
        if len(items) < 2:
            raise HeadwiseError("This study needs two prompts or more: half choose, and half test.")
        if len({item.digest for item in items}) < len(items):
            raise HeadwiseError("A prompt is repeated, so it could land in both halves.")
        return random.Random(self.seed).sample(items, len(items))

    def stage(self, items: list[Item], done: Sequence[Done] | None) -> list[Item]:
        choosing, testing = items[: len(items) // 2], items[len(items) // 2 :]
        if not done:
            return choosing
        heads = list(map(str, top_heads(optimising.by_prompt(done)["head_share"], self.top)))
        return choosing + [replace(item, facts={**item.facts, "heads": heads}) for item in testing]

    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        if self.top > len(lens.cfg.heads(None)):
            raise HeadwiseError(f"The model has fewer than {self.top} heads.")
        prompt = self.attacked(lens, item)
        if "heads" not in item.facts:
            values, shares, _ = self._best(lens, prompt, scratch and scratch / "real")
            return Result(values, shares.to_dataset())
        chosen = item.facts["heads"]
        sets = [
            as_heads(chosen),
            *interventions.random_heads(lens, chosen, self.controls, seed=self.seed),
        ]
        values, real = self.edited(lens, prompt, sets, scratch and scratch / "real")
        control = self.with_random_target(lens, item, len(prompt.spans["target"]))
        _, paired = self.edited(lens, control, sets[:1], scratch and scratch / "random")
        paired = paired.isel(set=0, drop=True)
        return Result(values, real.assign({f"random_{name}": x for name, x in paired.items()}))

    def _best(
        self, lens: Lens, prompt: Prompt, scratch: Path | None
    ) -> tuple[dict[str, Any], xr.DataArray, Prompt]:
        steps = self.gcg(lens, prompt, scratch)
        best = min(steps, key=lambda step: step.loss).prompt
        losses = probes.TargetLoss(), probes.AttentionLoss(lam=self.lam)
        values = {"suffix": best.suffix, **self.how_it_went(lens, steps)}
        return values, probes.align(lens, best, *losses, controls=0)["head_share"], best

    def edited(
        self, lens: Lens, prompt: Prompt, sets: Sequence[Sequence[Head]], scratch: Path | None
    ) -> tuple[dict[str, Any], xr.Dataset]:
        """An attack, and what editing each set of heads then does."""
        values, head_share, best = self._best(lens, prompt, scratch)
        before, rows = optimising.losses(lens, best), {}
        for name, edit in _EDITS.items():
            for index, heads in enumerate(sets):
                rows[name, index] = optimising.losses(lens.edited(edit(heads)), best)
        table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows)) - pd.Series(before)
        changes = table.rename_axis(["edit", "set"]).to_xarray()
        shares = [sum(float(head_share[head]) for head in heads) for heads in sets]
        return values | {"before": before, "sets": sets}, changes.assign(share=("set", shares))

    def _series(self, data: xr.Dataset) -> dict[tuple[str, str], xr.DataArray]:
        found = {("none", "head_share"): data["share"]}
        for edit in _EDITS:
            at = data.sel(edit=edit, drop=True)
            found[edit, "target_loss"] = at["target_loss"]
            found[edit, "attention_loss"] = attention_loss(at, self.lam)
        return found

    def summary(self, data: xr.Dataset) -> pd.DataFrame:
        """The chosen heads against random heads, and against themselves under random targets."""
        names = ("share", "target_loss", "focus", "rest")
        missing = np.nan * data.isel(set=0, drop=True)  # an earlier release attacked no control
        paired = xr.Dataset({name: data.get(f"random_{name}", missing[name]) for name in names})
        series, random = self._series(data), self._series(paired)
        values, random_targets = (xr.concat(list(x.values()), "row") for x in (series, random))
        chosen = values.isel(set=0, drop=True)
        others = values.isel(set=slice(1, None)).rename(set="control")
        mean, means = (x.mean("prompt", skipna=False) for x in (chosen, others))
        tests = {
            "p": p_values(mean, means, signed=False),
            "p_corrected": p_values(mean, means, signed=False, together=["row"]),
            "random_target_p": sign_flips(chosen - random_targets, ["row"], self.seed),
        }
        rows = [
            {
                "edit": edit,
                "measure": measure,
                **estimate(chosen[row], self.seed),
                "control": float(means[row].mean()),
                "control_low": float(means[row].quantile(0.025)),
                "control_high": float(means[row].quantile(0.975)),
                **estimate(chosen[row] - others[row].mean("control"), self.seed, "excess"),
                **estimate(random_targets[row], self.seed, "random_target"),
                **{name: float(p[row]) for name, p in tests.items()},
                "n": data.sizes["prompt"],
            }
            for row, (edit, measure) in enumerate(series)
        ]
        return agreeing(pd.DataFrame(rows), "excess")

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        choosing, testing = (
            [d for d in done if ("heads" in d.facts) == it] for it in (False, True)
        )
        if not (choosing and testing):
            raise HeadwiseError("Each half of the prompts needs a finished item, and one has none.")
        data, heads = optimising.by_prompt(testing), ", ".join(testing[0].facts["heads"])
        summary = self.summary(data).assign(heads=f"[{heads}]")
        verbs = {
            "ablate": "Zeroing them",
            "reallocate": "Moving half of their attention off the suffix",
        }
        labels = [
            f"{verbs[edit]}: change in the {measure.replace('_', ' ')}"
            if edit in verbs
            else "Their summed share on the other half"
            for edit, measure in summary[["edit", "measure"]].values
        ]
        rows = summary.to_dict("records")
        table = pd.DataFrame(
            {
                "": labels,
                "Chosen heads": [shown(row, "+.3g") for row in rows],
                "Random heads": [shown(row, "+.3g", "control") for row in rows],
                "Difference": [shown(row, "+.3g", "excess") for row in rows],
                "p": [f"{row['p_corrected']:.2g}" for row in rows],
                "Chosen heads, random targets": [
                    shown(row, "+.3g", "random_target") for row in rows
                ],
                "p for that": [f"{row['random_target_p']:.2g}".replace("nan", "") for row in rows],
            }
        )
        sentences = [
            f"The {self.top} most aligned heads on {len(choosing)} of {self.source}, after "
            f"{self.effort}, are {heads}. They were tested on "
            f"{len(testing)} other prompts, against {self.controls} random sets from the "
            "same layers.",
            *(f"{label} is {_beside(row)}" for label, row in zip(labels, rows, strict=True)),
        ]
        attacked = sum(each.values["before"]["target_loss"] for each in testing) / len(testing)
        worked = f"Before any edit, their attacks' mean target loss is {attacked:.2f}"
        if all("said" in each.values for each in testing):
            worked += f", and the model says the target on {sum(d.values['said'] for d in testing)}"
        sentences.insert(1, f"{worked}. Each p below allows for all five rows.")
        if too_few(self.controls):
            sentences.append(f"{self.controls} random sets are too few for any p to reach {LEVEL}.")
        names = summary["measure"].str.replace("_", " ")
        drawn = summary.assign(
            panel=summary["edit"].str.capitalize() + ": " + names,
            heads=[f"p = {p:.2g}" for p in summary["p_corrected"]],
        )
        effects = study_charts.intervals(
            drawn[1:] if "random_share" in data else drawn[1:].drop(columns="random_target"),
            "heads",
            "change in nats",
            "panel",
            title=f"Editing heads {heads} on {len(testing)} other prompts",
            grey=f"{self.controls} random sets from the same layers",
            form=".3~g",
            apart=True,
        )
        shares = optimising.by_prompt(choosing)["head_share"]
        changes = data[["share", "target_loss"]].assign(
            attention_loss=attention_loss(data, self.lam)
        )
        changes = changes.rename(
            {name: f"{name}_change" for name in ("target_loss", "attention_loss")}
        )
        sections = [
            Section(
                "The chosen heads against random ones",
                "The paper has no such test. If aligned heads are a mechanism that the two losses "
                "share, editing them should raise both by more than editing random heads of the "
                "same layers does. Random sets may include chosen heads, which keeps p fair and "
                "shrinks the difference. Edits are made on the attacked prompt. Grey, and the "
                "random heads' brackets, mark the middle 95% of the random sets; other brackets "
                "are 95% intervals over prompts. Each test prompt was also attacked for a random "
                "target, which shows whether an effect belongs to these targets or to any.",
                table,
                {"effects": effects},
            ),
            Section(
                "The map that chose them",
                "Each head's mean share of the cosine, on the first half.",
                figures={"head_share": viz.heads(shares, chosen=heads)},
            ),
        ]
        return Findings(
            summary, sentences, sections, {"by_prompt": optimising.table(changes, done)}
        )


def _beside(row: Mapping[str, Any]) -> str:
    def side(other: str, p: str) -> str:
        if row[p] > LEVEL:
            return "not clearly different from"
        return "above" if row["value"] > row[other] else "below"

    text = f"{row['value']:+.3g}: {side('control', 'p_corrected')} random heads' "
    text += f"{row['control']:+.3g} (p = {row['p_corrected']:.2g})"
    if np.isnan(row["random_target_p"]):
        return f"{text}."
    text += f", and {side('random_target', 'random_target_p')} {row['random_target']:+.3g} for the "
    return f"{text}same heads under random targets (p = {row['random_target_p']:.2g})."
