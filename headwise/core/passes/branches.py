"""Variants that depart from a prompt at a layer, as well as at a position."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.passes.engine import Engine
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.memory import Chunks
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Readings, Tap
from headwise.records.prompt import Prompt


class Branches:
    """A prompt's own pass, kept so that variants can begin at any layer and column of it."""

    def __init__(
        self, engine: Engine, chunks: Chunks, prompt: Prompt, reads: Sequence[Tap]
    ) -> None:
        self._engine, self.chunks, self.prompt = engine, chunks, prompt
        streams = [Tap(Point("resid_pre", i)) for i in range(engine.anatomy.n_layers)]
        with with_gradients(False):
            self.readings, self.cache = PrefixCache.of(engine, prompt, [*streams, *reads], NO_CACHE)
        self._streams = [self.readings.pop(tap) for tap in streams]

    def columns(self, start: int, reads: Sequence[Tap]) -> range:
        """Those that `reads` need computed, in a variant that departs at `start`."""
        needed = self._engine.needed(self.prompt, reads)
        return self._engine.whole_pictures(self.prompt, min(start, needed.start), needed.stop)

    def capacity(self, start: int, reads: Sequence[Tap]) -> int:
        """How many such variants one pass should take."""
        if not self._can_skip_layers(reads):
            return 1
        return max(1, self.chunks.tokens // len(self.columns(start, reads)))

    @with_gradients(False)
    def branch(
        self, layers: Sequence[int], start: int, writes: Sequence[Tap], reads: Sequence[Tap]
    ) -> Readings:
        """One pass over variants that equal the prompt before `start` and below their `layers`.

        `layers` is in rising order. The batch grows on the way: each variant joins it at its layer,
        so a write there sees only the variants so far. Reads see them all.
        """
        engine, batch, seen = self._engine, Batch.of(self.prompt), self.cache.seen
        if not self._can_skip_layers(reads):
            return engine.run(batch, reads, writes=writes, seen=seen)[0]
        read_layers = [tap.point.layer for tap in reads if tap.point.layer is not None]
        entries = Counter(min([layer, *read_layers]) for layer in layers)
        first, columns = min(entries), self.columns(start, reads)
        joins = [
            Tap(Point("resid_pre", layer), partial(self._join, count, layer == first))
            for layer, count in entries.items()
        ]
        return engine.run(
            batch.cut(columns.stop),
            reads,
            writes=[*joins, *writes],
            past=self.cache.past(engine, self.prompt, columns.start, seen),
            seen=seen,
            first_layer=first,
        )[0]

    def _can_skip_layers(self, reads: Sequence[Tap]) -> bool:
        early = any(tap.point.site.endswith("embed") for tap in reads)
        return self._engine.may_share(len(self.prompt)) and not early

    def _join(
        self, count: int, alone: bool, stream: Float[Tensor, "batch row d_model"], place: Place
    ) -> Float[Tensor, "more row d_model"]:
        own = self._streams[place.point.layer or 0][:, place.columns[0] : place.columns[-1] + 1]
        joining = own.to(stream.device).expand(count, -1, -1)
        return joining.contiguous() if alone else torch.cat([stream, joining])
