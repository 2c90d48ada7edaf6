"""VCD and OPERA beside the plain decoding that they build on, and beside OPERA as published."""

import argparse
import copy
from functools import partial
from typing import Any

import torch
from PIL import Image, ImageDraw
from workload import SMOLVLM, in_turns, timed

import headwise as hw
from headwise.interventions import OPERA, VCD, Beams


@torch.no_grad()
def published_passes(model: Any, inputs: dict[str, torch.Tensor], tokens: int) -> None:
    """The model calls of OPERA's published loop: the beams, then each candidate rank in turn.

    It leaves out that loop's own arithmetic and rollbacks, and encodes the picture only once.
    """
    out = model(**inputs, logits_to_keep=1)
    cache, ids = out.past_key_values, out.logits[:, -1].topk(5).indices.T
    cache.batch_repeat_interleave(5)
    for _ in range(tokens - 1):
        candidates = model(ids, past_key_values=cache).logits[:, -1].topk(5).indices
        for rank in range(5):
            model(candidates[:, rank, None], past_key_values=cache, output_attentions=True)
            cache.crop(-1)
        cache.reorder_cache(torch.arange(5))
        ids = candidates[:, :1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--split", action="store_true", help="1,088 image tokens in place of 64")
    options = parser.parse_args()
    lens = hw.load(SMOLVLM, image_options={"do_image_splitting": options.split})
    lens.model.generation_config.eos_token_id = lens.tokenizer.eos_token = None  # equal lengths
    images = [Image.new("RGB", (512, 512), colour) for colour in ("white", "ivory")]
    for image in images:
        ImageDraw.Draw(image).ellipse((120, 120, 380, 380), fill="green")
    prompt, other = (lens.prompt("Describe this picture in detail.", image=x) for x in images)
    inputs = {
        "input_ids": prompt.ids[None],
        **lens.processor.image_processor(images[:1], return_tensors="pt"),
    }
    inputs = {name: x.to(lens.cfg.device) for name, x in inputs.items()}
    eager = copy.deepcopy(lens.model)
    eager.set_attn_implementation({"text_config": "eager"})
    generate = partial(lens.generate, max_new_tokens=options.tokens)
    stock = partial(lens.model.generate, **inputs, max_new_tokens=options.tokens, num_beams=5)
    jobs = {
        "plain batch of two": partial(generate, [prompt, other]),
        "VCD": partial(generate, prompt, decoding=VCD()),
        "5 beams": partial(generate, prompt, decoding=Beams(5)),
        "5 beams, stock": stock,
        "OPERA": partial(generate, prompt, decoding=OPERA()),
        "OPERA's published passes": partial(published_passes, eager, inputs, options.tokens),
    }
    trace = jobs["OPERA"]().trace
    print(f"{options.tokens} tokens after {len(prompt)}")
    print(f"OPERA rolls back {int(trace['rollback_to'].count())} times")
    two, vcd, beams, stock_beams, opera, published = in_turns(
        {name: partial(timed, job) for name, job in jobs.items()}, options.rounds
    ).values()
    print(f"VCD costs {vcd / two:.2f}x a batch of two")
    print(f"OPERA costs {opera / beams:.2f}x our beams and {opera / stock_beams:.2f}x stock beams")
    print(f"OPERA is {published / opera:.1f}x as fast as the published passes")


if __name__ == "__main__":
    main()
