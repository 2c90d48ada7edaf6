import gc
import weakref

import numpy as np
import pytest
import torch

import headwise as hw
from headwise import probes
from headwise.core.passes.sites import SITES, hookable_sites
from tests import reference, tiny

LOSS = probes.TargetLoss() + probes.AttentionLoss(lam=0.3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_captures_equal_slices_of_the_whole_cache(family):
    lens = tiny.lens(family)
    prompt, rows = tiny.prompt(lens), [9, 3, 20]
    _, cache = lens.run_with_cache(prompt)
    found = probes.capture(
        lens, prompt, hookable_sites(lens.cfg), heads=[(2, 3), (0, 0)], rows=rows
    )
    expected = {
        "pattern": cache["pattern", 2][0, 3, rows],
        "z": cache["z", 2][0, rows, 3],
        "rot_k": cache["rot_k", 2][0, rows, lens.cfg.kv_head(3)],
        "mlp_out": cache["mlp_out", 2][0, rows],
        "logits": cache["hook_logits"][0, rows],
    }
    chosen = found.sel(layer=2, head=3, kv_head=lens.cfg.kv_head(3))
    for site, values in expected.items():
        np.testing.assert_allclose(chosen[site], values, atol=1e-4)
    assert found["pattern"].sel(layer=2, head=0).isnull().all()
    assert list(found["row_token"]) == [prompt.tokens[row] for row in rows]


@pytest.mark.parametrize(
    ("family", "step", "tolerance"), [("gpt2", 1e-5, 1e-6), ("llama", 3e-3, 3e-3)]
)
def test_every_site_s_gradient_matches_finite_differences(family, step, tolerance):
    """Llama's norm rounds to float32, so its steps and tolerance are coarser."""
    lens = tiny.lens(family, torch.float64)
    lens.model.requires_grad_(False)
    prompt, generator = tiny.prompt(lens), torch.Generator().manual_seed(0)
    _, cache = lens.run_with_cache(prompt, grad_of=LOSS)
    for site in hookable_sites(lens.cfg):
        name = SITES[site].hook.format(1)
        direction = torch.randn(cache[name].shape, generator=generator, dtype=torch.float64)
        if site == "pattern":  # in proportion, so that no weight turns negative
            direction *= cache[name]

        def moved(size, name=name, direction=direction):
            with lens.hooks([(name, lambda x, hook: x + size * direction)]):
                return lens.loss(prompt, LOSS)

        expected = reference.slope(moved, step)
        assert abs(expected) > 1e-3, site
        assert (cache[f"{name}_grad"] * direction).sum().item() == pytest.approx(
            expected, tolerance
        ), site
        found = probes.capture(lens, prompt, site, grad_of=LOSS)[f"{site}_grad"]
        found = found.sel(layer=1) if "layer" in found.dims else found
        product = (found.transpose(*SITES[site].axes).values * direction[0].numpy()).sum()
        assert product == pytest.approx(expected, tolerance), site


def test_the_gradient_of_one_head_s_rows_is_that_part_of_the_whole(lens, prompt):
    whole = probes.capture(lens, prompt, ["scores", "v"], grad_of=LOSS)
    with torch.inference_mode():
        part = probes.capture(
            lens, prompt, ["scores", "v"], heads="1.3", rows="output", grad_of=LOSS
        )
    expected = whole.sel(layer=[1], head=[3], kv_head=[1], row=prompt.output_rows)
    for name in ("scores_grad", "v_grad"):
        np.testing.assert_allclose(part[name], expected[name], atol=1e-5)


def test_one_row_of_one_head_stores_just_that(smollm):
    prompt = smollm.prompt("cat" + " cat" * 2047, chat=False)
    stored = probes.capture(smollm, prompt, heads=hw.Head(2, 6), rows=-1)["pattern"].values
    assert stored.base.untyped_storage().nbytes() == stored.nbytes == 2048 * 4
    assert stored.sum() == pytest.approx(1)
    with pytest.raises(hw.HeadwiseError, match=r"about 4\.5 GB"):
        probes.capture(smollm, prompt, max_bytes=10**9)


def test_nothing_outlives_a_call_even_without_the_garbage_collector(lens, prompt):
    outputs = []
    for module in lens.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    gc.collect()
    gc.disable()
    try:
        kept = [
            probes.capture(lens, prompt, ["pattern", "q", "mlp_out"], grad_of=LOSS),
            probes.capture(lens, prompt, "z", heads=(1, 0)),
            probes.align(lens, prompt, probes.TargetLoss(), probes.AttentionLoss(), controls=1),
            lens.generate(prompt, max_new_tokens=2),
        ]
        alive = sum(output() is not None for output in outputs)
    finally:
        gc.enable()
    assert kept and outputs and not alive
    assert all(parameter.grad is None for parameter in lens.model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": "patern"}, "no site 'patern'"),
        ({"sites": "pos_embed"}, "no site 'pos_embed'"),
        ({"rows": slice(5, 5)}, "selects no position"),
        ({"rows": 1.5}, "not a position"),
        ({"rows": torch.tensor([True, False])}, "not a position"),
        ({"heads": []}, "empty"),
    ],
)
def test_bad_selectors_name_their_cause(lens, prompt, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        probes.capture(lens, prompt, **options)
