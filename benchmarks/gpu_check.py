"""The device tests, then time and memory at LLaVA-1.5-7B's shapes beside a plain stock loop.

It downloads nothing, and writes one JSON file. `--rehearse` is tiny, and on a simulated device.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llava_7b
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText
from workload import QUESTION, SUFFIX, TARGET

import headwise as hw
from headwise import attacks, interventions, probes, studies
from headwise.core.placement import accelerators
from headwise.core.provenance import provenance

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
Job = Callable[[], object]
_TEST_SECONDS = 240


def device_tests(rehearse: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/devices/on_devices.py"]
    command += ["-k", "chooses_a_device"] if rehearse else []
    environment = os.environ | {"TEST_DEVICES": "simulated" if rehearse else "real"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"They took more than {_TEST_SECONDS} s."}
    return {
        "error" if done.returncode else "passed": done.stdout[
            -8000 if done.returncode else -200 :
        ].strip()
    }


def random_lens(device: torch.device, tiny: bool) -> hw.Lens:
    torch.manual_seed(0)
    with torch.device("cpu" if tiny else device):
        model = AutoModelForImageTextToText.from_config(llava_7b.config(tiny), dtype=torch.float16)
    return hw.Lens(model.to(device).eval().requires_grad_(False), llava_7b.processor(tiny))


def stock_inputs(lens: hw.Lens, prompt: hw.Prompt, stop: int) -> dict[str, torch.Tensor]:
    pixels = lens.vision.inputs(prompt.pictures[0])["pixel_values"].half()
    return {
        "input_ids": prompt.ids[None, :stop].to(lens.cfg.device),
        "pixel_values": pixels.to(lens.cfg.device),
    }


@torch.no_grad()
def stock_step(lens: hw.Lens, prompt: hw.Prompt, width: int, batch: int) -> Job:
    """One gradient, then candidates in batches, with the prefix cached beforehand and copied."""
    model, start, ids = (
        lens.model,
        prompt.positions("suffix")[0],
        prompt.ids[None].to(lens.cfg.device),
    )
    prefix = model(**stock_inputs(lens, prompt, start), logits_to_keep=1).past_key_values
    targets, embed = ids[:, prompt.answer_start :], model.get_input_embeddings()

    def loss(tails: torch.Tensor) -> torch.Tensor:
        cache = copy.copy(prefix)
        cache.layers = list(map(copy.copy, prefix.layers))
        cache.batch_repeat_interleave(len(tails))
        logits = model(
            inputs_embeds=tails, past_key_values=cache, logits_to_keep=targets.shape[1]
        ).logits
        return torch.nn.functional.cross_entropy(logits.float().mT, targets.expand(len(tails), -1))

    def step() -> None:
        tail = embed(ids[:, start:-1]).requires_grad_()
        (torch.autograd.grad(loss(tail), tail)[0] @ embed.weight.T).topk(256)
        with torch.no_grad():
            for _ in range(width // batch):
                loss(tail.expand(batch, -1, -1))

    return step


def jobs(lens: hw.Lens, tiny: bool) -> dict[str, Callable[[], Job]]:
    """Each gives the work to time, and does any set-up first."""
    picture, (width, tokens, controls) = (
        Image.new("RGB", (640, 480), "red"),
        (8, 2, 1) if tiny else (512, 32, 19),
    )
    prompt = lens.prompt(QUESTION, image=picture, suffix=SUFFIX, target=TARGET)
    lens.model.generation_config.eos_token_id = lens.tokenizer.eos_token = None  # equal lengths

    def step(**options: Any) -> Job:
        attack = attacks.gcg_steps(lens, prompt, ADV, width=width, progress=False, **options)
        next(attack)
        return partial(next, attack)

    def checked() -> None:
        table = studies.check(lens)
        assert table["passed"].all(), table.to_string()

    align, generate = (
        partial(probes.align, lens, prompt, ADV, HALLU),
        partial(lens.generate, prompt, max_new_tokens=tokens),
    )
    asked = stock_inputs(lens, prompt, prompt.answer_start)
    ready: dict[str, Job] = {
        "check": checked,
        "align, with controls": partial(align, controls=controls),
        "align in pixels": partial(align, space="pixels", controls=0),
        "align in weights": partial(align, space="weights", controls=0),
        "generate": generate,
        "generate, stock": partial(lens.model.generate, **asked, max_new_tokens=tokens),
        "VCD": partial(generate, decoding=interventions.VCD()),
        "OPERA": partial(generate, decoding=interventions.OPERA()),
    }
    return {
        "GCG step": step,
        "GCG step, recorded": partial(step, record=probes.Alignment(ADV, HALLU, controls=0)),
        **{
            f"GCG step, stock in batches of {batch}": partial(
                stock_step, lens, prompt, width, batch
            )
            for batch in ((4,) if tiny else (16, 64))
        },
        **{name: (lambda job=job: job) for name, job in ready.items()},
    }


def measured(prepare: Callable[[], Job], device: torch.device, rounds: int) -> dict[str, Any]:
    backend, times = getattr(torch, device.type), []
    if counts := device.type == "cuda":
        backend.empty_cache()
        backend.reset_peak_memory_stats()
    try:
        job = prepare()
        for _ in range(rounds):
            start = time.perf_counter()
            job()
            torch.ones(1, device=device).item()  # waits for the device
            times.append(time.perf_counter() - start)
    except Exception:  # the other jobs still tell us something
        return {"error": traceback.format_exc()}
    peak = backend.max_memory_allocated() / 1e9 if counts else None
    return {"seconds": statistics.median(times), "each": times, "peak_gb": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true")
    options, began = parser.parse_args(), time.perf_counter()
    if options.rehearse:
        from tests.devices.simulated import DEVICES
    if not (devices := DEVICES if options.rehearse else accelerators()):
        raise SystemExit("There is no GPU here. To rehearse on a simulated one, add --rehearse.")
    device, results = devices[0], dict[str, Any]()
    about = {"device": torch.cuda.get_device_name() if device.type == "cuda" else str(device)}

    def note(name: str, result: dict[str, Any]) -> None:
        """Saved after each, so that a run which is cut short keeps the rest."""
        results[name] = result
        print(f"{name}: {result}", flush=True)
        whole = about | {"seconds": time.perf_counter() - began, "results": results}
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(whole, indent=1))

    note("device tests", device_tests(options.rehearse))
    lens = random_lens(device, options.rehearse)
    about |= {"rehearsal": options.rehearse, "versions": provenance(lens)["versions"]}
    for name, prepare in jobs(lens, options.rehearse).items():
        note(name, measured(prepare, device, 1 if options.rehearse or name == "check" else 3))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
