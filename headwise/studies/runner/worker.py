"""One model, doing one item at a time, here or in a Ray actor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from headwise.core.evidence import Numbers, require_repeated
from headwise.core.lens import Lens
from headwise.core.provenance import identity, provenance
from headwise.records.digests import described
from headwise.records.errors import HeadwiseError
from headwise.records.folder import Folder, as_json
from headwise.records.picture import read_picture
from headwise.studies.runner.study import Item, Result, Study
from headwise.studies.runner.study_folder import MANIFEST, Outcome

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
    witness: Item | None
    evidence: Numbers
    """What the `witness` gave when the study began."""

    def with_picture(self) -> "Job":
        """For a worker that may not see this machine's files."""
        return replace(
            self, item=with_picture(self.item), witness=self.witness and with_picture(self.witness)
        )


def with_picture(item: Item) -> Item:
    return replace(item, image=item.image and read_picture(item.image))


class Worker:
    def __init__(self, load: Callable[[], Lens], threads: int | None) -> None:
        self._load, self._threads, self._undo = load, threads, ExitStack()
        self._view: Lens | None = None

    @cached_property
    def lens(self) -> Lens:
        if self._threads:
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)
        return self._load()

    @cached_property
    def _model(self) -> dict[str, Any]:
        if self.lens.raw_hooks:
            raise HeadwiseError("A study cannot record what raw hooks do. Use edits instead.")
        known, edits = provenance(self.lens), {"edits": list(map(described, self.lens.edits))}
        return {"identity": identity(self.lens, known) | edits, "provenance": known}

    def describe(self) -> dict[str, Any]:
        return self._model

    def evidence(self, study: Study, item: Item, day: str) -> Numbers:
        view = self.lens.pinned(date.fromisoformat(day), self.lens.chunks.tokens)
        return study.evidence(view, item)

    def _admitted(self, job: Job) -> Lens:
        """The Lens to work with, once this worker has shown that it gives the study's numbers."""
        if self._view is None:
            folder = Folder(job.scratch.parents[1])
            folder.require_same(job.identity, self._model["identity"])
            view = self.lens.pinned(date.fromisoformat(job.date), job.chunk_tokens)
            if job.witness:
                again = partial(job.study.evidence, view, job.witness)
                require_repeated(view, job.evidence, again, folder.path)
            self._view = view
        return self._view

    def require_fit(self, job: Job) -> bool:
        return self._admitted(job) is not None

    def work(self, job: Job) -> Outcome:
        lens = self._admitted(job)
        lens.chunks.tokens = job.chunk_tokens
        scratch = job.scratch if (job.scratch.parents[1] / MANIFEST).exists() else None
        try:
            result = job.study.work(lens, job.item, scratch)
            if not isinstance(result, Result):
                raise HeadwiseError("A study's work must return extend.Result({...}).")
            as_json(result.values)
        except OSError:
            raise  # a full disk is no fault of the item's
        except Exception as error:
            return Outcome(cause_of(error))
        machine = self._model["provenance"] | {"chunk_tokens": lens.chunks.tokens}
        return Outcome(result, {name: machine[name] for name in _MACHINE})

    def finish(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        return ((job, self.work(job)) for job in jobs)

    def close(self) -> None:
        self._undo.close()
        self._view = None
        vars(self).pop("lens", None)  # a judge's model may need the room


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, HeadwiseError) else f"{type(error).__name__}: {error}"
