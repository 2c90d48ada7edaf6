"""Keys and values of columns already computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class Segment(NamedTuple):
    """A stretch of columns. With a batch of 1, every row of a pass shares it."""

    keys: Float[Tensor, "#batch kv_head column d_head"]
    values: Float[Tensor, "#batch kv_head column d_head"]

    @property
    def width(self) -> int:
        return self.keys.shape[2]


Segments = tuple[Segment, ...]


def joined(earlier: Segments, new: Segment) -> Segments:
    """Append a segment. One that several rows share stays apart, and is never copied."""
    if not earlier or len(earlier[-1].keys) != len(new.keys):
        return (*earlier, new)
    last = earlier[-1]
    keys, values = torch.cat([last.keys, new.keys], 2), torch.cat([last.values, new.values], 2)
    return (*earlier[:-1], Segment(keys, values))


@dataclass(frozen=True)
class Past:
    """Never changed in place, so any number of branches can stand on one."""

    layers: tuple[Segments, ...]

    @property
    def width(self) -> int:
        return sum(segment.width for segment in self.layers[0])

    def cut(self, width: int) -> "Past | None":
        """The first `width` columns, as views."""

        def first(segments: Segments) -> Segments:
            kept, left = [], width
            for keys, values in segments:
                if left > 0:
                    kept.append(Segment(keys[:, :, :left], values[:, :, :left]))
                left -= keys.shape[2]
            return tuple(kept)

        return Past(tuple(map(first, self.layers))) if width else None

    def select(self, rows: Sequence[int]) -> "Past":
        def picked(segment: Segment) -> Segment:
            keys, values = segment
            return segment if len(keys) == 1 else Segment(keys[list(rows)], values[list(rows)])

        return Past(tuple(tuple(map(picked, segments)) for segments in self.layers))
