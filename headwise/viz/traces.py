"""What OPERA or VCD did at each step of an answer."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd
import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.viz.style import COLOURS, readable
from headwise.viz.view import View

_WIDTH = 640


def trace(found: xr.Dataset | None) -> View:
    """Draw an `answer.trace`."""
    found = xr.Dataset() if found is None else found
    charts = [
        draw(found) for name, draw in (("penalty", _opera), ("clean_logit", _vcd)) if name in found
    ]
    if not charts:
        raise HeadwiseError("There is no trace to draw. OPERA and VCD leave one in answer.trace.")
    return View(alt.vconcat(*charts).resolve_scale(color="independent"), "Decoding trace")


def _opera(found: xr.Dataset) -> Any:
    events = found[["step", "blamed", "rollback_to"]].to_dataframe().reset_index()
    penalty = found["penalty"].where(np.isfinite(found["penalty"]))
    events["spread"] = (penalty.max("candidate") - penalty.min("candidate")).max("beam").values
    x = alt.X(
        "event:Q",
        title="pass of the search",
        scale=alt.Scale(nice=False),
        axis=alt.Axis(format="d"),
    )
    names = {"step": "token being chosen", "blamed": "column blamed", "rollback_to": "rollback to"}
    points = events.rename(columns=names).melt("event", list(names.values()), "series").dropna()
    colour = alt.Color(
        "series:N", title=None, scale=alt.Scale(domain=list(names.values()), range=COLOURS)
    )
    places = (
        alt.Chart(points, title="OPERA: progress and rollbacks", width=_WIDTH, height=170)
        .mark_point(filled=True, opacity=1)
        .encode(
            x=x,
            y=alt.Y("value:Q", title="position in the answer"),
            color=colour,
            size=alt.when(alt.datum.series == "rollback to")
            .then(alt.value(90))
            .otherwise(alt.value(16)),
            tooltip=["event:Q", "series:N", "value:Q"],
        )
    )
    title = alt.Title(
        "How hard it pushes", subtitle="The widest gap between one beam's candidates' penalties"
    )
    spread = (
        alt.Chart(events[events["spread"] > 0], title=title, width=_WIDTH, height=110)
        .mark_point(filled=True, size=16, opacity=1, color=COLOURS[0])
        .encode(
            x=x,
            y=alt.Y(
                "spread:Q",
                title="gap (log scale)",
                scale=alt.Scale(type="log"),
                axis=alt.Axis(tickCount=4, format="~e"),
            ),
            tooltip=["event:Q", alt.Tooltip("spread:Q", format=".3~g")],
        )
    )
    return alt.vconcat(places, spread).resolve_scale(x="shared")


def _vcd(found: xr.Dataset) -> Any:
    texts = found["text"].values
    tokens = pd.DataFrame(
        {
            "token": [f"{step} {readable(str(text))}" for step, text in enumerate(texts)],
            "gain": (found["clean_logit"] - found["contrast_logit"]).values,
            "plausible": found["plausible"].values,
            "choice": np.where(
                found["plain_choice"] == found["id"], "the likeliest token", "another token"
            ),
        }
    )
    scale = alt.Scale(domain=["the likeliest token", "another token"], range=COLOURS)
    return (
        alt.Chart(tokens, title="VCD: how much each chosen token depends on the prompt", height=170)
        .mark_bar()
        .encode(
            x=alt.X("token:N", sort=None, title="token of the answer"),
            y=alt.Y("gain:Q", title="logit less the contrast's"),
            color=alt.Color("choice:N", title="Without VCD, this was", scale=scale),
            tooltip=["token:N", alt.Tooltip("gain:Q", format=".3~f"), "plausible:Q"],
        )
    )
