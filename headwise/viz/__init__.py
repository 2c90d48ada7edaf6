"""Pictures of runs and labelled arrays. They need no model, network or running kernel."""

from headwise.viz.head_maps import heads
from headwise.viz.reporting import report
from headwise.viz.run_charts import alignment
from headwise.viz.traces import trace
from headwise.viz.view import Page, View

__all__ = ["Page", "View", "alignment", "heads", "report", "trace"]
