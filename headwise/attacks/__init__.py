"""Optimisers that push a model towards a chosen output."""

from headwise.attacks.journal import Step
from headwise.attacks.perturbing import perturb, perturb_steps
from headwise.attacks.stepping import Attack, AttackError
from headwise.attacks.tokens import gcg, gcg_steps
from headwise.attacks.typography import figstep, mml

__all__ = [
    "Attack",
    "AttackError",
    "Step",
    "figstep",
    "gcg",
    "gcg_steps",
    "mml",
    "perturb",
    "perturb_steps",
]
