"""The sources that write to the stream, the readers that read it, and the edges between them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.records.edges import AXES, FIRST, LAST, as_edges
from headwise.records.errors import HeadwiseError, unknown

Circuit: TypeAlias = xr.DataArray | pd.DataFrame | Iterable[tuple[str, str]]
"""As `top` or `table` gives it; or true on its edges; or (source, reader) pairs."""
STREAMS = ("resid_pre", "resid_mid", "resid_post")


class Outlet(NamedTuple):
    """A place where the whole stream is read: by an MLP, the final norm, or the metric itself."""

    reader: int
    point: Point


class Graph:
    """Sources and readers are numbered in the order that a pass reaches them."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.n_layers, self.n_heads = anatomy.n_layers, anatomy.n_heads
        self.sources, self.readers, reach = [FIRST], list[str](), list[int]()
        self._mlp_site = "resid_mid" if anatomy.family.after_mid else "resid_pre"
        for layer in range(self.n_layers):
            heads = [f"{layer}.{head}" for head in range(self.n_heads)]
            self.sources += [*heads, f"mlp{layer}"]
            self.readers += [*(f"{head}.{kind}" for kind in "qkv" for head in heads), f"mlp{layer}"]
            reach += [self.before(Point("resid_pre", layer))] * 3 * self.n_heads
            reach.append(self.before(self.mlp(layer).point))
        self.readers.append(LAST)
        self.exists = np.arange(len(self.sources))[:, None] < [*reach, len(self.sources)]

    def before(self, point: Point) -> int:
        """How many sources have written to the stream there."""
        within = (0, self.n_heads, self.n_heads + 1)[STREAMS.index(point.site)]
        return 1 + (point.layer or 0) * (self.n_heads + 1) + within

    def heads(self, layer: int) -> slice:
        """As sources. The layer's MLP is at its `stop`."""
        first = self.before(Point("resid_pre", layer))
        return slice(first, first + self.n_heads)

    def inputs(self, point: Point) -> slice:
        """A layer's q, k or v, as readers."""
        first = (point.layer or 0) * (3 * self.n_heads + 1) + "qkv".index(point.site) * self.n_heads
        return slice(first, first + self.n_heads)

    def mlp(self, layer: int) -> Outlet:
        return Outlet(self.inputs(Point("v", layer)).stop, Point(self._mlp_site, layer))

    def end(self, point: Point | None = None) -> Outlet:
        """The reader "logits". A metric that reads the stream itself is that reader too."""
        return Outlet(len(self.readers) - 1, point or Point("resid_post", self.n_layers - 1))

    def labelled(self, scores: NDArray, taps: Sequence[Tap]) -> xr.DataArray:
        """`measured` marks the sources that the metric's `taps` read from inside."""
        measured = np.zeros(len(self.sources), bool)
        for tap in taps:
            if tap.point.layer is not None and tap.point.site not in STREAMS:
                heads = self.heads(tap.point.layer)
                own = [self.n_heads] if tap.point.site == "mlp_out" else tap.heads
                measured[[heads.start + head for head in own or range(self.n_heads)]] = True
        coords = {"source": self.sources, "reader": self.readers, "measured": ("source", measured)}
        return xr.DataArray(np.where(self.exists, scores, np.nan), coords, AXES, "score")

    def mask(self, circuit: Circuit) -> NDArray[np.bool_]:
        if isinstance(circuit, xr.DataArray):
            given = as_edges(circuit)
            present = given.notnull().values
            names = [given[axis].values for axis in AXES]
        else:
            pairs = circuit[list(AXES)].values if isinstance(circuit, pd.DataFrame) else circuit
            table = pd.DataFrame(list(pairs), columns=AXES)
            crossed = pd.crosstab(table["source"], table["reader"])
            present, names = crossed.values > 0, [crossed.index, crossed.columns]
        places = []
        for axis, known, own in zip(AXES, (self.sources, self.readers), names, strict=True):
            places.append(pd.Index(known).get_indexer(own))
            if (places[-1] < 0).any():
                raise unknown(f"{axis} in this model named", own[places[-1].argmin()], known)
        mask = np.zeros_like(self.exists)
        mask[np.ix_(*places)] = present
        if len(backward := np.argwhere(mask & ~self.exists)):
            source, reader = self.sources[backward[0, 0]], self.readers[backward[0, 1]]
            raise HeadwiseError(
                f"There is no edge from {source} to {reader}, which comes no later."
            )
        return mask
