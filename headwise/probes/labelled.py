"""From tensors to labelled arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.taps import precise
from headwise.records.prompt import Prompt


def to_numpy(tensor: Tensor) -> NDArray[np.floating]:
    """A copy, so that a result never keeps a larger tensor alive through a view."""
    return precise(tensor.detach()).cpu().numpy().copy()


def head_coords(anatomy: Anatomy) -> dict[str, Any]:
    return {"layer": range(anatomy.n_layers), "head": range(anatomy.n_heads)}


def token_coords(prompt: Prompt, **axes: Sequence[int]) -> dict[str, Any]:
    """Absolute positions along each axis, with the token at each as `<axis>_token`."""
    coords: dict[str, Any] = {axis: list(positions) for axis, positions in axes.items()}
    for axis, positions in axes.items() if prompt.tokens else ():
        coords[f"{axis}_token"] = (axis, np.array([prompt.tokens[p] for p in positions], object))
    return coords


def on_head_grid(found: Sequence[Tensor], layers: Mapping[int, list[int]]) -> NDArray[np.floating]:
    """Each layer's chosen heads on one (layer, head, ...) grid, NaN where a head was not chosen."""
    heads, first = grid_heads(layers), precise(found[0])
    grid = first.new_full((len(layers), len(heads), *first.shape[1:]), np.nan, device="cpu")
    for row, own, chosen in zip(grid, found, layers.values(), strict=True):
        row[[heads.index(head) for head in chosen]] = own.detach().to(grid)
    return grid.numpy()


def grid_heads(layers: Mapping[int, list[int]]) -> list[int]:
    return sorted({head for chosen in layers.values() for head in chosen})
