"""Layer-by-head maps."""

from typing import Any

import altair as alt
import numpy as np
import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.viz.view import View

LEVEL = 0.05
_MAP_WIDTH = 420
_DIVERGING = ["#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"]  # ColorBrewer's RdBu
_FLAGGED, _UNDEFINED = f"stands out (p ≤ {LEVEL})", "undefined"


def heads(
    values: xr.DataArray, *, p: xr.DataArray | None = None, centre: float = 0.0, title: str = ""
) -> View:
    """Any (layer, head) result, white at `centre`. A `prompt` axis is averaged.

    Heads whose `p` is at most 0.05 are marked.
    """
    note = ""
    if "prompt" in values.dims:
        note = f"Mean over {values.sizes['prompt']} prompts"
        values = values.mean("prompt", skipna=False, keep_attrs=True)
    title = title or str(values.name or "")
    return View(head_map(values, p, alt.Title(title, subtitle=note), centre=centre), title)


def head_map(
    values: xr.DataArray,
    p: xr.DataArray | None,
    title: Any,
    *,
    centre: float = 0.0,
    reach: float | None = None,
) -> Any:
    axis = "kv_head" if "kv_head" in values.dims else "head"
    if set(values.dims) != {"layer", axis}:
        raise HeadwiseError(
            f"A head map needs the axes layer and head, and this result has {tuple(values.dims)}. "
            "Select or average the others first."
        )
    columns = {"value": values} | ({} if p is None else {"p": p})
    table = xr.Dataset({name: x.reset_coords(drop=True) for name, x in columns.items()})
    cells = table.to_dataframe().reset_index()
    cells["value"] = cells["value"].where(np.isfinite(cells["value"]))
    cells["mark"] = np.where(cells["value"].isna(), _UNDEFINED, "")
    if p is not None:
        cells.loc[cells["p"] <= LEVEL, "mark"] = _FLAGGED
    reach = reach or float(np.nan_to_num((cells["value"] - centre).abs().max())) or 1.0
    name = str(values.name or "value")

    base = alt.Chart(cells).encode(
        x=alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=3)),
        y=alt.Y(f"{axis}:O", axis=alt.Axis(labelOverlap=True), title=axis.replace("_", " ")),
        tooltip=[
            *map(alt.Tooltip, ("layer:O", f"{axis}:O")),
            alt.Tooltip("value:Q", title=name, format=".4~g"),
            *([] if p is None else [alt.Tooltip("p:Q", format=".3~f")]),
        ],
    )
    scale = alt.Scale(
        domain=(centre + reach * np.linspace(-1, 1, len(_DIVERGING))).tolist(),
        range=_DIVERGING,
        interpolate="lab",
    )
    legend = alt.Legend(title=name, format=".3~g", gradientLength=110)
    layers = [base.mark_rect().encode(color=alt.Color("value:Q", scale=scale, legend=legend))]
    shapes = {_FLAGGED: "circle", _UNDEFINED: "M-1,-1L1,1M-1,1L1,-1"}
    if present := [mark for mark in shapes if (cells["mark"] == mark).any()]:
        shape = alt.Scale(domain=present, range=[shapes[mark] for mark in present])
        layers.append(
            base.transform_filter(alt.datum.mark != "")
            .mark_point(stroke="black", strokeWidth=1.2, size=36, opacity=1)
            .encode(shape=alt.Shape("mark:N", scale=shape, title=None))
        )
    cell = min(26, max(9, _MAP_WIDTH // values.sizes["layer"]))
    return alt.layer(*layers).properties(
        title=title, width=cell * values.sizes["layer"], height=cell * values.sizes[axis]
    )
