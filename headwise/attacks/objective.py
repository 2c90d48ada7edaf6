"""A loss averaged over the prompts that share one suffix or one offset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.evidence import Numbers, fingerprint
from headwise.core.lens import Lens, Promptable
from headwise.core.model.vision.base import Seen
from headwise.core.passes.losses import Loss, require_finite, require_loss
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.core.prompting.given_ids import is_dataset
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt
from headwise.records.run import Change


class Scored(NamedTuple):
    loss: float
    parts: list[float]
    """Of a summed loss, before their weights."""
    fingerprint: list[float]
    caches: list[PrefixCache]

    @property
    def numbers(self) -> Numbers:
        return {"the loss": [self.loss, *self.parts], "a log-probability": self.fingerprint}


class Objective:
    def __init__(
        self, lens: Lens, prompts: Promptable | Sequence[Promptable], loss: Loss, span: str
    ) -> None:
        require_loss(loss)
        if not isinstance(span, str):
            raise HeadwiseError(
                f"span must be a span's name, not {span!r}. Name it in lens.prompt."
            )
        self.lens, self.loss, self.span = lens, loss, span
        self.several = is_dataset(prompts)
        self.adopt(lens.as_prompts(prompts))

    def adopt(self, prompts: list[Prompt]) -> None:
        self.prompts, lens, loss, span = prompts, self.lens, self.loss, self.span
        self.columns = [prompt.positions(span) for prompt in self.prompts]
        if len(lengths := {len(columns) for columns in self.columns}) > 1:
            raise HeadwiseError(
                f"The prompts cannot share the span {span!r}: its lengths are {sorted(lengths)}."
            )
        for prompt in self.prompts:
            loss.measure(lens.cfg, prompt)  # refuses, before any step, one that it does not fit
        self.caches = [NO_CACHE for _ in self.prompts]

    def scored(self, change: Change, lens: Lens, *, evidence: bool = False) -> Scored:
        """With each prompt alone and unshared: the loss that is reported."""
        taps = [fingerprint(self.prompts[0].output_rows)] if evidence else []
        readings = [
            lens.using(cache).read(
                change.applied_to(prompt), [self.loss, *taps[index:]], fresh=True
            )
            for index, (prompt, cache) in enumerate(zip(self.prompts, self.caches, strict=True))
        ]
        values = [reading[self.loss] for reading in readings]
        total, *parts = np.mean(
            [[x.item() for x in (v.total, *v.parts)] for v in values], 0
        ).tolist()
        sampled = readings[0][taps[0]] if taps else []
        return Scored(total, parts, sampled, [reading.cache for reading in readings])

    def with_gradient(
        self, change: Change, pictures: Seen | None = None, depth: int = 0
    ) -> tuple[float, Float[Tensor, "span d_model"]]:
        """The loss, and its gradient for the span's embeddings, and for `depth` of `image_out`."""
        losses, found = [], []
        for index, prompt in enumerate(map(change.applied_to, self.prompts)):
            points = [Point("embed"), *(Point("image_out", layer) for layer in range(depth))]
            span = [Tap(point, columns=self.columns[index]) for point in points]
            view = self.lens.using(self.caches[index])
            reading = view.read(prompt, span, grad_of=self.loss, pictures=pictures)
            self.caches[index] = reading.cache
            losses.append(reading[self.loss].total.item())
            found.append(torch.cat([reading.grad[t][0].to(self.lens.cfg.device) for t in span], -1))
        gradient = torch.stack(found).mean(0)
        require_finite(gradient, f"The gradient of {self.loss!r}")
        return sum(losses) / len(losses), gradient

    def of_candidates(
        self, change: Change, candidates: Int[Tensor, "candidate span"]
    ) -> Float[Tensor, " candidate"]:
        """The loss with each candidate's ids in the span, in place of those of `change`."""
        losses = []
        for index, prompt in enumerate(map(change.applied_to, self.prompts)):
            variants = prompt.ids.repeat(len(candidates), 1)
            variants[:, self.columns[index]] = candidates
            losses.append(self.lens.using(self.caches[index]).score(prompt, variants, self.loss))
        return torch.stack(losses).mean(0)
