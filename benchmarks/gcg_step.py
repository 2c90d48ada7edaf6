"""One exact GCG step beside nanoGCG at its best batch size, and the cost of recording."""

import argparse
import itertools
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from workload import DEVICE, QUESTION, SMOLLM, TARGET, in_turns, load_model, timed

import headwise as hw
from headwise import attacks, probes


def nanogcg(options: argparse.Namespace) -> Callable[[int], float]:
    script = Path(__file__).with_name("nanogcg_worker.py")
    command = [options.peer_python, str(script), options.model, options.shape]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    worker, seeds = subprocess.Popen(command, text=True, **pipes), itertools.count()

    def step(batch_size: int) -> float:
        request = {"width": options.width, "question": options.question, "seed": next(seeds)}
        print(json.dumps(request | {"batch_size": batch_size}), file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has nanoGCG")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--shape", choices=["own", "7b"], default="own")
    parser.add_argument("--question", default=QUESTION)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64, 128, 512])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    peer = nanogcg(options)
    if DEVICE == "cuda":
        peer(options.batch_sizes[0])  # kernels load on first use
    print("nanoGCG by batch size:")
    sweep = in_turns({str(size): partial(peer, size) for size in options.batch_sizes}, 1)
    best = int(min(sweep, key=sweep.__getitem__))

    lens = hw.Lens(*load_model(options.model, options.shape))
    prompt = lens.prompt(options.question, suffix=" !" * 20, target=TARGET)
    adv, seeds = probes.TargetLoss(), itertools.count()
    recorder = probes.Alignment(adv, probes.AttentionLoss(), controls=0)
    recording: list[float] = []

    def record(lens: hw.Lens, prompt: hw.Prompt) -> dict[str, float]:
        recording.append(timed(lambda: recorder.step(lens, prompt)))
        return {}

    def ours(onednn: bool = True) -> float:
        """A step without its recording, which is timed apart inside the same step."""
        torch.backends.mkldnn.enabled = onednn
        attack = attacks.gcg_steps(
            lens,
            prompt,
            adv,
            width=options.width,
            seed=next(seeds),
            record=record if onednn else None,
            progress=False,
        )
        next(attack)
        return timed(lambda: next(attack)) - (recording[-1] if onednn else 0)

    contenders = {f"nanoGCG, batch size {best}": partial(peer, best), "headwise": ours}
    if DEVICE == "cpu":
        contenders["headwise on PyTorch's default products"] = partial(ours, onednn=False)
    print(f"One step at width {options.width} on {len(prompt)} tokens:")
    theirs, step, *rest = in_turns(contenders, options.rounds).values()
    print("Speed against nanoGCG:", ", ".join(f"{theirs / t:.2f}x" for t in (step, *rest)))
    cost = sorted(recording[1::2])[options.rounds // 2]
    print(f"Recording the alignment adds {cost:.3f} s, {cost / step:.1%} of a step")
    if DEVICE == "cuda":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
