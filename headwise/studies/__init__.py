"""Whole experiments, from prompts to a folder of results."""

from headwise.studies.ablation import ablate
from headwise.studies.conformance import check
from headwise.studies.judges import ModelJudge
from headwise.studies.one_prompt import align
from headwise.studies.prompt_files import read_prompts
from headwise.studies.results import Results, load
from headwise.studies.running import run

__all__ = ["ModelJudge", "Results", "ablate", "align", "check", "load", "read_prompts", "run"]
