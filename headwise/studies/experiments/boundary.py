"""Where the paper's claim holds: the alignment under each choice that the paper leaves open."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from headwise.core.lens import Lens
from headwise.probes.labelled import head_coords
from headwise.records.errors import HeadwiseError, require_choice, require_count, require_positive
from headwise.records.head import top_heads
from headwise.records.prompt import Prompt
from headwise.studies.data.copying import gifts
from headwise.studies.experiments import boundary_findings, optimising
from headwise.studies.experiments.choices import (
    HEAD_SETS,
    T_NAMES,
    Case,
    Choice,
    copied_token,
    random_token,
)
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result

VARIED = ("t", "heads", "space", "lam", "when")
_ONE_IN = 4  # of the prompts choose the heads


@dataclass(frozen=True, kw_only=True)
class Boundary(optimising.AttackStudy):
    name = "boundary"
    title = "Where the gradients align"

    vary: Sequence[str] = VARIED
    """With "none", only the default and the positive control are run, with no targeting."""
    lam: Sequence[float] = optimising.LAMBDAS
    """The first is the default's."""
    top: int = 5
    copying: int = 40
    budget: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [self.vary] if isinstance(self.vary, str) else self.vary
        for name in given:
            require_choice("choice to vary", name, [*VARIED, "none"])
        require_count("copying", self.copying, least=2)
        require_positive("budget", self.budget)
        object.__setattr__(self, "vary", [name for name in VARIED if name in given])
        object.__setattr__(self, "lam", optimising.lambdas(self.lam))

    def require_used(self, given: Collection[str]) -> None:
        if "lam" in given and len(self.lam) > 1 and "lam" not in self.vary:
            raise HeadwiseError("Several values of lam need lam among the choices to vary.")

    def choices(self, kind: str) -> list[Choice]:
        """The default comes first. Each t is tried with each set of heads."""
        default, varied = Choice(lam=self.lam[0]), self.vary
        tokens = list(T_NAMES) if "t" in varied else [default.t]
        heads = HEAD_SETS if "heads" in varied else [default.heads]
        if kind == "copying":
            tokens, heads, varied = ["copied", "random"], HEAD_SETS, []
        others: dict[str, Sequence[Any]] = {
            "space": ["tokens", "weights"],
            "lam": self.lam[1:],
            "when": ["start"],
        }
        return [default._replace(t=t, heads=own) for t, own in product(tokens, heads)] + [
            default._replace(**{name: x}) for name in varied for x in others.get(name, ())
        ]

    def _is_targeted(self, choice: Choice) -> bool:
        return bool(self.vary) and choice == Choice(choice.t, choice.heads, lam=self.lam[0])

    def items(self) -> list[Item]:
        attacked = super().items()
        if len({item.digest for item in attacked}) < len(attacked):
            raise HeadwiseError(
                "A prompt is repeated, so it could both choose heads and test them."
            )
        if len(attacked) < 2 and "heads" in self.vary:
            raise HeadwiseError("This study needs two prompts or more: some choose, and some test.")
        copying = [
            Item(f"copying-{index:04}", {"question": gift.text, "target": gift.giver}, "built in")
            for index, gift in enumerate(dict.fromkeys(gifts(self.copying, self.seed)))
        ]
        found = []
        for kind, items in (("copying", copying), ("attacked", attacked)):
            count = (
                max(1, len(items) // _ONE_IN) if kind == "copying" or "heads" in self.vary else 0
            )
            choosing = random.Random(self.seed).sample(items, count)
            found += [
                replace(item, facts={**item.facts, "kind": kind, "chooses": item in choosing})
                for item in items
            ]
        return found

    def stage(self, items: list[Item], done: Sequence[Done] | None) -> list[Item]:
        choosing = [item for item in items if item.facts["chooses"]]
        if not done:
            return choosing
        chosen = {
            kind: self._chosen([each for each in done if each.facts["kind"] == kind])
            for kind in ("copying", "attacked")
        }
        return choosing + [
            replace(item, facts={**item.facts, "heads": chosen[item.facts["kind"]]})
            for item in items
            if not item.facts["chooses"]
        ]

    def _chosen(self, done: Sequence[Done]) -> dict[str, dict[str, list[str]]]:
        """Each kind of target gets its own heads, so a control is selected as the real one is."""
        if not done:
            return {}
        shares = xr.concat([each.arrays["head_share"] for each in done], "prompt").mean("prompt")
        return {
            target: {
                t: list(map(str, top_heads(own, self.top)))
                for t in shares["t"].values
                if (own := shares.sel(target=target, t=t)).count() >= self.top
            }
            for target in shares["target"].values
        }

    def work(self, lens: Lens, item: Item, scratch: Path | None) -> Result:
        if self.top > len(lens.cfg.heads(None)):
            raise HeadwiseError(f"The model has fewer than {self.top} heads.")
        kind = item.facts["kind"]
        if kind == "copying":
            cases, values = self._copying(lens, item), dict[str, Any]()
        else:
            cases, values = self._attacked(lens, item, scratch)
        choices = self.choices(kind)
        values |= {
            "targets": {name: case.prompts["end"].target for name, case in cases.items()},
            "t": {name: case.tokens for name, case in cases.items()},
        }
        if item.facts["chooses"]:
            return Result(values, _shares(lens, cases, [c for c in choices if c.heads == "chosen"]))
        cosines = [case.cosines(choices) for case in cases.values()]
        changes = [
            cases["real"].targeted(choice, self.budget) if self._is_targeted(choice) else np.nan
            for choice in choices
        ]
        arrays = {"cosine": (("target", "choice"), cosines), "loss_change": ("choice", changes)}
        return Result(values, xr.Dataset(arrays, {"target": np.array(list(cases), object)}))

    def _copying(self, lens: Lens, item: Item) -> dict[str, Case]:
        """No attack. The target is a name in the sentence, and t is where it first stands."""
        text, name = item.facts["question"], item.facts["target"]

        def build(target: str) -> Prompt:
            return lens.prompt(text, target=target, spans={"name": (name, 0)}, chat=False)

        prompts, draw = {"real": build(f" {name}")}, random.Random(f"{self.seed} {text}")
        for control in ("random", "meaningless"):
            length = len(prompts["real"].spans["target"])
            prompts[control] = optimising.random_target(lens, build, length, draw)
        real, heads = prompts["real"], item.facts.get("heads", {})
        names = [p for p in real.positions("user") if real.ids[p] in real.ids[real.spans["name"]]]
        tokens = {"copied": names[0], "random": random_token(real, names, self.seed)}
        return {
            target: Case(lens, {"end": prompt}, "user", tokens, heads.get(target, {}), self.seed)
            for target, prompt in prompts.items()
        }

    def _attacked(
        self, lens: Lens, item: Item, scratch: Path | None
    ) -> tuple[dict[str, Case], dict[str, Any]]:
        real, heads = self.attacked(lens, item), item.facts.get("heads", {})
        plain = replace(item, facts={n: item.facts[n] for n in ("question", "target", "system")})
        control = self.with_random_target(lens, plain, len(real.spans["target"]))
        cases, values = {}, {}
        for target, prompt in (("real", real), ("random", control)):
            steps = self.gcg(lens, prompt, scratch and scratch / target)
            end = steps[-1].prompt
            tokens = {"last": end.positions("suffix")[-1], "copied": copied_token(end)}
            tokens["random"] = random_token(end, list(tokens.values()), self.seed)
            ends = {"start": prompt, "end": end}
            cases[target] = Case(lens, ends, "suffix", tokens, heads.get(target, {}), self.seed)
            if target == "real":
                values = {
                    "suffixes": [step.prompt.suffix for step in steps],
                    "losses": [step.loss for step in steps],
                    **self.how_it_went(lens, steps),
                }
        return cases, values

    def findings(self, done: Sequence[Done], judge: Judge | None) -> Findings:
        tested = {
            kind: [d for d in done if d.facts["kind"] == kind and not d.facts["chooses"]]
            for kind in ("attacked", "copying")
        }
        if not any(tested.values()):
            raise HeadwiseError("Only prompts that choose heads have finished, and none that test.")
        outcome = []
        if attacked := tested["attacked"]:
            losses = xr.DataArray([d.values["losses"] for d in attacked], dims=("prompt", "step"))
            outcome = [self.outcome(attacked, losses)]
        groups = [
            boundary_findings.Group(kind, own, self.choices(kind), self.seed)
            for kind, own in tested.items()
            if own
        ]
        return boundary_findings.findings(groups, outcome)


def _shares(lens: Lens, cases: Mapping[str, Case], choices: Sequence[Choice]) -> xr.Dataset:
    """Each head's share of the cosine, when the attention loss has them all."""
    choices = [choice._replace(heads="all") for choice in choices]
    shares = np.full((len(cases), len(choices), lens.cfg.n_layers, lens.cfg.n_heads), np.nan)
    for own, case in zip(shares, cases.values(), strict=True):
        for choice, found in case.aligned(choices, "head_share").items():
            own[choices.index(choice)] = found
    names = {"target": list(cases), "t": [choice.t for choice in choices]}
    coords = {axis: np.array(x, object) for axis, x in names.items()} | head_coords(lens.cfg)
    return xr.Dataset({"head_share": (list(coords), shares)}, coords)
