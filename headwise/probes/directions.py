"""Carrying a direction back through the model's own layers, with each norm's scale held fixed.

A part's direct effect is then its product with that direction. Call these in `lens.with_model`.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.model.anatomy import Anatomy, Block
from headwise.core.model.weights import effective_norm, effective_rows
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.taps import precise

Streams = Float[Tensor, "row d_model"]
HeadOutputs = Float[Tensor, "row head d_head"]


def transposed(linear: Callable[[Tensor], Tensor], like: Tensor, directions: Streams) -> Tensor:
    """Wᵀd, for a function that multiplies by W and may add a bias. `like` is an input to it."""
    size = directions.abs().amax(-1, keepdim=True).clamp(min=1e-30)  # or float16 could underflow
    with with_gradients():
        x = torch.zeros_like(like).requires_grad_()
        return precise(gradients(linear(x), [x], along=directions / size)[0]) * size.to(x.device)


def logit_directions(anatomy: Anatomy, last: Streams, tokens: Int[Tensor, "row token"]) -> Streams:
    """In the last stream: towards each row's first token, and away from any second."""
    rows = precise(effective_rows(anatomy.unembed, tokens.flatten(), last[0]))
    signs = anatomy.family.logit_scale * torch.tensor([1.0, -1.0])[: tokens.shape[1]]
    directions = signs.to(rows) @ rows.unflatten(0, tokens.shape)
    return transposed(effective_norm(anatomy.final_norm, last), precise(last), directions)


def attention_output(anatomy: Anatomy, block: Block, z: HeadOutputs) -> Streams:
    """What the layer's heads together add to the stream."""
    x = block.out(z.flatten(1))
    x = x if block.attn_out is block.attention else block.attn_out(x[None])[0]
    return anatomy.family.residual_scale * precise(x)


def head_directions(
    anatomy: Anatomy, block: Block, z: HeadOutputs, directions: Streams
) -> HeadOutputs:
    """From the stream to each head's output."""
    if block.attn_out is not block.attention:  # a norm follows the projection
        x = block.out(z.flatten(1))
        directions = transposed(effective_norm(block.attn_out, x), precise(x), directions)
    found = transposed(block.out, z.flatten(1), directions)
    return anatomy.family.residual_scale * found.view_as(z)
