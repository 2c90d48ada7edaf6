"""Holding edits on a model for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from headwise.core.protocols import Edit
from headwise.core.taps import Note, Place, Tap
from headwise.records.errors import HeadwiseError

if TYPE_CHECKING:
    from headwise.core.lens import Lens


@contextmanager
def editing(lens: "Lens", edits: Sequence[Edit]) -> Iterator[None]:
    for edit in edits:
        if not isinstance(edit, Edit):
            raise HeadwiseError(f"{edit!r} is not an edit, such as interventions.Ablate(head).")
    unfired = dict(enumerate(edits))

    def watched(index: int, tap: Tap) -> Tap:
        def write(x: Tensor, place: Place) -> Tensor | None:
            rows = [row for row, prompt in enumerate(place.batch.prompts) if prompt.editable]
            new: Tensor | None = None
            if len(rows) == len(place.batch.prompts):
                new = tap.fn(x, place)
            elif rows and (part := tap.fn(x[rows], place.only(rows))) is not None:
                new = x.index_copy(0, torch.tensor(rows, device=x.device), part.to(x))
            if new is not None:
                unfired.pop(index, None)
            return new

        return tap if isinstance(tap, Note) else replace(tap, fn=write)

    taps = [watched(index, tap) for index, edit in enumerate(edits) for tap in edit.taps(lens)]
    outer = lens.edits, lens.engine.edits
    try:
        lens.edits, lens.engine.edits = (*outer[0], *edits), (*outer[1], *taps)
        yield
    finally:
        lens.edits, lens.engine.edits = outer
    if unfired:
        raise HeadwiseError(
            f"{next(iter(unfired.values()))!r} never fired: nothing that ran through this Lens "
            "inside the block reached its positions or steps, or met its conditions."
        )
