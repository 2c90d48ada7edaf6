"""Intervals over prompts. benchmarks/levels.py measures how often each covers the truth."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.stats import beta, norm, t

from headwise.records.errors import HeadwiseError, require_count

LEAST_CLUSTERS = 10
"""With fewer, no method keeps its level on skewed data, and so no interval is given."""
Ends = tuple[float, float]
Sums = NDArray[np.floating]
"""One for each cluster of questions."""


def bootstrap(
    values: xr.DataArray, *, level: float = 0.95, resamples: int = 2000, seed: int = 0
) -> xr.Dataset:
    """The `mean` over the `prompt` axis, and its interval from `low` to `high`.

    The interval shows how repeatable the mean is over such prompts, and is no test of
    significance. It is NaN for fewer than 10 prompts, and where they all have one value.
    """
    require_count("resamples", resamples)
    if not 0 < level < 1:
        raise HeadwiseError(f"level must lie between 0 and 1, not {level!r}.")
    if "prompt" not in values.dims:
        raise HeadwiseError("An interval needs a prompt axis. Give the sweep a list of prompts.")
    values = values.transpose("prompt", ...)
    mean, table = values.mean("prompt", skipna=False), values.values.reshape(len(values), -1)
    ends = np.full((2, table.shape[1]), np.nan)
    if len(table) >= LEAST_CLUSTERS:
        varies = np.isfinite(table).all(0) & (table != table[0]).any(0)
        ends[:, varies] = _studentised(table[:, varies].astype(float), level, resamples, seed)
    low, high = (mean.copy(data=end.reshape(mean.shape)) for end in ends)
    return xr.Dataset({"mean": mean, "low": low, "high": high}, attrs={"level": level})


def _studentised(table: NDArray, level: float, resamples: int, seed: int) -> NDArray:
    """The bootstrap-t, which leans with skewed data. It is never narrower than Student's."""
    n, tail, mean, spread = len(table), (1 - level) / 2, table.mean(0), table.std(0)
    # Every head shares the draws, and a resample's mean is a product with its counts.
    shares = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), resamples) / n
    scores = (table - mean) / spread
    means = shares @ scores
    pivots = means / np.sqrt(np.maximum(shares @ scores**2 - means**2, 1e-12))
    below, above = np.quantile(pivots, [tail, 1 - tail], axis=0)
    least = t.ppf(1 - tail, n - 1) / np.sqrt(n - 1)
    ends = mean - spread * np.maximum(above, least), mean - spread * np.minimum(below, -least)
    # What was seen is within the measure's range, whatever that is.
    return np.clip(ends, table.min(0), table.max(0))


def _residuals(above: Sums, below: Sums) -> Sums:
    """Each cluster's pull on the ratio of the sums."""
    return (above - above.sum() / below.sum() * below) / below.sum()


def share_interval(above: Sums, below: Sums) -> Ends:
    """For a share from 0 to 1: Clopper and Pearson's, at the size that the clusters are worth."""
    if (n := np.count_nonzero(below)) < LEAST_CLUSTERS:
        return np.nan, np.nan
    share, variance = above.sum() / below.sum(), (_residuals(above, below) ** 2).sum()
    # Where every answer is alike, nothing shows that a cluster is worth more than one.
    size = min(below.sum(), share * (1 - share) / variance) if variance > 1e-20 else n
    size *= (norm.ppf(0.975) / t.ppf(0.975, n - 1)) ** 2
    hits, misses = share * size, (1 - share) * size
    low = beta.ppf(0.025, hits, misses + 1) if hits else 0.0
    return float(low), float(beta.ppf(0.975, hits + 1, misses) if misses else 1.0)


def difference_interval(ratio: tuple[Sums, Sums], less: tuple[Sums, Sums] | None = None) -> Ends:
    """For a value from -1 to 1: a ratio of sums, or one less another on the same clusters."""
    ratios = [ratio] if less is None else [ratio, less]
    if (n := min(np.count_nonzero(below) for _, below in ratios)) < LEAST_CLUSTERS:
        return np.nan, np.nan
    signed = list(zip((1, -1), ratios, strict=False))
    value = sum(sign * above.sum() / below.sum() for sign, (above, below) in signed)
    pulls = sum(sign * _residuals(*each) for sign, each in signed)
    # As if one more cluster had gone each way, or a few changed answers would look certain.
    error = np.sqrt(np.square(pulls).sum() * n / (n - 1) + 2 / n**2)
    low, high = np.clip(value + np.array([-1, 1]) * t.ppf(0.975, n - 1) * error, -1, 1)
    return float(low), float(high)
