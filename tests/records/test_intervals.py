import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw
from headwise.records.intervals import difference_interval, share_interval
from headwise.records.significance import agreeing, holm, sign_flips

VALUES = xr.DataArray(np.random.default_rng(0).exponential(size=(3, 40)), dims=("head", "prompt"))


def test_on_many_normal_values_the_interval_is_student_s():
    values = np.random.default_rng(0).normal(size=300)
    found = hw.bootstrap(xr.DataArray(values, dims="prompt"), level=0.9, resamples=20_000)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert_allclose([found["low"], found["high"]], expected, atol=0.003)


def test_few_prompts_a_constant_or_a_missing_value_give_no_interval():
    assert hw.bootstrap(VALUES.isel(prompt=range(9)))["low"].isnull().all()
    holed = VALUES.copy()
    holed[1, 3], holed[2] = np.nan, 1
    assert hw.bootstrap(holed)["high"].isnull().values.tolist() == [False, True, True]
    with pytest.raises(hw.HeadwiseError, match="prompt axis"):
        hw.bootstrap(VALUES.isel(prompt=0))


@pytest.mark.parametrize("n", [10, 30])
def test_intervals_of_skewed_values_cover_the_mean_and_stay_in_range(n):
    values = np.random.default_rng(0).beta(1, 9, size=(n, 2000))
    found = hw.bootstrap(xr.DataArray(values, dims=("prompt", "trial")))
    assert ((found["low"] < 0.1) & (found["high"] > 0.1)).mean() == pytest.approx(0.955, abs=0.02)
    assert found["low"].min() >= 0 and found["high"].max() <= 1


def test_a_share_s_interval_is_clopper_and_pearson_s_at_its_true_size():
    hits, ones = (np.arange(400) < 100).astype(float), np.ones(400)
    expected = scipy.stats.binomtest(100, 400).proportion_ci()
    assert_allclose(share_interval(hits, ones), expected, atol=1e-3)
    assert_allclose(
        share_interval(5 * hits, 5 * ones), expected, atol=1e-3
    )  # five copies add nothing
    assert share_interval(ones[:20], ones[:20]) == pytest.approx((0.81, 1), abs=0.01)
    assert np.isnan(
        [share_interval(ones[:9], ones[:9]), difference_interval((hits[:9], ones[:9]))]
    ).all()


def test_three_changed_answers_prove_nothing():
    ones = np.ones(12)
    low, high = difference_interval((ones, ones), ((np.arange(12) >= 3).astype(float), ones))
    assert low < 0 < 0.25 < high <= 1
    table = pd.DataFrame(
        {"x_low": [0.1, 0.1, -0.5], "x_high": [0.5, 0.5, -0.1], "p_corrected": [0.01, 0.25, 0.25]}
    )
    assert agreeing(table, "x").values[:, :2].tolist() == [[0.1, 0.5], [0, 0.5], [-0.5, 0]]


def test_sign_flips_equal_scipy_s_and_hold_their_level_over_many_heads():
    random = np.random.default_rng(0)
    values = xr.DataArray(random.normal(0.5, size=(9, 3)), dims=("prompt", "head"))
    expected = scipy.stats.permutation_test([values.values], np.mean, permutation_type="samples")
    assert_allclose(sign_flips(values, [], 0), expected.pvalue)
    # Heads of very different sizes, which share much of their noise.
    noise = random.standard_t(3, (14, 400, 30)) + random.normal(size=(14, 400, 1))
    null = xr.DataArray(
        noise * random.lognormal(sigma=3, size=30), dims=("prompt", "trial", "head")
    )
    assert (sign_flips(null, ["head"], 0) <= 0.05).any("head").mean() == pytest.approx(
        0.05, abs=0.025
    )
    planted = null.isel(trial=0).copy()
    planted[:, 7] += 3 * planted[:, 7].std()
    planted[0, 9] = np.nan
    p = sign_flips(planted, ["head"], 0)
    assert p.argmin("head") == 7 and p[7] < 0.01 and p[9].isnull()


def test_holm_s_correction():
    assert_allclose(holm([0.04, np.nan, 0.01, 0.03, 0.9]), [0.09, np.nan, 0.04, 0.09, 0.9])
