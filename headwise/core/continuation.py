"""A batch of sequences in the course of being generated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine
from headwise.core.past import Past
from headwise.core.points import Point
from headwise.core.taps import Tap, precise, whole


@dataclass(frozen=True, eq=False)
class Continuation:
    """A value: `extend`, `fork` and `rewind` return new ones, which share keys and values.

    Nothing is computed until `logits` is read.
    """

    engine: Engine
    batch: Batch
    start: int
    """The column of the first generated token."""
    stop_ids: tuple[int, ...]
    inherited: Past | None = None

    @cached_property
    def _computed(self) -> tuple[Float[Tensor, "batch vocab"], Past | None]:
        read = Tap(Point("logits"), whole, [self.batch.width - 1])
        share = not self.engine.raw_hooks
        with torch.no_grad():
            readings, past = self.engine.run(
                self.batch, [read], past=self.inherited if share else None, keep=share
            )
        return precise(readings[read][:, 0]), past

    @property
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """For the next token."""
        return self._computed[0]

    @property
    def generated(self) -> Int[Tensor, "batch step"]:
        return self.batch.ids[:, self.start :]

    @property
    def finished(self) -> Bool[Tensor, " batch"]:
        return torch.isin(self.generated, torch.tensor(self.stop_ids, dtype=torch.long)).any(1)

    @property
    def _past(self) -> Past | None:
        return self._computed[1] if "_computed" in vars(self) else self.inherited

    def _resumed(self, batch: Batch, past: Past | None) -> "Continuation":
        # The last column is always computed, since only it gives the next logits.
        if past and past.width >= batch.width:
            past = past.cut(batch.width - 1)
        return replace(self, batch=batch, inherited=past)

    def extend(
        self, ids: Int[Tensor, " batch"], rows: Sequence[int] | None = None
    ) -> "Continuation":
        """Append one token to each row, or to each of `rows`, which may repeat and reorder them."""
        batch, past = self.batch, self._past
        if rows is not None:
            batch, past = batch.select(rows), past and past.select(rows)
        return self._resumed(batch.extended(ids[:, None]), past)

    def fork(self, rows: Sequence[int]) -> "Continuation":
        return self._resumed(self.batch.select(rows), self._past and self._past.select(rows))

    def rewind(self, steps: int) -> "Continuation":
        """Keep only the first `steps` generated tokens."""
        return self._resumed(self.batch.cut(self.start + steps), self._past)
