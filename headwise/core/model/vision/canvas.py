"""Where a processor puts a picture: one description gives both regions and pixel gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from headwise.records.picture import Region

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class Canvas:
    """The picture, resized and centred on a canvas that crops or pads it."""

    view: str
    size: Size
    resized: Size
    corner: tuple[int, int] = (0, 0)
    """Of the resized picture on the canvas; negative where it is cropped."""

    @classmethod
    def filled(cls, view: str, width: int, height: int) -> "Canvas":
        return cls(view, (width, height), (width, height))

    def region(self, original: Size, left: float, top: float, side: float) -> Region | None:
        """The original pixels under a square of the canvas, or None if it holds only padding."""

        def back(at: float, axis: int) -> float:
            share = (at - self.corner[axis]) / self.resized[axis]
            return min(max(share, 0.0), 1.0) * original[axis]

        box = back(left, 0), back(top, 1), back(left + side, 0), back(top + side, 1)
        return Region(self.view, *box) if box[0] < box[2] and box[1] < box[3] else None

    def regions(
        self, original: Size, side: float, tile: Size | None = None
    ) -> Iterator[Region | None]:
        """Squares of `side`, row by row within each tile, and the tiles row by row."""
        width, height = tile or self.size
        for top in range(0, self.size[1], height):
            for left in range(0, self.size[0], width):
                for row in range(int(height / side + 1e-6)):
                    for column in range(int(width / side + 1e-6)):
                        yield self.region(original, left + column * side, top + row * side, side)

    def tiles(
        self, image: Float[Tensor, "3 height width"], tile: Size | None
    ) -> Float[Tensor, "tile 3 y x"]:
        """A differentiable likeness of the processor's resizing and cutting."""
        resized = torch.nn.functional.interpolate(
            image[None], self.resized[::-1], mode="bicubic", antialias=True
        )[0]
        (left, top), (width, height) = self.corner, tile or self.size
        right, bottom = self.size[0] - self.resized[0] - left, self.size[1] - self.resized[1] - top
        placed = torch.nn.functional.pad(resized, (left, right, top, bottom))
        return rearrange(placed, "c (r y) (k x) -> (r k) c y x", y=height, x=width)
