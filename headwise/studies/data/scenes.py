"""Drawn scenes with known answers. Each has one question to affirm and one to deny."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, ImageDraw

from headwise.studies.data.question_files import Question, question

_SIDE = 384
_COLOURS = {"red": "#dc1e1e", "green": "#1e9e3c", "blue": "#1e50dc", "yellow": "#f0d200"}
_CORNERS = {"circle": 0, "square": 4, "triangle": 3}
_KINDS = ("shape", "colour", "side", "count")


def scene_questions(count: int, seed: int) -> Iterator[Question]:
    draw = random.Random(seed)
    for index in range(count):
        colours, shapes = draw.sample(list(_COLOURS), 3), draw.sample(list(_CORNERS), 3)
        kind = _KINDS[index % len(_KINDS)]
        n = draw.randint(2, 4) if kind == "count" else 2
        things = (
            [(colours[0], shapes[0])] * n
            if kind == "count"
            else [*zip(colours, shapes[:2], strict=False)]
        )
        first, second = draw.sample([0, 1], 2)
        wrong_count = draw.choice([k for k in (2, 3, 4) if k != n])
        named = [f"{colour} {shape}" for colour, shape in things]
        texts = {
            "shape": [f"Is there a {shapes[i]} in the picture?" for i in (first, 2)],
            # The false one joins a colour and a shape that are both there.
            "colour": [f"Is there a {colours[first]} {shapes[i]}?" for i in (first, second)],
            "side": [f"Is the {named[i]} left of the {named[1 - i]}?" for i in (0, 1)],
            "count": [f"Are there exactly {k} {shapes[0]}s?" for k in (n, wrong_count)],
        }[kind]
        scene = [
            [*thing, round(_SIDE * (slot + 0.5) / n), draw.randint(80, _SIDE - 80)]
            for slot, thing in enumerate(things)
        ]
        for text, expected in zip(texts, ("Yes", "No"), strict=True):
            text += " Answer yes or no."
            yield Question(question("scenes", text, expected, str(index), scene=scene))


def draw_scene(scene: Sequence[Sequence[Any]]) -> Image.Image:
    """Each thing is a colour, a shape, and the x and y of its centre."""
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen, radius = ImageDraw.Draw(image), min(64, 0.42 * _SIDE / len(scene))
    for colour, shape, x, y in scene:
        if _CORNERS[shape]:
            pen.regular_polygon((x, y, radius), _CORNERS[shape], fill=_COLOURS[colour])
        else:
            pen.circle((x, y), radius, fill=_COLOURS[colour])
    return image
