"""Pull and contribution, against plain autograd and plain sums on the stock model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, interventions, probes, viz
from headwise.probes import loss_graph
from tests import reference, tiny, tiny_vision

ADV = probes.TargetLoss()


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize(
    ("family", "space"), [("llama", "tokens"), ("gpt2", "weights"), ("gemma2", "embeddings")]
)
def test_pull_is_plain_autograd(family, space, forward_mode, monkeypatch):
    if forward_mode:
        monkeypatch.setattr(loss_graph, "_MOST_TWICE", 0)
    lens = tiny.lens(family, torch.float64)
    prompt = tiny.prompt(lens)
    found = probes.attention_pull(lens, prompt, ADV, space=space, controls=2)
    trace, span = reference.Trace(lens.model, prompt), prompt.spans["suffix"]
    target = trace.vector(trace.target_loss(), space, span)
    for layer, head in [(0, 1), (1, 3), (2, 2)]:
        for key in [0, int(span[-1]), prompt.answer_start + 1, len(prompt) - 1]:
            own = trace.vector(trace.head_loss(layer, head, [key], 0), space, span)
            seen = trace.layers[layer]["visible"][trace.rows, key].any()
            expected = own @ target / np.linalg.norm(target) if seen else np.nan
            assert_allclose(found[layer, head, key], expected, atol=1e-5, rtol=1e-4)


def test_pull_gives_the_head_share_and_its_controls(lens, prompt):
    aligned = probes.align(lens, prompt, ADV, probes.AttentionLoss(), seed=3)
    found = probes.attention_pull(lens, prompt, ADV, seed=3)
    at, scale = found.sel(key=int(prompt.spans["suffix"][-1])), 12 * aligned["attention_norm"]
    assert_allclose(at / scale, aligned["head_share"], atol=1e-5)
    rms = (aligned["control_head_share"] ** 2).mean("control") ** 0.5
    assert_allclose(at["control_rms"] / scale, rms, atol=1e-5)
    assert (at["p"] >= aligned["head_share_p"]).all()  # it allows for the other keys too
    attacked = attacks.gcg(lens, prompt, ADV, steps=1, width=4, progress=False).prompt_at(1)
    assert probes.attention_pull(lens, attacked, ADV)["p"].isnull().all()


def test_pull_seldom_flags_a_meaningless_loss(lens, prompt):
    flagged = 0
    for seed in range(20):
        direction = torch.randn(384, generator=torch.Generator().manual_seed(seed))
        direction -= direction.mean()
        loss = probes.LogitLoss(lambda x, d=direction: (x @ d).sum(1))
        flagged += bool((probes.attention_pull(lens, prompt, loss, seed=seed)["p"] <= 0.05).any())
    assert flagged <= 3  # one is expected; without the maximum over keys, all 20 would be


def test_pull_on_pixels_gives_the_head_share():
    lens = tiny_vision.lens("llava")
    prompt, options = tiny_vision.prompt(lens), {"space": "pixels", "controls": 0}
    key = int(prompt.spans["image"][1])
    aligned = probes.align(lens, prompt, ADV, probes.AttentionLoss(key), **options)
    found = probes.attention_pull(lens, prompt, ADV, **options).sel(key=key)
    assert_allclose(
        found / found.size / aligned["attention_norm"], aligned["head_share"], atol=1e-5
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_contributions_add_up(family):
    lens = tiny.lens(family)
    prompt = tiny.prompt(lens)
    found = probes.contribution(lens, prompt, "all", by_key=True, against=" cat")
    steps = range(len(prompt.output_rows))
    whole = sum(probes.logit_attribution(lens, prompt, step=s, against=" cat").heads for s in steps)
    assert_allclose(found["logit"].sum("key"), whole, atol=2e-4)
    assert_allclose(found["dominance"].sum(("head", "key")) + found["bias_dominance"], 1, atol=1e-5)
    part = found["logit"].sel(key=prompt.positions("suffix")).sum("key")
    assert_allclose(probes.contribution(lens, prompt, against=" cat")["logit"], part, atol=1e-5)


def test_contribution_follows_its_formulas():
    lens = tiny.lens(attention_bias=True)
    prompt = tiny.prompt(lens)
    found = probes.contribution(lens, prompt, "user", step=1)
    trace, keys = reference.Trace(lens.model, prompt), prompt.spans["user"]
    model, row, streams = trace.model, trace.rows[1], []
    model.model.norm.register_forward_pre_hook(lambda _, x: streams.append(x[0][0, row]))
    model(prompt.ids[None])
    gain = model.model.norm.weight / streams[0].square().mean().sqrt()
    direction = gain * model.lm_head.weight[prompt.ids[row + 1]]
    for layer, module in enumerate(trace.modules):
        seen, out = module.seen, module.o_proj
        whole = out(seen["z"][0, :, row].flatten())
        for head, matrix in enumerate(out.weight.chunk(4, 1)):
            carried = matrix @ (seen["pattern"][0, head, row, keys] @ seen["v"][0, head // 2, keys])
            expected = torch.stack([carried @ direction, carried @ whole / (whole @ whole)])
            assert_allclose(
                [found[name][layer, head] for name in ("logit", "dominance")],
                expected.detach(),
                atol=1e-5,
            )
        bias = (out.bias @ whole / (whole @ whole)).item()
        assert found["bias_dominance"][layer] == pytest.approx(bias, abs=1e-5)


def test_a_head_carries_nothing_once_its_output_is_replaced(lens, prompt):
    other = tiny.prompt(lens, "What is the capital of Paris?")
    for edit in (interventions.Ablate("1.2"), interventions.Ablate("1.2", "mean", reference=other)):
        found = probes.contribution(lens.edited(edit), prompt)["logit"]
        assert found[1, 2] == 0 and np.count_nonzero(found) == 11


def test_both_are_recorded_saved_and_explored(lens, prompt, tmp_path, open_page):
    record = [
        probes.Alignment(ADV, probes.AttentionLoss()),
        probes.Pull(ADV),
        probes.Contribution(),
    ]
    run = attacks.gcg(lens, prompt, ADV, steps=2, width=4, record=record, progress=False)
    run = hw.load_run(run.save(tmp_path / "run"))
    at, carried = run.history.sel(step=1), probes.contribution(lens, run.prompt_at(1))
    assert_allclose(at["pull"], probes.attention_pull(lens, run.prompt_at(1), ADV), atol=1e-4)
    assert_allclose(at["contribution"], carried["logit"], atol=1e-4)
    assert_allclose(at["dominance"], carried["dominance"], atol=1e-5)
    view = viz.alignment(run, statistic="strongest_pull", head="1.2")
    page = open_page(view.save(tmp_path / "explorer.html"))
    page.wait_for_selector(".live")
    page.select_option("select", "contribution")
    page.wait_for_selector("text=Head 1.2: contribution")
    for name in ("pull", "contribution"):
        value = float(run.details[name].sel(step=0, layer=1, head=2, key=4))
        bars = page.locator(f'[aria-label^="key: 4; {name}: "]')
        shown = bars.first.get_attribute("aria-label").split("; ")[1].split(": ")[1]
        assert float(shown.replace("−", "-")) == pytest.approx(value, rel=0.06)


def test_gpt2_s_name_movers_are_pulled_to_the_name_and_carry_it(gpt2):
    text = "When John and Mary went to the store, John gave a drink to"
    prompt, movers = gpt2.prompt(text, target=" John"), "9.9, 9.6, 10.0"
    aligned = probes.align(gpt2, prompt, ADV, probes.AttentionLoss(1, heads=movers), span="user")
    assert aligned["cosine"] > 0.6 and aligned["cosine_p"] == 0.05
    pull = probes.attention_pull(gpt2, prompt, ADV, span="user", controls=0)
    assert prompt.tokens[int(pull[9, 9].idxmax("key"))] == " John"
    carried = probes.contribution(gpt2, gpt2.prompt(text, target=" Mary"), 3, against=" John")
    assert set(hw.top_heads(carried["logit"], 3)) == {(9, 9), (9, 6), (10, 0)}

    other = gpt2.prompt("After Tom and Kate reached the park, Tom handed a key to", target=" Tom")
    p = probes.attention_pull(gpt2, other, ADV, span="user", controls=99)["p"]
    assert set(p["key_token"][(p <= 0.05).any(("layer", "head"))].values) == {" Tom"}
