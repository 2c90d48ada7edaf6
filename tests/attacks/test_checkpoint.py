from itertools import islice

import pytest
import xarray as xr

import headwise as hw
from headwise import attacks, interventions, probes
from tests import tiny, tiny_vision

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
RECORD = probes.Alignment(ADV, HALLU, controls=2)
ATTACKS = {
    "gcg": lambda lens, p, **more: attacks.gcg_steps(lens, p, ADV, width=12, **more),
    "fast": lambda lens, p, **more: attacks.gcg_steps(lens, p, ADV, search="fast", **more),
    "embeddings": lambda lens, p, **more: attacks.perturb_steps(lens, p, HALLU, jitter=0.1, **more),
    "pixels": lambda lens, p, **more: attacks.perturb_steps(lens, p, ADV, span="image", **more),
}


@pytest.mark.parametrize("taken", [1, 3, 6])
@pytest.mark.parametrize("kind", ATTACKS)
def test_a_resumed_attack_equals_an_unbroken_one(kind, taken, tmp_path, monkeypatch):
    lens = tiny_vision.lens("llava") if kind == "pixels" else tiny.lens()
    prompt = tiny_vision.prompt(lens) if kind == "pixels" else tiny.prompt(lens)
    options = {"steps": 5, "record": RECORD, "progress": False}
    unbroken = ATTACKS[kind](lens, prompt, **options).complete()
    list(islice(ATTACKS[kind](lens, prompt, checkpoint=tmp_path, **options), taken))

    calls, step = [], probes.Alignment.step
    monkeypatch.setattr(probes.Alignment, "step", lambda *a: calls.append(0) or step(*a))
    resumed = ATTACKS[kind](lens, prompt, checkpoint=tmp_path, **options).complete()
    assert len(calls) == 6 - taken
    assert resumed.changes == unbroken.changes
    xr.testing.assert_identical(resumed.history, unbroken.history)
    xr.testing.assert_identical(
        hw.load_run(resumed.save(tmp_path / "run")).history, unbroken.history
    )
    assert len(list(tmp_path.glob("state-*"))) == 1


def test_more_steps_go_on_and_anything_else_is_refused(lens, prompt, tmp_path):
    def gcg(lens=lens, prompt=prompt, **options):
        options = {"steps": 2, "width": 8, "progress": False, "checkpoint": tmp_path} | options
        return attacks.gcg(lens, prompt, ADV, **options)

    gcg()
    assert gcg(steps=4).changes == gcg(steps=4, checkpoint=None).changes
    for other, name in [
        ({"width": 9}, "width"),
        ({"prompt": tiny.prompt(lens, "Who?")}, "prompts"),
        ({"lens": tiny.lens(initializer_range=0.1)}, "weights_digest"),
    ]:
        with pytest.raises(hw.HeadwiseError, match=f"other settings: {name}"):
            gcg(**other)
    with pytest.raises(hw.HeadwiseError, match="edits"), lens.editing(interventions.Ablate("1.1")):
        gcg()
    (tmp_path / "step-00001.safetensors").write_bytes(b"broken")
    with pytest.raises(hw.HeadwiseError, match=r"step-00001\.safetensors is missing or damaged"):
        gcg()
