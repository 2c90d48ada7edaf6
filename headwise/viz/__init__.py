"""Pictures of runs and labelled arrays. They need no model, network or running kernel."""

from headwise.viz.circuits import circuit, faithfulness
from headwise.viz.explorer import alignment
from headwise.viz.head_maps import compare, heads
from headwise.viz.overlays import image
from headwise.viz.patterns import attention
from headwise.viz.reporting import report
from headwise.viz.traces import trace
from headwise.viz.view import Page, View

__all__ = [
    "Page",
    "View",
    "alignment",
    "attention",
    "circuit",
    "compare",
    "faithfulness",
    "heads",
    "image",
    "report",
    "trace",
]
