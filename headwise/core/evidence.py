"""Whether saved work still holds, decided by computing a few of its numbers again.

A name cannot say whether a user's function is the same as it was, but its results can.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.lens import Lens
from headwise.core.passes.losses import Loss
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt

Numbers = Mapping[str, Sequence[float]]
"""Small groups of numbers, by name. A group is compared at the scale of its largest."""

_SAMPLED_TOKENS, _MOST_FORCED = 8, 64


def fingerprint(columns: Sequence[int]) -> Tap:
    """Reads the log-probabilities of a few fixed tokens, which any edit's effect shows in."""

    def sampled(logits: Float[Tensor, "batch row vocab"], _: Place) -> list[float]:
        every = max(1, logits.shape[-1] // _SAMPLED_TOKENS)
        return precise(logits[0]).log_softmax(-1)[:, ::every].flatten().tolist()

    return Tap(Point("logits"), sampled, columns, grad=False)


def numbers_in(found: object, name: str = "") -> Numbers:
    """Those in a result. An array gives its mean, and a mean that depends on its order."""
    if isinstance(found, Mapping):
        parts = (numbers_in(value, f"{name} {key}".strip()) for key, value in found.items())
        return {key: group for part in parts for key, group in part.items()}
    if isinstance(found, list | tuple):
        return numbers_in(dict(enumerate(found)), name)
    if isinstance(found, Tensor):
        found = precise(found.detach()).cpu()
    if not isinstance(found, Real | Tensor | np.ndarray | xr.DataArray):
        return {}
    if (values := np.asarray(found).ravel()).dtype.kind not in "fiub" or not values.size:
        return {}
    values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    ramp = np.linspace(0, 1, values.size)
    return {name: [float(x.mean()) for x in (values, abs(values), values * ramp)]}


def require_repeated(
    lens: Lens, saved: Numbers, compute: Callable[[], Numbers], where: Path, *, least: float = 0.1
) -> None:
    """Refuse to resume if a saved number comes out otherwise, at a scale of at least `least`.

    One that does not even repeat now, such as a timing, is no evidence.
    """

    def same(then: Sequence[float], now: Sequence[float]) -> bool:
        limit = lens.cfg.rounding * np.nan_to_num(np.abs(then), posinf=0).max(initial=least)
        return len(then) == len(now) and np.allclose(then, now, 0, limit, equal_nan=True)

    present = compute()
    changed = [name for name in saved if name in present and not same(saved[name], present[name])]
    again = compute() if changed else {}
    for name in changed:
        if np.array_equal(present[name], again.get(name, ()), equal_nan=True):
            pairs = zip(saved[name], present[name], strict=False)
            then, now = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
            raise HeadwiseError(
                f"{where} cannot be resumed, because a saved number no longer comes out: {name} "
                f"was {then:.6g} and is now {now:.6g}. A function, a tensor or a hook has changed "
                "since. Put it back, or choose a new folder."
            )


def rehearsed(lens: Lens, work: Callable[[Lens], object]) -> Numbers:
    """The numbers that `work` computes by teacher forcing, until it would generate or search."""
    rehearsal = _Rehearsal(lens)
    with suppress(_Ended, Exception):  # a failure is met, and reported, when the work is done
        found = work(rehearsal)
        return {**rehearsal.noted, **numbers_in(found)}
    return rehearsal.noted


class _Ended(BaseException):
    """No Exception, so that the work does not catch it."""


class _Rehearsal(Lens):
    def __init__(self, lens: Lens) -> None:
        self.__setstate__(vars(lens) | {"noted": {}})
        self.noted: dict[str, Sequence[float]]

    def _note(self, what: str, values: Sequence[float]) -> None:
        self.noted[f"{what} (reading {len(self.noted) + 1})"] = values

    def _forced(self, prompt: Prompt, length: int) -> None:
        """Over the prompt and `length` more tokens, for edits that wait for a later step."""
        batch = Batch.of(prompt).extended(prompt.ids[-1:].repeat(1, length))
        tap = fingerprint(range(prompt.answer_start - 1, batch.width))
        with torch.no_grad():
            self._note("a log-probability", self._engine().run(batch, [tap])[0][tap])

    def read(self, prompts: Any, taps: Any, **options: Any) -> Any:
        found = super().read(prompts, taps, **options)
        for loss in as_list(taps) if len(self.noted) < _MOST_FORCED else ():
            if isinstance(loss, Loss):
                self._note("a loss", [each[loss].total.item() for each in as_list(found)])
        if options.get("fresh"):  # how an attack scores its start
            self._forced(self.as_prompts(prompts)[0], 0)
            raise _Ended
        return found

    def generate(self, prompt: Any, *, max_new_tokens: int = 32, **_: Any) -> Any:
        first = self.as_prompts(prompt)[0].without_target()
        self._forced(first, min(max_new_tokens, _MOST_FORCED) - 1)
        raise _Ended
