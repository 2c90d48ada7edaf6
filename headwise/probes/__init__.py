"""Read-only measurements: captures, losses, gradients and their alignment."""

from headwise.core.loss import Loss
from headwise.core.protocols import Recorder
from headwise.probes.alignment import align
from headwise.probes.capturing import capture
from headwise.probes.focus import concentration
from headwise.probes.jacobian import shared_term
from headwise.probes.losses import AttentionLoss, LogitLoss, TargetLoss
from headwise.probes.recording import Alignment

__all__ = [
    "Alignment",
    "AttentionLoss",
    "LogitLoss",
    "Loss",
    "Recorder",
    "TargetLoss",
    "align",
    "capture",
    "concentration",
    "shared_term",
]
