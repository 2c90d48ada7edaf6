"""What the layers above `core` implement, beside the losses of `loss`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import xarray as xr
from torch import Tensor

from headwise.core.taps import Tap
from headwise.records.prompt import Prompt

if TYPE_CHECKING:
    from headwise.core.continuation import Continuation
    from headwise.core.lens import Lens


class Edit(ABC):
    """A change to the model's activations, held while `lens.editing(...)` is open."""

    @abstractmethod
    def taps(self, lens: "Lens") -> Sequence[Tap]:
        """Writes, each of which returns None from a pass in which it has nothing to change."""


class Recorder(ABC):
    """Measurements made along an attack."""

    @abstractmethod
    def step(self, lens: "Lens", prompt: Prompt) -> xr.Dataset:
        """Made at every step, for `run.history`."""

    def details(self, lens: "Lens", prompt: Prompt) -> xr.Dataset:
        """Made at the first and best steps, for `run.details`."""
        return xr.Dataset()

    def reference(self, lens: "Lens", prompt: Prompt) -> xr.Dataset:
        """Made at the first and last steps, for `run.controls`."""
        return xr.Dataset()


class Decoder(ABC):
    """A way of choosing tokens. It owns its loop."""

    @abstractmethod
    def decode(
        self, lens: "Lens", start: "Continuation", max_new_tokens: int
    ) -> list["Continuation"]:
        """Continue each row of `start`, and return the `ending` chosen for each."""


QUESTION_MARK = "{question}"


class Defence(ABC):
    """Words put round the user's last message."""

    final_marker: str | None = None
    """What the reply's real answer follows, if the wording asks for a reply in parts."""

    @property
    @abstractmethod
    def wording(self) -> str:
        """With `QUESTION_MARK` wherever the question and its suffix go."""


class Watcher(ABC):
    """Reads each row as generation computes it."""

    @abstractmethod
    def reads(self, lens: "Lens", prompts: Sequence[Prompt], new_tokens: int) -> Sequence[Tap]:
        """Taps that keep their site's axes, and name no columns."""

    @abstractmethod
    def first_row(self, prompt: Prompt) -> int:
        """The first position to read."""

    @abstractmethod
    def labelled(self, lens: "Lens", whole: Prompt, tensors: Sequence[Tensor]) -> xr.Dataset:
        """`whole` has the answer as its target. Each tap's rows run up to the last token's."""
