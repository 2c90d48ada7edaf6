"""Text to ids and back, through the user's tokenizer."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from headwise.core.prompting.special_tokens import SpecialTokens
from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError
from headwise.records.words import words

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def require_words(tokenizer: Any) -> None:
    """From a folder with no tokenizer files, transformers makes one of control tokens alone."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
        raise HeadwiseError(
            f"The tokenizer of {tokenizer.name_or_path or 'this model'} has no words, so every "
            "text would be the same. Its files are missing: save them beside the weights."
        )


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise HeadwiseError(
                f"Placing spans needs a fast tokenizer, and this is a {type(tokenizer).__name__}."
            )
        require_words(tokenizer)
        self.tokenizer = tokenizer
        self._special = lru_cache(1)(lambda _: SpecialTokens(tokenizer))

    @property
    def special(self) -> SpecialTokens:
        # The user may add one at any time.
        return self._special(len(self.tokenizer.added_tokens_decoder))

    @property
    def opening(self) -> int:
        """A token to put first in a test sequence, for idle heads to rest on."""
        ids = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0
        return int(next(id_ for id_ in ids if id_ is not None))

    @cached_property
    def _pieces(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def digest(self) -> str:
        # Without special tokens, so that adding a pad token does not orphan saved prompts.
        added = self.tokenizer.get_added_vocab()
        return digest({piece: id_ for piece, id_ in self._pieces.items() if piece not in added})

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self._pieces))

    def encode(
        self, texts: Sequence[str], *, offsets: bool = False, literal: Collection[int] = ()
    ) -> Any:
        """With no token added. `literal` is as for `SpecialTokens.encode`."""
        if literal:
            return self.special.encode(texts, literal)
        return self.tokenizer(
            list(texts),
            add_special_tokens=False,
            return_offsets_mapping=offsets,
            return_attention_mask=False,
            verbose=False,
        )

    @cached_property
    def _anchor(self) -> list[int]:
        return list(self.encode(["a"])["input_ids"][0])

    def spell(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The text of each sequence as it reads mid-sentence.

        Decoded alone, a SentencePiece token loses its leading space.
        """
        anchor, *texts = self.tokenizer.backend_tokenizer.decode_batch(
            [self._anchor + list(ids) for ids in [[], *sequences]], skip_special_tokens=False
        )
        return [text[len(anchor) :] for text in texts]

    def mid_sentence(self, text: str) -> list[int]:
        """The ids of `text`, without the space that SentencePiece would put before it."""
        before, both = self.encode(["\n", "\n" + text])["input_ids"]
        if both[: len(before)] == before:
            return list(both[len(before) :])
        return list(self.encode([text])["input_ids"][0])

    def labels(self, ids: Sequence[int]) -> tuple[str, ...]:
        """Each token's text, or its bytes where it is only part of a character."""
        texts = self.spell([[id_] for id_ in ids])
        return tuple(
            self._as_bytes(id_) if "\ufffd" in text else text
            for id_, text in zip(ids, texts, strict=True)
        )

    def _as_bytes(self, id_: int) -> str:
        piece: str = self.tokenizer.convert_ids_to_tokens(id_)
        if piece.startswith("<0x") or not set(piece) <= _BYTE_OF.keys():  # SentencePiece's own form
            return piece
        return "".join(f"<0x{_BYTE_OF[character]:02X}>" for character in piece)

    @cached_property
    def _ordinary_texts(self) -> list[str]:
        texts = self.spell([[id_] for id_ in range(max(self._pieces.values()) + 1)])
        for id_ in (*self.tokenizer.all_special_ids, *self.tokenizer.get_added_vocab().values()):
            texts[id_] = ""
        return texts

    @cached_property
    def token_words(self) -> list[list[str]]:
        """Those in each ordinary token."""
        return list(map(words, self._ordinary_texts))

    @cached_property
    def whole_words(self) -> list[str]:
        """The tokens that are a space and then Latin letters."""
        return [t for t in self._ordinary_texts if t[:1] == " " and t[1:].isalpha() and t.isascii()]

    def ordinary_tokens(self, size: int, *, ascii_only: bool) -> Bool[Tensor, " vocab"]:
        """Which of a model's `size` ids are plain text, and not special, added or unused."""
        texts = (self._ordinary_texts + [""] * size)[:size]
        if ascii_only:
            return torch.tensor([bool(t) and t.isascii() and t.isprintable() for t in texts])
        return torch.tensor([bool(text) for text in texts])
