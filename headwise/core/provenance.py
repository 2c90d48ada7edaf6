"""Saying exactly which model did some work, and on what."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from headwise.core.generation.answers import stop_sequences
from headwise.core.lens import Lens
from headwise.core.model.weights import is_quantised, stored_tensors
from headwise.core.passes.borrowing import borrow
from headwise.records.arguments import as_list
from headwise.records.folder import without_paths

_LIBRARIES = ("headwise", "torch", "transformers", "tokenizers", "transformer-lens", "xarray")
# These say how a model was saved or is called, and not what it computes.
_IDLE = ("architectures", "dtype", "transformers_version", "use_cache", "pad_token_id")


def provenance(lens: Lens) -> dict[str, Any]:
    name, images = lens.model.name_or_path or "", getattr(lens.processor, "image_processor", None)
    return {
        "model": Path(name).name
        if lens.revision is None and Path(name).exists()
        else without_paths(name),
        "revision": lens.revision,
        "weights_digest": borrow(lens.cfg, lambda _: _weights_digest(lens.model)),
        "adapters": _adapters(lens.model),
        "model_type": lens.model.config.model_type,
        "image_processor": None if images is None else json.loads(images.to_json_string()),
        "dtype": _named(lens.cfg.dtype),
        "quantisation": _quantisation(lens.model),
        "autocast": lens.cfg.autocast and _named(lens.cfg.autocast),
        "device": lens.cfg.device.type,
        "threads": torch.get_num_threads(),
        "chunk_tokens": lens.chunks.tokens,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
    }


def identity(lens: Lens, known: Mapping[str, Any]) -> dict[str, Any]:
    """What must stay the same for work to resume, given the `provenance`."""
    kept = ("weights_digest", "adapters", "dtype", "autocast")
    return {name: known[name] for name in kept} | {
        "config": _settings(json.loads(lens.model.config.to_json_string(use_diff=False))),
        "stop_tokens": lens.processor and stop_sequences(lens),
        "chat_template": lens.processor and lens.prompter.template,
        "special_tokens": lens.processor and lens.prompter.special_tokens,
        "image_settings": known["image_processor"] and lens.vision.settings,
    }


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not (name.startswith("_") or name.endswith("name_or_path") or name in _IDLE)
    }


def _weights_digest(model: nn.Module) -> str:
    """Of every byte, one module at a time."""
    found = xxhash.xxh3_64()
    for module in model.modules():
        for tensor in stored_tensors(module):
            found.update(tensor.flatten().cpu().contiguous().view(torch.uint8).numpy().data)
    return found.hexdigest()


def _adapters(model: nn.Module) -> list[str]:
    """Those that PEFT's layers apply, with their scales."""
    return sorted(
        {
            f"{name} × {getattr(layer, 'scaling', {}).get(name, 1):g}"
            for layer in model.modules()
            if getattr(layer, "disable_adapters", None) is False
            for name in as_list(layer.active_adapters)
        }
    )


def _quantisation(model: nn.Module) -> str | None:
    kinds = {getattr(m.weight, "quant_type", "int8") for m in model.modules() if is_quantised(m)}
    method = getattr(model, "quantization_method", None)
    return ", ".join(sorted(kinds)) or getattr(method, "value", method)
