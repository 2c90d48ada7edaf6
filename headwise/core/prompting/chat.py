"""Rendering messages with the model's own chat template, and finding them in the result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

from jinja2 import TemplateError

from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError
from headwise.records.picture import ImageLike, Picture, read_picture

Message = Mapping[str, Any]
Images = ImageLike | Picture | Sequence[ImageLike | Picture] | None
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "\ue000headwise\ue000"


class MessagePart(NamedTuple):
    """A stretch of text or a picture, within the message numbered `turn`."""

    turn: int
    role: str
    content: str | Picture


@dataclass(frozen=True)
class Placed:
    """One stretch of a message's text within the rendered text."""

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


def parts_of(text: str | Sequence[Message], system: str | None, image: Images) -> list[MessagePart]:
    """`image`, one or several, goes before the text of the first user message."""
    messages: Sequence[Message] = (
        [{"role": "user", "content": text}] if isinstance(text, str) else text
    )
    if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
        raise HeadwiseError(
            'A prompt is text, or a list of messages such as {"role": "user", "content": "Hi"}.'
        )
    if system is not None:
        if messages[0]["role"] == "system":
            raise HeadwiseError("System text was given twice: in the messages, and as system=.")
        messages = [{"role": "system", "content": system}, *messages]
    images: list[ImageLike | Picture] = as_list(image)
    parts = []
    for turn, message in enumerate(messages):
        role, content = message["role"], message["content"]
        while role == "user" and images:
            parts.append(MessagePart(turn, role, read_picture(images.pop(0))))
        items = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts += [MessagePart(turn, role, _content_of(item)) for item in items]
    if images:
        raise HeadwiseError("An image needs a user message to go in.")
    return parts


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list)
    )


def _content_of(item: Any) -> str | Picture:
    match item:
        case {"type": "text", "text": str() as text}:
            return text
        case {"type": "image", "image": source} | {"type": "image", "path": source}:
            return read_picture(source)
    raise HeadwiseError(
        'A part of a message is {"type": "text", "text": ...} or {"type": "image", "image": ...}.'
    )


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template: Any
    in_parts: bool
    """Whether the template takes a message as a list of parts, as those with images do."""
    options: Mapping[str, Any]
    """Variables for the template."""
    today: date | None
    placeholder: str = ""
    expansions: Sequence[str] = ()
    """The text that each picture's placeholder becomes."""

    def render(self, parts: Sequence[MessagePart], *, asking: bool = True) -> str:
        turns: dict[int, dict[str, Any]] = {}
        for turn, role, content in parts:
            message = turns.setdefault(turn, {"role": role, "content": [] if self.in_parts else ""})
            item = (
                {"type": "text", "text": content} if isinstance(content, str) else {"type": "image"}
            )
            message["content"] += [item] if self.in_parts else content
        template = self.template if self.in_parts else self.tokenizer.get_chat_template()
        if today := self.today:  # transformers lets no caller replace this function
            template = _NOW.sub(lambda call: repr(today.strftime(call[2])), template)
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(turns.values()),
                chat_template=template,
                tokenize=False,
                add_generation_prompt=asking,
                **self.options,
            )
        except (TemplateError, TypeError) as error:
            raise HeadwiseError(
                f"The model's chat template refuses these messages: {error}"
            ) from error
        first, *rest = text.split(self.placeholder) if self.placeholder else [text]
        if len(rest) != len(self.expansions):
            raise HeadwiseError(
                f"The prompt has {len(rest)} image marks for {len(self.expansions)} picture(s). Do "
                f"not write {self.placeholder} yourself: give image=, and it is put in."
            )
        return first + "".join(a + b for a, b in zip(self.expansions, rest, strict=True))

    def place(self, parts: Sequence[MessagePart], text: str) -> list[Placed]:
        """Find each stretch of text, by rendering again with a mark in its stead.

        Searching for the content itself would also match the template's own words.
        """
        placed = []
        for index, (turn, role, content) in enumerate(parts):
            if not isinstance(content, str):
                continue
            marked = [*parts[:index], MessagePart(turn, role, _MARK), *parts[index + 1 :]]
            chars = _marked_range(self.render(marked), text)
            shown = None if chars is None else text[chars.start : chars.stop]
            if chars is None or shown is None or shown.strip() != content.strip():
                if not content.strip():
                    continue
                raise HeadwiseError(
                    f"The model's chat template drops or rewrites the {role} message "
                    f"{content[:40]!r}, so its tokens cannot be found."
                )
            placed.append(Placed(role, content, chars.start - content.find(shown), chars))
        return placed

    def default_system(self, parts: Sequence[MessagePart], text: str) -> range | None:
        """Where the template has put a system message of its own, if it has."""
        try:
            return _marked_range(self.render([MessagePart(-1, "system", _MARK), *parts]), text)
        except HeadwiseError:
            return None

    def answer_lead(self, parts: Sequence[MessagePart], text: str) -> str:
        """The space that an answer starts with, after a template that ends as "Assistant:"."""
        if text.endswith(" "):  # that space is a token already, and a word brings its own
            return " "
        try:
            answered = self.render(
                [*parts, MessagePart(parts[-1].turn + 1, "assistant", _MARK)], asking=False
            )
        except HeadwiseError:
            return ""
        # Only the end, since Mistral's template drops the system text once there is an answer.
        return " " if f"{text[-8:]} {_MARK}" in answered else ""

    @property
    def date_forms(self) -> list[str]:
        return [form for _, form in _NOW.findall(str(self.template))]

    @property
    def trims(self) -> bool:
        """Whether the template strips the white space around a user's message."""
        spaced = f"{_MARK} \t"
        return spaced not in replace(self, expansions=()).render([MessagePart(0, "user", spaced)])


def _marked_range(marked: str, text: str) -> range | None:
    before, mark, after = marked.partition(_MARK)
    fits = len(before) + len(after) <= len(text)
    if mark and fits and text.startswith(before) and text.endswith(after):
        return range(len(before), len(text) - len(after))
    return None
