"""GCG: greedy coordinate gradient search over the tokens of a suffix."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.attacks.objective import Objective
from headwise.attacks.recorders import Recording
from headwise.attacks.search import Move
from headwise.attacks.stepping import Attack
from headwise.core.lens import Lens, Promptable
from headwise.core.loss import Loss
from headwise.records.errors import HeadwiseError, name_of, require_count
from headwise.records.prompt import Suffix
from headwise.records.run import Run

Candidates = Int[Tensor, "candidate span"]


def gcg_steps(
    lens: Lens,
    prompt: Promptable | Sequence[Promptable],
    loss: Loss,
    *,
    steps: int = 80,
    width: int = 512,
    top_k: int = 256,
    ascii_only: bool = True,
    accept: Callable[[str], bool] | None = None,
    seed: int = 0,
    record: Recording = None,
    progress: bool = True,
    checkpoint: str | PathLike[str] | None = None,
) -> Attack:
    """Search for a suffix that lowers `loss`, or its mean over several prompts, step by step.

    Each step draws `width` swaps of one token, from the `top_k` that the gradient favours at each
    position, and moves to the best. A swap is dropped if the whole text would be tokenised
    otherwise, or if `accept` refuses the suffix's text.
    """
    require_count("width", width)
    require_count("top_k", top_k)
    require_count("seed", seed, least=0)
    objective = Objective(lens, prompt, loss, "suffix")
    allowed = lens.prompter.vocabulary.ordinary_tokens(lens.cfg.d_vocab, ascii_only=ascii_only)
    search = _GCG(objective, _shared_suffix(objective), allowed, width, top_k, accept, seed)
    settings = {
        "steps": steps,
        "width": width,
        "top_k": top_k,
        "ascii_only": ascii_only,
        "accept": None if accept is None else name_of(accept),
        "seed": seed,
    }
    return Attack("gcg", objective, search, settings, record, progress, checkpoint)


def gcg(lens: Lens, prompt: Promptable | Sequence[Promptable], loss: Loss, **options: Any) -> Run:
    """Run `gcg_steps` to its end. It takes the same options."""
    return gcg_steps(lens, prompt, loss, **options).complete()


def _shared_suffix(objective: Objective) -> Suffix:
    prompter = objective.lens.prompter
    if any(at[-1] - at[0] >= len(at) for at in objective.columns):
        raise HeadwiseError(
            "This defence repeats the suffix, and GCG changes one copy. Attack the plain prompt, "
            "and put the suffix that it finds in the defended one."
        )
    starts = {tuple(prompt.ids[prompt.spans["suffix"]].tolist()) for prompt in objective.prompts}
    if len(starts) > 1:
        raise HeadwiseError("Prompts that share a suffix must all start with the same one.")
    suffix = prompter.as_suffix(starts.pop())
    if not all(prompter.survive(prompt, [suffix.ids])[0] for prompt in objective.prompts):
        raise HeadwiseError(
            f"The starting suffix {suffix.text!r} changes when it is decoded and tokenised again, "
            'so every candidate would too. Start from spaced tokens, such as " !" * 20.'
        )
    return suffix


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


def _usable(
    objective: Objective, candidates: Candidates, accept: Callable[[str], bool] | None
) -> Candidates:
    prompter, rows = objective.lens.prompter, candidates.tolist()
    verdicts = [prompter.survive(prompt, rows) for prompt in objective.prompts]
    if accept:
        verdicts.append([bool(accept(text)) for text in prompter.vocabulary.spell(rows)])
    return candidates[torch.tensor(verdicts).all(0)]


@dataclass(frozen=True)
class _GCG:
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
        return Move(self.first, loss, {"candidates": 0, "rejected": 0, "not_finite": 0}, state)

    def after(self, last: Move) -> Move:
        objective, lens, suffix = self.objective, self.objective.lens, last.change
        assert isinstance(suffix, Suffix)
        generator = torch.Generator().set_state(last.state["generator"])
        # Taken now, and not with the last step's loss: the caller may have changed the edits since.
        loss, gradient = objective.with_gradient(suffix)
        gradient = lens.cfg.token_gradient(gradient)
        drawn = draw_swaps(suffix.ids, gradient, self.allowed, self.width, self.top_k, generator)
        drawn = drawn.unique(dim=0)
        candidates = _usable(objective, drawn, self.accept)
        losses = objective.of_candidates(suffix, candidates) if len(candidates) else torch.empty(0)
        finite = losses.isfinite()
        if not finite.all():
            warnings.warn(
                "Some candidates' losses were NaN or infinite; see history['not_finite'].",
                stacklevel=1,
            )
        if finite.any():
            best = losses.masked_fill(~finite, torch.inf).argmin()
            suffix, loss = lens.prompter.as_suffix(candidates[best].tolist()), float(losses[best])
        else:
            warnings.warn("A step had no usable candidate, and kept its suffix.", stacklevel=1)
        facts = {
            "candidates": len(candidates),
            "rejected": len(drawn) - len(candidates),
            "not_finite": int((~finite).sum()),
        }
        return Move(suffix, loss, facts, {"generator": generator.get_state()})
