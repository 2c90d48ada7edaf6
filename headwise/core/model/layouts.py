"""The families that a model might have: its declared one, or the known layouts that fit it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from headwise.core.model.families import BUILT_LIKE, FAMILIES, VISION_FAMILIES, Family
from headwise.core.model.vision.base import Vision
from headwise.core.model.wrappers import part
from headwise.records.errors import HeadwiseError

# The names that transformers' models give to each part. None stands for the lack of one.
_DECODERS = ("model", "model.decoder", "transformer", "gpt_neox", "biogpt")
_IN_DECODER = {
    "blocks": ("layers", "h"),
    "final_norm": ("norm", "final_layernorm", "final_layer_norm", "layer_norm", "ln_f"),
    "pos_embed": ("wpe", "embed_positions", None),
}
_IN_BLOCK = {
    "attention": ("self_attn", "attn", "attention"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", None),
}
_OUTS = ("o_proj", "out_proj", "dense", "c_proj")
_QKVS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("c_attn",), ("query_key_value",))
# Where attention and the MLP each end in a norm of their own.
_OUTPUT_NORMS = (
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
    ("post_norm1", "post_norm2"),
)
_BEFORE_MLP = (
    "pre_feedforward_layernorm",
    "pre_mlp_layernorm",
    "post_attention_layernorm",
    "feedforward_layernorm",
    "final_layer_norm",
    "ln_2",
)
_RECURRENT = ("mamba", "linear_attention", "conv", "recurrent", "hybrid")


class Layouts(NamedTuple):
    families: list[Family]
    """The likeliest first."""
    proven: bool
    """Whether the one family is among those that headwise's own tests cover."""


def vision_of(config: PreTrainedConfig, given: Family | None) -> type[Vision] | None:
    if not isinstance(given, Family | None):
        raise HeadwiseError(f"{given!r} is not a family. Give extend.Family(...).")
    if given and given.vision:
        return given.vision
    return VISION_FAMILIES[config.model_type][1] if config.model_type in VISION_FAMILIES else None


def layouts_of(model: PreTrainedModel, given: Family | None) -> Layouts:
    """Reads no weight, so a model can be refused before any is fetched."""
    sight, config, fixed = vision_of(model.config, given), model.config, dict[str, Any]()
    if sight and not (given and given.vision):
        fixed = {"decoder": VISION_FAMILIES[config.model_type][0], "vision": sight}
        config = config.get_text_config()
    _require_possible(model, config)
    if family := given or FAMILIES.get(BUILT_LIKE.get(config.model_type, config.model_type)):
        if getattr(config, "use_parallel_residual", False):
            family = replace(family, after_mid=None)
        return Layouts([replace(family, **fixed)], proven=not given)
    found = _fitting(model, [fixed["decoder"]] if fixed else list(_DECODERS))
    return Layouts(
        [replace(f, **fixed, **scales) for f in found for scales in _scales(config)], False
    )


def refusal(model: PreTrainedModel, reason: str) -> HeadwiseError:
    return HeadwiseError(f"headwise cannot hook this {model.config.model_type!r} model: {reason}")


def _require_possible(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if model._is_stateful or any(word in str(kind) for kind in kinds for word in _RECURRENT):
        raise refusal(model, "it has recurrent or convolutional layers, which have no heads.")
    if not getattr(config, "do_layer_norm_before", True):
        raise refusal(
            model,
            "like opt-350m it normalises after each sum, so it has no residual stream that heads "
            "add to.",
        )
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise refusal(model, "it attends in both directions, and headwise needs a causal one.")
    if getattr(config.get_text_config(), "is_heterogeneous", False):
        raise refusal(model, "its layers differ in shape, so its heads form no grid.")
    if getattr(config, "kv_lora_rank", None):
        raise refusal(model, "its latent attention has no projection for each of q, k and v.")


def _fitting(model: PreTrainedModel, decoders: list[str]) -> list[Family]:
    if not model._can_set_attn_implementation():
        raise refusal(
            model, "its attention does not come through transformers' attention interface."
        )

    def has(*path: Any) -> bool:
        try:
            return part(model, ".".join(path)) is not None
        except HeadwiseError:
            return False

    def first(what: str, names: Any, *within: str) -> Any:
        for name in names:
            if name is None or has(*within, name[0] if isinstance(name, tuple) else name):
                return name
        raise refusal(
            model,
            f"no known layout has its module for `{what}`. If it is built like other decoders, "
            "say where its modules are, with family=extend.Family(...).",
        )

    decoder = first(
        "decoder", [d for d in decoders if any(has(d, b) for b in _IN_DECODER["blocks"])]
    )
    names = {what: first(what, known, decoder) for what, known in _IN_DECODER.items()}
    block = (decoder, names["blocks"], "0")
    names |= {what: first(what, known, *block) for what, known in _IN_BLOCK.items()}
    attention, mlp = names["attention"], names["mlp"]
    names |= {
        "qkv": first("qkv", _QKVS, *block, attention),
        "out": first("out", _OUTS, *block, attention),
    }
    ends = [pair for pair in _OUTPUT_NORMS if all(has(*block, name) for name in pair)]
    ends.append((attention, first("mlp_out", [mlp or "fc2"], *block)))
    middles = [name for name in (*_BEFORE_MLP, mlp) if name and has(*block, name)]
    orders = [False, True] if len(names["qkv"]) == 1 else [False]
    return [
        Family(decoder, **names, attn_out=a, mlp_out=m, after_mid=middle, interleaved=order)
        for (a, m), middle, order in product(ends, [*middles, None], orders)
        if middle != a
    ]


def _scales(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Granite divides its logits by `logits_scaling`, and others multiply."""

    def read(name: str) -> float:
        return float(getattr(config, name, None) or 1)

    stream = {
        "embed_scale": read("embedding_multiplier"),
        "residual_scale": read("residual_multiplier"),
    }
    for scale in dict.fromkeys(
        [read("logit_scale") / read("logits_scaling"), read("logits_scaling")]
    ):
        yield stream | {"logit_scale": scale}
