"""Whatever changes between steps, each number is that of its step as it stood."""

from functools import partial
from itertools import islice

import peft
import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, extend, interventions, probes
from tests import tiny, tiny_vision

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
RECORD = probes.Alignment(ADV, HALLU, controls=2)
STARTS = {"gcg": partial(attacks.gcg_steps, width=6), "perturb": attacks.perturb_steps}


def with_adapters(lens):
    config = partial(peft.LoraConfig, target_modules=["v_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(lens.model, config())
    wrapped.add_adapter("other", config())
    return wrapped


def changes(lens):
    wrapped, module = with_adapters(lens), lens.cfg.blocks[0].out
    return {
        "data": lambda: module.weight.data.zero_(),
        "parameter": lambda: setattr(module, "weight", torch.nn.Parameter(-module.weight.data)),
        "assign": lambda: module.load_state_dict({"weight": -module.weight.data}, assign=True),
        "adapter": lambda: wrapped.set_adapter("other"),
        "hook": lambda: module.register_forward_hook(lambda _, __, x: -x),
        # This changes only the first column of the prefix.
        "embedding": lambda: lens.cfg.embed.weight.data[0].neg_(),
    }


@pytest.mark.parametrize("kind", STARTS)
@pytest.mark.parametrize("change", ["data", "parameter", "assign", "adapter", "hook", "embedding"])
def test_a_change_between_steps_gives_the_steps_of_a_new_attack(lens, prompt, kind, change):
    change, attack = changes(lens)[change], STARTS[kind](lens, prompt, ADV, record=RECORD, steps=2)
    first = next(attack)
    before = RECORD.details(lens, prompt), RECORD.reference(lens, prompt)
    change()
    new = STARTS[kind](
        hw.Lens(lens.model, lens.tokenizer), prompt, ADV, record=RECORD, steps=2
    ).complete()
    run = attack.complete()
    assert abs(new.history["loss"][0] - first.loss) > 0.01
    for name in ("loss", "cosine"):
        assert_allclose(run.history[name][1:], new.history[name][1:], atol=1e-3)
    assert run.history["loss"][2] == pytest.approx(lens.loss(run.prompt_at(2), ADV), 1e-5)
    for found, expected in zip((run.details, run.controls), before, strict=True):
        name = "target_grad" if "target_grad" in found else "cosine"
        assert_allclose(found[name].sel(step=0), expected[name], atol=1e-4)


def test_the_best_and_last_steps_are_measured_before_the_caller_changes_them(lens, prompt):
    factor, patterns = torch.tensor(1.0), []
    view = lens.edited(interventions.Scale(layers=0, by=factor))
    attack = attacks.gcg_steps(view, prompt, ADV, steps=3, width=8, record=RECORD)
    for step in attack:
        patterns.append(probes.capture(view, step.prompt, rows="output")["pattern"])
        factor *= 0.9
    run = attack.run()
    assert run.best_step
    assert_allclose(
        run.details["pattern"].sel(step=run.best_step), patterns[run.best_step], atol=1e-5
    )
    assert_allclose(run.controls["cosine"], run.history["cosine"].sel(step=[0, 3]), atol=1e-5)


def test_a_step_that_can_no_longer_be_measured_is_left_out(lens, prompt):
    attack = attacks.gcg_steps(lens, prompt, ADV, width=4, record=RECORD)
    list(islice(attack, 2))
    lens.cfg.blocks[0].out.weight.data.zero_()
    with pytest.warns(UserWarning, match="changed since step 1"):
        assert list(attack.run().controls["step"]) == [0]


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_a_change_to_the_tower_is_seen(family):
    lens = tiny_vision.lens(family)
    attack = attacks.gcg_steps(lens, prompt := tiny_vision.prompt(lens), ADV, width=4)
    first = next(attack)
    next(x for n, x in lens.model.named_parameters() if "patch_embedding" in n).data.neg_()
    assert abs(lens.loss(prompt, ADV) - first.loss) > 0.01
    step = next(attack)
    assert step.loss == pytest.approx(lens.loss(step.prompt, ADV), 1e-5)


def test_a_recorder_that_changes_the_model_for_a_moment_is_not_given_the_old_prefix(lens, prompt):
    wrapped = with_adapters(lens)

    def without_adapter(view, prompt):
        with wrapped.disable_adapter():
            return {"base": view.loss(prompt, ADV)}

    run = attacks.gcg(lens, prompt, ADV, steps=1, width=4, record=without_adapter)
    assert run.history["base"][1] == pytest.approx(tiny.lens().loss(run.prompt_at(1), ADV), 1e-5)


def centred(x, _):
    return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    "call", [partial(attacks.gcg, loss=ADV, steps=2, width=4), hw.Lens.generate]
)
def test_an_apply_that_mixes_positions_is_named(lens, prompt, call):
    view = lens.edited(interventions.Apply(layers=0, fn=centred))
    view.loss(prompt, ADV)  # a whole pass is right
    with pytest.raises(hw.HeadwiseError, match=r"Apply\(.*centred.*mixes positions"):
        call(view, prompt)


def test_any_other_gap_raises_and_keeps_the_steps(lens, prompt):
    class Centring(extend.Edit):
        def taps(self, lens):
            return [extend.Tap(extend.Point("z", 0), centred)]

    view = lens.edited(Centring())
    with pytest.raises(attacks.AttackError, match=r"alone gives.*Centring") as caught:
        list(attacks.gcg_steps(view, prompt, ADV, steps=3, width=4))
    assert caught.value.run.best_loss == pytest.approx(view.loss(prompt, ADV))
