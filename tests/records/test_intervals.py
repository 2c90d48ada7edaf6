import numpy as np
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw

VALUES = xr.DataArray(np.random.default_rng(0).exponential(size=(3, 40)), dims=("head", "prompt"))


def test_intervals_agree_with_scipy():
    found = hw.bootstrap(VALUES, level=0.9, resamples=20_000)
    options = {"axis": 1, "confidence_level": 0.9, "method": "percentile", "n_resamples": 20_000}
    expected = scipy.stats.bootstrap([VALUES.values], np.mean, rng=1, **options).confidence_interval
    mean, stretch = VALUES.values.mean(1), 1.6849 / 1.6449 * (40 / 39) ** 0.5  # t over z
    assert_allclose([found["low"], found["high"]], mean + stretch * (expected - mean), atol=0.015)
    assert_allclose(found["mean"], VALUES.values.mean(1))


def test_one_prompt_or_a_missing_value_gives_no_interval():
    assert hw.bootstrap(VALUES.isel(prompt=[0]))["low"].isnull().all()
    holed = VALUES.copy()
    holed[1, 3] = np.nan
    assert hw.bootstrap(holed)["high"].isnull().values.tolist() == [False, True, False]
    with pytest.raises(hw.HeadwiseError, match="prompt axis"):
        hw.bootstrap(VALUES.isel(prompt=0))


@pytest.mark.parametrize("n", [4, 10])
def test_intervals_of_few_prompts_cover_the_mean_as_often_as_they_say(n):
    values = xr.DataArray(np.random.default_rng(0).normal(size=(n, 2000)), dims=("prompt", "trial"))
    found = hw.bootstrap(values)
    assert ((found["low"] < 0) & (found["high"] > 0)).mean() == pytest.approx(0.95, abs=0.02)
