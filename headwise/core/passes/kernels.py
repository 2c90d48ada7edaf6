"""Faster or leaner kernels for the same arithmetic.

PyTorch sends float32 products on x86 to MKL, which reaches under half of oneDNN's rate on AMD
processors. These kernels treat weights as constants, so `lens(ids)` does not use them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual, unpack_dual
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from headwise.core.model.anatomy import Anatomy
from headwise.core.model.weights import stored_matrix

_LEAST_WEIGHTS = 1 << 16  # below this, oneDNN's cost per call outweighs its speed
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
# oneDNN compiles half a megabyte of code for each new shape, and by default keeps 1,024 in each of
# two caches. An attack meets new shapes at every step, and compiling one takes a millisecond.
CACHE_SIZES = {"LRU_CACHE_CAPACITY": "96", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96"}

Kernel = Callable[[Tensor], Tensor]
_found: WeakKeyDictionary[Anatomy, list[tuple[nn.Module, Kernel]]] = WeakKeyDictionary()


def _onednn(
    x: Float[Tensor, "*batch n"],
    weight: Float[Tensor, "m n"],
    bias: Float[Tensor, " m"] | None = None,
) -> Float[Tensor, "*batch m"]:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _stacked_product(_: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.mkldnn._linear_pointwise(x.movedim(axes[0], 0).contiguous(), *rest), 0


if _HAS_ONEDNN:  # or vmap would make one small product for each of its entries
    torch.library.register_vmap("mkldnn::_linear_pointwise", _stacked_product)


def _plain(x: Float[Tensor, "*batch n"], weight: Float[Tensor, "m n"]) -> Float[Tensor, "*batch m"]:
    return nn.functional.linear(x.to(weight.device), weight.to(x.dtype))


class _Matrix(NamedTuple):
    """A constant that a graph fetches when it is needed, and does not hold."""

    fetch: Callable[[], Float[Tensor, "m n"]]
    product: Callable[[Tensor, Tensor], Tensor]

    def times(self, x: Tensor) -> Tensor:
        return self.product(x, self.fetch())

    def applied(self, compute: Kernel, x: Tensor) -> Tensor:
        """`compute(x)`, which multiplies by this matrix and may add a bias."""
        tracked = (torch.is_grad_enabled() and x.requires_grad) or has_tangent(x)
        return _Product.apply(x, self, compute) if tracked else compute(x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: _Matrix, compute: Kernel) -> Tensor:
        output = compute(x.detach())
        ctx.matrix, ctx.before, ctx.after = matrix, x.device, output.dtype
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        matrix = ctx.matrix
        back = _Matrix(lambda: matrix.fetch().T, matrix.product)
        return back.applied(back.times, gradients[0]).to(ctx.before), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return ctx.matrix.times(tangents[0]).to(ctx.after)


def has_tangent(x: Tensor) -> bool:
    return unpack_dual(x).tangent is not None


def with_its_own_precision(x: Tensor) -> Tensor:
    """On a GPU, a norm keeps its statistics in float32, and its tangent takes that precision."""
    value, tangent = unpack_dual(x)
    return x if tangent is None else make_dual(value.detach(), tangent.to(value.dtype))


def lean_kernel(module: nn.Module) -> Kernel:
    """For a quantised or offloaded layer, whose whole matrix a graph would otherwise keep."""
    return partial(_Matrix(partial(stored_matrix, module), _plain).applied, module.forward)


def _linear(module: nn.Linear | Conv1D, x: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch m"]:
    weight, bias = module.weight, module.bias
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    if not (plain and x.numel()):
        return type(module).forward(module, x)  # type: ignore[arg-type]
    matrix = weight.detach().T if isinstance(module, Conv1D) else weight.detach()
    compute = partial(_onednn, weight=matrix, bias=None if bias is None else bias.detach())
    return _Matrix(lambda: matrix, _onednn).applied(compute, x)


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
        _onednn(x, x)
