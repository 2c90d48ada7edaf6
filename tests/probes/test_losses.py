import math

import pytest
import torch

import headwise as hw
from headwise import interventions, probes
from tests import reference, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("on", [("suffix", -1), "suffix", ("target", 1)])
def test_losses_and_their_sums_equal_the_plain_reference(family, on):
    lens = tiny.lens(family)
    prompt = tiny.prompt(lens)
    trace, keys, heads = reference.Trace(lens.model, prompt), prompt.positions(on), [(1, 2), (2, 0)]
    adv, everywhere = probes.TargetLoss(), probes.AttentionLoss(on)
    chosen = probes.AttentionLoss(on, lam=0.7, heads=heads)
    expected = [
        trace.target_loss(),
        trace.attention_loss(keys, 0),
        trace.attention_loss(keys, 0.7, heads),
    ]
    expected = [value.item() for value in expected]
    assert [lens.loss(prompt, x) for x in (adv, everywhere, chosen)] == pytest.approx(
        expected, 1e-4
    )
    mixed = expected[0] / 2 + 0.1 * (expected[1] - expected[2])
    assert lens.loss(prompt, sum([adv / 2, 0.1 * (everywhere - chosen)])) == pytest.approx(
        mixed, 1e-4
    )


def test_rows_that_cannot_see_t_are_counted(lens, prompt):
    loss = probes.AttentionLoss(("target", 1), heads=[(0, 0), (1, 1), (1, 2)])
    found = probes.align(lens, prompt, probes.TargetLoss(), loss, controls=0)
    assert found["attention_loss_dropped_rows"] == 3 * 2


def test_t_outside_every_window_is_an_error():
    lens = tiny.lens("mistral")
    with pytest.raises(hw.HeadwiseError, match="No output row of the chosen heads can see 0"):
        lens.loss(tiny.prompt(lens), probes.AttentionLoss(on=0))


def test_weights_that_underflow_keep_their_true_logs():
    lens = tiny.lens("gpt2")
    lens.model.transformer.h[1].attn.c_attn.weight.data *= 12
    prompt, loss = tiny.prompt(lens), probes.AttentionLoss(lam=0.5)
    assert (probes.capture(lens, prompt, rows="output")["pattern"].sel(key=0) == 0).any()
    single = lens.loss(prompt, loss)
    with lens.hooks([("blocks.1.attn.hook_pattern", lambda x, hook: x)]):
        assert lens.loss(prompt, loss) == pytest.approx(single, 1e-4)
    lens.model.double()
    expected = reference.Trace(lens.model, prompt).attention_loss(prompt.positions(loss.on), 0.5)
    assert single == pytest.approx(expected.item(), 1e-4)


def test_the_loss_reads_edited_weights(lens, prompt):
    loss, rows = probes.AttentionLoss(heads=(2, 1)), len(prompt.output_rows)
    expected = lens.loss(prompt, loss) + rows * math.log(4)
    with lens.editing(interventions.Scale((2, 1), by=0.25, site="pattern")):
        assert lens.loss(prompt, loss) == pytest.approx(expected, 1e-5)
    with lens.hooks([("blocks.2.attn.hook_pattern", lambda x, hook: x.mul_(0.25))]):
        assert lens.loss(prompt, loss) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("loss", [probes.TargetLoss(), probes.AttentionLoss(heads=(2, 0))])
def test_a_nan_loss_is_an_error(lens, prompt, loss):
    lens.model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(hw.HeadwiseError, match="is NaN"):
        lens.loss(prompt, loss)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (probes.AttentionLoss(heads=(0, 4)), "no head 0.4.*heads 0 to 3"),
        (probes.AttentionLoss(heads=(-1, 0)), "no head -1.0"),
        (probes.AttentionLoss("image"), "no span 'image'"),
        (probes.AttentionLoss(("suffix", 5)), "no position 5 in the span 'suffix'"),
        (probes.LogitLoss(lambda logits: logits.sum()), r"shape \[1\]"),
        (probes.TargetLoss, "not a loss"),
    ],
)
def test_bad_losses_name_their_cause(lens, prompt, loss, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        lens.loss(prompt, loss)


def test_the_target_loss_needs_a_target(lens):
    with pytest.raises(hw.HeadwiseError, match="no target"):
        lens.loss("my cat", probes.TargetLoss())


def test_blocking_attention_to_t_does_not_lower_the_loss(lens, prompt):
    block = interventions.Knockout("1.1", keys=("suffix", -1), positions="output")
    with pytest.raises(hw.HeadwiseError, match="infinite"), lens.editing(block):
        lens.loss(prompt, probes.AttentionLoss())
    with pytest.raises(hw.HeadwiseError, match="infinite"):
        interventions.ablate_heads(lens, prompt, probes.AttentionLoss(), site="pattern")
