"""The TransformerLens face of a `Lens`: hook points, raw hooks and the activation cache."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from headwise.core.anatomy import Anatomy
from headwise.core.batch import Batch
from headwise.core.engine import Engine
from headwise.core.memory import require_room
from headwise.core.points import SITES, WEIGHT_SITES, Point, axis_sizes, hookable_points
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

    def __init__(self, anatomy: Anatomy, processor: Any) -> None:
        super().__init__()
        self.cfg = anatomy
        self._points = grow_points(self, anatomy)
        self.setup()
        self.hook_dict = {name: self.hook_dict[name] for name in self._points}  # in running order
        self.eval()
        self.engine = Engine(
            anatomy, {p: self.hook_dict[n] for n, p in self._points.items()}, processor
        )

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
        self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        """Attach raw hooks for the length of a block. Names are checked before any is attached."""
        forward: Any
        backward: Any
        forward, backward = (
            [(name, hook) for names, hook in hooks for name in self._matching(names)]
            for hooks in (fwd_hooks, bwd_hooks)
        )
        with super().hooks(forward, backward, *args, **kwargs):
            yield self

    def add_caching_hooks(self, names_filter: Names = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._matching(names_filter), *args, **kwargs)

    def get_caching_hooks(
        self, names_filter: Names = None, *args: Any, pos_slice: Any = None, **kwargs: Any
    ) -> Any:
        if pos_slice is not None:  # TransformerLens would slice the heads of rot_q and rot_k
            raise HeadwiseError("For pos_slice, use run_with_cache.")
        return super().get_caching_hooks(self._matching(names_filter), *args, **kwargs)

    def _cached_points(
        self, names: Names, batch: Batch, copies: int, max_bytes: int | None
    ) -> list[Point]:
        """The points that a filter names, if `copies` of their tensors fit in memory."""
        points = [self._points[name] for name in self._matching(names)]
        sizes = axis_sizes(self.cfg, rows=batch.width, keys=batch.width)
        wide = torch.promote_types(self.cfg.dtype, torch.float32)
        n_bytes = sum(
            math.prod(sizes[axis] for axis in SITES[point.site].axes)
            * (wide if point.site in WEIGHT_SITES else self.cfg.dtype).itemsize
            for point in points
        )
        advice = "Narrow names_filter, or keep chosen heads and rows with probes.capture."
        require_room(copies * batch.size * n_bytes, self.cfg.device, advice, max_bytes)
        return points


def stored(tensor: Tensor, point: Point, pos_slice: Any, device: Any) -> Tensor:
    """A tensor as the cache holds it: with no graph, and owning no more memory than it shows."""
    kept = pos_slice.apply(tensor.detach(), dim=SITES[point.site].axis("row"))
    return kept.to(device or kept.device, copy=kept.numel() < tensor.numel())
