"""A batch of sequences in the course of being generated."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine, Seen
from headwise.core.loss import require_finite
from headwise.core.past import Past
from headwise.core.points import Point
from headwise.core.stitching import Stitches
from headwise.core.taps import Tap, precise, whole
from headwise.records.prompt import Prompt


class _Computed(NamedTuple):
    logits: Float[Tensor, "batch vocab"]
    observed: Tensor | None
    past: Past | None
    stitches: Stitches


@dataclass(frozen=True, eq=False)
class Continuation:
    """A value: `extend`, `fork` and `rewind` return new ones, which share keys and values.

    Nothing is computed until `logits` or `observed` is read.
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
    observer: Tap | None = None
    """A decoder's own read of the last column."""
    trace: xr.Dataset = field(default_factory=xr.Dataset)

    @cached_property
    def _computed(self) -> _Computed:
        width, share = self.batch.width, not self.engine.raw_hooks
        own = [Tap(Point("logits"), whole), *([self.observer] if self.observer else [])]
        own, reads = [replace(tap, columns=[width - 1]) for tap in own], self.watched.reads(width)
        with torch.no_grad():
            readings, past = self.engine.run(
                self.batch,
                own + reads,
                past=self.inherited if share else None,
                keep=share,
                seen=self.seen,
            )
        logits = precise(readings[own[0]][:, 0])
        require_finite(logits.amax(-1), "The highest logit")
        stitches = self.watched.adding([readings[tap] for tap in reads], width)
        return _Computed(logits, readings[own[1]] if self.observer else None, past, stitches)

    @property
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """For the next token."""
        return self._computed.logits

    @property
    def observed(self) -> Tensor:
        assert self._computed.observed is not None
        return self._computed.observed[: self.size]

    @property
    def size(self) -> int:
        return self.batch.size

    @property
    def steps(self) -> int:
        return self.batch.width - self.start

    @property
    def generated(self) -> Int[Tensor, "batch step"]:
        return self.batch.ids[: self.size, self.start :]

    def stop_in(self, ids: Sequence[int]) -> slice | None:
        """Where the first stop lies among generated `ids`."""
        for end in range(1, len(ids) + 1):
            for stop in self.stops:
                if tuple(ids[max(end - len(stop), 0) : end]) == stop:
                    return slice(end - len(stop), end)
        return None

    def would_stop(self, row: int, id_: int) -> bool:
        """Whether one more token would end this row."""
        tail = [*self.generated[row, -max(map(len, self.stops), default=1) :].tolist(), id_]
        return any(tuple(tail[-len(stop) :]) == stop for stop in self.stops)

    def extend(
        self, ids: Int[Tensor, " batch"], rows: Sequence[int] | None = None
    ) -> "Continuation":
        """Append to each row, or to each of `rows`, which may repeat and reorder them."""
        return self._moved(rows, ids[:, None])

    @property
    def history(self) -> Any:
        """What `resumed` needs of these sequences beside their ids. It holds no keys or values."""
        return None

    def resumed(self, generated: Int[Tensor, "batch step"], history: Any) -> "Continuation":
        """From a single row with nothing generated: the sequences that once had these tokens."""
        return self._moved([0] * len(generated), generated)

    def fork(self, rows: Sequence[int]) -> "Continuation":
        return self._moved(rows)

    def rewind(self, steps: int) -> "Continuation":
        """Keep only the first `steps` generated tokens."""
        past, stitches = self._state
        width = self.start + steps
        past = past and past.cut(min(past.width, width - 1))  # the last column gives the logits
        return replace(
            self, batch=self.batch.cut(width), inherited=past, watched=stitches.cut(width)
        )

    def ending(self, row: int, id_: int | None = None) -> "Continuation":
        """One row and its last token, without the keys and values that only going on would need."""
        batch = self.batch.select([row])
        batch = batch if id_ is None else batch.extended(torch.tensor([[id_]]))
        return replace(self, batch=batch, inherited=None, watched=self._state[1].select([row]))

    def beside(self, prompts: Sequence[Prompt]) -> "Continuation":
        """Before the first step: the same, with more prompts as further rows."""
        batch = Batch.of(*self.batch.prompts, *prompts)
        watched = replace(self.watched, first=self.watched.first + batch.width - self.start)
        return replace(self, batch=batch, start=batch.width, watched=watched)

    def with_trace(self, trace: xr.Dataset) -> "Continuation":
        return replace(self, trace=self.trace.assign(trace).assign_attrs(trace.attrs))

    @property
    def _state(self) -> tuple[Past | None, Stitches]:
        done: _Computed | None = vars(self).get("_computed")
        return (done.past, done.stitches) if done else (self.inherited, self.watched)

    def _moved(
        self, rows: Sequence[int] | None, ids: Int[Tensor, "batch new"] | None = None, **more: Any
    ) -> "Continuation":
        batch, (past, stitches), done = self.batch, self._state, vars(self).get("_computed")
        if rows is not None:
            rows = list(rows)
            batch, stitches = batch.select(rows), stitches.select(rows)
            past = past and past.select(rows, self.batch.size)
        if ids is not None:
            return replace(
                self, batch=batch.extended(ids), inherited=past, watched=stitches, **more
            )
        moved = replace(
            self, batch=batch, inherited=None if done else past, watched=stitches, **more
        )
        if done:  # a fork has nothing new to compute
            observed = None if done.observed is None else done.observed[rows]
            vars(moved)["_computed"] = _Computed(done.logits[rows], observed, past, stitches)
        return moved
