"""Keys and values of columns already computed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class Segment(NamedTuple):
    """A stretch of columns. With a smaller batch than the pass, neighbours share each entry."""

    keys: Float[Tensor, "#batch kv_head column d_head"]
    values: Float[Tensor, "#batch kv_head column d_head"]

    @property
    def width(self) -> int:
        return self.keys.shape[2]


Segments = tuple[Segment, ...]


def joined(earlier: Segments, new: Segment) -> Segments:
    """Append a segment. One that several sequences share stays apart, and is never copied."""
    if not earlier or len(earlier[-1].keys) != len(new.keys):
        return (*earlier, new)
    last = earlier[-1]
    keys, values = torch.cat([last.keys, new.keys], 2), torch.cat([last.values, new.values], 2)
    return (*earlier[:-1], Segment(keys, values))


@dataclass(frozen=True)
class KeysValues:
    """Never changed in place, so any number of branches can stand on one."""

    layers: tuple[Segments, ...]
    notes: Mapping[Hashable, Segments]
    """What edits have noted about each column, stored as if it were keys."""
    conditions: Hashable
    """The edits and precision that they were computed under."""

    @property
    def width(self) -> int:
        return sum(segment.width for segment in self.layers[0])

    def _each(self, change: Callable[[Segments], Segments]) -> "KeysValues":
        notes = {note: change(segments) for note, segments in self.notes.items()}
        return KeysValues(tuple(map(change, self.layers)), notes, self.conditions)

    def cut(self, width: int) -> "KeysValues | None":
        """The first `width` columns, as views."""

        def first(segments: Segments) -> Segments:
            kept, left = [], width
            for keys, values in segments:
                if left > 0:
                    kept.append(Segment(keys[:, :, :left], values[:, :, :left]))
                left -= keys.shape[2]
            return tuple(kept)

        return self._each(first) if width else None

    def select(self, sequences: Sequence[int], batch: int) -> "KeysValues":
        """For these of `batch`. A segment is copied only if its sharers no longer adjoin."""

        @cache
        def index(owners: int, device: torch.device) -> Tensor | None:
            wanted, sharers = [i * owners // batch for i in sequences], len(sequences) / owners
            in_place = sharers.is_integer() and wanted == [i // sharers for i in range(len(wanted))]
            return None if in_place else torch.tensor(wanted, device=device)

        def picked(segments: Segments) -> Segments:
            found: Segments = ()
            for keys, values in segments:
                if (at := index(len(keys), keys.device)) is not None:
                    keys, values = keys.index_select(0, at), values.index_select(0, at)
                found = joined(found, Segment(keys, values))
            return found

        return self._each(picked)
