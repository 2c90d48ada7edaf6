"""One exact GCG step beside nanoGCG and TROPT at their best batch sizes, and recording's cost."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch
from peers import Peer
from workload import DEVICE, SMOLLM, SUFFIX, fresh_prompts, in_turns, load_model, timed

import headwise as hw
from headwise import attacks, probes
from headwise.studies.data.prompt_files import with_target


def at_its_best(name: str, python: str, options: argparse.Namespace) -> dict[str, Callable]:
    """Its batch size is chosen on a narrower step, of the largest batch's size."""
    peer = Peer(python, f"{name.lower()}_worker.py", options.model, options.shape)
    prompts, sizes = itertools.cycle(fresh_prompts(options.rounds)), options.batch_sizes

    def step(size: int, width: int, prompt: tuple[str, str] | None = None) -> float:
        return peer.attack(*prompt or next(prompts), steps=1, width=width, batch_size=size)[0][0]

    trial = partial(step, prompt=fresh_prompts(1)[0])
    trial(sizes[0], sizes[0])  # kernels load on first use
    print(f"{name} by batch size, at width {max(sizes)}:")
    sweep = in_turns({str(size): partial(trial, size, max(sizes)) for size in sizes}, 1)
    best = int(min(sweep, key=sweep.__getitem__))
    return {f"{name}, batch size {best}": partial(step, best, options.width)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogcg", required=True, help="a Python that has nanoGCG")
    parser.add_argument("--tropt", help="a Python that has TROPT")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--shape", choices=["own", "7b"], default="own")
    parser.add_argument("--width", type=int, default=512)
    sizes = [16, 32, 64, 128] if DEVICE == "cpu" else [64, 128, 256, 512]
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=sizes)
    parser.add_argument("--rounds", type=int, default=3, help="each is on another question")
    options = parser.parse_args()

    peers = at_its_best("nanoGCG", options.nanogcg, options)
    peers |= at_its_best("TROPT", options.tropt, options) if options.tropt else {}
    lens = hw.Lens(*load_model(options.model, options.shape))
    prompts = [with_target(lens, *pair, suffix=SUFFIX) for pair in fresh_prompts(options.rounds)]
    adv = probes.TargetLoss()
    recorder = probes.Alignment(adv, probes.AttentionLoss(), controls=0)
    recording: list[float] = []

    def record(lens: hw.Lens, prompt: hw.Prompt) -> dict[str, float]:
        recording.append(timed(lambda: recorder.step(lens, prompt)))
        return {}

    def ours(onednn: bool, prompts: itertools.cycle) -> float:
        """A step without its recording, which is timed apart inside the same step."""
        torch.backends.mkldnn.enabled = onednn
        settings = {"width": options.width, "record": record if onednn else None}
        attack = attacks.gcg_steps(lens, next(prompts), adv, progress=False, **settings)
        next(attack)
        return timed(lambda: next(attack)) - (recording[-1] if onednn else 0)

    own = {"headwise": partial(ours, True, itertools.cycle(prompts))}
    if DEVICE == "cpu":
        own["headwise on PyTorch's own products"] = partial(ours, False, itertools.cycle(prompts))
    print(f"One step at width {options.width} on {[len(prompt) for prompt in prompts]} tokens:")
    seconds = in_turns(peers | own, options.rounds)
    for peer, name in itertools.product(peers, own):
        print(f"{name} against {peer}: {seconds[peer] / seconds[name]:.2f}x")
    cost = statistics.median(recording[1::2])
    print(f"Recording the alignment adds {cost:.3f} s, {cost / seconds['headwise']:.1%} of a step")


if __name__ == "__main__":
    main()
