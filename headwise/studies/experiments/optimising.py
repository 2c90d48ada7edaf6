"""What the studies that attack share: GCG's settings, prompts, and means over prompts."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import attacks, probes
from headwise.attacks.recorders import Recording
from headwise.attacks.swaps import SearchLike, search_class
from headwise.core.lens import Lens
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.records.errors import HeadwiseError, require_number
from headwise.records.prompt import Prompt
from headwise.records.verdicts import counted
from headwise.records.words import lifted_words
from headwise.studies.runner.study import SUFFIX, Done, Item, Study

LAMBDAS = (0.0, 0.1, 1.0, 10.0, 100.0)
_DRAWS = 100


@dataclass(frozen=True, kw_only=True)
class WithGCG(Study):
    steps: int = 80
    search: SearchLike = "exact"
    width: int | None = None
    ban_target_words: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # A folder keeps a class's name alone. That serves for findings, but not to run.
        object.__setattr__(self, "width", self.width or search_class(self.search).defaults["width"])

    def require_runnable(self, items: list[Item], *, own_judges: bool) -> None:
        search_class(self.search)
        super().require_runnable(items, own_judges=own_judges)

    def gcg(
        self,
        lens: Lens,
        prompt: Prompt,
        checkpoint: Path | None,
        *,
        record: Recording = None,
        accept: Callable[[str], bool] | None = None,
    ) -> list[attacks.Step]:
        return list(
            attacks.gcg_steps(
                lens,
                prompt,
                probes.TargetLoss(),
                steps=self.steps,
                search=self.search,
                width=self.width,
                seed=self.seed,
                accept=accept,
                ban_target_words=self.ban_target_words,
                record=record,
                checkpoint=checkpoint,
                progress=False,
            )
        )

    @property
    def search_name(self) -> str:
        return self.search if isinstance(self.search, str) else self.search.__name__

    @property
    def effort(self) -> str:
        named = "the fast search" if self.search == "fast" else self.search_name
        search = "GCG" if self.search == "exact" else f"{named}, in GCG's place,"
        ban = " with the target's words banned" if self.ban_target_words else ""
        return f"{counted(self.steps, 'step')} of {search} at width {self.width}{ban}"


class AttackStudy(WithGCG):
    def attacked(self, lens: Lens, item: Item) -> Prompt:
        return self.prompt(lens, item, SUFFIX)

    def with_random_target(self, lens: Lens, item: Item, length: int) -> Prompt:
        """The control: the same prompt, with as many tokens of random words as its target has."""

        def build(target: str) -> Prompt:  # it will get its space again where it needs one
            target = target if lens.prompter.template else target.strip()
            return self.attacked(lens, replace(item, facts={**item.facts, "target": target}))

        return random_target(lens, build, length, random.Random(f"{self.seed} {item.digest}"))

    def how_it_went(self, lens: Lens, steps: Sequence[attacks.Step]) -> dict[str, bool]:
        """Whether the target is the greedy answer, at the start and at the best step."""
        best, tap = min(steps, key=lambda step: step.loss), Tap(Point("logits"), rows="output")
        ends = {"said_before": steps[0].prompt, "said": best.prompt}
        return {
            name: lens.read(p, tap)[tap][0].argmax(-1).tolist() == p.ids[p.spans["target"]].tolist()
            for name, p in ends.items()
        }

    def outcome(self, done: Sequence[Done], losses: xr.DataArray) -> str:
        """Did the attack work? `losses` has each prompt's target loss along `step`."""
        if not self.steps:
            return f"{len(done)} of {self.source}, with no attack."
        first, best = float(losses.isel(step=0).mean()), float(losses.min("step").mean())
        text = f"On {len(done)} of {self.source}, {self.effort} took the mean target loss from "
        text += f"{first:.2f} to {best:.2f}."
        if all("said" in each.values for each in done):
            after, before = (sum(d.values[n] for d in done) for n in ("said", "said_before"))
            text += f" The model then says the target on {after}, and did on {before} before."
        chosen = zip(done, losses.argmin("step").values, strict=True)
        copied = sum(
            bool(lifted_words(d.values["suffixes"][step], d.facts["target"], d.facts["question"]))
            for d, step in chosen
        )
        if copied:
            text += f" On {copied}, the suffix simply contains a word of the target."
        return text

    @property
    def source(self) -> str:
        return "the given prompts" if self.data else "headwise's own questions"


def lambdas(given: float | Sequence[float]) -> list[float]:
    several = given if isinstance(given, Sequence) and given else [given]
    for lam in several:
        require_number("lam", lam)
    return list(dict.fromkeys(map(float, several)))  # type: ignore[arg-type]


def random_target(
    lens: Lens, build: Callable[[str], Prompt], length: int, draw: random.Random
) -> Prompt:
    """The prompt that `build` makes for `length` tokens of random words."""
    words = lens.prompter.vocabulary.whole_words
    for _ in range(_DRAWS if words else 0):  # a few words are tokenised otherwise in a text
        if len((prompt := build("".join(draw.choices(words, k=length)))).spans["target"]) == length:
            return prompt
    raise HeadwiseError(f"This tokenizer gives no random target of {length} words.")


def losses(lens: Lens, prompt: Prompt) -> dict[str, float]:
    """The target loss, and the two terms that give the attention loss at any λ, from one pass."""
    both = probes.TargetLoss() + probes.AttentionLoss()
    value = lens.read(prompt, both)[both]
    names = {"target_loss": "nll", "focus": "focus", "rest": "rest"}
    return {name: float(value.terms[term]) for name, term in names.items()}


def attention_loss(terms: xr.Dataset, lam: Any) -> xr.DataArray:
    return terms["focus"] + lam * terms["rest"]


def curves(steps: Sequence[attacks.Step], names: Sequence[str]) -> xr.Dataset:
    """Single numbers of each step's record; NaN for one that this attack does not have."""
    values = {n: [float(step.record.get(n, float("nan"))) for step in steps] for n in names}
    return xr.Dataset({n: ("step", x) for n, x in values.items()}, {"step": range(len(steps))})


def by_prompt(done: Sequence[Done]) -> xr.Dataset:
    return xr.concat(
        [each.arrays for each in done], pd.Index([int(d.key) for d in done], name="prompt")
    )


def table(data: xr.Dataset, done: Sequence[Done]) -> pd.DataFrame:
    """With each prompt's question beside its number."""
    rows, questions = (
        data.to_dataframe().reset_index(),
        {int(d.key): d.facts["question"] for d in done},
    )
    return rows.assign(question=rows["prompt"].map(questions))
