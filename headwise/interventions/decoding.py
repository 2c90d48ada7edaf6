"""Sampling and beam search."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from headwise.core.generation.continuation import Continuation
from headwise.core.generation.decoders import Decoder, token_by_token
from headwise.core.lens import Lens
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
        seeds = [
            p.seed(self.seed, prompts[:sequence].count(p)) for sequence, p in enumerate(prompts)
        ]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        cuts: list[LogitsProcessor] = [TopKLogitsWarper(self.top_k)] if self.top_k else []
        cuts += [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []

        def draw(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
            logits = logits / self.temperature
            for cut in cuts:
                logits = cut(None, logits)
            sequences = zip(logits.softmax(-1).cpu(), generators, strict=True)
            return torch.cat(
                [torch.multinomial(sequence, 1, generator=own) for sequence, own in sequences]
            )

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
        return [
            self._search(start.fork([sequence]), max_new_tokens) for sequence in range(start.size)
        ]

    def _search(self, running: Continuation, max_new_tokens: int) -> Continuation:
        """The prompt's keys and values stay one copy, which all beams share."""
        state = BeamState(self.beams, self.length_penalty, max_new_tokens)
        while True:
            state, sequences, ids = state.advanced(running, running.logits.log_softmax(-1))
            if not sequences:
                return state.best
            running = running.extend(ids, sequences)
