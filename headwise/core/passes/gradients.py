"""Gradients at a site, taken with respect to a zero that is added there.

That gives the total derivative for only the heads and rows asked for, with frozen weights too, and
also where the loss reads the very same site.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from headwise.core.passes.memory import explained
from headwise.core.passes.taps import Place, Tap, precise


def adding_zero(tap: Tap, zeros: dict[Tap, Tensor]) -> Tap:
    """A write where `tap` reads. Its zero is put in `zeros` when the pass gets there."""

    def add(x: Tensor, _: Place) -> Tensor:
        zeros[tap] = precise(x.new_zeros(())).expand_as(x).requires_grad_()
        return x + zeros[tap]

    return replace(tap, fn=add)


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
    with explained():
        return list(torch.autograd.grad(loss, leaves, along, materialize_grads=True, **options))


@contextmanager
def with_gradients(enabled: bool = True) -> Iterator[None]:
    """Whatever the caller has switched off. Tensors made here can enter a later graph."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield
