"""One model, doing one item at a time, here or in a Ray actor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from headwise.core.lens import Lens
from headwise.core.loading import identity, provenance
from headwise.records.errors import HeadwiseError
from headwise.records.files import require_same
from headwise.records.picture import read_picture
from headwise.studies.study import Item, Study
from headwise.studies.study_folder import MANIFEST, Outcome

_MACHINE = ("device", "threads", "chunk_tokens", "versions")


@dataclass(frozen=True)
class Job:
    study: Study
    item: Item
    scratch: Path
    identity: Mapping[str, Any]
    chunk_tokens: int
    date: str
    """The day that the study began, for chat templates that write it."""

    def with_picture(self) -> "Job":
        """For a worker that may not see this machine's files."""
        image = self.item.image and read_picture(self.item.image)
        return replace(self, item=replace(self.item, image=image))


class Worker:
    def __init__(self, load: Callable[[], Lens], threads: int | None) -> None:
        self._load, self._threads, self._undo = load, threads, ExitStack()

    @cached_property
    def lens(self) -> Lens:
        if self._threads:
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)
        lens = self._load()
        self._undo.callback(setattr, lens.engine, "chunk_tokens", lens.engine.chunk_tokens)
        self._undo.callback(setattr, lens.prompter, "today", lens.prompter.today)
        self._undo.enter_context(lens.engine.remembering_pictures())
        return lens

    @cached_property
    def _model(self) -> dict[str, Any]:
        if self.lens.engine.raw_hooks:
            raise HeadwiseError("A study cannot record what raw hooks do. Use edits instead.")
        edits = {"edits": list(map(repr, self.lens.edits))}
        return {"identity": identity(self.lens) | edits, "provenance": provenance(self.lens)}

    def describe(self) -> dict[str, Any]:
        return self._model

    def work(self, job: Job) -> Outcome:
        folder, engine = job.scratch.parents[1], self.lens.engine
        require_same(job.identity, self._model["identity"], folder)
        engine.chunk_tokens = job.chunk_tokens
        self.lens.prompter.today = date.fromisoformat(job.date)
        scratch = job.scratch if (folder / MANIFEST).exists() else None
        try:
            result = job.study.work(self.lens, job.item, scratch)
        except OSError:
            raise  # a full disk is no fault of the item's
        except Exception as error:
            return Outcome(cause_of(error))
        machine = self._model["provenance"] | {"chunk_tokens": engine.chunk_tokens}
        return Outcome(result, {name: machine[name] for name in _MACHINE})

    def finish(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        return ((job, self.work(job)) for job in jobs)

    def close(self) -> None:
        self._undo.close()
        vars(self).pop("lens", None)  # a judge's model may need the room


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, HeadwiseError) else f"{type(error).__name__}: {error}"
