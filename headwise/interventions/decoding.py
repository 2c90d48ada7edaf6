"""Sampling and beam search."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from headwise.core.continuation import Continuation
from headwise.core.generation import token_by_token
from headwise.core.lens import Lens
from headwise.core.protocols import Decoder
from headwise.interventions.beams import BeamState
from headwise.records.errors import HeadwiseError, require_count, require_number, require_positive


@dataclass(frozen=True)
class Sample(Decoder):
    """Draw each token. Each prompt, and each repeat of one in a batch, has a stream of its own."""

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

    def decode(self, lens: Lens, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        prompts = start.batch.prompts[: start.size]
        seeds = [p.seed(self.seed, prompts[:row].count(p)) for row, p in enumerate(prompts)]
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

    def decode(self, lens: Lens, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        return [self._search(start.fork([row]), max_new_tokens) for row in range(start.size)]

    def _search(self, running: Continuation, max_new_tokens: int) -> Continuation:
        """The prompt's keys and values stay one copy, which all beams share."""
        state = BeamState(self.beams, self.length_penalty, max_new_tokens)
        while True:
            state, rows, ids = state.advanced(running, running.logits.log_softmax(-1))
            if not rows:
                return state.best
            running = running.extend(ids, rows)
