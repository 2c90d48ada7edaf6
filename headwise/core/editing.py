"""What an edit is, and an edit made ready for one Lens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from headwise.core.passes.taps import Note, Place, Tap, require_taps
from headwise.records.errors import HeadwiseError

if TYPE_CHECKING:
    from headwise.core.lens import Lens


class Edit(ABC):
    """A change to the model's activations, for `lens.edited` and `lens.editing`."""

    @abstractmethod
    def taps(self, lens: "Lens") -> Sequence[Tap]:
        """Writes, each of which returns None from a pass in which it has nothing to change."""


class BoundEdit:
    def __init__(self, edit: Edit, lens: "Lens") -> None:
        if not isinstance(edit, Edit):
            raise HeadwiseError(f"{edit!r} is not an edit, such as interventions.Ablate(head).")
        self.edit, self.fired, taps = edit, False, list(edit.taps(lens))
        require_taps(lens.cfg, taps)
        self.taps = [
            tap if isinstance(tap, Note) else replace(tap, fn=partial(self._write, tap))
            for tap in taps
        ]

    def _write(self, tap: Tap, x: Tensor, place: Place) -> Tensor | None:
        if (new := tap.fn(x, place)) is None:
            return None
        try:
            new = new.expand_as(x)
        except (AttributeError, RuntimeError):
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise HeadwiseError(
                f"{self.edit!r} must write a tensor of {list(x.shape)} or None, not {got}."
            ) from None
        self.fired = True
        return new

    def require_fired(self) -> None:
        if not self.fired:
            raise HeadwiseError(
                f"{self.edit!r} never fired: nothing that ran through this Lens inside the block "
                "reached its positions or steps, or met its conditions."
            )
