"""What an optimiser is: a first move, and a rule that gives each move from the one before."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from headwise.records.run import Change


class Move(NamedTuple):
    change: Change
    loss: float
    facts: Mapping[str, float]
    state: Mapping[str, Tensor] = {}
    """All else that the next move depends on, so that a search can resume from a file."""


class Search(Protocol):
    def start(self) -> Move: ...

    def after(self, last: Move) -> Move: ...
