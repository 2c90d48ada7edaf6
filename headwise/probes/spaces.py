"""What the two losses are differentiated with respect to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwise.core.lens import Lens
from headwise.core.model.vision.base import Seen
from headwise.core.passes.memory import require_room
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.prompt import Prompt, Where

SPACES = ("embeddings", "tokens", "pixels", "weights")


@dataclass(frozen=True)
class Space:
    embeddings: Tap
    """It also marks where the pass must begin."""
    own_leaves: Sequence[Tensor] = ()
    lift: Callable[[Tensor], Tensor] = precise
    pictures: Seen | None = None
    weights: Mapping[nn.Module, Tensor] | None = None

    def vector(self, gradients: Sequence[Tensor]) -> Float[Tensor, " n"]:
        """The leaves' gradients as one vector. Linear, so a second derivative passes through."""
        return torch.cat([self.lift(g).flatten().to(gradients[0].device) for g in gradients])


def space_of(lens: Lens, prompt: Prompt, name: str, span: Where) -> Space:
    require_choice("space", name, SPACES)
    if name == "weights":
        modules = [module for block in lens.cfg.blocks for module in (*block.qkv, block.out)]
        # Leaves on the same memory, so that the model's own flags need no change.
        leaves = {m: cast(Tensor, m.weight).detach().requires_grad_() for m in modules}
        return Space(Tap(Point("embed"), columns=[0]), list(leaves.values()), weights=leaves)
    if name == "pixels":
        return _pixels(lens, prompt, span)
    columns = prompt.positions(span)
    if name == "tokens" and prompt.pictures and set(columns) & set(prompt.positions("image")):
        raise HeadwiseError("Image tokens are not one-hot. Use their embeddings, or their pixels.")
    lift = lens.cfg.token_gradient if name == "tokens" else precise
    return Space(Tap(Point("embed"), columns=columns), lift=lift)


def _pixels(lens: Lens, prompt: Prompt, span: Where) -> Space:
    """The processor's pixel tensor: what the tower really reads, so its gradient is exact."""
    pictures = [prompt.pictures[index] for index in prompt.pictures_in(span)]
    if any(prompt.pictures.count(picture) > 1 for picture in pictures):
        raise HeadwiseError(
            "This prompt holds the same picture twice, so its pixels are ambiguous."
        )
    inputs = [lens.vision.inputs(picture) for picture in pictures]
    leaves = [each["pixel_values"].to(lens.cfg.dtype).requires_grad_() for each in inputs]
    n_bytes = sum(map(lens.vision.unfused_bytes, inputs))
    require_room(n_bytes, lens.cfg.device, "Use fewer tiles, or the image's embeddings.")
    seen = {  # the fused kernels have no second derivative
        picture: lens.features(picture, {**each, "pixel_values": leaf}, unfused=True)
        for picture, each, leaf in zip(pictures, inputs, leaves, strict=True)
    }
    return Space(Tap(Point("embed"), columns=prompt.positions(span)), leaves, pictures=seen)
