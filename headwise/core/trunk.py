"""Many variants of one prompt, each computed only from where it departs from the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine, Outcome, Seen
from headwise.core.loss import Measure
from headwise.core.past import Past
from headwise.core.taps import Readings, Tap
from headwise.records.prompt import Prompt

_Result = TypeVar("_Result")
# The fixed cost of one more pass, in tokens' worth of time.
_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 32, 768


class Trunk:
    """Keys and values of the prompt last run, reused as far as they still hold.

    What holds is worked out from the ids, offsets and edits themselves.
    """

    def __init__(self, engine: Engine, span: str = "suffix") -> None:
        self.engine = engine
        self.span = span
        """Where its variants differ."""
        self._weights = self._weight_versions()
        self._prompt: Prompt | None = None
        self._edits: tuple[Tap, ...] = ()
        self._past: Past | None = None
        self._seen: Seen = {}
        on_cpu = engine.anatomy.device.type == "cpu"
        self._overhead = _CPU_OVERHEAD if on_cpu else _ACCELERATOR_OVERHEAD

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

    def _weight_versions(self) -> list[tuple[int, int]]:
        return [(weight.data_ptr(), weight._version) for weight in self.engine.anatomy.weights]

    def refresh(self) -> None:
        """Forget what the user's code, which has run since the last pass, may have made untrue."""
        if self.engine.edits:  # these may read tensors or functions that have changed
            self._past = None
        if self._weights != (present := self._weight_versions()):
            self._past, self._seen, self._weights = None, {}, present

    def see(self, seen: Seen) -> None:
        """Take these embeddings for their pictures, and not the tower's."""
        self._seen |= seen

    def _pass(self, batch: Batch, reads: Sequence[Tap] = (), **options: Any) -> Outcome:
        self._seen = {p: x for p, x in self._seen.items() if p in batch.prompts[0].pictures}
        return self.engine.run(batch, reads, seen=self._seen, **options)

    @torch.no_grad()
    def embeddings(self, prompt: Prompt) -> Float[Tensor, "pos d_model"]:
        """Those of the tokens and pictures, without offsets or edits."""
        anatomy = self.engine.anatomy
        found: Tensor = anatomy.embed(prompt.ids.to(anatomy.device))
        self.engine.look_at(prompt.pictures, self._seen)
        for index, picture in enumerate(prompt.pictures):
            found[prompt.picture_positions(index)] = self._seen[picture].to(found)
        return found

    def whole_pictures(self, prompt: Prompt, start: int, stop: int) -> range:
        """Columns widened so as to split no picture whose tokens see each other both ways."""
        if prompt.pictures and self.engine.vision.bidirectional:
            for first, *_, last in map(prompt.picture_positions, range(len(prompt.pictures))):
                start = first if first < start <= last else start
                stop = last + 1 if first < stop <= last else stop
        return range(start, stop)

    def stop(self, prompt: Prompt, reads: Sequence[Tap]) -> int:
        """The number of columns that `reads` depend on."""
        last = max(max(tap.columns or [len(prompt) - 1]) for tap in reads)
        return self.whole_pictures(prompt, 0, last + 1).stop

    def past(self, prompt: Prompt, width: int) -> Past | None:
        """As much of the first `width` columns of `prompt` as can be shared."""
        width = self.whole_pictures(prompt, width, width).start
        if not width or self.engine.raw_hooks:
            return None
        held = self._held(prompt)
        if held < width:
            with torch.no_grad():
                start = self._past.cut(held) if self._past else None
                self._hold(
                    prompt, self._pass(Batch.of(prompt).cut(width), past=start, keep=True).past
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
        outcome = self._pass(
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
            readings = self._pass(Batch(ids, (prompt,)), measure.reads, past=past).readings
            return measure.value(readings).total

        if self.engine.raw_hooks:
            return torch.cat([losses(ids[None], None) for ids in variants]).cpu()
        agreed = (variants == prompt.ids).cumprod(1).sum(1)
        starts, order = agreed.clamp(max=first_column(measure.reads)).sort(stable=True)
        ids = variants[order, : self.stop(prompt, measure.reads)]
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
                if self.engine.chunk_tokens == 1:
                    raise
                self.engine.chunk_tokens //= 2

    def _chunks(self, starts: list[int], width: int) -> Iterator[slice]:
        """Cut sorted variants into passes. Each begins at its earliest start."""
        first = 0
        while first < len(starts):
            most = max(1, self.engine.chunk_tokens // (width - starts[first]))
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
        repainted = [i for i, p in enumerate(prompt.pictures) if (p,) != old.pictures[i : i + 1]]
        held = min(
            self._past.width,
            int((old.ids == prompt.ids).cumprod(0).sum()),
            *(min(prompt.positions(offset.span)) for offset in changed),
            *(prompt.picture_positions(index)[0] for index in repainted),
        )
        return self.whole_pictures(prompt, held, held).start


@torch.no_grad()
def read(engine: Engine, prompt: Prompt, reads: Sequence[Tap]) -> Readings:
    """Read a prompt once, without gradients."""
    if engine.lent_trunk:
        return engine.lent_trunk.run(prompt, reads)
    return engine.run(Batch.of(prompt), reads).readings


def first_column(taps: Sequence[Tap]) -> int:
    return min(min(tap.columns or [0]) for tap in taps)
