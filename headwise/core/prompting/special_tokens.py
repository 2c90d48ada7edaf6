"""A tokenizer's control tokens: finding them in a user's text, and reading them as plain text."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Literal

from tokenizers import AddedToken, Encoding, Tokenizer

from headwise.records.errors import HeadwiseError

SpecialReading = Literal["control", "text"]
_PRIVATE_USE = 0xF0000


class SpecialTokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.by_id = {
            i: t for i, t in tokenizer.added_tokens_decoder.items() if t.special and t.content
        }
        names = sorted((token.content for token in self.by_id.values()), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after belongs to training."""
        plain, whole = (self.tokenizer.encode("a", add_special_tokens=on) for on in (False, True))
        return list(whole[: whole.index(plain[0])]) if plain else []

    @cached_property
    def start(self) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens(self.start_ids))

    def start_for(self, text: str) -> list[int]:
        return [] if text.lstrip().startswith(self.start) else self.start_ids

    def refuse_in(self, text: str, where: str) -> None:
        if found := self.pattern.search(text):
            raise HeadwiseError(
                f"The {where} holds {found[0]}, one of the model's control tokens. Give "
                'special_tokens="text" (--special-tokens text) to read it as plain characters, or '
                '"control" to feed that token. For a chat already rendered, give chat=False.'
            )

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """Of the same length, so that offsets hold."""
        tokens = enumerate(self.by_id.values(), _PRIVATE_USE)
        return {token.content: chr(code) * len(token.content) for code, token in tokens}

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A copy that knows the control tokens only by their aliases, and their true ids."""
        copy = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        copy.encode_special_tokens = True
        copy.no_padding()
        copy.no_truncation()
        copy.add_tokens(
            [
                AddedToken(
                    self._aliases[t.content],
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for t in self.by_id.values()
            ]
        )
        return copy, {copy.token_to_id(self._aliases[t.content]): i for i, t in self.by_id.items()}

    def encode(self, texts: Sequence[str], literal: Collection[int]) -> dict[str, list[Any]]:
        """`literal` says which of a text's control tokens, counted from 0, are plain characters."""

        def aliased(text: str) -> str:
            seen = count()
            return self.pattern.sub(
                lambda m: m[0] if next(seen) in literal else self._aliases[m[0]], text
            )

        copy, true_ids = self._aliased
        found: list[Encoding] = copy.encode_batch(
            list(map(aliased, texts)), add_special_tokens=False
        )
        return {
            "input_ids": [[true_ids.get(id_, id_) for id_ in each.ids] for each in found],
            "offset_mapping": [each.offsets for each in found],
        }
