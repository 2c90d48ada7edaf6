"""Joining tokens into blocks, so that a long prompt fits a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import MAIN_SPANS, OUTSIDE_SPANS, Prompt
from headwise.viz.style import readable


@dataclass(frozen=True)
class Blocks:
    """Runs of the positions along one axis. No block lies in two spans."""

    members: list[list[int]]
    spans: list[str]
    notes: list[str]
    """What was joined, for the view to say."""

    @classmethod
    def of(
        cls, prompt: Prompt, positions: Sequence[int], most: int, *, fold_images: bool
    ) -> "Blocks":
        if max(positions) >= len(prompt):
            raise HeadwiseError(
                f"These values reach position {max(positions)}, and the prompt has {len(prompt)} "
                "tokens. For a generated answer, give answer.as_target()."
            )
        names = [name for name in MAIN_SPANS if name in prompt.spans]
        names += [
            name for name in prompt.spans if name not in names and not prompt.is_picture_span(name)
        ]
        span_at = {position: name for name in names for position in prompt.positions(name)}
        folded: dict[int, int] = {}
        for index in range(len(prompt.pictures) if fold_images else 0):
            first, *_, last = prompt.picture_positions(index)
            folded |= dict.fromkeys(
                range(first, last + 1), index
            )  # with the marks between its tiles

        def key(position: int) -> tuple[str, int | None]:
            return "image" if position in folded else span_at.get(
                position, OUTSIDE_SPANS
            ), folded.get(position)

        runs = [(span, picture, list(run)) for (span, picture), run in groupby(positions, key)]
        for size in range(1, len(positions) + 1):
            cuts = [
                (span, run, size if picture is None else len(run)) for span, picture, run in runs
            ]
            found = [(span, run[i : i + n]) for span, run, n in cuts for i in range(0, len(run), n)]
            if len(found) <= most:
                break
        notes = ["Each picture's tokens are joined."] if folded.keys() & set(positions) else []
        if size > 1:
            notes.append(f"Neighbouring tokens are joined in blocks of up to {size}.")
        return cls([run for _, run in found], [span for span, _ in found], notes)

    def labels(self, prompt: Prompt) -> list[str]:
        def label(run: list[int], span: str) -> str:
            token = readable(prompt.tokens[run[0]]) if prompt.tokens else str(run[0])
            if len(run) == 1:
                return token
            return f"{'image' if span == 'image' else token + '…'} ({run[0]}–{run[-1]})"

        return list(map(label, self.members, self.spans))

    def summed(self, values: NDArray[np.floating], axis: int) -> NDArray[np.floating]:
        starts = np.cumsum([0, *map(len, self.members[:-1])])
        return np.add.reduceat(values, starts, axis)
