"""One layer's attention: weights are formed only for the rows and heads that someone watches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from headwise.core.passes import attention
from headwise.core.passes.attention import Mask, Outputs, Queries
from headwise.core.passes.keys_values import Segment, Segments
from headwise.core.passes.taps import Form

Visit = Callable[..., Tensor]
"""Shows a site's tensor, and its place, to the taps. Returns what they make of it."""


@dataclass(frozen=True)
class LayerAttention:
    module: nn.Module
    queries: Queries
    segments: Segments
    mask: Mask | None
    """None where it is plainly causal."""
    form: Form
    rows: Sequence[int]
    padded: bool
    heads: list[int] | None = None

    @property
    def _width(self) -> int:
        return sum(segment.width for segment in self.segments)

    def _visible(self) -> Mask:
        if self.mask is None:
            return attention.causal_mask(self.rows, self._width, self.queries.device)
        return self.mask.to(self.queries.device)

    def outputs(
        self,
        rows: Sequence[int],
        heads: list[int] | None,
        visit: Visit,
        *,
        fusable: bool,
        logs: bool,
    ) -> Outputs:
        if len(rows) == len(self.rows) and heads is None:
            return self._watched(visit, logs)
        queries, segments, z = self.queries, self.segments, None
        if fusable:
            z = attention.fused(self.module, queries, segments, self.mask, self.form.scale)
        if z is None:
            if queries[..., 0].numel() * self._width <= attention.MOST_WEIGHTS // 8:
                return self._watched(visit, logs)
            z = attention.in_pieces(queries, segments, self._visible(), self.form, self.padded)
        if not rows:
            return z
        at = torch.tensor(rows, device=z.device) - self.rows[0]
        mask = None if self.mask is None else self.mask.to(z.device)[:, :, at]
        some = replace(self, queries=queries[:, :, at], mask=mask, rows=rows)
        if heads is None:
            return z.index_copy(1, at, some._watched(visit, logs))
        index = torch.tensor(heads, device=z.device)
        found = some._of_heads(heads, index)._watched(visit, logs)
        return z.index_copy(1, at, z[:, at].index_copy(2, index, found))

    def _of_heads(self, heads: list[int], index: Tensor) -> "LayerAttention":
        groups = index // (self.queries.shape[1] // self.segments[0].keys.shape[1])
        segments = tuple(Segment(k[:, groups], v[:, groups]) for k, v in self.segments)
        form = self.form.of_heads(index)
        return replace(
            self, queries=self.queries[:, index], segments=segments, form=form, heads=heads
        )

    def _watched(self, visit: Visit, logs: bool) -> Outputs:
        visible, form = self._visible(), self.form
        place = {"columns": self.rows, "heads": self.heads, "form": form, "visible": visible}
        scores = attention.scores_of(self.queries, self.segments, visible, form)
        scores = visit("scores", scores, **place)
        softmax = attention.softmax_of(scores, visible, form, padded=self.padded)
        pattern = visit("pattern", softmax, **place)
        if logs:
            visit("log_pattern", attention.log_weights(scores, softmax, pattern, form), **place)
        return attention.mix(pattern, self.segments)
