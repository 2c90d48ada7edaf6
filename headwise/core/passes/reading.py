"""Running taps and losses, checking the losses, and taking a gradient: what `lens.read` does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import torch
from torch import Tensor, nn

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.vision.base import Seen
from headwise.core.passes.borrowing import Around
from headwise.core.passes.engine import Engine
from headwise.core.passes.gradients import adding_zero, gradients, with_gradients
from headwise.core.passes.losses import Loss, Measure, Value, require_finite, require_loss
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache
from headwise.core.passes.taps import Readings, Tap, require_taps
from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError, UnknownNameError
from headwise.records.prompt import Prompt

RunTaps = Callable[[Sequence[Tap], Sequence[Tap]], tuple[Readings, PrefixCache]]
"""From reads and the writes that add zeros, to the readings and the cache that still holds."""


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """`reading[tap]` is what the tap's function returned, and `reading[loss]` a `Value`."""

    _found: Sequence[tuple[object, Any]]
    grad: Mapping[Tap, Tensor]
    """The gradient of `grad_of` for all that each tap was handed."""
    zeros: Mapping[Tap, Tensor]
    """With `keep_graph`, what to differentiate by for such a gradient."""
    cache: PrefixCache
    """For `lens.using`."""

    @cached_property
    def _by_id(self) -> dict[int, Any]:
        return {id(key): value for key, value in self._found}  # a loss need not be hashable

    @overload
    def __getitem__(self, key: Loss) -> Value: ...
    @overload
    def __getitem__(self, key: Tap) -> Any: ...
    def __getitem__(self, key: Tap | Loss) -> Any:
        if id(key) not in self._by_id:
            raise UnknownNameError(f"{key!r} is not one of the very objects that were read.")
        return self._by_id[id(key)]


@dataclass(frozen=True)
class TapRunner:
    """Runs one prompt, on as much of a cache as holds."""

    engine: Engine
    cache: PrefixCache
    prompt: Prompt
    fresh: bool
    unfused: bool
    pictures: Seen
    around: Mapping[nn.Module, Around]
    writes: Sequence[Tap]

    def __call__(self, reads: Sequence[Tap], zeros: Sequence[Tap]) -> tuple[Readings, PrefixCache]:
        engine, cache, prompt = self.engine, self.cache, self.prompt
        writes = [*self.writes, *zeros]
        engine.needed(prompt, reads)  # refuses positions that are not there
        if self.fresh:
            if torch.is_grad_enabled() or self.pictures or self.around or writes:
                raise HeadwiseError("A fresh reading takes no gradient and no stand-ins.")
            return PrefixCache.of(engine, prompt, reads, cache)
        # A prefix is worth a pass of its own only to keep it out of a graph.
        shared = cache.held(engine, prompt) or torch.is_grad_enabled()
        if self.around or self.writes or not shared:
            readings, _ = engine.run(
                Batch.of(prompt),
                reads,
                writes=writes,
                seen=cache.seen | self.pictures,
                unfused=self.unfused,
                around=self.around,
            )
            return readings, cache
        found = cache.read(engine, prompt, reads, zeros, self.pictures, self.unfused)
        return replace(self, cache=NO_CACHE)(reads, zeros) if found is None else (found, cache)


def take_reading(
    run: RunTaps,
    anatomy: Anatomy,
    prompt: Prompt,
    wanted: Sequence[Tap | Loss],
    grad_of: Loss | Measure | None,
    keep_graph: bool,
) -> Reading:
    if not isinstance(grad_of, Measure | None):
        require_loss(grad_of)
    taps = [each for each in wanted if not isinstance(each, Loss)]
    losses = [*(each for each in wanted if isinstance(each, Loss)), *as_list(grad_of)]
    tracking, zeros = keep_graph or grad_of is not None, dict[Tap, Tensor]()
    with with_gradients(tracking):
        measures = [x if isinstance(x, Measure) else x.measure(anatomy, prompt) for x in losses]
        reads = [*taps, *(tap for measure in measures for tap in measure.reads)]
        if not reads:
            raise HeadwiseError("There is nothing to read. Give a tap or a loss.")
        require_taps(anatomy, reads)
        sloped = [tap for tap in dict.fromkeys(taps) if tap.grad and tracking]
        readings, cache = run(reads, [adding_zero(tap, zeros) for tap in sloped])
        values = [measure.value(readings) for measure in measures]
        for loss, value in zip(losses, values, strict=True):
            name = f"The loss {loss!r}" if isinstance(loss, Loss) else "The loss"
            require_finite(value.total, name)
        grad = {}
        if grad_of is not None and sloped:
            slopes = gradients(values[-1].total, list(zeros.values()), retain=keep_graph)
            grad = dict(zip(zeros, slopes, strict=True))
    found = [*((tap, readings[tap]) for tap in taps), *zip(losses, values, strict=True)]
    if keep_graph:
        return Reading(found, grad, zeros, cache)
    return Reading([(key, _detached(x)) for key, x in found], grad, {}, cache)


def _detached(found: object) -> object:
    if isinstance(found, Value):
        return found.detached()
    return found.detach() if isinstance(found, Tensor) else found
