"""Capturing chosen heads and rows, and their gradients, without storing the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from torch import Tensor

from headwise.core.generation.captured import Watcher
from headwise.core.lens import Lens, Prompts
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.losses import Loss
from headwise.core.passes.memory import require_room
from headwise.core.passes.taps import Tap
from headwise.core.prompting.given_ids import is_dataset
from headwise.probes.batching import Read
from headwise.probes.datasets import Part, each, over_prompts
from headwise.probes.labelled import token_coords
from headwise.probes.selection import Selection
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, for_each_prompt, require_choice
from headwise.records.head import Heads
from headwise.records.prompt import Prompt, Where


def _selections(
    anatomy: Anatomy, sites: str | Sequence[str], heads: Heads | None
) -> list[Selection]:
    if not sites:
        raise HeadwiseError("The list of sites is empty.")
    names = [sites] if isinstance(sites, str) else dict.fromkeys(sites)
    return [Selection.of(anatomy, site, heads) for site in names]


def _require_room(anatomy: Anatomy, values: int, max_bytes: int | None) -> None:
    n_bytes = values * max(4, anatomy.dtype.itemsize)
    require_room(n_bytes, anatomy.device, "Choose fewer heads or rows.", max_bytes)


def _with_tokens(found: xr.Dataset, prompt: Prompt, rows: Sequence[int]) -> xr.Dataset:
    keys = {"key": range(found.sizes["key"])} if "key" in found.dims else {}
    return found.assign_coords(token_coords(prompt, row=rows, **keys))


def capture(
    lens: Lens,
    prompt: Prompts,
    sites: str | Sequence[str] = "pattern",
    *,
    heads: Heads | None = None,
    rows: Where = "all",
    grad_of: Loss | None = None,
    max_bytes: int | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Each site's activations as `found[site]`, and with `grad_of` its gradient, `<site>_grad`.

    `rows` are positions: a span's name gives that span's own tokens, and "output" the rows that
    predict the target. At a site with no head axis, `heads` chooses the layers.
    A dataset adds the axis `prompt`.
    """
    given, selections = lens.as_prompts(prompt), _selections(lens.cfg, sites, heads)
    most = max(for_each_prompt(lambda one: len(one.positions(rows)), given))
    values = sum(s.size(lens.cfg, most, max(map(len, given))) for s in selections)
    _require_room(lens.cfg, len(given) * values * (1 if grad_of is None else 2), max_bytes)
    coords = {name: x for selection in selections for name, x in selection.coords.items()}
    attrs = {"grad_of": described(grad_of)} if grad_of else {}

    def taps_of(one: Prompt) -> list[Tap]:
        return [tap for s in selections for tap in s.taps(columns=one.positions(rows))]

    def finish(read: Read) -> Part:
        found = {}
        for ending, tensors in (("", read.values), ("_grad", read.grads)):
            rest = iter(tensors)
            for s in selections if tensors else ():
                found[s.site + ending] = s.axes, s.gridded([next(rest) for _ in s.points])
        keys = {"key": range(len(read.prompt))} if any("key" in s.axes for s in selections) else {}
        tokens = token_coords(read.prompt, row=read.prompt.positions(rows), **keys)
        return Part(dict(sorted(found.items())), coords | tokens, attrs)

    options: dict[str, Any] = {"grad_of": grad_of, "max_bytes": max_bytes, "progress": progress}
    dataset = given if is_dataset(prompt) else given[0]
    return over_prompts(lens, dataset, taps_of, each(finish), **options)


@dataclass(frozen=True)
class Capture(Watcher):
    """For `lens.generate(capture=...)`: the rows of every step, stitched together.

    `rows` is "all", or "output" for only those that chose a token. The coordinate `predicted` names
    the token that follows each row. The last token is never fed back, so it has no row.
    """

    sites: str | Sequence[str] = "pattern"
    heads: Heads | None = None
    rows: Literal["all", "output"] = "all"
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        require_choice("choice of rows", self.rows, ["all", "output"])

    def first_row(self, prompt: Prompt) -> int:
        return 0 if self.rows == "all" else prompt.answer_start - 1

    def reads(self, lens: Lens, prompts: Sequence[Prompt], new_tokens: int) -> Sequence[Tap]:
        selections, longest = _selections(lens.cfg, self.sites, self.heads), max(prompts, key=len)
        keys = len(longest) + new_tokens - 1
        values = sum(s.size(lens.cfg, keys - self.first_row(longest), keys) for s in selections)
        _require_room(lens.cfg, len(prompts) * values, self.max_bytes)
        return [tap for selection in selections for tap in selection.taps()]

    def labelled(self, lens: Lens, whole: Prompt, tensors: Sequence[Tensor]) -> xr.Dataset:
        rest, rows = iter(tensors), range(self.first_row(whole), len(whole) - 1)
        selections = _selections(lens.cfg, self.sites, self.heads)
        found = xr.Dataset({s.site: s.labelled([next(rest) for _ in s.points]) for s in selections})
        predicted = np.array(whole.tokens[rows.start + 1 :], object)
        return _with_tokens(found, whole, rows).assign_coords(predicted=("row", predicted))
