"""Eq. 7's offset on one span's embeddings, as something to optimise."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.prefix_cache import PrefixCache
from headwise.core.passes.taps import precise
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Offset
from headwise.records.run import Change

Delta = Float[Tensor, "span d_model"]


class EmbeddingOffset:
    """In units of the root mean square of the span's embeddings."""

    norm, lr = "l2", 0.05

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        embeddings = [_embeddings(objective, index) for index in range(len(objective.prompts))]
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

    def move(self, delta: Delta, norm: str, budget: float) -> Move:
        offset = Offset(self.objective.span, delta * self.unit)
        return Move(offset, facts={"relative_norm": float(self.l2(delta))})

    def gradient(self, change: Change) -> Delta:
        return self.objective.with_gradient(change)[1].to(self.unit) * self.unit


@with_gradients(False)
def _embeddings(objective: Objective, index: int) -> Delta:
    """Those of the span's tokens and pictures, without offsets or edits."""
    lens, prompt = objective.lens, objective.prompts[index]
    found: Tensor = lens.with_model(lambda: lens.cfg.embed(prompt.ids.to(lens.cfg.device)))
    seen = {picture: lens.features(picture) for picture in prompt.pictures}
    objective.caches[index] = PrefixCache(prompt, None, seen)  # or the tower would run again
    for number, picture in enumerate(prompt.pictures):
        found[prompt.picture_positions(number)] = seen[picture].to(found)
    return found[objective.columns[index]]
