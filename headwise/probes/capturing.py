"""Capturing chosen heads and rows, and their gradients, without storing the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwise.core.anatomy import Anatomy
from headwise.core.engine import with_gradients
from headwise.core.lens import Lens, Promptable
from headwise.core.loss import Loss, require_finite, require_loss
from headwise.core.memory import require_room
from headwise.core.nudge import Nudge, gradients
from headwise.core.points import SITES, Point, axis_sizes, hookable_sites
from headwise.core.protocols import Watcher
from headwise.core.taps import Place, Tap
from headwise.core.trunk import Trunk, read
from headwise.probes.labelled import on_head_grid, to_numpy, token_coords
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.head import Heads
from headwise.records.prompt import Prompt, Where


@dataclass(frozen=True)
class Selection:
    """The chosen heads of one site."""

    site: str
    layers: Mapping[int, list[int]]
    """For keys and values, the key/value heads that the chosen heads read."""

    @classmethod
    def of(cls, anatomy: Anatomy, site: str, heads: Heads | None) -> "Selection":
        require_choice("site", site, hookable_sites(anatomy))
        layers = anatomy.heads_by_layer(heads)
        if SITES[site].head_axis == "kv_head":
            layers = {i: sorted(set(map(anatomy.kv_head, chosen))) for i, chosen in layers.items()}
        return cls(site, layers)

    @property
    def points(self) -> list[Point]:
        layers = self.layers if SITES[self.site].in_block else [None]
        return [Point(self.site, layer) for layer in layers]

    def heads_at(self, point: Point) -> list[int] | None:
        return self.layers[point.layer or 0] if SITES[self.site].head_axis else None

    def reads(self, columns: Sequence[int] | None) -> list[Tap]:
        return [Tap(point, self.keep, columns) for point in self.points]

    def keep(self, x: Tensor, place: Place) -> Tensor:
        site, heads = SITES[self.site], self.heads_at(place.point)
        if site.head_axis is None:
            return x.detach().clone()
        index = torch.tensor(heads, device=x.device)
        return x.detach().index_select(site.axis(site.head_axis), index)

    def size(self, anatomy: Anatomy, rows: int, keys: int) -> int:
        """How many values the labelled result holds."""
        site, sizes = SITES[self.site], axis_sizes(anatomy, rows=rows, keys=keys)
        if site.head_axis:
            sizes[site.head_axis] = len(set().union(*self.layers.values()))
        return len(self.points) * math.prod(sizes[axis] for axis in site.axes)

    def labelled(self, tensors: Sequence[Tensor]) -> xr.DataArray:
        """One tensor for each point, each with a batch of 1."""
        site = SITES[self.site]
        if site.head_axis:
            axes = [site.head_axis, *(axis for axis in site.axes if axis != site.head_axis)]
            moved = [x.movedim(site.axis(site.head_axis), 1)[0] for x in tensors]
            return on_head_grid(dict(zip(self.layers, moved, strict=True)), self.layers, axes)
        stacked = to_numpy(torch.cat([x.cpu() for x in tensors]))
        if not site.in_block:
            return xr.DataArray(stacked[0], dims=site.axes)
        return xr.DataArray(
            stacked, dims=("layer", *site.axes), coords={"layer": list(self.layers)}
        )


def _selections(
    anatomy: Anatomy, sites: str | Sequence[str], heads: Heads | None
) -> list[Selection]:
    if not sites:
        raise HeadwiseError("The list of sites is empty.")
    names = [sites] if isinstance(sites, str) else dict.fromkeys(sites)
    return [Selection.of(anatomy, site, heads) for site in names]


def _require_room(anatomy: Anatomy, values: int, max_bytes: int | None) -> None:
    n_bytes = values * max(4, anatomy.dtype.itemsize)
    require_room(n_bytes, anatomy.device, "Choose fewer heads or rows.", max_bytes)


def _with_tokens(found: xr.Dataset, prompt: Prompt, rows: Sequence[int]) -> xr.Dataset:
    keys = {"key": range(found.sizes["key"])} if "key" in found.dims else {}
    return found.assign_coords(token_coords(prompt, row=rows, **keys))


def capture(
    lens: Lens,
    prompt: Promptable,
    sites: str | Sequence[str] = "pattern",
    *,
    heads: Heads | None = None,
    rows: Where = "all",
    grad_of: Loss | None = None,
    max_bytes: int | None = None,
) -> xr.Dataset:
    """Each site's activations as `found[site]`, and with `grad_of` its gradient, `<site>_grad`.

    `rows` are positions: a span's name gives that span's own tokens, and "output" the rows that
    predict the target. At a site with no head axis, `heads` chooses the layers.
    """
    prompt = lens.as_prompt(prompt)
    columns, selections = prompt.positions(rows), _selections(lens.cfg, sites, heads)
    values = sum(selection.size(lens.cfg, len(columns), len(prompt)) for selection in selections)
    _require_room(lens.cfg, values * (1 if grad_of is None else 2), max_bytes)

    reads = [selection.reads(columns) for selection in selections]
    every_read = [tap for taps in reads for tap in taps]
    found = {}
    if grad_of is None:
        readings = read(lens.engine, prompt, every_read)
    else:
        require_loss(grad_of)
        measure = grad_of.measure(lens.cfg, prompt)
        nudges = [Nudge(p, columns, s.heads_at(p)) for s in selections for p in s.points]
        with with_gradients():
            readings = Trunk.of(lens.engine).run(
                prompt, [*every_read, *measure.reads], nudges=[nudge.tap for nudge in nudges]
            )
            loss = measure.value(readings).total
            require_finite(loss, f"The loss {grad_of!r}")
            grads = iter(gradients(loss, [nudge.zero for nudge in nudges]))
        found = {f"{s.site}_grad": s.labelled([next(grads) for _ in s.points]) for s in selections}
    for selection, taps in zip(selections, reads, strict=True):
        found[selection.site] = selection.labelled([readings.pop(tap) for tap in taps])
    attrs = {"grad_of": repr(grad_of)} if grad_of else {}
    return _with_tokens(xr.Dataset(dict(sorted(found.items())), attrs=attrs), prompt, columns)


@dataclass(frozen=True)
class Capture(Watcher):
    """For `lens.generate(capture=...)`: the rows of every step, stitched together.

    `rows` is "all", or "output" for only those that chose a token. The coordinate `predicted` names
    the token that follows each row. The last token is never fed back, so it has no row.
    """

    sites: str | Sequence[str] = "pattern"
    heads: Heads | None = None
    rows: Literal["all", "output"] = "all"
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        require_choice("choice of rows", self.rows, ["all", "output"])

    def first_row(self, prompt: Prompt) -> int:
        return 0 if self.rows == "all" else prompt.answer_start - 1

    def reads(self, lens: Lens, prompts: Sequence[Prompt], new_tokens: int) -> Sequence[Tap]:
        selections, longest = _selections(lens.cfg, self.sites, self.heads), max(prompts, key=len)
        keys = len(longest) + new_tokens - 1
        values = sum(s.size(lens.cfg, keys - self.first_row(longest), keys) for s in selections)
        _require_room(lens.cfg, len(prompts) * values, self.max_bytes)
        return [tap for selection in selections for tap in selection.reads(None)]

    def labelled(self, lens: Lens, whole: Prompt, tensors: Sequence[Tensor]) -> xr.Dataset:
        rest, rows = iter(tensors), range(self.first_row(whole), len(whole) - 1)
        selections = _selections(lens.cfg, self.sites, self.heads)
        found = xr.Dataset({s.site: s.labelled([next(rest) for _ in s.points]) for s in selections})
        predicted = np.array(whole.tokens[rows.start + 1 :], object)
        return _with_tokens(found, whole, rows).assign_coords(predicted=("row", predicted))
