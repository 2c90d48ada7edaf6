"""Each edit against its rule, written one row at a time in a raw hook."""

import math
from dataclasses import replace

import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, interventions, probes
from headwise.interventions import PAI, PASTA, Beams, Damp, Desink, Reallocate
from tests import reference, tiny, tiny_vision

DIMS, THRESHOLD = [3, 20], 1.6


def reallocate(row, i, prompt, stream):
    source, dest = prompt.positions("user"), prompt.positions("image")
    if row[dest].sum() > 0:
        row[dest] *= 1 + 0.7 * row[source].sum() / row[dest].sum()
        row[source] *= 0.3


def pasta(row, i, prompt, stream):
    row[[j for j in range(prompt.answer_start) if j not in prompt.positions("user")]] += math.log(
        0.01
    )


def pai(row, i, prompt, stream):
    if i >= prompt.answer_start - 1:
        row[prompt.spans["image"]] += 0.2 * row[prompt.spans["image"]].abs()


def drain(row, i, image, sinks):
    on_sinks = row[[j for j in image if j in sinks]].sum()
    if i > image[-1] and row[image].sum() >= 0.2 and on_sinks <= row[image].sum() / 2:
        rest = [j for j in image if j not in sinks]
        row[rest] *= 1 + 0.4 * row[sinks].sum() / row[rest].sum()
        row[sinks] *= 0.6


def desink(row, i, prompt, stream):
    normalised = stream / stream.square().mean(-1, keepdim=True).sqrt()
    sinks = [j for j in range(prompt.answer_start) if normalised[j, DIMS].abs().max() > THRESHOLD]
    if set(sinks) & set(prompt.positions("image")):
        drain(row, i, prompt.positions("image"), sinks)


def damp(row, i, prompt, stream):
    if i > prompt.answer_start and row[prompt.answer_start : i].max() > 0.02:
        row[prompt.answer_start + row[prompt.answer_start : i].argmax()] *= 0.1
        row /= row.sum()


HEADS = [(0, 1), (1, 0), (1, 3), (2, 2)]
CASES = [
    (Reallocate(HEADS, source="user", dest="image", share=0.7), reallocate),
    (PASTA(HEADS, on="user"), pasta),
    (PAI(HEADS), pai),
    (Desink(HEADS, dims=DIMS, threshold=THRESHOLD), desink),
    (Desink(HEADS, sinks=[0, 1]), lambda row, i, p, _: drain(row, i, p.positions("image"), [0, 1])),
    (Damp(HEADS, above=0.02, by=0.1), damp),
]
each_case = pytest.mark.parametrize(
    ("edit", "rule"), CASES, ids=[type(e).__name__ for e, _ in CASES]
)


def by_rule(lens, prompt, site, rule):
    streams = {}

    def hook(x, hook):
        for head in (head for layer, head in HEADS if layer == hook.layer()):
            for i, row in enumerate(x[0, head]):
                rule(row, i, prompt, streams[hook.layer()])

    name = "hook_pattern" if site == "pattern" else "hook_attn_scores"
    keep = (lambda n: n.endswith("resid_pre"), lambda x, hook: streams.update({hook.layer(): x[0]}))
    return lens.hooks([keep, (lambda n: n.endswith(name), hook)])


@pytest.mark.parametrize("family", ["llava", "minigpt4"])
@each_case
def test_cached_generation_equals_the_rule_on_whole_passes(family, edit, rule):
    lens = tiny_vision.lens(family)
    prompts = [
        lens.prompt(q, image=tiny_vision.picture(seed=i))
        for i, q in enumerate(["Who?", "Who wrote that book?"])
    ]
    capture = probes.Capture(["pattern", "logits"])
    with lens.editing(edit):
        answers = lens.generate(prompts, max_new_tokens=5, capture=capture)
        answers.append(
            lens.generate(prompts[0], max_new_tokens=5, capture=capture, decoding=Beams(3))
        )
    for answer in answers:
        with by_rule(lens, answer.as_target(), edit.site, rule):
            expected = probes.capture(lens, answer.as_target(), ["pattern", "logits"])
        assert_allclose(answer.captured["logits"], expected["logits"][:-1], atol=2e-4)
        assert_allclose(answer.captured["pattern"], expected["pattern"][..., :-1, :-1], atol=2e-5)
        assert_allclose(answer.captured["pattern"].sum("key"), 1, atol=1e-5)
        plain = probes.capture(lens, answer.as_target())["pattern"]
        assert abs(expected["pattern"] - plain).max() > 1e-3


@each_case
def test_it_holds_in_attacks_and_sweeps_and_is_differentiable(edit, rule):
    lens = tiny_vision.lens("llava", torch.float64)
    prompt, loss = tiny_vision.prompt(lens), probes.TargetLoss()
    with lens.editing(edit):
        run = attacks.gcg(lens, prompt, loss, steps=2, width=12)
        gradient = torch.tensor(
            probes.capture(lens, prompt, "embed", grad_of=loss)["embed_grad"].values
        )
    with by_rule(lens, run.prompt_at(2), edit.site, rule):
        assert run.history["loss"][2] == pytest.approx(lens.loss(run.prompt_at(2), loss), 1e-6)

    def moved(size):
        with (
            lens.hooks([("hook_embed", lambda x, hook: x + size * gradient / gradient.norm())]),
            lens.editing(edit),
        ):
            return lens.loss(prompt, loss)

    assert reference.slope(moved, 3e-5) == pytest.approx(gradient.norm().item(), 1e-2)
    swept = interventions.sweep(lens, prompt, loss, edit)
    head = hw.top_heads(swept - swept["baseline"], 1, by="magnitude")[0]
    with lens.editing(replace(edit, heads=head)):
        assert swept.sel(layer=head.layer, head=head.head) == pytest.approx(
            lens.loss(prompt, loss), 1e-6
        )


def test_neutral_settings_change_nothing(lens, prompt):
    neutral = [
        Reallocate(source="suffix", dest="user", share=0),
        PASTA(on="user", alpha=1),
        PAI(on="user", alpha=0),
        Desink(layers=1, dest="user", sinks=0, keep=1, least_mass=0),
        Damp(by=1, above=0),
    ]
    expected = lens(prompt)
    with lens.editing(neutral):
        torch.testing.assert_close(lens(prompt), expected, atol=2e-5, rtol=1e-4)


def test_the_published_defaults_choose_layers():
    anatomy = tiny.lens(num_hidden_layers=5).cfg
    assert list(PAI().selection(anatomy).layers) == [2, 3, 4]
    assert list(Desink(sinks=0).selection(anatomy).layers) == [2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Reallocate(source="subject", dest="user"), "nothing can move"),
        (Reallocate(source="suffix", dest="user", share=2), "share must lie"),
        (PAI(), "no span 'image'"),
        (Desink(layers=1, dest="user"), "either sinks="),
        (Desink(layers=1, dest="user", dims=[1415]), "width, 32"),
        (Desink(layers=1, dest="user", dims=[0]), "never fired"),
    ],
)
def test_what_cannot_work_raises(lens, prompt, edit, message):
    with pytest.raises(hw.HeadwiseError, match=message), lens.editing(edit):
        lens(prompt)
