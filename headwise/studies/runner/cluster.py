"""Spreading a study's items over Ray actors, each with a model of its own."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from headwise.core.evidence import Numbers
from headwise.core.lens import Lens
from headwise.records.errors import HeadwiseError
from headwise.studies.runner.study import Item, Study
from headwise.studies.runner.study_folder import Outcome
from headwise.studies.runner.worker import Job, Worker, with_picture

_TRIES = 3


class Cluster:
    """Only an actor whose model has loaded is given work, so a lost machine holds nothing up."""

    def __init__(
        self, address: str, load: Callable[[], Lens], workers: int | None, threads: int | None
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise HeadwiseError('This needs Ray. In the clone, run: pip install ".[ray]"') from None
        self.ray: Any = ray
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            local: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
            try:
                ray.init(address, logging_level=logging.WARNING, log_to_driver=False, **local)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise HeadwiseError(f"Could not reach Ray at {address!r}: {error}") from error
        self._load, self._wanted = load, (workers, threads)
        self._starting: dict[Any, Any] = {}
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Job]] = {}
        self._failed_starts, self._last_death = 0, ""

    def describe(self) -> dict[str, Any]:
        """Start the workers, and wait for the first model."""
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        cpus = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU" if gpus else "CPU")]
        workers = self._wanted[0] or gpus or len(cpus)
        if not cpus or (self._wanted[1] or 1) > max(cpus):
            raise HeadwiseError("No machine of the Ray cluster has the CPUs that a worker needs.")
        self._threads = self._wanted[1] or max(1, min(*cpus, sum(cpus) // workers))
        self._actor = self.ray.remote(num_cpus=self._threads, num_gpus=min(gpus, 1))(Worker)
        for _ in range(workers):
            self._start()
        while True:
            (ready,), _ = self.ray.wait(list(self._starting))
            if model := self._started(ready):
                return model

    def evidence(self, study: Study, item: Item, day: str) -> Numbers:
        try:
            item = with_picture(item)
        except HeadwiseError:  # an unreadable picture, which fails its item in due course
            return {}
        return dict(self._asked("evidence", study, item, day))

    def require_fit(self, job: Job) -> None:
        self._asked("require_fit", replace(job, item=Item("", {})).with_picture())

    def _asked(self, method: str, *arguments: object) -> Any:
        """Of one worker, before any is busy."""
        actor = self._idle.pop()
        answer = self._answer(actor, getattr(actor, method).remote(*arguments))
        if answer is None:
            raise HeadwiseError(f"A Ray worker died before the study began. {self._last_death}")
        self._idle.append(actor)
        return answer

    def finish(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        waiting, deaths = deque(jobs), Counter[str]()
        while waiting or self._busy:
            while waiting and self._idle:
                job = waiting.popleft()
                try:
                    sent = job.with_picture()
                except HeadwiseError as error:
                    yield job, Outcome(str(error))
                    continue
                actor = self._idle.pop()
                self._busy[actor.work.remote(sent)] = actor, job
            if not (waiting or self._busy):
                return
            (ready,), _ = self.ray.wait([*self._busy, *self._starting])
            if ready in self._starting:
                self._started(ready)
                continue
            actor, job = self._busy.pop(ready)
            if outcome := self._answer(actor, ready):
                self._idle.append(actor)
                yield job, outcome
                continue
            self._start()
            deaths[job.item.key] += 1
            if deaths[job.item.key] < _TRIES:
                waiting.appendleft(job)
            else:
                yield job, Outcome(f"{_TRIES} workers died on it. {self._last_death}")

    def _start(self) -> None:
        actor = self._actor.remote(self._load, self._threads)
        self._starting[actor.describe.remote()] = actor

    def _started(self, ready: Any) -> dict[str, Any] | None:
        actor = self._starting.pop(ready)
        model = self._answer(actor, ready)
        self._failed_starts = 0 if model else self._failed_starts + 1
        if model:
            self._idle.append(actor)
        elif self._failed_starts < _TRIES:
            self._start()
        else:
            raise HeadwiseError(
                "Ray's workers keep dying as they start. Each machine needs headwise installed, "
                f"and memory for the model. {self._last_death}"
            )
        return model

    def _answer(self, actor: Any, ready: Any) -> Any:
        """None if the actor died."""
        errors = self.ray.exceptions
        try:
            return self.ray.get(ready)
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.RayError as error:
            self._last_death = " ".join(str(error).split())
            self.ray.kill(actor)  # one that was only out of reach must not go on beside its heir
            return None

    def close(self) -> None:
        for actor in [*self._idle, *self._starting.values(), *(a for a, _ in self._busy.values())]:
            self.ray.kill(actor)
        if self._connected_here:
            self.ray.shutdown()
