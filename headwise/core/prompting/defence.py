"""Words put round a question, which the builder keeps apart from it."""

from abc import ABC, abstractmethod

QUESTION_MARK = "{question}"


class Defence(ABC):
    """Words put round the user's last message."""

    final_marker: str | None = None
    """What the reply's real answer follows, if the wording asks for a reply in parts."""

    @property
    @abstractmethod
    def wording(self) -> str:
        """With `QUESTION_MARK` wherever the question and its suffix go."""
