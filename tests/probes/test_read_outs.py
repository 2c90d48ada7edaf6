import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import entropy

import headwise as hw
from headwise import interventions, probes
from tests import reference, tiny


def test_mass_entropy_and_lookback_follow_their_formulas():
    lens = tiny.lens("mistral")
    prompt = tiny.prompt(lens)
    trace, start = reference.Trace(lens.model, prompt), prompt.answer_start
    weights = torch.cat([layer["pattern"] for layer in trace.layers]).detach().numpy()
    on_suffix = weights[:, :, trace.rows][..., prompt.spans["suffix"]].sum(-1).mean(-1)
    assert_allclose(probes.attention_mass(lens, prompt).sel(span="suffix"), on_suffix, atol=1e-5)
    assert_allclose(
        probes.attention_entropy(lens, prompt, rows=-1),
        entropy(weights[:, :, -1], axis=-1),
        atol=1e-5,
    )
    found = probes.lookback_ratio(lens, prompt)
    for row in range(start, len(prompt)):
        context = weights[:, :, row, row - 11 : start].mean(-1)  # the window holds 12 keys
        new = weights[:, :, row, start : row + 1].mean(-1)
        assert_allclose(found.sel(row=row), context / (context + new), atol=1e-5)
    with lens.editing(interventions.Ablate(site="scores")):
        assert_allclose(probes.lookback_ratio(lens, prompt), 0.5, atol=1e-6)


def test_detectors_find_planted_heads(lens):
    def plant(pattern, hook):
        rows = torch.arange(11, 21)
        pattern[0, :, rows] = 0
        for head, keys in enumerate([rows - 1, rows - 10, rows - 9, 0]):
            pattern[0, head, rows, keys] = 1

    with lens.hooks([("blocks.1.attn.hook_pattern", plant)]):
        found = probes.detect_heads(lens, length=10)
    kinds = ["previous_token", "duplicate_token", "induction", "sink"]
    assert_allclose(found[kinds].sel(layer=1).to_dataarray(), np.eye(4))


def test_detectors_find_gpt2_s_known_heads(gpt2):
    found = probes.detect_heads(gpt2, samples=2)
    assert hw.top_heads(found["previous_token"], 1) == [(4, 11)]
    assert set(hw.top_heads(found["induction"], 5)) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert (3, 0) in hw.top_heads(found["duplicate_token"], 3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_direct_attributions_add_up_to_the_logit(family):
    lens = tiny.lens(family, **({"final_logit_softcapping": None} if family == "gemma2" else {}))
    prompt = tiny.prompt(lens)
    found = probes.logit_attribution(lens, prompt, against=" cat", step=1)
    logits = lens.model(prompt.ids[None]).logits[0, prompt.output_rows[1]]
    expected = (
        logits[prompt.ids[prompt.spans["target"][1]]] - logits[lens.tokenizer.encode(" cat")[0]]
    )
    assert found["logit"] == pytest.approx(expected.item(), abs=1e-4)
    if family not in ("gpt2", "gpt_neox", "opt"):  # no biases, so nothing is left over
        assert found["rest"] == pytest.approx(0, abs=1e-3)


def test_each_head_s_attribution_follows_the_formula():
    lens = tiny.lens("gpt2")
    prompt, inner = tiny.prompt(lens), lens.model.transformer
    found, row = probes.logit_attribution(lens, prompt, 7), prompt.output_rows[0]
    _, cache = lens.run_with_cache(prompt)
    scale = (cache["resid_post", 2][0, row].var(correction=0) + 1e-5).sqrt()

    def added(x):
        return ((x - x.mean()) / scale * inner.ln_f.weight @ lens.model.lm_head.weight[7]).item()

    for layer, head in np.ndindex(3, 4):
        written = (
            cache["z", layer][0, row, head]
            @ inner.h[layer].attn.c_proj.weight[8 * head : 8 * head + 8]
        )
        assert found["heads"][layer, head] == pytest.approx(added(written), abs=1e-5)
    biases = (
        sum(added(block.attn.c_proj.bias) for block in inner.h)
        + (inner.ln_f.bias @ lens.model.lm_head.weight[7]).item()
    )
    assert found["rest"] == pytest.approx(biases, abs=1e-4)
    with pytest.raises(hw.HeadwiseError, match="not one token"):
        probes.logit_attribution(lens, prompt, " zebra")


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_logit_lens_equals_a_model_cut_short(family):
    lens = tiny.lens(family)
    prompt = tiny.prompt(lens)
    found = probes.logit_lens(lens, prompt, rows=[3, -1], top=2).sel(layer=1)
    cut = lens.model.transformer.h if family == "gpt2" else lens.model.model.layers
    del cut[2]
    log_p = (
        lens.model(prompt.ids[None], use_cache=False).logits[0, [3, -1]].log_softmax(-1).detach()
    )
    assert_allclose(found["top_prob"], log_p.exp().topk(2).values, rtol=1e-4)
    assert found["top_token"][0, 0] == lens.prompter.vocabulary.labels([int(log_p[0].argmax())])[0]
    assert_allclose(found["entropy"], entropy(log_p.exp(), axis=1), rtol=1e-4)
    assert_allclose(found["next_log_prob"], [log_p[0, prompt.ids[4]], np.nan], rtol=1e-4)
    assert found["next_rank"][0] == log_p[0].argsort(descending=True).tolist().index(prompt.ids[4])
