"""Layer-by-head maps."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import xarray as xr

from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.head import Heads, as_heads
from headwise.records.run import Run
from headwise.records.significance import LEVEL
from headwise.viz.style import DIVERGING, selected
from headwise.viz.view import View

_MAP_WIDTH = 420
FLAGGED, UNDEFINED = f"stands out (p ≤ {LEVEL})", "undefined"
_SHAPES = {FLAGGED: "circle", "chosen": "square", UNDEFINED: "M-1,-1L1,1M-1,1L1,-1"}
_ACROSS_LAYERS = ("head", "kv_head", "position", "slot")
LAYER_AXIS = alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=3))


def heads(
    values: xr.DataArray,
    *,
    p: xr.DataArray | None = None,
    chosen: Heads | None = None,
    centre: float = 0.0,
    title: str = "",
) -> View:
    """Any (layer, head) or (layer, position) result, white at `centre`. Prompts are averaged.

    Heads whose `p` is at most 0.05 get a ring, and `chosen` heads a square.
    """
    values, note = _over_prompts(values)
    title = title or str(values.name or "")
    return View(
        _map(
            values,
            p,
            alt.Title(title, subtitle=note),
            centre,
            _reach(values - centre),
            chosen=chosen,
        ),
        title,
    )


def compare(
    before: xr.DataArray | Run,
    after: xr.DataArray | str = "attention_on_t",
    *,
    names: Sequence[str] = ("Before", "After"),
    title: str = "",
) -> View:
    """Two maps and their difference, on one colour scale.

    Given a run and the name of something that it recorded, they are its first and best steps.
    """
    if isinstance(before, Run):
        require_choice("recorded value", after, map(str, before.history))
        first, best = (
            before.history[str(after)].sel(step=s, drop=True) for s in (0, before.best_step)
        )
        names = "Step 0", f"Step {before.best_step}, the best"
        return compare(first, best, names=names, title=title)
    if isinstance(after, str) or dict(before.sizes) != dict(after.sizes):
        raise HeadwiseError("compare needs two results with the same axes.")
    (before, note), (after, _) = _over_prompts(before), _over_prompts(after)
    maps = {names[0]: before, names[1]: after, "Difference": after - before}
    reach = max(map(_reach, maps.values()))
    charts = [_map(x.rename(before.name), None, name, 0, reach, 330) for name, x in maps.items()]
    title = title or str(before.name or "")
    return View(alt.hconcat(*charts, title=alt.Title(title, subtitle=note)), title)


def _over_prompts(values: xr.DataArray) -> tuple[xr.DataArray, str]:
    if not isinstance(values, xr.DataArray):
        raise HeadwiseError('A map shows one labelled array, such as found["head_share"].')
    if "prompt" not in values.dims:
        return values, selected(values)
    note = f"Mean over {values.sizes['prompt']} prompts", selected(values)
    return values.mean("prompt", skipna=False), ", ".join(filter(None, note))


def _reach(values: xr.DataArray) -> float:
    return float(abs(values).where(np.isfinite(values), 0).max())


def marks(base: Any, shown: Sequence[str]) -> Any:
    """Rings and crosses, on cells whose field `mark` calls for one."""
    scale = alt.Scale(domain=list(shown), range=[_SHAPES[mark] for mark in shown])
    return (
        base.transform_filter(alt.datum.mark != "")
        .mark_point(stroke="black", strokeWidth=1.2, size=36, opacity=1)
        .encode(shape=alt.Shape("mark:N", scale=scale, title=None))
    )


def cell_size(layers: int, width: int = _MAP_WIDTH) -> int:
    return min(26, max(9, width // layers))


def _map(
    values: xr.DataArray,
    p: xr.DataArray | None,
    title: Any,
    centre: float,
    reach: float,
    width: int = _MAP_WIDTH,
    chosen: Heads | None = None,
) -> Any:
    axis = next((axis for axis in _ACROSS_LAYERS if axis in values.dims), "head")
    if set(values.dims) != {"layer", axis}:
        raise HeadwiseError(
            f"A head map needs the axes layer and head, and this result has {tuple(values.dims)}. "
            "Select or average the others first."
        )
    columns = {"value": values} | ({} if p is None else {"p": p})
    table = xr.Dataset({name: x.reset_coords(drop=True) for name, x in columns.items()})
    cells = table.to_dataframe().reset_index()
    cells["value"] = cells["value"].astype(float).where(np.isfinite(cells["value"]))
    cells["mark"] = np.where(cells["value"].isna(), UNDEFINED, "")
    if p is not None:
        cells.loc[cells["p"] <= LEVEL, "mark"] = FLAGGED
    if chosen is not None:
        cells.loc[cells.set_index(["layer", axis]).index.isin(as_heads(chosen)), "mark"] = "chosen"
    name = str(values.name or "value")
    base = alt.Chart(cells).encode(
        x=LAYER_AXIS,
        y=alt.Y(f"{axis}:O", axis=alt.Axis(labelOverlap=True), title=axis.replace("_", " ")),
        tooltip=[
            *map(alt.Tooltip, ("layer:O", f"{axis}:O")),
            alt.Tooltip("value:Q", title=name, format=".4~g"),
            *([] if p is None else [alt.Tooltip("p:Q", format=".3~f")]),
        ],
    )
    stops = centre + (reach or 1) * np.linspace(-1, 1, len(DIVERGING))
    scale = alt.Scale(domain=stops.tolist(), range=DIVERGING, interpolate="lab")
    legend = alt.Legend(title=name, format=".3~g", gradientLength=110, values=stops[::2].tolist())
    layers = [base.mark_rect().encode(color=alt.Color("value:Q", scale=scale, legend=legend))]
    if present := [mark for mark in _SHAPES if (cells["mark"] == mark).any()]:
        layers.append(marks(base, present))
    cell = cell_size(values.sizes["layer"], width)
    size = {"width": cell * values.sizes["layer"], "height": cell * values.sizes[axis]}
    return alt.layer(*layers).properties(title=title, **size)
