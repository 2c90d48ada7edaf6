"""One pass with its graph kept, so that several of its results can be differentiated."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.forward_ad import dual_level, unpack_dual

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.gradients import gradients
from headwise.core.passes.losses import Loss, Measure, Value
from headwise.core.passes.memory import PassSize, room_for_results
from headwise.core.passes.sites import SITES, Point, Site
from headwise.core.passes.taps import Place, Readings, Tap, precise
from headwise.probes.controls import read_outs
from headwise.probes.spaces import Slope, Space
from headwise.records.prompt import Prompt

_MOST_TOKENS_TOGETHER = 512
_MOST_TWICE = 1 << 30  # bytes of graph; a second derivative then keeps about three times that
_LARGEST_CHANGE = 1 / 16  # leaves float16 room for a derivative to grow, and to shrink
_forward_mode = threading.RLock()  # PyTorch has one level of it for the whole process
AtHeads = Float[Tensor, "layer head n"]


@dataclass(frozen=True)
class LossGraph:
    anatomy: Anatomy
    space: Space
    site: Site | None
    attention_losses: Sequence[Loss]
    target: Value
    attention: Sequence[Value]
    logits: Float[Tensor, "1 row vocab"]
    space_leaves: Sequence[Tensor]
    head_leaves: Sequence[Tensor]
    visible: Bool[Tensor, "layer head n"] | None
    """Which scores are not masked, where the site is the scores."""
    twice: bool
    """Whether it is small enough to be differentiated twice."""
    together: int
    """How many gradients one backward pass should take."""

    @classmethod
    def of(
        cls, lens: Lens, prompt: Prompt, losses: Sequence[Loss], space: Space, site: str | None
    ) -> "LossGraph":
        """The first loss is the target's. Gradients are also taken at any `site` of the heads."""
        anatomy, rows = lens.cfg, prompt.output_rows
        at = SITES[site] if site else None
        columns = range(len(prompt)) if at and at.head_axis == "kv_head" else rows
        heads = [Tap(Point(site, i), _unmasked, columns) for i in range(anatomy.n_layers) if site]
        logits = Tap(Point("logits"), columns=rows, grad=False)
        computed = len(prompt) - min(*space.tap.columns or (), columns[0])
        weights = [computed * anatomy.n_heads] * anatomy.n_layers
        size = PassSize(1, computed, len(prompt), len(rows), weights, keeps=False, tracked=True)
        most = min(_MOST_TWICE, room_for_results(anatomy.device) // 3)
        twice = size.needs(anatomy) + space.own_bytes <= most
        reading = lens.read(
            prompt,
            [space.tap, *heads, logits, *losses],
            keep_graph=True if twice else "once",
            **space.tracked(twice),
        )
        # A raw hook must see plain tensors.
        apart = lens.raw_hooks or anatomy.has_own_kernels or space.has_own_leaves or not twice
        room = min(lens.chunks.tokens, _MOST_TOKENS_TOGETHER)
        masks = [reading[tap] for tap in heads]
        return cls(
            anatomy,
            space,
            at,
            losses[1:],
            target=reading[losses[0]],
            attention=[reading[loss] for loss in losses[1:]],
            logits=precise(reading[logits]),
            space_leaves=space.leaves(reading),
            head_leaves=[reading.zeros[tap] for tap in heads],
            visible=_by_head(at, masks) if site == "scores" else None,
            twice=twice,
            together=1 if apart else max(1, room // computed),
        )

    def gradients(
        self, of: Tensor, *, along: Tensor | None = None, differentiable: bool = False
    ) -> tuple[Slope, AtHeads]:
        """In the space, and at the heads."""
        leaves, split = [*self.space_leaves, *self.head_leaves], len(self.space_leaves)
        found = gradients(of, leaves, along=along, retain=True, differentiable=differentiable)
        slope = Slope(found[:split], self.space.entries(found[:split]))
        return slope, _by_head(self.site, found[split:])

    def scaled_step(self, slope: Slope) -> tuple[Sequence[Tensor], float]:
        """The leaves' change along `slope`, and what it was divided by."""
        step = self.space.step(slope)
        scale = max(float(x.abs().max()) for x in step) / _LARGEST_CHANGE or 1.0
        return [x.div_(scale) for x in step], scale

    def head_changes(self, slope: Slope, which: Sequence[int]) -> Float[Tensor, "loss layer head"]:
        """Each head's part of some attention losses, differentiated along `slope`.

        This takes one more pass, in forward mode, and so keeps no graph.
        """
        space, (step, scale) = self.space, self.scaled_step(slope)
        changes = [_HeadChanges(self.attention_losses[index]) for index in which]
        # Under autocast, PyTorch gives some derivatives another precision than their values.
        exact = (
            torch.autocast(self.anatomy.device.type, enabled=False)
            if self.anatomy.autocast
            else nullcontext()
        )
        with _forward_mode, dual_level(), exact, torch.no_grad():
            options = space.moving(step)
            reading = space.lens.read(space.prompt, [space.tap, *changes], **options)
        return scale * torch.cat([reading[each].terms["change"].cpu().double() for each in changes])


class Parts:
    """The parts of the attention losses that are sums over heads, and how a step changes each."""

    def __init__(self, graph: LossGraph) -> None:
        self.graph = graph
        tables = {i: v.by_head for i, v in enumerate(graph.attention) if v.by_head is not None}
        self.losses = list(tables)
        # The gradient of Σ w_h·L_h is linear in w. Differentiating its product with another
        # gradient with respect to w gives every head's inner product in one more backward pass.
        self._weights = [torch.ones_like(x, requires_grad=True) for x in tables.values()]
        self.summed: tuple[Slope, AtHeads] | None = None
        """The gradients of them all together, where the graph allows a second derivative."""
        if tables and graph.twice:
            weighted = torch.stack(list(map(torch.mul, tables.values(), self._weights)))
            self.summed = graph.gradients(weighted, differentiable=True)

    def slopes(self, loss: Tensor, along: Tensor | None = None) -> tuple[Slope, Tensor, Tensor]:
        """A gradient in the space and at the heads, and each part's change in a unit step of it."""
        graph = self.graph
        slope, heads = graph.gradients(loss, along=along)
        if not self.losses:
            return slope, heads, slope.entries[:0]
        if self.summed and not graph.space.has_own_leaves:
            unit = torch.nn.functional.normalize(slope.entries.cpu().double(), dim=0, eps=1e-300)
            return slope, heads, self._by_weights(self.summed[0].entries, unit)
        if self.summed:
            step, scale = graph.scaled_step(slope)
            pairs = zip(self.summed[0].at_leaves, step, strict=True)
            product = torch.stack([(precise(x) * y.to(x.device)).sum().cpu() for x, y in pairs])
            changes = scale * self._by_weights(product, None).cpu().double()
        else:
            changes = graph.head_changes(slope, self.losses)
        return slope, heads, changes / (graph.space.inner(slope, slope) ** 0.5 or 1.0)

    def _by_weights(self, of: Tensor, along: Tensor | None) -> Float[Tensor, "loss layer head"]:
        return torch.cat(gradients(of, self._weights, along=along, retain=True))

    def controls(self, count: int, seed: int) -> Iterator[tuple[Slope, Tensor, Tensor]]:
        """The `slopes` of random read-outs of the logits.

        Several share each backward pass, whose few rows would leave the processor idle.
        """
        logits = self.graph.logits
        directions = torch.stack(list(read_outs(count, logits.shape[-1], seed)))
        slopes = partial(self.slopes, logits)
        for some in directions.to(logits.dtype).split(self.graph.together):
            if len(some) == 1:
                yield slopes(some[0])
                continue
            slope, *rest = torch.vmap(slopes)(some)
            for entries, at_heads, products in zip(slope.entries, *rest, strict=True):
                yield Slope((), entries), at_heads, products


@dataclass(frozen=True)
class _HeadChanges(Loss):
    loss: Loss

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        measure = self.loss.measure(anatomy, prompt)

        def value(readings: Readings) -> Value:
            found = measure.value(readings)
            assert found.by_head is not None
            table, change = unpack_dual(found.by_head)
            return replace(found, terms={"change": 0 * table if change is None else change})

        return Measure(measure.reads, value)


def _unmasked(x: Tensor, _: Place) -> Tensor:
    return ~x.isneginf()


def _by_head(site: Site | None, tensors: Sequence[Tensor]) -> AtHeads:
    if site is None:
        return torch.empty(0)
    axis = site.axis(site.head_axis or "")
    return torch.stack([x.movedim(axis, 1)[0].flatten(1).cpu() for x in tensors])
