"""What an optimiser is: a first move, and a rule that gives each move from the one before."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from headwise.records.run import Change


class Move(NamedTuple):
    change: Change
    loss: float | None = None
    """As the search found it, if it did. The attack scores the move again, and reports that."""
    facts: Mapping[str, float] = {}
    state: Mapping[str, Tensor] = {}
    """All else that the next move depends on, so that a search can resume from a file."""


class Search(ABC):
    @abstractmethod
    def start(self) -> Move: ...

    @abstractmethod
    def after(self, last: Move) -> Move: ...

    def require_resumable(self, last: Move) -> None:
        """Refuse a saved move that this search would not have made."""
        return
