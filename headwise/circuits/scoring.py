"""Edge attribution patching, with and without integrated gradients.

No pass is split by edge. Gradients are taken at each head's q, k and v, and are carried back
through its own rows of the projection, and through the norm.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.circuits.graph import Outlet
from headwise.circuits.pairs import PairBatch, Pairs
from headwise.circuits.running import require_exact
from headwise.core.lens import Lens, Prompts
from headwise.core.model.weights import Stream, effective_norm
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.losses import Loss, require_finite
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.interventions.metrics import Metric
from headwise.probes.answers import has_kl, is_score
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, name_of, require_choice, require_count
from headwise.records.prompt import Where

Scores = Float[Tensor, "source reader"]
_EMBEDDED = Point("resid_pre", 0)
_TOKENS_AT_ONCE = 128  # every source is widened to d_model for these, and should stay in the cache


def edges(
    lens: Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric,
    *,
    method: Literal["eap", "eap-ig"] = "eap-ig",
    steps: int | Sequence[float] = 5,
    rows: Where = "output",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """For each edge, the metric that is lost when it alone carries the corrupt run's value.

    The result is an estimate on (source, reader), a mean over the pairs, and NaN where there is no
    edge. A loss is negated to make the metric; `LogitDiff` and a function of the logits are not.
    "eap" takes the gradient on the clean run. "eap-ig" averages it over `steps` runs whose
    embeddings lie 1/steps, 2/steps and so on of the way from corrupt to clean, or at listed shares.
    """
    require_choice("method", method, ["eap", "eap-ig"])
    shares = [1.0] if method == "eap" else _shares(steps)
    if has_kl(metric) and set(shares) == {1}:
        raise HeadwiseError(
            'KL has no gradient on the clean run. Use EAP-IG: method="eap-ig", with several steps.'
        )
    sign = -1 if isinstance(metric, Loss) and not is_score(metric) else 1
    pairs = Pairs(lens, clean, corrupt, metric, rows, max_bytes)
    require_exact(lens)
    with with_gradients(False):
        total = sum(x for _, x in pairs.batches(partial(_summed, shares), progress))
    assert isinstance(total, Tensor)
    require_finite(total, "An edge's score")
    if not total.any():
        raise HeadwiseError("Every score is zero: the metric has no gradient, or no pair moves it.")
    scores = sign * total.numpy() / (len(pairs.clean) * len(shares))
    return pairs.graph.labelled(scores, pairs.taps).assign_attrs(
        metric=name_of(metric) if callable(metric) else described(metric),
        method=method,
        shares=shares,
        pairs=len(pairs.clean),
    )


def _shares(steps: int | Sequence[float]) -> list[float]:
    if not isinstance(steps, Sequence | np.ndarray):
        require_count("steps", steps)
        return [(k + 1) / steps for k in range(steps)]
    if not len(steps) or not all(0 <= share <= 1 for share in steps):
        raise HeadwiseError(f"steps must be a count, or shares from 0 to 1, not {steps!r}.")
    return list(map(float, steps))


class _Slopes(NamedTuple):
    """All along one axis of tokens."""

    values: dict[Point, Tensor]
    at_heads: dict[Point, Float[Tensor, "token head d_head"]]
    at_outlets: dict[Outlet, Float[Tensor, "token d_model"]]


def _summed(shares: Sequence[float], batch: PairBatch) -> Scores:
    clean, total = _differentiated(batch, 1.0), torch.zeros(batch.graph.exists.shape).double()
    changes = {
        point: precise(x) - precise(batch.corrupt[point].flatten(0, 1).to(x.device))
        for point, x in clean.values.items()
        if point.site != "resid_pre" or point == _EMBEDDED
    }
    for share in shares:
        run = clean if share == 1 else _differentiated(batch, share)
        for first in range(0, len(changes[_EMBEDDED]), _TOKENS_AT_ONCE):
            some = slice(first, first + _TOKENS_AT_ONCE)
            total += batch.lens.with_model(partial(_products, batch, run, changes, some)).cpu()
    return total


def _differentiated(batch: PairBatch, share: float) -> _Slopes:
    """A pass whose embeddings are `share` of the way from corrupt to clean, and its gradients."""
    layers, device, zeros = (
        range(batch.graph.n_layers),
        batch.lens.cfg.device,
        dict[Outlet, Tensor](),
    )

    def feed(outlet: Outlet, x: Stream) -> Stream:
        if outlet not in zeros:
            zeros[outlet] = x.new_zeros(()).expand_as(x).requires_grad_()
        return x + zeros[outlet]

    def flat(x: Tensor, _: Place | None = None) -> Tensor:
        return x.detach().flatten(0, 1).to(device)

    sites = ("resid_pre", "z", "mlp_out")
    kept = [Tap(Point(site, i), flat, grad=False) for i in layers for site in sites]
    inputs = [Tap(Point(site, i), lambda *_: None) for i in layers for site in "qkv"]
    between = Tap(_EMBEDDED, lambda x, _: batch.corrupt[_EMBEDDED].lerp(x, share))
    with with_gradients():
        metric, reading = batch.run(feed, [*kept, *inputs], [between], tracked=True)
        leaves = [*(reading.zeros[tap] for tap in inputs), *zeros.values()]
        slopes = [precise(flat(x)) for x in gradients(metric, leaves)]
    return _Slopes(
        {tap.point: reading[tap] for tap in kept},
        {tap.point: x for tap, x in zip(inputs, slopes, strict=False)},
        dict(zip(zeros, slopes[len(inputs) :], strict=True)),
    )


def _products(batch: PairBatch, run: _Slopes, changes: dict[Point, Tensor], some: slice) -> Scores:
    """Each source's change times each later reader's gradient, summed over some tokens."""
    graph, anatomy, first = batch.graph, batch.lens.cfg, changes[_EMBEDDED][some]
    sources, scores = (
        first.new_empty(len(graph.sources), *first.shape),
        first.new_zeros(graph.exists.shape),
    )
    sources[0] = first

    def add(point: Point, readers: slice, slopes: Float[Tensor, "reader token d_model"]) -> None:
        count = graph.before(point)
        scores[:count, readers] += sources[:count].flatten(1) @ slopes.flatten(1).T

    for layer, block in enumerate(anatomy.blocks):
        wiring, stream, z = batch.wiring(layer), Point("resid_pre", layer), Point("z", layer)
        inputs = [Point(site, layer) for site in "qkv"]
        slopes = first.new_empty(3, graph.n_heads, *first.shape)
        for point, matrices, own in zip(inputs, wiring.reads, slopes, strict=True):
            torch.bmm(run.at_heads[point][some].transpose(0, 1), matrices, out=own)
        if wiring.norm:
            slopes = effective_norm(wiring.norm, run.values[stream][some]).backwards(slopes)
        add(
            stream,
            slice(graph.inputs(inputs[0]).start, graph.inputs(inputs[2]).stop),
            slopes.flatten(0, 1),
        )

        heads = graph.heads(layer)
        written = (anatomy.family.residual_scale * changes[z][some]).transpose(0, 1)
        torch.bmm(written, wiring.writes, out=sources[heads])
        if wiring.output_norm:
            whole = block.out(run.values[z][some].flatten(1)).to(first.device)
            sources[heads] = effective_norm(wiring.output_norm, whole).forwards(sources[heads])
        sources[heads.stop] = changes[Point("mlp_out", layer)][some]
    for (reader, point), slope in run.at_outlets.items():
        add(point, slice(reader, reader + 1), slope[None, some])
    return scores
