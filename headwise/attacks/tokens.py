"""GCG: greedy coordinate gradient search over the tokens of a suffix."""

from collections.abc import Callable, Sequence
from os import PathLike

from headwise.attacks.banning import BannedWords
from headwise.attacks.objective import Objective
from headwise.attacks.recorders import Recording
from headwise.attacks.stepping import Attack, to_the_end
from headwise.attacks.swaps import SearchLike, search_class
from headwise.core.lens import Lens, Promptable
from headwise.core.passes.losses import Loss
from headwise.records.errors import HeadwiseError, name_of, require_count
from headwise.records.prompt import Suffix


def gcg_steps(
    lens: Lens,
    prompt: Promptable | Sequence[Promptable],
    loss: Loss,
    *,
    steps: int = 80,
    search: SearchLike = "exact",
    width: int | None = None,
    top_k: int | None = None,
    ascii_only: bool = True,
    accept: Callable[[str], bool] | None = None,
    ban_target_words: bool = False,
    seed: int = 0,
    record: Recording = None,
    progress: bool = True,
    checkpoint: str | PathLike[str] | None = None,
) -> Attack:
    """Search for a suffix that lowers `loss`, or its mean over several prompts, step by step.

    Each step draws `width` (512) swaps of one token, from the `top_k` (256) that the gradient
    favours at each position, and moves to the best. A swap is dropped if the whole text would be
    tokenised otherwise, or if `accept` refuses the suffix's text. `ban_target_words` keeps out the
    target's words that are not in the question, and their fragments. `search="fast"` is not GCG as
    published: it draws 32 from 16, and also tries the best swaps together. A subclass of
    `extend.SuffixSearch` is a search too. With `checkpoint`, a folder, every step is saved, and the
    same call resumes.
    """
    kind = search_class(search)
    width = kind.defaults["width"] if width is None else width
    top_k = kind.defaults["top_k"] if top_k is None else top_k
    require_count("width", width)
    require_count("top_k", top_k)
    require_count("seed", seed, least=0)
    objective = Objective(lens, prompt, loss, "suffix")
    vocabulary, passes = lens.prompter.vocabulary, accept
    allowed = vocabulary.ordinary_tokens(lens.cfg.d_vocab, ascii_only=ascii_only)
    if ban_target_words:
        banned = BannedWords(objective.prompts)
        allowed, passes = (
            allowed & ~banned.tokens(vocabulary, len(allowed)),
            banned.narrowed(accept),
        )
    searcher = kind(objective, _shared_suffix(objective), allowed, width, top_k, passes, seed)
    settings = {
        "steps": steps,
        "search": search if isinstance(search, str) else name_of(search),
        "width": width,
        "top_k": top_k,
        "ascii_only": ascii_only,
        "accept": None if accept is None else name_of(accept),
        "ban_target_words": ban_target_words,
        "seed": seed,
    }
    return Attack("gcg", objective, searcher, settings, record, progress, checkpoint)


gcg = to_the_end(gcg_steps, "gcg")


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
