"""What a sweep measures: a loss, or the user's function of all the prompts' logits."""

from collections.abc import Callable, Sequence

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.losses import Loss, one_per_sequence, require_finite
from headwise.core.passes.memory import room_for_results
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Readings, Tap, precise
from headwise.probes.labelled import to_numpy
from headwise.records.arguments import is_several
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt, Where

Metric = Loss | Callable[[Float[Tensor, "prompt row vocab"]], Float[Tensor, " prompt"]]
MetricPart = Float[Tensor, "variant *row_vocab"]
"""One prompt's share of the work: its losses, or its logits."""

_LOGIT_BYTES = 1 << 30  # held at once for a function, which needs every prompt of a variant


class Scorer:
    def __init__(self, lens: Lens, prompts: Sequence[Prompt], metric: Metric, rows: Where) -> None:
        self.metric = metric
        self.most_variants = 1 << 30
        if isinstance(metric, Loss):
            if not (isinstance(rows, str) and rows == "output"):
                raise HeadwiseError(
                    "rows= is for a function of the logits. A loss has its own rows."
                )
            self._measures = [metric.measure(lens.cfg, prompt) for prompt in prompts]
            self.reads = [list(measure.reads) for measure in self._measures]
        elif callable(metric) and not isinstance(metric, type):
            columns = [prompt.positions(rows) for prompt in prompts]
            if len(counts := set(map(len, columns))) > 1 and not (
                isinstance(rows, str) and rows == "all"
            ):
                raise HeadwiseError(
                    f"The prompts have {sorted(counts)} of the rows {rows!r}, and a function "
                    'needs as many from each. Use rows=("output", 0), or give a loss.'
                )
            self.reads = [[Tap(Point("logits"), columns=own)] for own in columns]
            self._shapes = [(len(own), lens.cfg.d_vocab) for own in columns]
            self.most_variants = max(
                1,
                min(_LOGIT_BYTES, room_for_results(lens.cfg.device) // 4)
                // (4 * lens.cfg.d_vocab * sum(map(len, columns))),
            )
        else:
            raise HeadwiseError(f"{metric!r} is neither a loss nor a function of the logits.")

    def part(self, index: int, readings: Readings) -> MetricPart:
        if isinstance(self.metric, Loss):
            return self._measures[index].value(readings).total
        return precise(readings[self.reads[index][0]])

    def values(
        self, parts: Sequence[MetricPart], first: int = 0
    ) -> Float[Tensor, "variant prompt"]:
        """For the prompts from `first` on, as many as there are parts."""
        if isinstance(self.metric, Loss):
            found = torch.stack(list(parts), 1)
        else:
            found = torch.stack(
                [self._called(logits, first) for logits in zip(*parts, strict=True)]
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
        self, some: Sequence[Float[Tensor, "row vocab"]], first: int
    ) -> Float[Tensor, " prompt"]:
        """The function knows each prompt by its place, so zeros stand in for those not given."""
        assert callable(self.metric)
        given = slice(first, first + len(some))
        each = [some[0].new_zeros(()).expand(shape) for shape in self._shapes]
        each[given] = some
        logits = pad_sequence(each, True, torch.nan, padding_side="left")
        values = one_per_sequence(self.metric(logits), logits, "The metric")[given]
        return values.clone() if values.is_floating_point() else values.float()

    def slopes(self, parts: Sequence[MetricPart], first: int) -> list[MetricPart]:
        """The gradient of the metric for each prompt's part."""
        with with_gradients():
            leaves = [part.clone().requires_grad_() for part in parts]
            values = self.values(leaves, first)
            if not values.requires_grad:
                raise HeadwiseError("Attribution needs a metric that has a gradient.")
            return [slope.nan_to_num(0) for slope in gradients(values, leaves)]


def evaluate(
    lens: Lens,
    prompts: Promptable | Sequence[Promptable],
    metric: Metric,
    *,
    rows: Where = "output",
) -> xr.DataArray:
    """The metric of each prompt as it stands, called as a sweep calls it."""
    given = lens.as_prompts(prompts)
    scorer = Scorer(lens, given, metric, rows)
    parts = []
    for index, (prompt, taps) in enumerate(zip(given, scorer.reads, strict=True)):
        reading = lens.read(prompt, taps)
        parts.append(scorer.part(index, {tap: reading[tap] for tap in taps}))
    found = xr.DataArray(to_numpy(scorer.values(parts)[0]), coords={"prompt": range(len(given))})
    return found if is_several(prompts) else found.squeeze("prompt", drop=True)
