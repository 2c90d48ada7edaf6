"""Colours, and how numbers and tokens are written."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from PIL import Image

from headwise.records.significance import LEVEL

# Both sets can be told apart with colour blindness: Okabe and Ito's, and ColorBrewer's RdBu.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
DIVERGING = ["#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"]
GREY = "#8a8a8a"
DIGITS = 3
THEME = {
    "background": "white",
    "font": "sans-serif",
    "view": {"stroke": None},
    "axis": {"gridColor": "#eeeeee", "titleFontWeight": "normal", "labelFontSize": 11},
    "legend": {"titleFontWeight": "normal", "labelFontSize": 11, "labelLimit": 260},
    "title": {
        "fontSize": 13,
        "anchor": "start",
        "frame": "group",
        "offset": 6,
        "subtitleColor": "#555555",
    },
}
_WHITE_SPACE = {" ": "·", "\n": "↵", "\t": "→"}


def too_few(controls: int) -> bool:
    """Whether no rank among so many controls could reach `LEVEL`."""
    return 1 / (controls + 1) > LEVEL


def readable(token: str) -> str:
    return "".join(_WHITE_SPACE.get(c, c if c.isprintable() else ascii(c)[1:-1]) for c in token)


def rounded(values: ArrayLike) -> Any:
    """Nested lists with `DIGITS` significant digits, and None where a value is not finite."""
    values = np.asarray(values, float)
    short = np.array([float(f"{x:.{DIGITS}g}") for x in values.flat]).reshape(values.shape)
    return np.where(np.isfinite(short), short, None).tolist()  # type: ignore[call-overload]


def packed(values: ArrayLike) -> tuple[Any, float]:
    """Rounded values times a power of ten that makes them short to write, and that power."""
    sizes = np.abs(values)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    factor = 10.0 ** (DIGITS - 1 - np.floor(np.log10(np.median(sizes)))) if sizes.size else 1.0
    rows = rounded(np.asarray(values, float) * factor)
    return [
        [int(x) if x is not None and x.is_integer() else x for x in row] for row in rows
    ], float(factor)


def unpacked(value: str, factor: object) -> str:
    """A Vega expression that undoes `packed`."""
    return f"isValid({value}) ? {value} / {factor} : null"


def data_url(image: Image.Image, longest: int) -> str:
    image, buffer = image.copy(), io.BytesIO()
    image.thumbnail((longest, longest))
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def listed(values: Mapping[Any, Any], *left_out: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if name not in left_out)


def selected(values: xr.DataArray) -> str:
    """What `.sel` has picked, such as "layer 9, head 6", for a picture to say what it shows."""
    axes = ("span", "step", "prompt", "layer", "head", "kv_head")
    picked = [axis for axis in axes if axis in values.coords and values[axis].size == 1]
    return ", ".join(f"{axis} {values[axis].item()}" for axis in picked)
