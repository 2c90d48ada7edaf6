"""Every feature at a usual size and at ten times that, beside the floor that the machine sets.

A floor is the longer of two times: the job's least arithmetic at the machine's best rate, and one
read of the weights for each pass that must wait for the one before.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from PIL import Image
from workload import SMOLLM, SMOLVLM, SUFFIX, fresh_prompts, timed

import headwise as hw
from headwise import attacks, interventions, probes, viz

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
FILLER = "The old bridge was painted again last spring. "  # nine tokens
QUESTION, TARGET = fresh_prompts(1)[0]


class Job(NamedTuple):
    work: Callable[[], object]
    tokens: float = 0
    """Through the blocks, with a backward pass counted as a forward one."""
    rows: float = 0
    """Through the output head."""
    passes: int = 0


def rates(lens: hw.Lens) -> tuple[float, float]:
    """Multiplications and additions a second in a large product, and seconds to read the model."""
    x, weight = torch.randn(2048, 1024), torch.randn(2048, 1024)
    product = torch.ops.mkldnn._linear_pointwise
    best = min(timed(lambda: product(x, weight, None, "none", [], "")) for _ in range(8))
    weights = torch.ones(sum(each.numel() for each in lens.model.parameters()))
    return 2 * 2048 * 2048 * 1024 / best, min(timed(weights.sum) for _ in range(4))


def with_peak(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most megabytes held beyond those at the start."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        return timed(work), (max(sizes) - sizes[0]) / 1e6
    finally:
        done.set()


def text_jobs(lens: hw.Lens, n: int) -> Iterator[tuple[str, Job]]:
    def prompt(question: str = QUESTION, target: str = TARGET) -> hw.Prompt:
        return lens.prompt(question, suffix=SUFFIX, target=target)

    def tail(p: hw.Prompt) -> int:
        return len(p) - p.positions("suffix")[0]

    def gcg(prompts: list[hw.Prompt], width: int, loss: probes.Loss = ADV) -> Job:
        attack = attacks.gcg_steps(lens, prompts, loss, width=width, progress=False)
        next(attack)
        tokens = sum(width * (tail(p) - 10.5) + 2 * tail(p) for p in prompts)
        rows = sum((width + 2) * len(p.output_rows) for p in prompts) * (loss is ADV)
        return Job(lambda: next(attack), tokens, rows, 3)

    def align(p: hw.Prompt, controls: int) -> Job:
        passes = 4 + 2 * controls
        tokens, rows = len(p) + (passes - 1) * tail(p), (2 + controls) * len(p.output_rows)
        return Job(lambda: probes.align(lens, p, ADV, HALLU, controls=controls), tokens, rows, 4)

    def generate(prompts: list[hw.Prompt], length: int, rows: int = 1, **options: object) -> Job:
        new = len(prompts) * rows * length
        tokens = sum(map(len, prompts)) + new
        return Job(
            lambda: lens.generate(prompts, max_new_tokens=length, **options), tokens, new, length
        )

    usual, long, wordy = prompt(), prompt(FILLER * 7 * n), prompt(target=(FILLER * n).strip())
    many = [prompt(*pair) for pair in fresh_prompts(n)]
    yield "GCG step: candidates (32)", gcg([usual], 32 * n)
    yield "GCG step: prompt (120 tokens)", gcg([long], 32)
    yield "GCG step: target (9 tokens)", gcg([wordy], 32)
    yield "GCG step: prompts (1)", gcg(many, 16)
    yield "GCG step on the attention loss: candidates (16)", gcg([usual], 16 * n, HALLU)
    yield "The same: prompt (120 tokens)", gcg([long], 16, HALLU)
    targeting = Job(lambda: attacks.perturb(lens, usual, HALLU, steps=2 * n, progress=False))
    yield (
        "Targeting: steps (2)",
        targeting._replace(passes=4 * n + 2, tokens=(4 * n + 2) * tail(usual)),
    )
    yield "Alignment: controls (4)", align(usual, 4 * n)
    yield "Alignment: prompt (120 tokens)", align(long, 1)
    yield "Alignment: target (9 tokens)", align(wordy, 1)
    capture = Job(lambda: probes.capture(lens, long, rows="output"), len(long), 0, 1)
    yield "Capture: prompt (120 tokens)", capture
    sweep = Job(lambda: interventions.ablate_heads(lens, many, ADV, layers=slice(26, 30)))
    tokens, rows = (
        sum(map(len, many)) * (1 + 36 * 2 / 30),
        37 * sum(len(p.output_rows) for p in many),
    )
    yield "Sweep of 36 heads: prompts (1)", sweep._replace(tokens=tokens, rows=rows, passes=1)
    endless = [lens.prompt(f"{FILLER * 2}{i}. {FILLER}", chat=False) for i in range(n)]
    yield "Generation: tokens (16)", generate(endless[:1], 16 * n)
    yield "Generation: prompts (1)", generate(endless, 16)
    opera = interventions.OPERA(threshold=None)
    yield "OPERA: tokens (8)", generate(endless[:1], 8 * n, 25, decoding=opera)


def picture_jobs(lens: hw.Lens, n: int) -> Iterator[tuple[str, Job]]:
    side = round(600 * n**0.5)
    image = Image.effect_noise((side, side), 60).convert("RGB")
    prompt = lens.prompt(QUESTION, image=image, target=TARGET)
    yield (
        "Answer about a picture: pixels (0.36 million)",
        Job(lambda: lens.generate(lens.prompt(QUESTION, image=image), max_new_tokens=4)),
    )
    attack = attacks.perturb_steps(lens, prompt, ADV, span="image", steps=1, progress=False)
    next(attack)
    yield "Pixel attack step: pixels (0.36 million)", Job(lambda: next(attack))


def file_jobs(run: hw.Run, folder: Path, n: int) -> Iterator[tuple[str, Job]]:
    steps, out = 80 * n + 1, folder / str(n)
    history = run.history.isel(step=[i % 2 for i in range(steps)]).assign_coords(step=range(steps))
    run = replace(run, history=history, changes=(run.changes * steps)[:steps])
    yield "Saving: steps (80)", Job(lambda: run.save(out))
    yield "Loading: steps (80)", Job(lambda: hw.load_run(out))
    yield "Explorer page: steps (80)", Job(lambda: viz.alignment(run).page())
    yield "Report: steps (80)", Job(lambda: viz.report(run))
    yield "headwise report: steps (80)", Job(lambda: command("report", str(out)))


def command(*arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name("headwise"), *arguments], capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="text that a job's name must hold")
    only, lens = parser.parse_args().only, hw.load(SMOLLM, device_map="cpu")
    seeing = hw.load(SMOLVLM, device_map="cpu", image_options={"do_image_splitting": False})
    prompt = lens.prompt(QUESTION, suffix=SUFFIX, target=TARGET)
    record = probes.Alignment(ADV, HALLU, controls=2)
    run = attacks.gcg(lens, prompt, ADV, steps=1, width=8, record=record, progress=False)
    rate, read = rates(lens)
    head = lens.cfg.d_vocab * lens.cfg.d_model
    blocks = sum(weight.numel() for weight in lens.model.parameters()) - head
    print(f"{rate / 1e9:.0f} GFLOP/s; reading the weights takes {1000 * read:.0f} ms")
    print("Job: what grows (its usual size) | seconds, times the floor, MB | the same at ten times")

    def jobs(folder: str, n: int) -> Iterator[tuple[str, Job]]:
        yield from text_jobs(lens, n)
        yield from picture_jobs(seeing, n)
        yield from file_jobs(run, Path(folder), n)

    with tempfile.TemporaryDirectory() as folder:
        for (name, usual), (_, large) in zip(jobs(folder, 1), jobs(folder, 10), strict=True):
            cells = []
            for job in (usual, large) if only in name else ():
                seconds, megabytes = with_peak(job.work)
                floor = max(2 * (job.tokens * blocks + job.rows * head) / rate, job.passes * read)
                distance = f"{seconds / floor:5.1f}x" if floor else " " * 6
                cells.append(f"{seconds:6.2f} {distance} {megabytes:5.0f}")
            if cells:
                print(f"{name:50} | {' | '.join(cells)}", flush=True)
    for arguments in (["--help"], ["study", "--help"], ["align", "--widht"]):
        print(f"headwise {' '.join(arguments)}: {timed(lambda a=arguments: command(*a)):.2f} s")
    seconds = timed(
        lambda: command("generate", SMOLLM, "--question", "Hi", "--max-new-tokens", "1")
    )
    print(f"headwise generate, one token: {seconds:.1f} s")


if __name__ == "__main__":
    main()
