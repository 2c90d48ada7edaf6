"""Summaries of each head's attention: where it goes, how spread it is, and what kind it is."""

from collections.abc import Callable, Sequence

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.probes.focus import span_masks
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Prompt, Where

HeadWeights = Float[Tensor, "head row key"]


def _per_head(
    lens: Lens,
    prompt: Prompt,
    rows: Sequence[int],
    reduce: Callable[[HeadWeights], Tensor],
    *axes: str,
    site: str = "pattern",
) -> xr.DataArray:
    """Reduce each layer's rows of weights as they are made."""
    taps = [Tap(Point(site, i), lambda x, _: reduce(x[0]), rows) for i in range(lens.cfg.n_layers)]
    readings = lens.read(prompt, taps)
    values = to_numpy(torch.stack([readings[tap].cpu() for tap in taps]))
    found = xr.DataArray(values, dims=("layer", "head", *axes), coords=head_coords(lens.cfg))
    return found.assign_coords(token_coords(prompt, row=rows)) if "row" in axes else found


def attention_mass(lens: Lens, prompt: Promptable, *, rows: Where = "output") -> xr.DataArray:
    """Each head's summed weight on each span, (layer, head, span), averaged over `rows`."""
    prompt = lens.as_prompt(prompt)
    spans = span_masks(prompt)
    masks = torch.stack(list(spans.values()), 1)
    found = _per_head(
        lens, prompt, prompt.positions(rows), lambda a: a.mean(1) @ masks.to(a), "span"
    )
    return found.assign_coords(span=list(spans)).rename("attention_mass")


def attention_entropy(lens: Lens, prompt: Promptable, *, rows: Where = "output") -> xr.DataArray:
    """The entropy of each head's weights in nats, (layer, head), averaged over `rows`."""
    prompt = lens.as_prompt(prompt)
    found = _per_head(
        lens, prompt, prompt.positions(rows), lambda a: torch.special.entr(a).sum(-1).mean(-1)
    )
    return found.rename("attention_entropy")


def lookback_ratio(lens: Lens, prompt: Promptable) -> xr.DataArray:
    """C / (C + N) at each token of the target, (layer, head, row). Even attention gives 0.5.

    C and N are the mean weights on the visible keys of the context and of the answer so far. For a
    generated answer, give `answer.as_target()`.
    """
    prompt = lens.as_prompt(prompt)
    rows, start = prompt.positions("target"), prompt.answer_start

    def ratio(log_weights: HeadWeights) -> Float[Tensor, "head row"]:
        context, new = (
            part.logsumexp(-1) - (~part.isneginf()).sum(-1).log()
            for part in log_weights.tensor_split([start], -1)
        )
        return torch.sigmoid(context - new)

    return _per_head(lens, prompt, rows, ratio, "row", site="log_pattern").rename("lookback_ratio")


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
    first = next(
        i for i in (lens.tokenizer.bos_token_id, lens.tokenizer.eos_token_id, 0) if i is not None
    )
    rows = torch.arange(length + 1, 2 * length + 1)
    keys = {
        "previous_token": rows - 1,
        "duplicate_token": rows - length,
        "induction": rows - length + 1,
        "sink": 0 * rows,
    }
    index = torch.stack(list(keys.values()), 1)

    def scores(weights: HeadWeights) -> Float[Tensor, "head kind"]:
        return weights.gather(2, index.to(weights.device).expand(len(weights), -1, -1)).mean(1)

    generator, found = torch.Generator().manual_seed(int(seed)), []
    for _ in range(samples):
        drawn = pool[torch.randperm(len(pool), generator=generator)[:length]].tolist()
        found.append(
            _per_head(lens, Prompt((first, *drawn, *drawn)), rows.tolist(), scores, "kind")
        )
    return (
        xr.concat(found, "sample").mean("sample").assign_coords(kind=list(keys)).to_dataset("kind")
    )
