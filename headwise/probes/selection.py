"""The layers and heads that a probe, a loss or an edit is limited to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from headwise.core.batch import Pick
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.sites import SITES, Point, axis_sizes, hookable_sites
from headwise.core.passes.taps import Place, Tap
from headwise.probes.labelled import grid_heads, on_head_grid, to_numpy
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

    @property
    def axes(self) -> tuple[str, ...]:
        """Of a labelled result."""
        site = SITES[self.site]
        rest = sorted(site.axes, key=lambda axis: axis != site.head_axis)
        return ("layer", *rest) if site.in_block else site.axes

    @property
    def coords(self) -> dict[str, list[int]]:
        site = SITES[self.site]
        heads = {site.head_axis: grid_heads(self.layers)} if site.head_axis else {}
        return ({"layer": list(self.layers)} if site.in_block else {}) | heads

    def gridded(self, tensors: Sequence[Tensor]) -> NDArray[np.floating]:
        """One tensor for each point, each with a batch of 1, along `axes`."""
        site = SITES[self.site]
        if site.head_axis:
            axis = site.axis(site.head_axis)
            return on_head_grid([x.movedim(axis, 1)[0] for x in tensors], self.layers)
        stacked = to_numpy(torch.cat([x.cpu() for x in tensors]))
        return stacked if site.in_block else stacked[0]

    def labelled(self, tensors: Sequence[Tensor]) -> xr.DataArray:
        return xr.DataArray(self.gridded(tensors), self.coords, self.axes)
