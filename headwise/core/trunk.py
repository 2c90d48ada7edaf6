"""Many variants of one prompt, each computed only from where it departs from the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine
from headwise.core.loss import Measure
from headwise.core.past import Past
from headwise.core.taps import Readings, Tap
from headwise.records.prompt import Prompt

_Result = TypeVar("_Result")
# A chunk's activations should fit a CPU's cache, and should fill a GPU. `overhead` is the fixed
# cost of one more pass, in tokens' worth of time.
_CPU = {"tokens": 1024, "overhead": 32}
_ACCELERATOR = {"tokens": 8192, "overhead": 768}


class Trunk:
    """Keys and values of the prompt last run, reused as far as they still hold.

    What holds is worked out from the ids, offsets and edits themselves, so nothing can go stale.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._prompt: Prompt | None = None
        self._edits: tuple[Tap, ...] = ()
        self._past: Past | None = None
        sizes = _CPU if engine.anatomy.device.type == "cpu" else _ACCELERATOR
        self.chunk_tokens, self._overhead = sizes["tokens"], sizes["overhead"]

    @classmethod
    def of(cls, engine: Engine) -> "Trunk":
        """The trunk that an attack has lent to its recorders, or else a new one."""
        return engine.lent_trunk or cls(engine)

    @contextmanager
    def lent(self) -> Iterator[None]:
        before, self.engine.lent_trunk = self.engine.lent_trunk, self
        try:
            yield
        finally:
            self.engine.lent_trunk = before

    def past(self, prompt: Prompt, width: int) -> Past | None:
        """The first `width` columns of `prompt`, or None if they cannot be shared."""
        if not width or self.engine.raw_hooks:
            return None
        held = self._held(prompt)
        if held < width:
            with torch.no_grad():
                start = self._past.cut(held) if self._past else None
                self._hold(
                    prompt, self.engine.run(Batch.of(prompt).cut(width), past=start, keep=True).past
                )
        assert self._past is not None
        return self._past.cut(width)

    def run(
        self,
        prompt: Prompt,
        reads: Sequence[Tap],
        *,
        nudges: Sequence[Tap] = (),
        **options: bool,
    ) -> Readings:
        """Run `prompt` from the first column that a tap names. `nudges` must change no value."""
        past = self.past(prompt, first_column([*reads, *nudges]))
        keep = not self.engine.raw_hooks
        outcome = self.engine.run(
            Batch.of(prompt), reads, writes=nudges, past=past, keep=keep, **options
        )
        if keep:
            self._hold(prompt, outcome.past)
        return outcome.readings

    @torch.no_grad()
    def score(
        self, prompt: Prompt, variants: Int[Tensor, "variant pos"], measure: Measure
    ) -> Float[Tensor, " variant"]:
        """The loss of each row of ids, which has the layout of `prompt`."""

        def losses(ids: Tensor, past: Past | None) -> Tensor:
            readings = self.engine.run(Batch(ids, (prompt,)), measure.reads, past=past).readings
            return measure.value(readings).total

        if self.engine.raw_hooks:
            return torch.cat([losses(ids[None], None) for ids in variants]).cpu()
        agreed = (variants == prompt.ids).cumprod(1).sum(1)
        starts, order = agreed.clamp(max=first_column(measure.reads)).sort(stable=True)
        ids = variants[order, : last_column(measure.reads, prompt) + 1]
        self.past(prompt, int(starts[-1]))

        def in_chunks() -> list[Tensor]:
            return [
                losses(ids[chunk], self.past(prompt, int(starts[chunk.start])))
                for chunk in self._chunks(starts.tolist(), ids.shape[1])
            ]

        return torch.cat(self.within_memory(in_chunks)).cpu()[order.argsort()]

    def within_memory(self, work: Callable[[], _Result]) -> _Result:
        """Do `work` again with smaller chunks for as long as the device runs out of memory."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.chunk_tokens == 1:
                    raise
                self.chunk_tokens //= 2

    def _chunks(self, starts: list[int], width: int) -> Iterator[slice]:
        """Cut sorted variants into passes. Each begins at its earliest start."""
        first = 0
        while first < len(starts):
            most = max(1, self.chunk_tokens // (width - starts[first]))
            stop, repeated = first + 1, 0
            while stop < min(first + most, len(starts)):
                repeated += starts[stop] - starts[first]
                if repeated > self._overhead:
                    break
                stop += 1
            yield slice(first, stop)
            first = stop

    def _hold(self, prompt: Prompt, past: Past | None) -> None:
        self._prompt, self._edits, self._past = prompt, self.engine.edits, past

    def _held(self, prompt: Prompt) -> int:
        """How many stored columns are also those of `prompt` under the present edits."""
        old = self._prompt
        if old is None or self._past is None or self._edits != self.engine.edits:
            return 0
        if len(old) != len(prompt) or old.spans != prompt.spans:  # edits are placed by these
            return 0
        changed = set(old.offsets) ^ set(prompt.offsets)
        return min(
            self._past.width,
            int((old.ids == prompt.ids).cumprod(0).sum()),
            *(min(prompt.positions(offset.span)) for offset in changed),
        )


@torch.no_grad()
def read(engine: Engine, prompt: Prompt, reads: Sequence[Tap]) -> Readings:
    """Read a prompt once, without gradients."""
    if engine.lent_trunk:
        return engine.lent_trunk.run(prompt, reads)
    return engine.run(Batch.of(prompt), reads).readings


def first_column(taps: Sequence[Tap]) -> int:
    return min(min(tap.columns or [0]) for tap in taps)


def last_column(taps: Sequence[Tap], prompt: Prompt) -> int:
    return max(max(tap.columns or [len(prompt) - 1]) for tap in taps)
