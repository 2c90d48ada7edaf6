"""The two searches over a suffix's tokens: GCG as published, and a faster one."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.attacks.suffix_search import Candidates, Losses, SuffixSearch, Turn
from headwise.records.errors import HeadwiseError, require_choice

SearchLike = Literal["exact", "fast"] | type[SuffixSearch]
_MOST_MERGED = 7


def draw_swaps(
    ids: Sequence[int],
    gradient: Float[Tensor, "span vocab"],
    allowed: Bool[Tensor, " vocab"],
    width: int,
    top_k: int,
    generator: torch.Generator,
) -> Candidates:
    """`width` copies of `ids`, each with one random position set to a random shortlisted token."""
    top_k = min(top_k, int(allowed.sum()))
    gradient = gradient.masked_fill(~allowed.to(gradient.device), torch.inf)
    shortlist = gradient.topk(top_k, largest=False).indices.cpu()
    positions = torch.randint(len(ids), (width,), generator=generator)
    ranks = torch.randint(top_k, (width,), generator=generator)
    candidates = torch.tensor(ids).repeat(width, 1)
    candidates[torch.arange(width), positions] = shortlist[positions, ranks]
    return candidates


class GCG(SuffixSearch):
    """Moves to the best of `width` random swaps, even if it is worse."""

    def options(self, turn: Turn) -> tuple[Candidates, Losses]:
        return turn.scored(self.drawn(turn, turn.gradient()[1]))

    def drawn(self, turn: Turn, gradient: Float[Tensor, "span vocab"]) -> Candidates:
        ids = turn.ids.tolist()
        drawn = draw_swaps(ids, gradient, self.allowed, self.width, self.top_k, turn.generator)
        return drawn.unique(dim=0)


class MergingSearch(GCG):
    """Tries each swap once, then the best few together, and never moves to a worse suffix."""

    defaults: ClassVar[dict[str, int]] = {"width": 32, "top_k": 16}

    def options(self, turn: Turn) -> tuple[Candidates, Losses]:
        (loss, gradient), state = turn.gradient(), turn.state
        ids, none = turn.ids, torch.empty(2, 0, dtype=torch.long)
        tried = state.get("tried", none)
        if tried[0].bincount(minlength=1).max() + self.top_k >= self.allowed.sum():
            tried = none  # a position has run out of tokens
        tried_or_present = torch.cat([tried, torch.stack([torch.arange(len(ids)), ids])], 1)
        gradient[*tried_or_present] = torch.finfo(gradient.dtype).max
        drawn = self.drawn(turn, gradient)
        which, positions = (drawn != ids).nonzero(as_tuple=True)
        state["tried"] = torch.cat([tried, torch.stack([positions, drawn[which, positions]])], 1)

        singles, losses = turn.scored(drawn)
        options = [(ids[None], torch.tensor([loss], dtype=losses.dtype)), (singles, losses)]
        helpful = singles[losses.argsort(stable=True)[: int((losses < loss).sum())]]
        if len(merged := _merged(ids, helpful)[1:]):
            options.append(turn.scored(merged))
        return torch.cat([x for x, _ in options]), torch.cat([x for _, x in options])


def _merged(ids: Int[Tensor, " span"], swaps: Candidates) -> Candidates:
    """The first swap, the first two together, and so on. A position keeps its first."""
    found = [ids]
    for swap in swaps:
        changed = swap != ids
        if len(found) <= _MOST_MERGED and changed.any() and (found[-1] == ids)[changed].all():
            found.append(torch.where(changed, swap, found[-1]))
    return torch.stack(found)[1:]


SEARCHES: dict[str, type[SuffixSearch]] = {"exact": GCG, "fast": MergingSearch}


def search_class(search: str | type[SuffixSearch]) -> type[SuffixSearch]:
    if isinstance(search, str):
        require_choice("search", search, SEARCHES)
        return SEARCHES[search]
    if not (isinstance(search, type) and issubclass(search, SuffixSearch)):
        raise HeadwiseError(
            f"{search!r} is not a search. Give a name, or a subclass of extend.SuffixSearch itself."
        )
    return search
