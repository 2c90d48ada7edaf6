"""Sampling and beam search."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from headwise.core.continuation import Continuation
from headwise.core.generation import token_by_token
from headwise.core.protocols import Decoder
from headwise.records.errors import HeadwiseError, require_count, require_number, require_positive


@dataclass(frozen=True)
class Sample(Decoder):
    """Draw each token. Each row of a batch has a stream of its own, set by `seed` and its index."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive("temperature", self.temperature)
        require_count("seed", self.seed, least=0)
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise HeadwiseError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def decode(self, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        seeds = np.random.SeedSequence(self.seed).generate_state(start.batch.size).tolist()
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        cuts: list[Any] = [TopKLogitsWarper(self.top_k)] if self.top_k else []
        cuts += [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []

        def draw(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
            logits = logits / self.temperature
            for cut in cuts:
                logits = cut(None, logits)
            rows = zip(logits.softmax(-1).cpu(), generators, strict=True)
            return torch.cat([torch.multinomial(row, 1, generator=own) for row, own in rows])

        return token_by_token(start, max_new_tokens, draw)


@dataclass(frozen=True)
class Beams(Decoder):
    """Beam search. An answer scores its log-probability over its length to `length_penalty`."""

    beams: int = 5
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("beams", self.beams)
        require_number("length_penalty", self.length_penalty)

    def decode(self, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        return [self._search(start.fork([row]), max_new_tokens) for row in range(start.batch.size)]

    def _search(self, running: Continuation, max_new_tokens: int) -> Continuation:
        """The prompt's keys and values stay one copy, which all beams share."""
        scores = torch.zeros(1)
        ended: list[tuple[float, Continuation]] = []
        for length in range(1, max_new_tokens + 1):
            totals = scores[:, None].to(running.logits) + running.logits.log_softmax(-1)
            # Enough that `beams` are left even if each beam's best tokens all stop it.
            shortlist = min(self.beams * max(2, 1 + len(running.stops)), totals.numel())
            best, flat = (x.cpu() for x in totals.flatten().topk(shortlist))
            rows, ids = flat // totals.shape[1], flat % totals.shape[1]
            stops = torch.tensor(list(map(running.would_stop, rows.tolist(), ids.tolist())))
            stops |= length == max_new_tokens
            penalty = length**self.length_penalty
            for rank in stops[: self.beams].nonzero()[:, 0].tolist():
                answer = running.ending(int(rows[rank])).extend(ids[rank : rank + 1])
                ended.append((float(best[rank]) / penalty, answer))
            ended = sorted(ended, key=lambda pair: -pair[0])[: self.beams]
            kept = (~stops).nonzero()[: self.beams, 0]
            if not len(kept) or (
                len(ended) == self.beams and best[kept[0]] / penalty <= ended[-1][0]
            ):
                break
            running, scores = running.extend(ids[kept], rows[kept].tolist()), best[kept]
        return ended[0][1]
