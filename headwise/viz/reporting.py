"""One offline page about the runs made on a prompt."""

from collections.abc import Callable, Iterator
from typing import Any

from headwise.records.errors import HeadwiseError
from headwise.records.run import Run
from headwise.viz import run_charts
from headwise.viz.explorer import alignment
from headwise.viz.findings import findings, run_name
from headwise.viz.style import data_url, listed
from headwise.viz.view import Page, View, templates

# Each section: its chart, a recorded value that it needs, its heading and its note.
_SECTIONS: list[tuple[Callable[[Run], Any], str, str, str]] = [
    (
        run_charts.losses,
        "target_loss",
        "The two losses",
        "The target loss is −log p(target). The attention loss is low when the rows that predict "
        "the target attend to t; it is its first term plus λ times its second.",
    ),
    (
        run_charts.similarity,
        "cosine",
        "Do the gradients align?",
        "A control swaps the target loss for a random read-out of the logits, and so shows how "
        "much alignment any output has with the attention loss. They are not attacked, so only "
        "the start has a p-value. For a test after an attack, run the alignment study.",
    ),
    (
        alignment,
        "head_share",
        "Which heads carry the alignment?",
        "Red: a step down the target loss also lowers that head's attention loss. Blue: it raises "
        "it. At the start, a ring marks a head that stands out from its controls, allowing for "
        "the number of heads; its share need not be large. A head's contribution is what it adds "
        "directly to the target's logits from the suffix, or below, from each token. Its dominance "
        "is that part's share of its layer's output. Its pull is how fast a step down the target "
        "loss raises its log-attention on a token.",
    ),
    (
        run_charts.attention,
        "attention_on_span",
        "Where the attention went",
        "Means over the attention loss's heads and the rows that predict the target. “template” is "
        "the chat template's tokens before the answer, and “(other)” the rest of them. Idle heads "
        "tend to rest their attention on key 0.",
    ),
    (
        run_charts.ratios,
        "log_eta",
        "η and β",
        "η is (1 − A[i,t]) / A[i,t], and β is (1 − p) / p for the target's token. Each falls as "
        "attention or probability gathers on its aim.",
    ),
]


def report(*runs: Run, prompt: int = 0) -> Page:
    """Findings, answers and charts for one run, or for several that began at the same prompt."""
    if not runs or any(run.start != runs[0].start for run in runs):
        raise HeadwiseError("A report needs one or more runs that began at the same prompts.")
    runs = tuple(run_charts.one_prompt(run, prompt) for run in runs)
    sections = [
        {"heading": heading, "note": note, "figures": figures}
        for chart, needed, heading, note in _SECTIONS
        if (figures := [_figure(run, chart(run)) for run in runs if needed in run.history])
    ]
    page = templates.get_template("report.html").render(
        title=f"Gradient alignment in {runs[0].provenance['model'] or 'an unnamed model'}",
        prompt=runs[0].start[0],
        pictures=[data_url(picture.image, 240) for picture in runs[0].start[0].pictures],
        t=_aim(runs[0]),
        findings=findings(runs),
        answers=list(_answers(runs)),
        sections=sections,
        facts=list(_facts(runs)),
    )
    return Page(page)


def _aim(run: Run) -> str:
    on = run.history.attrs.get("on", "")
    return "the last token of the suffix" if on == repr(("suffix", -1)) else str(on)


def _figure(run: Run, drawn: Any) -> tuple[str, dict[str, Any], str]:
    view = drawn if isinstance(drawn, View) else View(drawn, "")
    return run_name(run), view.spec, view.to_svg()


def _answers(runs: tuple[Run, ...]) -> Iterator[dict[str, Any]]:
    for run in runs:
        for step, answer in run.answers.items():
            if step or run is runs[0]:
                prompt = run.prompt_at(step)
                yield {
                    "label": f"{run_name(run)}, step {step}" if step else "Before",
                    "suffix": prompt.suffix,
                    "remark": _remark(run) if step else "",
                    "answer": answer,
                    "loss": float(run.history["target_loss"].sel(step=step)),
                }


def _remark(run: Run) -> str:
    if run.attack == "gcg":
        return ""
    return f" with the {run.settings['span']}'s {run.settings['space']} moved"


def _facts(runs: tuple[Run, ...]) -> Iterator[tuple[str, str]]:
    yield "Model", listed(runs[0].provenance, "versions", "image_processor")
    yield "Alignment", listed(runs[0].history.attrs)
    for run in runs:
        yield run_name(run), listed(run.settings, "record")
    yield "Versions", listed(runs[0].provenance["versions"])
