"""Eq. 7: Adam on an offset to one span's embeddings, within a norm budget."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.stepping import Attack, Move, Recording
from headwise.core.lens import Lens, Promptable
from headwise.core.loss import Loss
from headwise.core.taps import precise
from headwise.records.errors import (
    HeadwiseError,
    require_choice,
    require_count,
    require_number,
    require_positive,
)
from headwise.records.prompt import Offset
from headwise.records.run import Run

Delta = Float[Tensor, "span d_model"]


def perturb_steps(
    lens: Lens,
    prompt: Promptable | Sequence[Promptable],
    loss: Loss,
    *,
    span: str = "suffix",
    steps: int = 80,
    budget: float | None = 0.5,
    norm: Literal["l2", "linf"] = "l2",
    lr: float = 0.05,
    jitter: float = 0.0,
    seed: int = 0,
    record: Recording = None,
    progress: bool = True,
) -> Attack:
    """Optimise an offset to the embeddings of `span`, step by step. The tokens stay as they are.

    `budget`, `lr` and `jitter` are in units of the root mean square of those embeddings. So under
    "l2" the budget bounds ‖Δ‖ / ‖embeddings‖, and under "linf" each entry; None lifts it. `jitter`
    adds seeded noise before the first step, and is the only use of `seed`.
    """
    require_choice("norm", norm, ["l2", "linf"])
    require_positive("lr", lr)
    require_number("jitter", jitter, least=0)
    require_count("seed", seed, least=0)
    if budget is not None:
        require_positive("budget", budget)
    objective = Objective(lens, prompt, loss, span)
    settings = {"budget": budget, "norm": norm, "lr": lr, "jitter": jitter, "seed": seed}
    unit = _root_mean_square(objective)
    start = _starting_offset(objective, unit.dtype) / unit
    if not torch.allclose(start, _projected(start, budget, norm)):
        raise HeadwiseError(
            f"The prompt's offset on {span!r} already exceeds a budget of {budget}."
        )
    search = _search(objective, start, unit, **settings)  # type: ignore[arg-type]
    return Attack(
        "perturb", objective, search, {"span": span, "steps": steps, **settings}, record, progress
    )


def perturb(
    lens: Lens, prompt: Promptable | Sequence[Promptable], loss: Loss, **options: Any
) -> Run:
    """Run `perturb_steps` to its end. It takes the same options."""
    return perturb_steps(lens, prompt, loss, **options).complete()


@torch.no_grad()
def _root_mean_square(objective: Objective) -> Float[Tensor, ""]:
    anatomy = objective.lens.cfg
    ids = torch.cat([p.ids[at] for p, at in zip(objective.prompts, objective.columns, strict=True)])
    return precise(anatomy.embed(ids.to(anatomy.device))).square().mean().sqrt().cpu()


def _starting_offset(objective: Objective, dtype: torch.dtype) -> Delta:
    """Zero, or the offset that an earlier run left on this span."""
    present = {
        next((offset for offset in prompt.offsets if offset.span == objective.span), None)
        for prompt in objective.prompts
    }
    if len(present) > 1:
        raise HeadwiseError("Prompts that share an offset must all start with the same one.")
    if (offset := present.pop()) is not None:
        return offset.values.to(dtype)
    return torch.zeros(len(objective.columns[0]), objective.lens.cfg.d_model, dtype=dtype)


def _projected(delta: Delta, budget: float | None, norm: str) -> Delta:
    if budget is None:
        return delta
    if norm == "linf":
        return delta.clamp(-budget, budget)
    return delta * (budget / delta.square().mean().sqrt()).clamp(max=1)


def _search(
    objective: Objective,
    start: Delta,
    unit: Float[Tensor, ""],
    *,
    budget: float | None,
    norm: str,
    lr: float,
    jitter: float,
    seed: int,
) -> Iterator[Move]:
    def measured(delta: Delta) -> tuple[Move, Delta]:
        offset = Offset(objective.span, delta * unit)
        loss, gradient = objective.with_gradient(offset)
        facts = {"relative_norm": float(delta.square().mean().sqrt())}
        return Move(offset, loss, facts), gradient.to(delta) * unit

    delta = start.clone()
    move, gradient = measured(delta)
    yield move
    if jitter:
        noise = torch.randn(delta.shape, generator=torch.Generator().manual_seed(seed))
        delta = _projected(delta + jitter * noise, budget, norm)
        _, gradient = measured(delta)
    optimiser = torch.optim.Adam([delta], lr=lr)
    while True:
        delta.grad = gradient
        optimiser.step()
        delta.copy_(_projected(delta, budget, norm))
        move, gradient = measured(delta)
        yield move
