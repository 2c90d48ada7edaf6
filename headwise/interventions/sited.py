"""What every edit has in common: the site, heads and positions that it is limited to."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwise.core.editing import Edit
from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.sites import SITES
from headwise.core.passes.taps import Place, Tap
from headwise.probes.selection import Layers, Selection
from headwise.records.arguments import whole_numbers
from headwise.records.digests import described, digest
from headwise.records.errors import HeadwiseError, name_of, require_count
from headwise.records.head import Head, Heads, as_heads
from headwise.records.prompt import ENDLESS, Prompt, Where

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
    layers: Layers | None = None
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
        for step in (steps.start, steps.stop) if isinstance(steps, slice) else whole_numbers(steps):
            if step is not None:
                require_count("A step", step, least=0)

    @abstractmethod
    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        """Called once, when the edit is given to a Lens."""

    def require_fits(self, lens: Lens, prompt: Prompt) -> None:
        """Refuse, without running it, a prompt that this edit cannot be made on."""
        self.covered(prompt)

    def taps(self, lens: Lens) -> Sequence[Tap]:
        selection, everywhere = (
            self.selection(lens.cfg),
            self.positions is None and self.steps is None,
        )
        return selection.taps(
            self.rewriter(lens, selection), rows=None if everywhere else self.covered
        )

    def selection(self, anatomy: Anatomy) -> Selection:
        selection = Selection.of(anatomy, self.site, self.heads, self.layers)
        head_axis = SITES[self.site].head_axis
        if self.heads is not None and head_axis is None:
            raise HeadwiseError(f"The site {self.site!r} has no heads. Choose layers= instead.")
        if self.heads is not None and head_axis == "kv_head":
            _require_whole_groups(anatomy, anatomy.heads(self.heads))
        return selection

    def covered(self, prompt: Prompt) -> Sequence[int]:
        """The positions that are edited, generated ones included."""
        if self.steps is None:
            return prompt.reach("all" if self.positions is None else self.positions)
        if isinstance(self.steps, slice):
            return range(prompt.answer_start - 1, ENDLESS)[self.steps]
        return [prompt.answer_start - 1 + step for step in whole_numbers(self.steps)]

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={_brief(value)}"
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _require_whole_groups(anatomy: Anatomy, heads: Sequence[Head]) -> None:
    for layer, head in heads:
        group = [h for h in range(anatomy.n_heads) if anatomy.kv_head(h) == anatomy.kv_head(head)]
        if not {Head(layer, member) for member in group} <= set(heads):
            raise HeadwiseError(
                f"Heads {layer}.{group[0]} to {layer}.{group[-1]} share their keys and values, so "
                "an edit there changes them all. List them all, or edit q, pattern or z."
            )


def _brief(value: Any) -> str:
    """With a digest of what is not shown, so that a record tells such edits apart."""
    if isinstance(value, Tensor):
        return f"tensor{list(value.shape)}#{digest(value.tolist())[:8]}"
    if isinstance(value, Prompt):
        return f"{value.question + value.suffix!r}#{value.digest[:8]}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], Head | Prompt):
        return f"[{', '.join(str(v) if isinstance(v, Head) else _brief(v) for v in value)}]"
    if isinstance(value, np.ndarray | xr.DataArray) and value.dtype.kind in "biuf":
        return _brief(torch.tensor(np.asarray(value)))
    return name_of(value) if callable(value) else described(value)
