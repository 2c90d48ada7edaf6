"""Read-outs over a dataset: each prompt's arrays, stacked along `prompt`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from headwise.core.lens import Lens, Promptable, Prompts
from headwise.core.passes.losses import Loss
from headwise.core.passes.memory import require_room
from headwise.core.passes.taps import Tap
from headwise.core.prompting.given_ids import is_dataset
from headwise.probes.batching import Read, progress_bar, read_each
from headwise.records.errors import HeadwiseError, for_each_prompt
from headwise.records.prompt import Prompt

_P = ParamSpec("_P")
_Labelled = TypeVar("_Labelled", xr.Dataset, xr.DataArray)
_BLANKS = {"f": np.nan, "i": -1, "b": False, "O": ""}
_POSITIONS = {"row": "position", "key": "key_position"}


class Part(NamedTuple):
    """The arguments of one prompt's Dataset, which would take longer to make than to compute."""

    variables: Mapping[str, tuple[Sequence[str], Any]]
    coords: Mapping[str, Any]
    """An axis's own labels, or (axes, values)."""
    attrs: Mapping[str, Any] = {}


def over_prompts(
    lens: Lens,
    prompts: Prompts,
    taps_of: Callable[[Prompt], Sequence[Tap]],
    finish: Callable[[list[Read]], Iterable[Part]],
    *,
    progress: bool,
    grad_of: Loss | None = None,
    max_bytes: int | None = None,
) -> xr.Dataset:
    """`finish` turns a batch's readings into results, and nothing else of the batch is kept."""
    given, parts = lens.as_prompts(prompts), dict[int, Part]()
    for indices, reads in read_each(lens, given, taps_of, grad_of=grad_of, progress=progress):
        first = not parts
        parts.update(zip(indices, finish(reads), strict=True))
        if first and len(parts) < len(given):
            _require_room(parts[indices[0]], len(given), max_bytes)
    if not is_dataset(prompts):
        return xr.Dataset(*parts[0])
    return stacked([parts[index] for index in range(len(given))])


def each(finish: Callable[[Read], Part]) -> Callable[[list[Read]], Iterable[Part]]:
    return partial(map, finish)


def one_at_a_time(
    probe: Callable[Concatenate[Lens, Promptable, _P], _Labelled],
) -> Callable[Concatenate[Lens, Prompts, _P], _Labelled]:
    """Lets a probe take a dataset, where each prompt needs a graph of its own."""

    @wraps(probe)
    def looped(lens: Lens, prompt: Any, *args: _P.args, **options: _P.kwargs) -> _Labelled:
        if not is_dataset(prompt):
            return probe(lens, prompt, *args, **options)
        given, names = lens.as_prompts(prompt), list[Any]()
        bar = progress_bar(len(given), shown=True)

        def part(one: Prompt) -> Part:
            found = probe(lens, one, *args, **options)
            table = found if isinstance(found, xr.Dataset) else found.to_dataset(promote_attrs=True)
            own = Part(
                {str(name): (x.dims, x.values) for name, x in table.data_vars.items()},  # type: ignore[misc]
                {
                    str(n): x.values if n in x.dims else (x.dims, x.values)
                    for n, x in table.coords.items()
                },
                table.attrs,
            )
            if not names:
                names.append(found.name if isinstance(found, xr.DataArray) else None)
                _require_room(own, len(given), None)
            bar.update()
            return own

        with bar:
            whole = stacked(for_each_prompt(part, given))
        return whole if names[0] is None else whole[names[0]].assign_attrs(whole.attrs)  # type: ignore[return-value]

    return looped


def _require_room(part: Part, count: int, max_bytes: int | None) -> None:
    n_bytes = count * sum(np.asarray(x).nbytes for _, x in part.variables.values())
    require_room(n_bytes, torch.device("cpu"), "Choose fewer heads, rows or prompts.", max_bytes)


def stacked(parts: Sequence[Part]) -> xr.Dataset:
    """A shorter prompt's entries are padded at the end, with NaN, −1 or "".

    Where the prompts' rows lie at different positions, the axis `row` counts through them.
    The coordinate `position` always gives each prompt's own.
    """
    first, coords = parts[0], dict[str, Any](prompt=range(len(parts)))
    places: dict[str, list[list[int]]] = {}
    for name, labels in first.coords.items():
        if isinstance(labels, tuple):
            continue
        every = [part.coords[name] for part in parts]
        if name in _POSITIONS:
            longest = list(max(every, key=len))
            coords[_POSITIONS[name]] = ("prompt", name), _padded(list(map(np.asarray, every)))
            if all(list(own) == longest[: len(own)] for own in every):
                coords[name] = longest
        elif name == "span":
            coords[name] = list(dict.fromkeys(label for own in every for label in own))
            places[name] = [list(map(coords[name].index, own)) for own in every]
        else:
            coords[name] = labels

    def joined(entries: list[tuple[Any, Any]]) -> tuple[tuple[str, ...], NDArray]:
        axes = (own,) if isinstance(own := entries[0][0], str) else tuple(own)
        arrays = [np.asarray(x) for _, x in entries]
        if "span" in axes:  # which comes last
            for index, (x, at) in enumerate(zip(arrays, places["span"], strict=True)):
                arrays[index] = np.full((*x.shape[:-1], len(coords["span"])), np.nan, x.dtype)
                arrays[index][..., at] = x
        return ("prompt", *axes), _padded(arrays)

    for name, labels in first.coords.items():
        if isinstance(labels, tuple) and all(name in part.coords for part in parts):
            coords[name] = joined([part.coords[name] for part in parts])
    if any(part.variables.keys() != first.variables.keys() for part in parts):
        raise HeadwiseError("Some of these prompts have a target, and some have none.")
    variables = {name: joined([part.variables[name] for part in parts]) for name in first.variables}
    shared = {n: x for n, x in first.attrs.items() if all(p.attrs.get(n) == x for p in parts)}
    return xr.Dataset(variables, coords, shared)


def _padded(arrays: Sequence[NDArray]) -> NDArray:
    shape = [max(sizes) for sizes in zip(*(x.shape for x in arrays), strict=True)]
    whole = np.full((len(arrays), *shape), _BLANKS[arrays[0].dtype.kind], arrays[0].dtype)
    for index, x in enumerate(arrays):
        whole[index, ...][tuple(slice(n) for n in x.shape)] = x
    return whole
