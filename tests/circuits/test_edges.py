"""Scores and circuits, against a pass that is plainly split by edge."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, circuits, interventions, probes
from tests import tiny, tiny_vision
from tests.circuits.split import Split

DIFF, ADV = probes.LogitDiff(), probes.TargetLoss()
FAMILIES = [family for family in tiny.FAMILIES if family != "olmo2"]
TEXTS = [
    ("I like my cat and", "I like the sea and"),
    ("The capital of France is", "The colour of Madrid is"),
]


def pairs(lens, texts=TEXTS):
    clean = [lens.prompt(a, target=" blue sky", against=" red", chat=False) for a, _ in texts]
    return clean, [lens.prompt(b, chat=False) for _, b in texts]


def difference(logits, prompt):
    row = prompt.answer_start - 1
    return logits[row, prompt.ids[row + 1]] - logits[row, prompt.against]


def sides(split, clean, corrupt):
    ids = torch.cat([corrupt.ids, clean.ids[len(corrupt) :]])
    return split.embeddings(clean.ids), split.embeddings(ids)


def plain_scores(split, clean, corrupt, metric, shares=(1,)):
    here, there = sides(split, clean, corrupt)
    ours, theirs, found = split.run(here)[1], split.run(there)[1], defaultdict(float)
    for share in shares:
        steps = defaultdict(lambda: torch.zeros((), requires_grad=True))

        def shift(source, reader, steps=steps):
            return steps[source, reader] * (theirs[source] - ours[source])

        logits, _ = split.run(there + share * (here - there), shift=shift)
        value = metric(logits, clean)
        slopes = torch.autograd.grad(-value, list(steps.values()), materialize_grads=True)
        for edge, slope in zip(steps, slopes, strict=True):
            found[edge] += slope.item() / len(shares)
    return found


def assert_scores(found, each):
    table = found.to_series().dropna()
    assert set(table.index) == set(each[0])
    expected = np.mean([[own[edge] for edge in table.index] for own in each], 0)
    assert_allclose(table, expected, atol=3e-4 * abs(expected).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_values_are_those_of_a_split_pass(family):
    lens = tiny.lens(family)
    split, (clean, corrupt), state = Split(lens.model), pairs(lens), tiny.state(lens.model)
    assert_allclose(
        split.run(split.embeddings(clean[0].ids))[0], lens(clean[0]).detach()[0], atol=2e-4
    )
    scores = circuits.edges(lens, clean, corrupt, DIFF, method="eap")
    assert_scores(
        scores,
        [plain_scores(split, *pair, difference) for pair in zip(clean, corrupt, strict=True)],
    )
    integrated = circuits.edges(lens, clean[0], corrupt[0], DIFF, steps=2)
    assert_scores(integrated, [plain_scores(split, clean[0], corrupt[0], difference, (0.5, 1))])

    for share in (0.2, 0.7):
        kept = scores.notnull() & (np.random.default_rng(0).random(scores.shape) < share)
        inside, expected = kept.to_series().to_dict(), []
        for pair in zip(clean, corrupt, strict=True):
            here, there = sides(split, *pair)
            logits, _ = split.run(here, split.run(there)[1], lambda *edge, x=inside: x[edge])
            expected.append(difference(logits, pair[0]))
        assert_allclose(circuits.evaluate(lens, clean, corrupt, DIFF, kept), expected, atol=2e-4)
    for circuit, texts in ((scores, clean), ([], corrupt)):
        stock = [
            difference(lens.model(x.ids[None]).logits[0].detach(), p)
            for x, p in zip(texts, clean, strict=True)
        ]
        assert_allclose(circuits.evaluate(lens, clean, corrupt, DIFF, circuit), stock, atol=2e-4)
    assert tiny.state(lens.model) == state


def test_any_loss_is_negated_and_may_read_inside_the_model(lens):
    split, ((clean, _), (corrupt, _)) = Split(lens.model), pairs(lens)
    rows, early = clean.output_rows, ["embed", *(f"0.{h}" for h in range(4)), "mlp0"]

    def on_attention(*_):
        return split.patterns[1, 2][rows, 1].log().sum()

    def on_stream(*_):
        return -split.stream("logits", early)[rows].square().sum()

    def on_logits(logits, _):
        return logits[rows].log_softmax(-1)[[0, 1], clean.ids[-2:]].sum()

    stream = probes.ActivationLoss("resid_post", lambda x: x.square().sum((1, 2)), layers=0)
    for loss, metric in [
        (probes.AttentionLoss(1, heads="1.2"), on_attention),
        (stream, on_stream),
        (ADV, on_logits),
    ]:
        scores = circuits.edges(lens, clean, corrupt, loss, method="eap")
        assert_scores(scores, [plain_scores(split, clean, corrupt, metric)])
        whole, pruned = (circuits.top(scores, 12, prune=x) for x in (False, True))
        inside, (here, there) = whole.notnull().to_series().to_dict(), sides(split, clean, corrupt)
        logits, _ = split.run(here, split.run(there)[1], lambda *edge, x=inside: x[edge])
        expected = -metric(logits, clean).item()
        for circuit in (whole, pruned, circuits.table(pruned)):
            assert circuits.evaluate(lens, clean, corrupt, loss, circuit) == pytest.approx(
                expected, rel=1e-4
            )


def test_a_function_is_a_metric_and_kl_needs_integrated_gradients(lens):
    clean, corrupt = pairs(lens)
    right, wrong = int(clean[0].ids[-2]), clean[0].against
    own = circuits.edges(lens, clean, corrupt, lambda x: x[:, 0, right] - x[:, 0, wrong])
    xr.testing.assert_allclose(own, circuits.edges(lens, clean, corrupt, DIFF), atol=1e-5)
    xr.testing.assert_allclose(own, circuits.edges(lens, clean, corrupt, -DIFF), atol=1e-5)
    xr.testing.assert_allclose(
        own, circuits.edges(lens, clean, corrupt, DIFF - 1e-7 * ADV), atol=1e-5
    )
    with pytest.raises(hw.HeadwiseError, match="better high and another low"):
        circuits.edges(lens, clean, corrupt, DIFF + ADV)
    for options in ({"method": "eap"}, {"steps": 1}):
        with pytest.raises(hw.HeadwiseError, match="EAP-IG"):
            circuits.edges(lens, clean, corrupt, probes.KL(), **options)
    split = Split(lens.model)
    log_p = split.run(split.embeddings(clean[1].ids))[0][clean[1].output_rows].log_softmax(-1)

    def closeness(logits, prompt):
        return (log_p.exp() * (logits[prompt.output_rows].log_softmax(-1) - log_p)).sum()

    scores = circuits.edges(lens, clean[1], corrupt[1], probes.KL(), steps=[0, 0.5])
    assert_scores(scores, [plain_scores(split, clean[1], corrupt[1], closeness, (0, 0.5))])


def assert_edges_from_the_embeddings_add_up(lens, clean, corrupt):
    """Their scores integrate the metric along the line between the two prompts."""
    shares = (np.arange(24) + 0.5) / 24
    scores = circuits.edges(lens, clean, corrupt, ADV, steps=shares)
    ends = [lens.loss(prompt, ADV) for prompt in (clean, corrupt)]
    assert scores.sel(source="embed").sum() == pytest.approx(ends[1] - ends[0], rel=0.05, abs=0.02)
    found = [circuits.evaluate(lens, clean, corrupt, ADV, x).item() for x in (scores, [])]
    assert found == pytest.approx(ends, abs=1e-3)


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3", "qwen2_vl", "minigpt4"])
def test_a_picture_can_be_what_is_corrupted(family):
    lens = tiny_vision.lens(family)
    both = (tiny_vision.prompt(lens, tiny_vision.picture(seed=seed)) for seed in (0, 1))
    assert_edges_from_the_embeddings_add_up(lens, *both)


def test_an_attack_can_be_what_is_corrupted_and_heads_may_be_edited(lens, prompt):
    attacked = attacks.perturb(lens, prompt, ADV, steps=2, progress=False).prompt_at(2)
    assert_edges_from_the_embeddings_add_up(
        lens.edited(interventions.Scale("1.1", by=3)), attacked, prompt
    )


def test_top_prunes_dead_ends(lens):
    scores = 0 * circuits.edges(lens, *pairs(lens), DIFF, method="eap")
    planted = [
        ("embed", "0.1.v", 5),
        ("0.1", "logits", -4),
        ("mlp0", "1.0.q", 3),
        ("1.0", "logits", 2),
        ("0.1", "mlp2", 1),
    ]
    for source, reader, score in planted:
        scores.loc[source, reader] = score
    assert list(circuits.table(circuits.top(scores, 5)).itertuples(False, None)) == planted[:2]
    assert circuits.top(scores, 5, prune=False).count() == len(circuits.table(abs(scores) > 0)) == 5
    assert circuits.top(scores, 4, by="highest").count() == 0


def test_the_curve_and_its_areas(lens):
    task = lens, *pairs(lens), DIFF
    scores, shares = circuits.edges(*task), [0.1, 0.5, 1]
    curve = circuits.faithfulness(*task, scores, shares=shares, controls=2)
    full, empty = (circuits.evaluate(*task, x).mean() for x in (scores, []))
    for by in ("magnitude", "highest"):
        chosen = [circuits.top(scores, int(x * scores.count()), by=by, prune=False) for x in shares]
        f = [float((circuits.evaluate(*task, x).mean() - empty) / (full - empty)) for x in chosen]
        assert_allclose(curve["faithfulness"].sel(ranking=by), f, atol=1e-3)
        f, name = (f, "cpr") if by == "highest" else (abs(1 - np.array(f)), "cmd")
        assert curve[name] == pytest.approx(0.2 * (f[0] + f[1]) + 0.25 * (f[1] + f[2]), abs=1e-3)
    assert (curve["random"].sel(share=1) == 1).all()
    assert_allclose(curve["random_cpr"], curve["random"].integrate("share"))


def test_refusals_come_before_any_pass(lens, monkeypatch):
    clean, corrupt = pairs(lens)
    monkeypatch.setattr(lens.model, "forward", None)
    for message, call in {
        "Prompt 0: The pair does not line up": lambda: circuits.edges(
            lens, clean, [clean[0].question + " x", corrupt[1]], DIFF
        ),
        "2 clean prompts and 1 corrupt": lambda: circuits.edges(lens, clean, corrupt[:1], DIFF),
        "same as its clean": lambda: circuits.edges(lens, clean, clean, DIFF),
        "edges and one pair": lambda: circuits.edges(lens, clean, corrupt, DIFF, max_bytes=10_000),
        "wrong answer": lambda: circuits.edges(lens, tiny.prompt(lens), tiny.prompt(lens), DIFF),
        "no edge from 1.0 to 1.1.q": lambda: circuits.evaluate(
            lens, clean, corrupt, DIFF, [("1.0", "1.1.q")]
        ),
        "no reader in this model named '9.9.q'": lambda: circuits.evaluate(
            lens, clean, corrupt, DIFF, [("1.0", "9.9.q")]
        ),
        "edit at 'k'": lambda: circuits.edges(
            lens.edited(interventions.Ablate(site="k")), clean, corrupt, DIFF
        ),
    }.items():
        with pytest.raises(hw.HeadwiseError, match=message):
            call()


def test_families_with_no_exact_edges_are_refused():
    lens = tiny.lens("olmo2")
    with pytest.raises(hw.HeadwiseError, match="normalises across its heads"):
        circuits.edges(lens, *pairs(lens), DIFF)
    lens = tiny_vision.lens("qwen3_vl")
    both = (tiny_vision.prompt(lens, tiny_vision.picture(seed=seed)) for seed in (0, 1))
    with pytest.raises(hw.HeadwiseError, match="later layers"):
        circuits.edges(lens, *both, ADV)
    lens = tiny.lens()
    lens.model.model.layers[1].register_forward_hook(lambda _, __, x: 2 * x)
    with pytest.raises(hw.HeadwiseError, match="do not give its own logits"):
        circuits.edges(lens, *pairs(lens), DIFF)
