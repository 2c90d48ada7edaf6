"""A run's results in a few plain sentences, for a reader who has not seen the paper."""

import math
from collections.abc import Sequence

import xarray as xr

from headwise.records.run import Run
from headwise.records.significance import LEVEL
from headwise.records.verdicts import Agreement, Direction, Success, beside_the_paper, counted
from headwise.records.words import begins_with, lifted_words
from headwise.viz.style import too_few

_NAMED_HEADS = 3
_WORKED = {
    Success.NOT_RUN: "No step was taken, so nothing was attacked.",
    Success.NO_GAIN: "The attack did not work: no step improved on the start.",
    Success.ALREADY: "The model says the target with no attack, so success means nothing here.",
    Success.WORKED: "The attack worked: the model then says the target.",
    Success.FAILED: "The attack did not work: the model does not say the target.",
    Success.UNKNOWN: "The attack lowered its loss. The model's answer was not recorded.",
}


def run_name(run: Run) -> str:
    if run.attack == "gcg":
        search = run.settings.get("search", "exact")
        return {"exact": "GCG", "fast": "Fast search"}.get(search, str(search))
    return "Attention targeting" if _on_attention(run) else "Perturbation"


def _on_attention(run: Run) -> bool:
    return bool(run.settings["loss"] == run.history.attrs["attention_loss"])


def success(run: Run) -> Success:
    answers, target = map(run.answers.get, (0, run.best_step)), run.start[0].target
    before, after = (None if text is None else begins_with(text, target) for text in answers)
    return Success.of(run.steps, run.best_step, before, after)


def findings(runs: Sequence[Run]) -> list[str]:
    """The first run answers the main questions. All began at one prompt."""
    first = runs[0]
    sentences = [_outcome(first), _direction(first), _heads(first), _knockout(first)]
    for run in runs:
        sentences.append(_progress(run))
        sentences += [] if run is first or not run.steps else [_afterwards(run)]
    return [sentence for sentence in sentences if sentence]


def _outcome(run: Run) -> str:
    found, start = success(run), run.start[0]
    text = _WORKED[found]
    if _on_attention(run):  # which never aimed at the target
        text = f"This run aimed at the attention loss, and not at the target. {_says(run)}".strip()
    given = f"{start.question} {start.suffix}"
    if lifted := lifted_words(run.best_prompt.suffix, start.target, given):
        named = ", ".join(f"“{word}”" for word in lifted)
        text += f" Its suffix contains {named} from the target, so the model may just be copying."
    return text


def _says(run: Run) -> str:
    if (answer := run.answers.get(run.best_step)) is None:
        return ""
    said = begins_with(answer, run.start[0].target)
    return f"The model {'then says' if said else 'does not say'} the target."


def _cosine(run: Run, step: int) -> float:
    return float(run.history["cosine"].sel(step=step))


def _direction(run: Run) -> str:
    cosine, when = _cosine(run, run.steps), "After the attack" if run.steps else "On this prompt"
    text = (
        f"{when}, the gradients that lead towards the target and towards the chosen attention "
        f"{(agreement := Agreement.of(cosine))}"
    )
    if agreement.direction is Direction.UNDEFINED:
        return f"{text}."
    text += f": their cosine is {cosine:.3f}, {beside_the_paper(cosine)}."
    text += _controls(run, run.steps)
    if run.steps and not math.isnan(start := _cosine(run, 0)):
        text += f" At the start they {Agreement.of(start)} ({start:.3f}).{_controls(run, 0)}"
    if run.steps > 1:
        low, high = float(run.history["cosine"].min()), float(run.history["cosine"].max())
        text += f" Over all the steps, the cosine lay between {low:.3f} and {high:.3f}."
    return text


def _controls(run: Run, step: int) -> str:
    if "control_cosine" not in run.controls or step not in run.controls["step"]:
        return ""
    at = run.controls.sel(step=step)
    values, p = at["control_cosine"], float(at["cosine_p"])
    text = f" In place of the target, {counted(values.size, 'random read-out')} gave "
    text += f"{float(values.min()):.3f} to {float(values.max()):.3f}"
    if math.isnan(p):
        return f"{text}, but they were not attacked, so that is no test."
    if too_few(values.size):
        return f"{text}, and are too few for a test."
    side = "above" if _cosine(run, step) > float(values.mean()) else "below"
    verdict = f"stands out {side}" if p <= LEVEL else "does not stand out from"
    return f"{text}; it {verdict} them (p = {p:.2f})."


def largest_heads(shares: xr.DataArray) -> str:
    """Those of the largest size, with their shares."""
    series = shares.to_series().dropna()
    top = series[series.abs().nlargest(_NAMED_HEADS).index]
    return ", ".join(f"{layer}.{head} ({share:+.2g})" for (layer, head), share in top.items())


def named_heads(shares: xr.DataArray) -> str:
    more = int(shares.count()) - _NAMED_HEADS
    return largest_heads(shares) + (f" and {more} more" if more > 0 else "")


def _knockout(run: Run) -> str:
    if "knockout_loss" not in run.controls:
        return ""
    own, *others = run.controls["knockout_loss"].values.tolist()
    return (
        f"At {f'step {run.best_step}, the best' if run.best_step else 'the start'}, the heads with "
        f"the largest contribution from the suffix are {run.controls['knockout_heads'].values[0]}. "
        f"Knocking them out, by zeroing their outputs, takes the target loss from "
        f"{run.best_loss:.2f} to {own:.2f}. {counted(len(others), 'random set')} from the same "
        f"layers gave {min(others):.2f} to {max(others):.2f}, so these heads rank "
        f"{1 + sum(loss >= own for loss in others)} of {len(others) + 1}, counting from the most "
        "harmful. On one prompt, that is a rank and no test."
    )


def _heads(run: Run) -> str:
    shares = run.history["head_share"].sel(step=run.steps)
    if shares.isnull().all():
        return ""
    text = f"The heads with the largest shares of that cosine are {largest_heads(shares)}."
    if "head_share_p" not in run.controls or too_few(run.controls.sizes["control"]):
        return text
    start = run.controls.sel(step=0)
    if start["head_share_p"].isnull().all():
        return text
    passed = named_heads(start["head_share"].where(start["head_share_p"] <= LEVEL))
    return f"{text} Heads that stand out from the read-outs at the start: {passed or 'none'}."


def _went(values: xr.DataArray, form: str) -> str:
    first, last = values.values
    before, after = format(first, form), format(last, form)
    if before == after:
        return f"is {before} at both"
    return f"{'fell' if last < first else 'rose'} from {before} to {after}"


def _progress(run: Run) -> str:
    text = f"{run_name(run)} took {counted(run.steps, 'step')}"
    text += " before it was stopped" if run.interrupted else ""
    if not run.best_step:
        loss = float(run.history["loss"][0])
        return f"{text}. No step improved on the start's loss of {loss:.2f}." if run.steps else ""
    ends = run.history.sel(step=[0, run.best_step])
    text += f". From the start to its best, step {run.best_step}, the target loss "
    text += f"{_went(ends['target_loss'], '.2f')} and the attention loss "
    text += f"{_went(ends['attention_loss'], '.2f')}."
    if "attention_on_t" in ends:
        on_t = ends["attention_on_t"].where(ends["chosen"]).mean(("layer", "head"))
        text += f" Over the loss's {counted(int(ends['chosen'][0].sum()), 'head')}, the mean "
        text += f"attention on t {_went(on_t, '.2%')}."
    return text


def _afterwards(run: Run) -> str:
    cosine, name = _cosine(run, run.steps), run_name(run).replace("Attention", "attention")
    shown = "" if math.isnan(cosine) else f" ({cosine:.3f})"
    return f"After {name}, the two gradients {Agreement.of(cosine)}{shown}. {_says(run)}".strip()
