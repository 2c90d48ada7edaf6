"""A forward pass that is plainly split by edge, from the stock model's own modules.

Each reader has its own copy of the stream. An edge's weight says how much of this run's value it
carries; the rest is the corrupt run's. Nothing here imports headwise.
"""

import copy
import sys

import torch


class Split:
    def __init__(self, model):
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.config, self.kind = model.config, model.config.model_type
        self.heads = self.config.num_attention_heads
        self.base = self.model.model.decoder if self.kind == "opt" else self.model.base_model
        self.blocks = _part(self.base, "h", "layers")

    def embeddings(self, ids):
        x = self.model.get_input_embeddings()(ids)
        if self.kind in ("gpt2", "opt"):
            table = _part(self.base, "wpe", "embed_positions").weight
            x = x + table[2 * (self.kind == "opt") :][: len(ids)]
        return x

    def run(self, embeddings, corrupt=None, weight=None, shift=None):
        """Logits, and each source's output. `shift(source, reader)` is added to an edge's value."""
        written, self.patterns = {"embed": embeddings}, {}

        def stream(reader, sources):
            def carried(name):
                x = written[name]
                if weight:
                    x = corrupt[name] + weight(name, reader) * (x - corrupt[name])
                return x + shift(name, reader) if shift else x

            total = sum(carried(name) for name in sources if "." not in name)
            for layer, block in enumerate(self.blocks):
                if own := [name for name in sources if name.startswith(f"{layer}.")]:
                    bias = self._out(block)(torch.zeros(self._width(block), dtype=total.dtype))
                    summed = sum(map(carried, own)) + bias
                    normed = self.kind.startswith("gemma")
                    total = total + (block.post_attention_layernorm(summed) if normed else summed)
            return total

        self.stream = stream
        for layer, block in enumerate(self.blocks):
            earlier = list(written)
            for head in range(self.heads):
                inputs = [stream(f"{layer}.{head}.{kind}", earlier) for kind in "qkv"]
                written[f"{layer}.{head}"] = self._head(layer, block, head, inputs)
            parallel = getattr(self.config, "use_parallel_residual", False)
            x = stream(f"mlp{layer}", earlier if parallel else list(written))
            written[f"mlp{layer}"] = self._mlp(block, x)
        last = _part(self.base, "ln_f", "norm", "final_layer_norm")(stream("logits", list(written)))
        logits, cap = (
            self.model.get_output_embeddings()(last),
            getattr(self.config, "final_logit_softcapping", None),
        )
        return (cap * (logits / cap).tanh() if cap else logits), written

    def _attention(self, block):
        return _part(block, "attn", "self_attn", "attention")

    def _out(self, block):
        return _part(self._attention(block), "c_proj", "o_proj", "dense", "out_proj")

    def _width(self, block):
        own = self._attention(block)
        return self.heads * (getattr(own, "head_dim", None) or own.head_size)

    def _projected(self, block, x, kind, head):
        own, size = self._attention(block), self._width(block) // self.heads
        x = _part(block, "ln_1", "input_layernorm", "self_attn_layer_norm")(x)
        groups = getattr(self.config, "num_key_value_heads", self.heads)
        if self.kind == "gpt_neox":
            return own.query_key_value(x).view(-1, self.heads, 3, size)[:, head, "qkv".index(kind)]
        if self.kind in ("gpt2", "phi3"):
            whole = _part(own, "c_attn", "qkv_proj")(x)
            x = whole.split([self.heads * size, groups * size, groups * size], -1)[
                "qkv".index(kind)
            ]
        else:
            x = getattr(own, f"{kind}_proj")(x)
        x = x.view(len(x), -1, size)[:, head if kind == "q" else head * groups // self.heads]
        return getattr(own, f"{kind}_norm", lambda x: x)(x)

    def _head(self, layer, block, head, inputs):
        q, k, v = (self._projected(block, *pair, head) for pair in zip(inputs, "qkv", strict=True))
        own, at = self._attention(block), torch.arange(len(q))
        kinds = getattr(self.config, "layer_types", None)
        if hasattr(self.base, "rotary_emb"):
            extra = [kinds[layer]] if self.kind == "gemma3_text" else []
            rotate = sys.modules[type(own).__module__].apply_rotary_pos_emb
            turned = rotate(
                q[None, None], k[None, None], *self.base.rotary_emb(q, at[None], *extra)
            )
            q, k = (x[0, 0] for x in turned)
        scores = q @ k.T * getattr(own, "scaling", q.shape[-1] ** -0.5)
        if cap := getattr(self.config, "attn_logit_softcapping", None):
            scores = cap * (scores / cap).tanh()
        window = getattr(self.config, "sliding_window", None)
        window = window if window and (not kinds or "sliding" in kinds[layer]) else len(q)
        back = at[:, None] - at
        pattern = scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(-1)
        self.patterns[layer, head] = pattern
        z = torch.cat([pattern @ v * (own == head) for own in range(self.heads)], -1)
        return self._out(block)(z) - self._out(block)(0 * z)

    def _mlp(self, block, x):
        if self.kind == "opt":
            return block.fc2(block.activation_fn(block.fc1(block.final_layer_norm(x))))
        norm = _part(block, "ln_2", "pre_feedforward_layernorm", "post_attention_layernorm")
        x = block.mlp(norm(x)[None])[0]
        return getattr(block, "post_feedforward_layernorm", lambda x: x)(x)


def _part(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))
