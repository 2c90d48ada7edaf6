"""Faster kernels for the same arithmetic.

PyTorch sends float32 products on x86 to MKL, which reaches under half of oneDNN's rate on AMD
processors. These kernels treat weights as constants, so `lens(ids)` does not use them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from headwise.core.model.anatomy import Anatomy

_LEAST_WEIGHTS = 1 << 16  # below this, oneDNN's cost per call outweighs its speed
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
# oneDNN compiles half a megabyte of code for each new shape, and by default keeps 1,024 in each of
# two caches. An attack meets new shapes at every step, and compiling one takes a millisecond.
CACHE_SIZES = {"LRU_CACHE_CAPACITY": "96", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96"}

Kernel = Callable[[Tensor], Tensor]
_found: WeakKeyDictionary[Anatomy, list[tuple[nn.Module, Kernel]]] = WeakKeyDictionary()


def _product(
    x: Float[Tensor, "*batch n"], weight: Float[Tensor, "m n"], bias: Float[Tensor, " m"] | None
) -> Float[Tensor, "*batch m"]:
    if torch.is_grad_enabled() and x.requires_grad:
        return _Product.apply(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _stacked_product(_: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.mkldnn._linear_pointwise(x.movedim(axes[0], 0).contiguous(), *rest), 0


if _HAS_ONEDNN:  # or vmap would make one small product for each of its entries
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


def _kernel_for(module: nn.Module) -> Kernel | None:
    if type(module) is NewGELUActivation:  # the same formula, written there as eight operations
        return partial(nn.functional.gelu, approximate="tanh")
    if type(module) in (nn.Linear, Conv1D) and _HAS_ONEDNN:
        assert isinstance(module, nn.Linear | Conv1D)
        return partial(_linear, module) if module.weight.numel() >= _LEAST_WEIGHTS else None
    return None


def faster_kernels(anatomy: Anatomy) -> list[tuple[nn.Module, Kernel]]:
    suited = anatomy.device.type == "cpu" and anatomy.dtype == torch.float32
    if not (suited and torch.backends.mkldnn.enabled) or anatomy.autocast:
        return []
    if anatomy not in _found:
        _found[anatomy] = [(m, kernel) for m in anatomy.modules if (kernel := _kernel_for(m))]
    # A module with a forward of its own, as accelerate installs, keeps it.
    return [pair for pair in _found[anatomy] if "forward" not in vars(pair[0])]


def first_product() -> None:
    """oneDNN reads `CACHE_SIZES` from the environment only now, in each thread."""
    if _HAS_ONEDNN:
        x = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
        _product(x, x, None)
