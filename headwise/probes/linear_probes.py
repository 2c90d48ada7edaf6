"""A linear probe on every head, tested on held-out groups and against shuffled labels."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.losses import require_finite
from headwise.core.passes.sites import SITES
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.batching import Read
from headwise.probes.datasets import Part, each, over_prompts
from headwise.probes.selection import Layers, Selection
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.head import Heads
from headwise.records.prompt import Prompt, Where

_TOLERANCE, _MOST_STEPS, _AT_ONCE = 1e-4, 5000, 1 << 18


def linear(
    lens: Lens,
    prompts: Prompts,
    labels: Iterable[Any],
    site: str = "z",
    *,
    heads: Heads | None = None,
    layers: Layers | None = None,
    rows: Where = ("output", 0),
    groups: Iterable[Any] | None = None,
    folds: int = 5,
    controls: int = 19,
    seed: int = 0,
    progress: bool = True,
) -> xr.Dataset:
    """How well each head's mean activation over `rows` tells two classes of prompts apart.

    The default row is the last before any target, which could give the label away.
    `accuracy` is that of a logistic regression on held-out prompts. Those of one group, by default
    copies of one prompt, are held out together. `accuracy_p` ranks it among the best heads of
    `controls` shuffles of the labels, whose accuracies are `control_accuracy`. `direction` is the
    unit difference of the class means, towards the greater label, and `sigma` the spread along it.
    """
    require_count("folds", folds, least=2)
    require_count("controls", controls, least=0)
    require_count("seed", seed, least=0)
    given, selection = lens.as_prompts(prompts), Selection.of(lens.cfg, site, heads, layers)
    if SITES[site].axes[-1] not in ("d_head", "d_model"):
        raise HeadwiseError(
            f"A probe needs a site of vectors, such as z or resid_post, not {site!r}."
        )
    truth, classes = _coded("labels", labels, len(given), sort=True)
    if len(classes) != 2:
        raise HeadwiseError(f"A probe needs labels of two classes, and these have {len(classes)}.")
    copies = [prompt.digest for prompt in given]
    members, _ = _coded("groups", copies if groups is None else groups, len(given), sort=False)
    draw = np.random.default_rng(seed)
    fold = (draw.permutation(members.max() + 1) % folds)[members]
    if any(len(set(truth[fold != held])) < 2 for held in set(fold)):
        raise HeadwiseError(
            "Holding out a fold leaves only one class. Give more prompts or groups."
        )

    def mean(x: Tensor, _: Place) -> Tensor:
        return precise(x).mean(1, keepdim=True)

    def taps_of(prompt: Prompt) -> list[Tap]:
        return selection.taps(mean, prompt.positions(rows))

    def finish(read: Read) -> Part:
        return Part({site: (selection.axes, selection.gridded(read.values))}, selection.coords)

    read = over_prompts(lens, given, taps_of, each(finish), progress=progress)[site].squeeze("row")
    grid, width = read.isel({"prompt": 0, read.dims[-1]: 0}, drop=True), read.shape[-1]
    x = torch.from_numpy(read.values.reshape(len(given), -1, width)).transpose(0, 1)
    chosen = ~x.isnan().flatten(1).all(1)
    require_finite(x[chosen], "An activation")
    versions = np.stack([truth, *(_shuffled(truth, members, draw) for _ in range(controls))], 1)
    accuracy = np.full((len(x), 1 + controls), np.nan)
    accuracy[chosen.numpy()] = _held_out(x[chosen], torch.from_numpy(versions == 1), fold)
    gap = x[:, truth == 1].mean(1) - x[:, truth == 0].mean(1)
    direction = gap / gap.norm(dim=-1, keepdim=True)
    found = {
        "accuracy": accuracy[:, 0],
        "sigma": (x @ direction[..., None]).std((1, 2), correction=0).numpy(),
    }
    best = np.nanmax(accuracy[:, 1:], 0)
    if controls:
        beaten = (best >= accuracy[:, :1]).sum(1)
        found["accuracy_p"] = np.where(chosen, (1 + beaten) / (1 + controls), np.nan)
    result = xr.Dataset({name: grid.copy(data=v.reshape(grid.shape)) for name, v in found.items()})
    result["direction"] = read.dims[1:], direction.reshape(read.shape[1:]).numpy()
    result["control_accuracy"] = "control", best
    facts = {"classes": list(map(str, classes)), "majority": max(truth.mean(), 1 - truth.mean())}
    return result.assign_coords(site=site).assign_attrs(facts)


def _coded(name: str, given: Iterable[Any], count: int, *, sort: bool) -> tuple[NDArray, Any]:
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(values) != count:
        raise HeadwiseError(f"There are {count} prompts and {len(values)} {name}.")
    if any(isinstance(value, list) for value in values):
        raise HeadwiseError(f"Give one value for each prompt in {name}, and not a row of them.")
    codes, kinds = pd.factorize(pd.Series(values, dtype=object), sort=sort)
    if (codes < 0).any():
        raise HeadwiseError(f"Prompt {codes.argmin()} has nothing in {name}.")
    return codes, kinds


def _shuffled(truth: NDArray, members: NDArray, draw: np.random.Generator) -> NDArray:
    """Within each group that has both labels. Groups with one label swap theirs whole."""
    table, found = pd.Series(truth).groupby(members), truth.copy()
    pure = table.first()[table.nunique() == 1]
    swapped = dict(zip(pure.index, draw.permutation(pure.values), strict=True))
    for group, at in table.indices.items():
        found[at] = swapped[group] if group in swapped else draw.permutation(truth[at])
    return found


def _held_out(
    x: Float[Tensor, "head prompt width"], labels: Bool[Tensor, "prompt version"], fold: NDArray
) -> NDArray:
    """The share of right answers, on (head, version)."""

    def right(some: Tensor) -> Iterator[Tensor]:
        for test in (torch.from_numpy(fold == held) for held in set(fold)):
            scores = logistic_scores(some[:, ~test], labels[~test], some[:, test])
            yield ((scores > 0) == labels[test]).sum(1)

    pieces = x.split(max(1, _AT_ONCE // labels.numel()))
    return torch.cat([torch.stack(list(right(some))).sum(0) for some in pieces]).numpy() / len(fold)


def logistic_scores(
    train: Float[Tensor, "head prompt width"],
    labels: Bool[Tensor, "prompt version"],
    test: Float[Tensor, "head new width"],
) -> Float[Tensor, "head new version"]:
    """As scikit-learn's StandardScaler and LogisticRegression, for every head and version at once.

    On a head's principal axes the curvature has a diagonal bound that no label enters. So all the
    versions share one decomposition, and take Nesterov's steps together.
    """
    spread, centre = torch.std_mean(train, 1, correction=0, keepdim=True)
    # A feature that varies only by rounding would be scaled up into noise that knows the batch.
    scale = torch.where(spread > 1e-5 * train.abs().amax((1, 2), keepdim=True), spread, torch.inf)
    _, sizes, axes = torch.linalg.svd((train - centre) / scale, full_matrices=False)
    train, test = (
        torch.nn.functional.pad((x - centre) / scale @ axes.mT, (0, 1), value=1.0)
        for x in (train, test)
    )
    penalty = torch.nn.functional.pad(torch.ones_like(sizes[0]), (0, 1))[:, None]
    squares = torch.nn.functional.pad(sizes.square(), (0, 1), value=float(len(labels)))
    bound, wanted = squares[..., None] / 4 + penalty, labels.to(train)
    weights = ahead = train.new_zeros(*squares.shape, labels.shape[1])
    age = torch.zeros_like(weights[:, :1])
    for _ in range(_MOST_STEPS):
        slope = train.mT @ (train @ ahead).sigmoid_().sub_(wanted) + penalty * ahead
        if slope.abs().max() < _TOLERANCE * len(labels):
            break
        change = ahead - slope / bound - weights
        # Momentum starts again wherever it has begun to point uphill.
        age = (age + 1) * ((slope * change).sum(1, keepdim=True) < 0)
        weights = weights + change
        ahead = weights + age / (age + 3) * change
    return test @ ahead
