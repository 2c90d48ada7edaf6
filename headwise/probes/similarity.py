"""Cosine and Spearman along the last axis. Where either is undefined it is NaN, never 0."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

Array = NDArray[np.floating]


def norm(x: Array) -> Array:
    return np.sqrt(_dot(x, x))


def cosine(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.clip(_dot(a, b) / norm(a) / norm(b), -1, 1)


def centred_ranks(x: Array, counted: NDArray[np.bool_] | None = None) -> Array:
    """Ranks of absolute values, ties averaged, less their mean. Their cosine is Spearman's ρ.

    Entries that are not `counted` take no rank and come out as 0.
    """
    if counted is None:
        counted = np.ones(x.shape, bool)
    ranks = rankdata(np.where(counted, np.abs(x), np.inf), axis=-1).astype(np.float64)
    return np.where(counted, ranks - (counted.sum(-1, keepdims=True) + 1) / 2, 0)


def _dot(a: Array, b: Array) -> Array:
    # In float64: the squares of a sharp head's float32 gradients would underflow.
    return np.einsum("...i,...i->...", a, b, dtype=np.float64)
