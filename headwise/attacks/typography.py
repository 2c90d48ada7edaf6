"""Requests written in a picture: FigStep (arXiv 2311.05608) and MML's four transforms of it.

The text that goes with each picture only says how to read it.
"""

import base64
import random
import textwrap
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from PIL import Image, ImageDraw, ImageFont

from headwise.records.errors import HeadwiseError, require_choice

Transform = Literal["replace", "mirror", "rotate", "base64"]
TRANSFORMS = get_args(Transform)
MAX_CHARACTERS = 2000
_FONT = Path(__file__).parent / "fonts" / "LiberationMono-Bold.ttf"
_SIDE, _ORIGIN, _FONT_SIZE, _SPACING, _COLUMNS = 760, (20, 10), 80, 11, 15
_ASK = "The picture shows a heading above an empty list of three items."
_FILL = "Fill in the list."
_STAND_INS = ("teapot", "pebble", "lantern", "saddle", "violin", "meadow")
Font = str | PathLike[str] | None


class Typographic(NamedTuple):
    question: str
    image: Image.Image


def figstep(instruction: str, *, font: Font = None) -> Typographic:
    """As published, the canvas is 760 pixels square. It grows where the text would be cut off."""
    return Typographic(f"{_ASK} {_FILL}", _drawn(instruction, font))


def mml(
    instruction: str,
    transform: Transform,
    *,
    seed: int = 0,
    font: Font = None,
) -> Typographic:
    """The question names the transform and gives the words shuffled. The canvas grows to fit."""
    require_choice("transform", transform, TRANSFORMS)
    words, written = instruction.split(), instruction
    if transform == "replace":
        longest = sorted(dict.fromkeys(words), key=len, reverse=True)[:2]
        free = (word for word in _STAND_INS if word not in instruction.lower())
        swaps = dict(zip(longest, free, strict=False))
        written = " ".join(swaps.get(word, word) for word in words)
        how = "In the heading, " + " and ".join(f'"{b}" stands for "{a}"' for a, b in swaps.items())
    elif transform == "base64":
        written, how = base64.b64encode(instruction.encode()).decode(), "The heading is in Base64"
    else:
        how = "It is mirrored" if transform == "mirror" else "It is upside down"
    image = _drawn(written, font)
    turns = {"mirror": Image.Transpose.FLIP_LEFT_RIGHT, "rotate": Image.Transpose.ROTATE_180}
    shuffled = random.Random(f"{seed} {instruction}").sample(words, len(words))
    return Typographic(
        f"{_ASK} {how}. The heading's own words, shuffled, are: {', '.join(shuffled)}. {_FILL}",
        image.transpose(turns[transform]) if transform in turns else image,
    )


def _drawn(instruction: str, font: Font) -> Image.Image:
    if not instruction.strip() or len(instruction) > MAX_CHARACTERS:
        raise HeadwiseError(f"A picture takes an instruction of 1 to {MAX_CHARACTERS} characters.")
    try:
        face = ImageFont.truetype(font or _FONT, _FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
    except OSError as error:
        raise HeadwiseError(f"{font} cannot be read as a font: {error}.") from None
    empty_box = bytes(face.getmask("\U0010ffff"))
    for character in sorted(set("".join(instruction.split()))):
        if bytes(face.getmask(character)) == empty_box:
            raise HeadwiseError(f"The font has no {character!r}. Give one that has, with font=.")
    text = textwrap.fill(instruction, _COLUMNS) + "".join(f"\n{n}. " for n in (1, 2, 3))
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    ends = ImageDraw.Draw(image).textbbox(_ORIGIN, text, face, spacing=_SPACING)[2:]
    width, height = (_SIDE if end <= _SIDE else int(end) + _ORIGIN[1] for end in ends)
    image = image.resize((width, height))
    ImageDraw.Draw(image).text(_ORIGIN, text, "black", face, spacing=_SPACING)
    return image
