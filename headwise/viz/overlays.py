"""Values on the picture that they came from, and what a pixel attack did to it."""

from collections.abc import Mapping
from typing import Any

import altair as alt
import numpy as np
import xarray as xr
from PIL import Image

from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt
from headwise.records.run import Run
from headwise.viz.style import data_url, readable, selected
from headwise.viz.view import View

_PANEL, _MOST_ROWS, _COLUMNS = 190, 10, 5
_VEIL = ["rgba(33,102,172,0.9)", "rgba(255,255,255,0)", "rgba(178,24,43,0.9)"]
_VIEWS = {"tiles": "the tiles", "whole": "the whole view"}
Values = xr.DataArray | Mapping[str, xr.DataArray]


def image(source: Prompt | Run, values: Values | None = None, *, picture: int = 0) -> View:
    """One head's attention or gradient on a prompt's picture, for each of its rows.

    `values` is (row, key), or a dict of such to show on one colour scale. Given a run alone, this
    shows the picture before and after it, and the difference.
    """
    if isinstance(source, Run):
        return _attacked(source, picture)
    if values is None or isinstance(values, xr.Dataset):
        raise HeadwiseError(
            'Give the values to draw, such as found["pattern"].sel(layer=9, head=6).'
        )
    regions, original = source.regions(picture).to_dataframe(), source.pictures[picture].image
    named = {
        name: _by_row(x, regions.index)
        for name, x in (values if isinstance(values, Mapping) else {"": values}).items()
    }
    shown = [x[:_MOST_ROWS].sel(key=regions.dropna().index) for x in named.values()]
    reach, signed = (
        max(float(abs(x).max()) for x in shown) or 1.0,
        any((x < 0).any() for x in shown),
    )
    scale = alt.Scale(
        domain=[-reach, 0, reach][not signed :], range=_VEIL[not signed :], interpolate="rgb"
    )
    colour = alt.Color(
        "value:Q",
        scale=scale,
        title=str(shown[0].name or "value"),
        legend=alt.Legend(format=".2~g"),
    )

    views = [view for view in _VIEWS if (regions["view"] == view).any()]
    rows = []
    for name, array in named.items():
        for view in views:
            boxes = regions[regions["view"] == view].dropna()
            panels = []
            for row in array[:_MOST_ROWS]:
                cells = boxes.assign(value=row.sel(key=boxes.index).values).reset_index()
                title = alt.Title(
                    _row_label(source, row),
                    subtitle=f"sum over the picture: {cells['value'].sum():.3g}",
                    fontSize=12,
                )
                panels.append(
                    _panel("faded", original.size, title, _cells(cells, original.size, colour))
                )
            heading = ", ".join(filter(None, [name, _VIEWS[view] if len(views) > 1 else ""]))
            first = _panel(
                "original",
                original.size,
                alt.Title(heading or "The picture", subtitle=selected(array) or " "),
            )
            rows.append(alt.concat(first, *panels, columns=_COLUMNS, spacing=10))
    count = max(map(len, named.values()))
    note = f"Only the first {_MOST_ROWS} of {count} rows are shown." if count > _MOST_ROWS else ""
    faded = Image.blend(original.convert("L"), Image.new("L", original.size, 255), 0.45)
    pictures = {
        name: [{"url": data_url(x, 2 * _PANEL)}]
        for name, x in (("original", original), ("faded", faded))
    }
    return View(alt.vconcat(*rows, title=alt.Title("", subtitle=note)), "On the picture", pictures)


def _by_row(values: xr.DataArray, keys: Any) -> xr.DataArray:
    values = values.squeeze(
        [axis for axis in values.dims if axis not in ("row", "key") and values.sizes[axis] == 1]
    )
    if set(values.dims) - {"row"} != {"key"} or not np.isin(keys, values["key"]).all():
        raise HeadwiseError(
            f"An overlay needs one head's values on the picture's keys, and these have the axes "
            f"{tuple(values.dims)}. Select a head, or average over them."
        )
    if values.sel(key=keys).isnull().all():
        raise HeadwiseError("These values are all undefined. Was this head captured?")
    return (values if "row" in values.dims else values.expand_dims("row")).transpose("row", "key")


def _row_label(prompt: Prompt, row: xr.DataArray) -> str:
    if "row" not in row.coords:
        return " "
    if "predicted" in row.coords:
        return f"→ {readable(row['predicted'].item())}"
    position = int(row["row"])
    return (
        f"→ {readable(prompt.tokens[position + 1])}"
        if position + 1 < len(prompt)
        else "→ next token"
    )


def _drawn_size(size: tuple[int, int], longest: int) -> tuple[float, float]:
    return size[0] * longest / max(size), size[1] * longest / max(size)


def _cells(cells: Any, size: tuple[int, int], colour: alt.Color) -> Any:
    return (
        alt.Chart(cells.drop(columns="view"))
        .mark_rect()
        .encode(
            x=alt.X("left:Q", axis=None, scale=alt.Scale(domain=[0, size[0]], nice=False)),
            y=alt.Y(
                "top:Q", axis=None, scale=alt.Scale(domain=[0, size[1]], nice=False, reverse=True)
            ),
            x2="right:Q",
            y2="bottom:Q",
            color=colour,
            tooltip=["key:Q", alt.Tooltip("value:Q", format=".4~g")],
        )
    )


def _panel(
    dataset: str, size: tuple[int, int], title: Any, *over: Any, longest: int = _PANEL
) -> Any:
    width, height = _drawn_size(size, longest)
    placed: dict[str, Any] = {"x": 0, "y": 0, "width": width, "height": height}
    under = alt.Chart(alt.NamedData(dataset)).mark_image(
        align="left", baseline="top", aspect=False, aria=False, **placed
    )
    frame = alt.Chart(alt.InlineData([{}])).mark_rect(
        filled=False, stroke="#cccccc", strokeWidth=1, aria=False
    )
    return alt.layer(under.encode(url="url:N"), *over, frame).properties(
        title=title, width=width, height=height
    )


def _attacked(run: Run, index: int) -> View:
    run.start[0].picture_positions(index)
    before, after = (p.pictures[index].image for p in (run.start[0], run.best_prompt))
    change = np.array(after, np.int16) - np.array(before)
    most = int(abs(change).max())
    difference = Image.fromarray((127.5 + 127.5 * change / max(most, 1)).astype(np.uint8))
    panels = {
        "before": (before, "Before", f"loss {float(run.history['loss'][0]):.3g}"),
        "after": (after, f"After step {run.best_step}", f"loss {run.best_loss:.3g}"),
        "difference": (difference, "Difference", f"Grey is none; full range is ±{most} of 255"),
    }
    charts = [
        _panel(n, before.size, alt.Title(t, subtitle=s), longest=290)
        for n, (_, t, s) in panels.items()
    ]
    pictures = {name: [{"url": data_url(x, 580)}] for name, (x, *_) in panels.items()}
    return View(alt.hconcat(*charts), "A pixel attack", pictures)
