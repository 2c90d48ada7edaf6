"""Taps: functions that declare where they read or write, and so keep the fast paths open.

A tap may be handed any stretch of the sequence and any number of variants of it. It learns which
from its `Place`, and must treat each position by itself.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from headwise.core.batch import Batch, Pick
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.keys_values import Segments
from headwise.core.passes.sites import SITES, Point, axis_sizes, hookable_sites
from headwise.records.arguments import whole_numbers
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.prompt import Prompt


class Form(NamedTuple):
    """How a layer turns q·k into attention weights."""

    scale: float = 1.0
    softcap: float | None = None
    sinks: Float[Tensor, " head"] | None = None
    """Each head's score for attending to nothing. With these, a row's weights sum to under one."""

    def with_sinks(self, scores: Float[Tensor, "batch head row key"]) -> Tensor:
        """All that the softmax is over. Any sink comes last."""
        if self.sinks is None:
            return scores
        sinks = self.sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1)

    def of_heads(self, index: Int[Tensor, " head"]) -> "Form":
        return self if self.sinks is None else self._replace(sinks=self.sinks[index])


@dataclass(frozen=True)
class Place:
    """What the tensor handed to a tap covers."""

    point: Point
    batch: Batch
    columns: Sequence[int]
    form: Form = field(default_factory=Form)
    visible: Bool[Tensor, "#batch 1 row key"] | None = None
    """At scores and patterns, the model's own mask."""
    heads: Sequence[int] | None = None
    """Those along the head axis, if not all."""
    sequences: Sequence[int] | None = None
    """Those of the pass that `batch` holds, if not all."""
    notes: Mapping["Note", Segments] = field(default_factory=dict)

    def note(self, fn: Callable[..., Any]) -> Shaped[Tensor, "batch key"]:
        """What the `Note` with this function, in this layer, has said of every column so far."""
        notes = (
            s for n, s in self.notes.items() if n.fn == fn and n.point.layer == self.point.layer
        )
        parts = [segment.keys[:, 0, :, 0] for segment in next(notes)]
        size = max(map(len, parts))
        whole = torch.cat([part.repeat_interleave(size // len(part), 0) for part in parts], 1)
        return whole if self.sequences is None else whole[list(self.sequences)]

    def only(self, sequences: list[int]) -> "Place":
        visible = self.visible
        visible = visible if visible is None or len(visible) == 1 else visible[sequences]
        batch = self.batch.select(sequences)
        return replace(self, batch=batch, visible=visible, sequences=sequences)

    @property
    def positions(self) -> Int[Tensor, "#batch row"]:
        """Absolute positions along the tensor's row axis; -1 at padding."""
        return self.batch.positions[:, list(self.columns)]

    def keys_at(self, where: Pick) -> Bool[Tensor, "#batch 1 1 key"]:
        """At scores and patterns, which keys are at these positions."""
        assert self.visible is not None
        return self.batch.columns_at(where)[:, None, None].to(self.visible.device)

    def rows_at(self, where: Pick) -> Bool[Tensor, "#batch row"]:
        return self.batch.columns_at(where)[:, list(self.columns)]

    def along_rows(self, mask: Bool[Tensor, "#batch row"]) -> Tensor:
        """The mask, shaped to broadcast against the site's tensors."""
        axes = SITES[self.point.site].axes
        return mask.reshape(len(mask), *(-1 if axis == "row" else 1 for axis in axes))


def whole(tensor: Tensor, _: Place) -> Tensor:
    return tensor


@dataclass(frozen=True, eq=False)
class Tap:
    """As a read, `fn` returns what to keep. As a write, the new tensor, or None to leave it.

    It is handed only its `heads`, and only its `columns` or `rows`. Neither means all.
    """

    point: Point
    fn: Callable[[Tensor, Place], Any] = whole
    columns: Sequence[int] | None = None
    """Positions as numbers from 0."""
    _: KW_ONLY
    rows: Pick | None = None
    """Positions in any other form, such as a span's name. Each prompt has its own."""
    heads: Sequence[int] | None = None
    grad: bool = True
    """Whether `lens.read(..., grad_of=)` takes the gradient here."""

    def positions(self, prompt: Prompt) -> Sequence[int] | None:
        """Those that it reads."""
        if self.rows is None:
            return self.columns
        return self.rows(prompt) if callable(self.rows) else prompt.positions(self.rows)

    def read(self, x: Tensor, place: Place) -> Any:
        x, place, _ = self._narrowed(x, place)
        return self.fn(x, place)

    def written(self, x: Tensor, place: Place) -> Tensor:
        part, place, steps = self._narrowed(x, place)
        if (new := self.fn(part, place)) is None:
            return x
        new = new.to(x)
        for outer, axis, index in reversed(steps):
            new = outer.index_copy(axis, index, new)
        return new

    def _narrowed(
        self, x: Tensor, place: Place
    ) -> tuple[Tensor, Place, list[tuple[Tensor, int, Tensor]]]:
        """The tap's part of `x`, its place, and each step by which it was cut out."""
        site, steps = SITES[self.point.site], []
        columns = self.positions(place.batch.prompts[0])
        if columns is not None and list(columns) != list(place.columns):
            index = torch.tensor(list(map(place.columns.index, columns)), device=x.device)
            visible = None if place.visible is None else place.visible[:, :, index]
            place = replace(place, columns=columns, visible=visible)
            steps.append((x, site.axis("row"), index))
            x = x.index_select(site.axis("row"), index)
        if self.heads is not None:
            among = self.heads if place.heads is None else list(map(place.heads.index, self.heads))
            axis, index = site.axis(site.head_axis or ""), torch.tensor(among, device=x.device)
            place = replace(place, heads=self.heads, form=place.form.of_heads(index))
            steps.append((x, axis, index))
            x = x.index_select(axis, index)
        return x, place, steps

    def fitted(self, batch: Batch, among: Sequence[int]) -> "Tap | None":
        """As an edit of one pass: on the columns where its positions lie, if the pass has any."""
        where = self.rows if self.columns is None else lambda _: self.columns or ()
        if where is None:
            return replace(self, fn=partial(self._edit, None))

        def edited(prompt: Prompt) -> Sequence[int]:
            if not prompt.editable:
                return ()
            return where(prompt) if callable(where) else prompt.reach(where)

        mask = batch.columns_at(edited)[:, list(among)]
        wanted = mask.any(0)
        columns = list(compress(among, wanted.tolist()))
        write = partial(self._edit, mask[:, wanted])
        return replace(self, fn=write, columns=columns, rows=None) if columns else None

    def _edit(
        self, mask: Bool[Tensor, "#batch row"] | None, x: Tensor, place: Place
    ) -> Tensor | None:
        editable = [i for i, prompt in enumerate(place.batch.prompts) if prompt.editable]
        some = len(editable) < len(place.batch.prompts)
        old, within = (x[editable], place.only(editable)) if some and editable else (x, place)
        if not editable or (new := self.fn(old, within)) is None:
            return None
        new = new.to(old).expand_as(old).contiguous()
        if some:
            new = x.index_copy(0, torch.tensor(editable, device=x.device), new)
        if mask is None or mask.all():
            return new
        return torch.where(place.along_rows(mask).to(x.device), new, x)


class Note(Tap):
    """Gives one value for each column. They are kept beside the keys, for `Place.note` to read."""


Readings = dict[Tap, Any]


def require_taps(anatomy: Anatomy, taps: Iterable[Tap]) -> None:
    sites, sizes = [*hookable_sites(anatomy), "log_pattern"], axis_sizes(anatomy, rows=0, keys=0)
    for tap in taps:
        if not (isinstance(tap, Tap) and isinstance(tap.point, Point)):
            raise HeadwiseError(f'{tap!r} is not a tap, such as extend.Tap(extend.Point("z", 9)).')
        require_choice("site", tap.point.site, sites)
        site, last = SITES[tap.point.site], anatomy.n_layers - 1
        if tap.point.layer not in (range(last + 1) if site.in_block else [None]):
            needs = f"a layer from 0 to {last}" if site.in_block else "no layer"
            raise HeadwiseError(f"There is no {tap.point}: that site takes {needs}.")
        count = sizes[site.head_axis] if site.head_axis else 0
        if tap.heads is not None and not (tap.heads and set(tap.heads) <= set(range(count))):
            raise HeadwiseError(f"{tap.point} has {count} heads, and so not {tap.heads!r}.")
        if tap.columns is not None and (
            tap.rows is not None or min(whole_numbers(tap.columns), default=-1) < 0
        ):
            raise HeadwiseError("A tap takes columns that count from 0, or else rows=.")


def precise(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The tensor in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
