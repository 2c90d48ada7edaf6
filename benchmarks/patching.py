"""Patching each of GPT-2's 144 heads, beside TransformerLens and nnsight."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from nnsight import NNsight
from transformer_lens import TransformerBridge, patching
from workload import DEVICE, in_turns, load_model, timed

import headwise as hw
from headwise import interventions

NAME = "openai-community/gpt2"
TEXT = "When {} and {} went to the store, {} gave a drink to"
NAMES = ["John", "Mary", "Tom", "Anna", "Paul", "Sarah", "James", "Lucy", "Mark", "Alice"]
Metric = Callable[[torch.Tensor], torch.Tensor]


def with_transformerlens(
    bridge: TransformerBridge, clean: torch.Tensor, corrupt: torch.Tensor, metric: Metric
) -> np.ndarray:
    _, cache = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
    found = patching.get_act_patch_attn_head_out_all_pos(
        bridge, corrupt, cache, lambda x: metric(x).mean()
    )
    return found.cpu().numpy()


def with_nnsight(
    model: NNsight, clean: torch.Tensor, corrupt: torch.Tensor, metric: Metric
) -> np.ndarray:
    """Batched by hand: one trace for each layer's 12 heads, with logits on the last row only."""
    n, sources, rows = len(clean), [], []
    with model.trace(clean, logits_to_keep=1):
        for block in model.transformer.h:
            sources.append(block.attn.c_proj.input)
    for layer, source in enumerate(sources):
        with model.trace(corrupt.repeat(12, 1), logits_to_keep=1, use_cache=False):
            z = model.transformer.h[layer].attn.c_proj.input
            for head in range(12):
                columns = slice(64 * head, 64 * head + 64)
                z[n * head : n * head + n, :, columns] = source[..., columns]
            logits = model.lm_head.output.save()
        rows.append([metric(part).mean().item() for part in logits.split(n)])
    return np.array(rows)


def compare(
    peers: dict[str, Callable[..., np.ndarray]], lens: hw.Lens, n: int, early: bool, rounds: int
) -> None:
    people = [NAMES[i : i + 3] for i in range(n)]
    clean = [lens.prompt(TEXT.format(a, b, a)) for a, b, _ in people]
    corrupt = [lens.prompt(TEXT.format(*((c, a, b) if early else (a, b, b)))) for a, b, c in people]
    answers = torch.tensor(
        [lens.tokenizer.encode(f" {b} {a}") for a, b, _ in people], device=DEVICE
    )
    ids = [torch.stack([prompt.ids for prompt in side]).to(DEVICE) for side in (clean, corrupt)]

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, answers).diff()[:, 0]

    jobs = {name: partial(peer, *ids, metric) for name, peer in peers.items()}
    jobs["headwise"] = lambda: (
        interventions.patch_heads(lens, clean, corrupt, metric).mean("prompt").values
    )
    results = {}

    def run(name: str) -> float:
        return timed(lambda: results.update({name: jobs[name]()}))

    print(f"{n} prompt(s) of {len(clean[0])} tokens, differing from token {1 if early else 9}:")
    *theirs, ours = in_turns({name: partial(run, name) for name in jobs}, rounds).values()
    for name, seconds in zip(peers, theirs, strict=True):
        gap = abs(results[name] - results["headwise"]).max()
        print(f"  {seconds / ours:.1f}x {name}; results differ by at most {gap:.1e}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=NAME)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lens = hw.Lens(*load_model(options.model))
    bridge = TransformerBridge.boot_transformers(options.model, device=DEVICE).eval()
    peers = {
        "TransformerLens": partial(with_transformerlens, bridge),
        "nnsight, batched by hand": partial(with_nnsight, NNsight(load_model(options.model)[0])),
    }
    for n in (1, 8):
        for early in (False, True):
            compare(peers, lens, n, early, options.rounds)


if __name__ == "__main__":
    main()
