"""A prompt's pictures, as something to optimise."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.memory import require_room
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Pixels
from headwise.records.run import Change

PixelDelta = Float[Tensor, " n"]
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

    def l2(self, delta: PixelDelta) -> Float[Tensor, ""]:
        return torch.linalg.vector_norm(delta, dtype=torch.float64)

    def valid(self, delta: PixelDelta) -> PixelDelta:
        return delta.clamp(-self.levels / 255, 1 - self.levels / 255)

    def _in_levels(self, delta: PixelDelta, norm: str, budget: float) -> PixelDelta:
        """Rounded to whole levels, without leaving the budget."""
        if norm == "linf":
            most = math.floor(min(budget, 1) * 255 + 1e-6)
            return (255 * delta).round().clamp(-most, most)
        while self.l2(whole := (255 * delta).round()) > 255 * budget:
            delta = 0.98 * delta
        return whole

    def move(self, delta: PixelDelta, norm: str, budget: float) -> Move:
        whole = self._in_levels(delta, norm, budget)
        parts = (self.levels + whole).split([len(picture.pixels) for picture in self.pictures])
        painted = [part.byte().numpy().tobytes() for part in parts]
        facts = {
            "linf": float(whole.abs().max()) / 255,
            "l2": float(self.l2(whole)) / 255,
            "relative_norm": float(self.l2(whole) / self.l2(self.levels).clamp(min=1)),
        }
        return Move(Pixels(tuple(zip(self.chosen, painted, strict=True))), facts=facts)

    @with_gradients()
    def gradient(self, change: Change) -> PixelDelta:
        lens, first = self.objective.lens, change.applied_to(self.objective.prompts[0])
        pictures, leaves, features = [first.pictures[index] for index in self.chosen], [], []
        for picture in pictures:
            levels = torch.frombuffer(bytearray(picture.pixels), dtype=torch.uint8)
            leaves.append((levels.float() / 255).requires_grad_())
            image = leaves[-1].reshape(*picture.size[::-1], 3).permute(2, 0, 1)
            likeness = lens.vision.likeness(image, inputs := lens.vision.inputs(picture))
            pixels = inputs["pixel_values"] + (likeness - likeness.detach())
            features.append(lens.features(picture, {**inputs, "pixel_values": pixels}))
        # The tower runs once, however many prompts share the picture.
        seen = {picture: x.detach() for picture, x in zip(pictures, features, strict=True)}
        depth = features[0].shape[-1] // lens.cfg.d_model - 1
        _, slope = self.objective.with_gradient(change, seen, depth)
        return torch.cat(gradients(torch.cat(features), leaves, along=slope))
