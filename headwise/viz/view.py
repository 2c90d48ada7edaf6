"""Charts and pages that show themselves in a notebook and save themselves to one file."""

import base64
import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import distribution
from os import PathLike
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import vl_convert

from headwise.records.errors import require_choice
from headwise.records.folder import Folder
from headwise.records.words import harmless
from headwise.viz.style import THEME

_VEGA_LITE: Any = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
_NO_NETWORK: dict[str, Any] = {"vl_version": _VEGA_LITE, "allowed_base_urls": []}

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("headwise.viz"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: harmless(value) if type(value) is str else value,
)
templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def _drawable(value: Any) -> Any:
    """A control character makes no valid SVG, and vl-convert then ends the whole process."""
    if isinstance(value, str):
        return harmless(value, mark="∖")  # a true backslash would be an escape in an expression
    if isinstance(value, dict):
        return {_drawable(key): _drawable(inner) for key, inner in value.items()}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return list(map(_drawable, value))
    return value


@cache
def _script(library: str) -> str:
    if library == "vega":
        return vl_convert.javascript_bundle(vl_version=_VEGA_LITE)  # type: ignore[call-arg]
    # Its own renderers contact a CDN, and do not escape tokens.
    bundle = distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")
    return Path(str(bundle)).read_text("utf-8").replace("</script", r"<\/script")


templates.globals["script"] = _script


@dataclass(frozen=True)
class Page:
    """One self-contained HTML file."""

    html: str = field(repr=False)
    height: int = 900

    def save(self, path: str | PathLike[str]) -> Path:
        return _write(Path(path), {".html": self.html.encode})

    def _repr_html_(self) -> str:
        # In a frame of its own, so that neither the notebook's styles nor other views reach it.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html)}" '
            f'style="width:100%;height:{self.height}px;border:0;background:white"></iframe>'
        )


@dataclass(frozen=True, eq=False)
class View:
    """An Altair chart. One spec gives the interactive page and the exported pictures."""

    chart: Any = field(repr=False)
    title: str
    datasets: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Large tables, by name, kept out of Altair's slow validation."""

    @cached_property
    def spec(self) -> dict[str, Any]:
        with alt.data_transformers.disable_max_rows():
            spec = self.chart.to_dict(validate=False)
        spec |= {"config": THEME, "datasets": {**spec.get("datasets", {}), **self.datasets}}
        return dict(_drawable(spec))

    def to_svg(self) -> str:
        return self._svg

    @cached_property
    def _svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.spec, **_NO_NETWORK)

    def to_png(self, scale: float = 2) -> bytes:
        return vl_convert.vegalite_to_png(self.spec, scale=scale, **_NO_NETWORK)

    def page(self) -> Page:
        svg = self.to_svg()
        height = int(float(svg.partition(' height="')[2].partition('"')[0]))
        inputs = any("bind" in param for param in self.spec.get("params", ()))
        page = templates.get_template("view.html").render(title=self.title, spec=self.spec, svg=svg)
        return Page(page, height + (90 if inputs else 40))

    def save(self, path: str | PathLike[str]) -> Path:
        """As .html, .svg, .png or .pdf."""
        return _write(Path(path), self.formats)

    @property
    def formats(self) -> Mapping[str, Callable[[], bytes]]:
        return {
            ".html": lambda: self.page().html.encode(),
            ".svg": lambda: self.to_svg().encode(),
            ".png": self.to_png,
            ".pdf": lambda: vl_convert.vegalite_to_pdf(self.spec, **_NO_NETWORK),
        }

    def _repr_html_(self) -> str:
        # An untrusted notebook loses the frame and the style, which leaves the picture showing.
        picture = base64.b64encode(self.to_png(scale=1)).decode()
        return (
            f"{self.page()._repr_html_()}"
            "<style>.headwise-still {display: none !important}</style>"
            f'<img class="headwise-still" alt="{html.escape(self.title)}" '
            f'src="data:image/png;base64,{picture}">'
        )


def _write(path: Path, formats: Mapping[str, Callable[[], bytes]]) -> Path:
    require_choice("file format", path.suffix.lower(), formats)
    Folder(path.parent).write({path.name: formats[path.suffix.lower()]()})
    return path
