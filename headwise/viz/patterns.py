"""Token-by-token attention, drawn by circuitsvis."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import altair as alt
import numpy as np
import xarray as xr

from headwise.records.errors import HeadwiseError
from headwise.records.head import Head, Heads, as_heads
from headwise.records.prompt import OUTSIDE_SPANS, Prompt
from headwise.viz.blocks import Blocks
from headwise.viz.style import COLOURS, DIGITS, rounded
from headwise.viz.view import Page, View, templates

_MOST_HEADS, _MOST_BLOCKS = 12, 64


@dataclass(frozen=True, eq=False)
class _Patterns(View):
    """The page is circuitsvis's. Exported pictures, and a page without scripts, show the chart."""

    properties: dict[str, Any] = field(default_factory=dict, repr=False)
    notes: str = ""

    def page(self) -> Page:
        svg = self.to_svg()
        return Page(templates.get_template("attention.html").render(vars(self), svg=svg), 1060)


def attention(
    prompt: Prompt,
    found: xr.Dataset | xr.DataArray,
    heads: Heads | None = None,
    *,
    fold_images: bool = False,
) -> View:
    """Draw captured patterns. For a generated answer: `answer.as_target()`, `answer.captured`.

    Past 64 tokens, neighbours are joined; select rows and keys from `found` to see a part closely.
    """
    pattern = found.get("pattern") if isinstance(found, xr.Dataset) else found
    if pattern is None or not {"layer", "head", "row", "key"} <= set(pattern.coords):
        raise HeadwiseError(
            'This view needs patterns, as from probes.capture(lens, prompt, "pattern").'
        )
    pattern = pattern.expand_dims([a for a in ("layer", "head", "row") if a not in pattern.dims])
    pattern = pattern.transpose("layer", "head", "row", "key").sortby(["row", "key"])
    present = [Head(*map(int, h)) for h in pattern.isel(row=0, key=0).to_series().dropna().index]
    chosen = present if heads is None else list(as_heads(heads))
    if absent := [head for head in chosen if head not in present]:
        raise HeadwiseError(f"Head {absent[0]} was not captured.")

    rows, keys = (
        Blocks.of(prompt, pattern[axis].values.tolist(), _MOST_BLOCKS, fold_images=fold_images)
        for axis in ("row", "key")
    )
    weights = np.stack([pattern.sel(layer=i, head=j).values for i, j in chosen[:_MOST_HEADS]])
    weights = rows.summed(keys.summed(weights, 2), 1) / np.array(
        [[len(run)] for run in rows.members]
    )
    names = list(map(str, chosen[:_MOST_HEADS]))
    notes = list(dict.fromkeys(keys.notes + rows.notes))
    if notes:
        notes.append("A block's keys are summed, and its rows averaged.")
    notes += [f"Weights are rounded to {DIGITS} digits."]
    if len(chosen) > _MOST_HEADS:
        notes += [
            f"Only the first {_MOST_HEADS} of {len(chosen)} heads are shown: choose with heads=."
        ]
    values, labels = rounded(weights), [_marked(blocks, prompt) for blocks in (rows, keys)]
    records = [
        {"head": n, "row": i, "weight": row}
        for n, x in zip(names, values, strict=True)
        for i, row in enumerate(x)
    ]
    chart = _chart(names, labels[0], labels[1], notes, float(weights.max()))
    if rows.members != keys.members:  # circuitsvis draws only squares
        return View(chart, "Attention", {"weights": records})
    properties = {
        "attention": values,
        "tokens": labels[1],
        "attentionHeadNames": names,
        "positiveColor": COLOURS[0],
        "maskUpperTri": not np.triu(weights, 1).any(),
    }
    return _Patterns(chart, "Attention", {"weights": records}, properties, " ".join(notes))


def _marked(blocks: Blocks, prompt: Prompt) -> list[str]:
    """Labels, with each span's name on its first token."""
    starts = [
        i == 0 and span != OUTSIDE_SPANS
        for span, run in groupby(blocks.spans)
        for i, _ in enumerate(run)
    ]
    triples = zip(blocks.labels(prompt), blocks.spans, starts, strict=True)
    return [f"[{span}] {label}" if start else label for label, span, start in triples]


def _chart(
    names: list[str], rows: list[str], keys: list[str], notes: list[str], most: float
) -> Any:
    def axis(labels: list[str], **options: Any) -> alt.Axis:
        return alt.Axis(
            labelExpr=f"{json.dumps(labels)}[datum.value]",
            labelFontSize=9,
            labelLimit=130,
            **options,
        )

    cell = max(10, min(22, 360 // len(keys)))
    return (
        alt.Chart(alt.NamedData("weights"), width=cell * len(keys), height=cell * len(rows))
        .transform_calculate(key=f"sequence({len(keys)})")
        .transform_flatten(["key", "weight"])
        .transform_filter("datum.weight > 0")
        .transform_calculate(
            query=f"{json.dumps(rows)}[datum.row]", token=f"{json.dumps(keys)}[datum.key]"
        )
        .mark_rect(aria=False)
        .encode(
            x=alt.X(
                "key:O",
                axis=axis(keys, labelAngle=-90),
                scale=alt.Scale(domain=list(range(len(keys)))),
            ),
            y=alt.Y(
                "row:O",
                title="query",
                axis=axis(rows),
                scale=alt.Scale(domain=list(range(len(rows)))),
            ),
            color=alt.Color(
                "weight:Q",
                scale=alt.Scale(domain=[0, most], range=["white", COLOURS[0]], interpolate="lab"),
            ),
            tooltip=["head:N", "query:N", alt.Tooltip("token:N", title="key"), "weight:Q"],
        )
        .facet(
            alt.Facet(
                "head:N",
                sort=names,
                title=None,
                header=alt.Header(labelExpr="'Head ' + datum.value", labelFontSize=13),
            ),
            columns=max(1, 900 // (cell * len(keys))),
        )
        .resolve_axis(x="independent")
        .properties(title=alt.Title("Attention", subtitle=notes))
    )
