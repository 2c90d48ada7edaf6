"""A model with its edits and raw hooks, as they are for one call."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.vision.base import (
    Features,
    PictureInputs,
    Seen,
    Vision,
    image_mask,
    required,
)
from headwise.core.passes.borrowing import Around, Loan, Rewiring, borrow
from headwise.core.passes.forward import Pass, RawHooks
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.keys_values import KeysValues
from headwise.core.passes.memory import explained, require_pass_fits, require_room
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Readings, Tap
from headwise.records.errors import HeadwiseError
from headwise.records.picture import Picture
from headwise.records.prompt import Prompt


@dataclass(frozen=True)
class Engine:
    anatomy: Anatomy
    vision: Vision | None
    edits: tuple[Tap, ...]
    hooks: RawHooks
    remembered: Callable[[Picture], Features] | None
    """Gives the embeddings of pictures, for a caller that keeps them between calls."""

    @cached_property
    def conditions(self) -> Hashable:
        """What a result depends on, beside the model and the prompt."""
        hooks = [key for each in chain(*self.hooks.values()) for key in each._forward_hooks]
        return self.edits, tuple(hooks), self.anatomy.autocast

    def may_share(self, width: int) -> bool:
        """A raw hook may do anything, so it must see whole sequences and the caller's own batch."""
        return not self.hooks and width <= self.anatomy.steady_context

    def usable(self, past: KeysValues | None, width: int) -> KeysValues | None:
        return (
            past if past and self.may_share(width) and past.conditions == self.conditions else None
        )

    def whole_pictures(self, prompt: Prompt, start: int, stop: int) -> range:
        """Columns widened so as to split no picture whose tokens see each other both ways."""
        if prompt.pictures and self.vision and self.vision.bidirectional:
            for first, *_, last in map(prompt.picture_positions, range(len(prompt.pictures))):
                start = first if first < start <= last else start
                stop = last + 1 if first < stop <= last else stop
        return range(start, stop)

    def needed(self, prompt: Prompt, taps: Sequence[Tap]) -> range:
        """From the first column that a tap names to the last that any depends on."""
        named = [tap.positions(prompt) or (0, len(prompt) - 1) for tap in taps]
        if (last := max(map(max, named))) >= len(prompt):
            raise HeadwiseError(f"There is no position {last} in this {len(prompt)}-token prompt.")
        return self.whole_pictures(prompt, min(map(min, named)), last + 1)

    def features(
        self, picture: Picture, inputs: PictureInputs | None = None, *, unfused: bool = False
    ) -> Features:
        """A picture's embeddings, from the vision tower."""
        vision = required(self.vision, self.anatomy.model)

        if inputs and torch.is_grad_enabled() and inputs["pixel_values"].requires_grad:
            advice = "A gradient for its pixels needs that much. Use fewer tiles."
            require_room(vision.graph_bytes(inputs, unfused=unfused), self.anatomy.device, advice)

        def work(loan: Loan) -> Features:
            loan.use_faster_kernels()
            with sdpa_kernel(SDPBackend.MATH) if unfused else nullcontext():
                return vision.features(picture, inputs)

        return borrow(self.anatomy, work)

    @with_gradients(False)
    def look_at(self, pictures: Iterable[Picture], seen: Seen) -> None:
        """Add the pictures that `seen` lacks to it."""
        for picture in pictures:
            if picture not in seen:
                seen[picture] = (self.remembered or self.features)(picture)

    def run(
        self,
        batch: Batch,
        reads: Iterable[Tap] = (),
        *,
        writes: Iterable[Tap] = (),
        past: KeysValues | None = None,
        seen: Seen | None = None,
        first_layer: int = 0,
        keep: bool = False,
        unfused: bool = False,
        stock_kernels: bool = False,
        around: Mapping[nn.Module, Around] | None = None,
        before: Mapping[nn.Module, Rewiring] | None = None,
        ungrouped: bool = False,
    ) -> tuple[Readings, KeysValues | None]:
        """One pass over the columns after `past`, and with `keep`, the keys and values of all.

        `seen` gains any picture that it lacks. Blocks below `first_layer` are skipped, for a write
        to supply the stream there. `unfused` allows a second derivative. `stock_kernels` lets
        gradients reach the weights. `around` rewrites some modules' outputs, before any edit, and
        `before` their inputs. `ungrouped` readies attention for writes that widen k and v.
        """
        if batch.real is not None and batch.width > self.anatomy.steady_context:
            raise HeadwiseError(
                f"Past {self.anatomy.steady_context:,} tokens, this model's positions depend on "
                "the longest sequence in a pass. Run prompts of different lengths one at a time."
            )
        past, keep = self.usable(past, batch.width), keep and self.may_share(batch.width)
        start = past.width if past else 0

        def work(loan: Loan) -> None:
            for module, rewire in (around or {}).items():
                loan.around(module, rewire)
            for module, change in (before or {}).items():
                loan.before(module, change)
            if ungrouped:
                loan.ungroup()
            if not stock_kernels:
                loan.use_faster_kernels()
            one.run(loan, self.vision.pass_inputs(batch, start) if self.vision else {})

        with with_gradients(torch.is_grad_enabled()):
            one = Pass(
                self.anatomy,
                batch,
                past,
                inputs=self._inputs(batch, start, {} if seen is None else seen),
                edits=self.edits,
                hooks=self.hooks,
                writes=writes,
                reads=reads,
                first_layer=first_layer,
                keep=keep,
                unfused=unfused,
            )
            require_pass_fits(self.anatomy, one.size())
            with explained():
                borrow(self.anatomy, work)
        kept = KeysValues(tuple(one.kept), one.notes, self.conditions) if keep else None
        return one.readings, kept

    def _inputs(self, batch: Batch, start: int, seen: Seen) -> list[Tap]:
        """Writes for pictures and offsets. The tower runs only for a pass with image tokens."""
        taps = [_OFFSETS] if any(prompt.offsets for prompt in batch.prompts) else []
        pictures = dict.fromkeys(picture for prompt in batch.prompts for picture in prompt.pictures)
        if not pictures or not image_mask(batch)[:, start:].any():
            return taps
        self.look_at(pictures, seen)
        width, scale = self.anatomy.d_model, self.anatomy.family.embed_scale
        deeper = range(seen[next(iter(pictures))].shape[-1] // width - 1)
        return [
            Tap(Point("embed"), partial(_place_pictures, seen, 0, scale)),
            *(Tap(Point("image_out", i), partial(_place_pictures, seen, i + 1, 1)) for i in deeper),
            *taps,
        ]


def _place_pictures(
    seen: Seen,
    depth: int,
    scale: float,
    embeddings: Float[Tensor, "batch row d_model"],
    place: Place,
) -> Float[Tensor, "batch row d_model"]:
    mask = image_mask(place.batch)
    inside = mask[:, list(place.columns)]
    parts = []
    for prompt, whole, own in zip(place.batch.prompts, mask, inside, strict=True):
        if prompt.pictures:
            layers = (seen[p].split(embeddings.shape[-1], -1) for p in prompt.pictures)
            features = scale * torch.cat([each[depth] for each in layers]).to(embeddings)
            parts.append(features[int(whole[: place.columns[0]].sum()) :][: int(own.sum())])
    inside = inside[..., None].to(embeddings.device)
    placed = embeddings.new_zeros(len(mask), *embeddings.shape[1:]).masked_scatter(
        inside, torch.cat(parts)
    )
    return torch.where(inside, placed, embeddings)


def _add_offsets(
    embeddings: Float[Tensor, "batch row d_model"], place: Place
) -> Float[Tensor, "batch row d_model"]:
    prompts, positions = place.batch.prompts, place.positions
    total = torch.zeros(len(prompts), *embeddings.shape[1:], dtype=torch.float64)
    for index, prompt in enumerate(prompts):
        for offset in prompt.offsets:
            here = positions[index % len(positions), :, None] == prompt.spans[offset.span]
            columns, members = here.nonzero(as_tuple=True)
            total[index, columns] += offset.values[members]
    return embeddings + total.to(embeddings)


_OFFSETS = Tap(Point("embed"), _add_offsets)
