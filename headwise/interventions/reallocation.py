"""Edits that move attention. Each leaves every row summing to one."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.passes.attention import Weights
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Note, Place, Tap, precise
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.selection import Selection
from headwise.records.arguments import whole_numbers
from headwise.records.errors import HeadwiseError, require_number, require_positive
from headwise.records.prompt import ENDLESS, Prompt, Where

Keys = Bool[Tensor, "#batch #head #row key"]


@dataclass(frozen=True, eq=False, repr=False)
class _OnAttention(SitedEdit):
    _: KW_ONLY
    site: str = field(default="pattern", init=False)
    default_layers: ClassVar[slice | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads is None and self.layers is None:
            object.__setattr__(self, "layers", self.default_layers)


def _question(prompt: Prompt) -> range:
    return range(prompt.answer_start)


def _require_share(name: str, value: float) -> None:
    require_number(name, value)
    if not 0 <= value <= 1:
        raise HeadwiseError(f"{name} must lie from 0 to 1, not {value!r}.")


def _moved(pattern: Weights, source: Keys, dest: Keys, share: float) -> Weights:
    """`dest` gains in proportion to its weights. A row with none on it stays as it is."""
    receiving = pattern * dest
    held = receiving.sum(-1, keepdim=True)
    taken = share * pattern * (source & (held > 0))
    return (
        pattern - taken + taken.sum(-1, keepdim=True) * (receiving / held.masked_fill(held == 0, 1))
    )


@dataclass(frozen=True, eq=False, repr=False)
class Reallocate(_OnAttention):
    """Move `share` of each row's attention on `source` to `dest`. Keys in both count as `dest`."""

    _: KW_ONLY
    source: Where
    dest: Where
    share: float = 0.5

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        _require_share("share", self.share)

        def moved(pattern: Weights, place: Place) -> Weights:
            for prompt in place.batch.prompts:
                source, dest = prompt.reach(self.source), prompt.reach(self.dest)
                if all(key in dest for key in source[: len(prompt) + 1]):
                    raise HeadwiseError(
                        f"{self.source!r} lies wholly in {self.dest!r}: nothing can move."
                    )
            onto = place.keys_at(self.dest)
            return _moved(pattern, place.keys_at(self.source) & ~onto, onto, self.share)

        return moved


@dataclass(frozen=True, eq=False, repr=False)
class PASTA(_OnAttention):
    """Zhang et al.: scale by `alpha` the weights of the prompt's keys outside `on`."""

    _: KW_ONLY
    on: Where
    alpha: float = 0.01
    site: str = field(default="scores", init=False)

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_positive("alpha", self.alpha)

        def lowered(scores: Weights, place: Place) -> Weights:
            outside = place.keys_at(_question) & ~place.keys_at(self.on)
            return torch.where(outside, scores + math.log(self.alpha), scores)

        return lowered


@dataclass(frozen=True, eq=False, repr=False)
class PAI(_OnAttention):
    """Liu et al.: each score s on `on` becomes s + alpha·|s|.

    By default from layer 2 on, and in the rows that choose a token.
    """

    _: KW_ONLY
    on: Where = "image"
    alpha: float = 0.2
    site: str = field(default="scores", init=False)
    default_layers = slice(2, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positions is None and self.steps is None:
            object.__setattr__(self, "steps", slice(0, None))

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        require_number("alpha", self.alpha)

        def boosted(scores: Weights, place: Place) -> Weights:
            keys = place.keys_at(self.on)
            return scores + self.alpha * scores.masked_fill(~keys | scores.isneginf(), 0).abs()

        return boosted


@dataclass(frozen=True, eq=False, repr=False)
class Desink(_OnAttention):
    """Kang et al.'s VAR: move attention from sink tokens to the rest of `dest`.

    Sinks keep `keep` of their weight, in rows after `dest` that give it at least `least_mass`, at
    most half of that on sinks. Name them with `sinks`, or find them as published: prompt tokens
    whose normalised stream passes `threshold` in one of `dims`, in layers where `dest` has one.
    By default from layer 2 to the last but one.
    """

    _: KW_ONLY
    dest: Where = "image"
    sinks: Where | None = None
    dims: int | Sequence[int] | None = None
    threshold: float = 20.0
    keep: float = 0.6
    least_mass: float = 0.2
    default_layers = slice(2, -1)

    def taps(self, lens: Lens) -> Sequence[Tap]:
        _require_share("keep", self.keep)
        _require_share("least_mass", self.least_mass)
        if (self.sinks is None) == (self.dims is None):
            raise HeadwiseError(
                "Desink needs either sinks= (positions, such as 0) or dims= (the stream's sink "
                "dimensions; [1415, 2533] in LLaVA-1.5-7B)."
            )
        if not all(0 <= dim < lens.cfg.d_model for dim in whole_numbers(self.dims)):
            raise HeadwiseError(f"dims must lie below this model's width, {lens.cfg.d_model}.")
        layers = self.selection(lens.cfg).layers if self.sinks is None else ()
        notes = [Note(Point("resid_pre", layer), self._is_sink) for layer in layers]
        return [*notes, *super().taps(lens)]

    def _is_sink(
        self, stream: Float[Tensor, "batch row d_model"], _: Place
    ) -> Bool[Tensor, "batch row"]:
        stream = precise(stream)
        peak = stream[..., whole_numbers(self.dims)].abs().amax(-1)
        return peak > self.threshold * stream.square().mean(-1).sqrt()

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        def after_dest(prompt: Prompt) -> range:
            return range(max(prompt.positions(self.dest)) + 1, ENDLESS)

        def drained(pattern: Weights, place: Place) -> Weights | None:
            dest = place.keys_at(self.dest)
            rows = place.rows_at(after_dest)[:, None, :, None].to(pattern.device)
            if (named := self.sinks) is not None:
                sinks = place.keys_at(named)
            else:
                sinks = place.note(self._is_sink)[:, None, None].to(pattern.device)
                sinks = sinks & place.keys_at(_question)
                rows = rows & (sinks & dest).any(-1, keepdim=True)
            mass, sunk = ((pattern * keys).sum(-1, keepdim=True) for keys in (dest, dest & sinks))
            rows = rows & (mass >= self.least_mass) & (sunk <= mass / 2)
            return (
                _moved(pattern, sinks & rows, dest & ~sinks, 1 - self.keep) if rows.any() else None
            )

        return drained


@dataclass(frozen=True, eq=False, repr=False)
class Damp(_OnAttention):
    """Scale by `by` a row's strongest key if it holds more than `above`, and renormalise.

    It looks among `keys`, by default the answer's tokens before the row. This is OPERA's idea as
    an edit of single rows, and is no published method.
    """

    _: KW_ONLY
    keys: Where | None = None
    above: float = 0.3
    by: float = 0.5

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        _require_share("above", self.above)
        require_positive("by", self.by)

        def answer(prompt: Prompt) -> range:
            return range(prompt.answer_start, ENDLESS)

        def damped(pattern: Weights, place: Place) -> Weights:
            columns = torch.arange(pattern.shape[-1], device=pattern.device)
            earlier = columns < torch.tensor(place.columns, device=pattern.device)[:, None]
            among = place.keys_at(answer if self.keys is None else self.keys)
            weight, key = (pattern * (among & earlier)).max(-1, keepdim=True)
            over = weight > self.above
            scaled = torch.where(over & (columns == key), self.by * pattern, pattern)
            return scaled / torch.where(over, 1 - (1 - self.by) * weight, 1)

        return damped
