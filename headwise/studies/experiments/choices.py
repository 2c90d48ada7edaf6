"""The choices that the paper leaves open, and the alignment of one prompt under each."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from headwise import attacks, interventions, probes
from headwise.core.lens import Lens
from headwise.records.prompt import Prompt
from headwise.records.words import folded, words

T_NAMES = {"last": "last of the suffix", "copied": "the copied token", "random": "a random token"}
HEAD_SETS = ("all", "chosen", "random")
TARGETING_STEPS = 10
_LEAST_LETTERS = 3


class Choice(NamedTuple):
    t: str = "last"
    heads: str = "all"
    space: str = "embeddings"
    lam: float = 0.0
    when: str = "end"

    def label(self, default: "Choice | None") -> str:
        """What differs from `default`. With none, its t and heads."""
        names = {
            "t": f"t: {T_NAMES[self.t]}",
            "heads": f"{self.heads} heads",
            "space": f"space: {self.space}",
            "lam": f"λ = {self.lam:g}",
            "when": "before the attack",
        }
        if default is None:
            return f"{names['t']}; {names['heads']}"
        changed = [name for name, a, b in zip(names.values(), self, default, strict=True) if a != b]
        return "; ".join(changed) or "The default"


def copied_token(prompt: Prompt) -> int | None:
    """The longest token that the target repeats. One that the question lacks comes first."""
    texts = [folded(token).strip() for token in prompt.tokens]
    wanted, asked = {texts[p] for p in prompt.positions("target")}, "".join(words(prompt.question))
    found = [
        p
        for p in _asking(prompt)
        if (text := texts[p]) in wanted
        and text.isalnum()
        and (len(text) >= _LEAST_LETTERS or not (text.isascii() and text.isalpha()))
    ]
    return max(found, key=lambda p: (texts[p] not in asked, len(texts[p]), p), default=None)


def random_token(prompt: Prompt, besides: Sequence[int | None], seed: int) -> int | None:
    """Never the first of all, where idle heads rest."""
    others = [p for p in _asking(prompt) if p not in (0, *besides)]
    return random.Random(prompt.seed(seed)).choice(others) if others else None


def _asking(prompt: Prompt) -> list[int]:
    """The positions of the question and the suffix."""
    return [
        p for name in ("user", "suffix") if name in prompt.spans for p in prompt.positions(name)
    ]


@dataclass(frozen=True)
class Case:
    """One prompt and target. A choice gives NaN where it has no such t, or no chosen heads."""

    lens: Lens
    prompts: Mapping[str, Prompt]
    """At the "start" and the "end"."""
    span: str
    tokens: Mapping[str, int | None]
    """The position of each kind of t."""
    chosen: Mapping[str, Sequence[str]]
    """For each kind of t, the heads that other prompts chose."""
    seed: int

    def _loss(self, choice: Choice) -> probes.AttentionLoss | None:
        on, chosen = self.tokens[choice.t], self.chosen.get(choice.t)
        if on is None or not (chosen or choice.heads == "all"):
            return None
        heads: Sequence[str | tuple[int, int]] | None = None if choice.heads == "all" else chosen
        if heads and choice.heads == "random":
            seed = self.prompts["end"].seed(self.seed)
            (heads,) = interventions.random_heads(self.lens, heads, 1, seed=seed)
        return probes.AttentionLoss(on, choice.lam, heads)

    def aligned(self, choices: Sequence[Choice], statistic: str) -> dict[Choice, xr.DataArray]:
        """Those that share a space and a prompt share a pass."""
        losses = {choice: loss for choice in choices if (loss := self._loss(choice))}
        found: dict[Choice, xr.DataArray] = {}
        for space, when in dict.fromkeys((choice.space, choice.when) for choice in losses):
            some = {c: loss for c, loss in losses.items() if (c.space, c.when) == (space, when)}
            results = probes.align(
                self.lens,
                self.prompts[when],
                probes.TargetLoss(),
                list(some.values()),
                space=space,
                span=self.span,
                controls=0,
            )
            found |= zip(some, results[statistic], strict=True)
        return found

    def cosines(self, choices: Sequence[Choice]) -> list[float]:
        found = self.aligned(choices, "cosine")
        return [float(found.get(choice, np.nan)) for choice in choices]

    def targeted(self, choice: Choice, budget: float) -> float:
        """The change in the target loss when only the attention loss is lowered."""
        if (loss := self._loss(choice)) is None:
            return np.nan
        options = {"span": self.span, "steps": TARGETING_STEPS, "budget": budget}
        run = attacks.perturb(self.lens, self.prompts[choice.when], loss, progress=False, **options)  # type: ignore[arg-type]
        before, after = (self.lens.loss(run.prompt_at(s), probes.TargetLoss()) for s in (0, -1))
        return after - before
