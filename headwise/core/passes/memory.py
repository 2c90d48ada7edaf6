"""What fits in memory: the size of a chunk, and refusing a capture before it is computed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from headwise.core.model.anatomy import Anatomy
from headwise.records.errors import HeadwiseError

_T = TypeVar("_T")
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPU_CHUNK, _LARGEST_CHUNK = 1024, 16384
_SHARE_OF_FREE = 0.5  # the pass needs room too, and results are copied once into labelled arrays


class Chunks:
    """How many tokens one pass over variants takes."""

    def __init__(self, anatomy: Anatomy, tokens: int | None = None) -> None:
        self.tokens = tokens or _chunk_tokens(anatomy)

    def within_memory(self, work: Callable[[], _T]) -> _T:
        """Do `work` again with smaller chunks for as long as the device runs out of memory."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.tokens == 1:
                    raise
                self.tokens //= 2


def _chunk_tokens(anatomy: Anatomy) -> int:
    """Enough to fill a CPU's cache, or as many as a GPU has room for. Always a power of two."""
    if anatomy.device.type != "cuda":
        return _CPU_CHUNK
    # A token's share of one layer's activations, and of the float32 logits at its widest.
    per_token = 24 * anatomy.d_model * anatomy.dtype.itemsize + 4 * anatomy.d_vocab
    room = int(_SHARE_OF_FREE * _free_bytes(anatomy.device)) // per_token
    return min(_LARGEST_CHUNK, 1 << max(room.bit_length() - 1, 0))


def require_room(
    n_bytes: int, device: torch.device, advice: str, max_bytes: int | None = None
) -> None:
    if max_bytes is None:
        max_bytes = int(_SHARE_OF_FREE * _free_bytes(device))
    if n_bytes > max_bytes:
        raise HeadwiseError(
            f"This would store about {_size(n_bytes)}, and the limit is {_size(max_bytes)} "
            f"(max_bytes, by default half of the free memory). {advice}"
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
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


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e8 else f"{n_bytes / 1e6:.3g} MB"
