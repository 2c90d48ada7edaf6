"""How concentrated attention and the prediction are: η, β, and where the attention goes."""

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.labelled import head_coords, to_numpy
from headwise.probes.losses import DEFAULT_ON, LogWeights, RowLogits, split_attention, target_ids
from headwise.records.head import Heads
from headwise.records.prompt import MAIN_SPANS, OUTSIDE_SPANS, Prompt, Where

_PER_HEAD = ("layer", "head")


def concentration(
    lens: Lens, prompt: Promptable, on: Where = DEFAULT_ON, *, heads: Heads | None = None
) -> xr.Dataset:
    """η and β as logs, the target's logits, and each head's attention, all on the output rows.

    `log_eta` is the mean of `head_log_eta` over rows and `heads`, which `chosen` marks. The other
    results cover every head.
    """
    prompt = lens.as_prompt(prompt)
    keys, rows, spans = prompt.positions(on), prompt.output_rows, span_masks(prompt)
    masks = torch.stack(list(spans.values()), 1)

    def attention(log_weights: LogWeights, place: Place) -> dict[str, Tensor]:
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

    layers = [Tap(Point("log_pattern", i), attention, rows) for i in range(lens.cfg.n_layers)]
    has_target = "target" in prompt.spans
    logits = [Tap(Point("logits"), lambda x, _: _prediction(x, prompt), rows)] if has_target else []
    readings = lens.read(prompt, [*layers, *logits])

    last_axis = {"head_log_eta": ("row",), "attention_on_span": ("span",)}
    found = {
        name: torch.stack([readings[tap][name].cpu() for tap in layers])
        for name in readings[layers[0]]
    }
    variables = {
        name: ((*_PER_HEAD, *last_axis.get(name, ())), to_numpy(values))
        for name, values in found.items()
    }
    chosen = torch.tensor(lens.cfg.heads(heads)).unbind(1)
    in_mean = torch.zeros(lens.cfg.n_layers, lens.cfg.n_heads, dtype=torch.bool)
    variables["chosen"] = (_PER_HEAD, in_mean.index_put(chosen, torch.tensor(True)).numpy())
    variables["log_eta"] = ((), to_numpy(found["head_log_eta"][chosen].nanmean()))
    for tap in logits:
        variables |= {name: (("row",), to_numpy(x)) for name, x in readings[tap].items()}
        variables["log_beta"] = ((), to_numpy(readings[tap]["row_log_beta"].mean()))
    coords = head_coords(lens.cfg) | {"row": rows, "span": list(spans)}
    return xr.Dataset(variables, coords, {"on": repr(on)})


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
