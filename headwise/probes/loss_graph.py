"""One pass with its graph kept, so that its results can be differentiated, twice if need be."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.gradients import gradients
from headwise.core.passes.losses import Loss, Value
from headwise.core.passes.sites import SITES, Point, Site
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.spaces import Space
from headwise.records.prompt import Prompt

_MOST_TOKENS_TOGETHER = 512
AtHeads = Float[Tensor, "layer head n"]


@dataclass(frozen=True)
class LossGraph:
    anatomy: Anatomy
    space: Space
    site: Site
    target: Value
    attention: Sequence[Value]
    logits: Float[Tensor, "1 row vocab"]
    space_leaves: Sequence[Tensor]
    head_leaves: Sequence[Tensor]
    visible: Bool[Tensor, "layer head n"] | None
    """Which scores are not masked, where the site is the scores."""
    together: int
    """How many gradients one backward pass should take."""

    @classmethod
    def of(
        cls, lens: Lens, prompt: Prompt, losses: Sequence[Loss], space: Space, site: str
    ) -> "LossGraph":
        """The first loss is the target's."""
        anatomy, rows = lens.cfg, prompt.output_rows
        columns = range(len(prompt)) if SITES[site].head_axis == "kv_head" else rows
        heads = [Tap(Point(site, i), _unmasked, columns) for i in range(anatomy.n_layers)]
        logits = Tap(Point("logits"), columns=rows, grad=False)
        reading = lens.read(
            prompt,
            [space.embeddings, *heads, logits, *losses],
            keep_graph=True,
            pictures=space.pictures,
            weights=space.weights,
        )
        # A raw hook must see plain tensors, and gradients for weights or pixels need the room.
        apart = lens.raw_hooks or space.own_leaves or anatomy.has_own_kernels
        computed = len(prompt) - min(*space.embeddings.columns or (), columns[0])
        masks = [reading[tap] for tap in heads]
        return cls(
            anatomy,
            space,
            SITES[site],
            target=reading[losses[0]],
            attention=[reading[loss] for loss in losses[1:]],
            logits=precise(reading[logits]),
            space_leaves=space.own_leaves or [reading.zeros[space.embeddings]],
            head_leaves=[reading.zeros[tap] for tap in heads],
            visible=_by_head(SITES[site], masks) if site == "scores" else None,
            together=1
            if apart
            else max(1, min(lens.chunks.tokens, _MOST_TOKENS_TOGETHER) // computed),
        )

    def gradients(
        self, of: Tensor, *, along: Tensor | None = None, differentiable: bool = False
    ) -> tuple[Float[Tensor, " n"], AtHeads]:
        """In the space, and at the heads."""
        leaves, split = [*self.space_leaves, *self.head_leaves], len(self.space_leaves)
        found = gradients(of, leaves, along=along, retain=True, differentiable=differentiable)
        return self.space.vector(found[:split]), _by_head(self.site, found[split:])


def _unmasked(x: Tensor, _: Place) -> Tensor:
    return ~x.isneginf()


def _by_head(site: Site, tensors: Sequence[Tensor]) -> AtHeads:
    axis = site.axis(site.head_axis or "")
    return torch.stack([x.movedim(axis, 1)[0].flatten(1).cpu() for x in tensors])
