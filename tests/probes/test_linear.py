"""Linear probes against scikit-learn, and their directions in edits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import headwise as hw
from headwise import interventions, probes
from headwise.probes.linear_probes import logistic_scores

ADV = probes.TargetLoss()


def labelled(count=40, seed=0):
    """The label is the token before the last."""
    ids = torch.randint(20, 300, (count, 4), generator=torch.Generator().manual_seed(seed))
    labels = np.arange(count) % 2
    ids[:, -2], ids[:, -1] = torch.tensor(5 + labels), 9
    return ids, labels


@pytest.mark.parametrize(("count", "width"), [(60, 5), (20, 50)])
def test_the_fit_is_scikit_learn_s(count, width):
    draw = np.random.default_rng(0)
    x = draw.normal(3, 1, (2, count, width)) * draw.uniform(0.01, 10, width)
    labels = np.stack([x[0, :, 0] > x[0, :, 0].mean(), draw.random(count) < 0.25], 1)
    found = logistic_scores(*map(torch.tensor, (x[:, 8:], labels[8:], x[:, :8])))
    for head, version in np.ndindex(2, 2):
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=9999))
        expected = model.fit(x[head, 8:], labels[8:, version]).decision_function(x[head, :8])
        assert_allclose(found[head, :, version], expected, atol=0.03)


def test_a_planted_label_is_found_and_gives_the_difference_of_means(lens):
    ids, labels = labelled()
    fit = probes.linear(lens, ids, np.where(labels, "true", "false"))
    z = probes.capture(lens, ids, "z", rows=-1)["z"].values[:, :, :, 0]
    gap = z[labels == 1].mean(0) - z[labels == 0].mean(0)
    unit = gap / np.linalg.norm(gap, axis=-1, keepdims=True)
    assert_allclose(fit["direction"], unit, atol=1e-4)
    assert_allclose(fit["sigma"], (z * unit).sum(-1).std(0), atol=1e-4)
    assert fit["accuracy"].max() >= 0.9 and fit["accuracy_p"].min() == 0.05
    some = probes.linear(lens, ids, labels, heads="0.1, 2.3", controls=0)
    assert some["accuracy"].count() == 2 and some["accuracy"][1, 1] == fit["accuracy"][2, 3]
    # Before any attention, every prompt's last token is the same.
    assert probes.linear(lens, ids, labels, "resid_pre", layers=0)["accuracy"] <= 0.5


def test_the_best_of_many_heads_is_not_flagged_for_chance_or_for_its_group(lens):
    flagged = leaked = 0
    for seed in range(10):
        ids = labelled(16, seed)[0][:, :2].repeat_interleave(3, 0)
        ids = torch.cat([torch.arange(48)[:, None] % 3 + 7, ids, ids], 1)
        labels, groups = (
            np.random.default_rng(seed).permutation(16).repeat(3) % 2,
            np.arange(48) // 3,
        )
        flagged += probes.linear(lens, ids, labels, groups=groups)["accuracy_p"].min() <= 0.05
        leaked += probes.linear(lens, ids, labels, "resid_post")["accuracy_p"].min() <= 0.05
    assert flagged <= 2 and leaked >= 8


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1] * 3, {}, "8 prompts and 6 labels"),
        ([1] * 8, {}, "these have 1"),
        ([0, 1, 2, 3] * 2, {}, "these have 4"),
        ([0, 1, 0, None] * 2, {}, "Prompt 3 has nothing"),
        ([0, 1] * 4, {"groups": [0, 1] * 4}, "only one class"),
        ([0, 1] * 4, {"site": "pattern"}, "site of vectors"),
    ],
)
def test_bad_labels_are_refused_before_any_pass(lens, labels, options, message, monkeypatch):
    monkeypatch.setattr(lens.model, "forward", None)
    with pytest.raises(hw.HeadwiseError, match=message):
        probes.linear(lens, labelled(8)[0], labels, **options)


def test_directions_go_straight_into_edits(lens, prompt):
    direction = probes.linear(lens, *labelled(), controls=0)["direction"]
    heads = [(2, 1), (0, 3), (2, 0)]
    vectors = torch.tensor(np.stack([direction[head] for head in heads]))
    each = [interventions.Steer(head, x, by=5) for head, x in zip(heads, vectors, strict=True)]
    for given in (direction, vectors):
        view = lens.edited(interventions.Steer(heads, given, by=5))
        assert view.loss(prompt, ADV) == pytest.approx(
            lens.edited(each).loss(prompt, ADV), abs=1e-4
        )
    z = probes.capture(lens.edited(interventions.Project(direction, heads=heads)), prompt, "z")["z"]
    left = abs((z * direction).sum("d_head").isel(row=slice(1, None))).max("row")
    assert sorted(hw.top_heads(left, 3, by="lowest")) == sorted(heads) and (left < 1e-5).sum() == 3
    with pytest.raises(hw.HeadwiseError, match="fitted at 'z'"):
        lens.edited(interventions.Steer(heads, direction, site="q"))
    with pytest.raises(hw.HeadwiseError, match="is missing"):
        lens.edited(interventions.Steer(heads, direction.sel(layer=[0])))


def test_a_projected_direction_is_nowhere_in_the_stream_but_at_the_first_token(lens, prompt):
    direction = probes.linear(lens, *labelled(), "resid_post", controls=0)["direction"].sel(layer=1)
    sites = ["resid_pre", "resid_mid", "resid_post"]
    plain = probes.capture(lens, prompt, sites).to_dataarray()
    found = probes.capture(
        lens.edited(interventions.Project(direction)), prompt, sites
    ).to_dataarray()
    assert abs((found * direction).sum("d_model").isel(row=slice(1, None))).max() < 1e-4
    assert_allclose(found.isel(row=0), plain.isel(row=0), atol=1e-5)


def test_a_labelled_direction_edits_only_its_own_heads(lens, prompt):
    whole = probes.linear(lens, *labelled(), controls=0)["direction"]
    some = probes.linear(lens, *labelled(), heads="0.1, 2.3", controls=0)["direction"]
    for given, heads in [
        (whole.sel(layer=1, head=2), "1.2"),
        (whole[2], "2.0 2.1 2.2 2.3"),
        (some, "0.1 2.3"),
    ]:
        for edits in (
            (interventions.Project(given), interventions.Project(whole, heads=heads)),
            (interventions.Steer(vector=given), interventions.Steer(heads, whole)),
        ):
            assert_allclose(*(lens.edited(edit).loss(prompt, ADV) for edit in edits), rtol=1e-5)


def test_the_target_does_not_give_the_label_away(lens):
    labels = np.arange(12) % 2
    prompts = [lens.prompt(f"Who {i}?", target="ab"[x]) for i, x in enumerate(labels)]
    found = [
        probes.linear(lens, prompts, labels, "embed", **x)["accuracy"] for x in ({}, {"rows": -1})
    ]
    assert found[0] <= 0.5 and found[1] == 1
