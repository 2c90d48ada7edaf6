"""QK and OV reproduce what a head does in a real pass."""

import pytest
import torch
from numpy.testing import assert_allclose
from transformer_lens import TransformerBridge

import headwise as hw
from headwise import probes
from tests import tiny


def unbiased(family):
    model = tiny.model(family, **({"attn_logit_softcapping": None} if family == "gemma2" else {}))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return hw.Lens(model, tiny.tokenizer())


def assert_proportional(found, expected):
    assert torch.cosine_similarity(found.flatten(), expected.flatten(), 0) > 1 - 1e-5


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_qk_and_ov_give_a_real_pass_s_scores_and_outputs(family):
    lens = unbiased(family)
    cache = lens.run_with_cache(torch.tensor([[5, 9, 40, 70]]), remove_batch_dim=True)[1]
    stream, centres = cache["resid_pre", 1], family in ("gpt2", "gpt_neox", "opt")
    centred = stream - centres * stream.mean(-1, keepdim=True)
    if family != "olmo2":
        stream = stream / centred.square().mean(-1, keepdim=True).sqrt()
    scores, scaled = [], family in ("qwen3", "qwen3_moe", "gemma3_text", "olmo2")
    for key in range(4):
        score = stream[3] @ probes.head_weights(lens, "1.2", offset=3 - key).QK.AB @ stream[key]
        keys = cache["k", 1][key] if family == "olmo2" else cache["k", 1][key, 1 if scaled else 0]
        scores.append(score / keys.norm() if scaled else score)
    assert_proportional(torch.stack(scores), cache["attn_scores", 1][2, 3])
    moved = [
        cache["pattern", 1][h, 3] @ stream @ probes.head_weights(lens, (1, h)).OV.AB
        for h in range(4)
    ]
    written = cache["attn_out", 1][3]
    assert_proportional(sum(moved), written - centres * written.mean())
    if not family.startswith(("gemma", "olmo")):
        assert_allclose(sum(moved).norm(), (written - centres * written.mean()).norm(), rtol=1e-3)


@pytest.mark.parametrize("into", "qkv")
def test_composition_follows_its_formula(into):
    lens = tiny.lens("qwen3")
    found = probes.composition(lens, into)
    a, later = probes.head_weights(lens, "0.3").OV.AB, probes.head_weights(lens, "2.1")
    b = {"q": later.QK.AB, "k": later.QK.AB.T, "v": later.OV.AB}[into]
    assert_allclose(found[0, 3, 2, 1], (a @ b).norm() / a.norm() / b.norm(), rtol=1e-4)
    assert found.count() == 3 * 16


def test_gpt2_s_name_movers_copy(gpt2):
    names = [
        f" {name}"
        for name in [
            "Mary",
            "John",
            "Tom",
            "Anna",
            "Paul",
            "Sarah",
            "James",
            "Lucy",
            "Mark",
            "Alice",
        ]
    ]
    text = "When Kate and{} went to the store"
    prompts = [gpt2.prompt(text.format(name), spans={"name": name.strip()}) for name in names]
    found = probes.copy_scores(gpt2, prompts, rows="name")
    assert probes.copy_scores(gpt2, " Mary")["copy"][9, 9] == 1
    assert all(found["copy"][head] >= 0.8 for head in [(9, 9), (9, 6), (10, 0)])
    assert all(found["negative"][head] >= 0.9 for head in [(10, 7), (11, 10)])
    assert found["copy"][10, 7] == 0 and found["copy"].mean() < 0.4


def test_composition_is_transformerlens_s(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path)
    lens = hw.Lens(tiny.model("gpt2"))
    bridge = TransformerBridge.boot_transformers(
        str(tmp_path), device="cpu", tokenizer=tiny.tokenizer()
    )
    bridge.enable_compatibility_mode(disable_warnings=True)
    for into in "qkv":
        with torch.no_grad():
            expected = bridge.all_composition_scores(into.upper()).scores
        assert_allclose(probes.composition(lens, into).fillna(0), expected, atol=1e-5)
