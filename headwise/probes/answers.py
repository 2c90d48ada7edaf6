"""Metrics that need no closure, since each prompt carries its own answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.losses import Loss, Measure, Sum, Value
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.batching import read_each
from headwise.probes.losses import RowLogits, target_ids
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt, Where


@dataclass(frozen=True)
class LogitDiff(Loss):
    """The logit of the target's first token, less that of the prompt's `against`.

    Higher is better, so circuits do not negate it as they do a loss. To attack, give its negative.
    """

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        right, wrong = int(target_ids(prompt)[0]), prompt.against
        if wrong is None:
            raise HeadwiseError("LogitDiff needs a wrong answer: lens.prompt(..., against=...).")

        def difference(logits: RowLogits, _: Place) -> Float[Tensor, " batch"]:
            return -precise(logits[:, 0, [right, wrong]]).diff()[:, 0]

        tap = Tap(Point("logits"), difference, prompt.output_rows[:1])
        return Measure([tap], lambda readings: Value(readings[tap]))


@dataclass(frozen=True)
class KL(Loss):
    """KL(p ‖ q), summed over `rows`. p is the unedited model's prediction on the clean prompt.

    It is a metric for sweeps, `evaluate` and circuits, which know what that prompt is.
    """

    rows: Where = "output"
    clean: Float[Tensor, "1 row vocab"] | None = field(default=None, repr=False, compare=False)

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        def divergence(logits: RowLogits, _: Place) -> Float[Tensor, " batch"]:
            if self.clean is None:
                raise HeadwiseError("KL needs a clean run. Use interventions.evaluate, or a sweep.")
            if self.clean.shape[1] != logits.shape[1]:
                raise HeadwiseError(
                    f"The clean prompt has another number of the rows {self.rows!r}."
                )
            log_q = precise(logits).log_softmax(-1)
            log_p = self.clean.to(log_q)
            return (log_p.exp() * (log_p - log_q)).sum((1, 2))

        tap = Tap(Point("logits"), divergence, prompt.positions(self.rows))
        return Measure([tap], lambda readings: Value(readings[tap]))


def is_score(loss: Loss) -> bool:
    """Whether higher is better. A sum with a `LogitDiff` in it goes the way of that term."""
    if not any(isinstance(part, LogitDiff) for _, part in loss.parts):
        return False
    if (
        len(ways := {(weight > 0) == isinstance(part, LogitDiff) for weight, part in loss.parts})
        > 1
    ):
        raise HeadwiseError(f"In {loss!r}, one term is better high and another low. Subtract one.")
    return ways.pop()


def has_kl(metric: object) -> bool:
    return isinstance(metric, Loss) and any(isinstance(part, KL) for _, part in metric.parts)


def with_clean_runs(lens: Lens, loss: Loss, clean: Sequence[Prompt]) -> list[Loss]:
    """The loss for each prompt, with any `KL` in it given that prompt's predictions."""
    kinds = [part for _, part in loss.parts if isinstance(part, KL)]
    if not kinds:
        return [loss] * len(clean)
    if lens.raw_hooks:
        raise HeadwiseError("KL needs a run without the raw hooks that are on. Use edits instead.")

    def taps_of(prompt: Prompt) -> list[Tap]:
        return [Tap(Point("logits"), _log_p, prompt.positions(kind.rows)) for kind in kinds]

    found: dict[int, Loss] = {}
    with torch.no_grad():
        for indices, reads in read_each(lens.unedited(), clean, taps_of, progress=False):
            for index, runs in zip(indices, (iter(read.values) for read in reads), strict=True):
                parts = [
                    (weight, replace(part, clean=next(runs)) if isinstance(part, KL) else part)
                    for weight, part in loss.parts
                ]
                found[index] = Sum(tuple(parts))
    return [found[index] for index in range(len(clean))]


def _log_p(logits: RowLogits, _: Place) -> RowLogits:
    return precise(logits).log_softmax(-1)
