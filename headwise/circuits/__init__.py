"""Edges between heads: scoring them, choosing a circuit, and running it."""

from headwise.circuits.curves import faithfulness
from headwise.circuits.running import evaluate
from headwise.circuits.scoring import edges
from headwise.records.edges import table, top

__all__ = ["edges", "evaluate", "faithfulness", "table", "top"]
