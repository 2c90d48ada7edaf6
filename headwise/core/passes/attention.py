"""The arithmetic of attention over keys that come in segments, some shared between sequences."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from headwise.core.passes.keys_values import Segment, Segments
from headwise.core.passes.memory import room_for_results
from headwise.core.passes.taps import Form, precise

Queries = Float[Tensor, "batch head row d_head"]
Outputs = Float[Tensor, "batch row head d_head"]
Weights = Float[Tensor, "batch head row key"]
Mask = Bool[Tensor, "#batch 1 row key"]


MOST_WEIGHTS = 1 << 25
"""How many weights are formed at once, where no tap needs them together."""


def causal_mask(columns: Sequence[int], width: int, device: torch.device) -> Mask:
    return (torch.arange(width) <= torch.tensor(columns)[:, None])[None, None].to(device)


def scores_of(queries: Queries, segments: Segments, visible: Mask, form: Form) -> Weights:
    """In at least float32, since q·k overflows float16. Masked keys get -inf."""
    queries = precise(queries) * form.scale
    parts = [_grouped_product(queries, precise(segment.keys).mT) for segment in segments]
    scores = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if form.softcap is not None:
        scores = form.softcap * torch.tanh(scores / form.softcap)
    return scores.masked_fill(~visible, -torch.inf)


def softmax_of(scores: Weights, visible: Mask, form: Form, *, padded: bool) -> Weights:
    if form.sinks is not None:
        return form.with_sinks(scores).softmax(-1)[..., :-1]
    if not padded:
        return scores.softmax(-1)
    # A padding row sees no key, so its softmax and that one's gradient would be NaN.
    blind = ~visible.any(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def in_pieces(
    queries: Queries, segments: Segments, mask: Mask, form: Form, padded: bool
) -> Outputs:
    """Attention with no fused kernel, for a few rows at a time."""
    most = min(MOST_WEIGHTS, room_for_results(queries.device) // 32)  # several float32 copies
    rows = max(1, most // (queries.shape[0] * queries.shape[1] * mask.shape[-1]))
    parts = []
    for some, visible in zip(queries.split(rows, 2), mask.split(rows, 2), strict=True):
        scores = scores_of(some, segments, visible, form)
        parts.append(mix(softmax_of(scores, visible, form, padded=padded), segments))
    return torch.cat(parts, 1)


def mix(pattern: Weights, segments: Segments) -> Outputs:
    parts = pattern.split([segment.width for segment in segments], -1)
    first, *rest = (
        _grouped_product(part, segment.values.to(pattern.dtype))
        for part, segment in zip(parts, segments, strict=True)
    )
    return sum(rest, first).transpose(1, 2).to(segments[0].values.dtype)


def log_weights(scores: Weights, softmax: Weights, edited: Weights, form: Form) -> Weights:
    """The log of the weights that the layer really used."""
    exact = form.with_sinks(scores).log_softmax(-1)[..., : scores.shape[-1]]
    if edited is softmax:
        return exact
    underflowed = (edited == softmax) & (softmax < torch.finfo(softmax.dtype).tiny)
    removed = edited == 0
    logs = edited.masked_fill(underflowed | removed, 1).log().masked_fill(removed, -torch.inf)
    return torch.where(underflowed, exact, logs)


def fused(
    module: nn.Module, queries: Queries, segments: Segments, mask: Mask | None, scale: float
) -> Outputs | None:
    """Attention without forming its weights, or None where no fused kernel fits.

    A `mask` of None means plainly causal, with the queries at the last columns.
    """
    if len(segments) == 1:
        rows, width = queries.shape[2], segments[0].width
        if mask is None and 1 < rows < width:
            mask = causal_mask(range(width - rows, width), width, queries.device)
        return sdpa_attention_forward(module, queries, *segments[0], mask, scaling=scale)[0]
    if mask is not None or torch.is_grad_enabled() or segments[-1].width != queries.shape[2]:
        return None
    if len(segments) > 2 or len(segments[0].keys) > 1 or not queries.is_cpu:
        return None
    shared, own = segments
    # Softmax splits over the two sets of keys, weighted by their normalisers. The batch's queries
    # go to the shared keys as one long sequence, so those are read once and never copied.
    batch, heads, rows, d_head = queries.shape
    folded = queries.transpose(1, 2).reshape(1, batch * rows, heads, d_head).transpose(1, 2)
    far, far_normaliser = _with_normaliser(folded, shared, scale, causal=False)
    near, near_normaliser = _with_normaliser(queries, own, scale, causal=True)
    share = torch.sigmoid(far_normaliser.reshape(near_normaliser.shape) - near_normaliser)
    return near.lerp_(far.reshape(near.shape), share[..., None].to(near.dtype))


def _with_normaliser(
    queries: Queries, segment: Segment, scale: float, *, causal: bool
) -> tuple[Outputs, Float[Tensor, "batch row head"]]:
    """The CPU kernel behind scaled_dot_product_attention, which itself drops the log-sum-exp."""
    keys, values = (repeat_kv(part, queries.shape[1] // part.shape[1]) for part in segment)
    outputs, normaliser = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        queries, keys, values, is_causal=causal, scale=scale
    )
    return outputs.transpose(1, 2), normaliser.transpose(1, 2)


def _grouped_product(
    left: Float[Tensor, "batch head row n"], right: Float[Tensor, "#batch kv_head n m"]
) -> Float[Tensor, "batch head row m"]:
    """A product that repeats `right` neither over a group's heads nor over the batch."""
    batch, heads, rows, n = left.shape
    owners, groups = right.shape[:2]
    stacked = left.reshape(owners, batch // owners, groups, -1, n).transpose(1, 2)
    product = stacked.flatten(2, 3) @ right
    return product.unflatten(2, stacked.shape[2:4]).transpose(1, 2).reshape(batch, heads, rows, -1)
