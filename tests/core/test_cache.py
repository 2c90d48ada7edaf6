import pytest
import torch
from torch.testing import assert_close
from transformer_lens import ActivationCache

import headwise as hw
from tests import tiny


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_supported_methods_are_right(family):
    lens = tiny.lens(family)
    _, cache = lens.run_with_cache(torch.arange(12).reshape(2, 6))
    assert isinstance(cache, ActivationCache)
    parts, labels = cache.decompose_resid(return_labels=True)
    assert labels == cache.decompose_resid_labels()
    assert_close(parts.sum(0), cache["resid_post", -1], atol=1e-4, rtol=1e-4)
    assert_close(cache.accumulated_resid(incl_mid=True)[3], cache["resid_mid", 1])
    assert_close(cache.stack_activation("z")[2], cache["z", 2])
    assert_close(cache.apply_slice_to_batch_dim(1)["pattern", 0], cache["pattern", 0][1])


def test_methods_that_would_be_silently_wrong_raise(lens, prompt):
    _, whole = lens.run_with_cache(prompt)
    for cache in (whole, whole.apply_slice_to_batch_dim(0)):
        with pytest.raises(hw.HeadwiseError, match="apply_ln_to_stack"):
            cache.accumulated_resid(apply_ln=True)
        with pytest.raises(hw.HeadwiseError, match="stack_head_results"):
            cache.stack_head_results()


def test_a_slice_of_positions_is_taken_on_each_site_s_own_axis(lens, prompt):
    _, whole = lens.run_with_cache(prompt)
    _, last = lens.run_with_cache(prompt, pos_slice=-1, remove_batch_dim=True)
    assert_close(last["rot_q", 1], whole["rot_q", 1][0, -1:])
    assert_close(last["pattern", 1], whole["pattern", 1][0, :, -1:])
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in last.values())


def test_a_later_hook_working_in_place_does_not_reach_back_into_the_cache(lens, prompt):
    _, expected = lens.run_with_cache(prompt)
    with lens.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x.zero_())]):
        _, cache = lens.run_with_cache(prompt)
    assert_close(cache["resid_post", 0], expected["resid_post", 0])
    assert not cache["resid_pre", 1].any()


def test_a_parallel_mlp_s_input_leaves_out_its_own_layer_s_attention():
    lens = tiny.lens("gpt_neox")
    _, cache = lens.run_with_cache(tiny.prompt(lens))
    torch.testing.assert_close(
        cache.decompose_resid(1, mlp_input=True).sum(0), cache["resid_pre", 1]
    )
    with pytest.raises(hw.HeadwiseError, match="use run_with_cache"):
        lens.get_caching_hooks(pos_slice=slice(2))
