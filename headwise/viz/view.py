"""Charts and pages that show themselves in a notebook and save themselves to one file."""

import html
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import vl_convert

from headwise.records.errors import require_choice

_VEGA_LITE = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
_NO_NETWORK: dict[str, Any] = {"vl_version": _VEGA_LITE, "allowed_base_urls": []}
_STYLE = {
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

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("headwise.viz"), autoescape=True, undefined=jinja2.StrictUndefined
)


@cache
def _scripts() -> str:
    return vl_convert.javascript_bundle(vl_version=_VEGA_LITE)  # type: ignore[call-arg]


templates.globals["scripts"] = _scripts


@dataclass(frozen=True)
class Page:
    """One self-contained HTML file."""

    html: str
    height: int = 900

    def save(self, path: str | PathLike[str]) -> Path:
        return _write(Path(path), {".html": self.html.encode})

    def _repr_html_(self) -> str:
        # In a frame of its own, so that neither the notebook's styles nor other views reach it.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html)}" '
            f'style="width:100%;height:{self.height}px;border:0;background:white"></iframe>'
        )

    def __repr__(self) -> str:
        return f"Page({len(self.html):,} characters)"


class View:
    """An Altair chart. `chart` is there to restyle, and `spec` is its Vega-Lite form."""

    def __init__(self, chart: Any, title: str) -> None:
        self.chart, self.title = chart, title

    @property
    def spec(self) -> dict[str, Any]:
        with alt.data_transformers.disable_max_rows():
            return {**self.chart.to_dict(validate=False), "config": _STYLE}

    def to_svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.spec, **_NO_NETWORK)

    def page(self) -> Page:
        svg = self.to_svg()
        height = int(float(svg.partition(' height="')[2].partition('"')[0]))
        page = templates.get_template("view.html").render(title=self.title, spec=self.spec, svg=svg)
        return Page(page, height + 40)

    def save(self, path: str | PathLike[str]) -> Path:
        """As .html, .svg, .png or .pdf."""
        formats = {
            ".html": lambda: self.page().html.encode(),
            ".svg": lambda: self.to_svg().encode(),
            ".png": lambda: vl_convert.vegalite_to_png(self.spec, scale=2, **_NO_NETWORK),
            ".pdf": lambda: vl_convert.vegalite_to_pdf(self.spec, **_NO_NETWORK),
        }
        return _write(Path(path), formats)

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        return f"View({self.title!r})"


def _write(path: Path, formats: dict[str, Any]) -> Path:
    require_choice("file format", path.suffix.lower(), formats)
    content = formats[path.suffix.lower()]()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
