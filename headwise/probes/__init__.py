"""Read-only measurements: captures, losses, gradients and their alignment."""

from headwise.core.passes.losses import Loss
from headwise.probes.alignment import align
from headwise.probes.answers import KL, LogitDiff
from headwise.probes.attention_stats import (
    attention_entropy,
    attention_mass,
    detect_heads,
    lookback_ratio,
)
from headwise.probes.capturing import Capture, capture
from headwise.probes.carrying import contribution
from headwise.probes.examples import top_examples
from headwise.probes.focus import concentration
from headwise.probes.jacobian import shared_term
from headwise.probes.linear_probes import linear
from headwise.probes.losses import ActivationLoss, AttentionLoss, LogitLoss, TargetLoss
from headwise.probes.pull import attention_pull
from headwise.probes.recording import Alignment, Contribution, Pull, Recorder
from headwise.probes.unembedding import logit_attribution, logit_lens
from headwise.probes.weights import HeadWeights, composition, copy_scores, head_weights

__all__ = [
    "KL",
    "ActivationLoss",
    "Alignment",
    "AttentionLoss",
    "Capture",
    "Contribution",
    "HeadWeights",
    "LogitDiff",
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
    "composition",
    "concentration",
    "contribution",
    "copy_scores",
    "detect_heads",
    "head_weights",
    "linear",
    "logit_attribution",
    "logit_lens",
    "lookback_ratio",
    "shared_term",
    "top_examples",
]
