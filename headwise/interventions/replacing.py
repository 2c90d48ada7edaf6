"""Edits that put other values in place of the activations: zeros, means, or another prompt's."""

import random
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.passes.memory import room_for_results
from headwise.core.passes.sites import SITES, Point
from headwise.core.passes.taps import Place, precise
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.selection import Selection
from headwise.records.errors import HeadwiseError, require_choice, require_count
from headwise.records.prompt import Prompt

Activations = dict[Point, Float[Tensor, "1 *axes"]]
Donor = Callable[[Prompt], tuple[Activations, dict[int, int]]]
"""For a prompt: the activations to take from, and the row of them for each position edited."""

Ablation = Literal["zero", "mean", "position_mean", "resample"]


@dataclass(frozen=True, eq=False, repr=False)
class Patch(SitedEdit):
    """Take the activations from the prompt `source`.

    `positions` is resolved in each prompt, so a named span may lie elsewhere in the source.
    Otherwise the two must line up, and generated positions are left alone.
    """

    source: Promptable | None = None

    def require_fits(self, lens: Lens, prompt: Prompt) -> None:
        _paired(self, self._source(lens), prompt)

    def _source(self, lens: Lens) -> Prompt:
        if self.source is None:
            raise HeadwiseError("Patch needs the prompt to take from: Patch(heads, source).")
        return lens.as_prompt(self.source)

    def rewriter(self, lens: Lens, selection: Selection) -> Rewrite:
        source = self._source(lens)
        taken = activations(lens, source, selection)
        return _from_donor(lambda prompt: (taken, _paired(self, source, prompt)))


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(SitedEdit):
    """Replace the activations by zeros, or by those of the `reference` prompts.

    "mean" is one vector for each head, over every reference token that the edit would cover.
    "position_mean" averages position by position over the references that line up with the prompt,
    and "resample" takes one of those, drawn by `seed` and the prompt's question.
    """

    to: Ablation = "zero"
    _: KW_ONLY
    reference: Promptable | Sequence[Promptable] | None = None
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
        view = lens.edited()
        each = 4 * selection.size(lens.cfg, *[max(map(len, references))] * 2)
        room = max(1, room_for_results(lens.cfg.device) // (4 * each))

        @lru_cache(room)
        def averaged(members: tuple[int, ...]) -> Activations:
            if len({len(references[i]) for i in members}) > 1:
                raise HeadwiseError(
                    "The reference prompts' targets differ in length. Leave them out."
                )
            totals: Activations = {}
            for found in map(stored, members):
                totals = {p: totals.get(p, 0) + precise(x) for p, x in found.items()}
            return {point: total / len(members) for point, total in totals.items()}

        # References too many to keep are run when they are needed.
        stored = lru_cache(room)(lambda i: activations(view, references[i], selection))
        for index in range(len(references)) if len(references) <= room else ():
            stored(index)

        members_for = lru_cache(64)(partial(self._members, references))

        def donor(prompt: Prompt) -> tuple[Activations, dict[int, int]]:
            members = members_for(prompt)
            return averaged(members), _paired(self, references[members[0]], prompt)

        return _from_donor(donor)

    def _members(self, references: list[Prompt], prompt: Prompt) -> tuple[int, ...]:
        """The references to average for `prompt`: all that line up with it, or one drawn."""
        lined_up = [i for i, other in enumerate(references) if _line_up(other, prompt)]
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
        totals: Activations = {}
        count = 0
        for reference in references:
            covered = self.covered(reference)
            rows = [p for p in range(len(reference)) if p in covered]
            count += len(rows)
            for point, x in activations(lens, reference, selection).items():
                totals[point] = totals.get(point, 0) + precise(x[:, rows]).sum(1, keepdim=True)
        if not count:
            raise HeadwiseError(f"The reference prompts do not reach the steps of {self!r}.")
        return {point: total / count for point, total in totals.items()}


def activations(lens: Lens, prompt: Prompt, selection: Selection) -> Activations:
    reading = lens.read(prompt, taps := selection.taps())
    return {tap.point: reading[tap] for tap in taps}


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
