"""Files of clean and corrupt prompts."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from headwise.core.lens import Lens
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt
from headwise.studies.data.tables import Source, read_table

_OPTIONAL = ("corrupt", "target", "against", "system", "image", "corrupt_image")


@dataclass(frozen=True)
class PairEntry:
    origin: str
    clean: str
    corrupt: str
    target: str | None
    against: str | None
    system: str | None
    image: Path | None
    corrupt_image: Path | None
    source: Source = field(compare=False)

    def prompts(
        self, lens: Lens, chat: bool | None = None, join: str | None = None
    ) -> tuple[Prompt, Prompt]:
        """`join` goes between the question and each answer: by default, a space in plain text."""
        plain = not lens.prompter.template or chat is False
        if (
            plain
            and join is None
            and self.clean[-1].isdigit()
            and (self.target or "")[:1].isdigit()
        ):
            raise HeadwiseError(
                f'{self.origin}: the target may end a number, or be the next one. Give --join "" '
                'for the first, or --join " " for the second.'
            )
        space = " " * plain if join is None else join
        target, against = (answer and space + answer for answer in (self.target, self.against))
        try:
            clean = lens.prompt(
                self.clean,
                image=self.image,
                system=self.system,
                target=target,
                against=against,
                chat=chat,
            )
            corrupt = lens.prompt(
                self.corrupt, image=self.corrupt_image, system=self.system, target=target, chat=chat
            )
            if clean.answer_start != corrupt.answer_start:
                raise HeadwiseError(
                    f"the clean prompt has {clean.answer_start} tokens, and the corrupt one "
                    f"{corrupt.answer_start}. They must line up, token by token."
                )
        except HeadwiseError as error:
            raise HeadwiseError(f"{self.origin}: {error}") from None
        return clean, corrupt


def read_pairs(path: str | PathLike[str]) -> list[PairEntry]:
    """A corrupt text or picture that is left out is the clean one."""
    found, folder = [], Path(path).parent
    records = read_table(path, ["clean"], _OPTIONAL)
    answers = [n for n in ("target", "against") if any(record.optional(n) for record in records)]
    for record in records:
        image, other = (
            record.image(record.optional(n), folder) for n in ("image", "corrupt_image")
        )
        if not (other or record.optional("corrupt")):
            raise HeadwiseError(f"{record.origin}: there is no corrupt text, and no corrupt_image.")
        clean, given = record.text("clean"), {name: record.text(name) for name in answers}
        found.append(
            PairEntry(
                record.origin,
                clean,
                record.optional("corrupt") or clean,
                given.get("target"),
                given.get("against"),
                record.optional("system"),
                image,
                other or image,
                record.source,
            )
        )
    return found
