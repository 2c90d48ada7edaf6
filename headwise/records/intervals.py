"""Bootstrap intervals over prompts."""

import numpy as np
import xarray as xr

from headwise.records.errors import HeadwiseError, require_count


def bootstrap(
    values: xr.DataArray, *, level: float = 0.95, resamples: int = 2000, seed: int = 0
) -> xr.Dataset:
    """The `mean` over the `prompt` axis, and its percentile interval from `low` to `high`.

    The interval shows how repeatable the mean is over such prompts. It is no test of significance,
    and is too narrow with only a handful of them. One prompt gives NaN.
    """
    require_count("resamples", resamples)
    if not 0 < level < 1:
        raise HeadwiseError(f"level must lie between 0 and 1, not {level!r}.")
    if "prompt" not in values.dims:
        raise HeadwiseError("An interval needs a prompt axis. Give the sweep a list of prompts.")
    values = values.transpose("prompt", ...)
    mean, n = values.mean("prompt", skipna=False), values.sizes["prompt"]
    # Every head shares the draws, and a resample's mean is a product with its counts.
    counts = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), resamples)
    means = counts / n @ values.values.reshape(n, -1)
    ends = np.quantile(means, [(1 - level) / 2, (1 + level) / 2], axis=0)
    low, high = (mean.copy(data=end.reshape(mean.shape)).where(n > 1) for end in ends)
    return xr.Dataset({"mean": mean, "low": low, "high": high}, attrs={"level": level})
