"""Building a `Prompt`: the whole text is tokenised once, and spans are found in those ids."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import chain, islice
from typing import Any, get_args

from headwise.core.model.anatomy import Anatomy
from headwise.core.model.vision.base import Vision, required
from headwise.core.prompting.chat import Chat, Images, Message, MessagePart, Placed, parts_of
from headwise.core.prompting.defence import QUESTION_MARK, Defence
from headwise.core.prompting.spans import Encoded, SpanSpec, named_span
from headwise.core.prompting.special_tokens import SpecialReading
from headwise.core.prompting.vocabulary import Vocabulary
from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.picture import Picture
from headwise.records.prompt import Prompt, Spans, Suffix


class Prompter:
    def __init__(self, processor: Any, anatomy: Anatomy, vision: Vision | None) -> None:
        self.options: dict[str, Any] = {}
        self.special_tokens: SpecialReading | None = None
        self.processor, self.anatomy, self._vision = processor, anatomy, vision
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.today: date | None = None
        """For a template that writes the date, in place of the real one."""

    @property
    def vision(self) -> Vision:
        return required(self._vision, self.anatomy.model)

    def on_day(self, day: date) -> "Prompter":
        dated = copy.copy(self)
        dated.today = day
        return dated

    def redated(self, text: str, day: date) -> str:
        """A prompt's text as the template would have written it on another day."""
        for form in self._chat.date_forms:
            text = text.replace((self.today or date.today()).strftime(form), day.strftime(form), 1)
        return text

    @property
    def _chat(self) -> Chat:
        template = getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template
        sees = bool(self.anatomy.family.vision) and self.processor is not self.tokenizer
        placeholder = self.vision.placeholder if sees else ""
        return Chat(self.tokenizer, template, sees, self.options, self.today, placeholder)

    @property
    def template(self) -> str | None:
        template = self._chat.template
        return digest([template, self.options] if self.options else template) if template else None

    def configure(
        self, options: Mapping[str, Any], special_tokens: SpecialReading | None = None
    ) -> None:
        """Set variables of the chat template, such as Qwen3's `enable_thinking`.

        `special_tokens` becomes the default of `lens.prompt`.
        """
        for name in options:
            if not self.takes(name):
                raise HeadwiseError(f"This model's chat template has no variable {name!r}.")
        self.options |= options
        self.special_tokens = self._reading(special_tokens)

    def _reading(self, given: SpecialReading | None) -> SpecialReading | None:
        if given is not None:
            require_choice("reading of special tokens", given, get_args(SpecialReading))
        return given or self.special_tokens

    def takes(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", str(self._chat.template)))

    @property
    def takes_system(self) -> bool:
        """Whether the template has a place for system text."""
        return self.template is not None and self._chat.takes_system

    def _start(self, text: str, templated: bool) -> list[int]:
        """A tokenizer's template writes every control token. A processor's may skip the first."""
        return (
            [] if templated and not self._chat.in_parts else self.vocabulary.special.start_for(text)
        )

    def _require_plain(self, chat: Chat, parts: Sequence[MessagePart], target: str) -> None:
        for part in parts:
            if isinstance(part.content, str):
                if part.role == "user" and chat.has_rendered(part.content):
                    raise HeadwiseError(
                        "This text is in the model's chat template already, and would be put in it "
                        "twice. Give chat=False, which takes rendered text as it is."
                    )
                self.vocabulary.special.refuse_in(part.content, f"{part.role} message")
        self.vocabulary.special.refuse_in(target, "target")

    def _literal(self, text: str, written: Sequence[Placed]) -> tuple[int, ...]:
        """Which of the control tokens in `text` are the user's own, and not the template's."""
        found = enumerate(self.vocabulary.special.pattern.finditer(text))
        return tuple(
            n for n, match in found if any(match.start() in each.chars for each in written)
        )

    def build(
        self,
        text: str | Sequence[Message],
        *,
        image: Images,
        system: str | None,
        suffix: str | Sequence[int] | None,
        target: str | None,
        spans: Mapping[str, SpanSpec],
        use_chat: bool | None,
        defences: Sequence[Defence],
        special_tokens: SpecialReading | None,
    ) -> Prompt:
        if target is not None and not (isinstance(target, str) and target):
            raise HeadwiseError("The target is empty. Give the text to push towards, or none.")
        parts, target = parts_of(text, system, image), target or ""
        ending = [(part.role, part.content == "") for part in parts[-2:]]
        if target and ending == [("user", False), ("assistant", True)]:
            parts.pop()  # the target begins the answer, after all of the template's white space
        pictures = [part.content for part in parts if isinstance(part.content, Picture)]
        prepared = [self.vision.prepared(picture, len(pictures) > 1) for picture in pictures]
        templated = self._uses_template(len(parts) > 1 or not isinstance(text, str), use_chat)
        reading, expansions = self._reading(special_tokens), [text for _, text in prepared]
        chat = (
            replace(self._chat, expansions=expansions, literal_marks=reading == "text")
            if templated
            else None
        )
        texts = [part for part in parts if isinstance(part.content, str)]
        question = next((str(p.content) for p in reversed(texts) if p.role == "user"), "")
        suffix_text = self._suffix_text(suffix)
        # The parts from here on are the start of the answer, which the model is to go on with.
        begun = sum(part.turn < parts[-1].turn or part.role != "assistant" for part in parts)
        if suffix_text or defences:
            if parts[begun - 1].role != "user" or not isinstance(parts[begun - 1].content, str):
                raise HeadwiseError(
                    "A suffix or defence needs the user's text last, or just before the answer."
                )
            wrapped = (question + suffix_text).join(_pieces(defences))
            parts[begun - 1] = parts[begun - 1]._replace(content=wrapped)
        self._refuse_huge(sum(len(str(part.content)) for part in texts) + len(suffix_text + target))
        body = chat.render(parts) if chat else str(parts[0].content)
        if chat and not reading:
            self._require_plain(chat, parts, target)
        at = chat.place(parts, body) if chat else {0: Placed("user", body, 0, range(len(body)))}
        placed = [each for index, each in at.items() if index < begun]
        prefill = [each for index, each in at.items() if index >= begun]
        asking = chat is not None and begun == len(parts)
        if chat and asking and target:
            lead = chat.answer_lead(parts, body)
            if not lead.isspace():
                body += "" if target.startswith("<|channel|>") else lead
            elif not target[0].isspace():
                target = lead + target
        elif target and prefill and not target[0].isspace():  # what a template trims off its end
            target = prefill[-1].content[prefill[-1].chars.stop - prefill[-1].origin :] + target

        suffixes: list[range] = []
        if suffix_text or defences:
            if placed[-1].content != parts[begun - 1].content:
                raise HeadwiseError("The chat template rewrites the message that the suffix is in.")
            placed[-1:], suffixes = _taken_apart(
                placed[-1], _pieces(defences), question, suffix_text
            )
        suffix_chars = suffixes[-1] if suffixes else range(len(body), len(body))
        aim = Placed("target", target, len(body), range(len(body), len(body) + len(target)))
        literal = self._literal(body + target, [*at.values(), aim]) if reading == "text" else ()
        start, apart = self._start(body, templated), asking and body[-1:].isspace()
        encoded = Encoded(self.vocabulary, start, body, target, literal, apart=apart)
        self.anatomy.require_fits(len(encoded.ids))

        chars: dict[str, list[range]] = defaultdict(list)
        if chat and parts[0].role != "system":
            chars["system"].append(chat.default_system(parts, body) or range(0))
        for message in placed + prefill:
            chars[message.role].append(message.chars)
        found = {role: encoded.touching(*ranges) for role, ranges in chars.items()}
        found |= self._image_spans([picture for picture, _ in prepared], encoded.ids)
        if suffix_text:
            copies = [encoded.exactly(chars, "suffix") for chars in suffixes]
            found["suffix"] = [position for copy in copies for position in copy]
            self._require_same_ids(suffix, [encoded.ids[p] for p in copies[-1]])
        if chat:
            answer = [*encoded.touching(*(each.chars for each in prefill)), *encoded.target]
            end = min(answer, default=len(encoded.ids))
            said = max((p for p in chain(*found.values()) if p < end), default=-1)
            found["template"] = list(range(said + 1, end))
        if target:
            found["target"] = encoded.target
        placed += [*prefill, aim]
        prompt = Prompt(
            start=self.vocabulary.special.start if start else "",
            literal=literal,
            token_ids=tuple(encoded.ids),
            tokens=self.vocabulary.labels(encoded.ids),
            spans=Spans({name: span for name, span in found.items() if span}),
            question=question,
            before=body[: suffix_chars.start],
            suffix=suffix_text,
            after=body[suffix_chars.stop :],
            target=target,
            defence=" + ".join(map(repr, defences)),
            final_marker=next((d.final_marker for d in defences if d.final_marker), None),
            vocabulary=self.vocabulary.digest,
            template=self.template if templated else None,
            pictures=tuple(picture for picture, _ in prepared),
        )
        named = {
            name: named_span(name, spec, prompt, placed, encoded) for name, spec in spans.items()
        }
        return replace(prompt, spans=Spans(prompt.spans.as_lists() | named))

    def _image_spans(self, pictures: list[Picture], ids: list[int]) -> dict[str, list[int]]:
        if not pictures:
            return {}
        positions = [p for p, id_ in enumerate(ids) if id_ == self.vision.token_id]
        if len(positions) != sum(picture.n_tokens for picture in pictures):
            raise HeadwiseError("The prompt's text holds an image token of its own. Leave it out.")
        rest = iter(positions)
        each = {f"image_{i}": list(islice(rest, p.n_tokens)) for i, p in enumerate(pictures)}
        return {"image": positions} | (each if len(pictures) > 1 else {})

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
        trimmed = templated and self._chat.trims
        span, ids = prompt.positions("suffix"), list(prompt.token_ids)
        # A target may have been tokenised apart. Past the template's end no suffix can affect it.
        rest, stop = (prompt.after, prompt.answer_start) if prompt.after else (prompt.target, None)
        head, tail, before = ids[: span[0]], ids[span[-1] + 1 : stop], prompt.before
        head, special = head[len(self._start(before, templated)) :], self.vocabulary.special.by_id
        # Text is cut at special tokens before anything else, so nothing before the last can matter.
        last = max((p for p, id_ in enumerate(head) if id_ in special), default=0)
        if last and not prompt.literal and (cut := before.rfind(special[head[last]].content)) >= 0:
            head, before = head[last:], before[cut:]
        texts = self.vocabulary.spell(suffixes)
        wholes = [before + text + rest for text in texts]
        encoded = self.vocabulary.encode(wholes, literal=prompt.literal)["input_ids"]
        strip = str.rstrip if prompt.question.strip() else str.strip
        return [
            again == [*head, *suffix, *tail] and not (trimmed and text != strip(text))
            for suffix, text, again in zip(suffixes, texts, encoded, strict=True)
        ]

    def _uses_template(self, needed: bool, use_chat: bool | None) -> bool:
        if (needed or use_chat) and self.template is None:
            raise HeadwiseError(
                "This tokenizer has no chat template, so it takes no messages, system text or "
                "image. Give plain text."
            )
        if needed and use_chat is False:
            raise HeadwiseError("chat=False takes plain text, with no messages, system or image.")
        return self.template is not None and use_chat is not False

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


def _pieces(defences: Sequence[Defence]) -> list[str]:
    """The text round each copy of the question. Later defences go round earlier ones."""
    wording = QUESTION_MARK
    for defence in defences:
        if not isinstance(defence, Defence):
            raise HeadwiseError(f"{defence!r} is not a defence, such as interventions.AdaShield().")
        wording = defence.wording.replace(QUESTION_MARK, wording)
    return wording.split(QUESTION_MARK)


def _taken_apart(
    last: Placed, pieces: list[str], question: str, suffix: str
) -> tuple[list[Placed], list[range]]:
    """The last message as its defence's pieces and its questions, and where its suffixes are."""
    placed, suffixes, at = [], [], 0
    for index, piece in enumerate(pieces):
        asked = [("user", question), ("suffix", suffix)] if index else []
        for role, text in [*asked, ("defence", piece)]:
            chars = last.locate(at, at + len(text))
            if role != "suffix":
                placed.append(Placed(role, text, last.origin + at, chars))
            elif len(chars) != len(text):
                raise HeadwiseError("The chat template strips the white space around this suffix.")
            elif text:
                suffixes.append(chars)
            at += len(text)
    return placed, suffixes
