"""The explorer's views of tokens: the suffix at each step, and one head's keys."""

import json
from typing import Any

import altair as alt

from headwise.records.prompt import Suffix
from headwise.records.run import Run
from headwise.viz.blocks import Blocks
from headwise.viz.style import COLOURS, packed, readable, unpacked

WIDTH = 900
_CHARACTER, _LINE = 7.3, 20  # of 12-pixel monospace
_MOST_VALUES = 210_000
_MOST_KEYS = 110
_GRADIENTS = {"target_grad": "target loss", "attention_grad": "attention loss"}
_BY_KEY = ("pull", "contribution")


def suffix_strip(run: Run, steps: list[int]) -> list[Any]:
    if not isinstance(run.changes[0], Suffix):
        return []
    tokens = []
    for step in steps:
        now, before = (run.prompt_at(s) for s in (step, max(step - 1, 0)))
        left, line = 0.0, 0
        for position in now.positions("suffix"):
            text = readable(now.tokens[position])
            width = _CHARACTER * len(text) + 4
            if left + width > WIDTH:
                left, line = 0, line + 1
            changed = now.token_ids[position] != before.token_ids[position]
            place = {
                "x": left,
                "x2": left + width,
                "y": line * _LINE,
                "y2": line * _LINE + _LINE - 3,
            }
            tokens.append({"step": step, "text": text, "changed": changed} | place)
            left += width + 2
    base = (
        alt.Chart(alt.InlineData(tokens))
        .transform_filter("datum.step == now")
        .encode(x=alt.X("x:Q", scale=None, axis=None), y=alt.Y("y:Q", scale=None, axis=None))
    )
    fill = alt.when("datum.changed").then(alt.value("#ffd27f")).otherwise(alt.value("#eeeeee"))
    boxes = base.mark_rect(cornerRadius=2).encode(
        x2="x2:Q", y2="y2:Q", color=fill, description="changed:N"
    )
    words = base.mark_text(font="monospace", fontSize=12, align="left", baseline="top", dx=2, dy=3)
    title = alt.Title(
        alt.ExprRef("'The suffix at step ' + now + ', with the changed token marked'")
    )
    height = max(token["y2"] for token in tokens)  # type: ignore[type-var]
    return [
        alt.layer(boxes, words.encode(text="text:N")).properties(
            title=title, width=WIDTH, height=height
        )
    ]


def token_panels(run: Run, picked: Any) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Charts for the first and best steps, each head's arrays for them, and what was pooled."""
    if "pattern" not in run.details:
        return [], {}, []
    details, first = run.details.transpose("step", "layer", "head", ...), run.start[0]
    n_heads = details.sizes["layer"] * details.sizes["head"]
    names = ["pattern", *_GRADIENTS, *(name for name in _BY_KEY if name in details)]
    most = min(_MOST_KEYS, _MOST_VALUES // (n_heads * len(names)))
    keys = range(len(first) - 1)  # no output row sees the last token
    blocks, panels, columns = Blocks.of(first, keys, most, fold_images=True), [], {}
    for step in details["step"].values.tolist():
        own = details.sel(step=step, key=keys, row=first.output_rows)
        factors = {}
        for name in names:
            reduce = own[name].mean if name == "pattern" else own[name].sum
            over_rows = own[name] if name in _BY_KEY else reduce("row")
            columns[f"{name}{step}"], factors[name] = packed(
                blocks.summed(over_rows.values, -1).reshape(n_heads, -1)
            )
        panels.append(
            _panel(step, blocks.labels(run.prompt_at(step)), blocks.spans, factors, picked)
        )
    return panels, columns, blocks.notes


def _panel(
    step: int, labels: list[str], spans: list[str], factors: dict[str, float], picked: Any
) -> Any:
    arrays = {name: f"datum.{name}{step}" for name in factors}
    base = (
        alt.Chart(alt.NamedData("heads"), width=WIDTH)
        .transform_filter(picked)
        .transform_calculate(
            key=f"sequence({len(labels)})",
            token=json.dumps(labels),
            span=json.dumps(spans),
            **arrays,
        )
        .transform_flatten(["key", "token", "span", *arrays])
        .transform_calculate(**{name: unpacked(f"datum.{name}", x) for name, x in factors.items()})
    )
    when = "the start" if step == 0 else f"step {step}, the best"
    names = list(dict.fromkeys(spans))
    attention = (
        base.mark_bar()
        .encode(
            x=alt.X("key:O", axis=None),
            y=alt.Y(
                "pattern:Q",
                title="attention",
                scale=alt.Scale(type="sqrt", domain=[0, 1]),
                axis=alt.Axis(values=[0, 0.1, 0.4, 1], minExtent=34),
            ),
            color=alt.Color(
                "span:N",
                scale=alt.Scale(domain=names, range=["#999999", *COLOURS[2:]]),
                legend=alt.Legend(columns=2),
            ),
            tooltip=[
                "token:N",
                "span:N",
                alt.Tooltip("pattern:Q", title="attention", format=".3~g"),
            ],
        )
        .properties(
            height=56,
            title=alt.Title(
                alt.ExprRef(f"'Head ' + chosen + ' at {when}'"),
                subtitle="Attention is the mean over the output rows, on a square-root scale. "
                "Gradients at the scores are summed over them, each drawn against its own largest.",
            ),
        )
    )
    axis = alt.Axis(
        labelExpr=f"{json.dumps(labels)}[datum.value]",
        labelAngle=-60,
        labelFontSize=9,
        labelLimit=70,
        title=None,
    )
    gradients = (
        base.transform_fold(list(_GRADIENTS), as_=["which", "gradient"])
        .transform_calculate(
            size="abs(datum.gradient)", loss=f"{json.dumps(_GRADIENTS)}[datum.which]"
        )
        .transform_joinaggregate(largest="max(size)", groupby=["which"])
        .transform_calculate(relative="datum.largest ? datum.gradient / datum.largest : null")
        .mark_bar()
        .encode(
            x=alt.X("key:O", axis=axis),
            xOffset=alt.XOffset("loss:N", sort=list(_GRADIENTS.values())),
            y=alt.Y(
                "relative:Q",
                title="gradient",
                scale=alt.Scale(domain=[-1, 1]),
                axis=alt.Axis(tickCount=3, minExtent=34),
            ),
            color=alt.Color(
                "loss:N",
                title="gradient of",
                scale=alt.Scale(domain=list(_GRADIENTS.values()), range=COLOURS),
            ),
            tooltip=["token:N", "loss:N", alt.Tooltip("gradient:Q", format=".3~g")],
        )
        .properties(height=70)
    )
    by_key = [
        base.mark_bar(color="#444444")
        .encode(
            x=alt.X("key:O", axis=None),
            y=alt.Y(f"{name}:Q", axis=alt.Axis(tickCount=3, minExtent=34, format=".2~g")),
            tooltip=["token:N", alt.Tooltip(f"{name}:Q", format=".3~g")],
        )
        .properties(height=56)
        for name in _BY_KEY
        if name in factors
    ]
    return alt.vconcat(attention, *by_key, gradients, spacing=8).resolve_scale(color="independent")
