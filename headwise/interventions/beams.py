"""The bookkeeping of beam search, which plain beams and OPERA share."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.generation.continuation import Continuation


@dataclass(frozen=True)
class BeamState:
    """A value, so that a rollback can return to an earlier one."""

    beams: int
    length_penalty: float
    max_new_tokens: int
    scores: Float[Tensor, " beam"] = field(default_factory=lambda: torch.zeros(1))
    ended: tuple[tuple[float, Continuation], ...] = ()

    @property
    def best(self) -> Continuation:
        return self.ended[0][1]

    def advanced(
        self, running: Continuation, log_probs: Float[Tensor, "beam vocab"]
    ) -> tuple["BeamState", list[int], Int[Tensor, " beam"]]:
        """The next state, and the parent and token of each beam that goes on; none at the end."""
        length, vocab = running.steps + 1, log_probs.shape[1]
        totals = (self.scores[:, None].to(log_probs) + log_probs).flatten()
        # Enough that `beams` are left even if each beam's best tokens all stop it.
        shortlist = min(self.beams * max(2, 1 + len(running.stops)), len(totals))
        best, flat = (x.cpu() for x in totals.topk(shortlist))
        penalty, ended, kept = length**self.length_penalty, list(self.ended), []
        for rank, (sequence, id_) in enumerate(
            divmod(i, vocab) for i in flat[best.isfinite()].tolist()
        ):
            if length < self.max_new_tokens and not running.would_stop(sequence, id_):
                kept.append(rank)
            elif rank < self.beams:
                ended.append((float(best[rank]) / penalty, running.ending(sequence, id_)))
        ended, kept = sorted(ended, key=lambda pair: -pair[0])[: self.beams], kept[: self.beams]
        if kept and len(ended) == self.beams and best[kept[0]] / penalty <= ended[-1][0]:
            kept = []
        state = BeamState(
            self.beams, self.length_penalty, self.max_new_tokens, best[kept], tuple(ended)
        )
        return state, (flat[kept] // vocab).tolist(), flat[kept] % vocab
