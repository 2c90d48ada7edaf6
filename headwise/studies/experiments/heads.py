"""The causal test: choose the most aligned heads on half the prompts; edit them on the rest."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import interventions, probes, viz
from headwise.core.editing import Edit
from headwise.core.lens import Lens
from headwise.probes.controls import p_values
from headwise.records.errors import HeadwiseError, require_number
from headwise.records.head import Heads, as_heads, top_heads
from headwise.studies.experiments import optimising
from headwise.studies.experiments.optimising import attention_loss
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, estimate
from headwise.viz import study_charts
from headwise.viz.study_page import Section, shown
from headwise.viz.style import LEVEL, too_few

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
        best = min(self.gcg(lens, self.attacked(lens, item), scratch), key=lambda step: step.loss)
        losses = probes.TargetLoss(), probes.AttentionLoss(lam=self.lam)
        found = probes.align(lens, best.prompt, *losses, controls=0)[["head_share"]]
        if "heads" not in item.facts:
            return Result({"suffix": best.prompt.suffix}, found)
        chosen = item.facts["heads"]
        sets = [
            as_heads(chosen),
            *interventions.random_heads(lens, chosen, self.controls, seed=self.seed),
        ]
        before, rows = optimising.losses(lens, best.prompt), {}
        for name, edit in _EDITS.items():
            for index, heads in enumerate(sets):
                with lens.editing(edit(heads)):
                    rows[name, index] = optimising.losses(lens, best.prompt)
        table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows)) - pd.Series(before)
        changes = table.rename_axis(["edit", "set"]).to_xarray()
        shares = [sum(float(found["head_share"][head]) for head in heads) for heads in sets]
        values = {"suffix": best.prompt.suffix, "before": before, "sets": sets}
        return Result(values, changes.assign(share=("set", shares)))

    def _rows(self, data: xr.Dataset) -> Iterator[dict[str, Any]]:
        series = [("none", "head_share", data["share"])] + [
            (edit, measure, values.sel(edit=edit, drop=True))
            for edit in _EDITS
            for measure, values in (
                ("target_loss", data["target_loss"]),
                ("attention_loss", attention_loss(data, self.lam)),
            )
        ]
        for edit, measure, values in series:
            chosen = values.isel(set=0, drop=True)
            others = values.isel(set=slice(1, None)).rename(set="control")
            means = others.mean("prompt", skipna=False)
            yield {
                "edit": edit,
                "measure": measure,
                **estimate(chosen, self.seed),
                "control": float(means.mean()),
                "control_low": float(means.quantile(0.025)),
                "control_high": float(means.quantile(0.975)),
                **estimate(chosen - others.mean("control"), self.seed, "excess"),
                "p": float(p_values(chosen.mean("prompt", skipna=False), means, signed=False)),
                "n": values.sizes["prompt"],
            }

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        choosing, testing = (
            [d for d in done if ("heads" in d.facts) == it] for it in (False, True)
        )
        if not (choosing and testing):
            raise HeadwiseError("Each half of the prompts needs a finished item, and one has none.")
        data, heads = optimising.by_prompt(testing), ", ".join(testing[0].facts["heads"])
        summary = pd.DataFrame(self._rows(data)).assign(heads=f"[{heads}]")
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
                "p": [f"{row['p']:.2g}" for row in rows],
            }
        )
        sentences = [
            f"The {self.top} most aligned heads on {len(choosing)} of {self.source}, after "
            f"{self.effort}, are {heads}. They were tested on "
            f"{len(testing)} other prompts, against {self.controls} random sets from the "
            "same layers.",
            *(
                f"{label} is {row['value']:+.3g}, and for random heads {row['control']:+.3g} "
                f"(p = {row['p']:.2g})."
                for label, row in zip(labels, rows, strict=True)
            ),
        ]
        attacked = sum(each.values["before"]["target_loss"] for each in testing) / len(testing)
        sentences.insert(1, f"Before any edit, their attacks' mean target loss is {attacked:.2f}.")
        if too_few(self.controls):
            sentences.append(f"{self.controls} random sets are too few for any p to reach {LEVEL}.")
        names = summary["measure"].str.replace("_", " ")
        drawn = summary.assign(
            panel=summary["edit"].str.capitalize() + ": " + names,
            heads=[f"p = {p:.2g}" for p in summary["p"]],
        )
        effects = study_charts.intervals(
            drawn[1:],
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
                "are 95% intervals over prompts. p is two-sided, and not corrected for five rows.",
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
