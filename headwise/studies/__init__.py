"""Whole experiments, from prompts to a folder of results."""

from headwise.studies.ablation import ablate
from headwise.studies.alignment import align
from headwise.studies.conformance import check
from headwise.studies.prompt_files import read_prompts

__all__ = ["ablate", "align", "check", "read_prompts"]
