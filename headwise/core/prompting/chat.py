"""Rendering messages with the model's own chat template, and finding them in the result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError
from headwise.records.picture import ImageLike, Picture, read_picture

Message = Mapping[str, Any]
Images = ImageLike | Picture | Sequence[ImageLike | Picture] | None
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK, _OWN_MARK = "\ue000headwise\ue000", "\ue001"


class MessagePart(NamedTuple):
    """A stretch of text or a picture, within the message numbered `turn`."""

    turn: int
    role: str
    content: str | Picture | None
    """None for a message with no content, such as a call of a tool."""
    extras: Mapping[str, Any] = {}
    """The message's other entries, for the template."""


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
        role, content = message["role"], message.get("content")
        items = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
        contents: list[str | Picture | None] = []
        while role == "user" and images:
            contents.append(read_picture(images.pop(0)))
        contents += map(_content_of, items)
        extras = {key: x for key, x in message.items() if key != "content" or not contents}
        parts += [MessagePart(turn, role, each, extras) for each in contents or [None]]
    if images:
        raise HeadwiseError("An image needs a user message to go in.")
    return parts


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | None)
        and ("content" in message or "tool_calls" in message)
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
    literal_marks: bool = False
    """Whether a placeholder in a message's own text is plain characters."""

    def render(self, parts: Sequence[MessagePart], *, asking: bool = True) -> str:
        """With `asking`, up to where the model's answer begins or goes on."""
        turns: dict[int, dict[str, Any]] = {}
        for turn, role, content, extras in parts:
            message = turns.setdefault(turn, {"role": role, **extras})
            if content is None:
                continue
            if self.literal_marks and self.placeholder and isinstance(content, str):
                content = content.replace(self.placeholder, _OWN_MARK)
            message.setdefault("content", [] if self.in_parts else "")
            item = (
                {"type": "text", "text": content} if isinstance(content, str) else {"type": "image"}
            )
            message["content"] += [item] if self.in_parts else content
        template, going_on = self.template, asking and parts[-1].role == "assistant"
        if not self.in_parts:
            template = self.tokenizer.get_chat_template(tools=self.options.get("tools"))
        if today := self.today:  # transformers lets no caller replace this function
            template = _NOW.sub(lambda call: repr(today.strftime(call[2])), template)
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(turns.values()),
                chat_template=template,
                tokenize=False,
                add_generation_prompt=asking and not going_on,
                continue_final_message=going_on,
                **self.options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise HeadwiseError(
                f"The model's chat template refuses these messages: {error}"
            ) from error
        first, *rest = text.split(self.placeholder) if self.placeholder else [text]
        if self.literal_marks:
            first, *rest = (each.replace(_OWN_MARK, self.placeholder) for each in (first, *rest))
        if len(rest) != len(self.expansions):
            raise HeadwiseError(
                f"The prompt has {len(rest)} image marks for {len(self.expansions)} picture(s). Do "
                f"not write {self.placeholder} yourself: give image=, and it is put in."
            )
        return first + "".join(a + b for a, b in zip(self.expansions, rest, strict=True))

    def place(self, parts: Sequence[MessagePart], text: str) -> dict[int, Placed]:
        """Find each stretch of text, by its index, by rendering again with a mark in its stead.

        Searching for the content itself would also match the template's own words.
        """
        placed = {}
        for index, part in enumerate(parts):
            if not isinstance(content := part.content, str):
                continue
            marked = self.render(
                [*parts[:index], part._replace(content=_MARK), *parts[index + 1 :]]
            )
            chars = _differing(marked, text) if marked.count(_MARK) == 1 else None
            shown = "" if chars is None else text[chars.start : chars.stop]
            if chars is not None and shown.strip() == content.strip():
                placed[index] = Placed(part.role, content, chars.start - content.find(shown), chars)
            elif chars:  # the template has rewritten it, as by cutting an earlier answer's thoughts
                placed[index] = _what_is_left(part.role, content, shown, chars.start)
            elif content.strip() and (part.role in ("system", "user") or marked.count(_MARK) > 1):
                raise HeadwiseError(
                    f"The model's chat template drops or repeats the {part.role} message "
                    f"{content[:40]!r}, so its tokens cannot be found."
                )
        return placed

    def has_rendered(self, text: str) -> bool:
        """Whether a question is in this template already."""
        head, _, tail = self._bare([MessagePart(0, "user", _MARK)]).partition(_MARK)
        opening = (
            head.strip().rpartition("\n")[2].removeprefix(self.tokenizer.bos_token or "").strip()
        )
        return (
            bool(opening and tail.strip())
            and opening in text
            and tail.strip() in text.partition(opening)[2]
        )

    @property
    def takes_system(self) -> bool:
        try:
            return _MARK in self._bare(
                [MessagePart(0, "system", _MARK), MessagePart(1, "user", "Hi")]
            )
        except HeadwiseError:
            return False

    def _bare(self, parts: Sequence[MessagePart]) -> str:
        return replace(self, expansions=()).render(parts)

    def default_system(self, parts: Sequence[MessagePart], text: str) -> range | None:
        """Where the template has put a system message of its own, if it has."""
        try:
            return _marked_range(self.render([MessagePart(-1, "system", _MARK), *parts]), text)
        except HeadwiseError:
            return None

    def answer_lead(self, parts: Sequence[MessagePart], text: str) -> str:
        """What the template writes before an answer, such as the space after "Assistant:"."""
        if text.endswith(" "):  # that space is a token already, and a word brings its own
            return " "
        try:
            answered = self.render(
                [*parts, MessagePart(parts[-1].turn + 1, "assistant", _MARK)], asking=False
            )
        except HeadwiseError:
            return ""
        # Only the end, since Mistral's template drops the system text once there is an answer.
        _, found, lead = answered.partition(_MARK)[0].rpartition(text[-8:])
        # A channel must be named before any answer. Thoughts are the model's own choice.
        return lead if found and (lead == " " or lead.startswith("<|channel|>")) else ""

    @property
    def date_forms(self) -> list[str]:
        return [form for _, form in _NOW.findall(str(self.template))]

    @property
    def trims(self) -> bool:
        """Whether the template strips the white space around a user's message."""
        spaced = f"{_MARK} \t"
        return spaced not in self._bare([MessagePart(0, "user", spaced)])


def _marked_range(marked: str, text: str) -> range | None:
    before, mark, after = marked.partition(_MARK)
    fits = len(before) + len(after) <= len(text)
    if mark and fits and text.startswith(before) and text.endswith(after):
        return range(len(before), len(text) - len(after))
    return None


def _differing(marked: str, text: str) -> range:
    """What `text` has in place of the mark, with any of the template that depends on it."""
    before, _, after = marked.partition(_MARK)
    start = _in_common(before, text)
    return range(start, len(text) - _in_common(after[::-1], text[start:][::-1]))


def _in_common(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071  # these are not paths


def _what_is_left(role: str, content: str, shown: str, start: int) -> Placed:
    """The longest stretch of a message that is still there, amid whatever else has changed."""
    kept = SequenceMatcher(None, shown, content, autojunk=False).find_longest_match()
    chars = range(start + kept.a, start + kept.a + kept.size)
    return Placed(role, shown[kept.a :][: kept.size], chars.start, chars)
