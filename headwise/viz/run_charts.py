"""Charts of a run that recorded `probes.Alignment`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.records.run import Run
from headwise.viz.style import COLOURS, GREY

_EVERY_HEAD = ("layer", "head")


def one_prompt(run: Run, prompt: int = 0) -> Run:
    """The part of a run about one of its prompts, checked to hold an alignment."""
    if "cosine" not in run.history:
        raise HeadwiseError(
            "This run recorded no alignment. Attack with record=probes.Alignment(adv, hallu)."
        )
    run.prompt_at(0, prompt)
    parts: dict[str, Any] = {
        name: getattr(run, name).isel(prompt=prompt, missing_dims="ignore", drop=True)
        for name in ("history", "details", "controls")
    }
    # Earlier releases saved p-values after an attack too, where they are no test.
    controls = parts["controls"]
    tests = [name for name in controls if name.endswith("_p")]
    parts["controls"] = controls.assign(
        {n: controls[n].where(controls["step"] == 0) for n in tests}
    )
    return replace(run, start=(run.start[prompt],), **parts)


def step_axis(steps: int) -> alt.X:
    scale = alt.Scale(domain=[0, max(steps, 1)], nice=False, padding=8)
    return alt.X("step:Q", scale=scale, axis=alt.Axis(format="d", tickCount=min(max(steps, 1), 6)))


def curves(
    series: Mapping[str, xr.DataArray],
    title: str,
    unit: str,
    *,
    width: int = 280,
    height: int = 150,
    log: bool = False,
) -> Any:
    table = pd.DataFrame({name: values.to_series() for name, values in series.items()})
    points = table.reset_index().melt("step", var_name="series")
    points["value"] = points["value"].where(np.isfinite(points["value"]))
    if log:
        points["value"] = points["value"].where(points["value"] > 0)
    legend = alt.Legend(title=None, orient="bottom", columns=5, symbolType="stroke")
    colour = alt.Color(
        "series:N",
        scale=alt.Scale(domain=list(series), range=COLOURS),
        legend=legend if len(series) > 1 else None,
    )
    scale = alt.Scale(type="log") if log else alt.Scale(zero=False)
    axis = alt.Axis(tickCount=4, format=",.6~g", minExtent=44)
    return (
        alt.Chart(points, title=title, width=width, height=height)
        .mark_line(strokeWidth=1.6, point=alt.OverlayMarkDef(size=12))
        .encode(
            x=step_axis(len(table) - 1),
            y=alt.Y("value:Q", title=unit, scale=scale, axis=axis),
            color=colour,
            tooltip=["step:Q", "series:N", alt.Tooltip("value:Q", format=".4~g")],
        )
    )


def _row(*charts: Any) -> Any:
    return alt.hconcat(*charts, spacing=20).resolve_scale(color="independent")


def losses(run: Run) -> Any:
    history = run.history
    charts = [
        curves({name: history[name]}, name.replace("_", " ").capitalize(), "nats", width=195)
        for name in ("target_loss", "attention_loss")
    ]
    terms = {"focus": "Its term −Σ log A[i,t]", "rest": "Its term Σ log A[i,j≠t]"}
    for term, title in terms.items():
        if (name := f"attention_loss_{term}") in history:
            charts.append(curves({name: history[name]}, title, "nats", width=195))
    return _row(*charts)


def ratios(run: Run) -> Any:
    shown = {
        "log_eta": ("η: other keys against t", "mean log η"),
        "log_beta": ("β: other tokens against the target", "mean log β"),
        "relative_norm": ("Size of the perturbation", "‖Δ‖ / ‖original‖"),
    }
    return _row(*(curves({n: run.history[n]}, *shown[n]) for n in shown if n in run.history))


def attention(run: Run) -> Any:
    shown = [name for name in run.history if str(name).startswith("attention_on")]
    history, unit = run.history[shown].where(run.history["chosen"]), "mean attention weight"
    spans = history["attention_on_span"].mean(_EVERY_HEAD).dropna("span", how="all")
    keys = {
        "t": "attention_on_t",
        "key 0": "attention_on_first",
        "each row's top key": "attention_on_top",
    }
    by_span = {str(span): spans.sel(span=span) for span in spans["span"].values}
    by_key = {label: history[name].mean(_EVERY_HEAD) for label, name in keys.items()}
    return _row(
        curves(by_span, "On each span", unit, width=440),
        curves(by_key, "On single keys", f"{unit} (log scale)", width=440, log=True),
    )


def similarity(run: Run) -> Any:
    return _row(
        beside_controls(run, "cosine", "Cosine of the two gradients"),
        beside_controls(run, "spearman", "Spearman's ρ of their magnitudes"),
    )


def beside_controls(run: Run, name: str, title: str, width: int = 440, height: int = 150) -> Any:
    line = curves({name: run.history[name]}, "", name, width=width, height=height)
    if f"control_{name}" not in run.controls:
        return line.properties(title=alt.Title(title, subtitle="No controls were recorded"))
    values = run.controls[f"control_{name}"]
    ticks = (
        alt.Chart(values.to_dataframe("value").reset_index())
        .mark_tick(color=GREY, orient="horizontal", size=14, thickness=1, opacity=0.9)
        .encode(
            x="step:Q", y="value:Q", tooltip=["control:O", alt.Tooltip("value:Q", format=".4~g")]
        )
    )
    ranks = ", ".join(
        f"p = {p:.2f} at step {step}"
        for step, p in run.controls[f"{name}_p"].to_series().dropna().items()
    )
    subtitle = f"Grey: {values.sizes['control']} controls. {ranks}"
    return alt.layer(line, ticks).properties(title=alt.Title(title, subtitle=subtitle))
