"""Eq. 7: Adam on a span's embeddings or a picture's pixels, within a norm budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal

import torch
from torch import Tensor

from headwise.attacks.embeddings import EmbeddingOffset
from headwise.attacks.objective import Objective
from headwise.attacks.pixels import PixelOffset
from headwise.attacks.recorders import Recording
from headwise.attacks.search import Move, Search
from headwise.attacks.stepping import Attack, to_the_end
from headwise.core.lens import Lens, Promptable
from headwise.core.passes.losses import Loss, require_finite
from headwise.records.errors import (
    HeadwiseError,
    require_choice,
    require_count,
    require_number,
    require_positive,
)

Offsets = EmbeddingOffset | PixelOffset


def perturb_steps(
    lens: Lens,
    prompt: Promptable | Sequence[Promptable],
    loss: Loss,
    *,
    span: str = "suffix",
    space: Literal["embeddings", "pixels"] | None = None,
    steps: int = 80,
    budget: float | None = None,
    norm: Literal["l2", "linf"] | None = None,
    lr: float | None = None,
    jitter: float = 0.0,
    seed: int = 0,
    record: Recording = None,
    progress: bool = True,
    checkpoint: str | PathLike[str] | None = None,
) -> Attack:
    """Optimise the pixels of an image span, or the embeddings of any span, step by step.

    For embeddings, `budget`, `lr` and `jitter` are in units of their root mean square, so that
    under "l2" the budget bounds ‖Δ‖ / ‖embeddings‖. For pixels the unit is the range from black to
    white. docs/attacks.md has the defaults; `math.inf` lifts the budget. `jitter` adds seeded noise
    before the first step, and is the only use of `seed`.
    """
    require_count("steps", steps, least=0)
    require_number("jitter", jitter, least=0)
    require_count("seed", seed, least=0)
    objective = Objective(lens, prompt, loss, span)
    space = space or ("pixels" if objective.prompts[0].is_picture_span(span) else "embeddings")
    require_choice("space", space, ["embeddings", "pixels"])
    offsets = PixelOffset(objective, steps) if space == "pixels" else EmbeddingOffset(objective)
    kind, lr = norm or offsets.norm, offsets.lr if lr is None else lr
    require_choice("norm", kind, ["l2", "linf"])
    require_positive("lr", lr)
    budget = offsets.default_budget(kind) if budget is None else budget
    if budget != math.inf:
        require_positive("budget", budget)
    if space == "pixels" and budget * 255 < 1 - 1e-6:
        raise HeadwiseError(f"A budget of {budget:g} is less than one 8-bit level, which is 1/255.")
    if not torch.allclose(offsets.start, _projected(offsets, offsets.start, kind, budget)):
        raise HeadwiseError(
            f"The prompt's offset on {span!r} already exceeds a budget of {budget}."
        )
    settings = {
        "span": span,
        "space": space,
        "steps": steps,
        "budget": None if budget == math.inf else budget,
        "norm": kind,
        "lr": lr,
        "jitter": jitter,
        "seed": seed,
    }
    search = _Adam(offsets, kind, budget, lr, jitter, seed)
    return Attack("perturb", objective, search, settings, record, progress, checkpoint)


perturb = to_the_end(perturb_steps, "perturb")


def _projected(offsets: Offsets, delta: Tensor, norm: str, budget: float) -> Tensor:
    delta = offsets.valid(delta)
    if norm == "linf":
        return delta.clamp(-budget, budget)
    return delta * (budget / offsets.l2(delta)).clamp(max=1)


@dataclass(frozen=True)
class _Adam(Search):
    offsets: Offsets
    norm: str
    budget: float
    lr: float
    jitter: float
    seed: int

    def start(self) -> Move:
        delta = self.offsets.start.clone()
        zeros = {name: torch.zeros_like(delta) for name in ("exp_avg", "exp_avg_sq")}
        return self._at(delta, zeros | {"step": torch.tensor(0.0)})

    def after(self, last: Move) -> Move:
        moments = {name: x.clone() for name, x in last.state.items()}
        delta, change = moments.pop("delta"), last.change
        if self.jitter and not moments["step"]:
            generator = torch.Generator().manual_seed(int(self.seed))
            delta = self._within(
                delta + self.jitter * torch.randn(delta.shape, generator=generator)
            )
            change = self._at(delta, {}).change
        # Taken now, and not with the last step's loss: the model may have changed since.
        gradient = self.offsets.gradient(change)
        require_finite(gradient, "The gradient")
        optimiser = torch.optim.Adam([delta], lr=self.lr)
        optimiser.state[delta], delta.grad = moments, gradient
        optimiser.step()
        return self._at(self._within(delta), moments)

    def _within(self, delta: Tensor) -> Tensor:
        return _projected(self.offsets, delta, self.norm, self.budget)

    def _at(self, delta: Tensor, moments: dict[str, Tensor]) -> Move:
        move = self.offsets.move(delta, self.norm, self.budget)
        return move._replace(state=moments | {"delta": delta})
