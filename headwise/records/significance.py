"""Tests over prompts, and allowing for how many were made."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binomtest

LEVEL = 0.05
_MOST_ENUMERATED, _DRAWN, _AT_ONCE = 13, 9999, 1000


def sign_flips(differences: xr.DataArray, together: Sequence[str], seed: int) -> xr.DataArray:
    """Two-sided p-values for paired differences along `prompt`, by max-T over the axes `together`.

    If each pair's two sides are alike, any prompt's differences could as well have the other sign.
    """
    values = differences.transpose("prompt", ..., *together)
    n, shape = len(values), values.shape[1:]
    table = values.values.reshape(n, -1, int(np.prod([values.sizes[axis] for axis in together])))
    defined = np.isfinite(table).all(0)
    table = np.where(defined, table, 0).astype(float)
    lengths = np.linalg.norm(table, axis=0)
    table /= np.where(lengths > 0, lengths, 1)  # its sum then rises with Student's t
    if n <= _MOST_ENUMERATED:
        signs = np.array(list(product([1], *[(1, -1)] * (n - 1))))
    else:
        signs = np.vstack([np.ones(n), np.random.default_rng(seed).choice([1, -1], (_DRAWN, n))])
    observed, beaten = np.abs(table.sum(0)), np.zeros(defined.shape)
    for start in range(0, len(signs), _AT_ONCE):
        largest = np.abs(np.tensordot(signs[start : start + _AT_ONCE], table, 1)).max(-1)
        beaten += (largest[..., None] >= observed - 1e-9).sum(0)
    p = np.where(defined, beaten / len(signs), np.nan).reshape(shape)
    return (
        values.isel(prompt=0, drop=True)
        .copy(data=p)
        .transpose(*(a for a in differences.dims if a != "prompt"))
    )


def too_few_pairs(n: int) -> bool:
    """Whether no test of signs on so many could reach `LEVEL`."""
    return bool(2 / 2**n > LEVEL)


def sign_test(differences: NDArray[np.floating]) -> float:
    """Exact and two-sided."""
    changed = int(np.count_nonzero(differences))
    return float(binomtest(int((differences > 0).sum()), changed).pvalue) if changed else 1.0


def holm(p: ArrayLike) -> NDArray[np.floating]:
    """Corrected for their number, however they depend on each other. NaN counts as no test."""
    ordered = (given := pd.Series(np.asarray(p, float))).dropna().sort_values()
    corrected = (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1)
    return np.asarray(corrected.reindex(given.index))


def agreeing(summary: pd.DataFrame, name: str, p: str = "p_corrected") -> pd.DataFrame:
    """With the interval of the difference `name` reaching 0 wherever its test finds nothing."""
    unproven, low, high = summary[p] > LEVEL, f"{name}_low", f"{name}_high"
    return summary.assign(
        **{
            low: summary[low].mask(unproven & (summary[low] > 0), 0.0),
            high: summary[high].mask(unproven & (summary[high] < 0), 0.0),
        }
    )
