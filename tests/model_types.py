"""A tiny model of every causal type in transformers, and what `headwise check` makes of each.

`python -m tests.model_types` writes the list in docs/models.md.
"""

import re
import textwrap
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headwise as hw
from headwise.core.model.layouts import layouts_of
from tests import tiny

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
LIST = re.compile(r"(?<=<!-- types -->\n).*?(?=<!-- /types -->)", re.DOTALL)
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_LAYERS = 4
# Each is set only where the config has it.
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "v_head_dim": 8,
    "vocab_size": 384,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "attention_chunk_size": 16,
    "partial_rotary_factor": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 4.0,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k"], 2),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"], 48),
    **dict.fromkeys(["shared_expert_intermediate_size", "prefix_dense_intermediate_size"], 48),
}


def config(name, **overrides):
    kind = transformers.CONFIG_MAPPING[name]
    usual = kind().get_text_config()
    sizes = {
        key: value for key, value in _SIZES.items() if hasattr(usual, key) or key == "head_dim"
    }
    sizes = {
        key: x for key, x in sizes.items() if not isinstance(getattr(type(usual), key, 0), property)
    }
    if name == "phi4_multimodal":  # whose towers would be built at full size
        sizes |= {"vision_config": {"num_hidden_layers": 1}, "audio_config": {"num_blocks": 1}}
    if getattr(usual, "multi_query", False):
        del sizes["num_key_value_heads"]
    if getattr(usual, "sliding_window", None):
        sizes["sliding_window"] = 6
    return type(usual)(**sizes | overrides)


def model(name, **overrides):
    if name in tiny.CONFIGS:
        return tiny.model(name, **overrides)
    return tiny.randomised(config(name, **overrides))


def verdict(name, tiny_only=False):
    """None for a type that passes, or why it does not."""
    try:
        usual = transformers.CONFIG_MAPPING[name]()
        if usual.get_text_config() is not usual:
            return "It is not a text model by itself."
        with suppress(TypeError, AttributeError), torch.device("meta"):  # some defaults lack a size
            tiny_only or layouts_of(transformers.AutoModelForCausalLM.from_config(usual), None)
        made = model(name)
        made(torch.tensor([[5, 6, 7]]))
    except hw.HeadwiseError as error:
        return str(error)
    except Exception as error:
        return f"No tiny model could be built: {error!r}"
    try:
        table = hw.studies.check(hw.Lens(made, tiny.tokenizer()))
    except hw.HeadwiseError as error:
        return str(error)
    assert table["passed"].all(), f"{name} was accepted:\n{table}"
    return None


def listed():
    return re.findall(r"`(.*?)`", LIST.search(PAGE.read_text("utf-8"))[0])


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    passed = []
    for name in TYPES:
        reason = verdict(name)
        print(f"{name}: {reason or 'passes'}"[:300], flush=True)
        passed += [] if reason else [f"`{name}`"]
    text = (
        f"With transformers {transformers.__version__}, {len(passed)} of its {len(TYPES)} causal "
    )
    text += f"types pass: {', '.join(passed)}."
    PAGE.write_text(LIST.sub(textwrap.fill(text, 100) + "\n", PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
