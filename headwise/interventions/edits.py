"""Edits that compute new activations from the present ones."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.passes.attention import Weights
from headwise.core.passes.prefix_cache import differs
from headwise.core.passes.sites import SITES
from headwise.core.passes.taps import Place
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.selection import Selection
from headwise.records.errors import HeadwiseError, require_choice, require_number
from headwise.records.prompt import Where


@dataclass(frozen=True, eq=False, repr=False)
class Scale(SitedEdit):
    """Multiply by `by`. A tensor of one element can be trained through."""

    by: float | Float[Tensor, ""] | None = None

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        if (by := self.by) is None:
            raise HeadwiseError("Scale needs its factor: Scale(heads, by=2).")
        require_number("by", by.item() if isinstance(by, Tensor) else by)

        def scaled(x: Tensor, _: Place) -> Tensor:
            factor = by.clone() if isinstance(by, Tensor) else by  # it may be an inference tensor
            if self.site != "scores":
                return x * factor
            masked = x.isneginf()  # stays masked, whatever the sign of the factor
            return (x.masked_fill(masked, 0) * factor).masked_fill(masked, -torch.inf)

        return scaled


@dataclass(frozen=True, eq=False, repr=False)
class Knockout(SitedEdit):
    """Stop the rows at `positions` or `steps` from attending to `keys`, and renormalise."""

    _: KW_ONLY
    keys: Where
    site: str = "scores"

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_choice("site for a Knockout", self.site, ["scores"])

        def knocked_out(scores: Tensor, place: Place) -> Tensor | None:
            rows = place.along_rows(place.rows_at(self.covered)).to(scores.device)
            blocked = place.keys_at(self.keys) & rows & ~scores.isneginf()
            if not blocked.any():
                return None
            new = scores.masked_fill(blocked, -torch.inf)
            if (blocked.any(-1) & new.isneginf().all(-1)).any():
                raise HeadwiseError(
                    f"{self!r} leaves a row with no key to attend to. Limit it to later rows, "
                    "with positions= or steps=."
                )
            return new

        return knocked_out


@dataclass(frozen=True, eq=False, repr=False)
class Apply(SitedEdit):
    """Replace the chosen heads' activations `x` by `fn(x, positions)`.

    `x` has the axes of the site's hook point, and may hold any stretch of the sequence and any
    number of variants, so `fn` must treat each position by itself. Padding has position -1. For a
    function of the whole sequence, use a raw hook.
    """

    fn: Callable[[Tensor, Int[Tensor, "batch row"]], Tensor] | None = None

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        if not callable(fn := self.fn):
            raise HeadwiseError("Apply needs a function: Apply(heads, lambda x, positions: 2 * x).")

        mixes: bool | None = None

        def called(x: Tensor, positions: Int[Tensor, "batch row"]) -> Tensor:
            return _require_like(x, fn(x.clone(), positions), self)

        def applied(x: Tensor, place: Place) -> Tensor:
            nonlocal mixes
            positions = place.positions.expand(len(x), -1).to(x.device)
            new, axis = called(x, positions), SITES[self.site].axis("row")
            if mixes is None and len(place.columns) > 1:
                halves = map(called, x.chunk(2, axis), positions.chunk(2, 1))
                apart = torch.cat(list(halves), axis).detach().nan_to_num(0, 0, 0)
                mixes = differs(lens.cfg, new.detach().nan_to_num(0, 0, 0), apart)
                mixes = mixes and torch.equal(new, called(x, positions))  # or else it is random
            if mixes and len(place.columns) < place.batch.width:
                raise HeadwiseError(
                    f"{self!r} mixes positions, and this call hands it only some of them. For a "
                    "function of the whole sequence, use a raw hook."
                )
            return new

        return applied


@dataclass(frozen=True, eq=False, repr=False)
class AttentionEdit(SitedEdit):
    """Replace the chosen heads' attention weights by `fn(weights, keys)`.

    `weights` is [batch, head, row, key]. `keys("image")` is a mask of that shape, true on the keys
    at those positions that each row can see. Nothing is renormalised for you.
    """

    fn: (
        Callable[[Weights, Callable[[Where], Bool[Tensor, "batch head row key"]]], Weights] | None
    ) = None
    _: KW_ONLY
    site: str = field(default="pattern", init=False)

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        if not callable(fn := self.fn):
            raise HeadwiseError(
                'AttentionEdit needs a function: lambda weights, keys: weights * ~keys("system").'
            )

        def edited(weights: Weights, place: Place) -> Weights:
            visible = place.visible
            assert visible is not None

            def keys(where: Where) -> Tensor:
                return (place.keys_at(where) & visible).expand_as(weights)

            new = _require_like(weights, fn(weights.clone(), keys), self)
            if (~visible & visible.any(-1, keepdim=True) & (new.abs() > 0)).any():
                raise HeadwiseError(
                    f"{self!r} puts weight on keys that a row cannot see, such as later tokens or "
                    'padding. Multiply by keys("all").'
                )
            return new.masked_fill(~visible, 0)  # a padding row has no weight to divide by

        return edited


def _require_like(x: Tensor, new: object, edit: SitedEdit) -> Tensor:
    if not isinstance(new, Tensor) or new.shape != x.shape:
        got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise HeadwiseError(f"{edit!r} must return a tensor of {list(x.shape)}, not {got}.")
    return new
