"""What a Lens costs against the stock model: a forward pass, a capture, and generation."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from workload import DEVICE, QUESTION, SMOLLM, in_turns, load_model, timed

import headwise as hw
from headwise import probes


def compare(title: str, rounds: int, **jobs: Callable[[], object]) -> None:
    print(title)
    for job in jobs.values():
        job()
    stock, *ours = in_turns(
        {name: partial(timed, job) for name, job in jobs.items()}, rounds
    ).values()
    print("  against stock:", ", ".join(f"{seconds / stock:.2f}x" for seconds in ours))


@torch.no_grad()
def measure(name: str, rounds: int) -> None:
    model, tokenizer = load_model(name)
    lens = hw.Lens(model, tokenizer)
    ids = torch.randint(1000, 9000, (1, 1024), generator=torch.Generator().manual_seed(0)).to(
        DEVICE
    )
    long = hw.Prompt(tuple(ids[0].tolist()))

    def capture(onednn: bool) -> None:
        torch.backends.mkldnn.enabled = onednn
        probes.capture(lens, long, rows=-1)
        torch.backends.mkldnn.enabled = True

    compare(
        f"{name}, 1,024 tokens",
        rounds,
        stock=lambda: model(ids, use_cache=False),
        lens=lambda: lens(ids),
        last_rows=partial(capture, True),
        last_rows_on_default_products=partial(capture, False),
    )
    short = ids[:, :16]
    compare(
        f"{name}, 16 tokens",
        8 * rounds,
        stock=lambda: model(short, use_cache=False),
        lens=lambda: lens(short),
    )
    prompt = lens.prompt(f"Write a long story that answers this. {QUESTION}")
    count = len(lens.generate(prompt, max_new_tokens=48).ids)
    compare(
        f"{name}, generating {count} tokens",
        rounds,
        stock=lambda: model.generate(
            prompt.ids[None].to(DEVICE), max_new_tokens=count, do_sample=False, pad_token_id=0
        ),
        lens=lambda: lens.generate(prompt, max_new_tokens=count),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMOLLM, "openai-community/gpt2"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.rounds)


if __name__ == "__main__":
    main()
