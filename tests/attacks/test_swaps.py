import pytest
import torch

from headwise import attacks, probes
from headwise.attacks.objective import Objective
from tests import reference, tiny

ADV = probes.TargetLoss()


@pytest.fixture
def scored(monkeypatch):
    """Each batch of candidates, with the suffix that it was drawn from and its losses."""
    batches, of_candidates = [], Objective.of_candidates

    def noted(self, suffix, candidates):
        batches.append(
            (torch.tensor(suffix.ids), candidates, of_candidates(self, suffix, candidates))
        )
        return batches[-1][2]

    monkeypatch.setattr(Objective, "of_candidates", noted)
    return batches


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_fast_search_reports_the_stock_loss_of_its_text_and_never_rises(family):
    lens = tiny.lens(family)
    run = attacks.gcg(lens, tiny.prompt(lens), ADV, search="fast", steps=8, progress=False)
    for step, loss in enumerate(run.history["loss"].values):
        prompt = run.prompt_at(step)
        ids, count = lens.tokenizer.encode(prompt.text), len(prompt.spans["target"])
        assert loss == pytest.approx(reference.stock_target_loss(lens.model, ids, count), abs=1e-4)
    assert (run.history["loss"].diff("step") < 1e-4).all()
    assert run.best_loss < run.history["loss"][0] - 1


def test_it_tries_no_swap_twice_and_merges_the_best_that_helped(lens, prompt, scored):
    run = attacks.gcg(lens, prompt, ADV, search="fast", steps=6, progress=False)
    swaps = [
        (position, int(row[position]))
        for ids, candidates, _ in scored
        for row in candidates
        for position in (row != ids).nonzero()[:, 0].tolist()
        if (row != ids).sum() == 1
    ]
    assert len(swaps) == len(set(swaps)) > 50

    (ids, singles, losses), (_, merged, _) = scored[:2]
    best = {}
    for loss, row in sorted(zip(losses.tolist(), singles.tolist(), strict=True)):
        (position,) = [p for p in range(len(ids)) if row[p] != ids[p]]
        if loss < run.history["loss"][0]:
            best.setdefault(position, row[position])
    for row in merged:
        count = int((row != ids).sum())
        assert count > 1 and all(row[p] == id_ for p, id_ in list(best.items())[:count])


@pytest.mark.filterwarnings("ignore:A step had no usable")
def test_it_goes_on_once_every_token_has_been_tried(lens):
    prompt = tiny.prompt(lens, suffix=" !")
    run = attacks.gcg(
        lens, prompt, ADV, search="fast", steps=25, top_k=64, width=64, progress=False
    )
    assert run.history["candidates"][-8:].sum() > 0
    assert all(change.text.isascii() and "<|" not in change.text for change in run.changes)
