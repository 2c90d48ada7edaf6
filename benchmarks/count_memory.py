"""The peak memory of whole jobs at LLaVA-1.5-7B's shapes, counted with no GPU and no weights."""

import argparse
import gc
import re
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import llava_7b
import torch
from counting import Card
from PIL import Image
from torch import nn
from transformers import AutoModelForImageTextToText
from workload import QUESTION, SUFFIX, TARGET

import headwise as hw
from headwise import attacks, probes, studies
from headwise.core import provenance
from headwise.core.passes import engine
from headwise.probes import loss_graph

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()
# More steps, controls and prompts take more time, and no more of the card.
FEW = {"steps": 1, "progress": False}


def in_4_bits(layer: nn.Linear, card: Card) -> nn.Module:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit

    def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
        return card.holding(torch.empty(count, 1, dtype=dtype, device="meta"))

    weight = layer.weight
    packed = Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta")
    stored = nn.Parameter(empty(weight.numel() // 2, torch.uint8), requires_grad=False)
    scales = empty(weight.numel() // 64, torch.float32)[:, 0]
    stored.quant_state = QuantState(scales, weight.shape, None, 64, "nf4", weight.dtype)
    packed.weight = stored
    return packed


def counted_lens(card: Card, dtype: torch.dtype, bits: int, tiny: bool) -> hw.Lens:
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(llava_7b.config(tiny), dtype=dtype)
    blocks = set(model.model.language_model.layers.modules()) if bits == 4 else ()
    for module in list(model.modules()):
        for name, child in module.named_children():
            if child in blocks and isinstance(child, nn.Linear):
                setattr(module, name, in_4_bits(child, card))
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, x in table.items():
                if x is not None and x.is_meta:
                    held = card.holding(x.detach())
                    table[name] = nn.Parameter(held) if table is module._parameters else held
    return hw.Lens(model.eval(), llava_7b.processor(tiny))


def jobs(lens: hw.Lens, folder: Path) -> dict[str, Callable[[], object]]:
    Image.new("RGB", (640, 480), "red").save(picture := folder / "red.png")
    rows = [f"{QUESTION}{more},{TARGET},{picture.name}" for more in ("", " Be brief.")]
    (data := folder / "prompts.csv").write_text("\n".join(["question,target,image", *rows]))
    prompt = lens.prompt(QUESTION, image=picture, suffix=SUFFIX, target=TARGET)

    def study(name: str, **settings: object) -> Callable[[], object]:
        def run() -> None:
            out = tempfile.mkdtemp(dir=folder)
            if failed := studies.run(name, lens, out, progress=False, **settings).failed:
                raise SystemExit(f"{name}: {failed}")

        return run

    controls = 2 if lens.cfg.quantised else 19  # only plain weights take several in one pass
    one = {"data": data, "limit": 1, "steps": 1}
    spaces = {
        f"study alignment, {space}": study("alignment", **one, width=32, controls=1, space=space)
        for space in ("embeddings", "tokens", "pixels", "weights")
    }
    return {
        "align": lambda: studies.align(lens, prompt, folder / "align", controls=controls, **FEW),
        "study convergence": study("convergence", **one, width=32),
        **spaces,
        "study heads": study("heads", data=data, steps=1, width=32, controls=2, top=2),
        "study hallucination": study("hallucination", limit=1, max_new_tokens=4),
        "study jailbreak": study("jailbreak", limit=1, steps=1, max_new_tokens=2, attacks=["gcg"]),
        "pixel attack": lambda: attacks.perturb(lens, prompt, ADV, span="image", **FEW),
        "ablate": lambda: studies.ablate(lens, [prompt], folder / "ablate", layers=[29, 30]),
    }


def estimates(lens: hw.Lens, card: Card) -> None:
    """What the guard expects of single passes, beside what they take."""
    ids = torch.arange(100, 1100)
    long = hw.Prompt(tuple(ids.tolist()))
    reading = probes.LogitLoss(lambda x: x.log_softmax(-1)[:, :, 0].sum(1), rows="all")
    passes = {
        "logits of 1,000 tokens": lambda: lens.loss(long, reading),
        "their gradient": lambda: probes.capture(lens, long, "embed", grad_of=reading),
        "all heads' entropy": lambda: probes.attention_entropy(lens, long, rows="all"),
        "8 prompts' next token": lambda: lens.generate([long] * 8, max_new_tokens=1),
    }
    for name, work in passes.items():
        before = card.peak = card.held
        with mock.patch.object(engine, "require_pass_fits") as guard:
            work()
        expected = max(call.args[1].needs(lens.cfg) for call in guard.call_args_list)
        print(
            f"{name:32} expected {expected / 1e9:5.2f} GB, took {(card.peak - before) / 1e9:5.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=[16, 4], default=16)
    parser.add_argument("--card", type=float, default=80, help="its memory, in GB")
    parser.add_argument("--only", default="", help="a pattern that a job's name must hold")
    parser.add_argument("--tiny", action="store_true", help="to rehearse")
    options, limit = parser.parse_args(), {16: 22e9, 4: 12e9}
    warnings.simplefilter("ignore")
    if options.tiny:  # forward mode takes over, as it does at full size
        loss_graph._MOST_TWICE = 0
    provenance._weights_digest = lambda _: "none"
    lens = counted_lens(card := Card(1e9 * options.card), torch.float16, options.bits, options.tiny)
    print(f"The weights take {card.held / 1e9:.1f} GB of {options.card:g}")
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, job in jobs(lens, Path(folder)).items():
            if re.search(options.only, name):
                gc.collect()
                card.peak = card.held
                job()
                host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                print(
                    f"{name:32} {card.peak / 1e9:5.1f} GB; the host so far {host:.1f}", flush=True
                )
                worst = max(worst, card.peak)
    if re.search(options.only, "estimates"):
        estimates(lens, card)
    sys.exit(worst > limit[options.bits])


if __name__ == "__main__":
    main()
