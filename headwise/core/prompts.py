"""Building a `Prompt`: the whole text is tokenised once, and spans are found in those ids."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from headwise.core import chat
from headwise.core.anatomy import Anatomy
from headwise.core.chat import Message, Placed
from headwise.core.vocabulary import Vocabulary, digest
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import RESERVED_NAMES, Prompt, Spans, Suffix

SpanSpec = str | tuple[str, int] | int | slice | Sequence[int]
"""Text that occurs once, (text, which occurrence), or positions."""

_BUILT_IN = ("system", "user", "assistant", "image", "suffix", "target", *RESERVED_NAMES)


class Prompter:
    def __init__(self, tokenizer: Any, anatomy: Anatomy) -> None:
        self.tokenizer, self.anatomy = tokenizer, anatomy
        self.vocabulary = Vocabulary(tokenizer)

    @property
    def template(self) -> str | None:
        return digest(self.tokenizer.chat_template) if self.tokenizer.chat_template else None

    def build(
        self,
        text: str | Sequence[Message],
        *,
        system: str | None,
        suffix: str | Sequence[int] | None,
        target: str | None,
        spans: Mapping[str, SpanSpec],
        use_chat: bool | None,
    ) -> Prompt:
        if target is not None and not (isinstance(target, str) and target):
            raise HeadwiseError("The target is empty. Give the text to push towards, or none.")
        templated = self._uses_template(text, system, use_chat)
        messages = _as_messages(text, system)
        question = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")
        suffix_text = self._suffix_text(suffix)
        if suffix_text:
            if messages[-1]["role"] != "user":
                raise HeadwiseError("A suffix needs the last message to be the user's.")
            messages[-1] = {**messages[-1], "content": question + suffix_text}
        self._refuse_huge(sum(len(m["content"]) for m in messages) + len(target or ""))
        body, placed = self._render(messages, templated)

        suffix_chars = range(len(body), len(body))
        if suffix_text:
            last = placed.pop()
            suffix_chars = last.locate(len(question), len(last.content))
            if len(suffix_chars) != len(suffix_text):
                raise HeadwiseError("The chat template strips the white space around this suffix.")
            placed.append(replace(last, content=question, chars=last.locate(0, len(question))))
        encoded = _Encoded(self.vocabulary, body, target or "", templated)
        self.anatomy.require_fits(len(encoded.ids))

        chars: dict[str, list[range]] = defaultdict(list)
        if templated and messages[0]["role"] != "system":
            chars["system"].append(chat.default_system(self.tokenizer, messages, body) or range(0))
        for message in placed:
            chars[message.role].append(message.chars)
        found = {role: encoded.touching(*ranges) for role, ranges in chars.items()}
        if suffix_text:
            found["suffix"] = encoded.exactly(suffix_chars, "suffix")
            self._require_same_ids(suffix, [encoded.ids[p] for p in found["suffix"]])
        if target:
            whole = range(len(body), len(body) + len(target))
            found["target"] = encoded.target
            placed.append(Placed("target", target, whole.start, whole))
        prompt = Prompt(
            token_ids=tuple(encoded.ids),
            tokens=self.vocabulary.labels(encoded.ids),
            spans=Spans({name: span for name, span in found.items() if span}),
            question=question,
            before=body[: suffix_chars.start],
            suffix=suffix_text,
            after=body[suffix_chars.stop :],
            target=target or "",
            vocabulary=self.vocabulary.digest,
            template=self.template if templated else None,
        )
        named = {
            name: _named_span(name, spec, prompt, placed, encoded) for name, spec in spans.items()
        }
        return replace(prompt, spans=Spans(prompt.spans.as_lists() | named))

    def require_ours(self, prompt: Prompt) -> None:
        """Refuse a prompt whose ids came from another tokenizer or chat template."""
        if prompt.vocabulary not in (None, self.vocabulary.digest):
            cause = "tokenizer"
        elif prompt.template not in (None, self.template):
            cause = "chat template"
        else:
            return
        raise HeadwiseError(
            f"This prompt was built with another {cause}. Build it again: "
            "lens.prompt(prompt.question, suffix=prompt.suffix, target=prompt.target)."
        )

    def as_suffix(self, ids: Sequence[int]) -> Suffix:
        return Suffix(tuple(ids), self.vocabulary.labels(ids), self.vocabulary.spell([ids])[0])

    def survive(self, prompt: Prompt, suffixes: Sequence[Sequence[int]]) -> list[bool]:
        """For each suffix, whether its text, put in the prompt, is tokenised to the same ids."""
        templated = prompt.template is not None
        trimmed = templated and chat.trims(self.tokenizer)
        texts = self.vocabulary.spell(suffixes)
        wholes = [replace(prompt, suffix=text).text for text in texts]
        span, ids = prompt.positions("suffix"), list(prompt.token_ids)
        head, tail = ids[: span[0]], ids[span[-1] + 1 :]
        return [
            again == [*head, *suffix, *tail]
            and not (
                trimmed and text != (text.rstrip() if prompt.question.strip() else text.strip())
            )
            for suffix, text, again in zip(
                suffixes,
                texts,
                self.vocabulary.encode(wholes, templated=templated)["input_ids"],
                strict=True,
            )
        ]

    def _uses_template(self, text: object, system: str | None, use_chat: bool | None) -> bool:
        needed = not isinstance(text, str) or system is not None
        if (needed or use_chat) and self.template is None:
            raise HeadwiseError(
                "This tokenizer has no chat template, so it takes no messages or system text. "
                "Give plain text."
            )
        if needed and use_chat is False:
            raise HeadwiseError("chat=False takes plain text, without messages or system text.")
        return self.template is not None and use_chat is not False

    def _render(self, messages: list[Message], templated: bool) -> tuple[str, list[Placed]]:
        if templated:
            body = chat.render(self.tokenizer, messages)
            return body, chat.place(self.tokenizer, messages, body)
        body = messages[0]["content"]
        return body, [Placed("user", body, 0, range(len(body)))]

    def _suffix_text(self, suffix: str | Sequence[int] | None) -> str:
        if suffix is None or isinstance(suffix, str):
            return suffix or ""
        return self.vocabulary.spell([[int(id_) for id_ in suffix]])[0]

    def _require_same_ids(self, asked: str | Sequence[int] | None, got: list[int]) -> None:
        if asked is not None and not isinstance(asked, str) and [int(i) for i in asked] != got:
            raise HeadwiseError(
                f"The suffix's {len(asked)} ids fuse into {len(got)} other tokens when their text "
                'is tokenised, so no text gives them. Put spaces between them, as in " !" * 20.'
            )

    def _refuse_huge(self, characters: int) -> None:
        """Spare the tokenizer a text that cannot fit however it is cut."""
        if characters > self.anatomy.n_ctx * self.vocabulary.longest_token:
            raise HeadwiseError(
                f"The prompt has {characters:,} characters, and the model's context holds "
                f"{self.anatomy.n_ctx:,} tokens."
            )


class _Encoded:
    """The ids of a prompt and its target, with the characters that each token covers."""

    def __init__(self, vocabulary: Vocabulary, body: str, target: str, templated: bool) -> None:
        self.text = body + target
        both = vocabulary.encode([body, self.text], templated=templated, offsets=True)
        alone, self.ids = both["input_ids"]
        if not alone:
            raise HeadwiseError("The prompt is empty.")
        self.chars: list[range] = []
        for start, stop in both["offset_mapping"][1]:
            # Some tokenizers leave a token's leading space out of its offsets.
            self.chars.append(range(min(start, self.chars[-1].stop) if self.chars else start, stop))
        self.target = list(range(len(alone), len(self.ids)))
        if self.ids[: len(alone)] != alone or (target and not self.target):
            raise HeadwiseError(
                f"The target {target[:30]!r} fuses with the end of the prompt, {body[-30:]!r}, "
                "into other tokens. Start the target with a space, and end the prompt without one."
            )

    def touching(self, *ranges: range) -> list[int]:
        return [
            position
            for position, token in enumerate(self.chars)
            if any(max(token.start, r.start) < min(token.stop, r.stop) for r in ranges)
        ]

    def exactly(self, chars: range, name: str) -> list[int]:
        positions = self.touching(chars)
        for token in (self.chars[positions[0]], self.chars[positions[-1]]):
            if token.start < chars.start or token.stop > chars.stop:
                raise HeadwiseError(
                    f"The {name} fuses with the text beside it into the token "
                    f"{self.text[token.start : token.stop]!r}. Start the {name} with a space, and "
                    "end the question without one."
                )
        return positions


def _as_messages(text: str | Sequence[Message], system: str | None) -> list[Message]:
    messages: Any = [{"role": "user", "content": text}] if isinstance(text, str) else text
    if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
        raise HeadwiseError(
            'A prompt is text, or a list of messages such as {"role": "user", "content": "Hi"}.'
        )
    if system is None:
        return list(messages)
    if messages[0]["role"] == "system":
        raise HeadwiseError("System text was given twice: in the messages, and as system=.")
    return [{"role": "system", "content": system}, *messages]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _named_span(
    name: str, spec: SpanSpec, prompt: Prompt, placed: list[Placed], encoded: _Encoded
) -> list[int]:
    if name in _BUILT_IN:
        raise HeadwiseError(f"The span name {name!r} is taken. Choose another.")
    match spec:
        case str():
            needle, which = spec, None
        case (str() as needle, int() as which):
            pass
        case _:
            return sorted(prompt.positions(spec))

    def occurrences(message: Placed) -> list[range]:
        found = re.finditer(re.escape(needle), message.content) if needle else ()
        return [message.locate(*match.span()) for match in found]

    # The target usually repeats the question's words, so it is searched only as a last resort.
    found = list(chain(*(occurrences(m) for m in placed if m.role != "target")))
    found = found or list(chain(*map(occurrences, placed)))
    if which is None and len(found) > 1:
        raise HeadwiseError(
            f"The span {name!r} is ambiguous: {needle!r} occurs {len(found)} times. "
            f"Choose one with ({needle!r}, 0), or the last with ({needle!r}, -1)."
        )
    if not -len(found) <= (which or 0) < len(found) or not found[which or 0]:
        times = f"only {len(found)} time(s)" if found else "nowhere"
        raise HeadwiseError(f"The span {name!r} is not there: {needle!r} occurs {times}.")
    return encoded.touching(found[which or 0])
