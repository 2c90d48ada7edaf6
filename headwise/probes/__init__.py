"""Read-only measurements: captures, losses, gradients and their alignment."""

from headwise.core.passes.losses import Loss
from headwise.probes.alignment import align
from headwise.probes.attention_stats import (
    attention_entropy,
    attention_mass,
    detect_heads,
    lookback_ratio,
)
from headwise.probes.capturing import Capture, capture
from headwise.probes.carrying import contribution
from headwise.probes.focus import concentration
from headwise.probes.jacobian import shared_term
from headwise.probes.losses import ActivationLoss, AttentionLoss, LogitLoss, TargetLoss
from headwise.probes.pull import attention_pull
from headwise.probes.recording import Alignment, Contribution, Pull, Recorder
from headwise.probes.unembedding import logit_attribution, logit_lens

__all__ = [
    "ActivationLoss",
    "Alignment",
    "AttentionLoss",
    "Capture",
    "Contribution",
    "LogitLoss",
    "Loss",
    "Pull",
    "Recorder",
    "TargetLoss",
    "align",
    "attention_entropy",
    "attention_mass",
    "attention_pull",
    "capture",
    "concentration",
    "contribution",
    "detect_heads",
    "logit_attribution",
    "logit_lens",
    "lookback_ratio",
    "shared_term",
]
