"""The ids of one pass, with the prompt behind each row and where its padding lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt


@dataclass(frozen=True, eq=False)
class Batch:
    """Kept on the CPU, so that deciding where an edit applies never waits for a GPU.

    A *column* indexes `ids`. A *position* counts a row's real tokens from 0.
    """

    ids: Int[Tensor, "batch column"]
    prompts: tuple[Prompt, ...]
    """One for each row, or one whose layout every row has."""
    real: Bool[Tensor, "batch column"] | None = None
    """None where nothing is padded."""

    @classmethod
    def of(cls, *prompts: Prompt) -> "Batch":
        """Prompts padded on the left, so that they end together."""
        rows = [prompt.ids for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        padding = ids.shape[1] - torch.tensor([len(row) for row in rows])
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
            raise HeadwiseError("attention_mask leaves a row with no real token.")
        rows = [Prompt(tuple(row[kept].tolist())) for row, kept in zip(ids, real, strict=True)]
        return cls(ids, tuple(rows), real)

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

    def columns_at(self, pick: Callable[[Prompt], Sequence[int]]) -> Bool[Tensor, "#batch column"]:
        """Which columns are at the positions that `pick` gives for their row's prompt."""
        positions = self.positions[: len(self.prompts)].expand(len(self.prompts), -1)
        return torch.stack(
            [
                torch.isin(row, torch.tensor(pick(prompt), dtype=torch.long))
                for prompt, row in zip(self.prompts, positions, strict=True)
            ]
        )

    def cut(self, width: int) -> "Batch":
        real = None if self.real is None else self.real[:, :width]
        return replace(self, ids=self.ids[:, :width], real=real)

    def extended(self, ids: Int[Tensor, "batch new"]) -> "Batch":
        real = self.real
        if real is not None:
            real = torch.cat([real, torch.ones(ids.shape, dtype=torch.bool)], 1)
        return replace(self, ids=torch.cat([self.ids, ids.cpu()], 1), real=real)

    def select(self, rows: Sequence[int]) -> "Batch":
        rows = list(rows)
        prompts = self.prompts if len(self.prompts) == 1 else tuple(self.prompts[i] for i in rows)
        return Batch(self.ids[rows], prompts, None if self.real is None else self.real[rows])
