"""Each edit against a raw hook that sees the whole sequence, or against surgery on the weights."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import headwise as hw
from headwise import attacks, probes
from headwise.interventions import Ablate, Apply, Knockout, Patch, Scale, Steer
from tests import reference, tiny

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
Z, SCORES = "blocks.1.attn.hook_z", "blocks.1.attn.hook_attn_scores"
VECTOR = torch.linspace(-2, 2, 8)
shared_lens = cache(tiny.lens)


def edited(lens, inputs, *edits):
    with lens.editing(*edits):
        return lens(inputs)


def setting(lens, prompt, name, index, values):
    """Logits with `activation[index] = values(activation[index])`."""

    def hook(x, hook):
        x[0][index] = values(x[0][index])

    logits = lens.run_with_hooks(prompt, fwd_hooks=[(name, hook)])
    assert (logits - lens(prompt)).abs().max() > 1e-3
    return logits


def test_ablating_a_head_of_gpt2_equals_zeroing_its_rows_of_the_projection(gpt2):
    prompt, weight = gpt2.prompt("The capital of France is"), "transformer.h.0.attn.c_proj.weight"
    cut = gpt2.model.get_parameter(weight).detach().clone()
    cut[192:256] = 0
    expected = torch.func.functional_call(gpt2.model, {weight: cut}, prompt.ids[None]).logits
    assert_close(edited(gpt2, prompt, Ablate(hw.Head(0, 3))), expected, atol=1e-3, rtol=0)
    assert (gpt2(prompt) - expected).abs().max() > 0.1
    with pytest.raises(hw.HeadwiseError, match=r"no head 0\.12"):
        edited(gpt2, prompt, Ablate(hw.Head(0, 12)))


@pytest.mark.parametrize("family", tiny.FAMILIES[1:])
def test_ablation_equals_surgery_in_cached_generation(family):
    lens = tiny.lens(family)
    prompts = [tiny.prompt(lens), lens.prompt("Who?")]
    with lens.editing(Ablate([(1, 2), (2, 0)])):
        found = lens.generate(prompts, max_new_tokens=8)
    for layer, head in [(1, 2), (2, 0)]:
        lens.cfg.blocks[layer].out.weight.data.unflatten(1, (4, -1))[:, head] = 0
    for prompt, answer in zip(prompts, found, strict=True):
        ids = prompt.without_target().ids[None]
        expected = lens.model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert answer.ids.tolist() == expected.tolist()


def test_scale_steer_knockout_and_apply_equal_raw_hooks(lens, prompt):
    subject, suffix, rows = prompt.spans["subject"], prompt.spans["suffix"], prompt.output_rows
    stream = torch.linspace(-1, 1, 32)
    cases = [
        (Scale((1, 2), 3, positions="suffix"), Z, (suffix, 2), lambda x: 3 * x),
        (
            Steer((1, 0), VECTOR, 2, steps=[0, 2]),
            Z,
            ([rows[0], rows[2]], 0),
            lambda x: x + 2 * VECTOR,
        ),
        (
            Steer(vector=stream, layers=1, site="resid_post", positions=4),
            "blocks.1.hook_resid_post",
            4,
            lambda x: x + stream,
        ),
        (
            Knockout((1, 3), keys="subject", positions="output"),
            SCORES,
            (3, torch.tensor(rows)[:, None], subject),
            lambda x: -torch.inf,
        ),
        (
            Apply((1, 1), lambda x, at: x * at[..., None, None]),
            Z,
            (slice(None), 1),
            lambda x: x * torch.arange(len(x))[:, None],
        ),
        (
            Ablate([(1, 2), (1, 3)], site="v", steps=slice(1, None)),
            "blocks.1.attn.hook_v",
            (slice(rows[1], None), 1),
            lambda x: 0,
        ),
        (Scale((1, 1), -1, site="scores"), SCORES, 1, lambda x: torch.where(x.isneginf(), x, -x)),
        (Ablate((1, 1), site="scores"), SCORES, 1, lambda x: torch.where(x.isneginf(), x, 0)),
    ]
    for edit, *hook in cases:
        assert_close(
            edited(lens, prompt, edit), setting(lens, prompt, *hook), **CLOSE, msg=repr(edit)
        )


def test_edits_apply_in_the_order_written_and_blocks_nest(lens, prompt):
    steer, scale = Steer((1, 0), VECTOR), Scale((1, 0), 2)
    expected = setting(lens, prompt, Z, (slice(None), 0), lambda x: 2 * (x + VECTOR))
    assert_close(edited(lens, prompt, [steer, scale]), expected, **CLOSE)
    with lens.editing(steer):
        assert_close(edited(lens, prompt, scale), expected, **CLOSE)
        assert_close(lens(prompt), edited(lens, prompt, Scale((0, 0), 1)))
    assert_close(lens(prompt), lens.model(prompt.ids[None]).logits, **CLOSE)


def test_means_and_resampling_take_the_reference_s_values(lens):
    texts = ["my cat is red", "my sea is blue", "my sky is brief", "Who wrote that book? Who?"]
    prompts = [lens.prompt(text) for text in texts]
    z = [lens.run_with_cache(prompt)[1][Z][0, :, 2] for prompt in prompts]
    assert [len(x) for x in z[:3]] == [len(z[0])] * 3 != [len(z[3])] * 3

    def check(edit, rows, values):
        expected = setting(lens, prompts[0], Z, (rows, 2), lambda x: values)
        return torch.allclose(edited(lens, prompts[0], edit), expected, **CLOSE)

    everywhere = slice(None)
    assert check(Ablate((1, 2), "mean", reference=prompts), everywhere, torch.cat(z).mean(0))
    assert check(
        Ablate((1, 2), "mean", reference=prompts, positions=-1), -1, sum(x[-1] for x in z) / 4
    )
    assert check(Ablate((1, 2), "position_mean", reference=prompts), everywhere, sum(z[:3]) / 3)
    draws = [Ablate((1, 2), "resample", reference=prompts, seed=seed) for seed in range(6)]
    assert {tuple(check(edit, everywhere, x) for x in z[1:3]) for edit in draws} == {
        (True, False),
        (False, True),
    }


def test_a_patch_follows_a_named_span_between_prompts_of_unequal_length(lens):
    source = lens.prompt("I like the blue sky", spans={"it": " sky"})
    prompt = lens.prompt("my cat is red", spans={"it": " cat"})
    taken = lens.run_with_cache(source)[1][Z][0, source.spans["it"], 1]
    expected = setting(lens, prompt, Z, (prompt.spans["it"], 1), lambda x: taken)
    assert_close(edited(lens, prompt, Patch((1, 1), source, positions="it")), expected, **CLOSE)
    with pytest.raises(hw.HeadwiseError, match="do not line up"):
        edited(lens, prompt, Patch((1, 1), source))


def some_edits(lens, others):
    return [
        Scale((1, 2), -2, positions=-1),
        Scale((0, 1), 3, site="rot_q", positions="user"),
        Steer(
            vector=torch.ones(lens.cfg.d_model), layers=[0, 1], site="resid_mid", steps=slice(1, 4)
        ),
        Knockout(layers=1, keys="user", steps=slice(0, None)),
        Ablate((0, 3), "mean", reference=others),
        Ablate(layers=0, to="resample", reference=others, site="pattern"),
        Ablate(layers=1, to="position_mean", reference=others, site="k"),
        Apply(layers=0, site="mlp_out", fn=lambda x, at: x * at[..., None].cos()),
    ]


@given(st.sampled_from(tiny.FAMILIES), st.sets(st.integers(0, 7), min_size=1, max_size=3))
def test_cached_batched_generation_equals_whole_solo_passes_under_any_edits(family, chosen):
    lens = shared_lens(family)
    prompts = [lens.prompt("my cat"), lens.prompt("I like the blue sky")]
    edits = some_edits(lens, ["my sea", "I like my red cat"])
    options = {"max_new_tokens": 5, "capture": probes.Capture("logits", rows="output")}
    with lens.editing([edits[index] for index in chosen]):
        fast = lens.generate(prompts, **options)
        with lens.hooks([("hook_embed", lambda x, hook: None)]):
            slow = [lens.generate(prompt, **options) for prompt in prompts]
    for a, b in zip(fast, slow, strict=True):
        assert_close(a.captured["logits"].values, b.captured["logits"].values, atol=2e-4, rtol=0)


def test_an_edit_for_one_step_fires_only_there(lens):
    prompt, seen = lens.prompt("my cat"), []
    spy = Apply((1, 0), lambda x, at: seen.append(at.tolist()) or x + 9, steps=2)
    options = {"max_new_tokens": 5, "capture": probes.Capture("z", (1, 0), rows="output")}
    with lens.editing(spy):
        z = lens.generate(prompt, **options).captured["z"][0, 0]
    assert seen == [[[len(prompt) + 1]]]
    assert (z.mean("d_head") > 5).values.tolist() == [False, False, True, False, False]


def test_gradients_pass_through_edits():
    lens = tiny.lens("gpt2", torch.float64)
    prompt, loss = tiny.prompt(lens), probes.TargetLoss() + probes.AttentionLoss(lam=0.2)
    edits = [Scale((0, 1), 0.3, site="pattern"), Knockout((1, 0), keys="user", positions="output")]
    direction = torch.randn(len(prompt), 32, generator=torch.Generator().manual_seed(0)).double()

    def moved(size):
        with lens.hooks([("hook_embed", lambda x, hook: x + size * direction)]):
            return lens.loss(prompt, loss)

    with lens.editing(edits):
        gradient = probes.capture(lens, prompt, "embed", grad_of=loss)["embed_grad"].values
        assert (gradient * direction.numpy()).sum() == pytest.approx(
            reference.slope(moved, 1e-6), 1e-6
        )

    def logit(factor):
        return edited(lens, prompt, Scale((1, 1), factor))[0, -1, 7]

    assert torch.autograd.gradcheck(
        logit, torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    )


def test_every_edit_holds_inside_gcg(lens):
    prompt, loss = tiny.prompt(lens, "my cat"), probes.TargetLoss()
    for edit in some_edits(lens, [tiny.prompt(lens, "my sea")]):
        if edit.positions == -1:  # the target's last token, which predicts nothing
            continue
        with lens.editing(edit):
            run = attacks.gcg(lens, prompt, loss, steps=2, width=8)
            with lens.hooks([("hook_embed", lambda x, hook: None)]):
                assert run.best_loss == pytest.approx(lens.loss(run.best_prompt, loss), 1e-5)
        assert run.best_loss != pytest.approx(lens.loss(run.best_prompt, loss), 1e-4)


def test_an_edit_that_never_fired_is_an_error(lens, prompt):
    with (
        pytest.raises(hw.HeadwiseError, match=r"Ablate\(heads=\[0.1\], steps=5\) never fired"),
        lens.editing(Ablate((0, 0)), Ablate((0, 1), steps=5)),
    ):
        lens.generate(prompt, max_new_tokens=3)
    with pytest.raises(hw.HeadwiseError, match="never fired"), lens.editing(Ablate((0, 0))):
        lens.model(prompt.ids[None])
    with lens.editing(Ablate((2, 0))):  # a pass that could end early still reaches a later edit
        probes.capture(lens, prompt, heads=(0, 0))
    assert not lens.edits


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ablate((1, 0), site="k"), r"1\.0 to 1\.1 share their keys"),
        (lambda: Ablate((1, 0), site="mlp_out"), "has no heads"),
        (lambda: Ablate(layers=3), "no layer 3"),
        (lambda: Ablate((1, 0), "mean"), "needs reference"),
        (lambda: Ablate((1, 0), reference="a"), "not used"),
        (lambda: Ablate((1, 0), "resample", reference="a"), "No other reference prompt lines up"),
        (
            lambda: Ablate(
                (1, 0), "resample", reference=tiny.prompt(tiny.lens(), spans={"subject": "France"})
            ),
            "No other",
        ),
        (lambda: Ablate((1, 0), positions="image"), "no span 'image'"),
        (lambda: Ablate((1, 0), positions=0, steps=0), "not both"),
        (lambda: Ablate((1, 0), steps=-1), "step"),
        (lambda: Scale((1, 0)), "by="),
        (lambda: Steer((1, 0), torch.ones(32)), "8 values"),
        (lambda: Knockout(keys=0), "no key to attend to"),
        (lambda: Apply((1, 0), lambda x, at: None), "must return a tensor"),
        (lambda: Ablate, "not an edit"),
    ],
)
def test_bad_edits_name_their_cause(lens, prompt, make, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        edited(lens, prompt, make())


@pytest.mark.parametrize("positions", [-1, "output", None])
def test_patching_a_prompt_from_itself_changes_no_answer(lens, prompt, positions):
    expected = lens.generate(prompt, max_new_tokens=5).ids
    with lens.editing(Patch(source=prompt, positions=positions)):
        assert torch.equal(lens.generate(prompt, max_new_tokens=5).ids, expected)


def test_attention_weights_are_not_patched_in_from_another_position(lens):
    texts = ["I like the blue sky my cat", "I like my cat the blue sky"]
    source, prompt = (lens.prompt(text, spans={"it": "cat"}) for text in texts)
    with pytest.raises(hw.HeadwiseError, match="over other keys"):
        edited(lens, prompt, Patch("1.1", source, site="pattern", positions="it"))


def test_an_edit_of_the_output_rows_is_the_same_when_generating_and_when_scoring(lens, prompt):
    capture = probes.Capture("logits", rows="output")
    with lens.editing(Ablate(layers=slice(-2, None), positions="output")):
        answer = lens.generate(prompt, max_new_tokens=4, capture=capture)
        scored = probes.capture(lens, answer.as_target(), "logits", rows="output")
    assert_close(answer.captured["logits"].values, scored["logits"].values, **CLOSE)


def test_edits_with_nothing_to_write_count_as_never_fired(lens, prompt):
    for edit in (Patch(source=prompt, steps=2), Knockout(keys="suffix", positions="user")):
        with pytest.raises(hw.HeadwiseError, match="never fired"), lens.editing(edit):
            lens.generate(prompt, max_new_tokens=4)
