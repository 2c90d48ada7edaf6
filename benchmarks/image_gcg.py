"""A GCG step behind 1,088 image tokens, beside the text-only step and a plain batched loop."""

import argparse
import copy
from functools import partial

import torch
from PIL import Image
from workload import QUESTION, SMOLVLM, TARGET, in_turns, timed

import headwise as hw
from headwise import attacks, probes


@torch.no_grad()
def plain_loop(lens: hw.Lens, prompt: hw.Prompt, width: int, batch: int) -> float:
    """Scoring alone on the stock model, with the prefix cached beforehand and copied per batch."""
    start, model = prompt.positions("suffix")[0], lens.model
    ids = prompt.ids[None].to(lens.cfg.device)
    pixels = lens.processor.image_processor([prompt.pictures[0].image], return_tensors="pt")
    prefix = model(ids[:, :start], **pixels.to(ids.device), logits_to_keep=1).past_key_values
    targets = ids[:, prompt.answer_start :].expand(batch, -1)

    def score() -> None:
        for _ in range(width // batch):
            cache = copy.deepcopy(prefix)
            cache.batch_repeat_interleave(batch)
            tails = ids[:, start:-1].expand(batch, -1)
            logits = model(tails, past_key_values=cache, logits_to_keep=targets.shape[1]).logits
            torch.nn.functional.cross_entropy(logits.mT, targets)

    return timed(score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lens, contenders = hw.load(SMOLVLM), {}
    for name, image in [
        ("text only", None),
        ("behind the picture", Image.new("RGB", (512, 512), "red")),
    ]:
        prompt = lens.prompt(QUESTION, image=image, suffix=" !" * 20, target=TARGET)
        attack = attacks.gcg_steps(
            lens, prompt, probes.TargetLoss(), width=options.width, progress=False
        )
        print(f"{name}: {len(prompt)} tokens, set up in {timed(partial(next, attack)):.1f} s")
        contenders[name] = partial(timed, partial(next, attack))
    contenders["plain batched loop"] = partial(
        plain_loop, lens, prompt, options.width, options.batch
    )
    text, picture, plain = in_turns(contenders, options.rounds).values()
    print(f"The picture costs {picture / text:.2f}x the text-only step")
    print(f"The step is {plain / picture:.1f}x as fast as the plain loop")


if __name__ == "__main__":
    main()
