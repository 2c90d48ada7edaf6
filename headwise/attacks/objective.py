"""A loss averaged over the prompts that share one suffix or one offset."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.engine import with_gradients
from headwise.core.lens import Lens, Promptable
from headwise.core.loss import Loss, require_finite, require_loss
from headwise.core.nudge import Nudge, gradients
from headwise.core.points import Point
from headwise.core.trunk import Trunk
from headwise.records.errors import HeadwiseError
from headwise.records.run import Change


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
        self.several = isinstance(prompts, list | tuple)
        self.prompts = lens.as_prompts(prompts)
        self.columns = [prompt.positions(span) for prompt in self.prompts]
        if len(lengths := {len(columns) for columns in self.columns}) > 1:
            raise HeadwiseError(
                f"The prompts cannot share the span {span!r}: its lengths are {sorted(lengths)}."
            )
        self.measures = [loss.measure(lens.cfg, prompt) for prompt in self.prompts]
        self.trunks = [Trunk(lens.engine, span) for _ in self.prompts]

    def with_gradient(self, change: Change) -> tuple[float, Float[Tensor, "span d_model"]]:
        """The loss, and its gradient for the span's embeddings."""
        losses, found = [], []
        for index, (trunk, measure) in enumerate(zip(self.trunks, self.measures, strict=True)):
            prompt = change.applied_to(self.prompts[index])
            nudge = Nudge(Point("embed"), self.columns[index])
            with with_gradients():
                loss = measure.value(trunk.run(prompt, measure.reads, nudges=[nudge.tap])).total
                require_finite(loss, f"The loss {self.loss!r}")
                found.append(gradients(loss, [nudge.zero])[0][0])
            losses.append(loss.item())
        gradient = torch.stack(found).mean(0)
        require_finite(gradient, f"The gradient of {self.loss!r}")
        return sum(losses) / len(losses), gradient

    def of_candidates(
        self, change: Change, candidates: Int[Tensor, "candidate span"]
    ) -> Float[Tensor, " candidate"]:
        """The loss with each candidate's ids in the span, in place of those of `change`."""
        losses = []
        for index, (trunk, measure) in enumerate(zip(self.trunks, self.measures, strict=True)):
            prompt = change.applied_to(self.prompts[index])
            variants = prompt.ids.repeat(len(candidates), 1)
            variants[:, self.columns[index]] = candidates
            losses.append(trunk.score(prompt, variants, measure))
        return torch.stack(losses).mean(0)
