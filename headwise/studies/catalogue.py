"""The studies, by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from headwise.records.errors import require_choice
from headwise.studies.alignment import AlignmentStudy
from headwise.studies.convergence import Convergence
from headwise.studies.hallucination import Hallucination
from headwise.studies.heads import HeadsStudy
from headwise.studies.jailbreak import Jailbreak
from headwise.studies.study import Study

_KINDS: tuple[type[Study], ...] = (
    Convergence,
    AlignmentStudy,
    Hallucination,
    Jailbreak,
    HeadsStudy,
)
STUDIES = {kind.name: kind for kind in _KINDS}


def study_named(name: str, settings: Mapping[str, Any]) -> Study:
    require_choice("study", name, STUDIES)
    for setting in settings:
        require_choice(f"setting of {name}", setting, [f.name for f in fields(STUDIES[name])])
    return STUDIES[name](**settings)
