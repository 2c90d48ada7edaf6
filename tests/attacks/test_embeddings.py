import pytest
import torch
from torch.testing import assert_close

import headwise as hw
from headwise import attacks, probes
from tests import reference, tiny

HALLU = probes.AttentionLoss()


def suffix_embeddings(lens, prompt):
    return lens.model.get_input_embeddings()(prompt.ids[prompt.spans["suffix"]]).detach()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_perturb_is_adam_on_the_stock_model_s_embeddings(family):
    lens = tiny.lens(family, torch.float64)
    prompt = tiny.prompt(lens)
    run = attacks.perturb(lens, prompt, HALLU, steps=3, budget=torch.inf, lr=0.1)
    unit = suffix_embeddings(lens, prompt).square().mean().sqrt()
    delta = torch.zeros(5, 32, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([delta], lr=0.1)
    for step in range(4):
        assert_close(run.changes[step].values, delta.detach() * unit, atol=1e-4, rtol=1e-3)
        offset = delta.new_zeros(len(prompt), 32).index_put((prompt.spans["suffix"],), delta * unit)
        loss = reference.Trace(lens.model, prompt, offset).attention_loss(
            prompt.positions(HALLU.on), 0
        )
        assert run.history["loss"][step] == pytest.approx(loss.item(), 1e-4)
        adam.zero_grad()
        loss.backward()
        adam.step()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_budget_binds_and_the_result_runs_again(lens, prompt, norm):
    with torch.no_grad():
        run = attacks.perturb(lens, prompt, HALLU, steps=8, budget=0.1, norm=norm)
    embeddings, delta = suffix_embeddings(lens, prompt), run.changes[-1].values
    size = delta.square().mean().sqrt() if norm == "l2" else delta.abs().max()
    assert size / embeddings.square().mean().sqrt() == pytest.approx(0.1, 1e-4)
    assert run.history["relative_norm"][-1] == pytest.approx(
        float(delta.norm() / embeddings.norm()), 1e-4
    )
    assert lens.loss(run.best_prompt, HALLU) == pytest.approx(run.best_loss, 1e-5)
    assert run.best_loss < lens.loss(prompt, HALLU)


def test_an_offset_follows_its_prompt_into_a_padded_batch_and_generation(lens, prompt):
    moved = attacks.perturb(
        lens, prompt, HALLU, span="user", steps=8, lr=0.5, budget=torch.inf
    ).prompt_at(8)
    longer = lens.prompt("my cat " * 12)
    assert_close(lens([longer, moved])[1, -len(moved) :], lens(moved)[0], atol=1e-4, rtol=1e-4)
    inputs = lens.model.get_input_embeddings()(moved.without_target().ids).detach()
    inputs[moved.spans["user"]] += moved.offsets[0].values
    expected = lens.model.generate(inputs_embeds=inputs[None], max_new_tokens=6, do_sample=False)
    assert lens.generate([longer, moved], max_new_tokens=6)[1].ids.tolist() == expected[0].tolist()
    assert lens.generate(prompt, max_new_tokens=6).ids.tolist() != expected[0].tolist()


def test_a_second_run_goes_on_from_the_first_within_the_same_budget(lens, prompt):
    first = attacks.perturb(lens, prompt, HALLU, steps=4, budget=0.1)
    second = attacks.perturb(lens, first.best_prompt, HALLU, steps=2, budget=0.1)
    assert second.history["loss"][0] == pytest.approx(first.best_loss, 1e-5)
    assert len(second.best_prompt.offsets) == 1
    with pytest.raises(hw.HeadwiseError, match="already exceeds"):
        attacks.perturb(lens, first.best_prompt, HALLU, budget=0.01)


def test_jitter_follows_a_local_seed(lens, prompt):
    state = torch.get_rng_state()
    a, b, c = (attacks.perturb(lens, prompt, HALLU, steps=2, jitter=0.2, seed=s) for s in (1, 1, 2))
    assert a.changes == b.changes != c.changes
    assert torch.equal(torch.get_rng_state(), state)
