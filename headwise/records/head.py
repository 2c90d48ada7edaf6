"""Naming attention heads, and picking them from a result."""

import operator
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from headwise.records.errors import HeadwiseError, require_choice, require_count

if TYPE_CHECKING:
    import xarray as xr


class Head(NamedTuple):
    """One query head. Both indices start at 0."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.head}"


Heads = tuple[int, int] | str | Iterable[tuple[int, int] | str]


def as_heads(heads: Heads) -> tuple[Head, ...]:
    """One head or several, each a `Head`, a pair or text such as "9.6, 10.0", without repeats."""
    if isinstance(heads, str):
        heads = heads.replace(",", " ").split()
    several: Sequence[object] = (
        list(heads) if isinstance(heads, Iterable) and not _is_one(heads) else [heads]
    )
    if not several:
        raise HeadwiseError("The list of heads is empty.")
    return tuple(dict.fromkeys(map(_as_head, several)))


def _is_one(heads: Iterable[Any]) -> bool:
    return isinstance(heads, tuple) and len(heads) == 2 and isinstance(heads[0], Integral)


def _as_head(head: Any) -> Head:
    try:
        if isinstance(head, str) and (match := re.fullmatch(r"\s*(\d+)\.(\d+)\s*", head)):
            return Head(int(match[1]), int(match[2]))
        return Head(*map(operator.index, head))
    except TypeError:
        raise HeadwiseError(f'{head!r} is not a head. Write Head(9, 6) or "9.6".') from None


def top_heads(
    scores: "xr.DataArray", k: int, *, by: Literal["highest", "lowest", "magnitude"] = "highest"
) -> list[Head]:
    """The `k` leading heads of a (layer, head) result, best first. Undefined heads never count.

    A `prompt` axis is averaged first.
    """
    require_count("k", k)
    require_choice("ordering", by, ["highest", "lowest", "magnitude"])
    if "prompt" in scores.dims:
        scores = scores.mean("prompt", skipna=False)
    if set(scores.dims) != {"layer", "head"}:
        raise HeadwiseError(
            f"top_heads needs the axes layer and head, and this result has {tuple(scores.dims)}. "
            "Select or average the others first."
        )
    rank = {"highest": -scores, "lowest": scores, "magnitude": -abs(scores)}[by]
    ordered = rank.transpose("layer", "head").to_series().dropna().sort_values(kind="stable")
    if len(ordered) < k:
        raise HeadwiseError(f"Only {len(ordered)} heads have a value, and {k} were asked for.")
    return [Head(int(layer), int(head)) for layer, head in ordered.index[:k]]
