"""How many tokens a model takes, and for how many its positions keep one meaning."""

from typing import Any, NamedTuple

from transformers import PreTrainedConfig


class Context(NamedTuple):
    longest: int
    steady: int
    """Past this length every position is computed otherwise, so no prefix can be shared."""


def context_of(config: PreTrainedConfig) -> Context:
    stated: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    # One set of settings, or one for each kind of layer.
    kinds = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    longest = max(_scaled(stated, kind) for kind in kinds)
    limits = [_steady(stated, kind) or longest for kind in kinds]
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts from each pass's start
        limits.append(config.floor_scale - 1)
    return Context(longest, min(longest, *limits))


def _scaled(stated: int, rope: dict[str, Any]) -> int:
    """Many configs keep the length that they had before their rotations were stretched."""
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))


def _steady(stated: int, rope: dict[str, Any]) -> int | None:
    changes = {"dynamic": stated, "longrope": rope.get("original_max_position_embeddings")}
    return changes.get(rope.get("rope_type", ""))
