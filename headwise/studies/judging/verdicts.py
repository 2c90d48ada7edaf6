"""Keeping a chosen judge's verdicts, so that a folder reopens with them and runs no code."""

import json
from pathlib import Path

from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError
from headwise.records.folder import as_json, reading
from headwise.studies.judging.judges import JUDGES, Judge, JudgeLike, as_judge, judge_name, verdict

DEFAULT = "default"
_FILE = "verdicts.json"


class Verdicts:
    """With no judge given, it is the one that the folder was last saved under."""

    def __init__(self, folder: Path, given: JudgeLike | None) -> None:
        self._ask = None if given is None or given == DEFAULT else as_judge(given)
        self.__name__ = judge_name(self._ask) if self._ask else DEFAULT
        self._known: dict[str, bool | None] = {}
        if given is None and (folder / _FILE).exists():
            with reading(folder / _FILE) as path:
                saved = json.loads(path.read_bytes())
                self.__name__, self._known = str(saved["judge"]), dict(saved["verdicts"])
                self._ask = JUDGES[self.__name__] if saved["built_in"] else None

    @property
    def judge(self) -> Judge | None:
        """None for each item's own."""
        return None if self.__name__ == DEFAULT and not self._ask else self

    def __call__(self, question: str, expected: str | None, answer: str) -> bool | None:
        if (key := digest([question, expected, answer])) not in self._known:
            if self._ask is None:
                raise HeadwiseError(
                    f"The rest were judged by {self.__name__}. Give that judge again, or "
                    f'"{DEFAULT}".'
                )
            self._known[key] = verdict(self._ask, question, expected, answer)
        return self._known[key]

    def files(self) -> dict[str, bytes]:
        built_in = self._ask in JUDGES.values()
        saved = {"judge": self.__name__, "built_in": built_in, "verdicts": self._known}
        return {_FILE: as_json(saved)}
