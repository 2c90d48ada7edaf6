"""The result of an attack: what changed at each step, and what was measured there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Offset, Pixels, Prompt, Suffix

Change = Suffix | Offset | Pixels


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """Step 0 is the start, so a run of n steps has n + 1 entries."""

    id: str
    attack: str
    settings: Mapping[str, Any]
    provenance: Mapping[str, Any]
    """The model, its revision, and the library versions."""
    start: tuple[Prompt, ...]
    changes: tuple[Change, ...]
    history: xr.Dataset
    """The loss and everything recorded, along `step`."""
    details: xr.Dataset = field(default_factory=xr.Dataset)
    """Token-by-token records of the first and best steps."""
    controls: xr.Dataset = field(default_factory=xr.Dataset)
    """The alignment's controls and p-values at the first and last steps."""
    answers: Mapping[int, str] = field(default_factory=dict)
    """What the model said at some steps, where that was asked."""
    interrupted: bool = False

    @property
    def steps(self) -> int:
        return len(self.changes) - 1

    @property
    def best_step(self) -> int:
        return int(self.history["loss"].values.argmin())

    @property
    def best_loss(self) -> float:
        return float(self.history["loss"].min())

    @property
    def best_prompt(self) -> Prompt:
        """The prompt at the lowest loss; of several that share a suffix, the first."""
        return self.prompt_at(self.best_step)

    def prompt_at(self, step: int, prompt: int = 0) -> Prompt:
        """The prompt after `step` steps. `prompt` picks one of several."""
        if not -len(self.changes) <= step <= self.steps:
            raise HeadwiseError(f"There is no step {step}: this run has steps 0 to {self.steps}.")
        if not -len(self.start) <= prompt < len(self.start):
            raise HeadwiseError(f"There is no prompt {prompt}: this run has {len(self.start)}.")
        return self.changes[step].applied_to(self.start[prompt])

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the run to a new or empty folder, or over an earlier save of this same run."""
        from headwise.records.run_folder import save_run

        return save_run(self, Path(folder))

    def __repr__(self) -> str:
        first = float(self.history["loss"][0])
        state = ", interrupted" if self.interrupted else ""
        return (
            f"Run({self.attack}, {self.steps} steps{state}, "
            f"loss {first:.4g} at the start and {self.best_loss:.4g} at step {self.best_step})"
        )
