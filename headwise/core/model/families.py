"""Where the declared families keep their parts. headwise reimplements none of them."""

from dataclasses import dataclass, replace

from headwise.core.model.vision import families as vision
from headwise.core.model.vision import qwen
from headwise.core.model.vision.base import Vision
from headwise.core.model.vision.minigpt4 import QueryTokens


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
    after_mid: str | None = "post_attention_layernorm"
    """Its input is the stream between attention and the MLP. None where they run side by side."""
    mlp: str | None = "mlp"
    mlp_out: str = "mlp"
    """Its output is what the MLP adds to the residual stream."""
    # Within the attention module:
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """Three projections, or one whose output is q, k and v side by side."""
    interleaved: bool = False
    """Whether that one gives each head's q, k and v together."""
    out: str = "o_proj"
    # What the model multiplies by, outside any module:
    embed_scale: float = 1.0
    residual_scale: float = 1.0
    """The outputs of `attn_out` and `mlp_out`, as they join the stream."""
    logit_scale: float = 1.0
    vision: type[Vision] | None = None


_LLAMA = Family()
_NORMED_OUTPUTS = Family(attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm")
_GEMMA = replace(_NORMED_OUTPUTS, after_mid="pre_feedforward_layernorm")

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
    "gpt_neox": Family(
        decoder="gpt_neox",
        final_norm="final_layer_norm",
        attention="attention",
        attn_out="attention",
        qkv=("query_key_value",),
        interleaved=True,
        out="dense",
    ),
    "opt": Family(
        decoder="model.decoder",
        final_norm="final_layer_norm",
        pos_embed="embed_positions",
        after_mid="final_layer_norm",
        mlp=None,
        mlp_out="fc2",
        out="out_proj",
    ),
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"], _LLAMA),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": Family(qkv=("qkv_proj",)),
    "olmo2": replace(_NORMED_OUTPUTS, after_mid="mlp"),
}

# The path to the text decoder, and the vision side. The rest comes from the decoder's own family.
VISION_FAMILIES: dict[str, tuple[str, type[Vision]]] = {
    "llava": ("model.language_model", vision.Llava),
    "llava_next": ("model.language_model", vision.LlavaNext),
    "llava_onevision": ("model.language_model", vision.LlavaOnevision),
    "internvl": ("model.language_model", vision.InternVL),
    "idefics3": ("model.text_model", vision.Idefics3),
    "smolvlm": ("model.text_model", vision.SmolVLM),
    "gemma3": ("model.language_model", vision.Gemma3),
    "qwen2_vl": ("model.language_model", qwen.Qwen2VL),
    "qwen2_5_vl": ("model.language_model", qwen.Qwen2VL),
    "qwen3_vl": ("model.language_model", qwen.Qwen3VL),
    "minigpt4": ("language_model.model", QueryTokens),
}
BUILT_LIKE = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
