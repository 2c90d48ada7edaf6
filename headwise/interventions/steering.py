"""Edits along a direction: adding it, or taking it away."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.sites import SITES, Point, axis_sizes
from headwise.core.passes.taps import Place, Tap, precise
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.selection import Selection
from headwise.records.errors import HeadwiseError, require_number
from headwise.records.head import Heads, as_heads

Vectors = Float[Tensor, "*head width"] | xr.DataArray
"""One for all; one for each of `heads`, in their order; or labelled by layer, and by any head."""

_STREAM = "stream"


@dataclass(frozen=True, eq=False, repr=False)
class Steer(SitedEdit):
    """Add `by` times `vector` to each chosen head, or with site="resid_post" to the stream.

    Each head may have a vector of its own, as in the `direction` of `probes.linear`. Such a
    vector goes by default to the heads or layers that it is labelled with.
    """

    vector: Vectors | None = None
    by: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _limit_to(self, self.vector)

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_number("by", self.by)
        vectors = _by_point(self, lens, selection, self.vector)
        return lambda x, place: x + self.by * vectors[place.point].to(x)


@dataclass(frozen=True, eq=False, repr=False)
class Project(SitedEdit):
    """Remove the component along `direction`, which is as a vector of `Steer`.

    With no `site`, a head's direction is removed from that head, and each layer's from that layer.
    A single one for the stream is kept out of every layer's input, and of all that a layer adds.
    The first token is left alone unless `positions` include it. Its stream is huge, and models
    break when that changes.
    """

    direction: Vectors | None = None
    heads: Heads | None = field(default=None, kw_only=True)
    _: KW_ONLY
    site: str = _STREAM

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positions is None and self.steps is None:
            object.__setattr__(self, "positions", slice(1, None))
        axes = getattr(self.direction, "dims", ())
        if self.site == _STREAM and (self.heads is not None or {"layer", "d_head"} & set(axes)):
            plain = "resid_post" if "d_model" in axes else "z"
            object.__setattr__(self, "site", _fitted_at(self.direction) or plain)
        if self.site != _STREAM:
            _limit_to(self, self.direction)

    def selection(self, anatomy: Anatomy) -> Selection:
        if self.site == _STREAM:
            raise HeadwiseError("To sweep a projection, give it one site=.")
        return super().selection(anatomy)

    def taps(self, lens: Lens) -> Sequence[Tap]:
        if self.site != _STREAM:
            return super().taps(lens)
        given = self.direction
        plain = given.reset_coords(drop=True) if isinstance(given, xr.DataArray) else given
        sites = ("resid_pre", "attn_out", "mlp_out")
        return [
            tap for site in sites for tap in replace(self, direction=plain, site=site).taps(lens)
        ]

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        vectors = _by_point(self, lens, selection, self.direction)
        if not all(vector.any(-1).all() for vector in vectors.values()):
            raise HeadwiseError("A direction is zero, and so points nowhere.")

        def projected(x: Tensor, place: Place) -> Tensor:
            x = precise(x)
            unit = vectors[place.point].to(x)
            unit = unit / unit.norm(dim=-1, keepdim=True)
            return x - (x * unit).sum(-1, keepdim=True) * unit

        return projected


def _limit_to(edit: SitedEdit, given: Vectors | None) -> None:
    """With no heads or layers chosen, choose those that have a labelled vector."""
    if not (isinstance(given, xr.DataArray) and "layer" in given.coords):
        return
    if edit.heads is None and edit.layers is None:
        axes = [axis for axis in ("layer", "head") if axis in given.coords]
        spread = given.expand_dims([axis for axis in axes if axis not in given.dims])
        present = spread.notnull().any([x for x in spread.dims if x not in axes]).transpose(*axes)
        labels = present.to_series().index[present.values.ravel()].tolist()
        chosen = ("heads", as_heads(labels)) if "head" in axes else ("layers", labels)
        object.__setattr__(edit, *chosen)


def _fitted_at(given: Vectors | None) -> str | None:
    return str(given["site"].item()) if "site" in getattr(given, "coords", ()) else None  # type: ignore[index]


def _by_point(
    edit: SitedEdit, lens: Lens, selection: Selection, given: Vectors | None
) -> dict[Point, Float[Tensor, "*head width"]]:
    site = SITES[edit.site]
    if (last := site.axes[-1]) == "key":
        raise HeadwiseError(f"A vector cannot be added at {edit.site!r}, whose width changes.")
    if (fitted := _fitted_at(given)) not in (None, edit.site) and last != "d_model":
        raise HeadwiseError(f"This direction was fitted at {fitted!r}. Give site={fitted!r}.")
    named = lens.cfg.heads(edit.heads) if edit.heads and site.head_axis == "head" else ()
    width = axis_sizes(lens.cfg, rows=0, keys=0)[last]

    def at(point: Point) -> Tensor:
        heads = selection.heads_at(point)
        if isinstance(given, xr.DataArray):
            wanted = {"layer": point.layer, site.head_axis: heads}
            labels = {axis: x for axis, x in wanted.items() if axis in given.dims}
            try:
                own = torch.tensor(
                    given.sel(labels).transpose(*labels.keys() - {"layer"}, ...).values
                )
            except KeyError:
                raise HeadwiseError(f"The vector for {point.name} is missing.") from None
            fits = own.shape[-1:] == (width,) and own.ndim == 1 + (site.head_axis in labels)
        else:
            own = torch.as_tensor([] if given is None else given)
            fits = own.shape in ((width,), (len(named), width))
            if fits and own.ndim == 2:
                own = own[[named.index((point.layer, head)) for head in heads or ()]]
        if not fits:
            raise HeadwiseError(
                f"{type(edit).__name__} at {edit.site!r} needs a vector of {width} values "
                f"({last}), or one for each head, not {list(own.shape)}. For the stream, give "
                'layers= and site="resid_post".'
            )
        if not own.isfinite().all():
            raise HeadwiseError(f"The vector for {point.name} is missing, or is not finite.")
        return own

    return {point: at(point) for point in selection.points}
