"""On one device or two, with layers offloaded or with no float64, calls give the CPU's answers.

TEST_DEVICES=real uses this machine's GPUs. Otherwise the devices are simulated.
"""

import os
from functools import cache

import pytest
import torch
import xarray as xr
from accelerate import dispatch_model

import headwise as hw
from headwise import attacks, interventions, probes, studies
from headwise.core import placement
from tests import surface, tiny, tiny_vision
from tests.core.test_prefix_cache import stock_losses, variants_of
from tests.surface import ADV, HALLU

if REAL := os.environ.get("TEST_DEVICES") == "real":
    DEVICES = placement.accelerators()
    torch.backends.cudnn.allow_tf32 = False
else:
    from tests.devices.simulated import DEVICES, RULES
CLOSE = {"atol": 5e-3, "rtol": 5e-3} if REAL else {"atol": 5e-4, "rtol": 5e-4}


def placed(model, how):
    if how in ("one", "no float64"):
        return model.to(DEVICES[0])
    if how == "two" and len(DEVICES) < 2:
        pytest.skip("one GPU")
    anatomy, first = hw.Lens(model).cfg, str(DEVICES[0])
    later = [block.whole for block in anatomy.blocks[1:]] + [anatomy.final_norm, anatomy.unembed]
    if how == "offloaded":
        later = [anatomy.embed, anatomy.blocks[1].whole, anatomy.final_norm, anatomy.unembed]

    def places(module, path):
        if module in later:
            return {path: str(DEVICES[1]) if how == "two" else "cpu"}
        if not any(inner in later for inner in module.modules()):
            return {path: first}
        found = {f"{path}.{name}".lstrip("."): first for name in module._parameters}
        for name, child in module.named_children():
            found |= places(child, f"{path}.{name}".lstrip("."))
        return found

    return dispatch_model(model, places(model, ""), main_device=first)


@pytest.fixture
def how(request, monkeypatch):
    if request.param == "no float64":
        if REAL:
            pytest.skip("only a simulated device can be made to lack it")
        monkeypatch.setattr(RULES, "float64", False)
    return request.param


def untied(family):
    return tiny.model(family, tie_word_embeddings=False)


@cache
def on_the_cpu(family):
    return surface.of_text(hw.Lens(untied(family), tiny.tokenizer()))


@pytest.mark.parametrize(
    ("family", "how"),
    [("gpt2", "one"), ("llama", "two"), ("gemma2", "no float64"), ("llama", "offloaded")],
    indirect=["how"],
)
def test_text(family, how):
    lens = hw.Lens(placed(untied(family), how), tiny.tokenizer())
    assert lens.cfg.device == DEVICES[0] or DEVICES[0].type == "mps"
    surface.assert_same(surface.of_text(lens), on_the_cpu(family), **CLOSE)
    assert studies.check(lens)["passed"].all()


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((family, "no float64" if not REAL else "one") for family in tiny_vision.FAMILIES),
        *(("llava", "two"), ("qwen3_vl", "two"), ("llava", "offloaded")),
    ],
    indirect=["how"],
)
def test_pictures(family, how):
    lens = tiny_vision.lens(family)
    expected = surface.of_pictures(lens)
    lens = hw.Lens(placed(lens.model, how), lens.processor)
    surface.assert_same(surface.of_pictures(lens), expected, **CLOSE)


@pytest.mark.parametrize("family", tiny.FAMILIES if REAL else ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)]
)
def test_shared_prefixes_give_the_stock_loss_in_each_precision(family, dtype, tolerance):
    lens = hw.Lens(tiny.model(family, dtype).to(DEVICES[0]), tiny.tokenizer())
    prompt = tiny.prompt(lens)
    variants = variants_of(prompt, 8)
    found = lens.score(prompt, variants, ADV)
    assert found.tolist() == pytest.approx(stock_losses(lens, prompt, variants), rel=tolerance)
    for space in ("embeddings", "weights"):
        aligned = probes.align(lens, prompt, ADV, HALLU, space=space, controls=0)
        assert aligned["head_share"].sum() == pytest.approx(float(aligned["cosine"]), abs=tolerance)


@pytest.mark.parametrize("how", ["two"], indirect=True)
def test_a_study_and_a_checkpoint_resume(how, tmp_path):
    lens = hw.Lens(placed(untied("llama"), how), tiny.tokenizer())
    options = {"steps": 1, "width": 4, "progress": False}
    for steps in (1, 2):
        run = attacks.gcg(
            lens, tiny.prompt(lens), ADV, **options | {"steps": steps}, checkpoint=tmp_path / "run"
        )
    assert run.best_loss == pytest.approx(lens.loss(run.best_prompt, ADV), rel=1e-5)
    for _ in range(2):
        results = studies.run(
            "heads", lens, tmp_path / "study", limit=2, controls=2, top=2, **options
        )
    assert not results.failed


def test_load_chooses_a_device_with_room(model_folder, monkeypatch):
    if not REAL:
        monkeypatch.setattr(placement, "accelerators", lambda: DEVICES)
        monkeypatch.setattr(
            placement, "free_bytes", lambda device: 0 if device == DEVICES[0] else 10**9
        )
    lens, plain = hw.load(model_folder), hw.load(model_folder, device_map="cpu")
    assert lens.cfg.device.type == DEVICES[0].type and (REAL or lens.cfg.device == DEVICES[1])
    swept = [interventions.ablate_heads(each, tiny.prompt(each), ADV) for each in (lens, plain)]
    xr.testing.assert_allclose(*swept, **CLOSE)
