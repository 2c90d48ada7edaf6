"""What the two losses are differentiated with respect to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.anatomy import Anatomy
from headwise.core.nudge import Nudge
from headwise.core.points import Point
from headwise.core.taps import precise
from headwise.records.errors import require_choice
from headwise.records.prompt import Prompt, Where

SPACES = ("embeddings", "tokens", "weights")


@dataclass(frozen=True)
class Space:
    nudge: Nudge
    """On the embeddings. It also marks where the pass must begin."""
    weights: Sequence[Tensor] = ()
    lift: Callable[[Tensor], Tensor] = precise

    @property
    def leaves(self) -> Sequence[Tensor]:
        return self.weights or [self.nudge.zero]

    def vector(self, gradients: Sequence[Tensor]) -> Float[Tensor, " n"]:
        """The leaves' gradients as one vector. Linear, so a second derivative passes through."""
        return torch.cat([self.lift(g).flatten().to(gradients[0].device) for g in gradients])


@contextmanager
def opened(anatomy: Anatomy, prompt: Prompt, name: str, span: Where) -> Iterator[Space]:
    require_choice("space", name, SPACES)
    if name != "weights":
        nudge = Nudge(Point("embed"), prompt.positions(span))
        yield Space(nudge, lift=anatomy.token_gradient if name == "tokens" else precise)
        return
    modules = [module for block in anatomy.blocks for module in (*block.qkv, block.out)]
    weights = [module.get_parameter("weight") for module in modules]
    frozen = [weight for weight in weights if not weight.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield Space(Nudge(Point("embed"), [0]), weights)
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
