"""What the two losses are differentiated with respect to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from headwise.core.memory import require_room
from headwise.core.nudge import Nudge
from headwise.core.points import Point
from headwise.core.taps import precise
from headwise.core.trunk import Trunk
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.prompt import Prompt, Where

SPACES = ("embeddings", "tokens", "pixels", "weights")


@dataclass(frozen=True)
class Space:
    nudge: Nudge
    """On the embeddings. It also marks where the pass must begin."""
    own_leaves: Sequence[Tensor] = ()
    lift: Callable[[Tensor], Tensor] = precise
    of_weights: bool = False

    @property
    def leaves(self) -> Sequence[Tensor]:
        return self.own_leaves or [self.nudge.zero]

    def vector(self, gradients: Sequence[Tensor]) -> Float[Tensor, " n"]:
        """The leaves' gradients as one vector. Linear, so a second derivative passes through."""
        return torch.cat([self.lift(g).flatten().to(gradients[0].device) for g in gradients])


@contextmanager
def opened(trunk: Trunk, prompt: Prompt, name: str, span: Where) -> Iterator[Space]:
    require_choice("space", name, SPACES)
    anatomy = trunk.engine.anatomy
    if name == "pixels":
        with _pixels(trunk, prompt, span) as space:
            yield space
        return
    if (
        name == "tokens"
        and prompt.pictures
        and set(prompt.positions(span)) & set(prompt.positions("image"))
    ):
        raise HeadwiseError("Image tokens are not one-hot. Use their embeddings, or their pixels.")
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
        yield Space(Nudge(Point("embed"), [0]), weights, of_weights=True)
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


@contextmanager
def _pixels(trunk: Trunk, prompt: Prompt, span: Where) -> Iterator[Space]:
    """The processor's pixel tensor: what the tower really reads, so its gradient is exact."""
    engine = trunk.engine
    pictures = [prompt.pictures[index] for index in prompt.pictures_in(span)]
    if any(prompt.pictures.count(picture) > 1 for picture in pictures):
        raise HeadwiseError(
            "This prompt holds the same picture twice, so its pixels are ambiguous."
        )
    inputs = [engine.vision.inputs(picture) for picture in pictures]
    leaves = [each["pixel_values"].to(engine.anatomy.dtype).requires_grad_() for each in inputs]
    n_bytes = sum(map(engine.vision.unfused_bytes, inputs))
    require_room(n_bytes, engine.anatomy.device, "Use fewer tiles, or the image's embeddings.")
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        seen = {
            picture: engine.features(picture, {**each, "pixel_values": leaf})
            for picture, each, leaf in zip(pictures, inputs, leaves, strict=True)
        }
    try:
        trunk.see(seen)
        yield Space(Nudge(Point("embed"), prompt.positions(span)), leaves)
    finally:
        trunk.see({picture: features.detach() for picture, features in seen.items()})
