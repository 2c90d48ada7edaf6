"""Runs passes under whatever edits and raw hooks are attached."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwise.core import backend
from headwise.core.anatomy import Anatomy
from headwise.core.batch import Batch
from headwise.core.forward import Pass
from headwise.core.kernels import Kernels
from headwise.core.memory import chunk_tokens
from headwise.core.past import Past
from headwise.core.points import Point
from headwise.core.taps import Place, Readings, Tap
from headwise.core.vision.base import Features, Inputs, Vision, image_mask
from headwise.records.errors import HeadwiseError
from headwise.records.picture import Picture

if TYPE_CHECKING:
    from headwise.core.trunk import Trunk


Seen = dict[Picture, Features]


class Outcome(NamedTuple):
    readings: Readings
    past: Past | None
    """Keys and values of every column, if they were asked for."""


class Engine:
    def __init__(
        self, anatomy: Anatomy, hook_points: Mapping[Point, nn.Module], processor: Any
    ) -> None:
        self.anatomy = anatomy
        self.edits: tuple[Tap, ...] = ()
        self.closed = False
        self.chunk_tokens = chunk_tokens(anatomy)
        """How many tokens one pass over variants takes. It halves when memory runs out."""
        self.lent_trunk: Trunk | None = None
        self._hook_points = hook_points
        self._remembered: Callable[[Picture], Features] | None = None
        self._kernels = Kernels(anatomy)
        sight = anatomy.family.vision
        self._vision = sight(anatomy.model, processor) if sight else None

    @property
    def vision(self) -> Vision:
        if self._vision is None:
            name = self.anatomy.model.name_or_path or type(self.anatomy.model).__name__
            raise HeadwiseError(f"{name} is a text model, and takes no image.")
        return self._vision

    def features(self, picture: Picture, inputs: Inputs | None = None) -> Features:
        """A picture's embeddings, from the vision tower."""
        with backend.without_dropout(self.anatomy), self._kernels.lent():
            return self.vision.features(picture, inputs)

    @torch.no_grad()
    def look_at(self, pictures: Iterable[Picture], seen: Seen) -> None:
        """Add the pictures that `seen` lacks to it."""
        for picture in pictures:
            if picture not in seen:
                seen[picture] = (self._remembered or self.features)(picture)

    @contextmanager
    def remembering_pictures(self) -> Iterator[None]:
        """Calls in this block share the last two pictures' embeddings. Keep the tower fixed."""
        before, self._remembered = self._remembered, lru_cache(2)(self.features)
        try:
            yield
        finally:
            self._remembered = before

    @property
    def raw_hooks(self) -> dict[Point, nn.Module]:
        """While there is one, passes must see the whole sequence and the caller's own batch."""
        return {
            point: module
            for point, module in self._hook_points.items()
            if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        }

    def run(
        self,
        batch: Batch,
        reads: Iterable[Tap] = (),
        *,
        writes: Iterable[Tap] = (),
        past: Past | None = None,
        seen: Seen | None = None,
        first_layer: int = 0,
        keep: bool = False,
        unfused: bool = False,
        stock_kernels: bool = False,
    ) -> Outcome:
        """One pass over the columns after `past`.

        `seen` holds the embeddings of pictures, and gains any that it lacks.
        Blocks below `first_layer` are skipped, for a write to supply the stream there. `keep`
        returns keys and values. `unfused` allows a second derivative. `stock_kernels` lets
        gradients reach the weights.
        """
        if self.closed:
            raise HeadwiseError(
                "This Lens is closed. Make a new one with hw.Lens(model, tokenizer)."
            )
        start = past.width if past else 0
        inputs = self._picture_taps(batch, start, {} if seen is None else seen)
        inputs += [_OFFSETS] if any(prompt.offsets for prompt in batch.prompts) else []
        one = Pass(
            self.anatomy,
            batch,
            past,
            edits=[*inputs, *self.edits],
            hooks=self.raw_hooks,
            writes=writes,
            reads=reads,
            first_layer=first_layer,
            keep=keep,
            unfused=unfused,
        )
        with nullcontext() if stock_kernels else self._kernels.lent():
            one.run(**self._vision.pass_inputs(batch, start) if self._vision else {})
        return Outcome(one.readings, Past(tuple(one.kept), one.notes) if keep else None)

    def _picture_taps(self, batch: Batch, start: int, seen: Seen) -> list[Tap]:
        """The tower runs only for a pass that includes image tokens."""
        pictures = dict.fromkeys(picture for prompt in batch.prompts for picture in prompt.pictures)
        if not pictures or not image_mask(batch)[:, start:].any():
            return []
        self.look_at(pictures, seen)
        return [Tap(Point("embed"), partial(_place_pictures, seen))]


@contextmanager
def with_gradients() -> Iterator[None]:
    """Track gradients even where the caller has switched them off, as notebooks often do."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _place_pictures(
    seen: Seen, embeddings: Float[Tensor, "batch row d_model"], place: Place
) -> Float[Tensor, "batch row d_model"]:
    mask = image_mask(place.batch)
    inside = mask[:, list(place.columns)]
    rows = []
    for prompt, whole, own in zip(place.batch.prompts, mask, inside, strict=True):
        if prompt.pictures:
            features = torch.cat([seen[picture] for picture in prompt.pictures]).to(embeddings)
            rows.append(features[int(whole[: place.columns[0]].sum()) :][: int(own.sum())])
    inside = inside[..., None].to(embeddings.device)
    placed = embeddings.new_zeros(len(mask), *embeddings.shape[1:]).masked_scatter(
        inside, torch.cat(rows)
    )
    return torch.where(inside, placed, embeddings)


def _add_offsets(
    embeddings: Float[Tensor, "batch row d_model"], place: Place
) -> Float[Tensor, "batch row d_model"]:
    prompts, positions = place.batch.prompts, place.positions
    total = torch.zeros(len(prompts), *embeddings.shape[1:], dtype=torch.float64)
    for row, prompt in enumerate(prompts):
        for offset in prompt.offsets:
            here = positions[row % len(positions), :, None] == prompt.spans[offset.span]
            columns, members = here.nonzero(as_tuple=True)
            total[row, columns] += offset.values[members]
    return embeddings + total.to(embeddings)


_OFFSETS = Tap(Point("embed"), _add_offsets)
