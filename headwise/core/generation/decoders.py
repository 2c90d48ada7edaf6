"""What a decoder is, and the greedy one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.generation.continuation import Continuation

if TYPE_CHECKING:
    from headwise.core.lens import Lens


class Decoder(ABC):
    """A way of choosing tokens. It owns its loop."""

    @abstractmethod
    def decode(self, lens: "Lens", start: Continuation, max_new_tokens: int) -> list[Continuation]:
        """Continue each sequence of `start`, and return the `ending` chosen for each."""


@dataclass(frozen=True)
class Greedy(Decoder):
    def decode(self, lens: "Lens", start: Continuation, max_new_tokens: int) -> list[Continuation]:
        return token_by_token(start, max_new_tokens, lambda logits: logits.argmax(-1))


def token_by_token(
    sequences: Continuation,
    max_new_tokens: int,
    choose: Callable[[Float[Tensor, "batch vocab"]], Int[Tensor, " batch"]],
) -> list[Continuation]:
    running = set(range(sequences.size))
    for _ in range(max_new_tokens):
        ids = choose(sequences.logits).cpu()
        running = {i for i in running if not sequences.would_stop(i, int(ids[i]))}
        sequences = sequences.extend(ids)
        if not running:
            break
    return [sequences.ending(i) for i in range(sequences.size)]
