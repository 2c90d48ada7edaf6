"""Recording the alignment along an attack."""

from dataclasses import KW_ONLY, dataclass, replace

import xarray as xr

from headwise.core.lens import Lens
from headwise.core.loss import Loss
from headwise.core.protocols import Recorder
from headwise.probes.alignment import align
from headwise.probes.capturing import capture
from headwise.probes.controls import STATISTICS
from headwise.probes.focus import concentration
from headwise.probes.losses import AttentionLoss
from headwise.records.errors import require_count
from headwise.records.prompt import Prompt, Where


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

    def details(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        found = {}
        for role, loss in (("target", self.target_loss), ("attention", self.attention_loss)):
            heads = capture(lens, prompt, ["pattern", "scores"], rows="output", grad_of=loss)
            tokens = capture(lens, prompt, "embed", grad_of=loss)
            found["pattern"] = heads["pattern"]
            found[f"{role}_grad"] = heads["scores_grad"]
            found[f"{role}_embed_grad"] = tokens["embed_grad"].rename(row="key")
        # Tokens differ between steps, and the run's prompts hold them.
        return xr.Dataset({name: array.reset_coords(drop=True) for name, array in found.items()})

    def reference(self, lens: Lens, prompt: Prompt) -> xr.Dataset:
        if not self.controls:
            return xr.Dataset()
        names = [form.format(name) for name in STATISTICS for form in ("{}", "control_{}", "{}_p")]
        return self._align(lens, prompt, self.controls)[names]
