"""Rows read at each step of generation, joined into one tensor for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.core.points import SITES
from headwise.core.taps import Tap


class _Piece(NamedTuple):
    start: int
    stop: int
    tensors: Sequence[Tensor]
    rows: Sequence[int]
    """Which row of the tensors each present sequence descends from."""


@dataclass(frozen=True)
class Stitches:
    """Follows sequences through forks and rewinds without copying what was read."""

    taps: Sequence[Tap] = ()
    first: int = 0
    """The first column to read."""
    pieces: tuple[_Piece, ...] = ()

    @property
    def _next(self) -> int:
        return self.pieces[-1].stop if self.pieces else self.first

    def reads(self, width: int) -> list[Tap]:
        columns = range(self._next, width)
        return [replace(tap, columns=columns) for tap in self.taps if columns]

    def adding(self, tensors: Sequence[Tensor], width: int) -> "Stitches":
        if not tensors:
            return self
        piece = _Piece(self._next, width, [x.cpu() for x in tensors], range(len(tensors[0])))
        return replace(self, pieces=(*self.pieces, piece))

    def select(self, rows: Sequence[int]) -> "Stitches":
        pieces = (piece._replace(rows=[piece.rows[i] for i in rows]) for piece in self.pieces)
        return replace(self, pieces=tuple(pieces))

    def cut(self, width: int) -> "Stitches":
        if self._next <= width:
            return self
        kept = (p._replace(stop=min(p.stop, width)) for p in self.pieces if p.start < width)
        return replace(self, pieces=tuple(kept))

    def joined(self, rows: range, keys: range) -> list[Tensor]:
        """For the first sequence, each tap's tensor over these columns."""
        found = []
        for index, tap in enumerate(self.taps):
            site, parts = SITES[tap.point.site], []
            for start, stop, tensors, owners in self.pieces:
                part = tensors[index][owners[0], None].narrow(site.axis("row"), 0, stop - start)
                if "key" in site.axes:  # keys that came later were masked for these rows
                    masked = -torch.inf if tap.point.site == "scores" else 0.0
                    part = torch.nn.functional.pad(
                        part, (0, keys.stop - part.shape[-1]), value=masked
                    )
                    part = part[..., keys.start :]
                parts.append(part)
            stacked = torch.cat(parts, site.axis("row"))
            found.append(stacked.narrow(site.axis("row"), rows.start - self.first, len(rows)))
        return found
