"""What fits in memory: estimating a pass, refusing work beforehand, and cutting it smaller."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from headwise.core.model.anatomy import Anatomy
from headwise.records.errors import HeadwiseError

_T = TypeVar("_T")
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 16384  # enough to fill a CPU's cache, or a GPU
_SHARE_OF_FREE = 0.5  # the pass needs room too, and results are copied once into labelled arrays
_TRIFLE = 1 << 25  # not worth asking the system about


class OutOfRoomError(HeadwiseError):
    """Work that memory cannot hold at once."""


class PassSize(NamedTuple):
    sequences: int
    columns: int
    keys: int
    logit_rows: int
    weight_rows: Sequence[int]
    """For each layer that forms attention weights, rows times heads."""
    keeps: bool
    """Whether it keeps its keys and values."""
    tracked: bool
    reduces: bool = True
    """Whether something is computed from the logits, which takes a float32 copy."""

    def needs(self, anatomy: Anatomy) -> int:
        """Bytes on each device, beside the model's. benchmarks/count_memory.py checks this."""
        item, tokens = anatomy.dtype.itemsize, self.sequences * self.columns
        layer = tokens * (item * (3 * anatomy.d_mlp + 4 * anatomy.d_model) + 8 * anatomy.d_model)
        weights = [4 * self.sequences * rows * self.keys for rows in self.weight_rows]
        logits = (
            self.sequences * self.logit_rows * anatomy.d_vocab * (item + (6 if self.reduces else 0))
        )
        held = 0
        if self.keeps:
            heads = anatomy.n_layers * anatomy.n_key_value_heads
            held += 2 * item * self.sequences * self.keys * heads * anatomy.d_head
        if self.tracked:
            saved = layer + tokens * anatomy.d_model * (2 * item + 8)  # norms keep float32 copies
            held += anatomy.n_layers * saved + 2 * sum(weights) + logits
        passing = max(layer + 3 * max(weights, default=0), logits)
        return passing + (held // len(anatomy.devices) if held > _TRIFLE else held)


def require_pass_fits(anatomy: Anatomy, size: PassSize) -> None:
    needed = size.needs(anatomy)
    if needed > _TRIFLE and needed > (free := min(map(free_bytes, anatomy.devices))):
        raise OutOfRoomError(
            f"A pass over {size.sequences * size.columns:,} tokens"
            f"{' with gradients' if size.tracked else ''} needs about {shown_bytes(needed)}, and "
            f"{shown_bytes(free)} is free. Use fewer or shorter prompts, or keep fewer rows or "
            "heads, as probes.capture can."
        )


def is_out_of_room(error: BaseException) -> bool:
    """On a CPU or MPS, PyTorch has no class of error for it."""
    if isinstance(error, OutOfRoomError | torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def explained() -> Iterator[None]:
    """For when an estimate was too low, or another program has taken the room."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_room(error):
            raise
        raise OutOfRoomError(
            "Memory ran out. Use fewer or shorter prompts, fewer rows or heads, or half precision."
        ) from error


class Chunks:
    """How many tokens one pass over variants takes."""

    def __init__(self, anatomy: Anatomy, tokens: int | None = None) -> None:
        self.tokens = tokens or (_CPU_CHUNK if anatomy.device.type == "cpu" else _ACCELERATOR_CHUNK)

    def within_memory(self, work: Callable[[], _T]) -> _T:
        """Do `work` again with smaller chunks for as long as it does not fit."""
        before = self.tokens
        while True:
            try:
                return work()
            except Exception as error:
                if self.tokens == 1 or not is_out_of_room(error):
                    self.tokens = before
                    raise
                self.tokens //= 2


def room_for_results(device: torch.device) -> int:
    return int(_SHARE_OF_FREE * free_bytes(device))


def require_room(
    n_bytes: int, device: torch.device, advice: str, max_bytes: int | None = None
) -> None:
    if max_bytes is None:
        max_bytes = room_for_results(device)
    if n_bytes > max_bytes:
        raise OutOfRoomError(
            f"This would store about {shown_bytes(n_bytes)}, and the limit is "
            f"{shown_bytes(max_bytes)} (max_bytes, by default half of the free memory). {advice}"
        )


def free_bytes(device: torch.device) -> int:
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "mem_get_info"):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return max(0, min([int(psutil.virtual_memory().available), *_room_under_caps()]))


def _room_under_caps() -> Iterator[int]:
    """A container, a batch job or `ulimit -v` may allow far less than the machine has free."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield cap - process.memory_info().vms
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for folder in (Path(group), *Path(group).parents) if name else ():
            with suppress(OSError, ValueError):  # no such file, or "max"
                cap = int(Path(f"{_GROUPS}/{controllers}/{folder}/{name}").read_text())
                yield cap - process.memory_info().rss


def shown_bytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e8 else f"{n_bytes / 1e6:.3g} MB"
