"""The errors that headwise raises for bad input, and the checks that many calls share."""

import math
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_LISTED_IN_FULL = 20


class HeadwiseError(ValueError):
    """A request that headwise refuses. The message names the cause."""


class UnknownNameError(HeadwiseError, KeyError):
    """A span, hook, site or option that does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the whole message


def unknown(kind: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """The error for a wrong name, listing the right ones or the nearest few."""
    names = list(known)
    if len(names) <= _LISTED_IN_FULL:
        hint = f"Choose from: {', '.join(names)}."
    else:
        hint = f"The nearest are: {', '.join(get_close_matches(str(name), names, cutoff=0))}."
    return UnknownNameError(f"There is no {kind} {name!r}. {hint}")


def name_of(function: object) -> str:
    """For messages and settings. A function's repr holds an address, which differs between runs."""
    return getattr(function, "__name__", type(function).__name__)


def for_each_prompt(work: Callable[[_T], _R], prompts: Iterable[_T]) -> list[_R]:
    """A refusal says which of them it is about."""
    found: list[_R] = []
    for prompt in prompts:
        try:
            found.append(work(prompt))
        except HeadwiseError as error:
            raise type(error)(f"Prompt {len(found)}: {error}") from None
    return found


def require_choice(kind: str, name: object, known: Iterable[str]) -> None:
    names = list(known)
    if name not in names:
        raise unknown(kind, name, names)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise HeadwiseError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: object, *, least: float = -math.inf) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or value < least:
        bound = "" if least == -math.inf else f" of at least {least:g}"
        raise HeadwiseError(f"{name} must be a finite number{bound}, not {value!r}.")


def require_positive(name: str, value: float) -> None:
    require_number(name, value)
    if value <= 0:
        raise HeadwiseError(f"{name} must be above 0, not {value!r}.")
