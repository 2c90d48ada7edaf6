"""Bootstrap intervals over prompts."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

from headwise.records.errors import HeadwiseError, require_count


def bootstrap(
    values: xr.DataArray, *, level: float = 0.95, resamples: int = 2000, seed: int = 0
) -> xr.Dataset:
    """The `mean` over the `prompt` axis, and its interval from `low` to `high`.

    The interval shows how repeatable the mean is over such prompts, and is no test of
    significance. One prompt gives NaN.
    """
    require_count("resamples", resamples)
    if not 0 < level < 1:
        raise HeadwiseError(f"level must lie between 0 and 1, not {level!r}.")
    if "prompt" not in values.dims:
        raise HeadwiseError("An interval needs a prompt axis. Give the sweep a list of prompts.")
    values = values.transpose("prompt", ...)
    mean, n = values.mean("prompt", skipna=False), values.sizes["prompt"]
    # Every head shares the draws, and a resample's mean is a product with its counts.
    means = resampled_counts(n, resamples, seed) / n @ values.values.reshape(n, -1)
    ends = interval(mean.values.ravel(), means, n, level)
    low, high = (mean.copy(data=end.reshape(mean.shape)).where(n > 1) for end in ends)
    return xr.Dataset({"mean": mean, "low": low, "high": high}, attrs={"level": level})


def resampled_counts(n: int, resamples: int, seed: int) -> NDArray[np.int64]:
    """How often each of n things is drawn in each resample."""
    return np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), resamples)


def interval(estimate: ArrayLike, resampled: NDArray, n: int, level: float = 0.95) -> NDArray:
    """Percentiles of the resamples, stretched about the estimate as Student's t stretches a normal.

    Bare percentiles are much too narrow for the ten or so prompts that an attack allows.
    """
    tail = (1 - level) / 2
    stretch = np.sqrt(n / (n - 1)) * stdtrit(n - 1, tail) / ndtri(tail) if n > 1 else np.nan
    return estimate + stretch * (np.quantile(resampled, [tail, 1 - tail], axis=0) - estimate)
