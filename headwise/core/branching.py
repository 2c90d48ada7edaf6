"""Variants that depart from a prompt at a layer, as well as at a position."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.engine import Engine
from headwise.core.points import SITES, Point
from headwise.core.taps import Place, Readings, Tap, whole
from headwise.core.trunk import Trunk, first_column
from headwise.records.prompt import Prompt


class LayerTrunk(Trunk):
    """A prompt's own pass, kept so that variants can begin at any layer and column of it."""

    def __init__(self, engine: Engine, prompt: Prompt, reads: Sequence[Tap]) -> None:
        super().__init__(engine)
        self.prompt = prompt
        streams = [Tap(Point("resid_pre", i), whole) for i in range(engine.anatomy.n_layers)]
        with torch.no_grad():
            self.readings = self.run(prompt, [*streams, *reads])
        self._streams = [self.readings.pop(tap) for tap in streams]

    def capacity(self, start: int, reads: Sequence[Tap]) -> int:
        """How many variants that depart at column `start` one pass should take."""
        if not self._can_share(reads):
            return 1
        columns = self.stop(self.prompt, reads) - min(start, first_column(reads))
        return max(1, self.engine.chunk_tokens // columns)

    @torch.no_grad()
    def branch(
        self, layers: Sequence[int], start: int, writes: Sequence[Tap], reads: Sequence[Tap]
    ) -> Readings:
        """One pass over variants that equal the prompt before `start` and below their `layers`.

        `layers` is in rising order. The batch grows on the way: each variant joins it at its layer,
        so a write there sees only the rows of the variants so far. Reads see them all.
        """
        batch = Batch.of(self.prompt)
        if not self._can_share(reads):
            return self._pass(batch, reads, writes=writes).readings
        read_layers = [tap.point.layer for tap in reads if tap.point.layer is not None]
        entries = Counter(min([layer, *read_layers]) for layer in layers)
        first = min(entries)
        joins = [
            Tap(Point("resid_pre", layer), partial(self._join, count, layer == first))
            for layer, count in entries.items()
        ]
        return self._pass(
            batch.cut(self.stop(self.prompt, reads)),
            reads,
            writes=[*joins, *writes],
            past=self.past(self.prompt, min(start, first_column(reads))),
            first_layer=first,
        ).readings

    def _can_share(self, reads: Sequence[Tap]) -> bool:
        before_blocks = [
            t for t in reads if t.point.site != "logits" and not SITES[t.point.site].in_block
        ]
        return not (self.engine.raw_hooks or before_blocks)

    def _join(
        self, count: int, alone: bool, stream: Float[Tensor, "batch row d_model"], place: Place
    ) -> Float[Tensor, "more row d_model"]:
        own = self._streams[place.point.layer or 0][:, place.columns[0] : place.columns[-1] + 1]
        joining = own.to(stream.device).expand(count, -1, -1)
        return joining.contiguous() if alone else torch.cat([stream, joining])
