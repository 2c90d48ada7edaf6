"""Changing what the model does: edits, sweeps of them over heads, and ways of decoding."""

from headwise.core.protocols import Decoder, Edit
from headwise.interventions.decoding import Beams, Sample
from headwise.interventions.edits import Apply, Knockout, Scale, Steer
from headwise.interventions.metrics import evaluate
from headwise.interventions.replacing import Ablate, Patch
from headwise.interventions.sweeps import ablate_heads, patch_heads, path_patch_heads, sweep

__all__ = [
    "Ablate",
    "Apply",
    "Beams",
    "Decoder",
    "Edit",
    "Knockout",
    "Patch",
    "Sample",
    "Scale",
    "Steer",
    "ablate_heads",
    "evaluate",
    "patch_heads",
    "path_patch_heads",
    "sweep",
]
