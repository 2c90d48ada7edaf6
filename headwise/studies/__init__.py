"""Whole experiments, from prompts to a folder of results."""

from headwise.studies.catalogue import load, run
from headwise.studies.data.pair_files import read_pairs
from headwise.studies.data.prompt_files import read_prompts
from headwise.studies.experiments.ablation import ablate
from headwise.studies.experiments.alignment import AlignmentStudy
from headwise.studies.experiments.boundary import Boundary
from headwise.studies.experiments.circuit import circuit
from headwise.studies.experiments.conformance import check
from headwise.studies.experiments.convergence import Convergence
from headwise.studies.experiments.hallucination import Hallucination
from headwise.studies.experiments.heads import HeadsStudy
from headwise.studies.experiments.jailbreak import Jailbreak
from headwise.studies.experiments.one_prompt import align
from headwise.studies.judging.judges import ModelJudge
from headwise.studies.runner.results import Results

__all__ = [
    "AlignmentStudy",
    "Boundary",
    "Convergence",
    "Hallucination",
    "HeadsStudy",
    "Jailbreak",
    "ModelJudge",
    "Results",
    "ablate",
    "align",
    "check",
    "circuit",
    "load",
    "read_pairs",
    "read_prompts",
    "run",
]
