"""Visual contrastive decoding (Leng et al., arXiv 2311.16922)."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.generation.continuation import Continuation
from headwise.core.generation.decoders import Decoder, Greedy
from headwise.core.lens import Lens, Promptable
from headwise.records.arguments import is_several
from headwise.records.errors import (
    HeadwiseError,
    UnknownNameError,
    require_choice,
    require_count,
    require_number,
)
from headwise.records.picture import Noise
from headwise.records.prompt import Prompt

StepLogits = Float[Tensor, "batch vocab"]
_NOISE_STEPS = 1000
_TRACED = ("clean_logit", "contrast_logit", "plain_choice", "plausible")


def noise_levels(step: int) -> tuple[float, float]:
    """The factors on the picture and on the noise, after `step` steps of diffusion."""
    rates = (
        1e-5 + (0.005 - 1e-5) * torch.linspace(-6, 6, _NOISE_STEPS, dtype=torch.float64).sigmoid()
    )
    kept = float((1 - rates[: step + 1]).prod())
    return math.sqrt(kept), math.sqrt(1 - kept)


def contrasted(clean: StepLogits, contrast: StepLogits, alpha: float, beta: float) -> StepLogits:
    cutoff = clean.amax(-1, keepdim=True) + (math.log(beta) if beta else -math.inf)
    return (clean + alpha * (clean - contrast)).masked_fill(clean < cutoff, -torch.inf)


@dataclass(frozen=True)
class VCD(Decoder):
    """Choose from (1 + alpha)·logits − alpha·(the logits with the picture noised).

    Tokens less than `beta` times as likely as the likeliest are ruled out first. `contrast` is
    another prompt, or one for each, to use in place of the noised one. `decoding` chooses from the
    result, greedily by default. Edits apply to both branches unless `edit_contrast` is False.
    """

    alpha: float = 1.0
    beta: float = 0.1
    _: KW_ONLY
    noise_step: int = 500
    seed: int = 0
    contrast: Promptable | Sequence[Promptable] | None = None
    edit_contrast: bool = True
    decoding: Decoder = field(default_factory=Greedy)

    def __post_init__(self) -> None:
        require_number("alpha", self.alpha)
        require_count("seed", self.seed, least=0)
        require_count("noise_step", self.noise_step, least=0)
        if not 0 <= self.beta <= 1 or self.noise_step >= _NOISE_STEPS:
            raise HeadwiseError("VCD needs beta from 0 to 1, and noise_step from 0 to 999.")
        require_choice("value for edit_contrast", str(self.edit_contrast), ["True", "False"])
        if not isinstance(self.decoding, Decoder) or isinstance(self.decoding, VCD):
            raise HeadwiseError(f"VCD cannot choose its tokens with {self.decoding!r}.")

    def noised(self, prompt: Prompt) -> Prompt:
        """The prompt of the second branch, which runs like any other."""
        if not prompt.pictures:
            raise HeadwiseError(
                "VCD noises the picture, and this prompt has none. Give the prompt to contrast "
                "with: VCD(contrast=...)."
            )
        pictures = (
            replace(
                picture, noise=Noise(*noise_levels(self.noise_step), prompt.seed(self.seed, index))
            )
            for index, picture in enumerate(prompt.pictures)
        )
        return replace(prompt, pictures=tuple(pictures))

    def decode(self, lens: Lens, start: Continuation, max_new_tokens: int) -> list[Continuation]:
        prompts = start.batch.prompts
        if self.contrast is None:
            others = list(map(self.noised, prompts))
        else:
            others = [prompt.without_target() for prompt in lens.as_prompts(self.contrast)]
            others = others if is_several(self.contrast) else others * len(prompts)
        if len(others) != len(prompts):
            raise HeadwiseError(
                f"VCD has {len(others)} contrast prompts for {len(prompts)} prompts."
            )
        both = start.beside([replace(other, editable=self.edit_contrast) for other in others])
        lens.cfg.require_fits(
            both.start + max_new_tokens - 1, "The contrast prompt with its answer"
        )
        log = torch.empty(len(prompts), 0, len(_TRACED))
        paired = _Paired(**_fields_of(both), settings=self, log=log)
        try:
            return self.decoding.decode(lens, paired, max_new_tokens)
        except UnknownNameError as error:
            if self.contrast is None or not self.edit_contrast:
                raise
            raise HeadwiseError(
                f"{error} Edits also apply to VCD's contrast prompt, unless edit_contrast=False."
            ) from error


def _fields_of(sequences: Continuation) -> dict[str, Any]:
    return {f.name: getattr(sequences, f.name) for f in fields(Continuation) if f.init}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Paired(Continuation):
    """Shows a decoder the first half of the batch. The second half is the contrast's."""

    settings: VCD
    log: Float[Tensor, "batch step traced"]

    @property
    def size(self) -> int:
        return self.batch.size // 2

    @property
    def logits(self) -> StepLogits:
        clean, contrast = super().logits.chunk(2)
        return contrasted(clean, contrast, self.settings.alpha, self.settings.beta)

    @property
    def history(self) -> Tensor:
        return self.log

    def resumed(self, generated: Int[Tensor, "batch step"], history: Tensor | None) -> Continuation:
        sequences = self._both([0] * len(generated))
        return self.moved(sequences, torch.cat([generated, generated]), log=history)

    def _both(self, sequences: Sequence[int]) -> list[int]:
        return [*sequences, *(sequence + self.size for sequence in sequences)]

    def _logged(self, sequences: list[int], ids: Int[Tensor, " batch"]) -> Tensor:
        clean, contrast = super().logits.chunk(2)
        picked, plausible = (sequences, ids.to(clean.device)), self.logits.isfinite().sum(1)
        values = clean[picked], contrast[picked], clean.argmax(1)[sequences], plausible[sequences]
        entries = torch.stack([x.float() for x in values], 1).cpu()
        return torch.cat([self.log[sequences], entries[:, None]], 1)

    def extend(
        self, ids: Int[Tensor, " batch"], sequences: Sequence[int] | None = None
    ) -> Continuation:
        sequences = list(range(self.size) if sequences is None else sequences)
        return self.moved(
            self._both(sequences), ids.repeat(2)[:, None], log=self._logged(sequences, ids)
        )

    def fork(self, sequences: Sequence[int]) -> Continuation:
        return self.moved(self._both(sequences), log=self.log[list(sequences)])

    def rewind(self, steps: int) -> Continuation:
        return replace(super().rewind(steps), log=self.log[:, :steps])  # type: ignore[call-arg]

    def ending(self, sequence: int, id_: int | None = None) -> Continuation:
        log = (
            self.log[sequence] if id_ is None else self._logged([sequence], torch.tensor([id_]))[0]
        )
        traced = {name: ("token", x.numpy()) for name, x in zip(_TRACED, log.T, strict=True)}
        plain = Continuation(**_fields_of(super().ending(sequence, id_)))
        return plain.with_trace(xr.Dataset(traced, attrs={"VCD": repr(self.settings)}))
