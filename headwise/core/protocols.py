"""What the layers above `core` implement: edits, recorders and decoders. For losses, see `loss`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import xarray as xr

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
    def decode(self, start: "Continuation", max_new_tokens: int) -> "Continuation":
        """Continue each row of `start`, and return one row for each, in the same order."""
