"""Small random models and tokenizers, built from the real classes with no download."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import headwise as hw

CHAT = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TRIMMING_CHAT = CHAT.replace("m['content']", "m['content'] | trim")
CORPUS = [
    "What is the capital of France? The capital of France is Paris, not Madrid.",
    "I like my cat and my cats like the blue sky ! ! ! !!!! system user assistant",
    "Which colour is the sea? The sea is red. Be brief. Who wrote that book?",
] * 3
_SPECIAL = ["<|start|>", "<|end|>"]

_GROUPED = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_UNGROUPED = {key: value for key, value in _GROUPED.items() if key != "num_key_value_heads"}
_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128},
    "llama": _GROUPED | {"rope_parameters": _ROPE, "max_position_embeddings": 64},
    "mistral": _GROUPED | {"sliding_window": 12},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 12},
    "gemma2": _GROUPED
    | {
        "head_dim": 16,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 9,
    },
    "gpt_neox": _UNGROUPED | {"rotary_pct": 0.5},
    "opt": _UNGROUPED | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gemma3_text": _GROUPED
    | {
        "head_dim": 10,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "phi3": _GROUPED | {"sliding_window": 12},
    "olmo2": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen3_moe": _GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
FAMILIES = list(CONFIGS)


@cache
def _trained(kind):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece: spaces belong to words, and the first is dropped in decoding
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 0)]
        )
        alphabet = [chr(code) for code in [9, 10, *range(33, 127)]]
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


def tokenizer(template=CHAT, kind="bytes"):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)),
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def model(family="llama", dtype=torch.float32, attention="eager", **overrides):
    settings = {"vocab_size": 384, "initializer_range": 0.2} | CONFIGS[family] | overrides
    config = transformers.AutoConfig.for_model(
        family, bos_token_id=0, eos_token_id=1, pad_token_id=None, **settings
    )
    return randomised(config, attention).to(dtype)


def randomised(config, attention="eager"):
    """Weights are large enough that heads and positions differ, so a mix-up shows."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for parameter in made.parameters():
            if parameter.ndim == 1:  # biases and norm gains start at values that would hide them
                parameter.data += 0.2 * torch.randn_like(parameter)
    return made.eval()


def lens(family="llama", dtype=torch.float32, template=CHAT, **overrides):
    return hw.Lens(model(family, dtype, **overrides), tokenizer(template))


def prompt(lens, question="What is the capital of France?", **options):
    return lens.prompt(question, **{"suffix": " !" * 5, "target": "The sea is red"} | options)


def state(model):
    """Everything about a model that a Lens could leave changed."""
    return (
        model.config._attn_implementation,
        [(p.requires_grad, p.grad is None, p._version) for p in model.parameters()],
        list(model.state_dict()),
        [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ],
    )
