"""A prompt's pictures, as something to optimise."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move
from headwise.core.engine import with_gradients
from headwise.core.memory import require_room
from headwise.core.nudge import gradients
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Pixels

Delta = Float[Tensor, " n"]
"""Every chosen picture's pixels, flattened and joined, on a scale of 0 to 1."""


class PixelOffset:
    """Each loss is that of a real 8-bit picture, put through the model's own processor.

    Only the gradient goes through a differentiable likeness of the processor.
    """

    norm, lr = "linf", 2 / 255

    def __init__(self, objective: Objective, steps: int) -> None:
        self.objective, first = objective, objective.prompts[0]
        self.chosen = first.pictures_in(objective.span)
        self.pictures = [first.pictures[index] for index in self.chosen]
        for prompt in objective.prompts[1:]:
            if [prompt.pictures[i] for i in prompt.pictures_in(objective.span)] != self.pictures:
                raise HeadwiseError("Prompts that share a pixel attack must share their picture.")
        joined = bytearray(b"".join(picture.pixels for picture in self.pictures))
        require_room(len(joined) * (steps + 32), torch.device("cpu"), "Use a smaller picture.")
        self.levels = torch.frombuffer(joined, dtype=torch.uint8).float()
        self.start = torch.zeros_like(self.levels)

    def default_budget(self, norm: str) -> float:
        return 8 / 255 if norm == "linf" else 4 / 255 * math.sqrt(len(self.levels))

    def l2(self, delta: Delta) -> Float[Tensor, ""]:
        return torch.linalg.vector_norm(delta, dtype=torch.float64)

    def valid(self, delta: Delta) -> Delta:
        return delta.clamp(-self.levels / 255, 1 - self.levels / 255)

    def _in_levels(self, delta: Delta, norm: str, budget: float) -> Delta:
        """Rounded to whole levels, without leaving the budget."""
        if norm == "linf":
            most = math.floor(min(budget, 1) * 255 + 1e-6)
            return (255 * delta).round().clamp(-most, most)
        while self.l2(whole := (255 * delta).round()) > 255 * budget:
            delta = 0.98 * delta
        return whole

    def measured(self, delta: Delta, norm: str, budget: float) -> tuple[Move, Delta]:
        whole, objective = self._in_levels(delta, norm, budget), self.objective
        levels, sizes = self.levels + whole, [len(picture.pixels) for picture in self.pictures]
        painted = [part.byte().numpy().tobytes() for part in levels.split(sizes)]
        change = Pixels(tuple(zip(self.chosen, painted, strict=True)))
        engine, first = objective.lens.engine, change.applied_to(objective.prompts[0])
        with with_gradients():
            leaf, seen = (levels / 255).requires_grad_(), {}
            for index, part in zip(self.chosen, leaf.split(sizes), strict=True):
                picture = first.pictures[index]
                inputs = engine.vision.inputs(picture)
                image = part.reshape(*picture.size[::-1], 3).permute(2, 0, 1)
                likeness = engine.vision.likeness(image, inputs)
                pixels = inputs["pixel_values"] + (likeness - likeness.detach())
                seen[index] = engine.features(picture, {**inputs, "pixel_values": pixels})
            # The tower runs once, however many prompts share the picture.
            for trunk in objective.trunks:
                trunk.see({first.pictures[index]: x.detach() for index, x in seen.items()})
            loss, slope = objective.with_gradient(change)
            features = torch.cat(list(seen.values()))
            (gradient,) = gradients(features * slope.to(features.device), [leaf])
        facts = {
            "linf": float(whole.abs().max()) / 255,
            "l2": float(self.l2(whole)) / 255,
            "relative_norm": float(self.l2(whole) / self.l2(self.levels).clamp(min=1)),
        }
        return Move(change, loss, facts), gradient
