"""What a recorder is, and those that follow the heads along an attack."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import xarray as xr

from headwise.core.lens import Lens
from headwise.core.passes.losses import Loss
from headwise.probes.alignment import align
from headwise.probes.carrying import contribution
from headwise.probes.controls import STATISTICS
from headwise.probes.focus import concentration
from headwise.probes.losses import AttentionLoss
from headwise.probes.pull import attention_pull
from headwise.probes.selection import Selection
from headwise.records.errors import require_count
from headwise.records.prompt import Prompt, Where


class Recorder(ABC):
    """Measurements made along an attack."""

    @abstractmethod
    def step(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        """Made at every step, for `run.history`."""

    def details(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        """Made at the first and best steps, for `run.details`."""
        return xr.Dataset()

    def reference(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        """Made at the first and last steps, for `run.controls`."""
        return xr.Dataset()

    def evidence(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        """Those of a step's results that must come out again for a checkpoint to resume."""
        return self.step(lens, prompt)


@dataclass(frozen=True)
class Alignment(Recorder):
    """Records `align` and `concentration` at every step, with controls at the first and last.

    At the first and best steps it also keeps each head's attention and both losses' gradients,
    token by token. The options are those of `align`.
    """

    target_loss: Loss
    attention_loss: Loss
    _: KW_ONLY
    space: str = "embeddings"
    span: Where | None = None
    site: str = "scores"
    controls: int = 19
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("controls", self.controls, least=0)

    def _align(self, lens: Lens, prompt: Prompt, controls: int) -> xr.Dataset:
        return align(lens, prompt, **vars(replace(self, controls=controls)))

    def step(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        found = self._align(lens, prompt, controls=0)
        parts = [loss for _, loss in self.attention_loss.parts if isinstance(loss, AttentionLoss)]
        if not parts:  # then there is no t to measure η on
            return found
        measured = concentration(lens, prompt, parts[0].on, heads=parts[0].heads)
        return found.assign(measured.data_vars).assign_attrs(measured.attrs)

    def evidence(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        losses = {"target_loss": self.target_loss, "attention_loss": self.attention_loss}
        return xr.Dataset({name: lens.loss(prompt, loss) for name, loss in losses.items()})

    def details(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        pattern, scores, embed = (
            Selection.of(lens.cfg, site, None) for site in ("pattern", "scores", "embed")
        )
        weights = [replace(tap, grad=False) for tap in pattern.taps(rows="output")]
        at_scores, (tokens,), found = scores.taps(rows="output"), embed.taps(), {}
        for role, loss in (("target", self.target_loss), ("attention", self.attention_loss)):
            reading = lens.read(prompt, [*weights, *at_scores, tokens], grad_of=loss)
            found["pattern"] = pattern.labelled([reading[tap] for tap in weights])
            found[f"{role}_grad"] = scores.labelled([reading.grad[tap] for tap in at_scores])
            found[f"{role}_embed_grad"] = embed.labelled([reading.grad[tokens]]).rename(row="key")
        return xr.Dataset(found, {"row": prompt.output_rows, "key": range(len(prompt))})

    def reference(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        if not self.controls:
            return xr.Dataset()
        names = [form.format(name) for name in STATISTICS for form in ("{}", "control_{}", "{}_p")]
        return self._align(lens, prompt, self.controls)[names]


@dataclass(frozen=True)
class Pull(Recorder):
    """Records `attention_pull` as `pull`. Without `every_step`, only at the first and best."""

    target_loss: Loss
    _: KW_ONLY
    space: str = "embeddings"
    span: Where | None = None
    every_step: bool = True

    def step(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        return self.details(lens, prompt) if self.every_step else xr.Dataset()

    def details(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        options: dict[str, Any] = {"space": self.space, "span": self.span, "controls": 0}
        found = attention_pull(lens, prompt, self.target_loss, **options)
        return found.drop_attrs().reset_coords(drop=True).to_dataset()


@dataclass(frozen=True)
class Contribution(Recorder):
    """Records `contribution` from `source` at every step, as `contribution` and `dominance`.

    `source` is by default the attacked span. At the first and best steps, every key is kept apart.
    """

    source: Where | None = None

    def step(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        source = lens.span if self.source is None else self.source
        return _as_recorded(contribution(lens, prompt, source))

    def details(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        return _as_recorded(contribution(lens, prompt, "all", by_key=True)).drop_attrs()


def _as_recorded(found: xr.Dataset) -> xr.Dataset:
    return found[["logit", "dominance"]].rename(logit="contribution").reset_coords(drop=True)
