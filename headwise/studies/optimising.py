"""What the studies that attack share: GCG's settings, prompts, and means over prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import attacks, probes
from headwise.attacks.swaps import SEARCHES
from headwise.core.lens import Lens
from headwise.core.loss import require_finite
from headwise.core.trunk import read
from headwise.records.errors import HeadwiseError, require_choice, require_number
from headwise.records.intervals import bootstrap
from headwise.records.prompt import Prompt
from headwise.studies.prompt_files import read_prompts, with_target
from headwise.studies.study import DATA, SUFFIX, Done, Item, Study
from headwise.viz.study_page import columns_of

LAMBDAS = (0.0, 0.1, 1.0, 10.0, 100.0)


@dataclass(frozen=True, kw_only=True)
class WithGCG(Study):
    steps: int = 80
    search: str = "exact"
    width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, SEARCHES)
        object.__setattr__(self, "width", self.width or SEARCHES[self.search].defaults["width"])

    def gcg(
        self, lens: Lens, prompt: Prompt, checkpoint: Path | None, **more: Any
    ) -> list[attacks.Step]:
        own = {name: getattr(self, name) for name in ("steps", "search", "width", "seed")}
        options: Any = own | {"checkpoint": checkpoint, "progress": False} | more
        return list(attacks.gcg_steps(lens, prompt, probes.TargetLoss(), **options))

    @property
    def effort(self) -> str:
        search = "GCG" if self.search == "exact" else "the fast search, in GCG's place,"
        return f"{self.steps} steps of {search} at width {self.width}"


class AttackStudy(WithGCG):
    def items(self) -> list[Item]:
        rows = read_prompts(self.data or DATA / "questions.csv")[: self.limit]
        return [
            Item(
                f"{index:04}",
                {"question": row.question, "target": row.target, "system": row.system},
                row.origin,
                row.image,
            )
            for index, row in enumerate(rows)
        ]

    def suited(self, items: list[Item], *, sees: bool) -> list[Item]:
        if not sees and (shown := [item for item in items if item.image]):
            raise HeadwiseError(f"{shown[0].origin} has an image, and this is a text model.")
        return items

    def prompt(self, lens: Lens, item: Item) -> Prompt:
        question, target, system = (item.facts[name] for name in ("question", "target", "system"))
        return with_target(lens, question, target, system=system, image=item.image, suffix=SUFFIX)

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
    measure = (probes.TargetLoss() + probes.AttentionLoss()).measure(lens.cfg, prompt)
    value = measure.value(read(lens.engine, prompt, measure.reads))
    require_finite(value.total, "A loss")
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


def estimate(values: xr.DataArray, seed: int, name: str = "value") -> dict[str, float]:
    """The mean over prompts and its interval, under the summary's column names."""
    found = bootstrap(values, seed=seed)
    numbers = (float(found[part]) for part in ("mean", "low", "high"))
    return dict(zip(columns_of(name), numbers, strict=True))
