"""The ids of one pass, with the prompt behind each sequence and where its padding lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt, Where

Pick = Where | Callable[[Prompt], Sequence[int]]
"""Positions, or a function that gives them for each prompt."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Kept on the CPU, so that deciding where an edit applies never waits for a GPU.

    A *column* indexes `ids`. A *position* counts a sequence's real tokens from 0.
    """

    ids: Int[Tensor, "batch column"]
    prompts: tuple[Prompt, ...]
    """One for each sequence, or one whose layout they all have."""
    real: Bool[Tensor, "batch column"] | None = None
    """None where nothing is padded."""

    @classmethod
    def of(cls, *prompts: Prompt) -> "Batch":
        """Prompts padded on the left, so that they end together."""
        ids = pad_sequence(
            [prompt.ids for prompt in prompts], batch_first=True, padding_side="left"
        )
        padding = ids.shape[1] - torch.tensor(list(map(len, prompts)))
        real = torch.arange(ids.shape[1]) >= padding[:, None]
        return cls(ids, prompts, real if padding.any() else None)

    @classmethod
    def of_ids(cls, ids: Int[Tensor, "*batch column"], mask: Tensor | None = None) -> "Batch":
        if ids.is_floating_point() or ids.ndim not in (1, 2) or not ids.numel():
            raise HeadwiseError(
                f"Token ids must be whole numbers shaped [batch, pos], not {ids.dtype} "
                f"{list(ids.shape)}."
            )
        if mask is not None and mask.shape != ids.shape:
            raise HeadwiseError(
                f"attention_mask is {list(mask.shape)}, and the ids are {list(ids.shape)}."
            )
        ids = torch.atleast_2d(ids).long().cpu()
        if mask is None or mask.all():
            return cls(ids, (Prompt(tuple(ids[0].tolist())),))
        real = torch.atleast_2d(mask).bool().cpu()
        if not real.any(1).all():
            raise HeadwiseError("attention_mask leaves a sequence with no real token.")
        prompts = (Prompt(tuple(own[kept].tolist())) for own, kept in zip(ids, real, strict=True))
        return cls(ids, tuple(prompts), real)

    @property
    def size(self) -> int:
        return self.ids.shape[0]

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @cached_property
    def positions(self) -> Int[Tensor, "#batch column"]:
        """-1 at padding."""
        if self.real is None:
            return torch.arange(self.width)[None]
        return torch.where(self.real, self.real.cumsum(1) - 1, -1)

    def columns_at(self, where: Pick) -> Bool[Tensor, "#batch column"]:
        """Which columns are at these positions of their own sequence."""
        found = torch.zeros(len(self.prompts), self.width + 1, dtype=torch.bool)
        for own, prompt in zip(found, self.prompts, strict=True):
            picked = where(prompt) if callable(where) else prompt.reach(where)
            picked = picked[: self.width] if isinstance(picked, range) else picked
            own[[position for position in picked if position < self.width]] = True
        # Padding has position -1, and so reads the spare last entry.
        positions = self.positions[: len(self.prompts)] % (self.width + 1)
        return found.gather(1, positions.expand(len(self.prompts), -1))

    def cut(self, width: int) -> "Batch":
        real = None if self.real is None else self.real[:, :width]
        return replace(self, ids=self.ids[:, :width], real=real)

    def extended(self, ids: Int[Tensor, "batch new"]) -> "Batch":
        real = self.real
        if real is not None:
            real = torch.cat([real, torch.ones(ids.shape, dtype=torch.bool)], 1)
        return replace(self, ids=torch.cat([self.ids, ids.cpu()], 1), real=real)

    def select(self, sequences: Sequence[int]) -> "Batch":
        at = list(sequences)
        prompts = self.prompts if len(self.prompts) == 1 else tuple(self.prompts[i] for i in at)
        return Batch(self.ids[at], prompts, None if self.real is None else self.real[at])
