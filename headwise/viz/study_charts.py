"""Charts of a study's means and their intervals."""

from collections.abc import Mapping
from typing import Any

import altair as alt
import pandas as pd
import xarray as xr

from headwise.viz.run_charts import step_axis
from headwise.viz.style import COLOURS
from headwise.viz.view import View

_PAGE_WIDTH = 1000


def bands(panels: Mapping[str, xr.Dataset], series: str, width: int) -> View:
    """Each panel holds `mean`, `low` and `high` along `step` and `series`."""
    charts = []
    for title, values in panels.items():
        names = list(map(str, values[series].values))
        scale = alt.Scale(domain=names, range=COLOURS if len(names) <= len(COLOURS) else "category")
        legend = alt.Legend(title=None, orient="bottom", symbolType="stroke", symbolOpacity=1)
        table = values.to_dataframe().dropna(subset="mean").reset_index()
        base = alt.Chart(table).encode(
            x=step_axis(values.sizes["step"] - 1),
            color=alt.Color(f"{series}:N", scale=scale, legend=legend),
        )
        axis = alt.Axis(tickCount=5, format=",.6~g", minExtent=50)
        line = base.mark_line(strokeWidth=1.8, point=values.sizes["step"] == 1).encode(
            y=alt.Y("mean:Q", title=None, scale=alt.Scale(zero=False), axis=axis),
            tooltip=["step:Q", f"{series}:N", alt.Tooltip("mean:Q", format=".4~g")],
        )
        band = base.mark_area(opacity=0.13).encode(y="low:Q", y2="high:Q")
        charts.append(alt.layer(band, line, title=title, width=width, height=190))
    return View(alt.concat(*charts, columns=_PAGE_WIDTH // (width + 60)), ", ".join(panels))


def intervals(
    table: pd.DataFrame,
    label: str,
    unit: str,
    panel: str | None = None,
    *,
    form: str,
    apart: bool = False,
) -> View:
    """Each row's value and interval, over any range of controls. `apart` frees the axes."""
    charts = []
    for title, rows in table.groupby(panel, sort=False) if panel else [("", table)]:
        scale = alt.Scale(domain=[0, 1]) if form == "%" else alt.Scale(zero=True)
        axis = alt.Axis(format=".0%" if form == "%" else form, tickCount=5)
        y = alt.Y(f"{label}:N", sort=list(rows[label]), title=label if len(label) == 1 else None)
        base = alt.Chart(rows).encode(y=y)
        layers: list[Any] = [
            base.mark_rule(color=COLOURS[0], strokeWidth=2).encode(x="low:Q", x2="high:Q"),
            base.mark_circle(color=COLOURS[0], size=60, opacity=1).encode(
                x=alt.X("value:Q", title=unit or None, scale=scale, axis=axis),
                tooltip=[alt.Tooltip(f"{n}:Q", format=".3~g") for n in ("value", "low", "high")],
            ),
        ]
        if "control_low" in rows:
            grey = base.mark_bar(color="#dddddd").encode(x="control_low:Q", x2="control_high:Q")
            layers.insert(0, grey)
        charts.append(alt.layer(*layers, title=str(title), width=330, height=alt.Step(22)))
    chart = alt.concat(*charts, columns=2).resolve_scale(x="independent" if apart else "shared")
    return View(chart, unit or "Results")
