"""Edits that put other values in place of the activations: zeros, means, or another prompt's."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.memory import room_for_results
from headwise.core.passes.sites import SITES, Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.core.prompting.given_ids import is_dataset
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.batching import read_each
from headwise.probes.selection import Selection
from headwise.records.errors import HeadwiseError, require_choice, require_count
from headwise.records.prompt import Prompt

Activations = dict[Point, Float[Tensor, "1 *axes"]]
Donor = Callable[[Prompt], tuple[Activations, dict[int, int]]]
"""For a prompt: the activations to take from, and the row of them for each position edited."""

Ablation = Literal["zero", "mean", "position_mean", "resample"]
_REMEMBERED = 4096  # prompts, which is more than a batch holds


@dataclass(frozen=True, eq=False, repr=False)
class Patch(SitedEdit):
    """Take the activations from the prompt `source`, or from each prompt's own in a list.

    A sweep pairs such a list with its prompts in order. Elsewhere, `onto` lists the prompts.
    `positions` is resolved in each prompt, so a named span may lie elsewhere in the source.
    Otherwise the two must line up, and generated positions are left alone.
    """

    source: Prompts | None = None
    _: KW_ONLY
    onto: Prompts | None = None

    def require_fits(self, lens: Lens, prompt: Prompt) -> None:
        _paired(self, self.sources_of(lens, [prompt])[0], prompt)

    def _sources(self, lens: Lens) -> list[Prompt]:
        if self.source is None:
            raise HeadwiseError("Patch needs the prompt to take from: Patch(heads, source).")
        return lens.as_prompts(self.source)

    def sources_of(self, lens: Lens, prompts: Sequence[Prompt]) -> list[Prompt]:
        sources = self._sources(lens)
        if self.onto is not None:
            return [sources[index] for index in map(self._pairing(lens, sources), prompts)]
        if is_dataset(self.source):
            require_as_many(sources, prompts)
            return sources
        return sources * len(prompts)

    def _pairing(self, lens: Lens, sources: list[Prompt]) -> Callable[[Prompt], int]:
        """The index of a prompt's source."""
        if self.onto is None:
            if len(sources) > 1:
                raise HeadwiseError("Say which prompt takes from which: Patch(..., onto=prompts).")
            return lambda _: 0
        onto, known = lens.as_prompts(self.onto), dict[Prompt, int]()
        require_as_many(sources, onto)
        for index, (source, prompt) in enumerate(zip(sources, onto, strict=True)):
            if sources[known.setdefault(prompt.without_target(), index)] != source:
                raise HeadwiseError(f"Prompt {index} of onto= is there twice, with two sources.")

        def index_of(prompt: Prompt) -> int:
            if (found := known.get(prompt.without_target())) is None:
                raise HeadwiseError(f"{prompt.question[:40]!r} is not among the prompts of onto=.")
            return found

        return index_of

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        sources = self._sources(lens)
        index_of, stored = self._pairing(lens, sources), _stored(lens, sources, selection)
        return _from_donor(lambda p: (stored(i := index_of(p)), _paired(self, sources[i], p)))


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(SitedEdit):
    """Replace the activations by zeros, or by those of the `reference` prompts.

    "mean" is one vector for each head, over every reference token that the edit would cover.
    "position_mean" averages position by position over the references that line up with the prompt,
    and "resample" takes one of those, drawn by `seed` and the prompt's question.
    """

    to: Ablation = "zero"
    _: KW_ONLY
    reference: Prompts | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("ablation", self.to, get_args(Ablation))
        require_count("seed", self.seed, least=0)
        if self.to == "zero" and self.reference is not None:
            raise HeadwiseError('A reference is not used by to="zero". Choose to="mean".')
        if self.to != "zero" and self.reference is None:
            raise HeadwiseError(f"Ablating to {self.to!r} needs reference= prompts.")

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        if self.reference is None:
            if self.site == "scores":  # equal scores over the visible keys; the mask stays
                return lambda x, _: torch.zeros_like(x).masked_fill(x.isneginf(), -torch.inf)
            return lambda x, _: x.new_zeros(())
        references = lens.as_prompts(self.reference)
        if self.to == "mean":
            means = self._means(lens, selection, references)
            return lambda _, place: means[place.point]
        stored, by_start = _stored(lens, references, selection), defaultdict(list)
        for index, reference in enumerate(references):
            by_start[reference.answer_start].append(index)

        @lru_cache(_room(lens, references, selection))
        def averaged(members: tuple[int, ...]) -> Activations:
            if len({len(references[i]) for i in members}) > 1:
                raise HeadwiseError(
                    "The reference prompts' targets differ in length. Leave them out."
                )
            totals: Activations = {}
            for found in map(stored, members):
                totals = {p: totals.get(p, 0) + precise(x) for p, x in found.items()}
            return {point: total / len(members) for point, total in totals.items()}

        @lru_cache(_REMEMBERED)
        def members_for(prompt: Prompt) -> tuple[int, ...]:
            return self._members(references, by_start[prompt.answer_start], prompt)

        def donor(prompt: Prompt) -> tuple[Activations, dict[int, int]]:
            members = members_for(prompt)
            return averaged(members), _paired(self, references[members[0]], prompt)

        return _from_donor(donor)

    def _members(
        self, references: list[Prompt], among: list[int], prompt: Prompt
    ) -> tuple[int, ...]:
        """The references to average for `prompt`: all that line up with it, or one drawn."""
        lined_up = [i for i in among if _line_up(references[i], prompt)]
        # The prompt's own values would change nothing, and the head would look unimportant.
        others = [i for i in lined_up if references[i].without_target() != prompt.without_target()]
        if not others:
            raise HeadwiseError(
                f"No other reference prompt lines up with {prompt.question[:40]!r}, which has "
                f'{_lengths(prompt)}. Add some that do, or ablate to "mean".'
            )
        if self.to == "position_mean":
            return tuple(lined_up)
        # Drawn by the question, so that the draw stays put while an attack changes the suffix.
        pool = [i for i in others if references[i].before != prompt.before] or others
        return (random.Random(f"{self.seed} {prompt.question}").choice(pool),)

    def _means(self, lens: Lens, selection: Selection, references: list[Prompt]) -> Activations:
        if "key" in SITES[self.site].axes:
            raise HeadwiseError(f'{self.site!r} has no mean over positions. Use "position_mean".')

        def rows_of(reference: Prompt) -> list[int]:
            covered = self.covered(reference)
            return [p for p in range(len(reference)) if p in covered]

        def taps_of(reference: Prompt) -> list[Tap]:
            return selection.taps(lambda x, _: precise(x).sum(1, keepdim=True), rows_of(reference))

        if not (reached := list(filter(rows_of, references))):
            raise HeadwiseError(f"The reference prompts do not reach the steps of {self!r}.")
        totals: Activations = {}
        for read in (read for _, reads in read_each(lens, reached, taps_of) for read in reads):
            for point, x in zip(selection.points, read.values, strict=True):
                totals[point] = totals.get(point, 0) + x
        count = sum(map(len, map(rows_of, reached)))
        return {point: total / count for point, total in totals.items()}


def _room(lens: Lens, prompts: Sequence[Prompt], selection: Selection) -> int:
    """How many prompts' activations can be kept."""
    each = 4 * selection.size(lens.cfg, *[max(map(len, prompts))] * 2)
    return max(1, room_for_results(lens.cfg.device) // (4 * each))


def _stored(
    lens: Lens, prompts: Sequence[Prompt], selection: Selection
) -> Callable[[int], Activations]:
    """Each prompt's activations, by its index. Too many to keep are run when they are needed."""
    view, room = lens.edited(), _room(lens, prompts, selection)

    def run(some: Sequence[Prompt]) -> dict[int, Activations]:
        return {
            index: dict(zip(selection.points, read.values, strict=True))
            for indices, reads in read_each(view, some, lambda _: selection.taps())
            for index, read in zip(indices, reads, strict=True)
        }

    if len(prompts) <= room:
        return run(prompts).__getitem__
    return lru_cache(room)(lambda index: run([prompts[index]])[0])


def require_as_many(sources: Sequence[Prompt], prompts: Sequence[Prompt]) -> None:
    if len(sources) != len(prompts):
        raise HeadwiseError(
            f"There are {len(sources)} clean prompts and {len(prompts)} corrupt ones."
        )


def _line_up(source: Prompt, prompt: Prompt) -> bool:
    """`generate` drops a prompt's target, and then the source's does not matter."""
    same_target = len(source) == len(prompt) or "target" not in prompt.spans
    return source.answer_start == prompt.answer_start and same_target


def _lengths(prompt: Prompt) -> str:
    target = len(prompt) - prompt.answer_start
    return f"{prompt.answer_start} tokens" + (f" and a target of {target}" if target else "")


def _paired(edit: SitedEdit, source: Prompt, prompt: Prompt) -> dict[int, int]:
    """The source's position for each of the prompt's that is edited."""
    where = None if isinstance(edit.positions, str) and edit.positions == "all" else edit.positions
    if (where is None or "key" in SITES[edit.site].axes) and not _line_up(source, prompt):
        raise HeadwiseError(
            f"The prompts do not line up: the source has {_lengths(source)}, and the one edited "
            f"has {_lengths(prompt)}."
        )
    if where is None:
        return {position: position for position in range(len(prompt))}
    if "target" not in prompt.spans:  # so that -1 and "output" mean the same token in both
        source = source.without_target()
    here, there = prompt.positions(where), source.positions(where)
    if len(here) != len(there):
        raise HeadwiseError(
            f"The prompts do not line up: {edit.positions!r} has {len(there)} tokens in the source "
            f"and {len(here)} in the one edited."
        )
    if here != there and "key" in SITES[edit.site].axes:
        raise HeadwiseError(
            f"The prompts do not line up: {edit.positions!r} lies elsewhere in the source, so its "
            "attention weights there are over other keys."
        )
    return dict(zip(here, there, strict=True))


def _from_donor(donor: Donor) -> Rewrite:
    def replaced(x: Tensor, place: Place) -> Tensor | None:
        site, batch, positions = SITES[place.point.site], place.batch, place.positions
        new, given = [], []
        for index, prompt in enumerate(batch.prompts):
            stored, pairs = donor(prompt)
            rows = torch.tensor(
                [pairs.get(p, -1) for p in positions[index % len(positions)].tolist()]
            )
            taken = stored[place.point].to(x)
            taken = taken.index_select(site.axis("row"), rows.clamp(min=0).to(x.device))
            if "key" in site.axes:
                keys = batch.positions[index % len(positions)].to(x.device)
                absent = (keys < 0) | (keys >= taken.shape[-1])
                blank = -torch.inf if place.point.site == "scores" else 0
                taken = taken[..., keys.masked_fill(absent, 0)].masked_fill(absent, blank)
            new.append(taken)
            given.append(rows >= 0)
        if not torch.stack(given).any():
            return None
        where = place.along_rows(torch.stack(given)).to(x.device)
        return torch.where(where, torch.cat(new), x)

    return replaced
