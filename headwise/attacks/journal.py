"""An attack's finished steps, and what its recorders measure at them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr

from headwise.attacks.objective import Objective, Scored
from headwise.attacks.recorders import Recording, as_recorders, merged, stacked
from headwise.core.evidence import Numbers, numbers_in, rehearsed
from headwise.core.lens import Lens
from headwise.core.passes.prefix_cache import PrefixCache, differs
from headwise.core.provenance import provenance
from headwise.probes.recording import Recorder
from headwise.records.arguments import as_list
from headwise.records.digests import described
from headwise.records.prompt import Prompt
from headwise.records.run import Change, Run

_LEAST_SCALE = 2.0  # a loss near zero is a difference of larger numbers, and rounds as they do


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


class _Finished(NamedTuple):
    change: Change
    step: Step
    lens: Lens
    """With the edits that were on, even after their block has ended."""
    under: Mapping[str, Any]


class Journal:
    def __init__(
        self, name: str, objective: Objective, settings: Mapping[str, Any], record: Recording
    ) -> None:
        self.name, self._objective, self._recorders = name, objective, as_recorders(record)
        self.settings = {"loss": described(objective.loss), **settings}
        self.settings["record"] = list(map(described, self._recorders))
        self.provenance = provenance(objective.lens)
        self._finished: list[_Finished] = []
        self._milestones: dict[tuple[str, int], xr.Dataset | None] = {}

    def __len__(self) -> int:
        return len(self._finished)

    @property
    def losses(self) -> list[float]:
        return [finished.step.loss for finished in self._finished]

    def agree(self, scored: Scored, loss: float) -> bool:
        """Whether two losses are the same but for rounding."""
        weights = [weight for weight, _ in self._objective.loss.parts]
        terms = sum(abs(w * x) for w, x in zip(weights, scored.parts, strict=False))
        scale = max(_LEAST_SCALE, terms, *map(abs, self.losses[:1]))
        return not differs(
            self._objective.lens.cfg, *torch.tensor([scored.loss, loss]), scale=scale
        )

    def _prompts(self, change: Change) -> tuple[Prompt, ...]:
        return tuple(map(change.applied_to, self._objective.prompts))

    def add(self, change: Change, record: xr.Dataset, under: Mapping[str, Any]) -> Step:
        step = Step(len(self), float(record["loss"]), self._prompts(change), record)
        self._finished.append(_Finished(change, step, self._objective.lens.edited(), under))
        return step

    def _made(
        self, kind: str, lens: Lens, change: Change, caches: Sequence[PrefixCache]
    ) -> dict[int, xr.Dataset]:
        found = {}
        for index, (prompt, cache) in enumerate(zip(self._prompts(change), caches, strict=True)):
            view = lens.using(cache, span=self._objective.span)
            found[index] = merged([getattr(r, kind)(view, prompt) for r in self._recorders])
        return found

    def _joined(self, each: Mapping[int, xr.Dataset]) -> xr.Dataset:
        return stacked("prompt", each) if self._objective.several else each[0]

    def recorded(
        self, change: Change, scored: Scored, facts: xr.Dataset
    ) -> tuple[xr.Dataset, dict[str, Numbers]]:
        """A step's record, and the numbers in it that must come out again to resume."""
        each = self._made("step", self._objective.lens, change, scored.caches)
        numbers = numbers_in(each[0]) if scored.fingerprint else {}
        return merged([facts, self._joined(each)]), {"loss": scored.numbers, "recorders": numbers}

    def evidence(self, change: Change) -> Numbers:
        view = self._objective.lens.using(self._objective.caches[0], span=self._objective.span)
        prompt, found = self._prompts(change)[0], dict[str, Sequence[float]]()
        for recorder in self._recorders:
            found |= rehearsed(view, partial(recorder.evidence, prompt=prompt))
        return found

    def _wanted(self, last: bool) -> dict[str, list[int]]:
        best, end = int(np.argmin(self.losses)), len(self) - 1 if last else 0
        return {"details": sorted({0, best}), "reference": sorted({0, end})}

    def measure(self, *, last: bool, just_taken: bool) -> None:
        """Make what is missing of the details and references, each as its step stood.

        `just_taken` says that none of the caller's code has run since the last step.
        """
        wanted = self._wanted(last)
        for kind, index in list(self._milestones):
            if kind == "details" and index not in wanted[kind]:
                del self._milestones[kind, index]
        for kind, indices in wanted.items():
            used = any(
                getattr(type(r), kind) is not getattr(Recorder, kind) for r in self._recorders
            )
            for index in indices if used else ():
                if (kind, index) not in self._milestones:
                    self._milestones[kind, index] = self._milestone(kind, index, just_taken)

    def _milestone(self, kind: str, index: int, just_taken: bool) -> xr.Dataset | None:
        finished, objective = self._finished[index], self._objective
        if just_taken and index == len(self) - 1:
            return self._joined(self._made(kind, objective.lens, finished.change, objective.caches))
        scored = objective.scored(finished.change, finished.lens)
        if self.agree(scored, finished.step.loss):
            return self._joined(self._made(kind, finished.lens, finished.change, scored.caches))
        warnings.warn(
            f"The model or its hooks have changed since step {index}, so the run lacks "
            f"that step's {'details' if kind == 'details' else 'controls'}. Call run() first.",
            stacklevel=4,
        )
        return None

    def run(self, id_: str, *, interrupted: bool) -> Run:
        def milestones(kind: str) -> xr.Dataset:
            made = {i: self._milestones.get((kind, i)) for i in self._wanted(True)[kind]}
            return stacked("step", {i: found for i, found in made.items() if found is not None})

        def ever(name: str) -> list[str]:
            return list(
                dict.fromkeys(x for each in self._finished for x in as_list(each.under[name]))
            )

        return Run(
            id=id_,
            attack=self.name,
            settings=self.settings | {"edits": ever("edits"), "hooks": sorted(ever("hooks"))},
            provenance=self.provenance
            | {
                "autocast": ", ".join(ever("autocast")) or None,
                "chunk_tokens": self._objective.lens.chunks.tokens,
            },
            start=tuple(self._objective.prompts),
            changes=tuple(finished.change for finished in self._finished),
            history=stacked("step", dict(enumerate(each.step.record for each in self._finished))),
            details=milestones("details"),
            controls=milestones("reference"),
            interrupted=interrupted,
        )
