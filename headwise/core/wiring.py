"""Torch hooks that carry a model's tensors to the points of one pass, and then go away."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.core.anatomy import Anatomy
from headwise.core.points import Point

Visit = Callable[[Point, Tensor], Tensor]
Rewrite = Callable[[Tensor], Tensor]


class Wires(ExitStack):
    """Everything attached through this is removed when its block ends.

    `is_ours` is false while a user's hook runs the same model, which must not be disturbed.
    """

    def __init__(self, anatomy: Anatomy, visit: Visit, is_ours: Callable[[], bool]) -> None:
        super().__init__()
        self.anatomy, self.visit, self.is_ours = anatomy, visit, is_ours
        self.points: Collection[Point] = ()

    def connect(self, points: Collection[Point]) -> None:
        """Hook only the modules that `points` need. The attention function serves its own sites."""
        self.points = points
        self.embeddings()
        for layer in {point.layer for point in points if point.layer is not None}:
            self.projections(layer)
            self.stream(layer)

    def skip_below(self, layer: int) -> None:
        """Blocks stay in their list, since some models look up a layer's mask by its index."""
        for block in self.anatomy.blocks[:layer]:
            attributes, forward = vars(block.whole), block.whole.forward
            if "forward" in attributes:
                self.callback(attributes.__setitem__, "forward", forward)
            else:
                self.callback(attributes.pop, "forward", None)
            attributes["forward"] = partial(self._passed_through, forward)

    def _passed_through(
        self, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return x if self.is_ours() else forward(x, *args, **kwargs)

    def limit_last_mlp(self, rows: list[int]) -> None:
        """No later position reads the last MLP, so it need only run on the rows that are wanted."""
        if (mlp := self.anatomy.blocks[-1].mlp) is None:
            return
        shapes = []

        def narrowed(x: Tensor) -> Tensor:
            shapes.append(x.shape)
            return x[:, rows]

        def widened(x: Tensor) -> Tensor:
            index = torch.tensor(rows, dtype=torch.long, device=x.device)
            return x.new_zeros(shapes.pop()).index_copy(1, index, x)

        if rows:
            self.before(mlp, narrowed)
            self.after(mlp, widened)

    def before(self, module: nn.Module, rewrite: Rewrite) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...]) -> Any:
            return (rewrite(args[0]), *args[1:]) if self.is_ours() else None

        self.enter_context(module.register_forward_pre_hook(hook))

    def after(self, module: nn.Module, rewrite: Rewrite) -> None:
        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if not self.is_ours():
                return None
            return (rewrite(output[0]), *output[1:]) if type(output) is tuple else rewrite(output)

        self.enter_context(module.register_forward_hook(hook))

    def at_output(self, module: nn.Module | None, point: Point) -> None:
        if module is not None and point in self.points:
            self.after(module, partial(self.visit, point))

    def embeddings(self) -> None:
        self.at_output(self.anatomy.embed, Point("embed"))
        self.at_output(self.anatomy.pos_embed, Point("pos_embed"))

    def projections(self, layer: int) -> None:
        anatomy, modules = self.anatomy, self.anatomy.blocks[layer].qkv
        points = [Point(site, layer) for site in "qkv"]

        def by_head(point: Point, x: Tensor) -> Tensor:
            return self.visit(point, x.unflatten(-1, (-1, anatomy.d_head))).flatten(-2)

        def side_by_side(x: Tensor) -> Tensor:
            counts = (anatomy.n_heads, anatomy.n_key_value_heads, anatomy.n_key_value_heads)
            parts = x.split([count * anatomy.d_head for count in counts], -1)
            return torch.cat(list(map(by_head, points, parts)), -1)

        def interleaved(x: Tensor) -> Tensor:
            parts = x.unflatten(-1, (anatomy.n_heads, -1)).chunk(3, -1)
            return torch.cat(list(map(self.visit, points, parts)), -1).flatten(-2)

        if len(modules) == 1:
            if any(point in self.points for point in points):
                self.after(modules[0], interleaved if anatomy.family.interleaved else side_by_side)
            return
        for module, point in zip(modules, points, strict=True):
            if point in self.points:
                self.after(module, partial(by_head, point))

    def stream(self, layer: int) -> None:
        block = self.anatomy.blocks[layer]
        if (pre := Point("resid_pre", layer)) in self.points:
            self.before(block.whole, partial(self.visit, pre))
        self.at_output(block.attn_out, Point("attn_out", layer))
        self.at_output(block.mlp_out, Point("mlp_out", layer))
        if block.after_mid and (mid := Point("resid_mid", layer)) in self.points:
            # No module returns the stream here, and the block holds on to its own copy. So its
            # last sum is done again, for an edit or a gradient to take both branches.
            terms: list[Tensor] = []

            def kept(x: Tensor) -> Tensor:
                terms.append(x)
                return x

            self.before(block.after_mid, lambda x: kept(self.visit(mid, x)))
            self.after(block.mlp_out, kept)
            self.after(block.whole, lambda x: (terms.pop() + terms.pop()).view_as(x))
        self.at_output(block.whole, Point("resid_post", layer))
