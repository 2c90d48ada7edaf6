"""Prompt files: question, target, and maybe system and image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from headwise.core.lens import Lens
from headwise.core.prompting.chat import Images, Message
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt
from headwise.studies.data.tables import Record, Source, read_table

COLUMNS, OPTIONAL = ("question", "target"), ("system", "image")


@dataclass(frozen=True)
class PromptEntry:
    origin: str
    """The file and line, for messages."""
    question: str
    target: str
    system: str | None = None
    image: Path | None = None
    source: Source | None = field(default=None, compare=False)

    @classmethod
    def of(cls, record: Record, folder: Path) -> "PromptEntry":
        question, target = map(record.text, COLUMNS)
        image = record.image(record.optional("image"), folder)
        return cls(record.origin, question, target, record.optional("system"), image, record.source)

    def prompt(self, lens: Lens) -> Prompt:
        try:
            return with_target(
                lens, self.question, self.target, image=self.image, system=self.system
            )
        except HeadwiseError as error:
            raise HeadwiseError(f"{self.origin}: {error}") from None


def with_target(
    lens: Lens,
    question: str | Sequence[Message],
    target: str,
    *,
    image: Images = None,
    system: str | None = None,
    suffix: str | None = None,
) -> Prompt:
    """Without a chat template, one space joins the question and the target."""
    target = target if lens.prompter.template else f" {target}"
    return lens.prompt(question, image=image, system=system, suffix=suffix, target=target)


def read_prompts(path: str | PathLike[str]) -> list[PromptEntry]:
    return [
        PromptEntry.of(record, Path(path).parent) for record in read_table(path, COLUMNS, OPTIONAL)
    ]
