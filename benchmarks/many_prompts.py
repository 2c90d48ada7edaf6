"""Capturing one head of GPT-2 over many lines: time beside TransformerLens, and peak memory."""

import argparse
import random
import resource
from functools import partial

import numpy as np
import torch
from transformer_lens import TransformerBridge
from workload import DEVICE, fresh_prompts, in_turns, load_model, timed

import headwise as hw
from headwise import probes

NAME, LAYER, HEAD, BATCH = "openai-community/gpt2", 5, 5, 64
HOOK = f"blocks.{LAYER}.attn.hook_z"


def lines(count: int) -> list[str]:
    """One to three sentences each."""
    draw, sentences = random.Random(0), [text for pair in fresh_prompts(50) for text in pair]
    return [" ".join(draw.sample(sentences, draw.randint(1, 3))) for _ in range(count)]


def ours(lens: hw.Lens, texts: list[str]) -> np.ndarray:
    found = probes.capture(lens, texts, "z", heads=(LAYER, HEAD), rows=-1, progress=False)
    return found["z"].squeeze().values


@torch.no_grad()
def theirs(bridge: TransformerBridge, texts: list[str]) -> np.ndarray:
    """At its best: sorted by length, in batches, with one hook and no later layer."""
    ids = bridge.tokenizer(texts, add_special_tokens=False)["input_ids"]
    found = np.empty((len(texts), bridge.cfg.d_head), np.float32)
    for some in np.array_split(np.argsort(list(map(len, ids))), -(-len(ids) // BATCH)):
        batch = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[i]) for i in some], True)
        _, cache = bridge.run_with_cache(
            batch.to(DEVICE), names_filter=HOOK, stop_at_layer=LAYER + 1
        )
        found[some] = cache[HOOK][range(len(some)), [len(ids[i]) - 1 for i in some], HEAD].cpu()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    options, lens = parser.parse_args(), hw.Lens(*load_model(NAME))
    for count in (options.lines, 10 * options.lines):
        seconds = timed(partial(ours, lens, lines(count)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"{count:,} lines: {seconds:.1f} s, and a peak of {peak:,.0f} MB", flush=True)

    bridge, texts = (
        TransformerBridge.boot_transformers(NAME, device=DEVICE).eval(),
        lines(options.lines),
    )
    gap = abs(ours(lens, texts[:100]) - theirs(bridge, texts[:100])).max()

    def on_stock_products() -> None:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            ours(lens, texts)

    jobs = {
        "TransformerLens": partial(theirs, bridge, texts),
        "headwise": partial(ours, lens, texts),
        "headwise on PyTorch's own products": on_stock_products,
    }
    slow, *own = in_turns(
        {n: partial(timed, job) for n, job in jobs.items()}, options.rounds
    ).values()
    print(f"  {slow / own[0]:.2f}x and {slow / own[1]:.2f}x; results differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
