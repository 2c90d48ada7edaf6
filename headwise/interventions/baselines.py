"""What to compare an edit of chosen heads with."""

import random
from collections import Counter

from headwise.core.lens import Lens
from headwise.records.errors import require_count
from headwise.records.head import Head, Heads


def random_heads(lens: Lens, like: Heads, count: int = 19, *, seed: int = 0) -> list[list[Head]]:
    """`count` random sets, each with as many heads in every layer as `like`.

    They may include heads of `like`, which keeps its rank among them a fair p-value.
    """
    require_count("count", count)
    draw, layers = random.Random(seed), Counter(head.layer for head in lens.cfg.heads(like))
    heads = range(lens.cfg.n_heads)
    return [
        [Head(layer, head) for layer, n in layers.items() for head in draw.sample(heads, n)]
        for _ in range(count)
    ]
