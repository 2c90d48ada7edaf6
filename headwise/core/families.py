"""Where each model family keeps its parts. headwise reimplements none of them."""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from headwise.records.errors import HeadwiseError


@dataclass(frozen=True)
class Family:
    """Module paths. The defaults are Llama's."""

    decoder: str = "model"
    # Within the decoder:
    blocks: str = "layers"
    final_norm: str = "norm"
    pos_embed: str | None = None
    # Within a block:
    attention: str = "self_attn"
    attn_out: str = "self_attn"
    """Its output is what attention adds to the residual stream."""
    after_mid: str = "post_attention_layernorm"
    """Its input is the residual stream between attention and the MLP."""
    mlp: str | None = "mlp"
    mlp_out: str = "mlp"
    """Its output is what the MLP adds to the residual stream."""
    # Within the attention module:
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """Three projections, or one whose output is q, k and v side by side."""
    out: str = "o_proj"


_LLAMA = Family()

FAMILIES: dict[str, Family] = {
    "gpt2": Family(
        decoder="transformer",
        blocks="h",
        final_norm="ln_f",
        pos_embed="wpe",
        attention="attn",
        attn_out="attn",
        after_mid="ln_2",
        qkv=("c_attn",),
        out="c_proj",
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": replace(
        _LLAMA,
        attn_out="post_attention_layernorm",
        after_mid="pre_feedforward_layernorm",
        mlp_out="post_feedforward_layernorm",
    ),
}


def family_of(config: PreTrainedConfig) -> Family:
    if config.model_type not in FAMILIES:
        raise HeadwiseError(
            f"headwise cannot hook the attention of {config.model_type!r} models. "
            f"It supports: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[config.model_type]
