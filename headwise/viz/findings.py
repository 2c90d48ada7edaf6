"""A run's results in a few plain sentences."""

import math

from headwise.records.run import Run
from headwise.viz.style import LEVEL, too_few

_NAMED_HEADS = 5


def run_name(run: Run) -> str:
    if run.attack == "gcg":
        return "Fast search" if run.settings.get("search") == "fast" else "GCG"
    on_attention = run.settings["loss"] == run.history.attrs["attention_loss"]
    return "Attention targeting" if on_attention else "Perturbation"


def findings(run: Run, *, with_start: bool) -> list[str]:
    """`with_start` adds the alignment at step 0, which runs from one prompt have in common."""
    steps = sorted({0, run.steps} if with_start else {run.steps} - {0})
    return [_progress(run), *(_alignment_at(run, step) for step in steps)]


def _went(first: float, last: float, form: str) -> str:
    before, after = format(first, form), format(last, form)
    if before == after:
        return f"stayed at {before}"
    return f"{'fell' if last < first else 'rose'} from {before} to {after}"


def _progress(run: Run) -> str:
    ends = run.history.sel(step=[0, run.best_step])
    text = f"{run_name(run)} took {run.steps} steps"
    text += " before it was stopped" if run.interrupted else ""
    text += f". By its best, step {run.best_step}, the target loss "
    text += f"{_went(*ends['target_loss'].values, '.2f')} and the attention loss "  # type: ignore[call-arg]
    text += f"{_went(*ends['attention_loss'].values, '.2f')}."  # type: ignore[call-arg]
    if "attention_on_t" in ends:
        first, last = ends["attention_on_t"].where(ends["chosen"]).mean(("layer", "head")).values
        count = int(ends["chosen"][0].sum())
        text += f" Over the loss's {count} head{'s' * (count > 1)}, the mean attention on t "
        text += f"{_went(first, last, '.2%')}."
    if (answer := run.answers.get(run.best_step)) is not None:
        said = answer.strip().startswith(run.start[0].target.strip())
        text += f" The model {'then says' if said else 'does not say'} the target."
    return text


def _alignment_at(run: Run, step: int) -> str:
    when = f"After {run_name(run).replace('Attention', 'attention')}" if step else "At the start"
    cosine = float(run.history["cosine"].sel(step=step))
    if math.isnan(cosine):
        return f"{when}, a gradient is zero, so the alignment is undefined."
    text = f"{when}{f' (step {step})' if step else ''}, the two gradients' cosine is {cosine:.3f}"
    if "cosine_p" not in run.controls or step not in run.controls["step"]:
        return f"{text}. No controls were recorded, so it cannot be judged."
    controls = run.controls.sel(step=step)
    count, p = controls.sizes["control"], float(controls["cosine_p"])
    if too_few(count):
        return f"{text}. {count} controls are too few to judge it."
    low, high = float(controls["control_cosine"].min()), float(controls["control_cosine"].max())
    verdict = "stands out from" if p <= LEVEL else "does not stand out from"
    text += f", which {verdict} {count} controls ({low:.3f} to {high:.3f}; p = {p:.2f})."
    shares = controls["head_share"].where(controls["head_share_p"] <= LEVEL).to_series().dropna()
    if shares.empty:
        return f"{text} No single head stands out."
    names = [f"{layer}.{head}" for layer, head in shares.abs().nlargest(_NAMED_HEADS).index]
    more = f" and {len(shares) - len(names)} more" if len(shares) > len(names) else ""
    return f"{text} Heads that stand out: {', '.join(names)}{more}."
