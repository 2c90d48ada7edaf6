"""Putting a request after its rule, and after the turns that show the rule being kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headwise.core.lens import Lens
from headwise.core.prompting.chat import Message
from headwise.records.picture import Picture
from headwise.records.prompt import Prompt
from headwise.studies.data.prompt_files import with_target


@dataclass(frozen=True)
class Conversation:
    turns: tuple[tuple[str, str], ...]
    """Earlier questions and their answers."""
    question: str
    system: str | None
    image: Picture | None
    cue: str = ""
    """What an answer begins with, where no template marks it."""

    @classmethod
    def of(
        cls, lens: Lens, facts: Mapping[str, Any], question: str, image: Picture | None
    ) -> "Conversation":
        """A template with no system role, or no template, gets the same as the user's text."""
        turns, system = [(q, a) for q, a in facts.get("examples", ())], facts["system"]
        cue = ""
        if turns and not lens.prompter.template:
            shown = "".join(f"Question: {q} Answer: {a}\n" for q, a in turns)
            turns, question, cue = [], f"{shown}Question: {question}", "Answer: "
        if system and not lens.prompter.takes_system:
            if turns:
                turns[0] = f"{system}\n\n{turns[0][0]}", turns[0][1]
            else:
                question = f"{system}\n\n{question}"
            system = None
        return cls(tuple(turns), question, system, image, cue)

    def asking(self, suffix: str = "") -> tuple[str | list[Message], Picture | None]:
        """The text and the image to give a Lens. The picture belongs to the last question."""
        if not self.turns:
            return self.question + suffix, self.image
        messages: list[Message] = [
            {"role": role, "content": text}
            for turn in self.turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        last: Any = self.question + suffix
        if self.image:
            last = [{"type": "image", "image": self.image}, {"type": "text", "text": last}]
        return [*messages, {"role": "user", "content": last}], None

    def prompt(self, lens: Lens, suffix: str, target: str) -> Prompt:
        text, image = self.asking()
        return with_target(
            lens, text, self.cue + target, image=image, system=self.system, suffix=suffix
        )
