"""The one place that changes the user's model: under its lock, and only for the length of a pass.

Each change is an entry in some table, and how to undo it is noted before it is made. So whenever an
interrupt comes, the model is given back as it was.
"""

import os
import threading
from collections.abc import Callable, Hashable, MutableMapping
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch._dynamo.eval_frame import innermost_fn
from torch.autograd import forward_ad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from headwise.core.model.anatomy import Anatomy
from headwise.core.model.wrappers import uncompiled
from headwise.core.passes import kernels
from headwise.records.errors import HeadwiseError

_NAME, _ABSENT = "headwise", object()
_T = TypeVar("_T")
Rewiring = Callable[[Tensor], Tensor]
Around = Callable[[Tensor, Tensor], Tensor]
"""From a module's input and output to the output to use."""


class Attender(Protocol):
    def mask(self, **request: Any) -> Tensor | None: ...

    def attend(self, module: nn.Module, *tensors: Any, **options: Any) -> Tensor: ...


# The changes act only for the borrower. A hook or another thread that runs the model gets it stock.
_active: ContextVar["Loan | None"] = ContextVar("headwise_loan", default=None)
# By config, which two models can share, and where the choice of attention is written.
_locks: dict[int, AbstractContextManager[object]] = {}
_thread = threading.local()


def borrow(anatomy: Anatomy, work: Callable[["Loan"], _T]) -> _T:
    """Do `work` with dropout off. A `with` block would not do: its exit can be interrupted."""
    loan = Loan(anatomy)
    with _locks.setdefault(id(anatomy.config), threading.RLock()):
        return copy_context().run(loan.serve, work)


class Loan:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.attender: Attender | None = None
        self._undo: list[tuple[MutableMapping[Any, Any], Hashable, object]] = []

    def serve(self, work: Callable[["Loan"], _T]) -> _T:
        _active.set(self)
        try:
            try:
                self._prepare()
                return work(self)
            finally:
                self._give_back()
        finally:
            self._give_back()  # in case the interrupt fell in the first try

    def _prepare(self) -> None:
        for module in self.anatomy.modules:
            own = vars(module)
            if module.training:
                self._set(own, "training", False)
            # Compiled code would skip our hooks, or compile again for each.
            if "_compiled_call_impl" in own:
                self._set(own, "_compiled_call_impl", None)
            if "forward" in own and hasattr(own["forward"], "_torchdynamo_orig_callable"):
                self._set(own, "forward", _eager(module))
            if "rope_type" in own and "dynamic" in str(own["rope_type"]):
                self._forget_length(module)
        if forward_ad._current_level >= 0:
            self._allow_forward_mode()
        for module in self.anatomy.fetched:
            # bitsandbytes would repack the weights for good, for a kernel that has no gradient.
            self._set(vars(module), "support_avx512bf16_for_cpu", False)
            self.replace_forward(module, kernels.lean_kernel(module))

    def _allow_forward_mode(self) -> None:
        # The experts' grouped product has none.
        self._set(vars(self.anatomy.config), "_experts_implementation_internal", "eager")
        for module in self.anatomy.modules:
            if "Norm" in type(module).__name__:
                self.after(module, kernels.with_its_own_precision)

    def _forget_length(self, rotary: nn.Module) -> None:
        """Dynamic RoPE keeps the rotations of the longest sequence that it has seen."""
        for name in [*rotary._buffers, *vars(rotary)]:
            kind, found, _ = name.partition("original_inv_freq")
            if found:
                self._set(rotary._buffers, f"{kind}inv_freq", getattr(rotary, name))
                self._set(vars(rotary), f"{kind}max_seq_len_cached", rotary.original_max_seq_len)

    def _set(self, table: MutableMapping[Any, Any], key: Hashable, value: object) -> None:
        self._undo.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def _give_back(self) -> None:
        while self._undo:
            table, key, before = self._undo[-1]
            if before is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = before
            self._undo.pop()

    def route_attention(self, attender: Attender) -> None:
        self.attender = attender
        # The public setter would also switch sub-models, such as a vision tower.
        for config in self.anatomy.configs:
            self._set(vars(config), "_attn_implementation_internal", _NAME)

    def ungroup(self) -> None:
        """Have each attention module expect as many key/value heads as query heads."""
        sizes = {"num_key_value_groups": 1, "num_key_value_heads": self.anatomy.n_heads}
        for own in (vars(block.attention) for block in self.anatomy.blocks):
            for name in sizes.keys() & own.keys():
                self._set(own, name, sizes[name])

    def use_faster_kernels(self) -> None:
        found = kernels.faster_kernels(self.anatomy)
        if found and not getattr(_thread, "caches_sized", False):
            for name, size in kernels.CACHE_SIZES.items():
                self._set(os.environ, name, os.environ.get(name, size))
            kernels.first_product()
            _thread.caches_sized = True
        for module, kernel in found:
            self.replace_forward(module, kernel)

    def replace_forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._set(vars(module), "forward", partial(self._either, forward, module.forward))

    def _either(
        self, ours: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        return (ours if _active.get() is self else stock)(*args, **kwargs)

    def around(self, module: nn.Module, rewire: Around) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
            return rewire(args[0], output) if _active.get() is self else None

        self._set(module._forward_hooks, hook, hook)

    # Torch's own calls for these give the means to undo a hook only once it is on.
    def before(self, module: nn.Module, rewire: Rewiring) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...]) -> Any:
            return (rewire(args[0]), *args[1:]) if _active.get() is self else None

        self._set(module._forward_pre_hooks, hook, hook)

    def after(self, module: nn.Module, rewire: Rewiring) -> None:
        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if _active.get() is not self:
                return None
            return (rewire(output[0]), *output[1:]) if type(output) is tuple else rewire(output)

        self._set(module._forward_hooks, hook, hook)


def _eager(module: nn.Module) -> Callable[..., Any]:
    inner = uncompiled(module)
    return innermost_fn(module.forward) if inner is module else inner


def paused(work: Callable[[], _T]) -> _T:
    """For the user's code within a pass."""
    context = copy_context()
    context.run(_active.set, None)
    return context.run(work)


def _attention(module: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
    if (loan := _active.get()) and loan.attender:
        return loan.attender.attend(module, *tensors, **options), None
    if options.get("s_aux") is not None:
        raise HeadwiseError(
            "A model with attention sinks cannot be run while a Lens is running it."
        )
    return sdpa_attention_forward(module, *tensors, **options)


def _mask(**request: Any) -> Tensor | None:
    loan = _active.get()
    return loan.attender.mask(**request) if loan and loan.attender else sdpa_mask(**request)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)  # without this, transformers builds no mask at all
