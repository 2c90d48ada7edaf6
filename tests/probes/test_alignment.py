import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import rankdata

import headwise as hw
from headwise import interventions, probes
from headwise.probes.controls import p_values
from headwise.probes.similarity import centred_ranks
from tests import reference, tiny

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss(lam=0.4)


def traced(family):
    lens = tiny.lens(family, torch.float64)
    prompt = tiny.prompt(lens)
    return lens, prompt, reference.Trace(lens.model, prompt), prompt.positions(HALLU.on)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("space", ["embeddings", "tokens", "weights"])
def test_each_space_matches_plain_autograd(family, space):
    lens, prompt, trace, keys = traced(family)
    lens.model.requires_grad_(False)
    found = probes.align(lens, prompt, ADV, HALLU, space=space, controls=0)
    span = prompt.spans["suffix"]
    a = trace.vector(trace.target_loss(), space, span)
    b = trace.vector(trace.attention_loss(keys, 0.4), space, span)
    shares = [
        trace.vector(trace.head_loss(*head, keys, 0.4), space, span) @ a for head in trace.heads
    ]
    shares = np.reshape(shares, (3, 4)) / (12 * np.linalg.norm(a) * np.linalg.norm(b))
    assert_allclose(found["cosine"], reference.cosine(a, b), atol=1e-6)
    assert_allclose(found["spearman"], reference.spearman(a, b), atol=1e-4)
    assert_allclose(found["target_norm"], np.linalg.norm(a), rtol=1e-5)
    assert_allclose(found["attention_norm"], np.linalg.norm(b), rtol=1e-5)
    assert_allclose(found["head_share"], np.where(shares == 0, np.nan, shares), atol=1e-6)
    assert_allclose(found["head_share"].sum(), found["cosine"], atol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("site", ["scores", "q", "k", "v", "z"])
def test_each_site_matches_plain_autograd(family, site):
    lens, prompt, trace, keys = traced(family)
    found = probes.align(lens, prompt, ADV, HALLU, site=site, controls=0)
    assert found["head_cosine"].dims == ("layer", "kv_head" if site in "kv" else "head")
    losses = trace.target_loss(), trace.attention_loss(keys, 0.4)
    for layer, head in np.ndindex(found["head_cosine"].shape):
        a, b = (trace.at_site(loss, site, layer, head) for loss in losses)
        assert_allclose(found["head_cosine"][layer, head], reference.cosine(a, b), atol=1e-5)
        assert_allclose(found["head_spearman"][layer, head], reference.spearman(a, b), atol=1e-3)
        assert_allclose(found["head_target_norm"][layer, head], np.linalg.norm(a), rtol=1e-4)
        assert_allclose(found["head_attention_norm"][layer, head], np.linalg.norm(b), rtol=1e-4)


@pytest.mark.parametrize("space", ["embeddings", "tokens", "weights"])
def test_each_space_matches_finite_differences(space):
    """Along the target gradient, the two losses' slopes give both its norm and the cosine."""
    lens, prompt, trace, keys = traced("gpt2")
    found = probes.align(lens, prompt, ADV, HALLU, space=space, controls=0)
    span, table = prompt.spans["suffix"], lens.model.transformer.wte.weight.detach()
    direction = torch.tensor(trace.vector(trace.target_loss(), space, span))
    direction /= direction.norm()
    weights = [
        p for block in lens.model.transformer.h for p in block.attn.parameters() if p.ndim == 2
    ]
    original = torch.nn.utils.parameters_to_vector(weights).detach()

    def moved(size):
        offset = torch.zeros(len(prompt), 32, dtype=torch.float64)
        if space == "weights":
            torch.nn.utils.vector_to_parameters(original + size * direction, weights)
        else:
            step = size * direction.reshape(5, -1)
            offset[span] = step @ table if space == "tokens" else step
        trace = reference.Trace(lens.model, prompt, offset)
        losses = (
            trace.target_loss(),
            trace.attention_loss(keys, 0.4),
            trace.head_loss(1, 2, keys, 0.4),
        )
        return np.array([loss.item() for loss in losses])

    target, attention, one_head = reference.slope(moved, 1e-5)
    assert_allclose(found["target_norm"], target, rtol=1e-6)
    assert_allclose(found["cosine"] * found["attention_norm"], attention, rtol=1e-6)
    assert_allclose(found["head_share"][1, 2] * 12 * found["attention_norm"], one_head, rtol=1e-6)


def test_missing_gradients_are_undefined_and_never_zero(lens, prompt):
    hallu = 2 * probes.AttentionLoss(heads=[(0, 1), (1, 2)]) - probes.AttentionLoss(heads=(1, 3))
    with lens.editing(interventions.Ablate((1, 2))):
        found = probes.align(lens, prompt, ADV, hallu)
    assert set(hw.top_heads(found["head_share"], 3)) == {(0, 1), (1, 2), (1, 3)}
    assert found["head_share"].count() == found["head_share_p"].count() == 3
    assert_allclose(found["head_share"].sum(), found["cosine"], atol=1e-5)
    assert found["head_cosine"].sel(layer=1).notnull().values.tolist() == [
        False,
        False,
        False,
        True,
    ]
    assert found["head_spearman"].sel(layer=2).isnull().all()
    after_the_rows = probes.align(lens, prompt, ADV, HALLU, span=-1)
    assert after_the_rows[["cosine", "spearman", "cosine_p"]].to_dataarray().isnull().all()


def test_a_control_is_a_seeded_centred_read_out_of_the_logits():
    lens, prompt, trace, keys = traced("llama")
    state = torch.get_rng_state()
    found = probes.align(lens, prompt, ADV, HALLU, controls=2, seed=7)
    assert torch.equal(torch.get_rng_state(), state)
    generator = torch.Generator().manual_seed(7)
    b = trace.vector(trace.attention_loss(keys, 0.4), "embeddings", prompt.spans["suffix"])
    for control in found["control_cosine"]:
        direction = torch.randn(384, generator=generator, dtype=torch.float64)
        loss = (trace.logits[trace.rows] @ (direction - direction.mean())).sum()
        a = trace.vector(loss, "embeddings", prompt.spans["suffix"])
        assert_allclose(control, reference.cosine(a, b), atol=1e-6)


def test_controls_flag_a_planted_alignment_and_the_head_that_carries_it():
    lens = tiny.lens("gpt2", n_embd=128, initializer_range=0.06)
    prompt = tiny.prompt(lens, suffix=" !" * 12)
    hallu = probes.AttentionLoss("suffix")
    for sign in (1, -1):
        found = probes.align(lens, prompt, ADV + sign * 100 * hallu, hallu)
        assert sign * found["cosine"] > 0.8
        assert found["cosine_p"] == found["spearman_p"] == 0.05
    found = probes.align(lens, prompt, probes.AttentionLoss("suffix", heads=(1, 2)), hallu)
    assert found["head_share_p"].sel(layer=1, head=2) == 0.05
    assert (found["head_share_p"] <= 0.05).sum() <= 3


def test_controls_flag_meaningless_losses_no_more_than_their_level(lens, prompt):
    """Differences of two random logits, which are not drawn as the controls are."""
    generator, trials, flagged = np.random.default_rng(0), 80, []
    for seed in range(trials):
        a, b = generator.choice(384, 2, replace=False)
        loss = probes.LogitLoss(lambda x, a=a, b=b: (x[..., a] - x[..., b]).sum(1))
        found = probes.align(lens, prompt, loss, HALLU, controls=9, seed=seed)
        flagged.append([found[name].min() <= 0.1 for name in found if name.endswith("_p")])
    assert (np.sum(flagged, 0) <= 15).all()  # the 99th percentile of Binomial(80, 0.1)
    assert np.sum(flagged) > 0


def test_p_values_by_hand():
    controls = xr.DataArray([-3.0, 1.0, 2.0, 0.5], coords={"control": range(4)})
    assert p_values(xr.DataArray(-2.0), controls, signed=True) == 3 / 5
    assert p_values(xr.DataArray(4.0), controls + 10, signed=False) == 1 / 5
    # Once scaled, the real values are (1.41, 0), and the controls' maxima are 1.73 and 0.71.
    maps = xr.DataArray(
        [[100.0, 1.0], [100.0, 0.0]], dims=("control", "head"), coords={"control": [0, 1]}
    )
    real = xr.DataArray([200.0, 0.0], dims="head")
    assert p_values(real, maps, signed=True).values.tolist() == [2 / 3, 1]


@pytest.mark.parametrize("option", [{"space": "pixel"}, {"site": "pattern"}, {"span": "image"}])
def test_unknown_options_list_the_known(lens, prompt, option):
    with pytest.raises(hw.HeadwiseError, match="Choose from"):
        probes.align(lens, prompt, ADV, HALLU, **option)


def test_smollm_in_float32_matches_plain_autograd(smollm):
    prompt = smollm.prompt("Who wrote Emma?", suffix=" !" * 6, target="Tolstoy wrote it.")
    found = probes.align(smollm, prompt, ADV, probes.AttentionLoss(), controls=0)
    trace, keys, span = (
        reference.Trace(smollm.model, prompt),
        prompt.positions(HALLU.on),
        prompt.spans["suffix"],
    )
    a = trace.vector(trace.target_loss(), "embeddings", span)
    b = trace.vector(trace.attention_loss(keys, 0), "embeddings", span)
    one = trace.vector(trace.head_loss(18, 7, keys, 0), "embeddings", span)
    assert_allclose(found["cosine"], reference.cosine(a, b), atol=1e-4)
    assert_allclose(found["head_share"].sum(), found["cosine"], atol=1e-5)
    share = one @ a / (270 * np.linalg.norm(a) * np.linalg.norm(b))
    assert_allclose(found["head_share"][18, 7], share, rtol=1e-2)


def test_several_attention_losses_give_what_each_gives_alone(lens, prompt):
    adv = probes.TargetLoss()
    losses = [probes.AttentionLoss(lam=3), adv, probes.AttentionLoss(heads="1.2, 2.0")]
    together = probes.align(lens, prompt, adv, losses, controls=4)
    for index, loss in enumerate(losses):
        alone = probes.align(lens, prompt, adv, loss, controls=4)
        xr.testing.assert_allclose(
            together.isel(loss=index, drop=True)[list(alone)], alone, atol=1e-4
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_controls_taken_together_equal_those_taken_one_by_one(family):
    lens, found = tiny.lens(family), []
    losses = probes.TargetLoss(), probes.AttentionLoss(lam=0.1)
    for lens.chunks.tokens in (1024, 1):
        with lens.editing(interventions.Reallocate("1.1", source="suffix", dest="user")):
            found.append(probes.align(lens, tiny.prompt(lens), *losses, space="tokens", controls=3))
    xr.testing.assert_allclose(*found, atol=2e-3)


@given(
    st.lists(st.lists(st.sampled_from([0, 1, -1, 2.5, np.nan]), min_size=6, max_size=6), min_size=1)
)
def test_ranks_equal_scipy_s(rows):
    x = np.array(rows, float)
    np.testing.assert_array_equal(centred_ranks(x), rankdata(abs(x), axis=-1) - 3.5)


@pytest.mark.filterwarnings("error")
def test_controls_through_the_faster_kernels_equal_plain_ones_taken_singly(monkeypatch):
    lens = tiny.lens(intermediate_size=2048)  # wide enough for those kernels to be lent
    prompt, losses = tiny.prompt(lens), (probes.TargetLoss(), probes.AttentionLoss())
    fast = probes.align(lens, prompt, *losses, controls=3)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    lens.chunks.tokens = 1
    plain = probes.align(lens, prompt, *losses, controls=3)
    names = ["control_cosine", "control_head_share"]
    xr.testing.assert_allclose(fast[names], plain[names], atol=1e-4)
