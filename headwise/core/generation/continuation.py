"""A batch of sequences in the course of being generated."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.generation.captured import Captured
from headwise.core.model.vision.base import Seen
from headwise.core.passes.keys_values import KeysValues
from headwise.core.passes.losses import require_finite
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.records.arguments import as_list
from headwise.records.prompt import Prompt

if TYPE_CHECKING:
    from headwise.core.lens import Lens


class _Computed(NamedTuple):
    logits: Float[Tensor, "batch vocab"]
    observed: Tensor | None
    past: KeysValues | None
    captured: Captured


@dataclass(frozen=True, eq=False)
class Continuation:
    """A value: `extend`, `fork` and `rewind` return new ones, which share keys and values.

    Nothing is computed until `logits` or `observed` is read, and then under the edits that are on.
    """

    lens: "Lens"
    batch: Batch
    start: int
    """The column of the first generated token."""
    stops: tuple[tuple[int, ...], ...]
    """The runs of ids that end an answer."""
    watched: Captured = field(default_factory=Captured)
    inherited: KeysValues | None = None
    seen: Seen = field(default_factory=dict)
    observer: Tap | None = None
    """A decoder's own read of the last column."""
    trace: xr.Dataset = field(default_factory=xr.Dataset)
    _done: dict[Hashable, _Computed] = field(default_factory=dict, init=False)
    """By the conditions that it was computed under."""

    @property
    def _computed(self) -> _Computed:
        engine, width = self.lens._engine(), self.batch.width
        if engine.conditions not in self._done:
            own = [Tap(Point("logits")), *as_list(self.observer)]
            own, reads = [replace(t, columns=[width - 1]) for t in own], self.watched.reads(width)
            with torch.no_grad():
                readings, past = engine.run(
                    self.batch, own + reads, past=self.inherited, keep=True, seen=self.seen
                )
            logits = precise(readings[own[0]][:, 0])
            require_finite(logits.amax(-1), "The highest logit")
            captured = self.watched.adding([readings[tap] for tap in reads], width)
            observed = readings[own[1]] if self.observer else None
            self._done[engine.conditions] = _Computed(logits, observed, past, captured)
        return self._done[engine.conditions]

    def on(self, lens: "Lens") -> Self:
        """The same sequences under another view of the model, such as `lens.edited(...)`."""
        return replace(self, lens=lens)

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

    def would_stop(self, sequence: int, id_: int) -> bool:
        """Whether one more token would end this sequence."""
        tail = [*self.generated[sequence, -max(map(len, self.stops), default=1) :].tolist(), id_]
        return any(tuple(tail[-len(stop) :]) == stop for stop in self.stops)

    def extend(
        self, ids: Int[Tensor, " batch"], sequences: Sequence[int] | None = None
    ) -> "Continuation":
        """Append to each sequence, or to each of `sequences`, which may repeat and reorder them."""
        return self.moved(sequences, ids[:, None])

    @property
    def history(self) -> Tensor | None:
        """What `resumed` needs of these sequences beside their ids. It holds no keys or values."""
        return None

    def resumed(
        self, generated: Int[Tensor, "batch step"], history: Tensor | None
    ) -> "Continuation":
        """From one sequence with nothing generated: those that once had these tokens."""
        return self.moved([0] * len(generated), generated)

    def fork(self, sequences: Sequence[int]) -> "Continuation":
        return self.moved(sequences)

    def rewind(self, steps: int) -> "Continuation":
        """Keep only the first `steps` generated tokens."""
        past, captured = self._state
        width = self.start + steps
        past = past and past.cut(min(past.width, width - 1))  # the last column gives the logits
        return replace(
            self, batch=self.batch.cut(width), inherited=past, watched=captured.cut(width)
        )

    def ending(self, sequence: int, id_: int | None = None) -> "Continuation":
        """One sequence and its last token, without the keys and values for going on."""
        batch = self.batch.select([sequence])
        batch = batch if id_ is None else batch.extended(torch.tensor([[id_]]))
        return replace(self, batch=batch, inherited=None, watched=self._state[1].select([sequence]))

    def beside(self, prompts: Sequence[Prompt]) -> "Continuation":
        """Before the first step: the same, with more prompts as further sequences."""
        batch = Batch.of(*self.batch.prompts, *prompts)
        watched = replace(self.watched, first=self.watched.first + batch.width - self.start)
        return replace(self, batch=batch, start=batch.width, watched=watched)

    def with_trace(self, trace: xr.Dataset) -> "Continuation":
        return replace(self, trace=self.trace.assign(trace).assign_attrs(trace.attrs))

    @property
    def _state(self) -> tuple[KeysValues | None, Captured]:
        done = self._done.get(self.lens._engine().conditions)
        return (done.past, done.captured) if done else (self.inherited, self.watched)

    def moved(
        self,
        sequences: Sequence[int] | None,
        ids: Int[Tensor, "batch new"] | None = None,
        **more: Any,
    ) -> Self:
        """For subclasses: these of the whole batch, with `ids` appended and `more` fields set."""
        conditions = self.lens._engine().conditions
        batch, done = self.batch, self._done.get(conditions)
        past, captured = (done.past, done.captured) if done else (self.inherited, self.watched)
        if sequences is not None:
            sequences = list(sequences)
            batch, captured = batch.select(sequences), captured.select(sequences)
            past = past and past.select(sequences, self.batch.size)
        if ids is not None:
            return replace(
                self, batch=batch.extended(ids), inherited=past, watched=captured, **more
            )
        moved = replace(
            self, batch=batch, inherited=None if done else past, watched=captured, **more
        )
        if done:  # a fork has nothing new to compute
            observed = None if done.observed is None else done.observed[sequences]
            moved._done[conditions] = _Computed(done.logits[sequences], observed, past, captured)
        return moved
