"""Where a model will go, decided from its shapes before any weight is fetched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.memory import PassSize, free_bytes, shown_bytes
from headwise.records.errors import HeadwiseError

_CPU = torch.device("cpu")
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
_BYTES_IN_4_BITS = 0.5 + 4 / 64  # with a float32 scale for each 64 weights
# The least work that a model is loaded for: one gradient over a short prompt.
_LEAST_WORK = PassSize(1, 128, 128, 16, (), keeps=True, tracked=True)


def accelerators() -> list[torch.device]:
    if torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("mps")] if torch.backends.mps.is_available() else []


@dataclass(frozen=True)
class Placement:
    shapes: Anatomy
    """Of the model on the meta device."""
    dtype: torch.dtype
    device_map: Any
    in_4_bits: bool
    options: Mapping[str, Any]
    """Others for `from_pretrained`."""

    def settled(self) -> dict[str, Any]:
        """All the options for `from_pretrained`. Refuses a model that would not fit."""
        if (chosen := self._chosen()) is None:
            raise self._refusal()
        found = {**self.options, "dtype": self.dtype, **chosen}
        if self.in_4_bits:
            found["quantization_config"] = self._four_bits()
        return found

    def _projections(self) -> set[nn.Module]:
        inside = (module for block in self.shapes.blocks for module in block.whole.modules())
        return {module for module in inside if type(module) in (nn.Linear, Conv1D)}

    def _four_bits(self) -> BitsAndBytesConfig:
        """Of the blocks alone. The head and any vision tower keep their precision."""
        if "quantization_config" in self.options:
            raise HeadwiseError("Give load_in_4bit or quantization_config, not both.")
        if not find_spec("bitsandbytes"):
            raise HeadwiseError("Loading in 4 bits needs bitsandbytes: pip install bitsandbytes")
        packed, named = self._projections(), self.shapes.model.named_modules()
        kept = [name for name, m in named if isinstance(m, nn.Linear | Conv1D) and m not in packed]
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=self.dtype,
            llm_int8_skip_modules=kept,
        )

    def _packed_bytes(self) -> float | None:
        """For each weight of a block, if they are quantised."""
        given = self.options.get("quantization_config")
        given = given or getattr(self.shapes.model.config, "quantization_config", None)
        if not (given or self.in_4_bits):
            return None
        settings = given if isinstance(given, Mapping) else given.to_dict() if given else {}
        eight = settings.get("load_in_8bit") or settings.get("bits") == 8
        return 1 if eight or settings.get("quant_method") == "fp8" else _BYTES_IN_4_BITS

    def _weights(self) -> dict[str, float]:
        """Bytes, by name."""
        inside, each = self._projections(), self._packed_bytes()
        packed = {id(module.weight) for module in inside}
        if not self.in_4_bits:  # another scheme may pack experts too
            packed |= {
                id(x) for b in self.shapes.blocks for x in b.whole.parameters() if x.ndim > 1
            }
        return {
            name: x.numel() * (each if each and id(x) in packed else self.dtype.itemsize)
            for name, x in self.shapes.model.named_parameters()
        }

    @property
    def _needed(self) -> int:
        work = _LEAST_WORK.needs(self.shapes) * self.dtype.itemsize // self.shapes.dtype.itemsize
        return int(sum(self._weights().values())) + work

    def _room(self, device: torch.device) -> int:
        limits = self.options.get("max_memory") or {}
        limit = limits.get(device.type if device.index is None else device.index)
        free = free_bytes(device)
        return free if limit is None else min(free, convert_file_size_to_int(limit))

    def _usable(self) -> list[torch.device]:
        return [d for d in accelerators() if d.type != "mps" or self.dtype != torch.float64]

    def _pool(self) -> list[torch.device]:
        """The devices that the weights may be spread over."""
        if self.device_map is None:
            return self._usable() or [_CPU]
        if self.device_map in _SPREADING:
            return [*self._usable(), _CPU]
        return [_device(self.device_map)]

    def _chosen(self) -> dict[str, Any] | None:
        if isinstance(self.device_map, Mapping):
            return {"device_map": self.device_map} if self._map_fits(self._weights()) else None
        needed, pool = self._needed, self._pool()
        rooms = {device: self._room(device) for device in pool}
        if self.device_map is not None:
            spills = self.device_map in _SPREADING and "offload_folder" in self.options
            return (
                {"device_map": self.device_map} if spills or needed <= sum(rooms.values()) else None
            )
        for device, room in rooms.items():
            if needed <= room:
                return {"device_map": None if device == _CPU else device}
        if len(pool) == 1 or needed > sum(rooms.values()):
            return None
        return {"device_map": "balanced", "max_memory": {d.index: x for d, x in rooms.items()}}

    def _map_fits(self, weights: Mapping[str, float]) -> bool:
        def share(device: torch.device) -> float:
            parts = [
                f"{n}." if n else ""
                for n, at in self.device_map.items()
                if at != "disk" and _device(at) == device
            ]
            return sum(x for name, x in weights.items() if f"{name}.".startswith(tuple(parts)))

        devices = {_device(place) for place in self.device_map.values() if place != "disk"}
        return all(share(device) <= self._room(device) for device in devices)

    def _leaner(self) -> Iterator[tuple[str, "Placement"]]:
        half = self if self.dtype.itemsize == 2 else replace(self, dtype=torch.float16)
        in_python, in_a_command = "", ""
        if half is not self:
            in_python, in_a_command = 'dtype="float16", ', "--dtype float16 "
            yield 'dtype="float16" (--dtype float16)', half
        if self._packed_bytes() is None:
            named = f"{in_python}load_in_4bit=True ({in_a_command}--load-in-4bit)"
            yield named, replace(half, in_4_bits=True)
        if self._usable():
            named = f'{in_python}device_map="auto" ({in_a_command}--device-map auto)'
            yield f"{named}, which keeps some layers on the CPU", replace(half, device_map="auto")

    def _refusal(self) -> HeadwiseError:
        precision = str(self.dtype).removeprefix("torch.")
        needed = shown_bytes(self._needed)
        places = self.device_map.values() if isinstance(self.device_map, Mapping) else self._pool()
        devices = dict.fromkeys(_device(place) for place in places if place != "disk")
        free = " and ".join(f"{shown_bytes(self._room(device))} on {device}" for device in devices)
        advice = 'device_map="auto" with offload_folder=..., which reads layers from the disk'
        for setting, other in self._leaner():
            if other._chosen():
                advice = f"{setting}, in {shown_bytes(other._needed)}"
                break
        return HeadwiseError(
            f"{'In 4 bits' if self.in_4_bits else f'In {precision}'}, this model needs about "
            f"{needed}, and there is {free} free. It would fit with {advice}."
        )


def _device(place: Any) -> torch.device:
    try:
        device = accelerators()[place] if isinstance(place, int) else torch.device(place)
    except (RuntimeError, IndexError, TypeError):
        device = None
    found = {_CPU, *accelerators()}
    known = device and any(
        (d.type, d.index or 0) == (device.type, device.index or 0) for d in found
    )
    if device is None or (device.type in ("cuda", "mps") and not known):
        raise HeadwiseError(
            f"There is no device {place!r}. This machine has {', '.join(sorted(map(str, found)))}, "
            'and "auto" spreads a model over them.'
        )
    return device
