"""The loop that every attack shares: stepping, checking, recording, and keeping what is done."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec
from uuid import uuid4

import torch
from tqdm.auto import tqdm

from headwise.attacks.checkpoint import Checkpoint, SavedStep
from headwise.attacks.journal import Journal, Step
from headwise.attacks.objective import Objective, Scored
from headwise.attacks.recorders import Recording, as_facts
from headwise.attacks.search import Move, Search
from headwise.core.evidence import require_repeated
from headwise.core.passes.gradients import with_gradients
from headwise.core.provenance import identity
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Prompt
from headwise.records.run import Change, Run

_P = ParamSpec("_P")


class AttackError(HeadwiseError):
    """An attack that failed after it had begun. `run` holds its finished steps."""

    run: Run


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
        self._objective, self._search, self._lens = objective, search, objective.lens
        self._journal = Journal(name, objective, settings, record)
        self._steps, self._progress = settings["steps"], progress
        self._last: Move | None = None
        self._bar: tqdm | None = None
        self._checkpoint = None
        if checkpoint is not None:
            # Without the number of steps, so that a finished attack can be taken further.
            kept = self._journal.settings | {"attack": name, "steps": None}
            kept |= identity(self._lens, self._journal.provenance)
            self._checkpoint = Checkpoint(Path(checkpoint), kept, self._lens, objective.prompts)
            objective.adopt(self._checkpoint.prompts)

    @property
    def prompts(self) -> list[Prompt]:
        """At the start. Those of a checkpoint have the date of its first day."""
        return self._objective.prompts

    def __next__(self) -> Step:
        if len(self._journal) > self._steps:
            self._close_bar()
            raise StopIteration
        step = self._advance()
        # The caller's code runs next, and may change the model.
        self._journal.measure(last=step.index == self._steps, just_taken=True)
        return step

    def _locked(self) -> AbstractContextManager[None]:
        return self._checkpoint.folder.locked() if self._checkpoint else nullcontext()

    def _advance(self) -> Step:
        index, checkpoint, lens = len(self._journal), self._checkpoint, self._lens
        under = {
            "edits": list(map(described, lens.edits)),
            "hooks": [point.name for point in lens.raw_hooks],
            "autocast": lens.cfg.autocast and str(lens.cfg.autocast).removeprefix("torch."),
        }
        with self._locked(), with_gradients(torch.is_grad_enabled()):
            if checkpoint and index in checkpoint:
                saved = checkpoint.load(index)
                checkpoint.folder.require_same(saved.under, under)
                if index in (0, self._steps) or index + 1 not in checkpoint:
                    self._require_repeated(saved, checkpoint.folder.path)
                move, record = saved.move, saved.record
                if saved.chunk_tokens != self._objective.lens.chunks.tokens:
                    self._objective.lens = lens.in_chunks(saved.chunk_tokens)
            else:
                move, scored = self._checked_move()
                facts = as_facts(self._objective.loss, scored, move.facts)
                record, evidence = self._journal.recorded(move.change, scored, facts)
                if checkpoint:
                    chunk = self._objective.lens.chunks.tokens
                    checkpoint.add(index, SavedStep(move, record, under, evidence, chunk))
        step = self._journal.add(move.change, record, under)
        self._last = move
        self._show(step)
        if not index:
            self._journal.measure(last=False, just_taken=True)
        return step

    def _score(self, change: Change) -> Scored:
        scored = self._objective.scored(change, self._lens, evidence=self._checkpoint is not None)
        self._objective.caches = list(scored.caches)
        return scored

    def _checked_move(self) -> tuple[Move, Scored]:
        """The search's move, whose loss and cache must also come out with nothing shared."""
        for rebuilt in (False, True):
            if rebuilt and self._last:
                self._score(self._last.change)
            move = self._search.after(self._last) if self._last else self._search.start()
            used, scored = self._objective.caches, self._score(move.change)
            pairs = zip(scored.caches, used, strict=True)
            if not rebuilt and any(new.contradicts(old, self._lens.cfg) for new, old in pairs):
                continue
            if move.loss is None or self._journal.agree(scored, move.loss):
                return move, scored
        suspects = [*self._lens.edits, self._objective.loss]
        raise self._stopped(
            HeadwiseError(
                f"The search found a loss of {move.loss:.6g}, and the same prompt alone gives "
                f"{scored.loss:.6g}. One of these, or a torch hook on the model, is random, or "
                f"mixes positions or prompts: {', '.join(map(repr, suspects))}. For a function of "
                "the whole sequence, use a raw hook."
            )
        )

    def _require_repeated(self, saved: SavedStep, where: Path) -> None:
        if saved.move.state:
            self._search.require_resumable(saved.move)
        change, evidence = saved.move.change, saved.evidence
        require_repeated(
            self._lens, evidence["loss"], lambda: self._score(change).numbers, where, least=0
        )
        recorded = partial(self._journal.evidence, change)
        require_repeated(self._lens, evidence["recorders"], recorded, where)

    def _show(self, step: Step) -> None:
        if self._bar is None:
            shown = {"desc": self._journal.name, "total": self._steps, "leave": None}
            self._bar = tqdm(disable=not self._progress, **shown)
        best = min(self._journal.losses)
        self._bar.set_postfix(loss=f"{step.loss:.4g}", best=f"{best:.4g}", refresh=False)
        self._bar.update(step.index - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def complete(self) -> Run:
        """Take the remaining steps. After Ctrl-C, the run holds the steps that had finished."""
        try:
            stepping = len(self._journal) <= self._steps
            with self._locked():
                while len(self._journal) <= self._steps:
                    self._advance()
                self._journal.measure(last=True, just_taken=stepping)
            return self.run()
        except KeyboardInterrupt:
            if not self._journal:
                raise
            run = self._salvaged()
            warnings.warn(f"Interrupted: the run holds {run.steps} finished steps.", stacklevel=3)
            return run
        except Exception as cause:
            if not self._journal or isinstance(cause, AttackError):
                raise
            raise self._stopped(cause) from cause
        finally:
            self._close_bar()

    def _stopped(self, cause: Exception) -> AttackError:
        reason = cause if isinstance(cause, HeadwiseError) else repr(cause)
        error = AttackError(f"Stopped after step {len(self._journal) - 1}. {reason}")
        error.run = self._salvaged()
        return error

    def run(self) -> Run:
        if not self._journal:
            raise HeadwiseError("No step has been taken yet. Iterate over the attack first.")
        self._journal.measure(last=True, just_taken=False)
        return self._journal.run(self._id, interrupted=False)

    def _salvaged(self) -> Run:
        with suppress(KeyboardInterrupt, Exception):  # the steps matter more than their extras
            self.run()
        return self._journal.run(self._id, interrupted=True)

    @cached_property
    def _id(self) -> str:
        return self._checkpoint.id if self._checkpoint else uuid4().hex


def to_the_end(steps: Callable[_P, Attack], name: str) -> Callable[_P, Run]:
    """A call with the signature and the docstring of `steps`, which takes them all."""

    @wraps(steps)
    def complete(*args: _P.args, **kwargs: _P.kwargs) -> Run:
        return steps(*args, **kwargs).complete()

    complete.__name__ = complete.__qualname__ = name
    vars(complete)["__signature__"] = inspect.signature(steps).replace(return_annotation=Run)
    return complete
