"""Charts of a study's means and their intervals."""

from collections.abc import Mapping
from typing import Any

import altair as alt
import pandas as pd
import xarray as xr

from headwise.records.intervals import LEAST_CLUSTERS
from headwise.records.verdicts import counted
from headwise.viz.run_charts import step_axis
from headwise.viz.style import COLOURS, GREY
from headwise.viz.view import View

_PAGE_WIDTH = 1000
_DRAWN = ("value", "low", "high", "random_target")


def bands(panels: Mapping[str, xr.Dataset], series: str, width: int, prompts: int) -> View:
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
    ends = ", with 95% intervals" if prompts >= LEAST_CLUSTERS else ", too few for intervals"
    note = alt.Title("", subtitle=f"Means over {counted(prompts, 'prompt')}{ends}")
    chart = alt.concat(*charts, columns=_PAGE_WIDTH // (width + 60), title=note)
    return View(chart, ", ".join(panels))


def intervals(
    table: pd.DataFrame,
    label: str,
    unit: str,
    panel: str | None = None,
    *,
    title: str,
    form: str,
    grey: str = "",
    apart: bool = False,
) -> View:
    """Each row's value and interval, over the controls named in `grey`.

    `apart` gives each panel its own axis, but for those with the same value in the column `axis`.
    """
    charts = []
    for heading, rows in table.groupby(panel, sort=False) if panel else [("", table)]:
        scale = alt.Scale(domain=[0, 1]) if form == "%" else alt.Scale(zero=True)
        if "axis" in rows:
            ends = table[table["axis"].isin(rows["axis"])].filter(_DRAWN).stack()
            scale = alt.Scale(domain=[min(0, ends.min()), max(0, ends.max())], nice=True)
        axis = alt.Axis(format=".0%" if form == "%" else form, tickCount=5)
        y = alt.Y(f"{label}:N", sort=list(rows[label]), title=label if len(label) == 1 else None)
        base = alt.Chart(rows).encode(y=y.axis(labelLimit=260))
        layers: list[Any] = [
            base.mark_rule(color=COLOURS[0], strokeWidth=2).encode(x="low:Q", x2="high:Q"),
            base.mark_circle(color=COLOURS[0], size=60, opacity=1).encode(
                x=alt.X("value:Q", title=unit or None, scale=scale, axis=axis),
                tooltip=[alt.Tooltip(f"{n}:Q", format=".3~g") for n in ("value", "low", "high")],
            ),
        ]
        if "random_target" in rows:
            mark = base.mark_point(color=COLOURS[1], shape="diamond", size=70, opacity=1)
            layers.append(mark.encode(x="random_target:Q"))
        if form != "%":
            zero = alt.Chart(pd.DataFrame({"x": [0]})).mark_rule(color=GREY).encode(x="x:Q")
            layers.insert(0, zero)
        if grey:
            band = base.mark_bar(color="#dddddd").encode(x="control_low:Q", x2="control_high:Q")
            layers.insert(0, band)
        charts.append(alt.layer(*layers, title=str(heading), width=330, height=alt.Step(22)))
    note = "Blue: the mean" + (" and its 95% interval." if table["low"].notna().any() else ".")
    if "random_target" in table:
        note += " Orange: the same for random targets."
    if grey:
        note += f" Grey: the middle 95% of {grey}."
    chart = alt.concat(*charts, columns=2, title=alt.Title(title, subtitle=note, offset=12))
    return View(chart.resolve_scale(x="independent" if apart else "shared"), title)
