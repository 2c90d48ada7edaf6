"""Refusing a capture that would not fit, before any of it is computed."""

import psutil
import torch

from headwise.records.errors import HeadwiseError

_SHARE_OF_FREE = 0.5  # the pass needs room too, and results are copied once into labelled arrays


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
    return int(psutil.virtual_memory().available)


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e8 else f"{n_bytes / 1e6:.3g} MB"
