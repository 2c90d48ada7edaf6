"""Rows read at each step of generation, joined into one tensor for each answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
import xarray as xr
from torch import Tensor

from headwise.core.passes.sites import SITES
from headwise.core.passes.taps import Tap
from headwise.records.prompt import Prompt

if TYPE_CHECKING:
    from headwise.core.lens import Lens


class Watcher(ABC):
    """Reads each row as generation computes it."""

    @abstractmethod
    def reads(self, lens: "Lens", prompts: Sequence[Prompt], new_tokens: int) -> Sequence[Tap]:
        """Taps that keep their site's axes, and name no columns."""

    @abstractmethod
    def first_row(self, prompt: Prompt) -> int:
        """The first position to read."""

    @abstractmethod
    def labelled(self, lens: "Lens", whole: Prompt, tensors: Sequence[Tensor]) -> xr.Dataset:
        """`whole` has the answer as its target. Each tap's rows run up to the last token's."""


class _Piece(NamedTuple):
    start: int
    stop: int
    tensors: Sequence[Tensor]
    owners: Sequence[int]
    """Which entry of the tensors' batch each present sequence descends from."""


@dataclass(frozen=True)
class Captured:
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

    def adding(self, tensors: Sequence[Tensor], width: int) -> "Captured":
        if not tensors:
            return self
        piece = _Piece(self._next, width, [x.cpu() for x in tensors], range(len(tensors[0])))
        return replace(self, pieces=(*self.pieces, piece))

    def select(self, sequences: Sequence[int]) -> "Captured":
        pieces = (p._replace(owners=[p.owners[i] for i in sequences]) for p in self.pieces)
        return replace(self, pieces=tuple(pieces))

    def cut(self, width: int) -> "Captured":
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
