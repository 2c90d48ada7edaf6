"""How the gradients of two losses align, overall and head by head."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.losses import Loss, require_finite, require_loss
from headwise.core.passes.memory import explained
from headwise.probes.controls import with_controls
from headwise.probes.datasets import one_at_a_time
from headwise.probes.labelled import head_coords, to_numpy
from headwise.probes.loss_graph import LossGraph, Parts
from headwise.probes.similarity import Array, centred_ranks, cosine, norm
from headwise.probes.spaces import Slope, space_of
from headwise.records.arguments import as_list, is_several
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, require_choice, require_count
from headwise.records.prompt import Where

# Queries and keys are taken after RoPE, as attention receives them.
HEAD_SITES = {"scores": "scores", "q": "rot_q", "k": "rot_k", "v": "v", "z": "z"}


@one_at_a_time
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
    On a prompt that an attack has changed, the p-values are NaN.
    A list of attention losses adds the axis `loss`, and costs little more than one.
    """
    require_loss(target_loss)
    others: list[Loss] = as_list(attention_loss)
    if not others:
        raise HeadwiseError("The list of attention losses is empty, and so is not a loss.")
    for loss in others:
        require_loss(loss)
    require_choice("site", site, HEAD_SITES)
    require_count("controls", controls, least=0)
    require_count("seed", seed, least=0)
    prompt = lens.as_prompt(prompt)
    with with_gradients(), explained():
        within = space_of(lens, prompt, space, span, seed)
        graph = LossGraph.of(lens, prompt, [target_loss, *others], within, HEAD_SITES[site])
        against = _Comparison(graph)
        found = against.dataset(
            against.compare(*against.parts.slopes(graph.target.total)) | against.losses()
        )
        if controls:
            rivals = [against.compare(*x) for x in against.parts.controls(controls, seed)]
            stacked = {name: np.stack([rival[name] for rival in rivals]) for name in rivals[0]}
            reference = against.dataset(stacked, control=range(controls))
            found = with_controls(found, reference, fair=not prompt.attacked)
    return (found if is_several(attention_loss) else found.isel(loss=0, drop=True)).assign_attrs(
        target_loss=described(target_loss),
        attention_loss=described(attention_loss),
        space=space,
        span=repr(within.span),
        site=site,
        **within.attrs,
        **({"control_seed": seed} if controls else {}),
    )


class _Comparison:
    """The attention losses' gradients, against which any other gradient is compared."""

    def __init__(self, graph: LossGraph) -> None:
        self.graph, self.inner = graph, graph.space.inner
        self.parts = Parts(graph)
        own: Iterable[tuple[Slope, Tensor]] = (graph.gradients(v.total) for v in graph.attention)
        if self.parts.summed and len(graph.attention) == 1:
            own = [self.parts.summed]
        kept = [(_on_host(slope), to_numpy(at_heads)) for slope, at_heads in own]
        self.own = [slope for slope, _ in kept]
        self.lengths = np.sqrt([self.inner(slope, slope) for slope in self.own])
        self.heads = np.stack([at_heads for _, at_heads in kept])
        self.visible = None if graph.visible is None else graph.visible.numpy()
        self.ranks = centred_ranks(np.stack([to_numpy(slope.entries) for slope in self.own]))
        self.head_ranks = centred_ranks(self.heads, self.visible)

    def compare(self, slope: Slope, at_heads: Tensor, products: Tensor) -> dict[str, Any]:
        """Each result has a first axis over the attention losses."""
        require_finite(slope.entries, "A loss's gradient")
        require_finite(products, "A head's share")
        heads, count = to_numpy(at_heads), len(self.own)
        length = np.sqrt(self.inner(slope, slope))
        with np.errstate(invalid="ignore"):
            cosines = np.array([self.inner(slope, own) for own in self.own]) / length / self.lengths
        return {
            "cosine": cosines.clip(-1, 1),
            "spearman": cosine(centred_ranks(to_numpy(slope.entries)), self.ranks),
            "target_norm": np.stack([length] * count),
            "attention_norm": self.lengths,
            "head_share": self._shares(products),
            "head_cosine": cosine(heads, self.heads),
            "head_spearman": cosine(centred_ranks(heads, self.visible), self.head_ranks),
            "head_target_norm": np.stack([norm(heads)] * count),
            "head_attention_norm": norm(self.heads),
        }

    def _shares(self, products: Tensor) -> Float[Array, "loss layer head"]:
        shares = np.zeros(
            (len(self.graph.attention), self.graph.anatomy.n_layers, self.graph.anatomy.n_heads)
        )
        if self.parts.losses:
            shares[self.parts.losses] = to_numpy(products)
        lengths = self.lengths[:, None, None]
        # A head outside the loss has no gradient.
        return np.where(shares == 0, np.nan, shares) / np.where(lengths == 0, np.nan, lengths)

    def losses(self) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {}
        for index, attention in enumerate(self.graph.attention):
            for role, value in (("target_loss", self.graph.target), ("attention_loss", attention)):
                terms = {f"{role}_{name}": term for name, term in value.terms.items()}
                for name, term in ({role: value.total} | terms).items():
                    found.setdefault(name, [np.nan] * len(self.graph.attention))[index] = (
                        term.item()
                    )
        return found

    def dataset(self, values: dict[str, Any], **leading: range) -> xr.Dataset:
        head_axis = self.graph.site and self.graph.site.head_axis

        def axes(name: str) -> tuple[str, ...]:
            if not name.startswith("head_"):
                return ()
            return "layer", "head" if name == "head_share" else head_axis or ""

        coords = (
            head_coords(self.graph.anatomy) | leading | {"loss": range(len(self.graph.attention))}
        )
        if head_axis == "kv_head":
            coords["kv_head"] = range(self.graph.anatomy.n_key_value_heads)
        return xr.Dataset({n: ((*leading, "loss", *axes(n)), x) for n, x in values.items()}, coords)


def _on_host(slope: Slope) -> Slope:
    require_finite(slope.entries, "A loss's gradient")
    return Slope([x.detach().cpu() for x in slope.at_leaves], slope.entries.detach().cpu())
