"""What every edit has in common: the site, heads and positions that it is limited to."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from headwise.core.anatomy import Anatomy
from headwise.core.lens import Lens
from headwise.core.points import SITES, Point
from headwise.core.protocols import Edit
from headwise.core.taps import Place, Tap
from headwise.core.vocabulary import digest
from headwise.probes.capturing import Selection
from headwise.records.errors import HeadwiseError, name_of, require_count
from headwise.records.head import Head, Heads, as_heads
from headwise.records.prompt import Prompt, Where

Rewrite = Callable[[Tensor, Place], Tensor | None]
"""From the chosen heads' activations to values that broadcast over them; None for no change."""


@dataclass(frozen=True, eq=False, repr=False)
class SitedEdit(Edit):
    """`heads` or whole `layers` (neither means all), at `positions` or `steps` (neither means all).

    Positions are those of the prompt. Step s is the row that predicts the answer's token s, whether
    that token is generated or given as the target.
    """

    heads: Heads | None = None
    _: KW_ONLY
    layers: int | slice | Sequence[int] | None = None
    site: str = "z"
    positions: Where | None = None
    steps: int | slice | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.heads is not None and self.layers is not None:
            raise HeadwiseError("Give heads or layers, not both.")
        if self.positions is not None and self.steps is not None:
            raise HeadwiseError("Give positions or steps, not both. Two edits can do both.")
        if self.heads is not None:
            object.__setattr__(self, "heads", as_heads(self.heads))
        steps = self.steps
        for step in (steps.start, steps.stop) if isinstance(steps, slice) else several(steps):
            if step is not None:
                require_count("A step", step, least=0)

    @abstractmethod
    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        """Called once, when the edit is attached."""

    def require_fits(self, lens: Lens, prompt: Prompt) -> None:
        """Refuse, without running it, a prompt that this edit cannot be made on."""
        self.covered(prompt, lens.cfg.n_ctx)

    def taps(self, lens: Lens) -> Sequence[Tap]:
        selection = self.selection(lens.cfg)
        write = partial(self._write, selection, self.rewriter(lens, selection), lens.cfg.n_ctx)
        return [Tap(point, write) for point in selection.points]

    def selection(self, anatomy: Anatomy) -> Selection:
        heads = self.heads
        if self.layers is not None:
            count = anatomy.n_layers
            layers = (
                range(count)[self.layers]
                if isinstance(self.layers, slice)
                else several(self.layers)
            )
            if outside := [i for i in layers if not -count <= i < count]:
                raise HeadwiseError(
                    f"There is no layer {outside[0]}: this model has 0 to {count - 1}."
                )
            heads = [Head(i % count, j) for i in layers for j in range(anatomy.n_heads)]
        selection = Selection.of(anatomy, self.site, heads)
        site = SITES[self.site]
        if self.heads is not None and site.head_axis is None:
            raise HeadwiseError(f"The site {self.site!r} has no heads. Choose layers= instead.")
        if self.layers is not None and not site.in_block:
            raise HeadwiseError(f"The site {self.site!r} is in no layer. Leave layers= out.")
        if site.head_axis == "kv_head":
            _require_whole_groups(anatomy, anatomy.heads(heads))
        return selection

    def covered(self, prompt: Prompt, n_ctx: int) -> Sequence[int] | None:
        """The positions that are edited, or None for all, generated ones included."""
        named = self.positions if isinstance(self.positions, str) else None
        if named == "all":
            return None
        if named == "output" and "target" not in prompt.spans:
            return range(len(prompt) - 1, n_ctx)  # the answer is still to be generated
        if self.positions is not None:
            return prompt.positions(self.positions)
        if self.steps is None:
            return None
        if isinstance(self.steps, slice):
            return range(prompt.answer_start - 1, n_ctx)[self.steps]
        return [prompt.answer_start - 1 + step for step in several(self.steps)]

    def rows(self, place: Place, n_ctx: int) -> Bool[Tensor, "#batch row"] | None:
        """Which of a tensor's rows are edited, or None for all."""
        if self.covered(place.batch.prompts[0], n_ctx) is None:
            return None
        return place.rows_at(lambda prompt: self.covered(prompt, n_ctx) or ())

    def _write(
        self, selection: Selection, rewrite: Rewrite, n_ctx: int, x: Tensor, place: Place
    ) -> Tensor | None:
        site, heads = SITES[self.site], selection.heads_at(place.point)
        if (rows := self.rows(place, n_ctx)) is not None and not rows.any():
            return None
        axis = site.axis(site.head_axis) if site.head_axis else 0
        index = torch.tensor(heads, device=x.device) if heads else None
        old = x if index is None else x.index_select(axis, index)
        if (new := rewrite(old, place)) is None:
            return None
        new = new.to(old).expand_as(old)
        if rows is not None:
            new = torch.where(along_rows(rows, place.point).to(x.device), new, old)
        return new.contiguous() if index is None else x.index_copy(axis, index, new)

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={_brief(value)}"
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def along_rows(mask: Tensor, point: Point) -> Tensor:
    """A [batch, row] mask, shaped to broadcast against the site's tensors."""
    axes = SITES[point.site].axes
    return mask.reshape(len(mask), *(-1 if axis == "row" else 1 for axis in axes))


def several(numbers: Any) -> list[int]:
    given = [] if numbers is None else list(numbers) if isinstance(numbers, Iterable) else [numbers]
    try:
        return list(map(operator.index, given))
    except TypeError:
        raise HeadwiseError(f"{numbers!r} is neither a whole number nor a list of them.") from None


def _require_whole_groups(anatomy: Anatomy, heads: Sequence[Head]) -> None:
    for layer, head in heads:
        group = [h for h in range(anatomy.n_heads) if anatomy.kv_head(h) == anatomy.kv_head(head)]
        if not {Head(layer, member) for member in group} <= set(heads):
            raise HeadwiseError(
                f"Heads {layer}.{group[0]} to {layer}.{group[-1]} share their keys and values, so "
                "an edit there changes them all. List them all, or edit q, pattern or z."
            )


def _brief(value: Any) -> str:
    """With a digest of what is not shown, since work resumes only under edits that read alike."""
    if isinstance(value, Tensor):
        return f"tensor{list(value.shape)}#{digest(value.tolist())[:8]}"
    if isinstance(value, Prompt):
        return f"{value.question + value.suffix!r}#{value.digest[:8]}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], Head | Prompt):
        return f"[{', '.join(str(v) if isinstance(v, Head) else _brief(v) for v in value)}]"
    if isinstance(value, np.ndarray):
        return _brief(torch.as_tensor(value))
    return name_of(value) if callable(value) else repr(value)
