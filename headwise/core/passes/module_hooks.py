"""Torch hooks that carry a model's tensors to the points of one pass."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from headwise.core.passes.borrowing import Loan
from headwise.core.passes.sites import Point


class ModuleHooks:
    def __init__(self, loan: Loan, visit: Callable[[Point, Tensor], Tensor]) -> None:
        self.loan, self.anatomy, self.visit = loan, loan.anatomy, visit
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
            self.loan.replace_forward(block.whole, lambda x, *_, **__: x)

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
            batch, _, width = shape = shapes.pop()  # some experts give one flat list of tokens
            whole = x.new_zeros(shape).index_copy(1, index, x.reshape(batch, -1, width))
            return whole if x.ndim == 3 else whole.flatten(0, 1)

        if rows:
            self.loan.before(mlp, narrowed)
            self.loan.after(mlp, widened)

    def limit_logits(self, rows: list[int]) -> None:
        """By a hook, since accelerate would move `logits_to_keep` to the first device."""
        self.loan.before(self.anatomy.unembed, lambda x: x[:, rows])

    def at_output(self, module: nn.Module | None, point: Point, scale: float = 1.0) -> None:
        """The site is the output as the model goes on to use it: times `scale`."""

        def scaled(x: Tensor) -> Tensor:
            return self.visit(point, scale * x) / scale

        if module is not None and point in self.points:
            self.loan.after(module, partial(self.visit, point) if scale == 1 else scaled)

    def embeddings(self) -> None:
        self.at_output(self.anatomy.embed, Point("embed"), self.anatomy.family.embed_scale)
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
                self.loan.after(
                    modules[0], interleaved if anatomy.family.interleaved else side_by_side
                )
            return
        for module, point in zip(modules, points, strict=True):
            if point in self.points:
                self.loan.after(module, partial(by_head, point))

    def stream(self, layer: int) -> None:
        block, scale = self.anatomy.blocks[layer], self.anatomy.family.residual_scale
        if (pre := Point("resid_pre", layer)) in self.points:
            self.loan.before(block.whole, partial(self.visit, pre))
        self.at_output(block.attn_out, Point("attn_out", layer), scale)
        self.at_output(block.mlp_out, Point("mlp_out", layer), scale)
        if block.after_mid and (mid := Point("resid_mid", layer)) in self.points:
            # No module returns the stream here, and the block holds on to its own copy. So its
            # last sum is done again, for an edit or a gradient to take both branches.
            terms: list[Tensor] = []

            def kept(x: Tensor) -> Tensor:
                terms.append(x)
                return x

            def summed(x: Tensor) -> Tensor:
                return scale * terms.pop().view_as(x) + terms.pop().view_as(x)

            self.loan.before(block.after_mid, lambda x: kept(self.visit(mid, x)))
            self.loan.after(block.mlp_out, kept)
            self.loan.after(block.whole, summed)
        if (image := Point("image_out", layer)) in self.points:
            self.loan.after(block.whole, lambda x: x + self.visit(image, torch.zeros_like(x)))
        self.at_output(block.whole, Point("resid_post", layer))
