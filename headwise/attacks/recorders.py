"""What an attack's `record=` takes, and joining what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import xarray as xr
from torch import Tensor

from headwise.core.lens import Lens
from headwise.core.protocols import Recorder
from headwise.probes.labelled import to_numpy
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
    given: Any = [] if record is None else record if isinstance(record, Sequence) else [record]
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
