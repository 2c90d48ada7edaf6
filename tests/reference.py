"""Slow, plain versions of what headwise computes. Nothing here imports headwise."""

import copy

import numpy as np
import torch
from scipy.stats import spearmanr
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


def _attention(module, q, k, v, mask, scaling, softcap=None, **_):
    groups = q.shape[1] // k.shape[1]
    scores = q @ k.repeat_interleave(groups, 1).mT * scaling
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = (mask == 0)[0, 0]
    scores = scores.masked_fill(~visible, -torch.inf)
    pattern = scores.softmax(-1)
    z = pattern @ v.repeat_interleave(groups, 1)
    module.seen = {"q": q, "k": k, "v": v, "scores": scores, "pattern": pattern, "z": z}
    module.seen["visible"] = visible
    return z.transpose(1, 2), None


AttentionInterface.register("plain", _attention)
AttentionMaskInterface.register("plain", eager_mask)


def output_rows(prompt):
    return (prompt.spans["target"] - 1).tolist()


def stock_target_loss(model, ids, n_target):
    ids = torch.as_tensor(ids, device=model.device)
    with torch.no_grad():
        log_p = model(ids[None]).logits[0].double().log_softmax(-1)
    return -sum(log_p[i - 1, ids[i]].item() for i in range(len(ids) - n_target, len(ids)))


class Trace:
    """One whole forward pass on a copy of the model, from one-hot tokens, keeping every tensor."""

    def __init__(self, model, prompt, offset=0):
        self.model = model = copy.deepcopy(model).requires_grad_(True)
        model.set_attn_implementation("plain")
        self.prompt, self.rows = prompt, output_rows(prompt)
        embed = model.get_input_embeddings()
        table = embed(torch.arange(embed.num_embeddings)).detach()
        self.one_hot = torch.eye(len(table), dtype=table.dtype)[prompt.ids].requires_grad_()
        self.embeddings = self.one_hot @ table + offset
        self.logits = model(inputs_embeds=self.embeddings[None]).logits[0]
        self.modules = [m for m in model.modules() if hasattr(m, "seen")]
        self.layers = [m.seen for m in self.modules]
        self.n_heads = self.layers[0]["q"].shape[1]
        self.heads = [(i, j) for i in range(len(self.layers)) for j in range(self.n_heads)]

    def target_loss(self):
        return -sum(self.logits[i].log_softmax(0)[self.prompt.ids[i + 1]] for i in self.rows)

    def head_loss(self, layer, head, keys, lam):
        seen, total = self.layers[layer], 0 * self.logits[0, 0]
        for i in self.rows:
            weights, visible = seen["pattern"][0, head, i], seen["visible"][i].nonzero()[:, 0]
            if any(j in keys for j in visible.tolist()):
                others = [j for j in visible.tolist() if j not in keys]
                total = total - weights[keys].sum().log() + lam * weights[others].log().sum()
        return total

    def attention_loss(self, keys, lam, heads=None):
        heads = heads or self.heads
        return sum(self.head_loss(*head, keys, lam) for head in heads) / len(heads)

    def grad(self, loss, tensors):
        return torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True)

    def vector(self, loss, space, span):
        if space == "weights":
            weights = [p for m in self.modules for p in m.parameters() if p.ndim == 2]
            return torch.cat([g.flatten() for g in self.grad(loss, weights)]).numpy()
        leaf = self.one_hot if space == "tokens" else self.embeddings
        return self.grad(loss, [leaf])[0][span].flatten().numpy()

    def at_site(self, loss, site, layer, head):
        seen = self.layers[layer]
        gradient = self.grad(loss, [seen[site]])[0][0, head]
        if site == "scores":
            return gradient[self.rows][seen["visible"][self.rows]].numpy()
        return (gradient if site in "kv" else gradient[self.rows]).flatten().numpy()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b) if a.any() and b.any() else np.nan


def spearman(a, b):
    return spearmanr(abs(a), abs(b)).statistic if a.any() and b.any() else np.nan


def slope(fn, step):
    """The derivative of `fn` at 0, by a five-point central difference."""
    return (8 * (fn(step) - fn(-step)) - fn(2 * step) + fn(-2 * step)) / (12 * step)
