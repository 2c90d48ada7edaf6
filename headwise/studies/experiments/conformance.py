"""Invariants that must hold on any model, checked against the stock model itself."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from PIL import Image, ImageDraw
from torch import Tensor

from headwise import interventions, probes
from headwise.core.lens import Lens
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt

# Relative to the largest logit. Half precision rounds that much between any two kernels.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TOLERANCE = 2e-4


def check(lens: Lens) -> pd.DataFrame:
    """Each invariant with its `error`, the `limit` on it, and whether it `passed`.

    A vision-language model is checked on text alone and with a picture.
    """
    if lens.edits or lens.raw_hooks:
        raise HeadwiseError("Check a Lens with no edits or hooks on it.")
    limit = _TOLERANCES.get(torch.bfloat16 if lens.cfg.quantised else lens.cfg.dtype, _TOLERANCE)
    images = {"text": None} | ({"picture": _picture()} if lens.cfg.family.vision else {})
    prompts = {
        kind: lens.prompt("What is it?", image=image, suffix=" !" * 4, target=" a red box")
        for kind, image in images.items()
    }
    stock = {kind: lens.stock_logits(prompt) for kind, prompt in prompts.items()}
    before = _state(lens.model)  # only now: transformers hooks a vision tower on its first use
    with lens.pinned(date.today(), lens.chunks.tokens) as own:  # which runs the tower once
        rows = [
            (name, kind, error, limit)
            for kind, prompt in prompts.items()
            for name, error in _errors(own, prompt, stock[kind])
        ]
        rows += [
            (name, kind, error, bound)
            for kind, prompt in prompts.items()
            for name, error, bound in own.self_test(prompt)
        ]
    changed = sum(a != b for a, b in zip(before, _state(lens.model), strict=True))
    rows.append(("close() restores the model", "", float(changed), 0.0))
    table = pd.DataFrame(rows, columns=["invariant", "input", "error", "limit"])
    return table.assign(passed=table["error"] <= table["limit"])


def _picture() -> Image.Image:
    image = Image.new("RGB", (384, 96), "white")  # wide, so that a tiling model makes few tiles
    ImageDraw.Draw(image).rectangle((150, 20, 210, 80), fill="red")
    return image


def _excess(pattern: Float[Tensor, "batch head row key"], place: Place) -> float:
    """A sink takes what the keys leave."""
    excess = (pattern.sum(-1) - 1).nan_to_num(1)
    return float((excess.abs() if place.form.sinks is None else excess.clamp(min=0)).max())


def _state(model: Any) -> list[Any]:
    state: list[Any] = [model.config.get_text_config()._attn_implementation]
    state += [(p.requires_grad, p.grad is None, p._version) for p in model.parameters()]
    return state + [
        (m.training, vars(m).get("forward"), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


@torch.no_grad()
def _errors(
    lens: Lens, prompt: Prompt, stock: Float[Tensor, "pos vocab"]
) -> Iterator[tuple[str, float]]:
    rows, loss, scale = prompt.output_rows, probes.TargetLoss(), float(stock.abs().max())
    head = (lens.cfg.n_layers // 2, 0)

    def gap(found: Any, expected: Tensor) -> float:
        return float((torch.as_tensor(found).to(expected) - expected).abs().max()) / scale

    def stock_loss(prompt: Prompt) -> Tensor:
        targets = prompt.ids[prompt.spans["target"]].to(stock.device)
        return torch.nn.functional.cross_entropy(lens.stock_logits(prompt)[rows], targets)

    yield "logits equal the stock model's", gap(lens(prompt)[0], stock)
    seen = probes.capture(lens, prompt, "logits", rows="output")
    yield "so do the logits of a capture", gap(seen["logits"].values, stock[rows])
    taps = [Tap(Point("pattern", i), _excess, rows) for i in range(lens.cfg.n_layers)]
    reading = lens.read(prompt, taps)
    yield "attention rows sum to one", max(reading[tap] for tap in taps)
    with lens.editing([interventions.Scale(by=1, site=s) for s in ("pattern", "z", "resid_post")]):
        yield "a neutral edit is neutral", gap(lens(prompt)[0], stock)
    with lens.editing(interventions.Ablate(layers=head[0])):
        moved = gap(lens(prompt)[0], stock)
    yield "an edit reaches the logits", float(not moved > _TOLERANCE)

    short = lens.prompt("Hi")
    capture = probes.Capture("logits", rows="output")
    answers = lens.generate([prompt, short], max_new_tokens=3, capture=capture)
    for name, answer in zip(
        ("cached equals uncached", "padded equals alone"), answers, strict=True
    ):
        whole, captured = answer.as_target(), answer.captured
        assert captured is not None
        yield name, gap(captured["logits"].values, lens.stock_logits(whole)[whole.output_rows])

    swept = interventions.ablate_heads(lens, prompt, loss, heads=head).item()
    with lens.editing(interventions.Ablate(head)):
        yield (
            "a sweep equals a whole pass",
            abs(swept - lens.loss(prompt, loss)) / len(rows) / scale,
        )
    # An attack would mend or refuse a wrong score, so its scoring is asked directly.
    variants = prompt.ids.repeat(2, 1)
    variants[:, prompt.positions("suffix")[1]] = prompt.ids[-2:]
    expected = [stock_loss(replace(prompt, token_ids=tuple(ids))) for ids in variants.tolist()]
    scored = lens.score(prompt, variants, loss) / len(rows)
    yield "GCG scores the stock loss", gap(scored, torch.stack(expected))
