"""Where a step down a loss draws each head's attention."""

from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor, nn

from headwise.core.lens import Lens, Promptable
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.losses import Loss, Measure, Value, require_finite, require_loss
from headwise.core.passes.memory import explained
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Readings, Tap
from headwise.probes.controls import p_values
from headwise.probes.datasets import one_at_a_time
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.probes.loss_graph import LossGraph, Parts
from headwise.probes.losses import LogWeights
from headwise.probes.spaces import space_of
from headwise.records.digests import described
from headwise.records.errors import require_count
from headwise.records.prompt import Prompt, Where

_AXES = ("layer", "head", "key")


@one_at_a_time
def attention_pull(
    lens: Lens,
    prompt: Promptable,
    target_loss: Loss,
    *,
    space: str = "embeddings",
    span: Where | None = None,
    controls: int = 19,
    seed: int = 0,
) -> xr.DataArray:
    """How fast a unit step down `target_loss` raises the log-attention, on (layer, head, key).

    It is summed over the output rows that see the key, and is NaN where none does. The options are
    those of `align`. With controls, the coordinate `control_rms` is their usual size, and `p`
    allows for every head and key. On a prompt that an attack has changed, `p` is NaN.
    """
    require_loss(target_loss)
    require_count("controls", controls, least=0)
    require_count("seed", seed, least=0)
    prompt = lens.as_prompt(prompt)
    with with_gradients(), explained():
        within = space_of(lens, prompt, space, span, seed)
        graph = LossGraph.of(lens, prompt, [target_loss, _EveryKey()], within, None)
        parts = Parts(graph)
        slope, _, own = parts.slopes(graph.target.total)
        rivals = [changes for *_, changes in parts.controls(controls, seed)] if controls else []
    require_finite(values := torch.cat([x.cpu() for x in (own, *rivals)]), "The pull")
    length = within.inner(slope, slope) ** 0.5
    seen = to_numpy(graph.attention[0].terms["rows"]) > 0
    every = xr.DataArray(
        np.where(seen & (length > 0), to_numpy(values), np.nan),
        head_coords(lens.cfg)
        | token_coords(prompt, key=range(len(prompt)))
        | {"control": range(len(values))},
        ("control", *_AXES),
    )
    found, rest = every.isel(control=0, drop=True), every.isel(control=slice(1, None))
    if controls:
        p = p_values(found, rest, signed=True, together=_AXES).where(not prompt.attacked)
        found = found.assign_coords(p=p, control_rms=(rest**2).mean("control") ** 0.5)
    return found.rename("pull").assign_attrs(
        target_loss=described(target_loss), target_norm=length, space=space, span=repr(within.span)
    )


@dataclass(frozen=True)
class _EveryKey(Loss):
    """The attention loss at λ = 0 for every head and every t, with a last axis for `key`."""

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        def summed(log_weights: LogWeights, _: Place) -> Float[Tensor, "2 batch head key"]:
            unseen = log_weights.isneginf()
            both = torch.stack([-log_weights.masked_fill(unseen, 0), ~unseen]).sum(-2)
            return nn.functional.pad(both, (0, len(prompt) - both.shape[-1]))

        def value(readings: Readings) -> Value:
            table, rows = torch.stack([readings[tap].to(anatomy.device) for tap in taps], 2)
            return Value(table.sum((1, 2, 3)), {"rows": rows}, table)

        layers = range(anatomy.n_layers)
        taps = [Tap(Point("log_pattern", i), summed, prompt.output_rows) for i in layers]
        return Measure(taps, value)
