"""Seeing through what PEFT, torch.compile and data parallelism put round a model."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from headwise.records.errors import HeadwiseError, unknown

# These act in the wrapper's own forward, and not only through layers that they put in the model.
_OUTSIDE_LAYERS = ("XLORA", "POLY", "ADAPTION_PROMPT")


def unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model within. PEFT's layers are in it, so its adapters still apply."""
    for config in getattr(model, "peft_config", {}).values():
        kind = "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else None
        if kind or config.is_prompt_learning or config.peft_type in _OUTSIDE_LAYERS:
            raise HeadwiseError(
                f"This adapter ({kind or config.peft_type.value}) adds inputs of its own to each "
                "pass, which headwise cannot place. Those that change weights, as LoRA does, work."
            )
    if isinstance(model, PreTrainedModel):
        return model
    inner = getattr(model, "_modules", {})
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if len(inner) == 1 and ("_orig_mod" in inner or hasattr(model, "peft_config")):
        return unwrapped(*inner.values())
    raise HeadwiseError(
        f"A Lens needs a transformers model, not a {type(model).__name__}. "
        "To load one by name, use hw.load."
    )


def uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def part(module: nn.Module, path: str) -> nn.Module:
    try:
        return uncompiled(module.get_submodule(path))
    except AttributeError:
        raise unknown(f"module in {type(module).__name__} named", path, module._modules) from None
