"""Pictures in prompts: their 8-bit pixels, and the region behind each of their tokens."""

import io
import warnings
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from headwise.records.errors import HeadwiseError
from headwise.records.folder import Folder

MAX_PIXELS = 120_000_000
ImageLike = str | PathLike[str] | Image.Image


class Region(NamedTuple):
    """A box in the original pixels. `view` keeps apart the copies that a model sees."""

    view: str
    left: float
    top: float
    right: float
    bottom: float


class Noise(NamedTuple):
    """The processor's pixel tensor x becomes signal·x + spread·(seeded standard normal noise)."""

    signal: float
    spread: float
    seed: int


@dataclass(frozen=True)
class Picture:
    size: tuple[int, int]
    """Width and height."""
    pixels: bytes = field(repr=False)
    """RGB, row by row."""
    n_tokens: int = 0
    settings: str = ""
    """A digest of the processor settings that its tokens were made under."""
    noise: Noise | None = None
    regions: tuple[Region | None, ...] | None = field(default=None, repr=False, compare=False)
    """For each token its region, if it has one. None where the model's tokens form no grid."""
    among_others: bool = False
    """Whether it was prepared as one of several, for a model that treats those otherwise."""

    @property
    def image(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self.pixels)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()

    def save(self, path: str | PathLike[str]) -> Path:
        path = Path(path)
        if path.suffix.lower() != ".png":
            raise HeadwiseError("Save the picture as .png: a lossy format would undo an attack.")
        Folder(path.parent).write({path.name: self.png()})
        return path


def read_picture(source: "ImageLike | Picture") -> Picture:
    """The picture as a viewer shows it: upright, in sRGB, and on white where it is transparent."""
    if isinstance(source, Picture):
        return Picture(source.size, source.pixels)
    if not isinstance(source, str | PathLike | Image.Image):
        raise HeadwiseError(f"An image is a path or a PIL image, not a {type(source).__name__}.")
    name = "The image" if isinstance(source, Image.Image) else str(source)
    too_large = HeadwiseError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else Image.open(source)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        shown = _as_shown(image, name)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError) as error:  # Pillow reports a broken PNG as a SyntaxError
        raise HeadwiseError(f"{name} cannot be read as a picture: {error}") from error
    return Picture(shown.size, shown.tobytes())


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    netpbm, image = image.format == "PPM", ImageOps.exif_transpose(image)
    if not image.width * image.height:
        raise HeadwiseError(f"{name} has no pixels.")
    deep = image.mode.startswith("I;16") or (image.mode == "I" and netpbm)
    if image.mode in ("I", "F") and not deep:
        raise HeadwiseError(
            f"{name} has 32-bit values of unknown range. Convert it to 8 or 16 bits."
        )
    profile = image.info.get("icc_profile")
    if deep:  # Pillow would clip these at 255
        values = np.asarray(image)
        opaque = values != image.info.get("transparency", -1)
        image = Image.fromarray(np.dstack([(values / 257).round(), 255 * opaque]).astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
        except ImageCms.PyCMSError:
            pass  # viewers, too, ignore a profile that does not suit the picture
    image = image.convert("RGB")
    if opacity is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), opacity)
