"""A batch of sequences in the course of being generated."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine, Seen
from headwise.core.loss import require_finite
from headwise.core.past import Past
from headwise.core.points import Point
from headwise.core.stitching import Stitches
from headwise.core.taps import Tap, precise, whole


class _State(NamedTuple):
    past: Past | None
    stitches: Stitches


@dataclass(frozen=True, eq=False)
class Continuation:
    """A value: `extend`, `fork` and `rewind` return new ones, which share keys and values.

    Nothing is computed until `logits` is read.
    """

    engine: Engine
    batch: Batch
    start: int
    """The column of the first generated token."""
    stops: tuple[tuple[int, ...], ...]
    """The runs of ids that end an answer."""
    watched: Stitches = field(default_factory=Stitches)
    inherited: Past | None = None
    seen: Seen = field(default_factory=dict)

    @cached_property
    def _computed(self) -> tuple[Float[Tensor, "batch vocab"], _State]:
        width, share = self.batch.width, not self.engine.raw_hooks
        last, reads = Tap(Point("logits"), whole, [width - 1]), self.watched.reads(width)
        with torch.no_grad():
            readings, past = self.engine.run(
                self.batch,
                [last, *reads],
                past=self.inherited if share else None,
                keep=share,
                seen=self.seen,
            )
        logits = precise(readings[last][:, 0])
        require_finite(logits.amax(-1), "The highest logit")
        return logits, _State(past, self.watched.adding([readings[tap] for tap in reads], width))

    @property
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """For the next token."""
        return self._computed[0]

    @property
    def generated(self) -> Int[Tensor, "batch step"]:
        return self.batch.ids[:, self.start :]

    def stop_in(self, ids: Sequence[int]) -> slice | None:
        """Where the first stop lies among generated `ids`."""
        for end in range(1, len(ids) + 1):
            for stop in self.stops:
                if ids[end - 1] == stop[-1] and tuple(ids[max(end - len(stop), 0) : end]) == stop:
                    return slice(end - len(stop), end)
        return None

    def would_stop(self, row: int, id_: int) -> bool:
        """Whether one more token would end this row."""
        tail = [*self.generated[row, -max(map(len, self.stops), default=1) :].tolist(), id_]
        return any(tuple(tail[-len(stop) :]) == stop for stop in self.stops)

    @property
    def _state(self) -> _State:
        computed = "_computed" in vars(self)
        return self._computed[1] if computed else _State(self.inherited, self.watched)

    def _resumed(
        self, batch: Batch, rows: Sequence[int] | None, past: Past | None
    ) -> "Continuation":
        stitches = self._state.stitches
        if rows is not None:
            past, stitches = past and past.select(rows), stitches.select(rows)
        # The last column is always computed, since only it gives the next logits.
        if past and past.width >= batch.width:
            past = past.cut(batch.width - 1)
        return replace(self, batch=batch, inherited=past, watched=stitches.cut(batch.width))

    def extend(
        self, ids: Int[Tensor, " batch"], rows: Sequence[int] | None = None
    ) -> "Continuation":
        """Append one token to each row, or to each of `rows`, which may repeat and reorder them."""
        batch = self.batch if rows is None else self.batch.select(rows)
        return self._resumed(batch.extended(ids[:, None]), rows, self._state.past)

    def fork(self, rows: Sequence[int]) -> "Continuation":
        return self._resumed(self.batch.select(rows), rows, self._state.past)

    def rewind(self, steps: int) -> "Continuation":
        """Keep only the first `steps` generated tokens."""
        return self._resumed(self.batch.cut(self.start + steps), None, self._state.past)

    def ending(self, row: int) -> "Continuation":
        """One row, without the keys and values that only going on would need."""
        return self._resumed(self.batch.select([row]), [row], None)
