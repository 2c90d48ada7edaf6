"""Taps: functions that declare where they read or write, and so keep the fast paths open.

A tap may be handed any stretch of the sequence and any number of variants of it. It learns which
from its `Place`, and must treat each position by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.past import Segments
from headwise.core.points import Point
from headwise.records.prompt import Prompt


@dataclass(frozen=True)
class Place:
    """What the tensor handed to a tap covers."""

    point: Point
    batch: Batch
    columns: Sequence[int]
    scale: float = 1.0
    """At scores and patterns, what the layer multiplies q·k by."""
    softcap: float | None = None
    visible: Bool[Tensor, "#batch 1 row key"] | None = None
    """There, the model's own mask."""

    chosen: Sequence[int] | None = None
    notes: Mapping["Note", Segments] = field(default_factory=dict)

    def note(self, fn: Callable[..., Any]) -> Shaped[Tensor, "batch key"]:
        """What the `Note` with this function, in this layer, has said of every column so far."""
        notes = (
            s for n, s in self.notes.items() if n.fn == fn and n.point.layer == self.point.layer
        )
        parts = [segment.keys[:, 0, :, 0] for segment in next(notes)]
        rows = max(map(len, parts))
        whole = torch.cat([part.repeat_interleave(rows // len(part), 0) for part in parts], 1)
        return whole if self.chosen is None else whole[list(self.chosen)]

    def only(self, rows: Sequence[int]) -> "Place":
        """The same, for some rows of the batch."""
        visible = self.visible
        visible = visible if visible is None or len(visible) == 1 else visible[list(rows)]
        return replace(self, batch=self.batch.select(rows), visible=visible, chosen=rows)

    @property
    def positions(self) -> Int[Tensor, "#batch row"]:
        """Absolute positions along the tensor's row axis; -1 at padding."""
        return self.batch.positions[:, list(self.columns)]

    def keys_at(self, pick: Callable[[Prompt], Sequence[int]]) -> Bool[Tensor, "#batch 1 1 key"]:
        """Which keys of scores or a pattern are at the positions that `pick` gives."""
        return self.batch.columns_at(pick)[:, None, None]

    def rows_at(self, pick: Callable[[Prompt], Sequence[int]]) -> Bool[Tensor, "#batch row"]:
        """Which rows are at the positions that `pick` gives for their prompt."""
        return self.batch.columns_at(pick)[:, list(self.columns)]


@dataclass(frozen=True, eq=False)
class Tap:
    """As a read, `fn` returns what to keep. As a write, the new tensor, or None to leave it."""

    point: Point
    fn: Callable[[Tensor, Place], Any]
    columns: Sequence[int] | None = None
    """The only rows to hand over, in this order. None is every row that the pass computes."""


class Note(Tap):
    """Gives one value for each column. They are kept beside the keys, for `Place.note` to read."""


Readings = dict[Tap, Any]


def whole(tensor: Tensor, _: Place) -> Tensor:
    return tensor


def precise(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The tensor in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
