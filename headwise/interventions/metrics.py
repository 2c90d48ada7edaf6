"""What a sweep measures: a loss, or the user's function of all the prompts' logits."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.losses import Loss, Measure, Value, one_per_sequence, require_finite
from headwise.core.passes.memory import require_room, room_for_results
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.core.prompting.given_ids import is_dataset
from headwise.probes.answers import with_clean_runs
from headwise.probes.batching import in_batches, joined, padded
from headwise.probes.labelled import to_numpy
from headwise.records.errors import HeadwiseError, for_each_prompt
from headwise.records.prompt import Prompt, Where

Metric = Loss | Callable[[Float[Tensor, "prompt row vocab"]], Float[Tensor, " prompt"]]
MetricPart = Float[Tensor, "variant *row_vocab"]
"""One prompt's share of the work: its losses, or its logits."""

_LOGIT_BYTES = 1 << 30  # held at once for a function, which needs every prompt of a variant


class Scorer:
    def __init__(
        self,
        lens: Lens,
        prompts: Sequence[Prompt],
        metric: Metric,
        rows: Where,
        clean: Sequence[Prompt] | None = None,
    ) -> None:
        """`clean` has what a `KL` compares each prompt with, if not itself."""
        self.lens, self.prompts, self.metric, self.clean = lens, prompts, metric, clean or prompts
        self.most_variants = 1 << 30
        if isinstance(metric, Loss):
            if not (isinstance(rows, str) and rows == "output"):
                raise HeadwiseError(
                    "rows= is for a function of the logits. A loss has its own rows."
                )
            for_each_prompt(lambda prompt: bool(metric.measure(lens.cfg, prompt)), prompts)
        elif callable(metric) and not isinstance(metric, type):
            self._columns = columns = for_each_prompt(
                lambda prompt: prompt.positions(rows), prompts
            )
            counts = set(map(len, columns))
            if len(counts) > 1 and not (isinstance(rows, str) and rows == "all"):
                raise HeadwiseError(
                    f"The prompts have {sorted(counts)} of the rows {rows!r}, and a function "
                    'needs as many from each. Use rows=("output", 0), or give a loss.'
                )
            self._shapes = [(len(own), lens.cfg.d_vocab) for own in columns]
            each = 4 * lens.cfg.d_vocab * max(counts) * len(prompts)
            advice = (
                "A function gets every prompt's logits at once. Give a loss, such as LogitLoss."
            )
            require_room(each, lens.cfg.device, advice)
            room = min(_LOGIT_BYTES, room_for_results(lens.cfg.device) // 4)
            self.most_variants = max(1, room // each)
        else:
            raise HeadwiseError(f"{metric!r} is neither a loss nor a function of the logits.")

    def measures(self, indices: Sequence[int]) -> list[Measure]:
        """Their totals are these prompts' parts."""
        if not isinstance(self.metric, Loss):
            return [_logits(self._columns[index]) for index in indices]
        losses = with_clean_runs(self.lens, self.metric, [self.clean[i] for i in indices])
        pairs = zip(losses, indices, strict=True)
        return [loss.measure(self.lens.cfg, self.prompts[index]) for loss, index in pairs]

    def of_batch(self, indices: Sequence[int]) -> Measure:
        """The metric of these prompts, in one pass over them all."""
        prompts = [self.prompts[index] for index in indices]
        return joined(prompts, self.measures(indices), lambda parts: self.values(parts, indices)[0])

    def values(
        self, parts: Sequence[MetricPart], indices: Sequence[int]
    ) -> Float[Tensor, "variant prompt"]:
        """From one part for each of these prompts."""
        if isinstance(self.metric, Loss):
            found = torch.stack(list(parts), 1)
        else:
            found = torch.stack(
                [self._called(logits, indices) for logits in zip(*parts, strict=True)]
            )
            if not found.isfinite().all() and len(set(self._shapes)) > 1:
                raise HeadwiseError(
                    "The metric is NaN. The prompts have unequal numbers of rows, so the shorter "
                    "are padded on the left with NaN: index rows from the end, use nansum, or give "
                    "a loss."
                )
        require_finite(found, "The metric")
        return found

    def _called(
        self, some: Sequence[Float[Tensor, "row vocab"]], indices: Sequence[int]
    ) -> Float[Tensor, " prompt"]:
        """The function knows each prompt by its place, so zeros stand in for those not given."""
        assert callable(self.metric)
        each = [some[0].new_zeros(()).expand(shape) for shape in self._shapes]
        for index, own in zip(indices, some, strict=True):
            each[index] = own
        logits = pad_sequence(each, True, torch.nan, padding_side="left")
        values = one_per_sequence(self.metric(logits), logits, "The metric")[list(indices)]
        return values.clone() if values.is_floating_point() else values.float()

    def slopes(self, parts: Sequence[MetricPart], indices: Sequence[int]) -> list[MetricPart]:
        """The gradient of the metric for each prompt's part."""
        with with_gradients():
            leaves = [part.clone().requires_grad_() for part in parts]
            values = self.values(leaves, indices)
            if not values.requires_grad:
                raise HeadwiseError("Attribution needs a metric that has a gradient.")
            return [slope.nan_to_num(0) for slope in gradients(values, leaves)]


def _logits(columns: Sequence[int]) -> Measure:
    tap = Tap(Point("logits"), columns=columns)
    return Measure([tap], lambda readings: Value(precise(readings[tap])))


def evaluate(
    lens: Lens, prompts: Prompts, metric: Metric, *, rows: Where = "output", progress: bool = True
) -> xr.DataArray:
    """The metric of each prompt as it stands, called as a sweep calls it."""
    given = lens.as_prompts(prompts)
    scorer = Scorer(lens, given, metric, rows)

    def work(indices: list[int]) -> Float[Tensor, " prompt"]:
        measure = scorer.of_batch(indices)
        reading = lens.stem().read(padded(lens, [given[i] for i in indices]), measure.reads)
        return measure.value({tap: reading[tap] for tap in measure.reads}).total

    return by_prompt(in_batches(lens, given, work, progress=progress), is_dataset(prompts))


def by_prompt(batches: Iterable[tuple[list[int], Tensor]], several: bool) -> xr.DataArray:
    """Each batch's values, in the prompts' own order along a first axis."""
    indices, values = zip(*((some, to_numpy(x)) for some, x in batches), strict=True)
    table = np.concatenate(values)[np.concatenate(indices).argsort()]
    found = xr.DataArray(table, {"prompt": range(len(table))}, ("prompt", "variant")[: table.ndim])
    return found if several else found.squeeze("prompt", drop=True)
