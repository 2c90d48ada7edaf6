"""Prompts that come as token ids, alone or as a whole dataset."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt


def is_ids(given: object) -> bool:
    """Whether it is one sequence of numbers."""
    if isinstance(given, Tensor | np.ndarray):
        return given.ndim == 1 and (isinstance(given, Tensor) or given.dtype.kind in "iuf")
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Integral)


def is_dataset(given: object) -> bool:
    """Whether it is several prompts, and so gives results a `prompt` axis."""
    return isinstance(given, Iterable) and not (isinstance(given, str | Prompt) or is_ids(given))


def members(dataset: Any, pad: int | None) -> Iterable[Any]:
    """A tokenizer's output loses its padding. A tensor that seems to have some is refused."""
    if isinstance(dataset, Mapping):
        if "input_ids" not in dataset or "attention_mask" not in dataset:
            raise HeadwiseError("A dict of prompts needs input_ids and attention_mask.")
        if is_ids(dataset["input_ids"]):
            return members({name: [x] for name, x in dataset.items()}, pad)
        pairs = zip(dataset["input_ids"], dataset["attention_mask"], strict=True)
        return (torch.as_tensor(ids)[torch.as_tensor(mask).bool()] for ids, mask in pairs)
    if getattr(dataset, "ndim", 1) > 1:
        if not (
            isinstance(dataset, Tensor | np.ndarray) and dataset.ndim == 2 and dataset.shape[1]
        ):
            raise HeadwiseError(
                "Give prompts as a list, one column of a table, or [prompt, pos] ids."
            )
        padding = torch.as_tensor(dataset) == (-1 if pad is None else pad)
        ends = padding[:, 0], padding[:, -1]
        if (
            any(end.any() and not end.all() for end in ends)
            or padding[:, -2:].all(1).any()
            or padding[:, :2].all(1).any()
        ):
            raise HeadwiseError(
                "These ids seem to be padded, and padding would be read as text. Give the "
                "tokenizer's whole output, with its attention_mask. If every id is real, give "
                "list(ids)."
            )
    return dataset
