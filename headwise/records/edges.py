"""Edges between heads as plain labelled arrays: their names, and choosing among them.

A circuit is an array on (source, reader) that has the scores of its edges, and NaN elsewhere.
"""

from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from headwise.records.errors import HeadwiseError, require_choice, require_count

AXES = ("source", "reader")
FIRST, LAST = "embed", "logits"


def node_of(reader: str) -> str:
    """ "9.9" for "9.9.q"."""
    return reader[:-2] if reader.endswith((".q", ".k", ".v")) else reader


def as_edges(given: object) -> xr.DataArray:
    if not (isinstance(given, xr.DataArray) and set(given.dims) == set(AXES)):
        raise HeadwiseError("Expected edges on (source, reader), as circuits.edges gives them.")
    if given.dtype.kind != "f":  # a mask, whose edges have no scores
        given = xr.ones_like(given, float).where(given != 0)
    return given.transpose(*AXES)


def top(
    scores: xr.DataArray,
    n: int,
    *,
    by: Literal["magnitude", "highest"] = "magnitude",
    prune: bool = True,
) -> xr.DataArray:
    """The circuit of the `n` leading edges.

    Pruning then drops each node with no edge in, or none out, which leaves the circuit's value
    as it was.
    """
    require_count("n", n, least=0)
    require_choice("ordering", by, ["magnitude", "highest"])
    scores = as_edges(scores)
    if n > (count := int(scores.count())):
        raise HeadwiseError(f"There are only {count:,} edges, and {n:,} were asked for.")
    order = np.argsort(-(abs(scores) if by == "magnitude" else scores).values, None, kind="stable")
    kept = np.zeros(scores.shape, bool)
    kept.flat[order[:n]] = True
    return scores.where(_pruned(scores, kept) if prune else kept)


def _pruned(scores: xr.DataArray, kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
    sources = pd.Index(scores["source"].values)
    owners = pd.Index([node_of(reader) for reader in scores["reader"].values])
    # A loss on attention reads some heads itself, and so they need no edge out.
    ends = [LAST, *sources[scores["measured"].values]] if "measured" in scores.coords else [LAST]
    while True:
        fed, heard = [FIRST, *owners[kept.any(0)]], [*ends, *sources[kept.any(1)]]
        left = kept & sources.isin(fed)[:, None] & owners.isin(heard)
        if left.sum() == kept.sum():
            return left
        kept = left


def table(circuit: xr.DataArray) -> pd.DataFrame:
    """Each edge's `source`, `reader` and `score`, largest in size first."""
    found = (
        as_edges(circuit).to_series().dropna().sort_values(key=abs, ascending=False, kind="stable")
    )
    return found.rename("score").reset_index()
