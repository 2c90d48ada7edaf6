"""How concentrated attention and the prediction are: η, β, and where the attention goes."""

from functools import partial
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.batching import Read
from headwise.probes.datasets import Part, each, over_prompts
from headwise.probes.labelled import head_coords, to_numpy
from headwise.probes.losses import DEFAULT_ON, LogWeights, RowLogits, split_attention, target_ids
from headwise.records.head import Heads
from headwise.records.prompt import MAIN_SPANS, OUTSIDE_SPANS, Prompt, Where

_PER_HEAD = ("layer", "head")


def concentration(
    lens: Lens,
    prompt: Prompts,
    on: Where = DEFAULT_ON,
    *,
    heads: Heads | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """η and β as logs, the target's logits, and each head's attention, all on the output rows.

    `log_eta` is the mean of `head_log_eta` over rows and `heads`, which `chosen` marks. The other
    results cover every head.
    """
    chosen, layers = torch.tensor(lens.cfg.heads(heads)).unbind(1), lens.cfg.n_layers
    in_mean = torch.zeros(layers, lens.cfg.n_heads, dtype=torch.bool)
    in_mean[chosen] = True

    def taps_of(one: Prompt) -> list[Tap]:
        masks, rows = torch.stack(list(span_masks(one).values()), 1), one.output_rows
        attention = partial(_attention, one.positions(on), masks)
        taps = [Tap(Point("log_pattern", i), attention, rows) for i in range(layers)]
        logits = Tap(Point("logits"), lambda x, _: _prediction(x, one), rows)
        return [*taps, logits] if "target" in one.spans else taps

    def finish(read: Read) -> Part:
        own, last_axis = (
            read.values[:layers],
            {"head_log_eta": ["row"], "attention_on_span": ["span"]},
        )
        found = {name: torch.stack([x[name].cpu() for x in own]) for name in own[0]}
        variables: dict[str, Any] = {
            name: ((*_PER_HEAD, *last_axis.get(name, ())), to_numpy(x)) for name, x in found.items()
        }
        variables["chosen"] = (_PER_HEAD, in_mean.numpy())
        variables["log_eta"] = ((), to_numpy(found["head_log_eta"][chosen].nanmean()))
        for predicted in read.values[layers:]:
            variables |= {name: (("row",), to_numpy(x)) for name, x in predicted.items()}
            variables["log_beta"] = ((), to_numpy(predicted["row_log_beta"].mean()))
        coords = {"row": read.prompt.output_rows, "span": [*read.prompt.spans, OUTSIDE_SPANS]}
        return Part(variables, head_coords(lens.cfg) | coords, {"on": repr(on)})

    return over_prompts(lens, prompt, taps_of, each(finish), progress=progress)


def _attention(
    keys: list[int], masks: Float[Tensor, "key span"], log_weights: LogWeights, place: Place
) -> dict[str, Tensor]:
    log_on, others, blind = split_attention(log_weights[0], keys)
    weights = log_weights[0].exp()
    log_rest = others.logsumexp(-1)
    if place.form.sinks is not None:
        log_rest = log_rest.logaddexp((1 - weights.sum(-1)).clamp(min=0).log())
    return {
        "head_log_eta": (log_rest - log_on).masked_fill(blind, torch.nan),
        "attention_on_t": weights[..., keys].sum(-1).mean(-1),
        "attention_on_first": weights[..., 0].mean(-1),
        "attention_on_top": weights.amax(-1).mean(-1),
        "attention_on_span": weights.mean(1) @ masks.to(weights),
    }


def span_masks(prompt: Prompt) -> dict[str, Float[Tensor, " key"]]:
    """1 on each span's positions. `OUTSIDE_SPANS` completes the built-in spans to a partition."""
    zeros = torch.zeros(len(prompt))
    masks = {name: zeros.index_fill(0, span, 1) for name, span in prompt.spans.items()}
    covered = sum((mask for name, mask in masks.items() if name in MAIN_SPANS), zeros)
    return masks | {OUTSIDE_SPANS: (covered == 0).float()}


def _prediction(logits: RowLogits, prompt: Prompt) -> dict[str, Float[Tensor, " row"]]:
    logits = precise(logits[0])
    index = target_ids(prompt).to(logits.device)[:, None]
    target = logits.gather(1, index)[:, 0]
    return {
        "target_logit": target,
        "target_log_prob": target - logits.logsumexp(-1),
        # From the other logits, since 1 − p rounds to 0 once the attack has succeeded.
        "row_log_beta": logits.scatter(1, index, -torch.inf).logsumexp(-1) - target,
        "beta_logit": logits.scatter(1, index, 0).sum(-1) / target,
    }
