"""One prompt's keys and values, so that others are computed only from where they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.vision.base import Seen
from headwise.core.passes.engine import Engine
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.keys_values import KeysValues
from headwise.core.passes.losses import Measure
from headwise.core.passes.memory import Chunks
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Readings, Tap
from headwise.records.prompt import Prompt

# The fixed cost of one more pass, in tokens' worth of time.
_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 32, 768
_SLACK = 5  # a check on a cache must not cry wolf, so it allows several times the usual rounding


def differs(anatomy: Anatomy, a: Tensor, b: Tensor, *, scale: float = 0.0) -> bool:
    """By more than rounding, at `scale` or at the size of `a`."""
    limit = _SLACK * anatomy.rounding * max(scale, float(a.abs().max()))
    return not float((a - b.to(a)).abs().max()) <= limit


def in_common(old: Prompt, new: Prompt) -> int:
    """How many columns, from the first, are computed alike for two prompts."""
    if len(old) != len(new) or old.spans != new.spans:  # edits are placed by these
        return 0
    changed = set(old.offsets) ^ set(new.offsets)
    repainted = [i for i, p in enumerate(new.pictures) if (p,) != old.pictures[i : i + 1]]
    return min(
        [
            int((old.ids == new.ids).cumprod(0).sum()),
            *(min(new.positions(offset.span)) for offset in changed),
            *(new.picture_positions(index)[0] for index in repainted),
        ]
    )


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """A value. What of it holds for another prompt follows from the ids, offsets and edits."""

    prompt: Prompt
    keys_values: KeysValues | None
    seen: Seen

    @classmethod
    def of(
        cls, engine: Engine, prompt: Prompt, reads: Sequence[Tap], earlier: "PrefixCache"
    ) -> tuple[Readings, "PrefixCache"]:
        """From a whole pass. A picture of `earlier` is kept if the tower still gives its end."""
        seen = {}
        for picture, features in earlier.seen.items():
            if engine.vision and picture in prompt.pictures:
                tile = engine.vision.last_tile(engine.vision.inputs(picture))
                end = engine.features(picture, tile)
                if len(end) == len(features):
                    seen[picture] = end
                elif not differs(engine.anatomy, end, features[-len(end) :]):
                    seen[picture] = features
        readings, kept = engine.run(Batch.of(prompt), reads, seen=seen, keep=True)
        return readings, cls(prompt, kept, seen)

    def held(self, engine: Engine, prompt: Prompt) -> int:
        """How many of its columns serve `prompt`."""
        return in_common(self.prompt, prompt) if engine.usable(self.keys_values, len(prompt)) else 0

    def contradicts(self, earlier: "PrefixCache", anatomy: Anatomy) -> bool:
        """Whether `earlier` was stale, by the last layer of the columns that both have."""
        now, then, width = (
            self.keys_values,
            earlier.keys_values,
            in_common(earlier.prompt, self.prompt),
        )
        if not (now and then and width and now.conditions == then.conditions):
            return False
        pairs = zip(now.layers[-1][0], then.layers[-1][0], strict=True)
        return any(differs(anatomy, a[:, :, :width], b[:, :, :width]) for a, b in pairs)

    @with_gradients(False)
    def past(self, engine: Engine, prompt: Prompt, width: int, seen: Seen) -> KeysValues | None:
        """As much of the first `width` columns of `prompt` as can be shared."""
        shares = engine.may_share(len(prompt))
        width = engine.whole_pictures(prompt, width, width).start if shares else 0
        held = min(width, self.held(engine, prompt))
        held = engine.whole_pictures(prompt, held, held).start
        past = self.keys_values and self.keys_values.cut(held)
        if held == width:
            return past
        return engine.run(Batch.of(prompt).cut(width), past=past, seen=seen, keep=True)[1]

    def read(
        self,
        engine: Engine,
        prompt: Prompt,
        reads: Sequence[Tap],
        writes: Sequence[Tap],
        pictures: Seen,
        unfused: bool,
    ) -> Readings | None:
        """Run `prompt` from the first column that a tap names. None if the cache proves stale.

        Weights, adapters or hooks may have changed since. So the last column to be reused is
        computed again, and its keys and values in the last layer read must come out the same.
        """
        start, seen = engine.needed(prompt, reads).start, self.seen | pictures
        reused = min(start, self.held(engine, prompt))
        start, top = reused - 1 if reused else start, engine.anatomy.n_layers - 1
        last = max(top if tap.point.layer is None else tap.point.layer for tap in reads)
        checks = [Tap(Point(site, last), columns=[start]) for site in ("rot_k", "v") if reused]
        past = self.past(engine, prompt, start, seen)
        readings, _ = engine.run(
            Batch.of(prompt),
            [*reads, *checks],
            writes=writes,
            past=past,
            seen=seen,
            unfused=unfused,
        )
        kept = self.keys_values.layers[last][0] if self.keys_values else ()
        for tap, then in zip(checks, kept, strict=False):
            if differs(engine.anatomy, then[0, :, start], readings.pop(tap).detach()[0, 0]):
                return None
        return readings

    @with_gradients(False)
    def score(
        self,
        engine: Engine,
        chunks: Chunks,
        prompt: Prompt,
        variants: Int[Tensor, "variant pos"],
        measure: Measure,
    ) -> Float[Tensor, " variant"]:
        """The loss of each sequence of ids, which has the layout of `prompt`."""
        seen = dict(self.seen)

        def losses(ids: Tensor, past: KeysValues | None) -> Tensor:
            readings, _ = engine.run(Batch(ids, (prompt,)), measure.reads, past=past, seen=seen)
            return measure.value(readings).total

        if not engine.may_share(len(prompt)):
            return torch.cat([losses(ids[None], None) for ids in variants]).cpu()
        needed = engine.needed(prompt, measure.reads)
        agreed = (variants == prompt.ids).cumprod(1).sum(1)
        ordered, order = agreed.clamp(max=needed.start).sort(stable=True)
        starts = ordered.tolist()
        ids, shared = variants[order, : needed.stop], self.past(engine, prompt, starts[-1], seen)
        on_cpu = engine.anatomy.device.type == "cpu"
        overhead = _CPU_OVERHEAD if on_cpu else _ACCELERATOR_OVERHEAD

        def in_chunks() -> Iterator[Tensor]:
            for chunk in _cut(starts, needed.stop, chunks.tokens, overhead):
                start = engine.whole_pictures(prompt, starts[chunk.start], needed.stop).start
                yield losses(ids[chunk], shared and shared.cut(start))

        return torch.cat(chunks.within_memory(lambda: list(in_chunks()))).cpu()[order.argsort()]


NO_CACHE = PrefixCache(Prompt(()), None, {})


def _cut(starts: list[int], width: int, tokens: int, overhead: int) -> Iterator[slice]:
    """Sorted variants as passes. Each begins at its earliest start."""
    first = 0
    while first < len(starts):
        most = max(1, tokens // (width - starts[first]))
        stop, repeated = first + 1, 0
        while stop < min(first + most, len(starts)):
            repeated += starts[stop] - starts[first]
            if repeated > overhead:
                break
            stop += 1
        yield slice(first, stop)
        first = stop
