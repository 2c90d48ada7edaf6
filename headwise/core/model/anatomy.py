"""The parts and sizes of one model, found through its family."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from headwise.core.model.families import Family, family_of
from headwise.records.errors import HeadwiseError, unknown
from headwise.records.head import Head, Heads, as_heads

_ROUNDING = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Block:
    whole: nn.Module
    attention: nn.Module
    qkv: tuple[nn.Module, ...]
    out: nn.Module
    attn_out: nn.Module
    after_mid: nn.Module | None
    mlp: nn.Module | None
    mlp_out: nn.Module


class Anatomy:
    """Also serves as `lens.cfg`, so the sizes have TransformerLens's names."""

    attn_only = False

    def __init__(self, model: PreTrainedModel, family: Family | None = None) -> None:
        if not isinstance(model, PreTrainedModel):
            raise HeadwiseError(
                f"A Lens needs a transformers model, not a {type(model).__name__}. "
                "To load one by name, use hw.load."
            )
        self.family = family = family_of(model.config, family)
        if model.get_output_embeddings() is None:
            raise HeadwiseError(
                f"{type(model).__name__} has no language-model head. "
                "Load it with AutoModelForCausalLM."
            )
        decoder = _part(model, family.decoder)
        self.model = model
        self.config = config = model.config.get_text_config()
        self.pos_embed = _part(decoder, family.pos_embed) if family.pos_embed else None
        self.final_norm = _part(decoder, family.final_norm)
        self.blocks = [
            Block(
                whole=block,
                attention=(attention := _part(block, family.attention)),
                qkv=tuple(_part(attention, name) for name in family.qkv),
                out=_part(attention, family.out),
                attn_out=_part(block, family.attn_out),
                after_mid=_part(block, family.after_mid) if family.after_mid else None,
                mlp=_part(block, family.mlp) if family.mlp else None,
                mlp_out=_part(block, family.mlp_out),
            )
            for block in _part(decoder, family.blocks).children()
        ]
        self.modules = list(model.modules())
        self._children = [module._modules for module in self.modules]
        self._children_then = list(map(dict, self._children))
        self.layer_of = {block.attention: layer for layer, block in enumerate(self.blocks)}
        self.n_layers = len(self.blocks)
        self.n_heads: int = config.num_attention_heads
        self.n_key_value_heads: int = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.d_model: int = config.hidden_size
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.n_ctx: int = config.max_position_embeddings
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length every position's rotation changes, so no prefix could be shared.
            self.n_ctx = rope["original_max_position_embeddings"]

    def current(self) -> "Anatomy":
        """This one, unless a module has been added or swapped since, as adapters do."""
        return self if self._children == self._children_then else Anatomy(self.model, self.family)

    @property
    def embed(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def _table(self) -> Float[Tensor, "vocab d_model"]:
        return self.embed.get_parameter("weight")

    @property
    def d_vocab(self) -> int:
        return len(self._table)

    @property
    def device(self) -> torch.device:
        return self._table.device

    @property
    def dtype(self) -> torch.dtype:
        return self._table.dtype

    @property
    def autocast(self) -> torch.dtype | None:
        """The precision that the caller's autocast gives products, if one is on."""
        kind = self.device.type
        on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if on else None

    @property
    def rounding(self) -> float:
        """How far two ways of computing one result may differ, as a share of its size."""
        if getattr(self.model, "is_quantized", False):
            return _ROUNDING[torch.bfloat16]
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        default = _ROUNDING[torch.float16 if tf32 else torch.float32]
        return max(default, _ROUNDING.get(self.autocast or self.dtype, 0))

    @property
    def has_own_kernels(self) -> bool:
        """Those of quantised weights and of experts take no batch of gradients."""
        quantised = getattr(self.model, "is_quantized", False)
        return bool(quantised or hasattr(self.config, "num_experts_per_tok"))

    def token_gradient(
        self, embedding_gradient: Float[Tensor, "pos d_model"]
    ) -> Float[Tensor, "pos vocab"]:
        """Carry a gradient from the embeddings back to one-hot tokens."""
        scale = float(getattr(self.embed, "embed_scale", 1.0))
        table = self._table.detach().to(embedding_gradient)
        return scale * embedding_gradient @ table.T

    def heads(self, heads: Heads | None) -> tuple[Head, ...]:
        """The heads named, checked against this model. `None` is every head."""
        if heads is None:
            return tuple(Head(i, j) for i in range(self.n_layers) for j in range(self.n_heads))
        found = as_heads(heads)
        for head in found:
            if not (0 <= head.layer < self.n_layers and 0 <= head.head < self.n_heads):
                raise HeadwiseError(
                    f"There is no head {head}: this model has layers 0 to {self.n_layers - 1} "
                    f"and heads 0 to {self.n_heads - 1}."
                )
        return found

    def heads_by_layer(self, heads: Heads | None) -> dict[int, list[int]]:
        layers: dict[int, list[int]] = {}
        for layer, head in sorted(self.heads(heads)):
            layers.setdefault(layer, []).append(head)
        return layers

    def kv_head(self, head: int) -> int:
        """The key/value head that a query head reads."""
        return head // (self.n_heads // self.n_key_value_heads)

    def require_fits(self, n_tokens: int, what: str = "The prompt") -> None:
        if n_tokens > self.n_ctx:
            raise HeadwiseError(
                f"{what} has {n_tokens:,} tokens, and the model's context holds {self.n_ctx:,}."
            )

    def __repr__(self) -> str:
        sizes = (
            "n_layers",
            "n_heads",
            "n_key_value_heads",
            "d_model",
            "d_head",
            "d_vocab",
            "n_ctx",
        )
        return ", ".join(f"{size}={getattr(self, size)}" for size in sizes)


def _part(module: nn.Module, path: str) -> nn.Module:
    try:
        return module.get_submodule(path)
    except AttributeError:
        raise unknown(f"module in {type(module).__name__} named", path, module._modules) from None
