"""What each head carries from some keys to the answer."""

from functools import partial

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.losses import require_finite
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.probes.datasets import one_at_a_time
from headwise.probes.directions import (
    HeadOutputs,
    Streams,
    attention_output,
    head_directions,
    logit_directions,
)
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.probes.losses import target_ids
from headwise.probes.unembedding import wrong_token
from headwise.records.prompt import Where


@one_at_a_time
@with_gradients(False)
def contribution(
    lens: Lens,
    prompt: Promptable,
    source: Where = "suffix",
    *,
    step: int | None = None,
    against: str | int | None = None,
    by_key: bool = False,
) -> xr.Dataset:
    """What each head carries from the keys at `source`, on (layer, head).

    `logit` is its direct effect on the target's logits, less those of `against`, summed over the
    target's tokens. `dominance` is its share of the layer's attention output, at the row that
    predicts the first of them, and `bias_dominance` is the share of the layer's bias.
    `step` takes all three at one token of the target. A prompt's own `against` is for step 0, which
    is then the default. The coordinate `against` is −1 where nothing was subtracted.
    `by_key` keeps the axis `key`.
    """
    prompt, anatomy = lens.as_prompt(prompt), lens.cfg
    keys, tokens = prompt.positions(source), target_ids(prompt)[:, None]
    step = 0 if step is None and against is None and prompt.against is not None else step
    rows = prompt.positions("output" if step is None else ("output", step))
    tokens = tokens if step is None else tokens[[step]]
    if (wrong := wrong_token(lens, prompt, against, rows)) is not None:
        tokens = torch.cat([tokens, torch.full_like(tokens, wrong)], 1)
    layers = range(anatomy.n_layers)
    patterns = [Tap(Point("pattern", i), columns=rows) for i in layers]
    outputs = [Tap(Point("z", i), columns=rows, grad=False) for i in layers]
    last = Tap(Point("resid_post", layers[-1]), columns=rows, grad=False)
    reading = lens.read(prompt, [*patterns, *outputs, last], keep_graph="once")
    *z, stream = (reading[tap][0].detach() for tap in (*outputs, last))
    directions = lens.with_model(partial(_directions, anatomy, z, stream, tokens))

    def carried(layer: int, along: HeadOutputs) -> Float[Tensor, "head key"]:
        """A weight times its slope, which follows any edit of the values or of z."""
        pattern, size = patterns[layer], along.abs().max().clamp(min=1e-30)
        zero, output = reading.zeros[pattern], reading[outputs[layer]]
        (slope,) = gradients(output, [zero], along=along / size, retain=True)
        return (reading[pattern].detach() * slope * size)[0].sum(1)[:, keys].cpu()

    found = torch.stack(
        [torch.stack([carried(i, x) for x in both]) for i, both in enumerate(directions)], 1
    )
    require_finite(found, "A head's contribution")
    bias = torch.stack([1 - (x[1] * own).sum().cpu() for x, own in zip(directions, z, strict=True)])
    axes, (logit, dominance) = ("layer", "head", "key"), to_numpy(found)
    result = xr.Dataset(
        {"logit": (axes, logit), "dominance": (axes, dominance)},
        head_coords(anatomy) | token_coords(prompt, key=keys),
    )
    result = (result if by_key else result.sum("key")).assign(
        bias_dominance=("layer", to_numpy(bias))
    )
    return result.assign_coords(against=-1 if wrong is None else wrong).assign_attrs(
        source=repr(source)
    )


def _directions(
    anatomy: Anatomy, z: list[HeadOutputs], last: Streams, tokens: Tensor
) -> list[tuple[HeadOutputs, HeadOutputs]]:
    """For each layer, what z is multiplied by to give the logit, and to give the dominance."""
    towards, found = logit_directions(anatomy, last, tokens), []
    for block, own in zip(anatomy.blocks, z, strict=True):
        whole = attention_output(anatomy, block, own)
        share = torch.zeros_like(whole)
        share[0] = whole[0] / whole[0].square().sum().clamp(min=1e-30)
        logit, dominance = (head_directions(anatomy, block, own, x) for x in (towards, share))
        found.append((logit, dominance))
    return found
