"""A make-believe accelerator, sim:0 and sim:1, that computes on the CPU by CUDA's rules.

It raises on tensors of two devices in one operation (but for CUDA's exceptions: numbers, copies and
indices), on .numpy(), on a CPU's generator and on a CPU's own kernels. Importing it takes PyTorch's
one slot for a private device, so it needs a process of its own.
"""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("sim")
torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then goes through .to()
# The autograd engine has no thread for sim:1.
torch.autograd._engine_run_backward = torch.autograd.set_multithreading_enabled(False)(
    torch.autograd._engine_run_backward
)
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and there is no allocator

DEVICES = [torch.device("sim", index) for index in range(2)]
RULES = SimpleNamespace(
    float64=True,  # MPS has none
    fused=False,  # whether the CPU's attention kernel may stand in for the device's
    run=lambda op, args, kwargs, target: op(*args, **kwargs),
)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ARITHMETIC = ("add", "sub", "mul", "div", "rsub", "floor_divide", "where")
_CPU = torch.device("cpu")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling the old one's class
            return torch.nn.Parameter(held, requires_grad)
        if held.dtype == torch.float64 and not RULES.float64:
            raise TypeError("This device has no float64.")
        layout = held.shape, held.stride(), held.storage_offset()
        place = DEVICES[device.index or 0]
        made = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=place)
        made.held = held
        return made

    def __repr__(self):
        return f"OnDevice({self.held!r}, {self.device})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"A tensor on {self.device} cannot become an array.")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") == torch.device("meta"):
            return torch.empty_like(args[0].held, device="meta")
        return return_and_correct_aliasing(op, args, kwargs or {}, _run(op, *args, **kwargs or {}))


def _common_device(op, args, leaves):
    if op.overloadpacket is aten.copy_:
        return args[0].device
    if indexing := op.overloadpacket in _INDEXING:
        if any(i is not None and i.device not in (_CPU, args[0].device) for i in args[1]):
            raise RuntimeError(f"Indices must be on the CPU or on {args[0].device}.")
        leaves = [args[0], *args[2:]]
    name = op.__name__.split(".")[0].rstrip("_")
    takes_numbers = (
        indexing or torch.Tag.pointwise in op.tags or "fill" in name or name in _ARITHMETIC
    )
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu or not takes_numbers}
    if len(devices) > 1:
        raise RuntimeError(f"{op} was given tensors on {sorted(map(str, devices))}.")
    return devices.pop() if devices else None


def _run(op, *args, **kwargs):
    source = _common_device(op, args, tree_leaves((args, kwargs)))
    target = kwargs.get("device") or source
    if op.namespace == "mkldnn" or ("_for_cpu" in op.__name__ and not RULES.fused):
        raise NotImplementedError(f"{op} has only a CPU kernel.")
    if kwargs.get("generator") is not None:
        raise RuntimeError("A CPU's generator cannot draw on this device.")
    inner = {**kwargs, "device": _CPU} if kwargs.get("device") else kwargs
    held = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, inner))
    found = RULES.run(op, *held, target)
    if target.type == "cpu":
        return found
    return tree_map(lambda x: OnDevice(x, target) if isinstance(x, torch.Tensor) else x, found)


_library = torch.library.Library("aten", "IMPL")
_FACTORIES = """empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m
full ones zeros linspace scalar_tensor rand randn randint randint.low randperm"""
for _name in _FACTORIES.split():
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")


def _zero(size, **options):
    """Forward mode asks for one in place of each derivative that is missing."""
    return torch.zeros((), dtype=options.get("dtype"), device=options["device"]).expand(size)


_library.impl("_efficientzerotensor", _zero, "PrivateUse1")
