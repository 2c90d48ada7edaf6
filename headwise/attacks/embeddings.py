"""Eq. 7's offset on one span's embeddings, as something to optimise."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move
from headwise.core.taps import precise
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Offset

Delta = Float[Tensor, "span d_model"]


class EmbeddingOffset:
    """In units of the root mean square of the span's embeddings."""

    norm, lr = "l2", 0.05

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        spans = zip(objective.trunks, objective.prompts, objective.columns, strict=True)
        embeddings = [trunk.embeddings(prompt)[columns] for trunk, prompt, columns in spans]
        self.unit = precise(torch.cat(embeddings)).square().mean().sqrt().cpu()
        present = {
            next((offset for offset in prompt.offsets if offset.span == objective.span), None)
            for prompt in objective.prompts
        }
        if len(present) > 1:
            raise HeadwiseError("Prompts that share an offset must all start with the same one.")
        earlier = present.pop()
        zeros = torch.zeros(embeddings[0].shape, dtype=self.unit.dtype)
        self.start = zeros if earlier is None else earlier.values.to(zeros) / self.unit

    def default_budget(self, norm: str) -> float:
        return 0.5

    def l2(self, delta: Delta) -> Float[Tensor, ""]:
        return delta.square().mean().sqrt()

    def valid(self, delta: Delta) -> Delta:
        return delta

    def measured(self, delta: Delta, norm: str, budget: float) -> tuple[Move, Delta]:
        offset = Offset(self.objective.span, delta * self.unit)
        loss, gradient = self.objective.with_gradient(offset)
        move = Move(offset, loss, {"relative_norm": float(self.l2(delta))})
        return move, gradient.to(delta) * self.unit
