"""The loop that every attack shares: stepping, recording, progress, and keeping what is done."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple
from uuid import uuid4

import pandas as pd
import xarray as xr
from torch import Tensor
from tqdm.auto import tqdm

from headwise.attacks.objective import Objective
from headwise.core.lens import Lens
from headwise.core.loading import provenance
from headwise.core.protocols import Recorder
from headwise.core.taps import Tap
from headwise.probes.labelled import to_numpy
from headwise.records.errors import HeadwiseError, name_of, require_count
from headwise.records.prompt import Prompt
from headwise.records.run import Change, Run

RecordFunction = Callable[[Lens, Prompt], xr.Dataset | Mapping[str, Any]]
Recording = Recorder | RecordFunction | Sequence[Recorder | RecordFunction] | None


class Move(NamedTuple):
    """What a search yields: first for its start, then for each step."""

    change: Change
    loss: float
    facts: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Step:
    index: int
    """0 is the start."""
    loss: float
    prompts: tuple[Prompt, ...]
    record: xr.Dataset
    """This step's entry in `run.history`."""

    @property
    def prompt(self) -> Prompt:
        return self.prompts[0]


class AttackError(HeadwiseError):
    """An attack that failed after it had begun. `run` holds its finished steps."""

    run: Run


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


class _Finished(NamedTuple):
    change: Change
    step: Step
    edits: tuple[Tap, ...]
    hooks: list[str]


class Attack(Iterator[Step]):
    """Iterate to take steps. `run()` gives the steps taken so far, at any time."""

    def __init__(
        self,
        name: str,
        objective: Objective,
        search: Iterator[Move],
        settings: Mapping[str, Any],
        record: Recording,
        progress: bool,
    ) -> None:
        require_count("steps", settings["steps"], least=0)
        self._name, self._objective, self._lens = name, objective, objective.lens
        self._recorders = _as_recorders(record)
        self._settings = {"loss": repr(objective.loss), **settings}
        self._settings["record"] = list(map(repr, self._recorders))
        self._id, self._provenance = uuid4().hex, provenance(self._lens)
        self._finished: list[_Finished] = []
        self._edits: dict[str, None] = {}
        self._milestones: dict[tuple[str, int], xr.Dataset] = {}
        self._moves = _with_progress(name, search, settings["steps"], progress)

    def __next__(self) -> Step:
        for trunk in self._objective.trunks:
            trunk.refresh()
        move = next(self._moves)
        prompts = tuple(map(move.change.applied_to, self._objective.prompts))
        facts = xr.Dataset({"loss": move.loss, **move.facts})
        record = _merged([facts, self._recorded("step", prompts)])
        step = Step(len(self._finished), move.loss, prompts, record)
        self._edits |= dict.fromkeys(map(repr, self._lens.edits))
        self._finished.append(_Finished(move.change, step, self._lens.engine.edits, self._hooks()))
        return step

    def complete(self) -> Run:
        """Take the remaining steps. After Ctrl-C, the run holds the steps that had finished."""
        try:
            for _ in self:
                pass
            return self.run()
        except KeyboardInterrupt:
            if not self._finished:
                raise
            run = self._salvaged()
            warnings.warn(f"Interrupted: the run holds {run.steps} finished steps.", stacklevel=3)
            return run
        except Exception as cause:
            if not self._finished:
                raise
            reason = cause if isinstance(cause, HeadwiseError) else repr(cause)
            error = AttackError(f"Stopped after step {len(self._finished) - 1}. {reason}")
            error.run = self._salvaged()
            raise error from cause
        finally:
            self._moves.close()

    def run(self) -> Run:
        if not self._finished:
            raise HeadwiseError("No step has been taken yet. Iterate over the attack first.")
        best = min(self._finished, key=lambda finished: finished.step.loss).step.index
        for index in sorted({0, best}):
            self._record_milestone("details", index)
        for index in sorted({0, len(self._finished) - 1}):
            self._record_milestone("reference", index)
        return self._assembled(interrupted=False)

    def _salvaged(self) -> Run:
        with suppress(KeyboardInterrupt, Exception):  # the steps matter more than their extras
            self.run()
        return self._assembled(interrupted=True)

    def _assembled(self, *, interrupted: bool) -> Run:
        steps = [finished.step for finished in self._finished]
        best = min(steps, key=lambda step: step.loss).index

        def milestones(kind: str, *indices: int) -> xr.Dataset:
            made = {i: self._milestones[kind, i] for i in indices if (kind, i) in self._milestones}
            return _stacked("step", made)

        hooks = sorted({name for finished in self._finished for name in finished.hooks})
        return Run(
            id=self._id,
            attack=self._name,
            settings=self._settings | {"edits": list(self._edits), "hooks": hooks},
            provenance=self._provenance,
            start=tuple(self._objective.prompts),
            changes=tuple(finished.change for finished in self._finished),
            history=_stacked("step", {step.index: step.record for step in steps}),
            details=milestones("details", 0, best),
            controls=milestones("reference", 0, steps[-1].index),
            interrupted=interrupted,
        )

    def _hooks(self) -> list[str]:
        return [point.name for point in self._lens.engine.raw_hooks]

    def _record_milestone(self, kind: str, index: int) -> None:
        if self._recorders and (kind, index) not in self._milestones:
            with self._as_it_was(self._finished[index]):
                self._milestones[kind, index] = self._recorded(
                    kind, self._finished[index].step.prompts
                )

    @contextmanager
    def _as_it_was(self, finished: _Finished) -> Iterator[None]:
        """A step is measured under the edits it was taken under, even after their block ended."""
        if finished.hooks != self._hooks():
            raise HeadwiseError(
                f"Step {finished.step.index} was taken under other raw hooks than those now on. "
                "Call run() before removing them."
            )
        engine = self._lens.engine
        present, engine.edits = engine.edits, finished.edits
        try:
            yield
        finally:
            engine.edits = present

    def _recorded(self, kind: str, prompts: Sequence[Prompt]) -> xr.Dataset:
        found = {}
        for index, trunk in enumerate(self._objective.trunks):
            with trunk.lent():
                made = [getattr(each, kind)(self._lens, prompts[index]) for each in self._recorders]
            found[index] = _merged(made)
        return _stacked("prompt", found) if self._objective.several else found[0]


def _as_recorders(record: Recording) -> list[Recorder]:
    given: Any = [] if record is None else record if isinstance(record, Sequence) else [record]
    for each in given:
        if isinstance(each, type) or not (isinstance(each, Recorder) or callable(each)):
            raise HeadwiseError(
                f"Cannot record {each!r}. Give probes.Alignment(...) or a function(lens, prompt)."
            )
    return [each if isinstance(each, Recorder) else _Function(each) for each in given]


def _with_progress(name: str, search: Iterator[Move], steps: int, shown: bool) -> Any:
    first = next(search)
    yield first
    best = first.loss
    with tqdm(islice(search, steps), desc=name, total=steps, disable=not shown) as bar:
        for move in bar:
            best = min(best, move.loss)
            bar.set_postfix(loss=f"{move.loss:.4g}", best=f"{best:.4g}", refresh=False)
            yield move


def _merged(datasets: Sequence[xr.Dataset]) -> xr.Dataset:
    names = [name for dataset in datasets for name in dataset.data_vars]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise HeadwiseError(f"Two recorded values are both named {repeated[0]!r}. Rename one.")
    return xr.merge(datasets, join="outer", compat="no_conflicts", combine_attrs="drop_conflicts")


def _stacked(axis: str, datasets: Mapping[int, xr.Dataset]) -> xr.Dataset:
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
