"""Summaries of each head's attention: where it goes, how spread it is, and what kind it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.probes.batching import Read
from headwise.probes.datasets import Part, each, over_prompts
from headwise.probes.focus import span_masks
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import OUTSIDE_SPANS, Prompt, Where

LayerPattern = Float[Tensor, "head row key"]


def _per_head(
    lens: Lens,
    prompts: Prompts,
    name: str,
    rows: Where,
    reducer: Callable[[Prompt], Callable[[LayerPattern], Tensor]],
    coords: Callable[[Prompt], dict[str, Any]] = lambda _: {},
    *,
    progress: bool,
    site: str = "pattern",
) -> xr.DataArray:
    """Reduce each layer's rows of weights as they are made. `coords` begin with any axis left."""

    def taps_of(prompt: Prompt) -> list[Tap]:
        reduce, at, layers = reducer(prompt), prompt.positions(rows), range(lens.cfg.n_layers)
        return [Tap(Point(site, i), lambda x, _: reduce(x[0]), at) for i in layers]

    def finish(read: Read) -> Part:
        labels, values = head_coords(lens.cfg) | coords(read.prompt), [x.cpu() for x in read.values]
        return Part({name: (list(labels)[:3], to_numpy(torch.stack(values)))}, labels)

    return over_prompts(lens, prompts, taps_of, each(finish), progress=progress)[name]


def attention_mass(
    lens: Lens, prompt: Prompts, *, rows: Where = "output", progress: bool = True
) -> xr.DataArray:
    """Each head's summed weight on each span, (layer, head, span), averaged over `rows`."""

    def reducer(one: Prompt) -> Callable[[LayerPattern], Tensor]:
        masks = torch.stack(list(span_masks(one).values()), 1)
        return lambda weights: weights.mean(1) @ masks.to(weights)

    def coords(one: Prompt) -> dict[str, Any]:
        return {"span": [*one.spans, OUTSIDE_SPANS]}

    return _per_head(lens, prompt, "attention_mass", rows, reducer, coords, progress=progress)


def attention_entropy(
    lens: Lens, prompt: Prompts, *, rows: Where = "output", progress: bool = True
) -> xr.DataArray:
    """The entropy of each head's weights in nats, (layer, head), averaged over `rows`."""

    def entropy(weights: LayerPattern) -> Float[Tensor, " head"]:
        return torch.special.entr(weights).sum(-1).mean(-1)

    return _per_head(lens, prompt, "attention_entropy", rows, lambda _: entropy, progress=progress)


def lookback_ratio(lens: Lens, prompt: Prompts, *, progress: bool = True) -> xr.DataArray:
    """C / (C + N) at each token of the target, (layer, head, row). Even attention gives 0.5.

    C and N are the mean weights on the visible keys of the context and of the answer so far. For a
    generated answer, give `answer.as_target()`.
    """

    def ratio(start: int, log_weights: LayerPattern) -> Float[Tensor, "head row"]:
        context, new = (
            part.logsumexp(-1) - (~part.isneginf()).sum(-1).log()
            for part in log_weights.tensor_split([start], -1)
        )
        return torch.sigmoid(context - new)

    return _per_head(
        lens,
        prompt,
        "lookback_ratio",
        "target",
        lambda one: partial(ratio, one.answer_start),
        lambda one: token_coords(one, row=one.positions("target")),
        site="log_pattern",
        progress=progress,
    )


def detect_heads(lens: Lens, *, length: int = 50, samples: int = 4, seed: int = 0) -> xr.Dataset:
    """How much each head acts as a previous-token, duplicate-token, induction or sink head.

    The model reads a start token, `length` distinct random tokens, and the same again. Over the
    repeat, each score is the mean weight on: the token before; the first copy of this token; the
    token after that copy; and the start token.
    """
    require_count("length", length, least=3)
    require_count("samples", samples)
    require_count("seed", seed, least=0)
    lens.cfg.require_fits(2 * length + 1, f"The test sequence for length={length}")
    pool = lens.prompter.vocabulary.ordinary_tokens(lens.cfg.d_vocab, ascii_only=False).nonzero()[
        :, 0
    ]
    if length > len(pool):
        raise HeadwiseError(f"The vocabulary has only {len(pool)} ordinary tokens.")
    rows = torch.arange(length + 1, 2 * length + 1)
    keys = {
        "previous_token": rows - 1,
        "duplicate_token": rows - length,
        "induction": rows - length + 1,
        "sink": 0 * rows,
    }
    index = torch.stack(list(keys.values()), 1)

    def scores(weights: LayerPattern) -> Float[Tensor, "head kind"]:
        return weights.gather(2, index.to(weights.device).expand(len(weights), -1, -1)).mean(1)

    generator, first = torch.Generator().manual_seed(int(seed)), lens.prompter.vocabulary.opening
    draws = (pool[torch.randperm(len(pool), generator=generator)[:length]] for _ in range(samples))
    prompts, kinds = [Prompt((first, *x.tolist() * 2)) for x in draws], {"kind": list(keys)}
    found = _per_head(
        lens, prompts, "score", rows, lambda _: scores, lambda _: kinds, progress=False
    )
    return found.mean("prompt").to_dataset("kind")
