"""The loop that every attack shares: stepping, recording, progress, and keeping what is done."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import xarray as xr
from tqdm.auto import tqdm

from headwise.attacks.checkpoint import Checkpoint
from headwise.attacks.objective import Objective
from headwise.attacks.recorders import Recording, as_recorders, merged, stacked
from headwise.attacks.search import Move, Search
from headwise.core.loading import identity, provenance
from headwise.core.taps import Tap
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Prompt
from headwise.records.run import Change, Run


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
        search: Search,
        settings: Mapping[str, Any],
        record: Recording,
        progress: bool,
        checkpoint: str | PathLike[str] | None,
    ) -> None:
        require_count("steps", settings["steps"], least=0)
        self._name, self._objective, self._lens = name, objective, objective.lens
        self._recorders = as_recorders(record)
        self._settings = {"loss": repr(objective.loss), **settings}
        self._settings["record"] = list(map(repr, self._recorders))
        self._id, self._provenance = uuid4().hex, provenance(self._lens)
        self._finished: list[_Finished] = []
        self._edits: dict[str, None] = {}
        self._milestones: dict[tuple[str, int], xr.Dataset] = {}
        self._search, self._progress = search, progress
        self._last: Move | None = None
        self._bar: Any = None
        self._checkpoint = None
        if checkpoint is not None:
            # Without the number of steps, so that a finished attack can be taken further.
            kept = self._settings | {"attack": name, "steps": None, **identity(self._lens)}
            kept["prompts"] = [prompt.digest for prompt in objective.prompts]
            self._checkpoint = Checkpoint(Path(checkpoint), kept, objective.prompts[0])

    def __next__(self) -> Step:
        index, checkpoint = len(self._finished), self._checkpoint
        if index > self._settings["steps"]:
            self._close_bar()
            raise StopIteration
        under = {"edits": list(map(repr, self._lens.edits)), "hooks": self._hooks()}
        if checkpoint and index in checkpoint:
            move, record = checkpoint.replay(index, under)
        else:
            move, record = self._taken()
            if checkpoint:
                checkpoint.add(index, move, record, under)
        step = Step(index, move.loss, self._prompts(move), record)
        self._edits |= dict.fromkeys(under["edits"])
        self._finished.append(_Finished(move.change, step, self._lens.engine.edits, under["hooks"]))
        self._last = move
        self._show(step)
        return step

    def _prompts(self, move: Move) -> tuple[Prompt, ...]:
        return tuple(map(move.change.applied_to, self._objective.prompts))

    def _taken(self) -> tuple[Move, xr.Dataset]:
        for trunk in self._objective.trunks:
            trunk.refresh()
        move = self._search.after(self._last) if self._last else self._search.start()
        facts = xr.Dataset({"loss": move.loss, **move.facts})
        return move, merged([facts, self._recorded("step", self._prompts(move))])

    def _show(self, step: Step) -> None:
        if self._bar is None:
            shown = {"desc": self._name, "total": self._settings["steps"], "leave": None}
            self._bar = tqdm(disable=not self._progress, **shown)
        best = min(finished.step.loss for finished in self._finished)
        self._bar.set_postfix(loss=f"{step.loss:.4g}", best=f"{best:.4g}", refresh=False)
        self._bar.update(step.index - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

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
            self._close_bar()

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
            return stacked("step", made)

        hooks = sorted({name for finished in self._finished for name in finished.hooks})
        return Run(
            id=self._id,
            attack=self._name,
            settings=self._settings | {"edits": list(self._edits), "hooks": hooks},
            provenance=self._provenance,
            start=tuple(self._objective.prompts),
            changes=tuple(finished.change for finished in self._finished),
            history=stacked("step", {step.index: step.record for step in steps}),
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
            found[index] = merged(made)
        return stacked("prompt", found) if self._objective.several else found[0]
