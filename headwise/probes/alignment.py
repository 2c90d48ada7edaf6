"""How the gradients of two losses align, overall and head by head."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.engine import with_gradients
from headwise.core.lens import Lens, Promptable
from headwise.core.loss import Loss, require_finite, require_loss
from headwise.core.nudge import Nudge, gradients
from headwise.core.points import SITES, Point
from headwise.core.taps import Tap, precise, whole
from headwise.core.trunk import Trunk
from headwise.probes import spaces
from headwise.probes.controls import read_outs, with_controls
from headwise.probes.labelled import head_coords, to_numpy
from headwise.probes.similarity import Array, centred_ranks, cosine, norm
from headwise.records.errors import require_choice, require_count
from headwise.records.prompt import Prompt, Where

# Queries and keys are taken after RoPE, as attention receives them.
HEAD_SITES = {"scores": "scores", "q": "rot_q", "k": "rot_k", "v": "v", "z": "z"}


def align(
    lens: Lens,
    prompt: Promptable,
    target_loss: Loss,
    attention_loss: Loss | Sequence[Loss],
    *,
    space: str = "embeddings",
    span: Where | None = None,
    site: str = "scores",
    controls: int = 19,
    seed: int = 0,
) -> xr.Dataset:
    """Compare the two losses' gradients. docs/mathematics.md defines each result.

    `cosine`, `spearman` and `head_share` are taken in `space`: the "embeddings", one-hot "tokens"
    or "pixels" of `span` (by default the attacked span, else the suffix or image), or the attention
    "weights". `head_cosine` and `head_spearman` are taken at `site`.
    Each of these five comes with `control_<name>` and `<name>_p`, unless `controls` is 0.
    A list of attention losses adds the axis `loss`, and costs little more than one.
    """
    require_loss(target_loss)
    several = isinstance(attention_loss, list | tuple)
    others: Any = attention_loss if several else [attention_loss]
    for loss in others or [attention_loss]:
        require_loss(loss)
    require_choice("site", site, HEAD_SITES)
    require_count("controls", controls, least=0)
    require_count("seed", seed, least=0)
    prompt = lens.as_prompt(prompt)
    trunk = Trunk.of(lens.engine)
    if span is None:
        span = (
            "image" if space == "pixels" and not prompt.is_picture_span(trunk.span) else trunk.span
        )
    with with_gradients(), spaces.opened(trunk, prompt, space, span) as opened:
        graph = _Graph(trunk, prompt, target_loss, others, opened, HEAD_SITES[site])
        real = graph.compare(*graph.slopes(graph.target.total))
        found = graph.dataset(real | graph.losses())
        if controls:
            directions = torch.stack(list(read_outs(controls, graph.logits.shape[-1], seed)))
            rivals = list(graph.controls(directions))
            stacked = {name: np.stack([rival[name] for rival in rivals]) for name in rivals[0]}
            found = with_controls(found, graph.dataset(stacked, control=range(controls)))
    return (found if several else found.isel(loss=0, drop=True)).assign_attrs(
        target_loss=repr(target_loss),
        attention_loss=repr(attention_loss),
        space=space,
        span=repr(span),
        site=site,
        **({"control_seed": seed} if controls else {}),
    )


class _Graph:
    """One pass and the attention losses' gradients, against which any other loss is compared."""

    def __init__(
        self,
        trunk: Trunk,
        prompt: Prompt,
        target_loss: Loss,
        attention_losses: Sequence[Loss],
        space: spaces.Space,
        site: str,
    ) -> None:
        self.anatomy, self.space, self.site = trunk.engine.anatomy, space, SITES[site]
        layers, rows = range(self.anatomy.n_layers), prompt.output_rows
        columns = range(len(prompt)) if self.site.head_axis == "kv_head" else rows
        self.nudges = [Nudge(Point(site, layer), columns) for layer in layers]
        losses = [target_loss, *attention_losses]
        measures = [loss.measure(self.anatomy, prompt) for loss in losses]
        logits = Tap(Point("logits"), whole, rows)
        masks = [
            Tap(n.point, lambda x, _: ~x.isneginf(), rows) for n in self.nudges if site == "scores"
        ]
        readings = trunk.run(
            prompt,
            [logits, *masks, *(tap for measure in measures for tap in measure.reads)],
            nudges=[nudge.tap for nudge in (space.nudge, *self.nudges)],
            unfused=True,
            stock_kernels=space.of_weights,
        )
        # A raw hook must see plain tensors, and gradients for weights or pixels need the room.
        apart = trunk.engine.raw_hooks or space.own_leaves or self.anatomy.has_own_kernels
        computed = len(prompt) - min(*space.nudge.columns, columns[0])
        self.together = 1 if apart else max(1, min(trunk.engine.chunk_tokens, 512) // computed)
        self.logits = precise(readings[logits])
        self.target, *self.attention = values = [measure.value(readings) for measure in measures]
        for loss, value in zip(losses, values, strict=True):
            require_finite(value.total, f"The loss {loss!r}")
        self.visible = self._by_head([readings[tap] for tap in masks]).numpy() if masks else None

        # The gradient of Σ w_h·L_h is linear in w. Differentiating its product with another
        # gradient with respect to w gives every head's inner product in one more backward pass.
        tables = {i: v.by_head for i, v in enumerate(self.attention) if v.by_head is not None}
        self.weights = {i: torch.ones_like(x, requires_grad=True) for i, x in tables.items()}
        weighted = [table * self.weights[i] for i, table in tables.items()]
        if weighted:
            self.vector, heads = self._gradients(torch.stack(weighted), differentiable=True)
        own = [(self.vector, heads)] if weighted and len(self.attention) == 1 else []
        own = own or [self._gradients(value.total) for value in self.attention]
        for vector, _ in own:
            require_finite(vector, "A loss's gradient")
        self.flat, self.heads = (np.stack(list(map(to_numpy, x))) for x in zip(*own, strict=True))
        self.ranks = centred_ranks(self.flat)
        self.head_ranks = centred_ranks(self.heads, self.visible)

    def _by_head(self, tensors: list[Tensor]) -> Float[Tensor, "layer head n"]:
        axis = self.site.axis(self.site.head_axis or "")
        return torch.stack([x.movedim(axis, 1)[0].flatten(1).cpu() for x in tensors])

    def _gradients(
        self, loss: Tensor, **options: Any
    ) -> tuple[Float[Tensor, " n"], Float[Tensor, "layer head n"]]:
        leaves = [*self.space.leaves, *(nudge.zero for nudge in self.nudges)]
        found, split = gradients(loss, leaves, retain=True, **options), len(self.space.leaves)
        return self.space.vector(found[:split]), self._by_head(found[split:])

    def slopes(self, loss: Tensor, along: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient in the space and at the heads, and its product with each head's."""
        vector, heads = self._gradients(loss, along=along)
        if not self.weights:
            return vector, heads, vector[:0]
        unit = torch.nn.functional.normalize(vector.cpu().double(), dim=0, eps=1e-300)
        leaves = list(self.weights.values())
        return vector, heads, torch.cat(gradients(self.vector, leaves, along=unit, retain=True))

    def controls(self, directions: Float[Tensor, "control vocab"]) -> Iterator[dict[str, Any]]:
        """Several share each backward pass, whose few rows would leave the processor idle."""
        slopes = partial(self.slopes, self.logits)
        for some in directions.split(self.together):
            found = (
                zip(*torch.vmap(slopes)(some), strict=True) if len(some) > 1 else [slopes(some[0])]
            )
            yield from starmap(self.compare, found)

    def compare(self, vector: Tensor, at_heads: Tensor, products: Tensor) -> dict[str, Any]:
        """Each result has a first axis over the attention losses."""
        require_finite(vector, "A loss's gradient")
        require_finite(products, "A head's share")
        heads = to_numpy(at_heads)
        flat, count = to_numpy(vector), len(self.attention)
        return {
            "cosine": cosine(flat, self.flat),
            "spearman": cosine(centred_ranks(flat), self.ranks),
            "target_norm": np.stack([norm(flat)] * count),
            "attention_norm": norm(self.flat),
            "head_share": self._shares(products),
            "head_cosine": cosine(heads, self.heads),
            "head_spearman": cosine(centred_ranks(heads, self.visible), self.head_ranks),
            "head_target_norm": np.stack([norm(heads)] * count),
            "head_attention_norm": norm(self.heads),
        }

    def _shares(self, products: Tensor) -> Float[Array, "loss layer head"]:
        shares = np.zeros((len(self.attention), self.anatomy.n_layers, self.anatomy.n_heads))
        if self.weights:
            shares[list(self.weights)] = to_numpy(products)
        lengths = norm(self.flat)[:, None, None]
        # A head outside the loss has no gradient.
        return np.where(shares == 0, np.nan, shares) / np.where(lengths == 0, np.nan, lengths)

    def losses(self) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {}
        for index, attention in enumerate(self.attention):
            for role, value in (("target_loss", self.target), ("attention_loss", attention)):
                terms = {f"{role}_{name}": term for name, term in value.terms.items()}
                for name, term in ({role: value.total} | terms).items():
                    found.setdefault(name, [np.nan] * len(self.attention))[index] = term.item()
        return found

    def dataset(self, values: dict[str, Any], **leading: range) -> xr.Dataset:
        def axes(name: str) -> tuple[str, ...]:
            if not name.startswith("head_"):
                return ()
            return "layer", "head" if name == "head_share" else self.site.head_axis or ""

        coords = head_coords(self.anatomy) | leading | {"loss": range(len(self.attention))}
        if self.site.head_axis == "kv_head":
            coords["kv_head"] = range(self.anatomy.n_key_value_heads)
        return xr.Dataset({n: ((*leading, "loss", *axes(n)), x) for n, x in values.items()}, coords)
