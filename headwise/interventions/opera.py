"""OPERA (Huang et al., arXiv 2311.17911): beam search that distrusts a much-attended column."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.generation.continuation import Continuation
from headwise.core.generation.decoders import Decoder
from headwise.core.lens import Lens
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap
from headwise.interventions.beams import BeamState
from headwise.records.errors import HeadwiseError, require_count, require_number, require_positive

Columns = Float[Tensor, "beam column"]
"""The log of each answer column's score."""

_LOG_FACTOR = math.log(1e-7)
_MOST_CANDIDATES = 4096


@dataclass(frozen=True)
class OPERA(Decoder):
    """Follows the released code; docs/mitigations.md gives the rules and where it departs.

    `candidates=None` makes every token one, and `threshold=None` switches rollback off. For the
    first `warm_up` tokens the penalty is a bonus for attending to the image, and no column among
    them is rolled back to. `answer.trace` records each decision.
    """

    beams: int = 5
    candidates: int | None = 5
    alpha: float = 1.0
    scale: float = 50.0
    threshold: int | None = 15
    warm_up: int = 10
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("beams", self.beams)
        require_number("alpha", self.alpha, least=0)
        require_positive("scale", self.scale)
        require_count("warm_up", self.warm_up, least=0)
        require_number("length_penalty", self.length_penalty)
        for name in ("candidates", "threshold"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    def decode(self, lens: Lens, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        count = min(self.candidates or lens.cfg.d_vocab, lens.cfg.d_vocab)
        watching = bool(self.alpha or self.threshold)
        if watching and self.beams * count > _MOST_CANDIDATES:
            raise HeadwiseError(
                f"OPERA runs every candidate of every beam, and {self.beams * count:,} is past the "
                f"limit of {_MOST_CANDIDATES:,}. Use fewer, or alpha=0 with threshold=None."
            )
        observer = Tap(Point("pattern", lens.cfg.n_layers - 1), _pooled) if watching else None
        state = BeamState(self.beams, self.length_penalty, max_new_tokens)
        return [
            _Rollbacks(self, count, replace(start.fork([i]), observer=observer)).run(state)
            for i in range(start.size)
        ]


def _pooled(pattern: Float[Tensor, "batch head 1 key"], _: Place) -> Float[Tensor, "batch key"]:
    strongest = pattern[:, :, 0].amax(1)
    return strongest / strongest.sum(-1, keepdim=True)


def with_row(columns: Columns, row: Float[Tensor, "beam column+1"], scale: float) -> Columns:
    """Multiply one more row of attention on the answer into the columns' scores, in logs."""
    return (
        torch.nn.functional.pad(columns, (0, 1), value=_LOG_FACTOR) + (scale * row.double()).log()
    )


def _above_least(logs: Float[Tensor, "beam candidate"]) -> Float[Tensor, "beam candidate"]:
    """exp(logs) less each beam's least. Only that matters, and the whole can swamp the logits."""
    least = logs.amin(1, keepdim=True)
    return torch.where(logs == least, 0, logs.exp() * -torch.expm1(least - logs))


class _BeforeToken(NamedTuple):
    """What stood before the choice of one token."""

    generated: Int[Tensor, "beam step"]
    history: Tensor | None
    columns: Columns
    state: BeamState


class _Rollbacks:
    def __init__(self, settings: OPERA, count: int, start: Continuation) -> None:
        self.settings, self.count, self.start = settings, count, start
        self.image = start.batch.columns_at(lambda p: p.reach("image") if p.pictures else ())[0]
        self.checkpoints: list[_BeforeToken] = []
        self.chosen: list[list[tuple[int, int]]] = []
        """At each step, every (beam, token) that has been chosen there."""
        self.blamed: list[list[int]] = []
        """At each step, the column that each beam's slot blamed."""
        self.rollbacks = Counter[int]()
        self.events: list[dict[str, Any]] = []

    def run(self, state: BeamState) -> Continuation:
        running, columns = self.start, torch.empty(1, 0, dtype=torch.float64)
        while True:
            self.checkpoints.append(
                _BeforeToken(running.generated, running.history, columns, state)
            )
            self.chosen.append([])
            logits, ids = (whole := running.logits).topk(self.count)
            tried, tried_columns = self._tried(running, columns, ids)
            logits = logits - self._penalties(tried, tried_columns, ids).to(logits)
            scores = torch.full_like(whole, -torch.inf).scatter(1, ids, logits)
            if (step := self._rollback_step()) is not None:
                running, columns, state, scores = self._restored(step)
                tried = None
            state, parents, new = state.advanced(
                running, scores.log_softmax(-1).nan_to_num(-torch.inf, neginf=-torch.inf)
            )
            if not parents:
                return state.best.with_trace(self._trace())
            self.chosen[-1] += zip(parents, new.tolist(), strict=True)
            if tried is not None:  # the winners have been run already
                ranks = (ids.cpu()[parents] == new[:, None]).int().argmax(1)
                winners = (torch.tensor(parents) * self.count + ranks).tolist()
                running, columns = tried.fork(winners), tried_columns[winners]
            else:
                running = running.extend(new, parents)
                columns = self._extended(columns[parents], running)

    def _extended(self, columns: Columns, sequences: Continuation) -> Columns:
        if self.start.observer is None:
            return columns
        return with_row(
            columns, sequences.observed[:, sequences.start :].cpu(), self.settings.scale
        )

    def _tried(
        self, running: Continuation, columns: Columns, ids: Int[Tensor, "beam candidate"]
    ) -> tuple[Continuation | None, Columns]:
        """Every candidate of every beam, in one pass."""
        if self.start.observer is None:
            return None, columns
        parents = [beam for beam in range(running.size) for _ in range(self.count)]
        tried = running.extend(ids.flatten(), parents)
        return tried, self._extended(columns[parents], tried)

    def _penalties(
        self, tried: Continuation | None, columns: Columns, ids: Int[Tensor, "beam candidate"]
    ) -> Float[Tensor, "beam candidate"]:
        if tried is None:
            return torch.zeros(ids.shape)
        logs, blamed = (x.reshape(ids.shape) for x in columns.max(1))
        # Slots outnumber beams at the first step, and where there are too few candidates.
        modes = blamed.mode(1).values.tolist()
        self.blamed.append([modes[slot % len(modes)] for slot in range(self.settings.beams)])
        if tried.steps <= self.settings.warm_up:
            on_image = tried.observed[:, : len(self.image)].cpu()[:, self.image]
            penalties = relative = -on_image.sum(1).reshape(ids.shape)
        else:
            penalties, relative = logs.exp(), _above_least(logs)
        event = {"step": tried.steps - 1, "candidate_id": ids.cpu(), "penalty": penalties}
        self.events.append(
            event | {"column": blamed, "blamed": self._blamed_now, "rollback_to": np.nan}
        )
        return self.settings.alpha * relative if self.settings.alpha else torch.zeros(ids.shape)

    @property
    def _blamed_now(self) -> int:
        return int(torch.tensor(self.blamed[-1]).mode().values)

    def _rollback_step(self) -> int | None:
        if (threshold := self.settings.threshold) is None:
            return None
        column = self._blamed_now
        counts = (slot.count(column) for slot in zip(*self.blamed, strict=True))
        if column < self.settings.warm_up or min(counts) <= threshold:
            return None
        return next((s for s in (column + 1, column) if self.rollbacks[s] < self.count), None)

    def _restored(self, step: int) -> tuple[Continuation, Columns, BeamState, Tensor]:
        """As things stood before token `step`, with its earlier choices made the least likely."""
        self.rollbacks[step] += 1
        self.events[-1]["rollback_to"] = step
        for past in (self.checkpoints, self.chosen, self.blamed):
            del past[step + 1 :]
        generated, history, columns, state = self.checkpoints[step]
        running = self.start.resumed(generated, history) if step else self.start
        scores = running.logits.clone()
        least = scores.amin(1)
        for beam, id_ in self.chosen[step]:
            scores[beam, id_] = least[beam]
        # Under VCD few tokens are allowed, and the earlier choices may be all there is.
        return running, columns, state, scores if scores.isfinite().any() else running.logits

    def _trace(self) -> xr.Dataset:
        """Along `event`, one for each pass of the loop; NaN for beams that did not exist yet."""
        found: dict[str, Any] = {}
        for name in self.events[0] if self.events else ():
            values = [event[name] for event in self.events]
            if not isinstance(values[0], Tensor):
                found[name] = (("event",), np.array(values))
                continue
            table = np.full((len(values), self.settings.beams, self.count), np.nan)
            for entry, value in zip(table, values, strict=True):
                entry[: len(value)] = value.numpy()
            found[name] = (("event", "beam", "candidate"), table)
        return xr.Dataset(found, attrs={"OPERA": repr(self.settings)})
