"""What the studies that attack share: GCG's settings, prompts, and means over prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import attacks, probes
from headwise.attacks.recorders import Recording
from headwise.attacks.swaps import SearchLike, search_class
from headwise.core.lens import Lens
from headwise.records.errors import require_number
from headwise.records.prompt import Prompt
from headwise.studies.runner.study import SUFFIX, Done, Item, Study

LAMBDAS = (0.0, 0.1, 1.0, 10.0, 100.0)


@dataclass(frozen=True, kw_only=True)
class WithGCG(Study):
    steps: int = 80
    search: SearchLike = "exact"
    width: int | None = None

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
        return f"{self.steps} steps of {search} at width {self.width}"


class AttackStudy(WithGCG):
    def attacked(self, lens: Lens, item: Item) -> Prompt:
        return self.prompt(lens, item, SUFFIX)

    @property
    def source(self) -> str:
        return "the given prompts" if self.data else "headwise's own questions"


def lambdas(given: float | Sequence[float]) -> list[float]:
    several = given if isinstance(given, Sequence) and given else [given]
    for lam in several:
        require_number("lam", lam)
    return list(dict.fromkeys(map(float, several)))  # type: ignore[arg-type]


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
