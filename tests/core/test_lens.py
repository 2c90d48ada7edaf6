"""The hooked model against the stock one, and what it leaves behind."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import headwise as hw
from headwise import probes
from tests import tiny

IDS = torch.randint(2, 380, (2, 20), generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_patterns_and_stream_equal_the_stock_model(family):
    lens = tiny.lens(family)
    stock = lens.model(IDS, output_attentions=True, output_hidden_states=True)
    logits, cache = lens.run_with_cache(IDS)
    assert_close(lens(IDS), stock.logits, **CLOSE)
    assert_close(logits, stock.logits, **CLOSE)
    assert list(cache) == list(lens.hook_dict)
    for layer in range(3):
        assert_close(cache["pattern", layer], stock.attentions[layer], **CLOSE)
        assert_close(cache["resid_pre", layer], stock.hidden_states[layer], atol=1e-4, rtol=1e-4)
        middle = cache["resid_pre", layer] + cache["attn_out", layer]
        assert_close(cache["resid_post", layer], middle + cache["mlp_out", layer])
        if family != "gpt_neox":  # its attention and MLP run side by side
            assert_close(cache["resid_mid", layer], middle)
        values = cache["v", layer].repeat_interleave(4 // lens.cfg.n_key_value_heads, 2)
        rebuilt = torch.einsum("bhqk,bkhd->bqhd", cache["pattern", layer], values)
        assert_close(cache["z", layer], rebuilt, **CLOSE)


def test_a_model_loaded_with_sdpa_stays_causal_when_watched():
    lens = tiny.lens(attention="sdpa")
    logits, cache = lens.run_with_cache(IDS)
    assert torch.equal(lens(IDS), lens.model(IDS).logits)
    assert not cache["pattern", 1].triu(1).any()
    changed = torch.cat([IDS[:, :-1], IDS[:, :1]], 1)
    assert_close(lens.run_with_cache(changed)[0][:, :-1], logits[:, :-1], atol=0, rtol=0)
    assert lens.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_solo_runs(family, side):
    lens = tiny.lens(family)
    real = slice(7, None) if side == "left" else slice(13)
    mask = torch.zeros_like(IDS)
    mask[0, real] = mask[1] = 1
    logits, cache = lens.run_with_cache(IDS, attention_mask=mask)
    for found in (logits, lens(IDS, attention_mask=mask)):
        assert_close(found[0, real], lens.model(IDS[:1, real]).logits[0], **CLOSE)
        assert_close(found[1], lens.model(IDS[1:]).logits[0], **CLOSE)
    assert not cache["pattern", 2][0, :, :, mask[0] == 0].any()
    assert not any(x.isnan().any() for x in cache.values())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_hook_point_reaches_the_logits_of_each_row(family):
    lens = tiny.lens(family)
    before = lens(IDS)

    def halve_part(x, hook):  # a norm would undo the halving of the whole
        x[..., ::2] *= 0.5

    for name in lens.hook_dict:
        neutral = lens.run_with_hooks(IDS, fwd_hooks=[(name, lambda x, hook: x.mul_(1))])
        assert_close(neutral, before, **CLOSE)
        changed = lens.run_with_hooks(IDS, fwd_hooks=[(name, halve_part)])
        assert ((changed - before).abs().amax((1, 2)) > 1e-3).all(), name


def test_replacing_the_middle_of_the_stream_replaces_both_branches(lens):
    logits, cache = lens.run_with_cache(IDS)
    hook = ("blocks.1.hook_resid_mid", lambda x, hook: cache[hook.name])
    assert_close(lens.run_with_hooks(IDS.flip(1), fwd_hooks=[hook]), logits, **CLOSE)


def test_blocks_that_return_tuples_keep_doing_so():
    lens = tiny.lens()
    block, inner = lens.model.model.layers[1], lens.model.model.layers[1].forward
    expected = lens.run_with_hooks(
        IDS, fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: -x)]
    )
    block.forward = lambda *args, **kwargs: (inner(*args, **kwargs), "extra")
    after = lens.model.model.layers[2]
    after.forward = lambda pair, inner=after.forward, **kwargs: inner(pair[0], **kwargs)
    found = lens.run_with_hooks(IDS, fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: -x)])
    assert_close(found, expected)


def test_backward_hooks_see_the_cached_gradients_with_frozen_weights(lens):
    lens.model.requires_grad_(False)
    seen = {}
    names = ["hook_embed", "blocks.1.attn.hook_pattern", "blocks.2.attn.hook_z"]
    with lens.hooks(bwd_hooks=[(names, lambda grad, hook: seen.update({hook.name: grad}))]):
        lens(IDS)[:, -1, 5].sum().backward()
    _, cache = lens.run_with_cache(IDS, names_filter=names, grad_of=lambda x: x[:, -1, 5])
    for name in names:
        assert seen[name].any()
        assert_close(seen[name], cache[f"{name}_grad"], **CLOSE)


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt, "bad second hook"])
def test_nothing_is_left_behind(failure):
    model = tiny.model("gpt2", n_embd=256).train()  # wide enough for the faster kernels
    model.transformer.wte.requires_grad_(False)
    before, expected = tiny.state(model), copy.deepcopy(model).eval()(IDS).logits
    lens = hw.Lens(model, tiny.tokenizer())

    def hook(x, hook):
        if isinstance(failure, type):
            raise failure

    second = "nowhere" if failure == "bad second hook" else "blocks.0.hook_mlp_out"
    raised = None
    try:
        with lens.hooks([("blocks.1.attn.hook_z", hook)], [(second, hook)]):
            losses = probes.TargetLoss(), probes.AttentionLoss()
            probes.align(lens, tiny.prompt(lens), *losses, controls=0)
            probes.align(lens, tiny.prompt(lens), *losses, controls=0, space="weights")
    except (ValueError, KeyboardInterrupt) as error:
        raised = error
    assert (raised is None) == (failure is None)
    assert tiny.state(model) == before
    assert not lens.list_hooks()
    assert_close(lens(IDS), expected, atol=1e-3, rtol=1e-3)  # and so dropout was off


def test_a_closed_lens_refuses_and_the_model_still_saves(lens, tmp_path):
    lens.add_perma_hook("hook_embed", lambda x, hook: 0 * x)
    lens.close()
    assert not lens.list_hooks()
    with pytest.raises(hw.HeadwiseError, match="closed"):
        lens(IDS)
    lens.model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(again(IDS).logits, tiny.model()(IDS).logits, **CLOSE)


def test_a_hook_may_run_the_same_model_or_one_that_shares_its_config(lens):
    twin = type(lens.model)(lens.model.config).eval()
    expected, inside = [lens.model(IDS[:1]).logits, twin(IDS[:1]).logits], []

    def hook(x, hook):
        inside.extend([lens.model(IDS[:1]).logits, twin(IDS[:1]).logits])

    zero = ("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)
    found = lens.run_with_hooks(IDS, fwd_hooks=[zero, ("blocks.1.attn.hook_z", hook)])
    assert_close(inside, expected, **CLOSE)
    assert_close(found, lens.run_with_hooks(IDS, fwd_hooks=[zero]))


def test_a_family_that_ignores_the_attention_switch_is_refused_by_name():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(hw.HeadwiseError, match="'bloom'"):
        hw.Lens(transformers.BloomForCausalLM(config))


@pytest.mark.parametrize("layer", [0, 2])
def test_one_layer_that_goes_round_our_function_is_refused(layer):
    model = tiny.model()
    attention, stock = model.model.layers[layer].self_attn, copy.deepcopy(model.config)
    attention.register_forward_pre_hook(lambda module, _: setattr(module, "config", stock))
    with pytest.raises(hw.HeadwiseError, match="LlamaForCausalLM does not come through"):
        hw.Lens(model)


def test_an_unknown_kind_of_attention_is_refused():
    model = tiny.model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_bias": torch.zeros(4)}), with_kwargs=True
    )
    with pytest.raises(hw.HeadwiseError, match="position_bias"):
        hw.Lens(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run_with_cache(IDS, names_filter="blocks.0.attn.hook_patern"), "hook_pattern"),
        (lambda m: m.run_with_cache(IDS, names_filter=lambda name: False), "matches no hook"),
        (
            lambda m: m.run_with_hooks(IDS, fwd_hooks=[("blocks.3.attn.hook_z", print)]),
            "no hook point",
        ),
        (lambda m: m.add_hook("blocks.0.attn", print), "no hook point"),
        (
            lambda m: m.run_with_hooks(IDS, fwd_hooks=[("hook_embed", lambda x, hook: x[0])]),
            r"\[2, 20, 32\]",
        ),
        (lambda m: m.run_with_cache(IDS, max_bytes=1000), "would store about"),
        (lambda m: m(torch.zeros(1, 129, dtype=torch.long)), "129 tokens.*128"),
        (lambda m: m(IDS + 384), "no token id"),
        (lambda m: m(IDS.float()), "whole numbers"),
        (lambda m: m(IDS, attention_mask=torch.zeros_like(IDS)), "no real token"),
        (lambda m: m.double(), r"lens\.model\.to"),
    ],
)
def test_bad_input_names_its_cause(lens, call, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        call(lens)


def test_float16_products_that_overflow_still_give_finite_weights():
    lens = tiny.lens("qwen2", torch.float16, attention="sdpa")
    attention = lens.model.model.layers[1].self_attn
    with torch.no_grad():
        attention.q_proj.weight *= 200
        attention.k_proj.weight *= 200
    prompt = tiny.prompt(lens)
    logits, cache = lens.run_with_cache(prompt)
    q, k = cache["rot_q", 1][0, :, 0], cache["rot_k", 1][0, :, 0]
    assert q.isfinite().all() and k.isfinite().all() and not (q @ k.T).isfinite().all()
    assert logits.isfinite().all()
    assert_close(cache["pattern", 1].sum(-1), torch.ones(1, 4, len(prompt)))
    found = probes.capture(lens, prompt, "embed", rows="suffix", grad_of=probes.TargetLoss())
    assert torch.tensor(found["embed_grad"].values).isfinite().all()


def test_opt_with_norms_after_its_sums_is_refused():
    with pytest.raises(hw.HeadwiseError, match="opt-350m"):
        tiny.lens("opt", do_layer_norm_before=False)
