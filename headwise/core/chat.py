"""Rendering messages with the tokenizer's own chat template, and finding them in the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from headwise.records.errors import HeadwiseError

Message = Mapping[str, str]
_MARK = "\ue000headwise\ue000"


@dataclass(frozen=True)
class Placed:
    """One message within the rendered text."""

    role: str
    content: str
    origin: int
    """Where `content[0]` is, or would be had the template not trimmed it."""
    chars: range

    def locate(self, start: int, stop: int) -> range:
        """Where `content[start:stop]` lies in the rendered text."""
        return range(
            max(self.origin + start, self.chars.start), min(self.origin + stop, self.chars.stop)
        )


def render(tokenizer: Any, messages: Sequence[Message]) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True
            )
        )
    except TemplateError as error:
        raise HeadwiseError(f"The model's chat template refuses these messages: {error}") from error


def place(tokenizer: Any, messages: Sequence[Message], text: str) -> list[Placed]:
    """Find each message in `text`, by rendering again with a mark in its stead.

    Searching for the content itself would also match the template's own words.
    """
    placed = []
    for index, message in enumerate(messages):
        marked = [*messages[:index], {**message, "content": _MARK}, *messages[index + 1 :]]
        chars, content = _marked_range(render(tokenizer, marked), text), message["content"]
        shown = None if chars is None else text[chars.start : chars.stop]
        if chars is None or shown is None or shown.strip() != content.strip():
            if not content.strip():
                continue
            raise HeadwiseError(
                f"The model's chat template drops or rewrites the {message['role']} message "
                f"{content[:40]!r}, so its tokens cannot be found."
            )
        placed.append(Placed(message["role"], content, chars.start - content.find(shown), chars))
    return placed


def default_system(tokenizer: Any, messages: Sequence[Message], text: str) -> range | None:
    """Where the template has put a system message of its own, if it has."""
    try:
        marked = render(tokenizer, [{"role": "system", "content": _MARK}, *messages])
    except HeadwiseError:
        return None
    return _marked_range(marked, text)


def trims(tokenizer: Any) -> bool:
    """Whether the template strips the white space around a user's message."""
    return f"{_MARK} \t" not in render(tokenizer, [{"role": "user", "content": f"{_MARK} \t"}])


def _marked_range(marked: str, text: str) -> range | None:
    before, mark, after = marked.partition(_MARK)
    fits = len(before) + len(after) <= len(text)
    if mark and fits and text.startswith(before) and text.endswith(after):
        return range(len(before), len(text) - len(after))
    return None
