"""Passes over whole batches, which go on from the first columns of an earlier one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from headwise.core.batch import Batch
from headwise.core.model.vision.base import Seen
from headwise.core.passes.borrowing import Around, Rewiring
from headwise.core.passes.engine import Engine
from headwise.core.passes.keys_values import KeysValues
from headwise.core.passes.losses import Measure
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache, in_common
from headwise.core.passes.reading import Reading, take_reading
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Readings, Tap
from headwise.records.errors import HeadwiseError


@dataclass(frozen=True)
class Stem:
    engine: Engine
    ungrouped: bool
    """Whether each query head gets its own copy of k and v, after any edit of those."""
    past: KeysValues | None = None
    seen: Seen = field(default_factory=dict)

    @property
    def edited_sites(self) -> set[str]:
        return {tap.point.site for tap in self.engine.edits}

    def departure(self, one: Batch, other: Batch, taps: Sequence[Tap]) -> int:
        """The first column that differs between two batches, or that `taps` read."""
        engine, pairs = self.engine, list(zip(one.prompts, other.prompts, strict=True))
        if engine.vision:
            here, there = (engine.vision.pass_inputs(batch, 0) for batch in (one, other))
            if not all(torch.equal(x, there[name]) for name, x in here.items()):
                raise HeadwiseError("The pictures' tokens lie on different grids. Use one size.")
        read = (min(tap.positions(pairs[0][0]) or [0]) for tap in taps)
        start = min([*(in_common(*pair) for pair in pairs), *read])
        while start and (earlier := self._outside_pictures(one, start)) < start:
            start = earlier
        return start if engine.may_share(one.width) else 0

    def _outside_pictures(self, batch: Batch, column: int) -> int:
        return min(self.engine.whole_pictures(p, column, column).start for p in batch.prompts)

    def grown(self, batch: Batch, taps: Sequence[Tap], width: int) -> tuple[Readings, "Stem"]:
        """A whole pass, and the stem of its first `width` columns."""
        readings, kept = self.engine.run(
            batch,
            taps,
            writes=self._copies,
            seen=self.seen,
            keep=width > 0,
            ungrouped=self.ungrouped,
        )
        return readings, replace(self, past=kept and kept.cut(width))

    def read(
        self,
        batch: Batch,
        taps: Sequence[Tap],
        *,
        grad_of: Measure | None = None,
        keep_graph: bool = False,
        writes: Sequence[Tap] = (),
        before: Mapping[nn.Module, Rewiring] | None = None,
        around: Mapping[nn.Module, Around] | None = None,
    ) -> Reading:
        """As `lens.read`, for the columns after the stem. `before` rewrites modules' inputs."""

        def run(reads: Sequence[Tap], zeros: Sequence[Tap]) -> tuple[Readings, PrefixCache]:
            readings, _ = self.engine.run(
                batch,
                reads,
                writes=[*self._copies, *writes, *zeros],
                past=self.past,
                seen=self.seen,
                before=before,
                around=around,
                ungrouped=self.ungrouped,
            )
            return readings, NO_CACHE

        return take_reading(run, self.engine.anatomy, batch.prompts[0], taps, grad_of, keep_graph)

    @property
    def _copies(self) -> list[Tap]:
        anatomy = self.engine.anatomy
        sharers = anatomy.n_heads // anatomy.n_key_value_heads if self.ungrouped else 1
        points = [Point(site, i) for site in "kv" for i in range(anatomy.n_layers) if sharers > 1]
        return [Tap(point, lambda x, _: x.repeat_interleave(sharers, 2)) for point in points]
