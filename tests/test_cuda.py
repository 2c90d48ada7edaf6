"""On a GPU, every kind of call gives the CPU's answer."""

import pytest
import torch
import xarray as xr

import headwise as hw
from headwise import attacks, interventions, probes, studies
from tests import tiny, tiny_vision
from tests.core.test_prefix_cache import stock_losses, variants_of
from tests.interventions.test_edits import some_edits

pytestmark = pytest.mark.cuda
ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss(lam=0.1)


def everything(lens):
    prompt, other = tiny.prompt(lens, "my cat"), tiny.prompt(lens, "my sea")
    record = probes.Alignment(ADV, HALLU, controls=2)
    capture = probes.Capture(["pattern", "logits"])
    found = [
        probes.align(lens, prompt, ADV, HALLU, space="tokens", site="k", controls=0),
        probes.align(lens, prompt, ADV, HALLU, space="weights", controls=0),
        probes.shared_term(lens, prompt, "1.1"),
        probes.logit_attribution(lens, prompt),
        probes.logit_lens(lens, prompt)["top_prob"],
        probes.detect_heads(lens, length=8),
        probes.lookback_ratio(lens, prompt),
        attacks.gcg(lens, prompt, ADV, steps=2, width=32, record=record).history,
        attacks.perturb(lens, prompt, HALLU, steps=2, jitter=0.1, record=record).details,
        interventions.patch_heads(lens, other, prompt, ADV, site="pattern", by_position=True),
        interventions.patch_heads(lens, other, prompt, ADV, method="attribution"),
        interventions.path_patch_heads(lens, other, prompt, lambda x: x[:, 0, 5], receivers="2.1"),
    ]
    with lens.editing(some_edits(lens, [other, "my sky", "Who wrote that?"])[:5]):
        for decoding in (None, interventions.Sample(), interventions.Beams(2)):
            answers = lens.generate(
                [prompt, "Who wrote this?"], max_new_tokens=4, decoding=decoding, capture=capture
            )
            found += [answer.captured for answer in answers]
    return found


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_results_equal_the_cpu_s(family):
    lens = tiny.lens(family)
    expected = everything(lens)
    lens.model.cuda()
    for found, wanted in zip(everything(lens), expected, strict=True):
        xr.testing.assert_allclose(found, wanted, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)]
)
def test_shared_prefixes_give_the_stock_loss_in_each_precision(family, dtype, tolerance):
    lens = hw.Lens(tiny.model(family, dtype).cuda(), tiny.tokenizer())
    prompt = tiny.prompt(lens)
    variants = variants_of(prompt, 16)
    found = lens.score(prompt, variants, ADV)
    assert found.tolist() == pytest.approx(stock_losses(lens, prompt, variants), rel=tolerance)
    aligned = probes.align(lens, prompt, ADV, HALLU, controls=0)
    assert aligned["head_share"].sum() == pytest.approx(float(aligned["cosine"]), abs=tolerance)


def test_load_uses_the_gpu_and_a_model_may_span_devices(model_folder):
    lens = hw.load(model_folder)
    assert lens.cfg.device.type == "cuda"
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    places |= {"model.layers.0": 0, "model.layers.1": "cpu", "model.layers.2": 0}
    split = hw.load(model_folder, device_map=places)
    results = [
        interventions.ablate_heads(each, tiny.prompt(each), ADV + HALLU) for each in (lens, split)
    ]
    xr.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_pictures_and_mitigations_equal_the_cpu_s(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    lens, results = tiny_vision.lens(family), []
    methods = interventions.Mitigation("pai", "damp", "vcd", "opera beams=2")
    for device in ("cpu", "cuda"):
        lens.model.to(device)
        prompt = tiny_vision.prompt(lens)
        answer = methods.generate(lens, "Who?", image=tiny_vision.picture(), max_new_tokens=3)
        run = attacks.perturb(lens, prompt, ADV, span="image", steps=1)
        aligned = probes.align(lens, prompt, ADV, HALLU, space="pixels", controls=0)
        results.append([answer.trace["clean_logit"], run.history["loss"], aligned["head_share"]])
    for found, wanted in zip(*results, strict=True):
        xr.testing.assert_allclose(found, wanted, atol=5e-3, rtol=5e-3)
    assert studies.check(lens)["passed"].all()
