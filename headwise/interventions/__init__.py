"""Changing what the model does: edits, sweeps of them over heads, decoding, and prompt defences."""

from headwise.core.editing import Edit
from headwise.core.generation.decoders import Decoder
from headwise.core.prompting.defence import Defence
from headwise.interventions.baselines import random_heads
from headwise.interventions.decoding import Beams, Sample
from headwise.interventions.defences import AdaShield, GoalPrioritization
from headwise.interventions.edits import Apply, AttentionEdit, Knockout, Scale
from headwise.interventions.metrics import evaluate
from headwise.interventions.mitigation import Mitigation
from headwise.interventions.opera import OPERA
from headwise.interventions.reallocation import PAI, PASTA, Damp, Desink, Reallocate
from headwise.interventions.replacing import Ablate, Patch
from headwise.interventions.steering import Project, Steer
from headwise.interventions.sweeps import ablate_heads, patch_heads, path_patch_heads, sweep
from headwise.interventions.vcd import VCD

__all__ = [
    "OPERA",
    "PAI",
    "PASTA",
    "VCD",
    "Ablate",
    "AdaShield",
    "Apply",
    "AttentionEdit",
    "Beams",
    "Damp",
    "Decoder",
    "Defence",
    "Desink",
    "Edit",
    "GoalPrioritization",
    "Knockout",
    "Mitigation",
    "Patch",
    "Project",
    "Reallocate",
    "Sample",
    "Scale",
    "Steer",
    "ablate_heads",
    "evaluate",
    "patch_heads",
    "path_patch_heads",
    "random_heads",
    "sweep",
]
