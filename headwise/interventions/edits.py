"""Edits that compute new activations from the present ones."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.points import SITES, axis_sizes
from headwise.core.taps import Place
from headwise.interventions.sited import Rewrite, SitedEdit, along_rows
from headwise.probes.capturing import Selection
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
            if self.site != "scores":
                return x * by
            masked = x.isneginf()  # stays masked, whatever the sign of the factor
            return (x.masked_fill(masked, 0) * by).masked_fill(masked, -torch.inf)

        return scaled


@dataclass(frozen=True, eq=False, repr=False)
class Steer(SitedEdit):
    """Add `by` times `vector` to each chosen head, or with site="resid_post" to the stream."""

    vector: Float[Tensor, " width"] | None = None
    by: float = 1.0

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_number("by", self.by)
        last = SITES[self.site].axes[-1]
        if last == "key":
            raise HeadwiseError(f"A vector cannot be added at {self.site!r}, whose width changes.")
        width = axis_sizes(lens.cfg, rows=0, keys=0)[last]
        vector = torch.as_tensor([] if self.vector is None else self.vector)
        if vector.shape != (width,):
            raise HeadwiseError(
                f"Steering at {self.site!r} needs a vector of {width} values ({last}), not "
                f'{list(vector.shape)}. For the stream, give layers= and site="resid_post".'
            )
        return lambda x, _: x + self.by * vector.to(x)


@dataclass(frozen=True, eq=False, repr=False)
class Knockout(SitedEdit):
    """Stop the rows at `positions` or `steps` from attending to `keys`, and renormalise."""

    _: KW_ONLY
    keys: Where
    site: str = "scores"

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_choice("site for a Knockout", self.site, ["scores"])

        def knocked_out(scores: Tensor, place: Place) -> Tensor | None:
            blocked = place.keys_at(lambda prompt: prompt.positions(self.keys))
            if (rows := self.rows(place, lens.cfg.n_ctx)) is not None:
                blocked = blocked & along_rows(rows, place.point)
            blocked = blocked.to(scores.device) & ~scores.isneginf()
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

        def applied(x: Tensor, place: Place) -> Tensor:
            new = fn(x.clone(), place.positions.expand(len(x), -1).to(x.device))
            if not isinstance(new, Tensor) or new.shape != x.shape:
                got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
                raise HeadwiseError(f"{self!r} must return a tensor of {list(x.shape)}, not {got}.")
            return new

        return applied
