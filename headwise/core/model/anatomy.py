"""The parts and sizes of one model, found through its family."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from headwise.core.model.context import context_of
from headwise.core.model.families import Family
from headwise.core.model.weights import (
    effective_embeddings,
    is_fetched,
    is_quantised,
    working_device,
)
from headwise.core.model.wrappers import part, uncompiled
from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError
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

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.family = family
        decoder = part(model, family.decoder)
        self.model = model
        self.config = config = model.config.get_text_config()
        self.pos_embed = part(decoder, family.pos_embed) if family.pos_embed else None
        self._plain_embed = next(m for m in self.embed.modules() if isinstance(m, nn.Embedding))
        self.final_norm = part(decoder, family.final_norm)
        self.blocks = [
            Block(
                whole=block,
                attention=(attention := part(block, family.attention)),
                qkv=tuple(part(attention, name) for name in family.qkv),
                out=part(attention, family.out),
                attn_out=part(block, family.attn_out),
                after_mid=part(block, family.after_mid) if family.after_mid else None,
                mlp=part(block, family.mlp) if family.mlp else None,
                mlp_out=part(block, family.mlp_out),
            )
            for block in map(uncompiled, part(decoder, family.blocks).children())
        ]
        self.modules = list(model.modules())
        self._children = [module._modules for module in self.modules]
        self._children_then = list(map(dict, self._children))
        self.layer_of = {block.attention: layer for layer, block in enumerate(self.blocks)}
        # A module that PEFT has copied has a copy of the config too.
        own = [config, *(getattr(block.attention, "config", config) for block in self.blocks)]
        self.configs = list({id(each): each for each in own}.values())
        self.n_layers = len(self.blocks)
        self.n_heads: int = config.num_attention_heads
        self.n_key_value_heads: int = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.d_model: int = config.hidden_size
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.d_mlp: int = _mlp_width(config)
        self.n_ctx, self.steady_context = context_of(config)
        self.fetched = [module for module in self.modules if is_fetched(module)]
        self.quantised = getattr(model, "is_quantized", False) or any(
            map(is_quantised, self.fetched)
        )

    def current(self) -> "Anatomy":
        """This one, unless a module has been added or swapped since, as adapters do."""
        return self if self._children == self._children_then else Anatomy(self.model, self.family)

    @property
    def embed(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def unembed(self) -> nn.Module:
        return self.model.get_output_embeddings()

    def logits_of(self, stream: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        """What the model would give if it ended with this stream."""
        logits = self.unembed(self.final_norm(stream.to(working_device(self.unembed))))
        logits = self.family.logit_scale * logits.to(torch.promote_types(self.dtype, torch.float32))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    @property
    def _table(self) -> Float[Tensor, "vocab d_model"]:
        """For its shape and precision. Adapters and offloading keep its values elsewhere."""
        return self._plain_embed.weight

    @property
    def d_vocab(self) -> int:
        return len(self._table)

    @property
    def device(self) -> torch.device:
        """Where a pass begins."""
        return working_device(self._plain_embed)

    @property
    def devices(self) -> set[torch.device]:
        return {self.device, *(working_device(block.out) for block in self.blocks)}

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
        if self.quantised:
            return _ROUNDING[torch.bfloat16]
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        default = _ROUNDING[torch.float16 if tf32 else torch.float32]
        return max(default, _ROUNDING.get(self.autocast or self.dtype, 0))

    @property
    def has_own_kernels(self) -> bool:
        """Those of quantised or offloaded weights, and of experts, take no batch of gradients."""
        return bool(self.quantised or self.fetched or hasattr(self.config, "num_experts_per_tok"))

    @property
    def is_never_fused(self) -> bool:
        """Soft caps and sinks have no fused kernel."""
        capped = getattr(self.config, "attn_logit_softcapping", None)
        return bool(capped or hasattr(self.blocks[0].attention, "sinks"))

    def token_gradient(
        self, embedding_gradient: Float[Tensor, "pos d_model"]
    ) -> Float[Tensor, "pos vocab"]:
        """Carry a gradient from the embeddings back to one-hot tokens."""
        tables = effective_embeddings(self.embed, self.d_vocab)
        parts = [embedding_gradient @ table.to(embedding_gradient).T for table in tables]
        return self.family.embed_scale * torch.cat(parts, -1)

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


def _mlp_width(config: PreTrainedConfig) -> int:
    """Of the neurons that one token uses. It serves only to estimate memory."""
    if width := getattr(config, "moe_intermediate_size", None):
        return int(width * (getattr(config, "num_experts_per_tok", None) or 1))
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return int(max(as_list(width)))
