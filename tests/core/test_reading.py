"""`lens.read`, and taps that declare their positions."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import headwise as hw
from headwise import extend, interventions, probes
from headwise.core.passes import attention
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from tests import reference, tiny

ADV = probes.TargetLoss()


def test_readings_and_gradients_equal_plain_autograd(lens, prompt):
    trace, rows = reference.Trace(lens.model, prompt), [len(prompt) - 2, 3]
    z, pattern = (
        Tap(Point("z", 1), rows=[-2, 3], heads=[3, 0]),
        Tap(Point("pattern", 0), rows="suffix"),
    )
    other = tiny.prompt(lens, "Who?")
    reading, second = lens.read([prompt, other], [z, pattern], grad_of=ADV)
    tensors = [trace.layers[1]["z"], trace.layers[0]["pattern"]]
    for found, (at_z, at_pattern) in [
        (reading, tensors),
        (reading.grad, trace.grad(trace.target_loss(), tensors)),
    ]:
        assert_close(found[z], at_z.transpose(1, 2)[:, rows][:, :, [3, 0]], atol=1e-4, rtol=1e-4)
        assert_close(found[pattern], at_pattern[:, :, prompt.spans["suffix"]], atol=1e-4, rtol=1e-4)
        assert not found[z].requires_grad
    assert second[ADV].total.item() == pytest.approx(
        reference.Trace(lens.model, other).target_loss().item()
    )


@pytest.mark.parametrize(
    ("tap", "message"),
    [
        (Tap(Point("zz", 0)), "no site 'zz'"),
        (Tap(Point("z")), "a layer from 0 to 2"),
        (Tap(Point("z", -1)), "a layer from 0 to 2"),
        (Tap(Point("logits", 1)), "takes no layer"),
        (Tap(Point("v", 0), heads=[2]), "has 2 heads"),
        (Tap(Point("z", 0), columns=[-1]), "count from 0"),
        (Tap(Point("z", 0), columns=[500]), "no position 500"),
        ("z", "is not a tap"),
        ([], "nothing to read"),
    ],
)
def test_a_bad_tap_is_named(lens, prompt, tap, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        lens.read(prompt, tap)


class Doubling(extend.Edit):
    def __init__(self, site, columns):
        self.tap = Tap(Point(site, 1), lambda x, _: 2 * x, columns)

    def taps(self, lens):
        return [self.tap]


def next_logits(lens, prompts, steps=5):
    capture = probes.Capture("logits", rows="output")
    answers = lens.generate(prompts, max_new_tokens=steps, capture=capture)
    return [(a.as_target(), torch.tensor(a.captured["logits"].values)) for a in answers]


@pytest.mark.parametrize("site", ["z", "pattern", "resid_post"])
def test_an_edit_with_columns_works_in_padded_generation(lens, site):
    prompts = [lens.prompt("my cat"), lens.prompt("my cat and the sea")]
    columns = [2, len(prompts[0]) + 1]

    def hook(x, hook):
        x.movedim(2 if site == "pattern" else 1, 0)[columns] *= 2

    for whole, logits in next_logits(lens.edited(Doubling(site, columns)), prompts):
        slow = lens.run_with_hooks(whole, fwd_hooks=[(Point(site, 1).name, hook)])
        assert_close(logits, slow[0, whole.output_rows], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        lambda at: interventions.Scale(layers=0, by=-2, positions=at),
        lambda at: interventions.Knockout(layers=1, keys=at),
        lambda at: interventions.Reallocate(layers=1, source="user", dest=at),
    ],
)
@pytest.mark.parametrize("ends", [(15, None), (-2, None), (15, None, 2), (15, 19)])
def test_a_slice_goes_on_over_generated_tokens(lens, edit, ends):
    prompt = lens.prompt("my cat and the sea")
    start = ends[0] if ends[0] > 0 and len(prompt) > 15 else len(prompt) - 2
    at = slice(ends[0] if ends[0] < 0 else start, ends[1] and len(prompt) + 2, *ends[2:])
    ((whole, logits),) = next_logits(lens.edited(edit(at)), [prompt])
    listed = list(range(len(whole))[start : at.stop : at.step])
    assert max(listed) >= len(prompt)
    assert_close(
        logits, lens.edited(edit(listed))(whole)[0, whole.output_rows], atol=1e-4, rtol=1e-4
    )


def test_an_edit_of_one_row_forms_only_that_row_s_weights(lens, prompt, monkeypatch):
    rows, scores_of = [], attention.scores_of
    monkeypatch.setattr(
        attention, "scores_of", lambda q, *a: rows.append(q.shape[2]) or scores_of(q, *a)
    )
    lens.edited(interventions.Knockout((1, 0), keys="user", steps=0)).loss(prompt, ADV)
    assert rows == [1]


def test_padding_rows_have_finite_gradients(lens):
    prompts = [lens.prompt("my cat"), lens.prompt("my cat and the sea")]
    _, cache = lens.run_with_cache(prompts, grad_of=lambda logits: logits[:, -1, 5].sum())
    assert all(cache[name].isfinite().all() for name in cache.keys() if name.endswith("_grad"))  # noqa: SIM118
    _, alone = lens.run_with_cache(prompts[0], grad_of=lambda logits: logits[:, -1, 5].sum())
    name, size = "blocks.0.attn.hook_attn_scores_grad", len(prompts[0])
    assert_close(cache[name][:1, :, -size:, -size:], alone[name], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "move", [lambda s: s, lambda s: s.fork([0]), lambda s: s.extend(torch.tensor([7]))]
)
def test_a_computed_continuation_follows_the_edits_that_are_on(lens, move):
    edit, prompt = interventions.Ablate(layers=0), lens.prompt("my cat")
    start = extend.Continuation(lens, extend.Batch.of(prompt), len(prompt), ())
    plain, ids = start.logits, move(start).batch.ids
    expected = lens.edited(edit)(ids)[:, -1]
    with lens.editing(edit):
        assert_close(move(start).logits, expected)
    assert_close(move(start).on(lens.edited(edit)).logits, expected)
    assert_close(start.logits, plain)
    assert_close(move(start).logits, lens(ids)[:, -1], atol=1e-5, rtol=1e-4)


def test_attribution_of_a_knockout_is_its_slope_in_the_weights():
    lens = tiny.lens()
    prompt, knockout = (
        tiny.prompt(lens),
        partial(interventions.Knockout, keys="user", positions="output"),
    )
    found = interventions.sweep(lens, prompt, ADV, knockout(), method="attribution")
    for head in [(0, 1), (2, 3)]:
        old, new = (
            view.run_with_cache(prompt)[1]["pattern", head[0]]
            for view in (lens, lens.edited(knockout(head)))
        )

        def loss(share, head=head, old=old, new=new):
            with lens.hooks(
                [(Point("pattern", head[0]).name, lambda _, hook: old.lerp(new, share))]
            ):
                return lens.loss(prompt, ADV)

        slope = (loss(0.02) - loss(-0.02)) / 0.04
        assert float((found - found["baseline"])[head]) == pytest.approx(slope, abs=2e-3)
        assert abs(slope) > 0.02


def test_the_template_s_rows_and_an_activation_s_axes(lens, prompt):
    trace, rows = reference.Trace(lens.model, prompt), prompt.spans["template"]
    assert rows.tolist() == list(range(prompt.positions("suffix")[-1] + 1, prompt.answer_start))
    weights = trace.layers[1]["pattern"][0, 2, rows].detach()
    expected = -weights[:, prompt.spans["suffix"]].sum(-1).log().sum().item()
    assert lens.loss(
        prompt, probes.AttentionLoss("suffix", heads="1.2", rows="template")
    ) == pytest.approx(expected, 1e-4)
    loss = probes.ActivationLoss(
        "pattern", lambda x: x[:, -1, 0].std(-1), heads="1.2", rows="template"
    )
    assert lens.score(prompt, prompt.ids[None], loss).item() == pytest.approx(
        weights[-1].std().item(), 1e-4
    )


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda weights, keys: weights + 0.1, "cannot see"),
        (lambda weights, keys: weights[..., :1], "must return a tensor of"),
        (lambda weights, keys: weights * keys("picture"), "no span 'picture'"),
    ],
)
def test_a_bad_attention_edit_is_named(lens, prompt, fn, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        lens.edited(interventions.AttentionEdit((0, 0), fn))(prompt)
