"""The layers and heads that a probe, a loss or an edit is limited to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from headwise.core.batch import Pick
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.sites import SITES, Point, axis_sizes, hookable_sites
from headwise.core.passes.taps import Place, Tap
from headwise.probes.labelled import on_head_grid, to_numpy
from headwise.records.arguments import whole_numbers
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.head import Head, Heads

Layers = int | slice | Sequence[int]


def _kept(x: Tensor, place: Place) -> Tensor:
    """Choosing heads has made a copy already. The stream may yet be changed in place."""
    return x if SITES[place.point.site].head_axis else x.clone()


@dataclass(frozen=True)
class Selection:
    """The chosen heads of one site."""

    site: str
    layers: Mapping[int, list[int]]
    """For keys and values, the key/value heads that the chosen heads read."""

    @classmethod
    def of(
        cls, anatomy: Anatomy, site: str, heads: Heads | None, layers: Layers | None = None
    ) -> "Selection":
        """Of `heads`, or of whole `layers`. Neither means all."""
        require_choice("site", site, hookable_sites(anatomy))
        if layers is not None:
            if heads is not None:
                raise HeadwiseError("Give heads or layers, not both.")
            if not SITES[site].in_block:
                raise HeadwiseError(f"The site {site!r} is in no layer. Leave layers= out.")
            count = anatomy.n_layers
            named = range(count)[layers] if isinstance(layers, slice) else whole_numbers(layers)
            if outside := [i for i in named if not -count <= i < count]:
                raise HeadwiseError(
                    f"There is no layer {outside[0]}: this model has 0 to {count - 1}."
                )
            heads = [Head(i % count, j) for i in named for j in range(anatomy.n_heads)]
        found = anatomy.heads_by_layer(heads)
        if SITES[site].head_axis == "kv_head":
            found = {i: sorted(set(map(anatomy.kv_head, chosen))) for i, chosen in found.items()}
        return cls(site, found)

    @property
    def points(self) -> list[Point]:
        layers = self.layers if SITES[self.site].in_block else [None]
        return [Point(self.site, layer) for layer in layers]

    def heads_at(self, point: Point) -> list[int] | None:
        return self.layers[point.layer or 0] if SITES[self.site].head_axis else None

    def taps(
        self,
        fn: Callable[[Tensor, Place], Any] = _kept,
        columns: Sequence[int] | None = None,
        *,
        rows: Pick | None = None,
    ) -> list[Tap]:
        return [Tap(p, fn, columns, rows=rows, heads=self.heads_at(p)) for p in self.points]

    def size(self, anatomy: Anatomy, rows: int, keys: int) -> int:
        """How many values the labelled result holds."""
        site, sizes = SITES[self.site], axis_sizes(anatomy, rows=rows, keys=keys)
        if site.head_axis:
            sizes[site.head_axis] = len(set().union(*self.layers.values()))
        return len(self.points) * math.prod(sizes[axis] for axis in site.axes)

    def labelled(self, tensors: Sequence[Tensor]) -> xr.DataArray:
        """One tensor for each point, each with a batch of 1."""
        site = SITES[self.site]
        if site.head_axis:
            axes = [site.head_axis, *(axis for axis in site.axes if axis != site.head_axis)]
            moved = [x.movedim(site.axis(site.head_axis), 1)[0] for x in tensors]
            return on_head_grid(dict(zip(self.layers, moved, strict=True)), self.layers, axes)
        stacked = to_numpy(torch.cat([x.cpu() for x in tensors]))
        if not site.in_block:
            return xr.DataArray(stacked[0], dims=site.axes)
        return xr.DataArray(
            stacked, dims=("layer", *site.axes), coords={"layer": list(self.layers)}
        )
