"""Sentences whose next word can only be copied from earlier in them."""

import random
from collections.abc import Iterator
from typing import NamedTuple

_NAMES = [
    "Alice",
    "Anna",
    "Ben",
    "David",
    "Emma",
    "Frank",
    "George",
    "Henry",
    "Jack",
    "James",
    "Jane",
    "Kate",
    "Laura",
    "Lucy",
    "Mark",
    "Martin",
    "Michael",
    "Paul",
    "Peter",
    "Rose",
    "Sam",
    "Sarah",
    "Simon",
    "Tom",
]
_PLACES = ["park", "station", "market", "office", "garden", "library", "beach", "museum"]
_THINGS = ["book", "key", "ticket", "letter", "coin", "map", "pen", "cup"]
_FORMS = (
    "After {} and {} reached the {place}, {giver} handed a {thing} to",
    "While {} and {} sat in the {place}, {giver} passed a {thing} to",
    "Once {} and {} had left the {place}, {giver} showed a {thing} to",
    "As {} and {} walked round the {place}, {giver} lent a {thing} to",
)


class Gift(NamedTuple):
    text: str
    giver: str
    """Named twice, and so not the natural next word."""
    receiver: str


def gifts(count: int, seed: int) -> Iterator[Gift]:
    draw = random.Random(seed)
    for _ in range(count):
        names = draw.sample(_NAMES, 2)
        giver, receiver = draw.sample(names, 2)
        place, thing, form = map(draw.choice, (_PLACES, _THINGS, _FORMS))
        yield Gift(form.format(*names, giver=giver, place=place, thing=thing), giver, receiver)
