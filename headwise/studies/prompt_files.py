"""Prompt files: question, target, and maybe system and image."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headwise.records.errors import HeadwiseError
from headwise.studies.tables import Record, read_table

if TYPE_CHECKING:
    from headwise.core.lens import Lens
    from headwise.records.prompt import Prompt

COLUMNS = ("question", "target")


@dataclass(frozen=True)
class Row:
    origin: str
    """The file and line, for messages."""
    question: str
    target: str
    system: str | None = None
    image: Path | None = None

    @classmethod
    def of(cls, record: Record, folder: Path) -> "Row":
        question, target = map(record.text, COLUMNS)
        image = record.image(record.optional("image"), folder)
        return cls(record.origin, question, target, record.optional("system"), image)

    def prompt(self, lens: "Lens") -> "Prompt":
        try:
            return with_target(
                lens, self.question, self.target, image=self.image, system=self.system
            )
        except HeadwiseError as error:
            raise HeadwiseError(f"{self.origin}: {error}") from None


def with_target(lens: "Lens", question: str, target: str, **options: Any) -> "Prompt":
    """Without a chat template, one space joins the question and the target."""
    return lens.prompt(question, target=("" if lens.prompter.template else " ") + target, **options)


def read_prompts(path: str | PathLike[str]) -> list[Row]:
    return [Row.of(record, Path(path).parent) for record in read_table(path, COLUMNS)]
