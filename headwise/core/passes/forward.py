"""One forward pass of the user's model, with taps and hooks on it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.attention import Mask, Outputs, Queries
from headwise.core.passes.borrowing import Loan, paused
from headwise.core.passes.kernels import has_tangent
from headwise.core.passes.keys_values import KeysValues, Segment, Segments, joined
from headwise.core.passes.layer_attention import LayerAttention
from headwise.core.passes.memory import PassSize
from headwise.core.passes.module_hooks import ModuleHooks
from headwise.core.passes.sites import WEIGHT_SITES, Point
from headwise.core.passes.taps import Form, Note, Place, Readings, Tap, whole
from headwise.records.errors import HeadwiseError

RawHooks = Mapping[Point, Sequence[nn.Module]]
"""The hook points that have hooks on them."""

_LOGITS = Point("logits")
# Any other tensor that a model hands to attention would change what it computes.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class _AllRead(Exception):
    """Ends a pass whose remaining layers nobody asked for."""


def _by_point(taps: Iterable[Tap]) -> dict[Point, list[Tap]]:
    grouped = defaultdict(list)
    for tap in taps:
        grouped[tap.point].append(tap)
    return dict(grouped)


class Pass:
    """Computes the columns of `batch` that follow `past`.

    At each point the order is: `inputs`, `edits`, raw `hooks`, `writes`, `reads`.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        batch: Batch,
        past: KeysValues | None,
        *,
        inputs: Sequence[Tap],
        edits: Sequence[Tap],
        hooks: RawHooks,
        writes: Iterable[Tap],
        reads: Iterable[Tap],
        first_layer: int,
        keep: bool,
        unfused: bool,
    ) -> None:
        self.anatomy, self.batch, self.past = anatomy, batch, past
        self.columns = range(past.width if past else 0, batch.width)
        notes = [tap for tap in edits if isinstance(tap, Note)]
        fitted = (tap.fitted(batch, self.columns) for tap in edits if not isinstance(tap, Note))
        self.edits, self.writes = _by_point([*inputs, *filter(None, fitted)]), _by_point(writes)
        self.reads = _by_point([*notes, *reads])
        self.notes: dict[Any, Segments] = {}
        self.hooks, self.keep, self.unfused = hooks, keep, unfused
        self.autocast = anatomy.autocast
        self.points = {*self.edits, *hooks, *self.writes, *self.reads}
        self.unvisited = {p for p in self.points if p.layer is None or p.layer >= first_layer}
        self.readings: Readings = {}
        self.kept: list[Segments] = []
        self.first_layer = self.attended = first_layer

    def run(self, loan: Loan, more: Mapping[str, Tensor]) -> None:
        """`more` holds a family's own arguments for the model."""
        anatomy, batch, device = self.anatomy, self.batch, self.anatomy.device
        self.known_tensors = {*_KNOWN_TENSORS, *more}
        start = self.columns.start
        rows = self._logit_rows
        positions = batch.positions[:, start:].clamp(min=0)
        if Point("pos_embed") in self.points:
            positions = positions.expand(batch.size, -1)
        inputs = {
            "input_ids": batch.ids[:, start:].clone(memory_format=torch.contiguous_format),
            # Always given, or transformers guesses at padding and packing from the ids.
            "attention_mask": batch.positions.expand(batch.size, -1).ge(0),
            "position_ids": positions,
        }
        last = anatomy.n_layers - 1
        needed = self._rows_wanted([Point("mlp_out", last), Point("resid_post", last), _LOGITS])
        spared = not (
            needed is self.columns or self.hooks or Point("resid_mid", last) in self.points
        )
        loan.route_attention(self)
        module_hooks = ModuleHooks(loan, self._visit)
        module_hooks.skip_below(self.first_layer)
        if spared:
            module_hooks.limit_last_mlp([column - start for column in needed])
        if rows is not self.columns:
            module_hooks.limit_logits([column - start for column in rows])
        module_hooks.connect(self.points)
        with suppress(_AllRead):
            logits = anatomy.model(
                **{name: x.to(device) for name, x in {**inputs, **more}.items()},
                use_cache=False,
                output_attentions=False,
                output_hidden_states=False,
                return_dict=True,
            ).logits
            self._require_attended(anatomy.n_layers)
            self._visit(_LOGITS, logits, rows)

    @property
    def _logit_rows(self) -> Sequence[int]:
        return self.columns if self.hooks else self._rows_wanted([_LOGITS])

    def size(self) -> PassSize:
        """What its memory depends on."""
        anatomy, weights = self.anatomy, []
        for layer in {p.layer for p in self.points if p.site in WEIGHT_SITES}:
            rows, heads = self._watched(layer or 0)
            weights.append(len(rows) * (anatomy.n_heads if heads is None else len(heads)))
        tracked = torch.is_grad_enabled()
        if tracked and (self.unfused or anatomy.is_never_fused):
            weights = [len(self.columns) * anatomy.n_heads] * anatomy.n_layers
        reduces = any(tap.fn is not whole for tap in self._taps_at([_LOGITS]))
        shape = self.batch.size, len(self.columns), self.batch.width
        return PassSize(*shape, len(self._logit_rows), weights, self.keep, tracked, reduces)

    def _require_attended(self, layers: int) -> None:
        if self.attended != layers:
            raise HeadwiseError(
                f"The attention of {type(self.anatomy.model).__name__} does not come through "
                "transformers' attention interface, so headwise cannot see its heads."
            )

    def _rows_wanted(self, points: Sequence[Point]) -> Sequence[int]:
        """The columns that any tap on `points` needs; `self.columns` itself if that is all."""
        if any(point in self.hooks for point in points):
            return self.columns
        wanted = [tap.positions(self.batch.prompts[0]) for tap in self._taps_at(points)]
        if any(columns is None for columns in wanted):
            return self.columns
        return sorted({column for columns in wanted for column in columns or ()})

    def _taps_at(self, points: Sequence[Point]) -> list[Tap]:
        groups = (self.edits, self.writes, self.reads)
        return [tap for group in groups for point in points for tap in group.get(point, ())]

    def _watched(self, layer: int) -> tuple[Sequence[int], list[int] | None]:
        """The rows, and the heads if not all, whose attention weights some tap needs."""
        points = [Point(site, layer) for site in WEIGHT_SITES]
        rows, wanted = self._rows_wanted(points), [tap.heads for tap in self._taps_at(points)]
        if any(point in self.hooks for point in points) or None in wanted:
            return rows, None
        heads = sorted({head for heads in wanted for head in heads or ()})
        return rows, heads if len(heads) < self.anatomy.n_heads else None

    def _visit(
        self, point: Point, x: Tensor, columns: Sequence[int] | None = None, **layer: Any
    ) -> Tensor:
        if point not in self.points:
            return x
        if x.ndim == 2:  # OPT's MLP works on one flat list of tokens
            return self._visit(point, x.unflatten(0, (-1, len(self.columns)))).flatten(0, 1)
        columns = self.columns if columns is None else columns
        x = paused(
            partial(self._served, x, Place(point, self.batch, columns, notes=self.notes, **layer))
        )
        self.unvisited.discard(point)
        if not (self.unvisited or self.keep or self.hooks):
            raise _AllRead
        return x

    def _served(self, x: Tensor, place: Place) -> Tensor:
        point = place.point
        for tap in self.edits.get(point, ()):
            x = tap.written(x, place)
        for hook_point in self.hooks.get(point, ()):
            x = _through_hooks(hook_point, point, x)
        for tap in self.writes.get(point, ()):
            x = tap.written(x, place)
        for tap in self.reads.get(point, ()):
            if isinstance(tap, Note):
                self._note(tap, tap.read(x, place).detach()[:, None, :, None])
            else:
                self.readings[tap] = tap.read(x, place)
        return x

    def _note(self, note: Note, values: Tensor) -> None:
        earlier = self.past.notes[note] if self.past else ()
        self.notes[note] = joined(earlier, Segment(values, values))

    def mask(self, *, local_size: int | None = None, **request: Any) -> Mask | None:
        """The model's own mask for these columns, or None where it is plainly causal."""
        real, width = self.batch.real, self.batch.width
        if real is None and request.get("allow_is_causal_skip") and width <= (local_size or width):
            return None
        request.update(q_offset=self.columns.start, kv_length=width, allow_is_causal_skip=False)
        if real is None:
            # A picture's tokens may see each other both ways, and lie elsewhere in each prompt.
            apart = any(prompt.pictures for prompt in self.batch.prompts)
            request.update(batch_size=len(self.batch.prompts) if apart else 1, attention_mask=None)
        return sdpa_mask(**request)

    def attend(self, module: nn.Module, *tensors: Any, **options: Any) -> Outputs:
        queries, keys, values, mask = tensors
        if self.autocast is None:
            return self._attend(module, queries, keys, values, mask, options)
        # Inputs are cast as the stock kernel's would be, and scores stay in float32.
        queries, keys, values = (x.to(self.autocast) for x in (queries, keys, values))
        with torch.autocast(queries.device.type, enabled=False):
            return self._attend(module, queries, keys, values, mask, options)

    def _attend(
        self,
        module: nn.Module,
        queries: Queries,
        keys: Tensor,
        values: Tensor,
        mask: Mask | None,
        options: Mapping[str, Any],
    ) -> Outputs:
        if (layer := self.anatomy.layer_of.get(module)) is None:
            raise HeadwiseError(
                "An adapter has put a whole copy of an attention module in its place. Merge it "
                "first, with merge_and_unload()."
            )
        self._require_attended(layer)
        self.attended += 1
        for option, value in options.items():
            if isinstance(value, Tensor) and option not in self.known_tensors:
                raise HeadwiseError(
                    f"{type(module).__name__} uses {option}, a kind of attention that headwise "
                    "does not support."
                )
        queries = self._visit_by_row(Point("rot_q", layer), queries)
        keys = self._visit_by_row(Point("rot_k", layer), keys)
        segments = joined(self.past.layers[layer] if self.past else (), Segment(keys, values))
        if self.keep:
            self.kept.append(tuple(Segment(k.detach(), v.detach()) for k, v in segments))

        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        form = Form(scale, options.get("softcap"), options.get("s_aux"))
        plain = form.softcap is None and form.sinks is None
        fusable = plain and not (self.unfused or any(map(has_tangent, (queries, keys, values))))
        heads = LayerAttention(
            module, queries, segments, mask, form, self.columns, self.batch.real is not None
        )
        z = heads.outputs(
            *self._watched(layer),
            partial(self._visit_weights, layer),
            fusable=fusable,
            logs=Point("log_pattern", layer) in self.points,
        )
        return self._visit(Point("z", layer), z)

    def _visit_weights(self, layer: int, site: str, x: Tensor, **place: Any) -> Tensor:
        return self._visit(Point(site, layer), x, **place)

    def _visit_by_row(
        self, point: Point, x: Float[Tensor, "batch head row d_head"]
    ) -> Float[Tensor, "batch head row d_head"]:
        return self._visit(point, x.transpose(1, 2)).transpose(1, 2) if point in self.points else x


def _through_hooks(hook_point: nn.Module, point: Point, x: Tensor) -> Tensor:
    # A copy, so that a hook working in place harms neither autograd nor an earlier capture.
    copy = x.clone()
    if torch.is_grad_enabled() and hook_point._backward_hooks:
        copy.requires_grad_()  # with frozen weights, nothing else would call the backward hook
    hooked = hook_point(copy)
    if not isinstance(hooked, Tensor) or hooked.shape != x.shape:
        got = list(hooked.shape) if isinstance(hooked, Tensor) else type(hooked).__name__
        raise HeadwiseError(
            f"A hook on {point.name} returned {got}. Return None or a tensor of {list(x.shape)}."
        )
    return hooked.to(x)
