"""Prompts that come as token ids, alone or as a whole dataset."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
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


def members(dataset: Any, tokenizer: Any) -> Iterable[Any]:
    """A tokenizer's output loses its padding. Bare ids that seem to have some are refused."""
    if isinstance(dataset, Mapping):
        if "input_ids" not in dataset or "attention_mask" not in dataset:
            raise HeadwiseError("A dict of prompts needs input_ids and attention_mask.")
        if is_ids(dataset["input_ids"]):
            return members({name: [x] for name, x in dataset.items()}, tokenizer)
        pairs = zip(dataset["input_ids"], dataset["attention_mask"], strict=True)
        return (torch.as_tensor(ids)[torch.as_tensor(mask).bool()] for ids, mask in pairs)
    if getattr(dataset, "ndim", 1) > 1:
        if not (isinstance(dataset, Tensor | np.ndarray) and dataset.ndim == 2):
            raise HeadwiseError(
                "Give prompts as a list, one column of a table, or [prompt, pos] ids."
            )
        _require_unpadded(torch.as_tensor(dataset), tokenizer)
        return dataset
    rows = list(dataset)
    if all(isinstance(x, list) and is_ids(x) for x in rows) and len(set(map(len, rows))) == 1:
        _require_unpadded(torch.tensor(rows), tokenizer)
    return rows


def _require_unpadded(ids: Int[Tensor, "prompt pos"], tokenizer: Any) -> None:
    """A start or end token in every row is no padding. People pad with the end token too."""
    if tokenizer is None or ids.shape[1] < 2:
        return
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    padding = ids == (-1 if pad is None else pad)
    for end, inner in (padding[:, :2].T, padding[:, [-1, -2]].T):
        if (end.any() and not end.all()) or (end & inner).any():
            raise HeadwiseError(
                "These ids seem to be padded, and padding would be read as text. Give the "
                "tokenizer's whole output, with its attention_mask. If every id is real, give a "
                "list of tensors: list(torch.as_tensor(ids))."
            )
