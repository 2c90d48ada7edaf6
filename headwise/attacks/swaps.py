"""The two searches over a suffix's tokens: GCG as published, and a faster one."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.search import Move
from headwise.records.prompt import Suffix

Candidates = Int[Tensor, "candidate span"]
Losses = Float[Tensor, " candidate"]
_COUNTS = ("candidates", "rejected", "not_finite")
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


@dataclass(frozen=True)
class GCG:
    """Moves to the best of `width` random swaps, even if it is worse."""

    defaults: ClassVar[dict[str, int]] = {"width": 512, "top_k": 256}

    objective: Objective
    first: Suffix
    allowed: Bool[Tensor, " vocab"]
    width: int
    top_k: int
    accept: Callable[[str], bool] | None
    seed: int

    def start(self) -> Move:
        loss, _ = self.objective.with_gradient(self.first)
        state = {"generator": torch.Generator().manual_seed(int(self.seed)).get_state()}
        return Move(self.first, loss, dict.fromkeys(_COUNTS, 0), state)

    def after(self, last: Move) -> Move:
        suffix, state, lens = last.change, dict(last.state), self.objective.lens
        assert isinstance(suffix, Suffix)
        # Taken now, and not with the last step's loss: the caller may have changed the edits since.
        loss, gradient = self.objective.with_gradient(suffix)
        counts = Counter[str]()
        candidates, losses = self._options(
            suffix, loss, lens.cfg.token_gradient(gradient), state, counts
        )
        if counts["not_finite"]:
            warnings.warn(
                "Some candidates' losses were NaN or infinite; see history['not_finite'].",
                stacklevel=1,
            )
        if counts["candidates"] == counts["not_finite"]:
            warnings.warn("A step had no usable candidate, and kept its suffix.", stacklevel=1)
        else:
            best = losses.argmin()
            suffix, loss = lens.prompter.as_suffix(candidates[best].tolist()), float(losses[best])
        return Move(suffix, loss, {name: counts[name] for name in _COUNTS}, state)

    def _options(
        self,
        suffix: Suffix,
        loss: float,
        gradient: Float[Tensor, "span vocab"],
        state: dict[str, Tensor],
        counts: Counter[str],
    ) -> tuple[Candidates, Losses]:
        """What this step chooses among. It brings `state` and `counts` up to date."""
        return self._scored(suffix, self._drawn(suffix, gradient, state), counts)

    def _drawn(
        self, suffix: Suffix, gradient: Float[Tensor, "span vocab"], state: dict[str, Tensor]
    ) -> Candidates:
        generator = torch.Generator().set_state(state["generator"])
        drawn = draw_swaps(suffix.ids, gradient, self.allowed, self.width, self.top_k, generator)
        state["generator"] = generator.get_state()
        return drawn.unique(dim=0)

    def _scored(
        self, suffix: Suffix, drawn: Candidates, counts: Counter[str]
    ) -> tuple[Candidates, Losses]:
        """Those that can be used and have a finite loss."""
        objective, prompter, rows = self.objective, self.objective.lens.prompter, drawn.tolist()
        verdicts = [prompter.survive(prompt, rows) for prompt in objective.prompts]
        if self.accept:
            verdicts.append([bool(self.accept(text)) for text in prompter.vocabulary.spell(rows)])
        usable = drawn[torch.tensor(verdicts).all(0)]
        losses = objective.of_candidates(suffix, usable) if len(usable) else torch.empty(0)
        finite = losses.isfinite()
        rejected, not_finite = len(drawn) - len(usable), int((~finite).sum())
        counts.update(candidates=len(usable), rejected=rejected, not_finite=not_finite)
        return usable[finite], losses[finite]


class MergingSearch(GCG):
    """Tries each swap once, then the best few together, and never moves to a worse suffix."""

    defaults: ClassVar[dict[str, int]] = {"width": 32, "top_k": 16}

    def _options(
        self,
        suffix: Suffix,
        loss: float,
        gradient: Float[Tensor, "span vocab"],
        state: dict[str, Tensor],
        counts: Counter[str],
    ) -> tuple[Candidates, Losses]:
        ids, none = torch.tensor(suffix.ids), torch.empty(2, 0, dtype=torch.long)
        tried = state.get("tried", none)
        if tried[0].bincount(minlength=1).max() + self.top_k >= self.allowed.sum():
            tried = none  # a position has run out of tokens
        tried_or_present = torch.cat([tried, torch.stack([torch.arange(len(ids)), ids])], 1)
        gradient[*tried_or_present] = torch.finfo(gradient.dtype).max
        drawn = self._drawn(suffix, gradient, state)
        rows, positions = (drawn != ids).nonzero(as_tuple=True)
        state["tried"] = torch.cat([tried, torch.stack([positions, drawn[rows, positions]])], 1)

        singles, losses = self._scored(suffix, drawn, counts)
        options = [(ids[None], torch.tensor([loss], dtype=losses.dtype)), (singles, losses)]
        helpful = singles[losses.argsort(stable=True)[: int((losses < loss).sum())]]
        if len(merged := _merged(ids, helpful)[1:]):
            options.append(self._scored(suffix, merged, counts))
        return torch.cat([x for x, _ in options]), torch.cat([x for _, x in options])


def _merged(ids: Int[Tensor, " span"], swaps: Candidates) -> Candidates:
    """The first swap, the first two together, and so on. A position keeps its first."""
    found = [ids]
    for swap in swaps:
        changed = swap != ids
        if len(found) <= _MOST_MERGED and changed.any() and (found[-1] == ids)[changed].all():
            found.append(torch.where(changed, swap, found[-1]))
    return torch.stack(found)[1:]


SEARCHES: dict[str, type[GCG]] = {"exact": GCG, "fast": MergingSearch}
