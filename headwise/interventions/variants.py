"""One prompt's side of a sweep: what an edit would write, and passes that write one head of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.passes.losses import Measure, Value, require_finite
from headwise.core.passes.sites import SITES, Point
from headwise.core.passes.taps import Form, Note, Place, Readings, Tap, precise
from headwise.interventions.metrics import MetricPart
from headwise.probes.selection import Selection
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
        measure: Measure,
        route: Route | None,
    ) -> None:
        self.lens, self.prompt, self.slots = lens, prompt, slots
        self.measure, self.reads, self.route = measure, (reads := measure.reads), route
        notes = [tap for tap in edit if isinstance(tap, Note)]
        edit = [tap for tap in edit if not isinstance(tap, Note)]
        self.site_name = edit[0].point.site
        self.site = SITES[self.site_name]
        tried = [Tap(tap.point, partial(_old_and_new, tap)) for tap in edit]
        layers = range(lens.cfg.n_layers)
        held = [Tap(Point(site, i)) for site in (route.frozen if route else ()) for i in layers]
        self.branches = lens.branches(prompt, [*notes, *reads, *tried, *held])
        readings = self.branches.readings
        self.held = {tap.point: readings.pop(tap) for tap in held}
        self.old: dict[int, Tensor] = {}
        self.new: dict[int, Tensor] = {}
        self.forms: dict[int, Form] = {}
        for tap in tried:
            layer = tap.point.layer or 0
            self.old[layer], self.new[layer], self.forms[layer] = readings.pop(tap)
        if all(new is self.old[layer] for layer, new in self.new.items()):
            raise HeadwiseError(f"The swept edit never fired on {prompt.question[:40]!r}.")
        stop = self.branches.columns(0, reads).stop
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
            return self.branches.branch(layers, start, writes, self.reads)
        taps = receivers.taps(columns=self.branches.columns(start, self.reads))
        arriving = self.branches.branch(layers, start, writes, taps)
        deliveries = [replace(tap, fn=partial(_given, arriving[tap])) for tap in taps]
        return self.branches.branch(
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

    def part(self, readings: Readings) -> MetricPart:
        return self.measure.value(readings).total

    def effects(self, slope: MetricPart) -> dict[int, Float[Tensor, "head row"]]:
        """First-order estimates of the change in the metric, from one backward pass."""
        taps = {layer: Tap(Point(self.site_name, layer)) for layer in self.new}
        metric = Measure(self.reads, lambda readings: Value(self.part(readings) * slope))
        view = self.lens.using(self.branches.cache)
        reading, effects = view.read(self.prompt, list(taps.values()), grad_of=metric), {}
        for layer, tap in taps.items():
            change = _first_order_change(
                precise(self.old[layer]),
                precise(self.new[layer]),
                self.site_name,
                self.forms[layer],
            )
            effects[layer] = self._by_head_and_row(reading.grad[tap] * change).cpu()
            require_finite(effects[layer], "The first-order estimate")
        return effects


def _old_and_new(edit: Tap, x: Tensor, place: Place) -> tuple[Tensor, Tensor, Form]:
    fitted = edit.fitted(place.batch, place.columns)
    return x, fitted.written(x, place) if fitted else x, place.form


def _window(whole_sequence: Tensor, x: Tensor, place: Place) -> Tensor:
    """The part of a whole-sequence tensor that `x` covers."""
    axis = SITES[place.point.site].axis("row")
    rows = whole_sequence.narrow(axis, place.columns[0], len(place.columns))
    return rows[..., : x.shape[-1]].to(x.device)


def _given(values: Tensor, _: Tensor, __: Place) -> Tensor:
    return values


def _first_order_change(old: Tensor, new: Tensor, site: str, form: Form) -> Tensor:
    """What the gradient is to be multiplied by.

    A blocked score changes by -inf. Such a row is expanded in its weights instead, and the scores'
    gradient times each weight's ratio, new to old, is the weights' gradient times their change.
    """
    change = torch.where(new == old, 0, new - old)  # masked scores are -inf in both
    if site != "scores":
        return change
    ratio = (form.with_sinks(new).softmax(-1) / form.with_sinks(old).softmax(-1)).nan_to_num(0, 0)
    if form.sinks is not None:  # whose gradient is minus the sum of the keys'
        ratio = ratio[..., :-1] - ratio[..., -1:]
    return torch.where(change.isneginf().any(-1, keepdim=True), ratio, change)
