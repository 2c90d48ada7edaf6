"""Runs passes under whatever edits and raw hooks are attached."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwise.core.anatomy import Anatomy
from headwise.core.batch import Batch
from headwise.core.forward import Pass
from headwise.core.kernels import Kernels
from headwise.core.past import Past
from headwise.core.points import Point
from headwise.core.taps import Place, Readings, Tap
from headwise.records.errors import HeadwiseError

if TYPE_CHECKING:
    from headwise.core.trunk import Trunk


class Outcome(NamedTuple):
    readings: Readings
    past: Past | None
    """Keys and values of every column, if they were asked for."""


class Engine:
    def __init__(self, anatomy: Anatomy, hook_points: Mapping[Point, nn.Module]) -> None:
        self.anatomy = anatomy
        self.edits: tuple[Tap, ...] = ()
        self.closed = False
        self.lent_trunk: Trunk | None = None
        self._hook_points = hook_points
        self._kernels = Kernels(anatomy)

    @property
    def raw_hooks(self) -> dict[Point, nn.Module]:
        """While there is one, passes must see the whole sequence and the caller's own batch."""
        return {
            point: module
            for point, module in self._hook_points.items()
            if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        }

    def run(
        self,
        batch: Batch,
        reads: Iterable[Tap] = (),
        *,
        writes: Iterable[Tap] = (),
        past: Past | None = None,
        first_layer: int = 0,
        keep: bool = False,
        unfused: bool = False,
        stock_kernels: bool = False,
    ) -> Outcome:
        """One pass over the columns after `past`.

        Blocks below `first_layer` are skipped, for a write to supply the stream there. `keep`
        returns keys and values. `unfused` allows a second derivative. `stock_kernels` lets
        gradients reach the weights.
        """
        if self.closed:
            raise HeadwiseError(
                "This Lens is closed. Make a new one with hw.Lens(model, tokenizer)."
            )
        offsets = [_OFFSETS] if any(prompt.offsets for prompt in batch.prompts) else []
        one = Pass(
            self.anatomy,
            batch,
            past,
            edits=[*offsets, *self.edits],
            hooks=self.raw_hooks,
            writes=writes,
            reads=reads,
            first_layer=first_layer,
            keep=keep,
            unfused=unfused,
        )
        with nullcontext() if stock_kernels else self._kernels.lent():
            one.run()
        return Outcome(one.readings, Past(tuple(one.kept)) if keep else None)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Track gradients even where the caller has switched them off, as notebooks often do."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _add_offsets(
    embeddings: Float[Tensor, "batch row d_model"], place: Place
) -> Float[Tensor, "batch row d_model"]:
    prompts, positions = place.batch.prompts, place.positions
    total = torch.zeros(len(prompts), *embeddings.shape[1:], dtype=torch.float64)
    for row, prompt in enumerate(prompts):
        for offset in prompt.offsets:
            here = positions[row % len(positions), :, None] == prompt.spans[offset.span]
            columns, members = here.nonzero(as_tuple=True)
            total[row, columns] += offset.values[members]
    return embeddings + total.to(embeddings)


_OFFSETS = Tap(Point("embed"), _add_offsets)
