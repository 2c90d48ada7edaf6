"""One prompt's side of a sweep: what an edit would write, and passes that write one head of it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwise.core.branching import LayerTrunk
from headwise.core.engine import with_gradients
from headwise.core.lens import Lens
from headwise.core.loss import require_finite
from headwise.core.nudge import Nudge, gradients
from headwise.core.points import SITES, Point
from headwise.core.taps import Note, Place, Readings, Tap, precise, whole
from headwise.interventions.metrics import Part, Scorer
from headwise.probes.capturing import Selection
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt


class Variant(NamedTuple):
    layer: int
    head: int
    """0 at a site with no heads."""
    slot: int | None
    """Which of the swept positions, or None for all of them at once."""


class Route(NamedTuple):
    """For path patching: what is held at its own value, and where the change may arrive."""

    frozen: tuple[str, ...]
    receivers: Selection | None


class Subject:
    """Nothing before the edited site differs between variants, so the edit is worked out once."""

    def __init__(
        self,
        lens: Lens,
        prompt: Prompt,
        edit: Sequence[Tap],
        slots: Sequence[int],
        reads: Sequence[Tap],
        route: Route | None,
    ) -> None:
        self.lens, self.prompt, self.slots, self.reads, self.route = (
            lens,
            prompt,
            slots,
            reads,
            route,
        )
        notes = [tap for tap in edit if isinstance(tap, Note)]
        edit = [tap for tap in edit if not isinstance(tap, Note)]
        self.site_name = edit[0].point.site
        self.site = SITES[self.site_name]
        tried = [Tap(tap.point, partial(_old_and_new, tap)) for tap in edit]
        layers = range(lens.cfg.n_layers)
        held = [
            Tap(Point(site, i), whole) for site in (route.frozen if route else ()) for i in layers
        ]
        self.trunk = LayerTrunk(lens.engine, prompt, [*notes, *reads, *tried, *held])
        readings = self.trunk.readings
        self.held = {tap.point: readings.pop(tap) for tap in held}
        self.old: dict[int, Tensor] = {}
        self.new: dict[int, Tensor] = {}
        for tap in tried:
            self.old[tap.point.layer or 0], self.new[tap.point.layer or 0] = readings.pop(tap)
        if all(new is self.old[layer] for layer, new in self.new.items()):
            raise HeadwiseError(f"The swept edit never fired on {prompt.question[:40]!r}.")
        stop = self.trunk.stop(prompt, reads)
        self._changed = {
            layer: (self._by_head_and_row(new != self.old[layer]) > 0)[:, :stop].tolist()
            for layer, new in self.new.items()
        }

    def _by_head_and_row(self, x: Tensor) -> Float[Tensor, "head row"]:
        """Sum over every other axis."""
        x = x.movedim(self.site.axis("row"), -1)
        if self.site.head_axis is None:
            return x.sum(1)
        return x[0].sum(1)

    def departure(self, variant: Variant) -> int | None:
        """The first column that the variant changes, or None if none that the metric can feel."""
        receivers = self.route and self.route.receivers
        if receivers and variant.layer >= max(receivers.layers):
            return None
        changed = self._changed[variant.layer][variant.head]
        columns = range(len(changed)) if variant.slot is None else [self.slots[variant.slot]]
        return next((c for c in columns if c < len(changed) and changed[c]), None)

    def run(self, variants: Sequence[Variant], start: int) -> Readings:
        """The metric's readings for variants in rising order of layer."""
        layers = [variant.layer for variant in variants]
        receivers = self.route and self.route.receivers
        end = max(receivers.layers) if receivers else self.lens.cfg.n_layers
        writes = [
            Tap(point, partial(self._hold, self.held[point]))
            for point in self.held
            if layers[0] <= (point.layer or 0) < end
        ]
        writes += [
            Tap(Point(self.site_name, layer), partial(self._write, variants))
            for layer in set(layers)
        ]
        if not receivers:
            return self.trunk.branch(layers, start, writes, self.reads)
        columns = self.trunk.whole_pictures(
            self.prompt, start, self.trunk.stop(self.prompt, self.reads)
        )
        arriving = self.trunk.branch(layers, start, writes, receivers.reads(columns))
        deliveries = [
            Tap(tap.point, partial(_deliver, receivers, values), columns)
            for tap, values in arriving.items()
        ]
        return self.trunk.branch(
            [min(receivers.layers)] * len(layers), start, deliveries, self.reads
        )

    def _hold(self, own: Tensor, x: Tensor, place: Place) -> Tensor:
        return _window(own, x, place).expand_as(x).contiguous()

    def _write(self, variants: Sequence[Variant], x: Tensor, place: Place) -> Tensor:
        layer, present = place.point.layer or 0, variants[: len(x)]

        def along(axis: str | None, mask: Bool[Tensor, "batch n"]) -> Tensor:
            return mask.reshape(len(x), *(-1 if own == axis else 1 for own in self.site.axes))

        chosen = along(None, torch.tensor([variant.layer == layer for variant in present]))
        if axis := self.site.head_axis:
            heads = torch.tensor([variant.head for variant in present])
            chosen = chosen & along(
                axis, heads[:, None] == torch.arange(x.shape[self.site.axis(axis)])
            )
        if present[0].slot is not None:
            columns = torch.tensor([self.slots[variant.slot or 0] for variant in present])
            chosen = chosen & along("row", columns[:, None] == torch.tensor(place.columns))
        return torch.where(chosen.to(x.device), _window(self.new[layer], x, place), x)

    def effects(
        self, scorer: Scorer, index: int, slope: Part
    ) -> dict[int, Float[Tensor, "head row"]]:
        """First-order estimates of the change in the metric, from one backward pass."""
        columns = range(len(self.prompt))
        nudges = {layer: Nudge(Point(self.site_name, layer), columns) for layer in self.new}
        with with_gradients():
            readings = self.trunk.run(
                self.prompt, self.reads, nudges=[n.tap for n in nudges.values()]
            )
            found = gradients(
                scorer.part(index, readings) * slope, [n.zero for n in nudges.values()]
            )
        effects = {}
        for layer, gradient in zip(nudges, found, strict=True):
            old, new = precise(self.old[layer]), precise(self.new[layer])
            change = torch.where(new == old, 0, new - old)  # masked scores are -inf in both
            effects[layer] = self._by_head_and_row(gradient * change).cpu()
            require_finite(effects[layer], "The first-order estimate")
        return effects


def _old_and_new(edit: Tap, x: Tensor, place: Place) -> tuple[Tensor, Tensor]:
    new = edit.fn(x, place)
    return x, x if new is None else new.to(x)


def _window(whole_sequence: Tensor, x: Tensor, place: Place) -> Tensor:
    """The part of a whole-sequence tensor that `x` covers."""
    axis = SITES[place.point.site].axis("row")
    rows = whole_sequence.narrow(axis, place.columns[0], len(place.columns))
    return rows[..., : x.shape[-1]]


def _deliver(receivers: Selection, values: Tensor, x: Tensor, place: Place) -> Tensor:
    site = SITES[place.point.site]
    heads = torch.tensor(receivers.heads_at(place.point), device=x.device)
    return x.index_copy(site.axis(site.head_axis or ""), heads, values)
