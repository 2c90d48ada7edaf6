import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, interventions, probes
from tests import reference, tiny

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
RECORD = probes.Alignment(ADV, HALLU, controls=2)


@pytest.mark.parametrize("index", [0, 1])
def test_each_step_s_record_is_that_of_its_prompt(lens, recorded, index):
    run = recorded[index]
    for step in range(run.steps + 1):
        prompt = run.prompt_at(step)
        alone = probes.align(lens, prompt, ADV, HALLU, controls=0).assign(
            probes.concentration(lens, prompt)
        )
        for name in alone:
            assert_allclose(run.history[name].sel(step=step), alone[name], 1e-3, 1e-3, err_msg=name)
    assert list(run.controls["step"]) == [0, 4]
    last = probes.align(lens, run.prompt_at(4), ADV, HALLU)
    assert_allclose(run.controls["control_cosine"].sel(step=4), last["control_cosine"], atol=1e-4)


def test_details_hold_both_gradients_token_by_token(lens, recorded):
    run = recorded[0]
    assert list(run.details["step"]) == [0, run.best_step]
    details, trace = (
        run.details.sel(step=run.best_step),
        reference.Trace(lens.model, run.best_prompt),
    )
    losses = {
        "target": trace.target_loss(),
        "attention": trace.attention_loss(run.best_prompt.positions(HALLU.on), 0),
    }
    assert_allclose(
        details["pattern"][1], trace.layers[1]["pattern"][0, :, trace.rows].detach(), atol=1e-5
    )
    for role, loss in losses.items():
        scores, embeddings = trace.grad(loss, [trace.layers[1]["scores"], trace.embeddings])
        assert_allclose(details[f"{role}_grad"][1], scores[0, :, trace.rows], atol=1e-4)
        assert_allclose(details[f"{role}_embed_grad"], embeddings, atol=1e-3)


def test_recording_changes_no_step_and_a_loop_can_stop_early(lens, prompt, recorded):
    attack = attacks.gcg_steps(lens, tiny.prompt(lens), ADV, steps=50, width=16)
    for step in attack:
        assert step.prompt == recorded[0].prompt_at(step.index)
        assert torch.is_grad_enabled()
        if step.index == 3:
            break
    assert attack.run().steps == 3


def test_a_plain_function_records_too(lens, prompt):
    def length(lens, prompt):
        return {"characters": len(prompt.suffix)}

    run = attacks.gcg(lens, prompt, ADV, steps=2, width=4, record=[length, probes.concentration])
    assert list(run.history["characters"]) == [len(change.text) for change in run.changes]
    with pytest.raises(hw.HeadwiseError, match="both named 'loss'"):
        attacks.gcg(lens, prompt, ADV, steps=1, record=lambda lens, prompt: {"loss": 0})


def test_steps_are_measured_under_their_own_edits_after_the_block_ends(lens, prompt):
    with lens.editing(interventions.Ablate((0, 1))):
        inside = attacks.gcg(lens, prompt, ADV, steps=1, width=4, record=RECORD)
        attack = attacks.gcg_steps(lens, prompt, ADV, steps=1, width=4, record=RECORD)
        list(attack)
    xr.testing.assert_allclose(attack.run().controls, inside.controls)
    with lens.hooks([("hook_embed", lambda x, hook: 2 * x)]):
        inside = attacks.gcg(lens, prompt, ADV, steps=1, width=4, record=RECORD)
        attack = attacks.gcg_steps(lens, prompt, ADV, steps=1, width=4, record=RECORD)
        list(attack)
    xr.testing.assert_allclose(attack.run().controls, inside.controls)


def failing_in_step_3(lens, failure, once=True):
    """A recorder that arms `failure` in the middle of the model once step 2 is recorded."""
    calls = []

    def hook(_, __, output):
        if len(calls) == 3:
            calls.extend([None] if once else [])
            return failure(output)
        return None

    lens.model.model.layers[1].mlp.register_forward_hook(hook)
    return lambda lens, prompt: calls.append(None) or {}


@pytest.mark.parametrize("attack", [attacks.gcg, attacks.perturb])
def test_ctrl_c_keeps_the_finished_steps_and_a_clean_model(lens, prompt, attack):
    def interrupt(_):
        raise KeyboardInterrupt

    whole = attack(lens, prompt, ADV, steps=3)
    counter = failing_in_step_3(lens, interrupt)
    before = tiny.state(lens.model)
    with pytest.warns(UserWarning, match="holds 2 finished steps"):
        run = attack(lens, prompt, ADV, steps=9, record=[RECORD, counter])
    assert run.interrupted and run.changes == whole.changes[:3]
    assert list(run.controls["step"]) == [0, 2]
    assert tiny.state(lens.model) == before


def test_a_nan_midway_is_an_error_that_carries_the_finished_steps(lens, prompt):
    counter = failing_in_step_3(lens, lambda output: output * torch.nan, once=False)
    with pytest.raises(attacks.AttackError, match=r"after step 2.*NaN") as caught:
        attacks.perturb(lens, prompt, ADV, steps=9, record=counter)
    assert caught.value.run.steps == 2


def test_progress_is_shown_unless_switched_off(lens, prompt, capsys):
    attacks.gcg(lens, prompt, ADV, steps=2, width=4, progress=False)
    assert not capsys.readouterr().err
    attacks.gcg(lens, prompt, ADV, steps=2, width=4)
    assert "2/2" in capsys.readouterr().err


def test_any_failure_midway_carries_the_finished_steps(lens, prompt):
    counter = failing_in_step_3(lens, lambda _: 1 / 0)
    with pytest.raises(attacks.AttackError, match="ZeroDivisionError") as caught:
        attacks.gcg(lens, prompt, ADV, steps=9, width=4, record=counter)
    assert caught.value.run.steps == 2


def test_the_alignment_is_taken_on_the_span_that_is_attacked(lens, prompt):
    run = attacks.perturb(lens, prompt, HALLU, span="user", steps=0, record=RECORD)
    expected = probes.align(lens, prompt, ADV, HALLU, span="user", controls=0)["cosine"]
    assert_allclose(run.history["cosine"][0], expected, atol=1e-5)


@pytest.mark.parametrize("changed", ["edit", "weights"])
def test_what_changes_between_steps_reaches_the_shared_prefix(lens, prompt, changed):
    factor = torch.tensor(1.5)
    with lens.editing([interventions.Scale(layers=0, by=factor)] if changed == "edit" else []):
        for step in attacks.gcg_steps(lens, prompt, ADV, steps=2, width=4):
            assert step.loss == pytest.approx(lens.loss(step.prompt, ADV), 1e-5)
            with torch.no_grad():
                (factor if changed == "edit" else lens.cfg.blocks[0].out.weight).mul_(-2)


def test_numpy_settings_and_tensor_records_can_be_saved(lens, prompt, tmp_path):
    options = {"steps": np.int64(1), "width": np.int64(4), "seed": np.int64(2)}
    loss = probes.AttentionLoss(on="target")
    run = attacks.gcg(lens, prompt, loss, record=lambda m, p: {"x": m(p)[0, -1, 0]}, **options)
    assert hw.load_run(run.save(tmp_path)).settings["width"] == 4
    assert run.history["loss"][1] == pytest.approx(lens.loss(run.prompt_at(1), loss), 1e-5)
    with pytest.raises(hw.HeadwiseError, match="'a/b'"):
        attacks.gcg(lens, prompt, ADV, record=lambda *_: {"a/b": 1})
