"""The one place that reads a layer's weights, which may be adapted, quantised or offloaded.

A layer's `.weight` may not be what it computes with, so effective weights are found by calling it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Stream = Float[Tensor, "*batch d_model"]
_ROWS_AT_ONCE = 8192
_LARGE = 64  # a root mean square that dwarfs any norm's epsilon


def is_quantised(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes")


def is_fetched(module: nn.Module) -> bool:
    """Whether it is a linear layer whose matrix is unpacked or brought in for each use."""
    return is_quantised(module) or (
        type(module) in (nn.Linear, Conv1D) and has_offloaded_params(module)
    )


def working_device(module: nn.Module) -> torch.device:
    """Where it computes. An offloaded one's weights are nowhere until then."""
    for inner in module.modules():
        hook = vars(inner).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                return torch.device(each.execution_device)
    return next(module.parameters()).device


def stored_matrix(layer: Any) -> Float[Tensor, "out in"]:
    """Of a linear layer that is no adapter, as plain numbers."""
    with align_module_device(layer):
        weight = layer.weight
        state = getattr(weight, "quant_state", None)
        if getattr(state, "packing_format_for_cpu", False):
            # Once bitsandbytes has repacked it for a CPU, only its own kernel reads it rightly.
            inputs = torch.eye(layer.in_features + 1, layer.in_features)
            with torch.no_grad():
                outputs = type(layer).forward(layer, inputs)
            weight = (outputs[:-1] - outputs[-1]).T
        elif is_quantised(layer):
            from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

            if state is not None:
                weight = dequantize_4bit(weight.data, state)
            elif weight.dtype == torch.int8:  # its scales move to the layer on first use
                scales = layer.state.SCB if weight.SCB is None else weight.SCB
                weight = int8_vectorwise_dequant(weight.data, scales)
    return weight.detach().T if isinstance(layer, Conv1D) else weight.detach()


def stored_tensors(module: nn.Module) -> list[Tensor]:
    """All that a module itself saves, as plain numbers."""
    if is_quantised(module):
        return [stored_matrix(module), *(x for n, x in module.named_parameters() if n != "weight")]
    kept = [name for name in module._buffers if name not in module._non_persistent_buffers_set]
    with align_module_device(module):
        found = [*module._parameters.values(), *map(module._buffers.get, kept)]
        return [tensor.data for tensor in found if tensor is not None]


@torch.no_grad()
def effective_matrix(layer: nn.Module, inputs: int, dtype: torch.dtype) -> Float[Tensor, "out in"]:
    """What a linear layer really multiplies by, in at least float32."""
    wide = torch.promote_types(dtype, torch.float32)
    if type(layer) in (nn.Linear, Conv1D) or is_quantised(layer):
        return stored_matrix(layer).to(wide)
    outputs = layer(torch.eye(inputs + 1, inputs).to(working_device(layer), dtype)).to(wide)
    return (outputs[:-1] - outputs[-1]).T


def effective_rows(
    layer: nn.Module, rows: Int[Tensor, " row"], like: Float[Tensor, " in"]
) -> Float[Tensor, "row in"]:
    """Those of the matrix that a linear layer really applies. `like` is any input to it."""
    with torch.inference_mode(False), torch.enable_grad():
        x = like.new_zeros(len(rows), len(like)).requires_grad_()
        outputs = layer(x)
        picked = outputs.gather(1, rows[:, None].to(outputs.device))
        return torch.autograd.grad(picked.sum(), x)[0]


def effective_embeddings(embed: nn.Module, count: int) -> Iterator[Float[Tensor, "token d_model"]]:
    """What the layer gives for each of `count` tokens, some thousands at a time."""
    if type(embed) is nn.Embedding and not has_offloaded_params(embed):
        yield from embed.weight.detach().split(_ROWS_AT_ONCE)
        return
    for ids in torch.arange(count).split(_ROWS_AT_ONCE):
        with torch.no_grad():
            rows = embed(ids[:, None].to(working_device(embed)))[:, 0]
        yield rows


@dataclass(frozen=True)
class FrozenNorm:
    """A layer norm or RMS norm at some inputs. Called, it is the linear map that it applied."""

    gain: Float[Tensor, " d_model"]
    centres: bool
    scale: Float[Tensor, "*batch 1"]
    """One over each input's root mean square."""
    normalised: Stream

    def centred(self, vectors: Stream) -> Stream:
        vectors = vectors.to(self.gain)
        return vectors - vectors.mean(-1, keepdim=True) if self.centres else vectors

    def __call__(self, vectors: Stream) -> Stream:
        return self.gain * self.scale * self.centred(vectors)

    def forwards(self, changes: Stream) -> Stream:
        """The true derivative, in which the scale changes too."""
        return self.gain * self.scale * self._across(changes)

    def backwards(self, gradients: Stream) -> Stream:
        """The transpose of `forwards`."""
        return self._across(gradients * (self.gain * self.scale))

    def _across(self, vectors: Stream) -> Stream:
        vectors, along = self.centred(vectors), self.normalised
        share = torch.linalg.vecdot(vectors, along)[..., None] / along.shape[-1]
        return torch.addcmul(vectors, share, along, value=-1)


def effective_norm(norm: nn.Module, x: Stream) -> FrozenNorm:
    """The linear map that a layer norm or RMS norm applies to each of `x`, without its bias."""
    wide, width = torch.promote_types(x.dtype, torch.float32), x.shape[-1]
    signs = 1 - 2 * (torch.arange(width, device=x.device) % 2)
    probes = _LARGE * torch.stack([0 * signs, signs.abs(), signs]).to(x)
    outputs = norm(torch.cat([probes, x.reshape(-1, width)])[None])[0].to(x.device, wide)
    (level, alternating), own = outputs[1:3] - outputs[0], (outputs[3:] - outputs[0]).view_as(x)
    centres = bool(level.norm() < 0.1 * alternating.norm())
    signs, x = (v.to(wide) - centres * v.to(wide).mean(-1, keepdim=True) for v in (signs, x))
    gain = alternating / signs * signs.square().mean().sqrt()
    squares = (gain * x).square().sum(-1, keepdim=True).clamp(min=torch.finfo(wide).tiny)
    scale = (own * gain * x).sum(-1, keepdim=True) / squares
    return FrozenNorm(gain, centres, scale, scale * x)
