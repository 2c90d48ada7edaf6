"""What a result amounts to, decided once from its numbers. Sentences are made from these."""

import math
from enum import Enum
from typing import NamedTuple

PAPER_COSINES = 0.93, 0.98
_WEAK, _MODERATE, _STRONG = 0.1, 0.4, 0.8


class Success(Enum):
    """Of an attack."""

    NOT_RUN = "no step was taken"
    NO_GAIN = "no step beat the start"
    ALREADY = "the model said the target before"
    WORKED = "the model says the target"
    FAILED = "the loss fell, but the model does not say the target"
    UNKNOWN = "the loss fell, and no answer was recorded"

    @classmethod
    def of(cls, steps: int, best_step: int, before: bool | None, after: bool | None) -> "Success":
        """`before` and `after` say whether the model gave the target, if that is known."""
        if before:
            return cls.ALREADY
        if not best_step:
            return cls.NO_GAIN if steps else cls.NOT_RUN
        return {True: cls.WORKED, False: cls.FAILED, None: cls.UNKNOWN}[after]


class Direction(Enum):
    SAME = "point the same way"
    OPPOSITE = "point opposite ways"
    NEITHER = "point neither the same way nor opposite ways"
    UNDEFINED = "cannot be compared, since one is zero"


class Agreement(NamedTuple):
    """Of two gradients."""

    direction: Direction
    strength: str = ""

    @classmethod
    def of(cls, cosine: float) -> "Agreement":
        if math.isnan(size := abs(cosine)):
            return cls(Direction.UNDEFINED)
        if size < _WEAK:
            return cls(Direction.NEITHER)
        strength = "weakly" if size < _MODERATE else "moderately" if size < _STRONG else "strongly"
        return cls(Direction.SAME if cosine > 0 else Direction.OPPOSITE, strength)

    def __str__(self) -> str:
        return f"{self.direction.value}, {self.strength}" if self.strength else self.direction.value


def beside_the_paper(cosine: float) -> str:
    low, high = PAPER_COSINES
    place = "within or above" if cosine >= low else "below" if cosine >= _STRONG else "far below"
    return f"{place} the paper's {low} to {high}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
