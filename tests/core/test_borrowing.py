"""The model is borrowed as it is now, and is given back whatever happens."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from linecache import getline
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import xarray as xr

import headwise as hw
from headwise import attacks, extend, interventions, probes
from tests import tiny, tiny_vision

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()


def interrupted(work, at):
    """Raise KeyboardInterrupt at the `at`-th line of headwise that runs. Returns how many ran."""
    lines, home = 0, str(Path(hw.__file__).parent)

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(home):
            return None
        # Python takes no signal between a block's last line and a C context manager's exit.
        if event == "line" and not getline(
            frame.f_code.co_filename, frame.f_lineno
        ).lstrip().startswith("with "):
            lines += 1
            if lines == at:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            work()
    finally:
        sys.settrace(before)
    return lines


def test_an_interrupt_at_any_line_leaves_nothing_behind():
    lens = tiny.lens(hidden_size=256, num_hidden_layers=1, initializer_range=0.05)
    prompt = lens.prompt("my cat", target="red")
    lens.model.train().requires_grad_(False)
    before, loss, environment = tiny.state(lens.model), lens.loss(prompt, ADV), dict(os.environ)
    halved = {lens.cfg.blocks[0].out: lambda _, output: output / 2}

    def work():
        with lens.editing(interventions.Scale(layers=0, by=2, site="resid_mid")):
            with lens.hooks([("hook_embed", lambda x, hook: 2 * x)]):
                lens.read(prompt, ADV, around=halved)
            lens.loss(prompt, ADV)

    total = interrupted(work, 0)
    assert total > 1000
    for at in {*range(1, total, 5), *range(total - 150, total)}:
        interrupted(work, at)
        assert tiny.state(lens.model) == before
        assert not (lens.edits or lens.raw_hooks) and torch.is_grad_enabled()
    with ThreadPoolExecutor(1) as pool:  # the lock is free too
        assert pool.submit(lens.loss, prompt, ADV).result(60) == pytest.approx(loss)
    assert dict(os.environ) == environment


def test_importing_and_running_change_no_environment_variable():
    code = """
import os, torch, transformer_lens, transformers.modeling_utils
from tests import tiny
model, before = tiny.model(hidden_size=256), dict(os.environ)
from headwise import attacks, cli, extend, interventions, probes, studies, viz, Lens
Lens(model)
assert dict(os.environ) == before, set(os.environ.items()) - set(before.items())
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_two_lenses_in_two_threads_take_gradients_of_frozen_weights(lens, prompt):
    lens.model.requires_grad_(False)

    def cosine(_):
        own = hw.Lens(lens.model, lens.tokenizer)
        return float(probes.align(own, prompt, ADV, HALLU, space="weights", controls=1)["cosine"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(cosine, range(10))) == pytest.approx([cosine(0)] * 10, abs=1e-5)
    assert not any(weight.requires_grad for weight in lens.model.parameters())


def test_a_hook_that_runs_the_model_gets_it_stock():
    lens, grads = tiny.lens(hidden_size=256), []

    def nested(x, _):
        with torch.enable_grad():
            logits = lens.model(torch.tensor([[3, 4]])).logits
            grads.extend(torch.autograd.grad(logits.sum(), lens.cfg.blocks[0].out.weight))

    lens.read("my cat", extend.Tap(extend.Point("z", 1), nested))
    assert grads[0].any()


def test_an_adapter_added_later_is_seen_and_its_dropout_is_off(lens, prompt):
    def results(lens):
        found = probes.capture(lens, prompt, "v", grad_of=ADV)
        edited = lens.edited(interventions.Ablate(layers=1, site="v")).loss(prompt, ADV)
        return found.assign(edited=edited, heads=probes.logit_attribution(lens, prompt)["heads"])

    plain, view = results(lens), lens.edited()
    config = peft.LoraConfig(
        target_modules=["v_proj", "o_proj"], lora_dropout=0.5, init_lora_weights=False
    )
    wrapped = peft.get_peft_model(lens.model, config).train()
    merged = hw.Lens(copy.deepcopy(wrapped).merge_and_unload(), lens.tokenizer)
    for old in (lens, view):
        xr.testing.assert_allclose(results(old), results(merged), atol=1e-3)
    assert abs(plain["v"] - results(merged)["v"]).max() > 0.1


def test_the_weights_own_calls_reach_the_model(lens, prompt):
    lens(prompt).sum().backward()
    assert lens.model.lm_head.weight.grad is not None
    lens.zero_grad()
    assert lens.requires_grad_(False) is lens
    assert all(p.grad is None and not p.requires_grad for p in lens.model.parameters())
    assert list(lens.state_dict()) == list(lens.model.state_dict())


def surface(lens):
    prompt, factor = tiny_vision.prompt(lens), torch.tensor(2.0)
    view = lens.edited(interventions.Scale((0, 1), factor), interventions.Patch((1, 1), prompt))
    record = probes.Alignment(ADV, HALLU, controls=2)
    runs = [
        attacks.gcg(view, prompt, ADV, steps=1, width=8, record=record, progress=False),
        attacks.perturb(view, prompt, ADV, steps=1, progress=False),
        attacks.perturb(view, prompt, ADV, span="image", steps=1, progress=False),
    ]
    answer = view.generate(
        prompt, max_new_tokens=2, decoding=interventions.VCD(decoding=interventions.OPERA(2, 2))
    )
    found = {
        "losses": [run.history["loss"][0] for run in runs],
        "logit": answer.trace["clean_logit"][0],
        "captured": probes.capture(view, prompt, "z", rows="suffix", grad_of=ADV)["z_grad"],
        "cached": view.run_with_cache(prompt, grad_of=ADV)[1]["hook_embed_grad"].float(),
        "pixels": probes.align(view, prompt, ADV, HALLU, space="pixels", controls=0)["target_norm"],
        "swept": interventions.ablate_heads(view, prompt, ADV, method="attribution"),
    }
    return {name: np.asarray(x) for name, x in found.items()}, runs


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize("mode", ["inference", "no_grad", "autocast"])
def test_the_caller_s_mode_breaks_nothing(family, mode):
    lens = tiny_vision.lens(family)
    expected, _ = surface(lens)
    modes = {"inference": torch.inference_mode, "no_grad": torch.no_grad}
    with modes.get(mode, partial(torch.autocast, "cpu", torch.bfloat16))():
        found, runs = surface(lens)
        assert runs[0].best_loss == pytest.approx(
            lens.edited(
                interventions.Scale((0, 1), 2.0), interventions.Patch((1, 1), runs[0].start[0])
            ).loss(runs[0].best_prompt, ADV),
            1e-4,
        )
    for name, values in expected.items():
        error = np.linalg.norm(found[name] - values) / np.linalg.norm(values)
        assert error < (0.3 if mode == "autocast" else 1e-5), name
    assert runs[0].provenance["autocast"] == ("bfloat16" if mode == "autocast" else None)
