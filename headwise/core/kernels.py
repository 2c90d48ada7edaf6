"""Faster kernels for the same arithmetic, lent to a model for the length of one pass.

PyTorch sends float32 products on x86 to MKL, which reaches under half of oneDNN's rate on AMD
processors. These kernels treat weights as constants, so `lens(ids)` does not use them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from headwise.core.anatomy import Anatomy

_LEAST_WEIGHTS = 1 << 16  # below this, oneDNN's cost per call outweighs its speed
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
# oneDNN compiles half a megabyte of code for each new shape, and by default keeps 1,024 in each of
# two caches. An attack meets new shapes at every step, and compiling one takes a millisecond.
for _cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "96")


def _product(
    x: Float[Tensor, "*batch n"], weight: Float[Tensor, "m n"], bias: Float[Tensor, " m"] | None
) -> Float[Tensor, "*batch m"]:
    if torch.is_grad_enabled() and x.requires_grad:
        return _Product.apply(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _stacked_product(_: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.mkldnn._linear_pointwise(x.movedim(axes[0], 0).contiguous(), *rest), 0


if _HAS_ONEDNN:  # or vmap would make one small product for each of its rows
    torch.library.register_vmap("mkldnn::_linear_pointwise", _stacked_product)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], ctx.weight.T, None), None, None


def _linear(module: nn.Linear | Conv1D, x: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch m"]:
    weight, bias = module.weight, module.bias
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    if not (plain and x.numel()):
        return type(module).forward(module, x)  # type: ignore[arg-type]
    matrix = weight.detach().T if isinstance(module, Conv1D) else weight.detach()
    return _product(x, matrix, None if bias is None else bias.detach())


def _kernel_for(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    if type(module) is NewGELUActivation:  # the same formula, written there as eight operations
        return partial(nn.functional.gelu, approximate="tanh")
    if type(module) in (nn.Linear, Conv1D) and _HAS_ONEDNN:
        assert isinstance(module, nn.Linear | Conv1D)
        return partial(_linear, module) if module.weight.numel() >= _LEAST_WEIGHTS else None
    return None


class Kernels:
    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        found = ((vars(module), _kernel_for(module)) for module in anatomy.modules)
        self._kernels = [(attributes, kernel) for attributes, kernel in found if kernel]

    @contextmanager
    def lent(self) -> Iterator[None]:
        wanted = (
            self._anatomy.device.type == "cpu"
            and self._anatomy.dtype == torch.float32
            and torch.backends.mkldnn.enabled
            and not torch.is_autocast_enabled("cpu")
        )
        # A module with a forward of its own, as accelerate installs, keeps it.
        free = [pair for pair in self._kernels if "forward" not in pair[0]] if wanted else []
        try:
            for attributes, kernel in free:
                attributes["forward"] = kernel
            yield
        finally:
            for attributes, _ in free:
                attributes.pop("forward", None)
