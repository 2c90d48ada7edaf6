"""The alignment explorer: every head at every step, linked to the run's curves and tokens.

Each head is one record that holds its values as arrays, so a move of the slider touches each head
once, and a click unpacks only the head clicked.
"""

import json
from typing import Any

import altair as alt
import numpy as np

from headwise.records.errors import require_choice
from headwise.records.head import Heads, as_heads
from headwise.records.run import Run
from headwise.records.significance import LEVEL
from headwise.viz import run_charts
from headwise.viz.head_maps import FLAGGED, LAYER_AXIS, UNDEFINED, cell_size, marks
from headwise.viz.head_tokens import WIDTH, suffix_strip, token_panels
from headwise.viz.style import COLOURS, DIGITS, DIVERGING, GREY, packed, rounded, unpacked
from headwise.viz.view import View

_STATISTICS = ["head_share", "head_cosine", "head_spearman", "attention_on_t"]
_STATISTICS += ["contribution", "dominance", "strongest_pull"]
_MOST_VALUES = 360_000  # with the token panels' limit, this keeps a page under 8 MB
_CURVES = {
    "target_loss": ("Target loss", "nats"),
    "attention_loss": ("Attention loss", "nats"),
    "log_eta": ("η", "mean log η"),
    "log_beta": ("β", "mean log β"),
}


def alignment(
    run: Run,
    *,
    step: int = -1,
    head: Heads | None = None,
    statistic: str = "head_share",
    prompt: int = 0,
) -> View:
    """Explore a run that recorded `probes.Alignment`.

    `step`, `head` and `statistic` set how it opens, and so what an exported picture shows. The head
    defaults to the one with the largest share at that step.
    """
    notes = [f"Prompt {prompt} of the {len(run.start)} in this run."] if len(run.start) > 1 else []
    run = run_charts.one_prompt(run, prompt)
    run.prompt_at(step)
    history, step = run.history.transpose("layer", "head", ...), step % (run.steps + 1)
    if "pull" in history:
        history["strongest_pull"] = history["pull"].max("key")
    names = [name for name in _STATISTICS if name in history and "head" in history[name].dims]
    require_choice("statistic", statistic, names)
    n_layers, n_heads = history.sizes["layer"], history.sizes["head"]
    grid = list(np.ndindex(n_layers, n_heads))
    stride = -(-len(grid) * (run.steps + 1) * len(names) // _MOST_VALUES)
    steps = sorted({*range(0, run.steps, stride), step, run.best_step, run.steps})
    if stride > 1:
        notes.append(f"The slider takes one step in {stride}.")
    opening = grid[int(abs(history["head_share"].sel(step=step)).fillna(0).values.argmax())]
    if head is not None:
        opening = as_heads(head)[0]
        require_choice("head", str(opening), [f"{i}.{j}" for i, j in grid])

    picked = alt.selection_point(
        "picked", fields=["id"], value=grid.index(opening), empty=False, toggle=False, clear=False
    )
    panels, columns, token_notes = token_panels(run, picked)
    factors = {}
    for name in names:
        columns[name], factors[name] = packed(
            history[name].sel(step=steps).values.reshape(len(grid), -1)
        )
        if f"{name}_p" in run.controls:
            p = run.controls[f"{name}_p"].transpose("layer", "head", "step")
            columns[f"{name}_p"] = rounded(p.values.reshape(len(grid), -1))
    records = [
        {"id": i, "layer": layer, "head": own} | {name: x[i] for name, x in columns.items()}
        for i, (layer, own) in enumerate(grid)
    ]
    tested = run.controls["step"].values.tolist() if "step" in run.controls.dims else []
    notes += [f"Values are rounded to {DIGITS} digits.", *token_notes]
    notes += [
        "Heads are tested only before any attack." if tested else "No controls were recorded."
    ]

    reaches = {
        n: abs(history[n].sel(step=steps)).fillna(0).max(("layer", "head")).values.tolist()
        for n in names
    }
    params = [
        alt.param(
            "frame",
            value=steps.index(step),
            bind=alt.binding_range(
                min=0, max=len(steps) - 1, step=1, name="Step " if stride == 1 else "Frame "
            ),
        ),
        alt.param(
            "statistic", value=statistic, bind=alt.binding_select(options=names, name="Statistic ")
        ),
        alt.param(
            "fixed", value=False, bind=alt.binding_checkbox(name="One colour scale for all steps ")
        ),
        alt.param("steps", value=steps),
        alt.param("now", expr="steps[frame]"),
        alt.param("factor", expr=f"{json.dumps(factors)}[statistic]"),
        alt.param("reaches", expr=f"{json.dumps(reaches)}[statistic]"),
        alt.param("reach", expr="(fixed ? extent(reaches)[1] : reaches[frame]) || 1"),
        alt.param(
            "chosen",
            expr=f"floor(picked.id[0] / {n_heads}) + '.' + picked.id[0] % {n_heads}",
        ),
    ]
    cell = cell_size(n_layers, 450)
    head_map = _head_map(picked, tested).properties(width=cell * n_layers, height=cell * n_heads)
    curve, tall = _with_cursor(_head_curve(picked, run.steps)), cell * n_heads > 300
    size = (330, 150) if tall else (WIDTH, 100)
    cosine = _with_cursor(
        run_charts.beside_controls(run, "cosine", "Cosine of the two gradients", *size)
    )
    small = [
        run_charts.curves({name: history[name]}, *labels, width=WIDTH // 4 - 62, height=90)
        for name, labels in _CURVES.items()
        if name in history
    ]
    rows = [
        alt.hconcat(head_map, alt.vconcat(cosine, curve) if tall else curve),
        *suffix_strip(run, steps),
        alt.hconcat(*map(_with_cursor, small)),
        *([] if tall else [cosine]),
        *panels,
    ]
    independent: dict[str, Any] = {"color": "independent", "shape": "independent"}
    rows = [
        row.resolve_scale(**independent) if isinstance(row, alt.HConcatChart) else row
        for row in rows
    ]
    title = alt.Title(
        "How the two gradients align, head by head",
        subtitle=" ".join(notes),
        fontSize=15,
        offset=14,
    )
    chart = (
        alt.vconcat(*rows, spacing=18, title=title).add_params(*params).resolve_scale(**independent)
    )
    return View(chart, "Gradient alignment", {"heads": records})


def _head_map(picked: Any, tested: list[int]) -> Any:
    at = f"indexof({tested}, now)"
    base = (
        alt.Chart(alt.NamedData("heads"))
        .transform_calculate(
            value=unpacked("datum[statistic][frame]", "factor"),
            p=f"{at} >= 0 && datum[statistic + '_p'] ? datum[statistic + '_p'][{at}] : null",
        )
        .transform_calculate(
            mark=f"!isValid(datum.value) ? '{UNDEFINED}' : "
            f"isValid(datum.p) && datum.p <= {LEVEL} ? '{FLAGGED}' : ''",
            shown=f"isValid(datum.value) ? format(datum.value, '.3~g') : '{UNDEFINED}'",
            test="isValid(datum.p) ? datum.p : 'not tested'",
        )
        .encode(
            x=LAYER_AXIS,
            y=alt.Y("head:O", axis=alt.Axis(labelOverlap=True)),
            tooltip=[
                "layer:O",
                "head:O",
                alt.Tooltip("shown:N", title="value"),
                alt.Tooltip("test:N", title="p"),
            ],
        )
    )
    stops = [alt.ExprRef(f"{share} * reach") for share in np.linspace(-1, 1, len(DIVERGING))]
    colour = alt.Color(
        "value:Q",
        scale=alt.Scale(domain=stops, range=DIVERGING, interpolate="lab"),
        legend=alt.Legend(title=None, format=".2~g", gradientLength=100),
    )
    cells = base.mark_rect(cursor="pointer", invalid="show").encode(color=colour).add_params(picked)
    outline = base.transform_filter(picked).mark_rect(filled=False, stroke="black", strokeWidth=2)
    title = alt.Title(alt.ExprRef("statistic + ' at step ' + now"), subtitle="Click a head")
    return alt.layer(
        cells, marks(base, [FLAGGED, UNDEFINED] if tested else [UNDEFINED]), outline
    ).properties(title=title)


def _head_curve(picked: Any, last: int) -> Any:
    title = alt.Title(alt.ExprRef("'Head ' + chosen + ': ' + statistic"))
    return (
        alt.Chart(alt.NamedData("heads"), title=title, width=330, height=130)
        .transform_filter(picked)
        .transform_calculate(value="datum[statistic]", step="steps")
        .transform_flatten(["value", "step"])
        .transform_calculate(value=unpacked("datum.value", "factor"))
        .mark_line(
            color=COLOURS[0], strokeWidth=1.6, point=alt.OverlayMarkDef(size=12, color=COLOURS[0])
        )
        .encode(
            x=run_charts.step_axis(last),
            y=alt.Y("value:Q", axis=alt.Axis(tickCount=4, format=".3~g", minExtent=44)),
            tooltip=["step:Q", alt.Tooltip("value:Q", format=".3~g")],
        )
    )


def _with_cursor(chart: Any) -> Any:
    cursor = alt.Chart(alt.sequence(0, 1)).transform_calculate(step="now")
    return alt.layer(
        chart, cursor.mark_rule(color=GREY, strokeDash=[3, 2], aria=False).encode(x="step:Q")
    )
