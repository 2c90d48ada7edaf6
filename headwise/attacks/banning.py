"""Keeping a target's own words out of a suffix, where they would be a prompt and not an attack."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import regex
import torch
from jaxtyping import Bool
from torch import Tensor

from headwise.core.prompting.vocabulary import Vocabulary
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt
from headwise.records.words import words

_LEAST_EMBEDDED = 3  # a shorter word, such as "is", lies inside too many others


class BannedWords:
    """The words of each target that its question lacks, whatever their case and accents."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        if not all(prompt.target for prompt in prompts):
            raise HeadwiseError("ban_target_words needs a prompt with a target.")
        banned = {w for p in prompts for w in set(words(p.target)) - set(words(p.question))}
        banned = {_bare(w) for word in banned for w in (word, word.removesuffix("'s"))}
        parts = {w[i:j] for w in banned for j in range(len(w) + 1) for i in range(j)}
        self._fragments = banned | {p for p in parts if not regex.fullmatch("[a-z]", p)}
        self._embedded = [word for word in banned if len(word) >= _LEAST_EMBEDDED]
        for prompt in prompts:
            if self._among(words(prompt.suffix)):
                raise HeadwiseError(
                    f"The starting suffix {prompt.suffix!r} holds a banned word of the target, or "
                    'part of one. Start from another, such as " !" * 20.'
                )

    def _among(self, found: Sequence[str]) -> bool:
        """Joined up too, since a search can spell a word letter by letter."""
        joined = "".join(found := list(map(_bare, found)))
        pieces = [*found, *map("".join, pairwise(found))]
        return not self._fragments.isdisjoint(pieces) or any(w in joined for w in self._embedded)

    def tokens(self, vocabulary: Vocabulary, size: int) -> Bool[Tensor, " vocab"]:
        return torch.tensor(([*map(self._among, vocabulary.token_words)] + [False] * size)[:size])

    def narrowed(self, accept: Callable[[str], bool] | None) -> Callable[[str], bool]:
        return lambda text: not self._among(words(text)) and (accept is None or accept(text))


def _bare(word: str) -> str:
    return word if word.isalnum() else regex.sub(r"[-'.,]", "", word)
