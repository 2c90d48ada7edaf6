"""Changing what the model does: edits, and sweeps of them over heads."""

from headwise.core.protocols import Edit
from headwise.interventions.edits import Apply, Knockout, Scale, Steer
from headwise.interventions.replacing import Ablate, Patch

__all__ = ["Ablate", "Apply", "Edit", "Knockout", "Patch", "Scale", "Steer"]
