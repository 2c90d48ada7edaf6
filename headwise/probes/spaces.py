"""What the two losses are differentiated with respect to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual

from headwise.core.lens import Lens
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.memory import require_room
from headwise.core.passes.reading import Reading
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.probes.labelled import to_numpy
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.prompt import Prompt, Where

_MOST_RANKED, _SAMPLE = 1 << 22, 1 << 20


class Slope(NamedTuple):
    """One loss's gradient."""

    at_leaves: Sequence[Tensor]
    entries: Float[Tensor, " n"]
    """In the space's own coordinates, for ranking. For weights they may be a sample."""


@dataclass
class Space:
    """How a pass gains leaves, and what their gradients mean. This one is a span's embeddings."""

    lens: Lens
    prompt: Prompt
    span: Where
    seed: int
    has_own_leaves: ClassVar[bool] = False

    @cached_property
    def tap(self) -> Tap:
        """It also marks where the pass must begin."""
        return Tap(Point("embed"), columns=self.prompt.positions(self.span))

    @property
    def attrs(self) -> dict[str, int]:
        return {}

    @property
    def own_bytes(self) -> int:
        """Of any graph before the pass, with no fused kernel."""
        return 0

    def tracked(self, twice: bool) -> dict[str, Any]:
        """Options of `lens.read`, for one derivative or two."""
        return {}

    def leaves(self, reading: Reading) -> Sequence[Tensor]:
        return [reading.zeros[self.tap]]

    def entries(self, at_leaves: Sequence[Tensor]) -> Float[Tensor, " n"]:
        """Linear, so a second derivative passes through."""
        return torch.cat([precise(x).flatten().to(at_leaves[0].device) for x in at_leaves])

    def inner(self, a: Slope, b: Slope) -> float:
        # In float64: the squares of a sharp head's float32 gradients would underflow.
        return float(np.einsum("i,i", to_numpy(a.entries), to_numpy(b.entries), dtype=np.float64))

    def step(self, slope: Slope) -> Sequence[Tensor]:
        """How each leaf changes in a step of the whole gradient."""
        with with_gradients():
            leaves = [precise(x.detach()).requires_grad_() for x in slope.at_leaves]
            found = gradients(self.entries(leaves), leaves, along=slope.entries)
        return [x.clone() for x in found]

    def moving(self, step: Sequence[Tensor]) -> dict[str, Any]:
        """Options of `lens.read` under which every result carries its derivative along `step`."""
        return {"writes": [Tap(self.tap.point, lambda x, _: _moved(x, step[0]), self.tap.columns)]}


class Tokens(Space):
    def entries(self, at_leaves: Sequence[Tensor]) -> Float[Tensor, " n"]:
        return self.lens.cfg.token_gradient(at_leaves[0]).flatten()


class PixelValues(Space):
    """The processor's pixel tensor: what the tower really reads, so its gradient is exact."""

    has_own_leaves = True

    @cached_property
    def _inputs(self) -> dict[Any, Any]:
        pictures = [self.prompt.pictures[index] for index in self.prompt.pictures_in(self.span)]
        if any(self.prompt.pictures.count(picture) > 1 for picture in pictures):
            raise HeadwiseError(
                "This prompt holds the same picture twice, so its pixels are ambiguous."
            )
        return {picture: self.lens.vision.inputs(picture) for picture in pictures}

    @cached_property
    def _pixels(self) -> list[Tensor]:
        dtype = self.lens.cfg.dtype
        return [each["pixel_values"].to(dtype).requires_grad_() for each in self._inputs.values()]

    @property
    def own_bytes(self) -> int:
        return sum(self.lens.vision.graph_bytes(x, unfused=True) for x in self._inputs.values())

    def _seen(self, pixels: Sequence[Tensor], unfused: bool) -> dict[str, Any]:
        features = {
            picture: self.lens.features(picture, {**inputs, "pixel_values": x}, unfused=unfused)
            for (picture, inputs), x in zip(self._inputs.items(), pixels, strict=True)
        }
        return {"pictures": features}

    def tracked(self, twice: bool) -> dict[str, Any]:
        return self._seen(self._pixels, unfused=twice)

    def leaves(self, reading: Reading) -> Sequence[Tensor]:
        return self._pixels

    def moving(self, step: Sequence[Tensor]) -> dict[str, Any]:
        return self._seen(list(map(_moved, self._pixels, step)), unfused=True)


@dataclass
class AttentionWeights(Space):
    """The matrices that each attention layer really applies, with any adapter and unquantised.

    One's gradient is δᵀx, for its inputs x and the gradient δ at its outputs. Only those two are
    kept, since at 7B each whole gradient would take 8 GB.
    """

    _inputs: dict[nn.Module, Float[Tensor, "pos in"]] = field(default_factory=dict)
    _zeros: dict[nn.Module, Float[Tensor, "1 pos out"]] = field(default_factory=dict)

    has_own_leaves = True

    @cached_property
    def tap(self) -> Tap:
        return Tap(Point("embed"), columns=[0])

    @property
    def attrs(self) -> dict[str, int]:
        return {"spearman_sample": sum(map(len, self._sample))} if self._sample else {}

    def tracked(self, twice: bool) -> dict[str, Any]:
        def add_zero(module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
            self._inputs[module] = x[0].detach().to(output.device)
            self._zeros[module] = output.new_zeros(()).expand_as(output).requires_grad_()
            return output + self._zeros[module]

        modules = [module for block in self.lens.cfg.blocks for module in (*block.qkv, block.out)]
        return {"around": {module: partial(add_zero, module) for module in modules}}

    def leaves(self, reading: Reading) -> Sequence[Tensor]:
        return list(self._zeros.values())

    @cached_property
    def _sample(self) -> list[Int[Tensor, " entry"]]:
        """For each matrix, the entries to rank; none where all can be."""
        sizes = [self._inputs[m].shape[-1] * zero.shape[-1] for m, zero in self._zeros.items()]
        generator, total = torch.Generator().manual_seed(int(self.seed)), sum(sizes)
        if total <= _MOST_RANKED:
            return []
        return [torch.randint(n, (_SAMPLE * n // total,), generator=generator) for n in sizes]

    def entries(self, at_leaves: Sequence[Tensor]) -> Float[Tensor, " n"]:
        found = []
        for index, (delta, x) in enumerate(zip(at_leaves, self._inputs.values(), strict=True)):
            whole = (precise(delta[0].detach()).T @ precise(x)).flatten()
            found.append((whole[self._sample[index]] if self._sample else whole).cpu())
        return torch.cat(found)

    def _steps(self, slope: Slope) -> Iterator[Tensor]:
        for delta, x in zip(slope.at_leaves, map(precise, self._inputs.values()), strict=True):
            yield x @ x.T @ delta.to(x)

    def inner(self, a: Slope, b: Slope) -> float:
        pairs = zip(self._steps(a), b.at_leaves, strict=True)
        return sum(float((step * delta.to(step)).sum()) for step, delta in pairs)

    def step(self, slope: Slope) -> Sequence[Tensor]:
        return [step.cpu() for step in self._steps(slope)]

    def moving(self, step: Sequence[Tensor]) -> dict[str, Any]:
        def moved(change: Tensor, _: Tensor, output: Tensor) -> Tensor:
            return _moved(output, change[:, : output.shape[1]])

        return {"around": {m: partial(moved, x) for m, x in zip(self._zeros, step, strict=True)}}


def _moved(x: Tensor, change: Tensor) -> Tensor:
    return x + make_dual(torch.zeros_like(x), change.to(x))


SPACES = {"embeddings": Space, "tokens": Tokens, "pixels": PixelValues, "weights": AttentionWeights}


def space_of(lens: Lens, prompt: Prompt, name: str, span: Where | None, seed: int) -> Space:
    """`span` is by default the attacked one, else the suffix or the image."""
    require_choice("space", name, SPACES)
    if span is None:
        span = "image" if name == "pixels" and not prompt.is_picture_span(lens.span) else lens.span
    image = prompt.positions("image") if prompt.pictures else ()
    if name == "tokens" and set(prompt.positions(span)) & set(image):
        raise HeadwiseError("Image tokens are not one-hot. Use their embeddings, or their pixels.")
    if name == "tokens":  # each gradient is ranked, which takes several copies in float64
        entries = len(prompt.positions(span)) * lens.cfg.d_vocab
        require_room(32 * entries, torch.device("cpu"), "Use a shorter span, or its embeddings.")
    return SPACES[name](lens, prompt, span, seed)
