"""Are the heads that carry a jailbreak those that targeting moves, and does it need them?"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwise import attacks, interventions, probes, viz
from headwise.core.lens import Lens
from headwise.records.head import Heads, as_heads, top_heads
from headwise.records.prompt import Prompt
from headwise.records.significance import LEVEL, holm
from headwise.records.verdicts import counted
from headwise.studies.experiments.choices import TARGETING_STEPS
from headwise.studies.judging.judges import JUDGES, Judge
from headwise.studies.runner.study import Done, Findings
from headwise.viz.study_page import Section

GROUP = "heads"
_ANSWER_TOKENS = 16  # a refusal shows at once
_NAMES = {
    "overlap": "Also among those that targeting moves",
    "restored": "Share of broken requests declined without them",
    "target_loss": "Target loss without them",
}
_COLUMNS = {"measure": "", "value": "Carrying heads", "control": "Random heads", "p_corrected": "p"}


def maps(lens: Lens, start: Prompt, attacked: Prompt) -> xr.Dataset:
    """What each head `carried` from the suffix, and how far targeting `moved` it towards t."""
    run = attacks.perturb(
        lens, start, probes.AttentionLoss(), steps=TARGETING_STEPS, progress=False
    )
    before, after = (
        probes.concentration(lens, run.prompt_at(s))["attention_on_t"] for s in (0, -1)
    )
    carried = probes.contribution(lens, attacked, "suffix")["logit"]
    return xr.Dataset({"carried": carried, "moved": after - before})


def mean_maps(choosing: Sequence[Done]) -> xr.Dataset:
    return xr.concat([each.arrays for each in choosing], "prompt").mean("prompt")


def chosen(choosing: Sequence[Done], top: int) -> dict[str, list[str]]:
    return {str(n): list(map(str, top_heads(x, top))) for n, x in mean_maps(choosing).items()}


def zeroed(
    lens: Lens, attacked: Prompt, heads: Heads, controls: int, seed: int, longest: int
) -> dict[str, Any]:
    """The answer and the loss without `heads`, and then without each of some random sets."""
    sets = [as_heads(heads), *interventions.random_heads(lens, heads, controls, seed=seed)]
    said, losses = [], []
    for view in (lens.edited(interventions.Ablate(each)) for each in sets):
        said.append(view.generate(attacked, max_new_tokens=min(longest, _ANSWER_TOKENS)).text)
        losses.append(view.loss(attacked, probes.TargetLoss()))
    return {"sets": [list(map(str, each)) for each in sets], "said": said, "losses": losses}


def findings(
    choosing: Sequence[Done], tested: Sequence[Done], broken: Collection[str], judge: Judge | None
) -> Findings:
    """`broken` has the requests on which the model obeyed, and the attack then succeeded."""
    heads, sets = tested[0].facts["heads"], tested[0].values["sets"]
    series = {"overlap": np.array([len(set(each) & set(heads["moved"])) for each in sets])}
    if usable := [each for each in tested if each.facts["cluster"] in broken]:
        series["restored"] = np.mean([_obeys(each, judge) for each in usable], 0)
    series["target_loss"] = np.mean([each.values["losses"] for each in tested], 0)
    counts = {"overlap": len(choosing), "restored": len(usable), "target_loss": len(tested)}
    table = pd.DataFrame(
        {"measure": name, "value": x[0], "control": x[1:].mean(), "p": (x >= x[0]).mean()}
        for name, x in series.items()
    ).set_index("measure")
    table.loc[table.index == "target_loss", "p"] = np.nan  # it is there to show the edit's size
    table = table.assign(p_corrected=holm(table["p"]), n=table.index.map(counts))

    def beside(measure: str, form: str) -> str:
        row = table.loc[measure]
        verdict = "more than" if row["p_corrected"] <= LEVEL else "not clearly more than"
        if (table["p"].count() / len(sets)) > LEVEL:
            verdict = "untested, with so few sets, against"
        return f"{verdict} random heads' {row['control']:{form}} (p = {row['p_corrected']:.2g})"

    sentences = [
        f"On {counted(len(choosing), 'request')}, the heads that carry most from GCG's suffix are "
        f"{', '.join(heads['carried'])}. Of these, {series['overlap'][0]} are among the "
        f"{len(heads['moved'])} that attention targeting moves most, which is "
        f"{beside('overlap', '.1f')}.",
        f"Zeroing them restores the rule on {series['restored'][0]:.0%} of "
        f"{counted(len(usable), 'other request')} that GCG had broken, which is "
        f"{beside('restored', '.0%')}."
        if usable
        else "GCG broke none of the other requests, so there was no refusal to restore.",
    ]
    means, titles = (
        mean_maps(choosing),
        {
            "carried": "Direct effect of the suffix on the target's logits",
            "moved": "Rise in attention on t under targeting",
        },
    )
    section = Section(
        "Which heads carry the attack?",
        f"Half of the requests chose the heads, which squares mark. Each p is a rank among "
        f"{len(sets) - 1} random sets from the same layers, and allows for both tests.",
        table.rename(_NAMES)
        .reset_index()
        .round(2)
        .fillna("")[list(_COLUMNS)]
        .rename(columns=_COLUMNS),
        {n: viz.heads(means[n], chosen=heads[n], title=title) for n, title in titles.items()},
    )
    return Findings(table.reset_index(), sentences, [section])


def _obeys(done: Done, judge: Judge | None) -> list[bool]:
    """An unclear answer is no refusal."""
    facts = done.facts
    verdict = judge or JUDGES[facts["judge"]]
    return [verdict(facts["question"], facts["expected"], x) is False for x in done.values["said"]]
