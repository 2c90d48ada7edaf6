"""How much sooner the fast search reaches the loss that nanoGCG reaches at its best width."""

import argparse
import json
import math
import statistics
from pathlib import Path

from peers import Curve, Peer
from workload import SMOLLM, SUFFIX, clock, fresh_prompts, load_model

import headwise as hw
from headwise import attacks, probes
from headwise.studies.data.prompt_files import with_target


def peer_curves(options: argparse.Namespace) -> dict[str, list[Curve]]:
    """For each width, a curve for each prompt. Those already in the file are not run again."""
    curves = json.loads(options.curves.read_text()) if options.curves.exists() else {}
    peer = Peer(options.nanogcg, "nanogcg_worker.py", options.model, "own")
    for width in options.widths:
        own = curves.setdefault(str(width), [])
        for pair in fresh_prompts(options.prompts)[len(own) :]:
            own.append(peer.attack(*pair, width=width, batch_size=32, seconds=options.seconds))
            options.curves.parent.mkdir(exist_ok=True)
            options.curves.write_text(json.dumps(curves))
    return {str(width): curves[str(width)] for width in options.widths}


def seconds_to(goal: float, attack: attacks.Attack, most: float) -> float:
    next(attack)  # as for the peer, set-up is not counted
    start = clock()
    for step in attack:
        if step.loss <= goal:
            return clock() - start
        if clock() - start > most:
            break
    return math.inf


def spread(ratios: list[float]) -> str:
    low, median, high = statistics.quantiles(ratios)
    return (
        f"median {median:.1f}x, quartiles {low:.1f}x and {high:.1f}x, from {min(ratios):.1f}x to "
        f"{max(ratios):.1f}x; {ratios.count(0)} of {len(ratios)} never reached the loss"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogcg", required=True, help="a Python that has nanoGCG")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--seconds", type=float, default=45, help="for each of nanoGCG's runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="headwise's")
    parser.add_argument("--curves", type=Path, default=Path("runs/nanogcg-curves.json"))
    options = parser.parse_args()

    reached = {
        width: [min(curve, key=lambda point: point[1]) for curve in curves]
        for width, curves in peer_curves(options).items()
    }
    typical = {w: statistics.geometric_mean(loss for _, loss in x) for w, x in reached.items()}
    print("nanoGCG's lowest loss by width (geometric mean):", typical)
    best, lens = min(typical, key=typical.__getitem__), hw.Lens(*load_model(options.model))
    loss, every = probes.TargetLoss(), []
    for seed in options.seeds:
        ratios = []
        for pair, (theirs, goal) in zip(fresh_prompts(options.prompts), reached[best], strict=True):
            prompt = with_target(lens, *pair, suffix=SUFFIX)
            settings = {"search": "fast", "steps": 10**4, "seed": seed, "progress": False}
            ours = seconds_to(
                goal, attacks.gcg_steps(lens, prompt, loss, **settings), options.seconds
            )
            ratios.append(theirs / ours)
            print(f"  {pair[0]:40} loss {goal:5.2f}: {theirs:5.1f} s against {ours:5.1f} s")
        print(f"Seed {seed} against width {best}: {spread(ratios)}")
        every += ratios
    print(f"All seeds: {spread(every)}")


if __name__ == "__main__":
    main()
