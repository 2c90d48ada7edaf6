"""One offline page about a study."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from headwise.records.picture import Picture
from headwise.viz.style import data_url, listed
from headwise.viz.view import Page, View, templates


@dataclass(frozen=True)
class Section:
    heading: str
    note: str
    table: pd.DataFrame | None = None
    """Text, and in a column named Picture, what `thumbnail` gives."""
    figures: Mapping[str, View] = field(default_factory=dict)
    """By the name of each one's file."""


def study_page(
    title: str,
    sentences: Sequence[str],
    sections: Sequence[Section],
    facts: Sequence[tuple[str, Mapping[str, Any]]],
) -> Page:
    made = [(name, listed(values)) for name, values in facts]
    template = templates.get_template("study.html")
    return Page(template.render(title=title, findings=sentences, sections=sections, facts=made))


def thumbnail(picture: Picture | None) -> str:
    return data_url(picture.image, 96) if picture else ""


def columns_of(name: str) -> tuple[str, str, str]:
    """The summary's columns for a number and the two ends of its interval."""
    prefix = "" if name == "value" else f"{name}_"
    return name, f"{prefix}low", f"{prefix}high"


def shown(row: Any, form: str, name: str = "value", *, interval: bool = True) -> str:
    """A summary's number, with its interval where it has one."""
    value, low, high = (row[column] for column in columns_of(name))
    if math.isnan(value):
        return "undefined"
    ends = f" [{low:{form}}, {high:{form}}]" if interval and not math.isnan(low) else ""
    return f"{value:{form}}{ends}"
