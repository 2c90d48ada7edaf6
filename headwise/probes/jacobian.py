"""The term of Eq. 13 that the paper finds in both losses' gradients."""

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.memory import require_room
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.datasets import one_at_a_time
from headwise.probes.labelled import on_head_grid, token_coords
from headwise.probes.selection import Selection
from headwise.records.head import Heads
from headwise.records.prompt import Where


@one_at_a_time
def shared_term(
    lens: Lens,
    prompt: Promptable,
    heads: Heads | None = None,
    *,
    rows: Where = "output",
    norm: bool = False,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """Δ[i,j] = scale·A[i,j]·v_j (k_j − Σ_l A[i,l] k_l)ᵀ, on the axes `d_out` and `d_query`.

    Summed over keys, it is the Jacobian of a head's output row with respect to its query, after
    RoPE. `norm=True` keeps only each matrix's Frobenius norm, which is small enough for all heads.
    """
    prompt, anatomy = lens.as_prompt(prompt), lens.cfg
    columns, chosen = prompt.positions(rows), Selection.of(anatomy, "pattern", heads)
    values = chosen.size(anatomy, len(columns), len(prompt)) * (1 if norm else anatomy.d_head**2)
    require_room(4 * values, anatomy.device, "Choose fewer heads or rows, or norm=True.", max_bytes)

    def slope(scores: Tensor, place: Place) -> Tensor:
        """d score / d (q·k): the layer's scale, less where a soft cap flattens it."""
        capped = scores.nan_to_num(neginf=0) / (place.form.softcap or torch.inf)
        return place.form.scale * (1 - capped**2)

    taps = {
        layer: [
            Tap(Point("pattern", layer), columns=columns, heads=own),
            Tap(Point("scores", layer), slope, columns, heads=own),
            Tap(Point("rot_k", layer)),
            Tap(Point("v", layer)),
        ]
        for layer, own in chosen.layers.items()
    }
    readings = lens.read(prompt, [tap for layer in taps.values() for tap in layer])
    found = {}
    for layer, layer_taps in taps.items():
        pattern, slopes, keys, vals = (precise(readings[tap][0]) for tap in layer_taps)
        groups = [anatomy.kv_head(head) for head in chosen.layers[layer]]
        found[layer] = torch.stack(
            [
                _term(pattern[i], slopes[i], keys[:, group], vals[:, group], norm)
                for i, group in enumerate(groups)
            ]
        )
    axes = ["layer", "head", "row", "key", *([] if norm else ["d_out", "d_query"])]
    coords = token_coords(prompt, row=columns, key=range(len(prompt)))
    grid = on_head_grid(list(found.values()), chosen.layers)
    return xr.DataArray(grid, chosen.coords | coords, axes, "shared_term")


def _term(
    pattern: Float[Tensor, "row key"],
    slopes: Float[Tensor, "row key"],
    keys: Float[Tensor, "key d_head"],
    values: Float[Tensor, "key d_head"],
    norm: bool,
) -> Float[Tensor, "row key *matrix"]:
    centred = slopes[..., None] * keys - ((pattern * slopes) @ keys)[:, None]
    if norm:
        return pattern * values.norm(dim=-1) * centred.norm(dim=-1)
    return torch.einsum("ij,jv,ijq->ijvq", pattern, values, centred)
