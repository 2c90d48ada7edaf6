"""What a loss is: it declares what it reads, and gives one value for each sequence."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from jaxtyping import Float
from torch import Tensor

from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.taps import Readings, Tap
from headwise.records.errors import HeadwiseError, require_number
from headwise.records.prompt import Prompt


@dataclass(frozen=True)
class Value:
    total: Float[Tensor, " batch"]
    terms: Mapping[str, Float[Tensor, " batch"]] = field(default_factory=dict)
    """Named parts to record, before any weighting."""
    by_head: Float[Tensor, "batch layer head"] | None = None
    """Each head's part, for a loss that is wholly a sum over heads."""
    parts: Sequence[Float[Tensor, " batch"]] = ()
    """For a sum of losses, each one's total before its weight."""

    def detached(self) -> "Value":
        by_head = None if self.by_head is None else self.by_head.detach()
        terms = {name: term.detach() for name, term in self.terms.items()}
        return Value(self.total.detach(), terms, by_head, [part.detach() for part in self.parts])


@dataclass(frozen=True)
class Measure:
    """A loss fitted to one prompt's layout. It serves every variant with that layout."""

    reads: Sequence[Tap]
    value: Callable[[Readings], Value]


class Loss(ABC):
    """Losses add, subtract and scale: `TargetLoss() + 0.1 * AttentionLoss()`."""

    @abstractmethod
    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure: ...

    @property
    def parts(self) -> tuple[tuple[float, "Loss"], ...]:
        return ((1.0, self),)

    def __add__(self, other: "Loss") -> "Loss":
        return Sum(self.parts + other.parts) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: int) -> "Loss":
        return self if other == 0 else NotImplemented  # what sum() starts from

    def __mul__(self, factor: float) -> "Loss":
        if not isinstance(factor, Real):
            return NotImplemented
        require_number("A loss's weight", factor)
        return Sum(tuple((float(factor) * weight, loss) for weight, loss in self.parts))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Loss":
        return self * (1 / divisor)

    def __neg__(self) -> "Loss":
        return self * -1

    def __sub__(self, other: "Loss") -> "Loss":
        return self + -other


@dataclass(frozen=True, repr=False)
class Sum(Loss):
    weighted: tuple[tuple[float, Loss], ...]

    @property
    def parts(self) -> tuple[tuple[float, Loss], ...]:
        return self.weighted

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        measures = [(weight, loss.measure(anatomy, prompt)) for weight, loss in self.weighted]

        def value(readings: Readings) -> Value:
            values = [(weight, measure.value(readings)) for weight, measure in measures]
            terms, seen = {}, Counter[str]()
            for _, part in values:
                for name, term in part.terms.items():
                    seen[name] += 1
                    terms[name if seen[name] == 1 else f"{name}_{seen[name]}"] = term
            heads = [w * part.by_head for w, part in values if part.by_head is not None]
            first, *rest = (weight * part.total for weight, part in values)
            return Value(
                sum((total.to(first.device) for total in rest), first),
                terms,
                sum(heads[1:], heads[0]) if len(heads) == len(values) else None,
                [part.total for _, part in values],
            )

        return Measure([read for _, measure in measures for read in measure.reads], value)

    def __repr__(self) -> str:
        return " + ".join(
            f"{w!r} * {loss!r}" if w != 1 else repr(loss) for w, loss in self.weighted
        )


def require_loss(loss: object) -> None:
    if not isinstance(loss, Loss):
        raise HeadwiseError(
            f"{loss!r} is not a loss. Give one such as probes.TargetLoss(), or wrap a function of "
            "the logits in probes.LogitLoss."
        )


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        state = "NaN" if values.isnan().any() else "infinite"
        raise HeadwiseError(
            f"{what} is {state}. The usual causes are overflow in float16, damaged weights, and an "
            "edit or hook that writes such values."
        )


def one_per_sequence(values: object, given: Tensor, source: str) -> Float[Tensor, " batch"]:
    if not isinstance(values, Tensor) or values.shape != given.shape[:1]:
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise HeadwiseError(
            f"{source} must return a tensor of shape [{len(given)}], one value for each sequence "
            f"of its input {list(given.shape)}, and returned {got}."
        )
    return values
