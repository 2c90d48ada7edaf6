"""Cosine and Spearman along the last axis. Where either is undefined it is NaN, never 0."""

import numpy as np
from numpy.typing import NDArray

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
    ranks = _ranks(np.where(counted, np.abs(x), np.inf))
    return np.where(counted, ranks - (counted.sum(-1, keepdims=True) + 1) / 2, 0)


def _ranks(x: Array) -> Array:
    """As scipy's `rankdata`, whose stable sort is several times slower and makes no difference."""
    order = np.argsort(x)
    ordered, new = np.take_along_axis(x, order, -1), np.ones(x.shape, bool)
    new[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    starts, ranks = np.flatnonzero(new), np.empty(x.shape)
    ties = np.diff(starts, append=x.size)
    means = np.repeat(starts % x.shape[-1] + (ties + 1) / 2, ties)
    np.put_along_axis(ranks, order, means.reshape(x.shape), -1)
    return np.where(np.isnan(ordered[..., -1:]), np.nan, ranks)


def _dot(a: Array, b: Array) -> Array:
    # In float64: the squares of a sharp head's float32 gradients would underflow.
    return np.einsum("...i,...i->...", a, b, dtype=np.float64)
