"""Making an edit one head at a time, and measuring each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Literal, TypeVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.memory import require_room, room_for_results
from headwise.core.passes.sites import SITES
from headwise.core.prompting.given_ids import is_dataset
from headwise.interventions.metrics import Metric, MetricPart, Scorer
from headwise.interventions.replacing import Ablate, Ablation, Patch
from headwise.interventions.sited import SitedEdit
from headwise.interventions.variants import Route, Subject, Variant
from headwise.probes.answers import has_kl
from headwise.probes.batching import progress_bar
from headwise.probes.labelled import to_numpy
from headwise.probes.selection import Layers, Selection
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, for_each_prompt, name_of, require_choice
from headwise.records.head import Heads
from headwise.records.prompt import Prompt, Where

_T = TypeVar("_T")
Estimate = Literal["exact", "attribution"]
_MOST_HELD = 1 << 31  # bytes; holding more prompts at once saves nothing


def ablate_heads(
    lens: Lens,
    prompts: Prompts,
    metric: Metric,
    *,
    to: Ablation = "zero",
    reference: Prompts | None = None,
    seed: int = 0,
    heads: Heads | None = None,
    layers: Layers | None = None,
    site: str = "z",
    positions: Where | None = None,
    steps: int | slice | Sequence[int] | None = None,
    by_position: bool = False,
    rows: Where = "output",
    method: Estimate = "exact",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """The metric with each head ablated in turn. The options are those of `Ablate` and `sweep`."""
    edit = Ablate(
        heads,
        to,
        layers=layers,
        site=site,
        positions=positions,
        steps=steps,
        reference=reference,
        seed=seed,
    )
    return _swept(lens, prompts, metric, edit, by_position, rows, method, progress, max_bytes)


def patch_heads(
    lens: Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric,
    *,
    heads: Heads | None = None,
    layers: Layers | None = None,
    site: str = "z",
    positions: Where | None = None,
    steps: int | slice | Sequence[int] | None = None,
    by_position: bool = False,
    rows: Where = "output",
    method: Estimate = "exact",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """The metric on `corrupt`, with each head's activations taken from `clean` in turn.

    The options are those of `Patch` and `sweep`.
    """
    sources = lens.as_prompts(clean)
    patch = Patch(heads, sources, layers=layers, site=site, positions=positions, steps=steps)
    return _swept(lens, corrupt, metric, patch, by_position, rows, method, progress, max_bytes)


def path_patch_heads(
    lens: Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric,
    *,
    receivers: Heads | None = None,
    into: Literal["q", "k", "v"] = "q",
    freeze_mlps: bool = False,
    heads: Heads | None = None,
    layers: Layers | None = None,
    site: Literal["z"] = "z",
    positions: Where | None = None,
    steps: int | slice | Sequence[int] | None = None,
    by_position: bool = False,
    rows: Where = "output",
    method: Literal["exact"] = "exact",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """As `patch_heads`, but each head's change travels through no other head.

    It arrives at the logits, or else at the input `into` of the `receivers`, from where everything
    is recomputed. It passes through MLPs unless `freeze_mlps`.
    """
    require_choice("receiver input", into, ["q", "k", "v"])
    require_choice("site for path patching", site, ["z"])
    require_choice("method for path patching", method, ["exact"])
    arrival = None if receivers is None else Ablate(receivers, site=into).selection(lens.cfg)
    route = Route(("z", "mlp_out") if freeze_mlps else ("z",), arrival)
    patch = Patch(heads, lens.as_prompts(clean), layers=layers, positions=positions, steps=steps)
    found = _swept(
        lens, corrupt, metric, patch, by_position, rows, method, progress, max_bytes, route
    )
    ends = (
        "logits"
        if receivers is None
        else f"{into} of {', '.join(map(str, lens.cfg.heads(receivers)))}"
    )
    return found.assign_attrs(receivers=ends, frozen=", ".join(route.frozen))


def sweep(
    lens: Lens,
    prompts: Prompts,
    metric: Metric,
    edit: SitedEdit | Sequence[SitedEdit],
    *,
    by_position: bool = False,
    rows: Where = "output",
    method: Estimate = "exact",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.DataArray:
    """The metric with `edit`, or each prompt's own, made at one of its heads at a time.

    The result is (layer, head), after `prompt` for a list of prompts and before `position` with
    `by_position`. Its coordinate `baseline` is the metric with no edit. "attribution" gives the
    first-order estimate of the same values from one backward pass.
    """
    return _swept(lens, prompts, metric, edit, by_position, rows, method, progress, max_bytes)


@with_gradients(False)
def _swept(
    lens: Lens,
    prompts: Prompts,
    metric: Metric,
    edit: SitedEdit | Sequence[SitedEdit],
    by_position: bool,
    rows: Where,
    method: Estimate,
    progress: bool,
    max_bytes: int | None,
    route: Route | None = None,
) -> xr.DataArray:
    require_choice("method", method, ["exact", "attribution"])
    given = lens.as_prompts(prompts)
    edits = list(edit) if isinstance(edit, Sequence) else [edit] * len(given)
    if isinstance(edit, Patch) and is_dataset(edit.source):
        edits = [replace(edit, source=x, onto=None) for x in edit.sources_of(lens, given)]
    selection = _checked(lens, given, edits)
    slots = _slots(given, edits) if by_position else [[] for _ in given]
    clean = [
        each.sources_of(lens, [own])[0] if isinstance(each, Patch) else own
        for each, own in zip(edits, given, strict=True)
    ]
    if method == "attribution" and has_kl(metric) and clean == given and not lens.edits:
        raise HeadwiseError('KL has no gradient on the clean run. Use method="exact".')
    scorer = Scorer(lens, given, metric, rows, clean)
    groups = _groups(lens, given, selection, max_bytes)
    axis = SITES[selection.site].head_axis
    variants = [
        Variant(layer, head, slot)
        for slot in (range(len(slots[0])) if by_position else [None])
        for layer, heads in selection.layers.items()
        for head in (heads if axis else [0])
    ]
    taps = lru_cache(1)(lambda each: each.taps(lens))
    baselines, columns = [], []
    with progress_bar(len(variants) * len(given), progress, "edit") as bar:
        for group in groups:
            subjects = {
                i: Subject(lens, given[i], taps(edits[i]), slots[i], measure, route)
                for i, measure in zip(group, scorer.measures(group), strict=True)
            }
            own = [each.part(each.branches.readings) for each in subjects.values()]
            baselines.append(scorer.values(own, group)[0].cpu())
            if method == "exact":
                columns.append(_measured(subjects, variants, scorer, own, bar))
            else:
                columns.append(baselines[-1] + _estimated(subjects, variants, scorer, own))
                bar.update(len(variants) * len(group))
            del subjects
    values, baseline = torch.cat(columns, 1), torch.cat(baselines)

    found = _labelled(values, variants, axis, slots if by_position else None)
    found = found.assign_coords(baseline=("prompt", to_numpy(baseline)))
    named = name_of(metric) if callable(metric) else described(metric)
    found = found.rename("metric").assign_attrs(
        metric=named, edit=repr(edits[0]), method=method, under=described(list(lens.edits))
    )
    return found if is_dataset(prompts) else found.squeeze("prompt").drop_vars("prompt")


def _checked(lens: Lens, prompts: list[Prompt], edits: list[SitedEdit]) -> Selection:
    if len(edits) != len(prompts) or not all(isinstance(edit, SitedEdit) for edit in edits):
        raise HeadwiseError("A sweep needs one edit, such as Scale(by=2), or one for each prompt.")
    selection = edits[0].selection(lens.cfg)
    if not SITES[selection.site].in_block:
        raise HeadwiseError(f"The site {selection.site!r} is in no layer, so it cannot be swept.")

    def require_fits(pair: tuple[Prompt, SitedEdit]) -> None:
        prompt, edit = pair
        if edit.selection(lens.cfg) != selection:
            raise HeadwiseError("Its edit is at other heads or another site than the first's.")
        edit.require_fits(lens, prompt)

    for_each_prompt(require_fits, zip(prompts, edits, strict=True))
    return selection


def _slots(prompts: list[Prompt], edits: list[SitedEdit]) -> list[list[int]]:
    slots = [
        [p for p in edit.covered(prompt)[: len(prompt)] if p < len(prompt)]
        for prompt, edit in zip(prompts, edits, strict=True)
    ]
    if len(counts := {len(own) for own in slots}) > 1:
        raise HeadwiseError(
            f"by_position needs as many positions in every prompt, and they have {sorted(counts)}. "
            "Choose some with positions=, such as a span's name or slice(-3, None)."
        )
    return slots


def _groups(
    lens: Lens, prompts: list[Prompt], selection: Selection, max_bytes: int | None
) -> list[range]:
    """Runs of prompts whose streams, keys, values and edited site fit in memory together."""
    cfg = lens.cfg
    per_token = cfg.n_layers * (cfg.d_model + 2 * cfg.n_key_value_heads * cfg.d_head)
    site, longest = Selection.of(cfg, selection.site, None), max(map(len, prompts))
    each = (longest * per_token + 3 * site.size(cfg, longest, longest)) * cfg.dtype.itemsize
    require_room(
        each, cfg.device, "A sweep keeps that for one prompt. Use shorter ones.", max_bytes
    )
    size = max(1, min(max_bytes or room_for_results(cfg.device), _MOST_HELD) // each)
    return [range(len(prompts))[start : start + size] for start in range(0, len(prompts), size)]


def _measured(
    subjects: dict[int, Subject],
    variants: list[Variant],
    scorer: Scorer,
    own: list[MetricPart],
    bar: tqdm,
) -> Float[Tensor, "variant prompt"]:
    found = []
    for _, same_slot in groupby(variants, lambda variant: variant.slot):
        for some in _cut(list(same_slot), scorer.most_variants):
            parts = []
            for subject, its_own in zip(subjects.values(), own, strict=True):
                parts.append(_part(subject, some, its_own))
                bar.update(len(some))
            found.append(scorer.values(parts, list(subjects)))
    return torch.cat(found).cpu()


def _part(subject: Subject, variants: list[Variant], own: MetricPart) -> MetricPart:
    """A variant that changes nothing keeps the prompt's own result, and is not run."""
    part = own.repeat_interleave(len(variants), 0)
    starts = {
        i: start for i, v in enumerate(variants) if (start := subject.departure(v)) is not None
    }

    def fill() -> None:
        for chunk in _cut(
            list(starts), subject.branches.capacity(min(starts.values()), subject.reads)
        ):
            readings = subject.run([variants[i] for i in chunk], min(starts[i] for i in chunk))
            part[chunk] = subject.part(readings)

    if starts:
        subject.lens.chunks.within_memory(fill)
    return part


def _cut(items: list[_T], size: int) -> Iterator[list[_T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _estimated(
    subjects: dict[int, Subject], variants: list[Variant], scorer: Scorer, own: list[MetricPart]
) -> Float[Tensor, "variant prompt"]:
    columns, slopes = [], scorer.slopes(own, list(subjects))
    for subject, slope in zip(subjects.values(), slopes, strict=True):
        effects = subject.effects(slope)
        columns.append(
            torch.stack(
                [
                    effects[layer][head].sum()
                    if slot is None
                    else effects[layer][head, subject.slots[slot]]
                    for layer, head, slot in variants
                ]
            )
        )
    return torch.stack(columns, 1)


def _labelled(
    values: Float[Tensor, "variant prompt"],
    variants: list[Variant],
    head_axis: str | None,
    slots: list[list[int]] | None,
) -> xr.DataArray:
    """NaN where a head of the grid was not swept."""
    labels, places = zip(
        *(
            np.unique([x or 0 for x in axis], return_inverse=True)
            for axis in zip(*variants, strict=True)
        ),
        strict=True,
    )
    table = to_numpy(values).T
    grid = np.full((len(table), *map(len, labels)), np.nan, table.dtype)
    grid[:, *places] = table
    names = ("layer", head_axis or "head", "position")
    found = xr.DataArray(
        grid, coords={"prompt": range(len(table)), **dict(zip(names, labels, strict=True))}
    )
    if slots is None:
        found = found.squeeze("position", drop=True)
    elif all(own == slots[0] for own in slots):
        found = found.assign_coords(position=slots[0])
    else:  # the axis counts through the chosen positions, which lie elsewhere in each prompt
        found = found.rename(position="slot").assign_coords(position=(("prompt", "slot"), slots))
    return found if head_axis else found.squeeze("head", drop=True)
