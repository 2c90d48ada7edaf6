"""Arguments that may be one thing or a list of them."""

import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from headwise.records.errors import HeadwiseError

_T = TypeVar("_T")


def is_several(given: object) -> bool:
    return isinstance(given, list | tuple)


def as_list(given: _T | Sequence[_T] | None) -> list[_T]:
    if given is None:
        return []
    return list(cast(Sequence[_T], given)) if is_several(given) else [cast(_T, given)]


def whole_numbers(given: int | Iterable[int] | None) -> list[int]:
    try:
        return list(map(operator.index, given if isinstance(given, Iterable) else as_list(given)))
    except TypeError:
        raise HeadwiseError(f"{given!r} is neither a whole number nor a list of them.") from None
