"""A circuit as a graph, and its faithfulness as a curve."""

import re
from typing import Any

import altair as alt
import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr

from headwise.records.edges import FIRST, LAST, node_of, table
from headwise.records.errors import HeadwiseError
from headwise.records.verdicts import counted
from headwise.viz.style import COLOURS, GREY
from headwise.viz.view import View

_MOST_EDGES, _WIDTH, _ROW, _BOX, _GAP = 600, 560, 38, (46, 18), 56
_INPUTS = {"q": "query", "k": "key", "v": "value"}
_KINDS = dict(zip([*_INPUTS.values(), "MLP or logits"], [*COLOURS[:3], GREY], strict=True))
_SIGNS = {"helps": [1, 0], "hurts": [4, 3]}


def circuit(edges: xr.DataArray, *, title: str = "Circuit") -> View:
    """The stream runs upwards. An edge's colour is the input that it feeds; its width, its score.

    Click a node to pick out its edges.
    """
    every = table(edges)
    if every.empty:
        raise HeadwiseError("This circuit has no edge. Pruning may have left none: keep more.")
    drawn = every.head(_MOST_EDGES)
    drawn = drawn.assign(
        node=drawn["reader"].map(node_of),
        size=drawn["score"].abs(),
        feeds=drawn["reader"].str.rsplit(".", n=1).str[-1].map(_INPUTS).fillna(list(_KINDS)[-1]),
        edge=np.where(drawn["score"] < 0, "hurts", "helps"),
    )
    nodes = _placed(drawn)
    width, height = nodes["x"].max() + _BOX[0], nodes["y"].max() + _BOX[1]
    place: dict[str, Any] = {
        "x": alt.X("x:Q", scale=None, axis=None),
        "y": alt.Y("y:Q", scale=None, axis=None),
    }
    picked = alt.selection_point("picked", fields=["name"], toggle=False)
    touched = "!picked.name || picked.name[0] == datum.source || picked.name[0] == datum.node"
    lines = (
        alt.Chart(_arcs(drawn, nodes))
        .mark_line(interpolate="basis")
        .encode(
            **place,
            detail="id:N",
            order="point:O",
            color=alt.Color(
                "feeds:N", scale=alt.Scale(domain=list(_KINDS), range=list(_KINDS.values()))
            ),
            strokeDash=alt.StrokeDash(
                "edge:N", scale=alt.Scale(domain=list(_SIGNS), range=list(_SIGNS.values()))
            ),
            strokeWidth=alt.StrokeWidth(
                "size:Q",
                scale=alt.Scale(domain=[0, drawn["size"].max()], range=[0.3, 7]),
                legend=alt.Legend(title="size of score", format=".2~g", tickCount=3),
            ),
            opacity=alt.when(touched).then(alt.value(0.65)).otherwise(alt.value(0.04)),
            tooltip=["source:N", "reader:N", alt.Tooltip("score:Q", format=".3~g")],
        )
    )
    base = alt.Chart(nodes.reset_index()).encode(**place)
    fill = (
        alt.when("test(/^\\d/, datum.name)")
        .then(alt.value("white"))
        .otherwise(alt.value("#e6e6e6"))
    )
    boxes = base.mark_rect(
        width=_BOX[0], height=_BOX[1], cornerRadius=4, stroke="#333333", cursor="pointer"
    )
    names = base.mark_text(fontSize=11, cursor="pointer").encode(text="name:N")
    note = f"{counted(len(every), 'edge')}"
    note += f", of which the {_MOST_EDGES} largest are drawn" if len(every) > _MOST_EDGES else ""
    chart = alt.layer(lines, boxes.encode(fill=fill), names.add_params(picked)).properties(
        width=width, height=height, title=alt.Title(title, subtitle=f"{note}; {len(nodes)} nodes.")
    )
    return View(chart, title)


def _depth(name: str) -> float:
    if name in (FIRST, LAST):
        return -1 if name == FIRST else np.inf
    return int(re.findall(r"\d+", name)[0]) + name.startswith("mlp") / 2


def _placed(edges: pd.DataFrame) -> pd.DataFrame:
    """A row for each depth that is used. A force layout sets where nodes lie along their rows."""
    graph = nx.from_pandas_edgelist(edges, "source", "node")
    rows = (
        pd.Series({name: _depth(name) for name in graph}).rank(method="dense", ascending=False) - 1
    )
    points = pd.DataFrame(nx.spring_layout(graph, seed=0)).T
    # Its longest axis mostly repeats the depth, which would put every node on one diagonal.
    left = points - np.vander(rows, 2) @ np.polyfit(rows, points, 1)
    across = left[left.std().idxmax()]
    width = max(_WIDTH, _GAP * rows.value_counts().max())
    nodes = pd.DataFrame(
        {"x": (across.rank() - 0.5) / len(across) * width, "y": rows * _ROW + _BOX[1]}
    )
    for _, row in nodes.sort_values("x").groupby("y"):
        taken = _GAP * np.arange(len(row))
        left = (row["x"] - taken).cummax().clip(upper=width - taken[-1])
        nodes.loc[row.index, "x"] = left + taken
    return nodes.assign(x=nodes["x"] - nodes["x"].min() + _BOX[0]).rename_axis("name")


def _arcs(edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Three points for each edge. q, k and v arrive side by side, and long edges bow."""
    start, end = (nodes.loc[edges[name]].to_numpy(float, copy=True) for name in ("source", "node"))
    side = edges["feeds"].map({"query": -1, "value": 1}).fillna(0).to_numpy()
    start[:, 1] -= _BOX[1] / 2
    end += np.stack([side * _BOX[0] / 3, np.full(len(end), _BOX[1] / 2)], 1)
    middle = (start + end) / 2
    middle[:, 0] += 0.12 * (start[:, 1] - end[:, 1]) * np.sign(middle[:, 0] - nodes["x"].mean())
    points = enumerate((start, middle, end))
    return pd.concat(
        [edges.assign(id=-edges.index, point=i, x=at[:, 0], y=at[:, 1]) for i, at in points]
    )


def faithfulness(curve: xr.Dataset, *, title: str = "Faithfulness") -> View:
    """What `circuits.faithfulness` gave, against the number of edges kept."""
    if not (isinstance(curve, xr.Dataset) and "random_cpr" in curve):
        raise HeadwiseError("Give the whole result of circuits.faithfulness.")
    names = {"magnitude": "largest in size", "highest": "highest scores"}
    own = curve["faithfulness"].to_dataframe("value").reset_index()
    random = curve["random"].to_dataframe("value").reset_index()
    rows = pd.concat(
        [own.assign(kept=own["ranking"].map(names), control=0), random.assign(kept="random")]
    )
    scale = alt.Scale(domain=[*names.values(), "random"], range=[*COLOURS[:2], GREY])
    lines = (
        alt.Chart(rows.drop(columns="ranking"))
        .mark_line(point=True)
        .encode(
            x=alt.X(
                "share:Q",
                scale=alt.Scale(type="log", nice=False),
                axis=alt.Axis(format=".2~p", values=curve["share"].values.tolist()),
                title="share of the edges",
            ),
            y=alt.Y("value:Q", title="faithfulness"),
            color=alt.Color("kept:N", scale=scale, title="edges kept"),
            detail="control:N",
            tooltip=["edges:Q", "kept:N", alt.Tooltip("value:Q", format=".3~f")],
        )
    )
    whole = alt.Chart(pd.DataFrame({"value": [1]})).mark_rule(strokeDash=[3, 3]).encode(y="value:Q")
    note = [
        "1 is the whole model, and 0 the corrupt run.",
        f"CPR {curve['cpr']:.2f} (random {curve['random_cpr'].mean():.2f}; higher is better). "
        f"CMD {curve['cmd']:.2f} (random {curve['random_cmd'].mean():.2f}; lower is better).",
    ]
    chart = alt.layer(whole, lines, title=alt.Title(title, subtitle=note), width=460, height=260)
    return View(chart, title)
