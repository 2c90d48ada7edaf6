"""What an attack's `record=` takes, and joining what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

from headwise.attacks.objective import Scored
from headwise.core.lens import Lens
from headwise.core.passes.losses import Loss
from headwise.probes.labelled import to_numpy
from headwise.probes.recording import Recorder
from headwise.records.arguments import as_list
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, name_of
from headwise.records.prompt import Prompt

RecordFunction = Callable[[Lens, Prompt], xr.Dataset | Mapping[str, Any]]
Recording = Recorder | RecordFunction | Sequence[Recorder | RecordFunction] | None


@dataclass(frozen=True)
class _Function(Recorder):
    fn: RecordFunction

    def step(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        found = self.fn(lens, prompt)
        if not isinstance(found, Mapping):
            raise HeadwiseError(f"A recorder must return a Dataset or a dict, not {found!r}.")
        if not isinstance(found, xr.Dataset):
            found = xr.Dataset(
                {n: to_numpy(x) if isinstance(x, Tensor) else x for n, x in found.items()}
            )
        for name in found:
            if not isinstance(name, str) or "/" in name:
                raise HeadwiseError(
                    f"A run folder cannot hold the name {name!r}. Use text without '/'."
                )
        return found

    def __repr__(self) -> str:
        return name_of(self.fn)


def as_recorders(record: Recording) -> list[Recorder]:
    given: list[Recorder | RecordFunction] = as_list(record)
    for each in given:
        if isinstance(each, type) or not (isinstance(each, Recorder) or callable(each)):
            raise HeadwiseError(
                f"Cannot record {each!r}. Give probes.Alignment(...) or a function(lens, prompt)."
            )
    return [each if isinstance(each, Recorder) else _Function(each) for each in given]


def merged(datasets: Sequence[xr.Dataset]) -> xr.Dataset:
    names = [name for dataset in datasets for name in dataset.data_vars]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise HeadwiseError(f"Two recorded values are both named {repeated[0]!r}. Rename one.")
    return xr.merge(datasets, join="outer", compat="no_conflicts", combine_attrs="drop_conflicts")


def stacked(axis: str, datasets: Mapping[int, xr.Dataset]) -> xr.Dataset:
    if not any(datasets.values()):
        return xr.Dataset()
    return xr.concat(
        list(datasets.values()),
        pd.Index(list(datasets), name=axis),
        data_vars="all",
        coords="different",
        compat="equals",
        join="outer",
    )


def as_facts(loss: Loss, scored: Scored, more: Mapping[str, float]) -> xr.Dataset:
    """The loss, and for a sum each term before its `weight`."""
    facts = xr.Dataset({"loss": scored.loss, **more})
    if len(loss.parts) == 1:
        return facts
    names = [described(part) for _, part in loss.parts]
    names = [name if names.index(name) == i else f"{name} #{i}" for i, name in enumerate(names)]
    coords = {"term": np.array(names, object), "weight": ("term", [w for w, _ in loss.parts])}
    return facts.assign(loss_terms=xr.DataArray(scored.parts, coords, "term"))
