import numpy as np
import pytest
import xarray as xr

import headwise as hw
from headwise.records.head import as_heads

SCORES = xr.DataArray(
    [[0.5, np.nan], [-3.0, 2.0]], coords={"layer": [4, 9], "head": [1, 6]}, dims=("layer", "head")
)


@pytest.mark.parametrize(
    "given", [hw.Head(9, 10), (9, 10), "9.10", ["9.10"], [(9, 10), "9.10"], np.array([[9, 10]])]
)
def test_each_spelling_of_a_head(given):
    assert as_heads(given) == (hw.Head(9, 10),)


def test_two_heads_are_not_taken_for_one_pair():
    assert as_heads(((0, 1), (2, 3))) == as_heads("0.1, 2.3") == (hw.Head(0, 1), hw.Head(2, 3))


@pytest.mark.parametrize("given", [9.10, 3, [9, 6], "L9H6", [], "", (1, 2, 3), (1, 0.5)])
def test_what_is_not_a_head_is_refused(given):
    with pytest.raises(hw.HeadwiseError, match="head"):
        as_heads(given)


def test_top_heads_uses_labels_and_skips_undefined_heads():
    assert hw.top_heads(SCORES, 3) == [(9, 6), (4, 1), (9, 1)]
    assert hw.top_heads(SCORES.T, 1, by="lowest") == [(9, 1)]
    assert hw.top_heads(SCORES, 2, by="magnitude") == [(9, 1), (9, 6)]
    with pytest.raises(hw.HeadwiseError, match="Only 3 heads"):
        hw.top_heads(SCORES, 4)


def test_key_value_heads_are_not_passed_off_as_query_heads():
    with pytest.raises(hw.HeadwiseError, match="kv_head"):
        hw.top_heads(SCORES.rename(head="kv_head"), 1)
