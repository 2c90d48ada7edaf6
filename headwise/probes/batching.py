"""Running a dataset in batches, while each prompt's taps see only that prompt.

Prompts are padded on the right, where no real token can see the padding and so no mask is needed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from headwise.core.batch import Batch
from headwise.core.lens import Lens
from headwise.core.passes.losses import Loss, Measure, Value
from headwise.core.passes.reading import Reading
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Readings, Tap, whole
from headwise.records.errors import for_each_prompt
from headwise.records.prompt import Prompt

_T = TypeVar("_T")
_MOST_PADDING = 128  # tokens in a batch; one more pass would cost about as much


def progress_bar(total: int, shown: bool, unit: str = "prompt") -> tqdm:
    """Quick work ends before it appears."""
    return tqdm(total=total, unit=unit, delay=2, leave=None, disable=not shown or total == 1)


def in_batches(
    lens: Lens,
    prompts: Sequence[Prompt],
    work: Callable[[list[int]], _T],
    *,
    progress: bool,
    most_tokens: int | None = None,
) -> Iterator[tuple[list[int], _T]]:
    """`work` on the indices of prompts of like length. The longest go first, to fail early."""
    order, done = sorted(range(len(prompts)), key=lambda i: -len(prompts[i])), 0

    def next_batch() -> tuple[list[int], _T]:
        width, some, padding = len(prompts[order[done]]), [order[done]], 0
        alone = lens.raw_hooks or width > lens.cfg.steady_context
        tokens = min(lens.chunks.tokens, most_tokens or lens.chunks.tokens)
        for index in order[done + 1 : done + (0 if alone else tokens // width)]:
            if (padding := padding + width - len(prompts[index])) > _MOST_PADDING:
                break
            some.append(index)
        return some, work(some)

    with progress_bar(len(prompts), progress) as bar:
        while done < len(order):
            some, found = lens.chunks.within_memory(next_batch)
            done += len(some)
            bar.update(len(some))
            yield some, found


def padded(lens: Lens, prompts: Sequence[Prompt]) -> Batch:
    filler = int(bool(lens.cfg.family.vision) and lens.vision.token_id == 0)
    return Batch(pad_sequence([p.ids for p in prompts], True, filler), tuple(prompts))


class Merged:
    """Each prompt's taps as one `tap` for each point, which hands every prompt its own part."""

    def __init__(self, prompts: Sequence[Prompt], taps: Sequence[Sequence[Tap]]) -> None:
        self._count = len(prompts)
        self._members: dict[Tap, list[tuple[int, Tap, Sequence[int]]]] = {}
        self._places: dict[Point, Place] = {}
        grouped = defaultdict(list)
        for index, (prompt, own) in enumerate(zip(prompts, taps, strict=True)):
            for tap in own:
                grouped[tap.point].append((index, tap, tap.positions(prompt) or range(len(prompt))))
        for point, members in grouped.items():
            columns = sorted({column for *_, own in members for column in own})
            chosen = [tap.heads for _, tap, _ in members]
            heads = None if None in chosen else sorted({h for own in chosen for h in own or ()})
            tap = Tap(point, partial(self._read, members), columns, heads=heads)
            self._members[tap] = members
        self.taps = list(self._members)

    def _read(self, members: list[tuple[int, Tap, Sequence[int]]], x: Tensor, place: Place) -> Any:
        self._places[place.point] = place
        batch, visible, parts, found = place.batch, place.visible, x.split(1), []
        for index, tap, columns in members:
            prompt, part = batch.prompts[index], parts[index]
            own = replace(
                place, batch=Batch(batch.ids[index : index + 1, : len(prompt)], (prompt,))
            )
            if visible is not None:
                part = part[..., : len(prompt)]
                own = replace(own, visible=visible[[index % len(visible)], ..., : len(prompt)])
            found.append(Tap(tap.point, tap.fn, columns, heads=tap.heads).read(part, own))
        return found

    def split(self, readings: Readings | Reading) -> list[Readings]:
        found: list[Readings] = [{} for _ in range(self._count)]
        for merged, members in self._members.items():
            for (index, tap, _), value in zip(members, readings[merged], strict=True):
                found[index][tap] = value
        return found

    def gradients(self, reading: Reading) -> list[Readings]:
        def cut(tap: Tap) -> Any:
            plain = [(i, replace(own, fn=whole), at) for i, own, at in self._members[tap]]
            return self._read(plain, reading.grad[tap], self._places[tap.point])

        return self.split({tap: cut(tap) for tap in self.taps})


class Read(NamedTuple):
    prompt: Prompt
    values: list[Any]
    """One for each of its taps."""
    grads: list[Tensor]


def read_each(
    lens: Lens,
    prompts: Sequence[Prompt],
    taps_of: Callable[[Prompt], Sequence[Tap]],
    *,
    grad_of: Loss | None = None,
    progress: bool = True,
) -> Iterator[tuple[list[int], list[Read]]]:
    """Batch by batch, the prompts' indices and what their taps read."""

    def measure(prompt: Prompt) -> Measure:
        assert grad_of is not None
        return grad_of.measure(lens.cfg, prompt)

    def work(indices: list[int]) -> list[Read]:
        some = [prompts[i] for i in indices]
        taps, slopes = list(map(taps_of, some)), list[Readings]()
        if len(some) == 1:
            reading = lens.read(some[0], taps[0], grad_of=grad_of)
            values, slopes = [{tap: reading[tap] for tap in taps[0]}], [dict(reading.grad)]
        else:
            merged = Merged(some, taps)
            loss = joined(some, list(map(measure, some))) if grad_of else None
            reading = lens.stem().read(padded(lens, some), merged.taps, grad_of=loss)
            values = merged.split(reading)
            slopes = merged.gradients(reading) if grad_of else [{}] * len(some)
        return [
            Read(prompt, [found[tap] for tap in own], [slope[tap] for tap in own if slope])
            for prompt, own, found, slope in zip(some, taps, values, slopes, strict=True)
        ]

    if len(prompts) > 1:  # so that the last of many is refused before the first is run
        for_each_prompt(lambda p: bool(taps_of(p) and grad_of and measure(p)), prompts)
    return in_batches(lens, prompts, work, progress=progress)


def joined(
    prompts: Sequence[Prompt],
    measures: Sequence[Measure],
    combine: Callable[[list[Tensor]], Tensor] = torch.cat,
) -> Measure:
    """One measure for a batch, from each prompt's own."""
    merged = Merged(prompts, [measure.reads for measure in measures])

    def value(readings: Readings) -> Value:
        pairs = zip(measures, merged.split(readings), strict=True)
        return Value(combine([measure.value(own).total for measure, own in pairs]))

    return Measure(merged.taps, value)
