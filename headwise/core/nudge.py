"""Gradients at a site, taken with respect to a zero that is added there.

That gives the total derivative for only the heads and rows asked for, with frozen weights too, and
also where the loss reads the very same site.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from headwise.core.points import SITES, Point
from headwise.core.taps import Place, Tap, precise


class Nudge:
    def __init__(
        self, point: Point, columns: Sequence[int], heads: Sequence[int] | None = None
    ) -> None:
        self.point, self.columns, self.heads = point, columns, heads
        self.zero = torch.empty(0)
        """Shaped when the pass reaches the site."""

    @property
    def tap(self) -> Tap:
        return Tap(self.point, self._add, self.columns)

    def _add(self, x: Tensor, _: Place) -> Tensor:
        x = precise(x)
        if self.heads is None:
            self.zero = torch.zeros_like(x, requires_grad=True)
            return x + self.zero
        site = SITES[self.point.site]
        axis, heads = site.axis(site.head_axis or ""), torch.tensor(self.heads, device=x.device)
        self.zero = torch.zeros_like(x.index_select(axis, heads), requires_grad=True)
        return x.index_add(axis, heads, self.zero)


def gradients(
    loss: Tensor,
    leaves: Sequence[Tensor],
    *,
    along: Tensor | None = None,
    retain: bool = False,
    differentiable: bool = False,
) -> list[Tensor]:
    """The gradient of `(loss * along).sum()` for each leaf; zeros for one not reached."""
    if not loss.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    along = torch.ones_like(loss) if along is None else along.to(loss).expand_as(loss)
    options = {"retain_graph": retain, "create_graph": differentiable}
    return list(torch.autograd.grad(loss, leaves, along, materialize_grads=True, **options))
