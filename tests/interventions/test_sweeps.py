"""Every sweep against a loop of whole forward passes with raw hooks."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from transformer_lens import TransformerBridge, patching

import headwise as hw
from headwise import interventions, probes
from headwise.core.passes.sites import SITES
from headwise.interventions import ablate_heads, patch_heads, path_patch_heads, sweep
from tests import reference, tiny

PAIRS = [
    ("I like my cat", "I like my sea"),
    ("the blue sky is red and Paris", "the red sky is red and Madrid"),
]
ANSWERS = torch.tensor([11, 300])
shared_lens = cache(tiny.lens)


def metric(logits):
    """Each prompt has an answer of its own, so the order of prompts matters."""
    return logits[:, -1].log_softmax(-1)[range(len(logits)), ANSWERS[: len(logits)]]


def pairs(lens, **options):
    return [[lens.prompt(pair[side], **options) for pair in PAIRS] for side in (0, 1)]


def slow_metric(lens, prompt, index, hooks):
    with torch.no_grad():
        return (
            lens.run_with_hooks(prompt, fwd_hooks=hooks)[0, -1]
            .log_softmax(0)[ANSWERS[index]]
            .item()
        )


def taking(cache, site, layer, head=None, row=None, share=1.0):
    """A hook that moves one head's or one row's activations to those in `cache`."""
    name, axes = SITES[site].hook.format(layer), SITES[site].axes
    picks = {"head": head, "kv_head": head, "row": row}
    index = (0, *(slice(None) if picks.get(axis) is None else picks[axis] for axis in axes))

    def hook(x, hook):
        x[index] = cache[name][index] if share == 1 else x[index].lerp(cache[name][index], share)

    return name, hook


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("site", ["z", "q", "k", "v", "rot_k", "pattern", "scores"])
def test_head_patching_equals_the_loop(family, site):
    lens = shared_lens(family)
    clean, corrupt = pairs(lens)
    found = patch_heads(lens, clean, corrupt, metric, site=site)
    assert found.dims == ("prompt", "layer", SITES[site].head_axis)
    caches = [lens.run_with_cache(prompt)[1] for prompt in clean]
    for i, layer, head in np.ndindex(found.shape):
        expected = slow_metric(lens, corrupt[i], i, [taking(caches[i], site, layer, head)])
        assert found[i, layer, head] == pytest.approx(expected, abs=1e-4)
    assert_allclose(
        found["baseline"], [slow_metric(lens, p, i, []) for i, p in enumerate(corrupt)], 1e-5
    )
    assert (abs(found - found["baseline"]) > 1e-3).mean() > 0.5


@pytest.mark.parametrize(
    "site", ["z", "k", "pattern", "resid_pre", "resid_mid", "mlp_out", "resid_post"]
)
def test_patching_by_position_equals_the_loop(site):
    lens = shared_lens("llama")
    clean, corrupt = (lens.prompt(text, chat=False) for text in PAIRS[1])
    found, cache = (
        patch_heads(lens, clean, corrupt, metric, site=site, by_position=True),
        lens.run_with_cache(clean)[1],
    )
    assert list(found["position"]) == list(range(len(corrupt)))
    for index in np.ndindex(found.shape):
        hook = taking(cache, site, index[0], index[1] if len(index) == 3 else None, index[-1])
        assert found[index] == pytest.approx(slow_metric(lens, corrupt, 0, [hook]), abs=1e-4)


def test_positions_of_unequal_prompts_line_up_by_name():
    lens = shared_lens("llama")
    clean, corrupt = pairs(lens)
    found = patch_heads(
        lens, clean, corrupt, metric, heads="1.2", positions=slice(-7, None), by_position=True
    )
    for i, slot in np.ndindex(2, 7):
        row = len(corrupt[i]) - 7 + slot
        hook = taking(lens.run_with_cache(clean[i])[1], "z", 1, 2, row)
        assert found["position"][i, slot] == row
        assert found[i, 0, 0, slot] == pytest.approx(
            slow_metric(lens, corrupt[i], i, [hook]), abs=1e-4
        )


LOSSES = [
    probes.TargetLoss(),
    probes.AttentionLoss(("output", 0), 0.1, [(0, 1), (2, 3)]) + probes.TargetLoss(),
]


@given(
    family=st.sampled_from(tiny.FAMILIES),
    tokens=st.sampled_from([1, 100, 1024]),
    loss=st.sampled_from(LOSSES),
    to=st.sampled_from(["zero", "mean", "resample"]),
    positions=st.sampled_from([None, "user", "output"]),
    heads=st.sets(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6),
    ambient=st.sampled_from([[], [interventions.Scale([(0, 0), (2, 1)], 3)]]),
)
def test_ablation_sweeps_of_losses_equal_the_loop(
    family, tokens, loss, to, positions, heads, ambient
):
    lens = shared_lens(family)
    prompts = [lens.prompt(PAIRS[0][0], target="red sea"), lens.prompt(PAIRS[1][0], target="Paris")]
    others = [lens.prompt(PAIRS[0][1], target="red sky"), lens.prompt(PAIRS[1][1], target="Paris")]
    options = {"to": to, "positions": positions, "reference": None if to == "zero" else others}
    with pytest.MonkeyPatch.context() as patch, lens.editing(ambient):
        patch.setattr(lens.chunks, "tokens", tokens)
        found = ablate_heads(lens, prompts, loss, heads=heads, **options)
        assert found.count() == 2 * len(heads)
        for layer, head in heads:
            with (
                lens.editing(interventions.Ablate((layer, head), **options)),
                lens.hooks([("hook_embed", lambda x, hook: None)]),
            ):
                expected = [lens.loss(prompt, loss) for prompt in prompts]
            assert_allclose(found.sel(layer=layer, head=head), expected, rtol=1e-4, atol=1e-4)


def test_a_sweep_under_a_raw_hook_shows_it_whole_sequences(lens, prompt):
    shapes = set()

    def double(x, hook):
        shapes.add(x.shape[:2])
        return 2 * x

    edit, loss = interventions.Knockout(keys="user", positions="output"), probes.TargetLoss()
    with lens.hooks([("blocks.0.hook_mlp_out", double)]):
        slow = sweep(lens, prompt, loss, edit)
    with lens.editing(interventions.Scale(layers=0, site="mlp_out", by=2)):
        assert_allclose(sweep(lens, prompt, loss, edit), slow, rtol=1e-5)
    assert shapes == {(1, len(prompt))}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("receivers", "into", "freeze_mlps"),
    [
        (None, "q", False),
        (None, "q", True),
        ([(1, 0), (2, 3)], "q", False),
        ([(2, 2), (2, 3)], "v", True),
        ([(1, 0), (1, 1), (2, 0), (2, 1)], "k", False),
    ],
)
def test_path_patching_equals_the_published_procedure(family, receivers, into, freeze_mlps):
    lens = shared_lens(family)
    clean, corrupt = pairs(lens)
    found = path_patch_heads(
        lens, clean, corrupt, metric, receivers=receivers, into=into, freeze_mlps=freeze_mlps
    )
    for i, layer, head in np.ndindex(found.shape):
        source, own = lens.run_with_cache(clean[i])[1], lens.run_with_cache(corrupt[i])[1]
        hooks = [
            taking(own, site, n) for n in range(3) for site in ["z", "mlp_out"][: 1 + freeze_mlps]
        ]
        hooks.append(taking(source, "z", layer, head))
        if receivers:
            with lens.hooks(hooks):
                arrived = lens.run_with_cache(corrupt[i])[1]
            hooks = [
                taking(arrived, into, n, h if into == "q" else lens.cfg.kv_head(h))
                for n, h in receivers
            ]
        assert found[i, layer, head] == pytest.approx(
            slow_metric(lens, corrupt[i], i, hooks), abs=1e-4
        )
    assert abs(found - found["baseline"]).max() > 3e-3


@pytest.mark.parametrize("site", ["z", "k", "pattern", "mlp_out"])
def test_attribution_is_the_slope_of_the_exact_patch(site):
    lens = tiny.lens("gpt2", torch.float64)
    clean, corrupt = pairs(lens)
    with torch.no_grad():
        found = patch_heads(lens, clean, corrupt, metric, site=site, method="attribution")
    for i, *at in np.ndindex(found.shape):
        cache = lens.run_with_cache(clean[i])[1]

        def patched(share, i=i, at=at, cache=cache):
            return slow_metric(lens, corrupt[i], i, [taking(cache, site, *at, share=share)])

        slope = reference.slope(patched, 1e-4)
        assert found[(i, *at)] - found["baseline"][i] == pytest.approx(slope, abs=1e-7)


def test_attribution_of_a_loss_by_position_adds_up(lens, prompt):
    whole, apart = (
        ablate_heads(lens, prompt, LOSSES[1], method="attribution", by_position=by)
        for by in (False, True)
    )
    assert_allclose(
        (apart - apart["baseline"]).sum("position"), whole - whole["baseline"], atol=1e-3
    )
    z = probes.capture(lens, prompt, "z", grad_of=LOSSES[1])
    assert_allclose(
        whole - whole["baseline"], -(z["z"] * z["z_grad"]).sum(("row", "d_head")), atol=1e-3
    )


def test_the_metric_gets_every_prompt_once_for_each_variant(lens):
    prompts, shapes = (
        [lens.prompt("my cat", target="red sea"), lens.prompt("Who wrote?", target="Paris sky")],
        [],
    )

    def spy(logits):
        shapes.append(tuple(logits.shape))
        return logits[:, -1, 0]

    ablate_heads(lens, prompts, spy, rows="all")
    assert shapes == [(2, len(prompts[1]), 384)] * (1 + 12)
    last = [lens(prompt)[0, -1, 0].item() for prompt in prompts]
    assert_allclose(interventions.evaluate(lens, prompts, spy, rows="all"), last, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message", "passes"),
    [
        (
            lambda m, a, b: patch_heads(m, a, [b[0], b[0]], metric),
            "Prompt 1: The prompts do not line up",
            0,
        ),
        (lambda m, a, b: patch_heads(m, a, b[0], metric), "2 clean prompts and 1 corrupt", 0),
        (lambda m, a, b: patch_heads(m, a, b, metric, by_position=True), "as many positions", 0),
        (lambda m, a, b: patch_heads(m, a, b, metric, max_bytes=100), "would store about", 0),
        (
            lambda m, a, b: path_patch_heads(m, a, b, metric, receivers="2.0", into="k"),
            "share their keys",
            0,
        ),
        (lambda m, a, b: ablate_heads(m, a, "loss"), "neither a loss nor a function", 0),
        (
            lambda m, a, b: ablate_heads(m, a, lambda x: x.mean()),
            r"shape \[2\].*returned shape \[\]",
            2,
        ),
        (
            lambda m, a, b: ablate_heads(m, a, lambda x: x.sum((1, 2)), rows="all"),
            "padded on the left",
            2,
        ),
        (
            lambda m, a, b: ablate_heads(m, a, lambda x: x[:, -1].argmax(1), method="attribution"),
            "gradient",
            2,
        ),
    ],
)
def test_bad_sweeps_are_refused_before_any_variant_runs(lens, call, message, passes):
    calls = []
    lens.model.register_forward_pre_hook(lambda *_: calls.append(None))
    with pytest.raises(hw.HeadwiseError, match=message):
        call(lens, *pairs(lens))
    assert len(calls) == passes


def test_a_failure_in_a_sweep_leaves_the_model_clean(lens, prompt):
    def fail(_, args):
        if len(args[0]) > 1:
            raise KeyboardInterrupt

    lens.model.lm_head.register_forward_pre_hook(fail)
    before = tiny.state(lens.model)
    with pytest.raises(KeyboardInterrupt):
        ablate_heads(lens, prompt, probes.TargetLoss(), layers=2)
    assert tiny.state(lens.model) == before


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("attn_head_out_all_pos", {}),
        ("attn_head_q_all_pos", {"site": "q"}),
        ("attn_head_k_all_pos", {"site": "k"}),
        ("attn_head_v_all_pos", {"site": "v"}),
        ("attn_head_pattern_all_pos", {"site": "pattern"}),
        ("attn_head_out_by_pos", {"by_position": True}),
        ("resid_pre", {"site": "resid_pre", "by_position": True}),
        ("resid_mid", {"site": "resid_mid", "by_position": True}),
        ("attn_out", {"site": "attn_out", "by_position": True}),
        ("mlp_out", {"site": "mlp_out", "by_position": True}),
    ],
)
def test_transformerlens_s_own_sweeps_run_on_a_lens_and_agree(function, options):
    lens = shared_lens("llama")
    clean, corrupt = (lens.prompt(text, chat=False) for text in PAIRS[1])
    run = getattr(patching, f"get_act_patch_{function}")
    theirs = run(lens, corrupt.ids[None], lens.run_with_cache(clean)[1], lambda x: metric(x)[0])
    ours = patch_heads(lens, clean, corrupt, metric, **options)
    assert_allclose(
        ours.transpose("layer", "position", ..., missing_dims="ignore"), theirs, atol=1e-4
    )


def test_head_patching_on_gpt2_equals_transformerlens_s_bridge(gpt2):
    text = "When John and Mary went to the store, {} gave a drink to"
    clean, corrupt = gpt2.prompt(text.format("John")), gpt2.prompt(text.format("Mary"))
    mary, john = gpt2.tokenizer.encode(" Mary John")

    def difference(logits):
        return logits[:, -1, mary] - logits[:, -1, john]

    bridge = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu").eval()
    with torch.no_grad():
        cache = bridge.run_with_cache(clean.ids[None])[1]
        theirs = patching.get_act_patch_attn_head_out_all_pos(
            bridge, corrupt.ids[None], cache, lambda x: difference(x)[0]
        )
    ours = patch_heads(gpt2, clean, corrupt, difference)
    assert ours.dims == ("layer", "head")
    assert_allclose(ours, theirs, atol=1e-3)
    assert hw.top_heads(ours, 1, by="lowest") == [hw.Head(10, 7)]


def test_a_function_is_not_handed_unequal_targets(lens):
    prompts = [lens.prompt("Who?", target="The"), lens.prompt("Who?", target="The sea is red")]
    with pytest.raises(hw.HeadwiseError, match="as many from each"):
        interventions.evaluate(lens, prompts, lambda x: x[:, 0].argmax(-1))
    first, second = interventions.evaluate(
        lens, prompts, lambda x: x[:, 0].argmax(-1), rows=("output", 0)
    )
    assert first == second
