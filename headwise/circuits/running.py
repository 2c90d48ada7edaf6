"""Running a circuit: its edges carry this run's values, and all others the corrupt run's."""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from headwise.circuits.graph import Circuit, Outlet
from headwise.circuits.pairs import PairBatch, Pairs
from headwise.core.lens import Lens, Prompts
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.weights import Stream
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.prefix_cache import differs
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.core.prompting.given_ids import is_dataset
from headwise.interventions.metrics import Metric, by_prompt
from headwise.probes.batching import progress_bar
from headwise.probes.losses import LogitLoss
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt, Where

_proven: WeakSet[Anatomy] = WeakSet()


def evaluate(
    lens: Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric,
    circuit: Circuit,
    *,
    rows: Where = "output",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """Each clean prompt's metric, when the edges outside `circuit` carry the corrupt run's values.

    All edges give the clean run, and none the corrupt one. A loss is given as it is, not negated.
    """
    pairs = Pairs(lens, clean, corrupt, metric, rows, max_bytes)
    found = values_of(pairs, [pairs.graph.mask(circuit)], progress).isel(variant=0).rename("metric")
    return found if is_dataset(clean) else found.squeeze("prompt", drop=True)


@with_gradients(False)
def values_of(pairs: Pairs, masks: Sequence[NDArray[np.bool_]], progress: bool) -> xr.DataArray:
    """On (prompt, variant). The circuits share each batch's corrupt run."""
    require_exact(pairs.lens)

    def work(batch: PairBatch) -> Float[Tensor, "prompt variant"]:
        values = []
        for mask in masks:
            values.append(_Patched(batch, mask).value().cpu())
            bar.update(len(values[-1]))
        return torch.stack(values, 1)

    with progress_bar(len(masks) * len(pairs.clean), progress, "run") as bar:
        return by_prompt(pairs.batches(work, progress=False), several=True)


class _Patched:
    """Each reader gets the corrupt stream, plus the changes of the sources that it has edges from.

    So only the circuit's own nodes cost anything beyond one pass.
    """

    def __init__(self, batch: PairBatch, mask: NDArray[np.bool_]) -> None:
        self.batch, self.graph, self.anatomy = batch, batch.graph, batch.lens.cfg
        self.used = np.flatnonzero(mask.any(1))
        self.mask = torch.from_numpy(mask[self.used])
        first = precise(batch.corrupt[Point("resid_pre", 0)]).to(self.anatomy.device)
        self.changes = first.new_empty(len(self.used), *first.shape)
        self.outputs: dict[int, Stream] = {}
        """The corrupt run's summed heads, in layers that normalise that sum."""

    def value(self) -> Float[Tensor, " batch"]:
        layers = range(self.graph.n_layers)
        writes = [Tap(Point("resid_pre", i), self._corrupted) for i in layers]
        inputs = [Point(site, i) for i in layers for site in "qkv"]
        writes += [
            Tap(p, self._heads_input) for p in inputs if self.mask[:, self.graph.inputs(p)].any()
        ]
        reads = [Tap(Point(site, i), self._written) for i in layers for site in ("z", "mlp_out")]
        return self.batch.run(self._feed, reads, writes)[0]

    def _among_used(self, sources: slice) -> slice:
        return slice(*np.searchsorted(self.used, [sources.start, sources.stop]).tolist())

    def _change(self, x: Tensor, point: Point) -> Tensor:
        return x.to(self.changes) - self.batch.corrupt[point].to(self.changes)

    def _corrupted(self, x: Stream, place: Place) -> Stream:
        if not place.point.layer:
            self.changes[self._among_used(slice(0, 1))] = self._change(x, place.point)
        return self.batch.corrupt[place.point].clone()

    def _written(self, x: Tensor, place: Place) -> None:
        layer = place.point.layer or 0
        heads = self.graph.heads(layer)
        if place.point.site == "mlp_out":
            own = self._among_used(slice(heads.stop, heads.stop + 1))
            self.changes[own] = self._change(x, place.point)
        elif chosen := (self.used[own := self._among_used(heads)] - heads.start).tolist():
            wiring, z = self.batch.wiring(layer), self._change(x, place.point)[:, :, chosen]
            self.changes[own] = torch.einsum("bnhe,hed->hbnd", z, wiring.writes[chosen])
            if wiring.output_norm:
                whole = self.anatomy.blocks[layer].out(self.batch.corrupt[place.point].flatten(2))
                self.outputs[layer] = whole.to(self.changes)
            else:
                self.changes[own] *= self.anatomy.family.residual_scale

    def _streams(self, point: Point, edges: Bool[Tensor, "used reader"]) -> Tensor:
        """What each of some readers at `point` gets, on (reader, batch, column, d_model)."""
        count = self._among_used(slice(0, self.graph.before(point))).stop
        weights = edges[:count].T.to(self.changes, copy=True)
        streams = self.batch.corrupt[point].to(self.changes)
        for layer, whole in self.outputs.items():  # each reader's own mix of heads is normalised
            if edges[:count][own := self._among_used(self.graph.heads(layer))].any():
                norm = self.anatomy.blocks[layer].attn_out.forward
                mixed = whole + torch.tensordot(weights[:, own], self.changes[own], 1)
                after, before = (norm(x.to(self.anatomy.dtype)).to(whole) for x in (mixed, whole))
                streams = streams + self.anatomy.family.residual_scale * (after - before)
                weights[:, own] = 0
        return torch.tensordot(weights, self.changes[:count], 1).add_(streams)

    def _feed(self, outlet: Outlet, x: Stream) -> Stream:
        if not (edges := self.mask[:, [outlet.reader]]).any():
            return self.batch.corrupt[outlet.point].to(x)
        return self._streams(outlet.point, edges)[0].to(x)

    def _heads_input(self, x: Tensor, place: Place) -> Tensor:
        """The model has projected the corrupt stream. Heads with an edge in get the difference."""
        point, wiring = Point("resid_pre", place.point.layer), self.batch.wiring(place.point.layer)
        edges = self.mask[:, self.graph.inputs(place.point)]
        heads = edges.any(0).nonzero()[:, 0]
        own, plain = self._streams(point, edges[:, heads]), self.batch.corrupt[point]
        if wiring.norm:
            own, plain = wiring.norm(own.to(plain)), wiring.norm(plain)
        matrices = wiring.reads["qkv".index(place.point.site)][heads.tolist()]
        added = torch.einsum("hbnd,hed->bnhe", own.to(matrices) - plain.to(matrices), matrices)
        return precise(x).index_add(2, heads.to(x.device), added.to(x.device))


@with_gradients(False)
def require_exact(lens: Lens) -> None:
    """Refuse a model on which the whole graph is not the model itself."""
    if (anatomy := lens.cfg) in _proven:
        return
    name, plain = anatomy.model.config.model_type, lens.unedited()
    for inner in anatomy.blocks[0].attention.modules():
        if "Norm" in type(inner).__name__ and any(
            p.numel() > anatomy.d_head for p in inner.parameters()
        ):
            raise HeadwiseError(
                f"This {name!r} model normalises across its heads, so a head has no input of its "
                "own, and there are no exact edges."
            )
    clean, corrupt, last = Prompt((2, 3, 4)), Prompt((2, 5, 6)), Tap(Point("logits"), columns=[2])
    logits = precise(plain.read(clean, last)[last])
    gap = LogitLoss(lambda x: (x - logits.to(x)).abs().amax((1, 2)))
    refusal = f"Circuits cannot be run exactly on this {name!r} model: "
    try:
        pairs = Pairs(plain, clean, corrupt, gap, "output", None)
        worst = _Patched(PairBatch(pairs, [0]), pairs.graph.exists).value()
    except RuntimeError as error:
        raise HeadwiseError(f"{refusal}its heads cannot be given inputs of their own.") from error
    if differs(anatomy, logits, logits + worst.to(logits)):
        raise HeadwiseError(f"{refusal}all its edges together do not give its own logits.")
    _proven.add(anatomy)
