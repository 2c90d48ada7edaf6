"""Models with no declaration, which must prove their layout, and what is odd about some."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch.testing import assert_close

import headwise as hw
from headwise import attacks, extend, interventions, probes, studies
from headwise.core.passes import attention
from tests import model_types, reference, tiny

ADV, CLOSE = probes.TargetLoss(), {"atol": 2e-4, "rtol": 2e-4}
ODD = ["granite", "glm4", "phi", "gpt_oss", "cohere", "hyperclovax", "olmo", "nemotron"]


def lens_of(name, **overrides):
    return hw.Lens(model_types.model(name, **overrides), tiny.tokenizer())


def stock_loss(model, prompt):
    logits = model(prompt.ids[None]).logits[0, prompt.output_rows]
    return torch.nn.functional.cross_entropy(
        logits, prompt.ids[prompt.spans["target"]], reduction="sum"
    )


@pytest.mark.parametrize("name", [n for n in model_types.listed() if n in model_types.TYPES])
def test_each_type_in_the_manual_passes(name):
    assert model_types.verdict(name, tiny_only=True) is None


@pytest.mark.parametrize("name", ODD)
def test_sites_and_read_outs_agree_with_the_stock_model(name):
    lens = lens_of(name)
    prompt, last = tiny.prompt(lens), lens.cfg.n_layers - 1
    stock = lens.model(prompt.ids[None], output_hidden_states=True, output_attentions=True)
    logits, cache = lens.run_with_cache(prompt)
    assert_close(logits, stock.logits, **CLOSE)
    assert_close(cache.decompose_resid(last).sum(0), stock.hidden_states[last], **CLOSE)
    assert_close(cache["pattern", 1], stock.attentions[1], **CLOSE)
    rows = stock.logits[0, prompt.output_rows].detach()
    assert_allclose(
        probes.logit_lens(lens, prompt)["top_prob"][last, :, 0], rows.softmax(-1).amax(-1), 1e-3
    )
    parts = probes.logit_attribution(lens, prompt, 5, against=7)
    assert parts["logit"] == pytest.approx(float(rows[0, 5] - rows[0, 7]), abs=2e-4)
    if name in ("granite", "cohere", "hyperclovax", "olmo"):  # which have no bias
        assert parts["rest"] == pytest.approx(0, abs=2e-4)
    table = lens.cfg.embed.weight.detach()
    one_hot = torch.nn.functional.one_hot(prompt.ids, len(table)).float().requires_grad_()
    with lens.cfg.embed.register_forward_hook(lambda *_: (one_hot @ table)[None]):
        (slope,) = torch.autograd.grad(stock_loss(lens.model, prompt), one_hot)
    found = probes.align(lens, prompt, ADV, ADV, space="tokens", controls=0)["target_norm"]
    assert found == pytest.approx(float(slope[prompt.spans["suffix"]].norm()), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*ODD, "olmoe", "granitemoe"])
def test_half_precision_finds_the_same_layout(name, dtype):
    model = model_types.model(name)
    assert hw.Lens(model).cfg.family == hw.Lens(model.to(dtype)).cfg.family


def test_attention_sinks_take_their_share(monkeypatch):
    lens = lens_of("gpt_oss")
    lens.model.double().set_experts_implementation("eager")
    prompt = tiny.prompt(lens)
    weights = probes.capture(lens, prompt, heads="1.2", rows="output")["pattern"].squeeze()
    assert (weights.sum("key") < 0.9999).all()
    on = weights.sel(key=int(prompt.spans["suffix"][-1]))
    found = probes.concentration(lens, prompt)["head_log_eta"].sel(layer=1, head=2)
    assert_allclose(found, np.log((1 - on) / on), atol=1e-5)
    assert lens.loss(prompt, probes.AttentionLoss(heads="1.2")) == pytest.approx(-np.log(on).sum())

    def loss_part_way(share):
        def moved(weights, keys):
            blocked = weights * ~keys("user")
            return weights.lerp(blocked / (1 - (weights - blocked).sum(-1, keepdim=True)), share)

        return lens.edited(interventions.AttentionEdit("1.2", moved, steps=0)).loss(prompt, ADV)

    knockout = interventions.Knockout("1.2", keys="user", steps=0)
    assert lens.edited(knockout).loss(prompt, ADV) == pytest.approx(loss_part_way(1.0))
    estimate = interventions.sweep(lens, prompt, ADV, knockout, method="attribution")
    slope = reference.slope(loss_part_way, 1e-2)
    assert (estimate - estimate["baseline"]).item() == pytest.approx(slope, rel=0.02)
    whole = lens.edited(knockout)(prompt)
    monkeypatch.setattr(attention, "MOST_WEIGHTS", 300)
    assert_close(lens.edited(knockout)(prompt), whole)


@pytest.mark.parametrize(
    ("name", "change", "failing"),
    [
        ("granite", None, "terms sum"),
        ("glm4", None, "terms sum"),
        ("granite", {"embed_scale": 1.0}, "terms sum"),
        ("granite", {"logit_scale": 1.0}, "gives the logits"),
        ("llama", {"after_mid": None}, "MLP reads"),
        ("llama", {"after_mid": "input_layernorm"}, "MLP reads"),
        ("gpt_neox", {"interleaved": False}, "pattern · v"),
        ("opt", {"qkv": ("k_proj", "q_proj", "v_proj")}, "own heads"),
    ],
)
def test_a_wrong_family_is_refused_and_fails_the_check(name, change, failing, monkeypatch):
    model = model_types.model(name)
    family = replace(hw.Lens(model).cfg.family, **change) if change else extend.Family()
    with pytest.raises(hw.HeadwiseError, match=failing):
        hw.Lens(model, family=family)
    monkeypatch.setitem(hw.core.model.families.FAMILIES, name, family)
    table = studies.check(hw.Lens(model, tiny.tokenizer()))
    assert table["invariant"][~table["passed"]].str.contains(failing).any()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mamba", "recurrent"),
        ("qwen3_next", "recurrent"),
        ("gptj", "attention interface"),
        ("deepseek_v3", "latent attention"),
        ("gemma4_text", "differ in shape"),
        ("bert", "no known layout"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(name, reason, tmp_path):
    transformers.AutoConfig.for_model(name).save_pretrained(tmp_path)
    with pytest.raises(hw.HeadwiseError, match=reason):
        hw.load(tmp_path)


@pytest.mark.parametrize("name", ["bitnet", "laguna", "nanochat"])
def test_a_model_that_only_looks_like_llama_is_refused(name):
    assert "is off by" in model_types.verdict(name, tiny_only=True)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_stretched_rotations_give_the_stock_loss_past_the_first_context(rope):
    sizes = {"rope_parameters": rope | {"rope_theta": 100.0}, "max_position_embeddings": 64}
    if rope["rope_type"] == "longrope":
        sizes |= {
            "family": "phi3",
            "max_position_embeddings": 256,
            "original_max_position_embeddings": 64,
        }
    lens = tiny.lens(**sizes)
    lens.model(torch.zeros(1, 250, dtype=torch.long))  # dynamic RoPE remembers this length
    prompt = tiny.prompt(lens, " cat" * 120)
    assert 130 < len(prompt) < 160
    run = attacks.gcg(lens, prompt, ADV, steps=1, width=4, progress=False)
    for step in (0, 1):
        expected = stock_loss(tiny.model(**sizes), run.prompt_at(step)).item()
        assert run.history["loss"][step] == pytest.approx(expected, rel=1e-5)
    swept = interventions.ablate_heads(lens, prompt, ADV, heads="1.1").item()
    assert swept == pytest.approx(lens.edited(interventions.Ablate("1.1")).loss(prompt, ADV), 1e-5)
    crossing, options = (
        lens.prompt(" cat" * 51),
        {"capture": probes.Capture("logits", rows="output")},
    )
    assert len(crossing) < 64
    answer, _ = lens.generate([crossing, "Who?"], max_new_tokens=67 - len(crossing), **options)
    expected = tiny.model(**sizes)(answer.as_target().ids[None, :-1]).logits[0, -1].detach()
    assert_allclose(answer.captured["logits"][-1], expected, atol=2e-4)
    with pytest.raises(hw.HeadwiseError, match="context holds 256"):
        lens.prompt(" cat" * 260)
