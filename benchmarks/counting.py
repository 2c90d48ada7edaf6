"""A simulated GPU whose tensors have shapes but no values, and which counts the bytes it holds.

It follows each storage as an allocator would. It leaves out a real one's fragmentation, its
context and its kernels' scratch space. Whatever is read back from it is made up.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.devices.simulated import DEVICES, RULES, OnDevice, aten

DEVICE = DEVICES[0]
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm}  # on shapes alone, PyTorch does not check these
_CHOOSING = {aten.topk, aten.argmax, aten.sort}
# Answers under which every check for overflow or for a stale cache passes.
_VERDICTS = {aten.all.default: True, aten.any.default: False, aten.max.default: 0.0}


class Card:
    def __init__(self, size: float) -> None:
        self.size, self.held, self.peak = int(size), 0, 0
        self._known: set[int] = set()
        self._shapes: dict[object, Any] = {}
        RULES.run, RULES.fused = self._run, True
        torch.sim.mem_get_info = lambda _: (self.size - self.held, self.size)
        torch.sim.memory_reserved = torch.sim.memory_allocated = lambda _: self.held
        torch.nn.functional.scaled_dot_product_attention = _attention

    def holding(self, meta: Tensor) -> Tensor:
        return OnDevice(self._counted(meta), DEVICE)

    def _counted(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._known:
            self._known.add(key)
            self.held += storage.nbytes()
            weakref.finalize(storage, self._freed, key, storage.nbytes())
            if self.held > self.size:
                raise torch.OutOfMemoryError("The counted card is out of memory.")
            self.peak = max(self.peak, self.held)
        return tensor

    def _freed(self, key: int, n_bytes: int) -> None:
        self._known.discard(key)
        self.held -= n_bytes

    def _run(self, op: Any, args: Any, kwargs: Any, target: torch.device) -> Any:
        found = self._result(op, args, kwargs, target)
        return found if target.type == "cpu" else tree_map_only(Tensor, self._counted, found)

    def _result(self, op: Any, args: Any, kwargs: Any, target: torch.device) -> Any:
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(x, Tensor) and x.is_meta for x in leaves):
            return op(*args, **kwargs)
        if op.overloadpacket in _PRODUCTS and len({x.dtype for x in args}) > 1:
            raise RuntimeError(f"{op} was given several precisions.")
        if op in _VERDICTS:
            return torch.tensor(_VERDICTS[op], dtype=args[0].dtype)
        reads = target.type == "cpu" or op is aten._local_scalar_dense.default
        if op._schema.is_mutable and not args[0].is_meta:
            return args[0]
        if reads or op.overloadpacket in _CHOOSING:
            return op(*tree_map_only(Tensor, _made_up, args), **kwargs)
        masks = op.overloadpacket is aten.index  # whose values decide the result's shape
        args = (_meta(args[0]), *args[1:]) if masks else tree_map_only(Tensor, _meta, args)
        kwargs = tree_map_only(Tensor, _meta, kwargs) | (
            {"device": "meta"} if "device" in kwargs else {}
        )
        if masks or op.is_view or op._schema.is_mutable or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        # Working out a shape is slow, and every layer asks for the same ones.
        key = op, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self._shapes:
            self._shapes[key] = op(*args, **kwargs)
        return tree_map_only(Tensor, _another, self._shapes[key])


def _another(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _meta(x: Tensor) -> Tensor:
    return x if x.is_meta else _another(x)


def _made_up(x: Tensor) -> Tensor:
    """Lists of losses are all ones, so that a step's check agrees with its search."""
    if not x.is_meta:
        return x
    if x.ndim > 1 and x.is_floating_point():
        return torch.rand(x.shape, dtype=x.dtype)
    return torch.ones(x.shape, dtype=x.dtype)


_unfused = torch.nn.functional.scaled_dot_product_attention


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    """A GPU's fused kernels store no weights, and nor does the CPU's."""
    if not torch.backends.cuda.flash_sdp_enabled():
        return _unfused(query, key, value, attn_mask, **options)
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    causal = options.get("is_causal", False)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, causal, attn_mask=bias
    )[0]
