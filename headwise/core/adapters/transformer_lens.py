"""The TransformerLens face of a `Lens`: hook points, raw hooks and the activation cache."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import Slice
from transformers import PreTrainedModel

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.forward import RawHooks
from headwise.core.passes.memory import require_room
from headwise.core.passes.sites import SITES, WEIGHT_SITES, Point, axis_sizes, hookable_points
from headwise.core.scopes import Scopes
from headwise.records.errors import HeadwiseError, unknown

Names = str | Sequence[str] | Callable[[str], bool] | None
Hooks = Iterable[tuple[Names, Callable[..., Any]]]


def grow_points(root: nn.Module, anatomy: Anatomy) -> dict[str, Point]:
    """Give `root` a `HookPoint` under each point's name."""
    root.blocks = nn.ModuleList(nn.Module() for _ in anatomy.blocks)
    for block in root.blocks:
        # The cache finds what writes to the stream by these two names.
        block.attn, block.mlp = nn.Module(), nn.Module()
        vars(block)["mlp_input_includes_attn"] = bool(anatomy.family.after_mid)
    points = {point.name: point for point in hookable_points(anatomy)}
    for name in points:
        parent, _, leaf = name.rpartition(".")
        root.get_submodule(parent).add_module(leaf, HookPoint())
    return points


class HookedModel(HookedRootModule):
    """Only hook points are sub-modules. The model stays outside, where `setup` cannot mark it."""

    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__()
        self._anatomy = anatomy
        self._points = grow_points(self, anatomy)
        self.setup()
        self.hook_dict = {name: self.hook_dict[name] for name in self._points}  # in running order
        self.eval()
        self._hook_blocks = Scopes[dict[Point, HookPoint]]()
        self._hook_tables = [
            (self._points[name], p, p._forward_hooks, p._forward_pre_hooks, p._backward_hooks)
            for name, p in self.hook_dict.items()
        ]

    @property
    def cfg(self) -> Anatomy:
        """The model's sizes, and its modules as they are now."""
        if (present := self._anatomy.current()) is not self._anatomy:
            self._anatomy = present
        return present

    @property
    def model(self) -> PreTrainedModel:
        return self._anatomy.model

    @property
    def raw_hooks(self) -> RawHooks:
        """Those of `add_hook`, and then those of the caller's blocks."""
        found = {point: [p] for point, p, a, b, c in self._hook_tables if a or b or c}
        for block in self._hook_blocks.current():
            for point, hook_point in block.items():
                found.setdefault(point, []).append(hook_point)
        return found

    # Through these, `zero_grad`, `requires_grad_` and optimisers reach the model.
    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self.model.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)

    def _apply(self, *_: Any, **__: Any) -> Any:
        raise HeadwiseError("A Lens holds no weights to move or cast. Use lens.model.to(...).")

    def _matching(self, names: Names) -> list[str]:
        if names is None:
            return list(self._points)
        if callable(names):
            found = list(filter(names, self._points))
        else:
            found = [names] if isinstance(names, str) else list(names)
        for name in found:
            if name not in self._points:
                raise unknown("hook point", name, self._points)
        if not found:
            raise HeadwiseError("The filter matches no hook point. lens.hook_dict lists them all.")
        return found

    def add_hook(self, name: Names, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for matched in self._matching(name):
            super().add_hook(matched, hook, *args, **kwargs)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Raw hooks for the calls inside a block. Names are checked before any is attached."""
        given: dict[Literal["fwd", "bwd"], Hooks] = {"fwd": fwd_hooks, "bwd": bwd_hooks}
        hooks = [
            (name, hook, direction)
            for direction, pairs in given.items()
            for names, hook in pairs
            for name in self._matching(names)
        ]
        # The block has hook points of its own, so nothing is left to take off the Lens's.
        own: dict[Point, HookPoint] = {}
        for name, hook, direction in hooks:
            hook_point = self.hook_dict[name]
            if reset_hooks_end:
                context, hook_point = (
                    hook_point.ctx,
                    own.setdefault(self._points[name], HookPoint()),
                )
                hook_point.name, hook_point.ctx = name, context
            hook_point.add_hook(hook, direction)
        with self._hook_blocks.opened(own):
            yield self
        if reset_hooks_end and clear_contexts:
            self.clear_contexts()

    def add_caching_hooks(self, names_filter: Names = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._matching(names_filter), *args, **kwargs)

    def get_caching_hooks(
        self, names_filter: Names = None, *args: Any, pos_slice: Any = None, **kwargs: Any
    ) -> Any:
        if pos_slice is not None:  # TransformerLens would slice the heads of rot_q and rot_k
            raise HeadwiseError("For pos_slice, use run_with_cache.")
        return super().get_caching_hooks(self._matching(names_filter), *args, **kwargs)

    def _cached_points(
        self, names: Names, batch: Batch, rows: int, copies: int, max_bytes: int | None
    ) -> list[Point]:
        """The points that a filter names, if `copies` of their tensors fit in memory."""
        points = [self._points[name] for name in self._matching(names)]
        sizes = axis_sizes(self.cfg, rows=rows, keys=batch.width)
        wide = torch.promote_types(self.cfg.dtype, torch.float32)
        n_bytes = sum(
            math.prod(sizes[axis] for axis in SITES[point.site].axes)
            * (wide if point.site in WEIGHT_SITES else self.cfg.dtype).itemsize
            for point in points
        )
        advice = "Narrow names_filter, or keep chosen heads and rows with probes.capture."
        require_room(copies * batch.size * n_bytes, self.cfg.device, advice, max_bytes)
        return points


def stored(tensor: Tensor, point: Point, order: Slice, device: str | torch.device | None) -> Tensor:
    """A tensor as the cache holds it: with no graph, and in the order of the caller's slice."""
    return order.apply(tensor.detach(), dim=SITES[point.site].axis("row")).to(device)


def sliced_columns(pos_slice: Any, width: int) -> tuple[list[int] | None, Slice]:
    """The columns to compute, if not all, and how the caller's are picked from those."""
    if (given := Slice.unwrap(pos_slice)).mode == "identity":
        return None, given
    columns, order = given.apply(torch.arange(width)).unique(return_inverse=True)
    if not len(columns):
        raise HeadwiseError(f"pos_slice={pos_slice!r} selects none of the {width} positions.")
    return columns.tolist(), Slice(order.tolist())
