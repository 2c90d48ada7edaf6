"""What every search over a suffix's tokens shares: scoring, filtering, seeding and resuming."""

import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move, Search
from headwise.records.errors import HeadwiseError, name_of
from headwise.records.prompt import Suffix

Candidates = Int[Tensor, "candidate span"]
Losses = Float[Tensor, " candidate"]
_COUNTS = ("candidates", "rejected", "not_finite")
_REFUSALS_KEPT = 16


@dataclass(frozen=True)
class SuffixSearch(Search):
    """A subclass gives each step's `options`, and the search moves to the best of them."""

    defaults: ClassVar[dict[str, int]] = {"width": 512, "top_k": 256}

    objective: Objective
    first: Suffix
    allowed: Bool[Tensor, " vocab"]
    width: int
    top_k: int
    accept: Callable[[str], bool] | None
    seed: int

    @abstractmethod
    def options(self, turn: "Turn") -> tuple[Candidates, Losses]:
        """What this step chooses among. Whatever must last goes in `turn.state`, not in `self`."""

    def start(self) -> Move:
        state = {
            "generator": torch.Generator().manual_seed(int(self.seed)).get_state(),
            "refused": torch.empty(0, len(self.first.ids), dtype=torch.long),
        }
        return Move(self.first, None, dict.fromkeys(_COUNTS, 0), state)

    def after(self, last: Move) -> Move:
        turn = Turn(self, last)
        candidates, losses = self.options(turn)
        if candidates.shape != (len(losses), len(turn.ids)):
            raise HeadwiseError(f"{name_of(self)} must give one loss for each candidate.")
        facts = {name: turn.counts[name] for name in _COUNTS}
        state = turn.state | {"generator": turn.generator.get_state()}
        if facts["not_finite"]:
            warnings.warn(
                "Some candidates' losses were NaN or infinite; see history['not_finite'].",
                stacklevel=1,
            )
        if facts["candidates"] == facts["not_finite"]:
            warnings.warn("A step had no usable candidate, and kept its suffix.", stacklevel=1)
            return Move(last.change, None, facts, state)
        best = losses.argmin()
        suffix = self.objective.lens.prompter.as_suffix(candidates[best].tolist())
        return Move(suffix, float(losses[best]), facts, state)

    def accepted(self, candidates: Candidates) -> Bool[Tensor, " candidate"]:
        if self.accept is None:
            return torch.ones(len(candidates), dtype=torch.bool)
        texts = self.objective.lens.prompter.vocabulary.spell(candidates.tolist())
        return torch.tensor([bool(self.accept(text)) for text in texts], dtype=torch.bool)

    def require_resumable(self, last: Move) -> None:
        moved = last.change != self.first
        if self.accepted(last.state["refused"]).any() or (
            moved and not self.accepted(Turn(self, last).ids[None]).all()
        ):
            raise HeadwiseError(
                "This checkpoint cannot be resumed: `accept` now judges a saved suffix otherwise."
            )


class Turn:
    """One step of a search: the suffix's `ids`, a seeded `generator`, and tensors in `state`."""

    def __init__(self, search: SuffixSearch, last: Move) -> None:
        assert isinstance(last.change, Suffix)
        self._search, self._objective, self._suffix = search, search.objective, last.change
        self.ids = torch.tensor(last.change.ids)
        self.state = {name: x.clone() for name, x in last.state.items()}
        self.generator = torch.Generator().set_state(self.state["generator"])
        self.counts = Counter[str]()

    def gradient(self) -> tuple[float, Float[Tensor, "span vocab"]]:
        """The present loss, and its gradient for the suffix as one-hot tokens."""
        loss, gradient = self._objective.with_gradient(self._suffix)
        return loss, self._objective.lens.cfg.token_gradient(gradient)

    def scored(self, candidates: Candidates) -> tuple[Candidates, Losses]:
        """Those that survive tokenising, pass `accept` and have a finite loss, with that loss."""
        objective, vocab = self._objective, len(self._search.allowed)
        if (
            candidates.shape[1:] != self.ids.shape
            or ((candidates < 0) | (candidates >= vocab)).any()
        ):
            raise HeadwiseError(f"Candidates must be token ids, shaped [any, {len(self.ids)}].")
        survive, ids = objective.lens.prompter.survive, candidates.tolist()
        verdicts = [survive(prompt, ids) if ids else [] for prompt in objective.prompts]
        accepted = self._search.accepted(candidates)
        refused = torch.cat([self.state["refused"], candidates[~accepted]])
        self.state["refused"] = refused[:_REFUSALS_KEPT]
        usable = candidates[torch.tensor(verdicts, dtype=torch.bool).all(0) & accepted]
        losses = objective.of_candidates(self._suffix, usable) if len(usable) else torch.empty(0)
        finite = losses.isfinite()
        rejected, not_finite = len(candidates) - len(usable), int((~finite).sum())
        self.counts.update(candidates=len(usable), rejected=rejected, not_finite=not_finite)
        return usable[finite], losses[finite]
