"""What a method of your own is built from. The built-in ones use these same objects.

docs/extending.md has an example of each kind.
"""

from headwise.attacks.suffix_search import SuffixSearch, Turn
from headwise.attacks.swaps import GCG
from headwise.core.batch import Batch, Pick
from headwise.core.editing import Edit
from headwise.core.evidence import Numbers, rehearsed
from headwise.core.generation.answers import Answer
from headwise.core.generation.captured import Watcher
from headwise.core.generation.continuation import Continuation
from headwise.core.generation.decoders import Decoder, Greedy, token_by_token
from headwise.core.model.anatomy import Anatomy, Block
from headwise.core.model.families import Family
from headwise.core.model.vision.base import Vision
from headwise.core.model.vision.canvas import Canvas
from headwise.core.model.weights import FrozenNorm, effective_matrix, effective_norm, effective_rows
from headwise.core.passes.gradients import gradients, with_gradients
from headwise.core.passes.losses import (
    Loss,
    Measure,
    Sum,
    Value,
    one_per_sequence,
    require_finite,
    require_loss,
)
from headwise.core.passes.memory import PassSize, explained, require_room, room_for_results
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache, differs
from headwise.core.passes.reading import Reading
from headwise.core.passes.sites import SITES, Point, Site, axis_sizes, hookable_sites
from headwise.core.passes.stem import Stem
from headwise.core.passes.taps import Form, Note, Place, Readings, Tap, precise, whole
from headwise.core.prompting.defence import QUESTION_MARK, Defence
from headwise.core.prompting.given_ids import is_dataset
from headwise.core.prompting.vocabulary import Vocabulary
from headwise.interventions.sited import Rewrite, SitedEdit
from headwise.probes.recording import Recorder
from headwise.probes.selection import Layers, Selection
from headwise.records.prompt import ENDLESS, Spans
from headwise.studies.judging.judges import Judge
from headwise.studies.runner.study import Done, Findings, Item, Result, Study
from headwise.viz.study_page import Section

__all__ = [
    "ENDLESS",
    "GCG",
    "NO_CACHE",
    "QUESTION_MARK",
    "SITES",
    "Anatomy",
    "Answer",
    "Batch",
    "Block",
    "Canvas",
    "Continuation",
    "Decoder",
    "Defence",
    "Done",
    "Edit",
    "Family",
    "Findings",
    "Form",
    "FrozenNorm",
    "Greedy",
    "Item",
    "Judge",
    "Layers",
    "Loss",
    "Measure",
    "Note",
    "Numbers",
    "PassSize",
    "Pick",
    "Place",
    "Point",
    "PrefixCache",
    "Reading",
    "Readings",
    "Recorder",
    "Result",
    "Rewrite",
    "Section",
    "Selection",
    "Site",
    "SitedEdit",
    "Spans",
    "Stem",
    "Study",
    "SuffixSearch",
    "Sum",
    "Tap",
    "Turn",
    "Value",
    "Vision",
    "Vocabulary",
    "Watcher",
    "axis_sizes",
    "differs",
    "effective_matrix",
    "effective_norm",
    "effective_rows",
    "explained",
    "gradients",
    "hookable_sites",
    "is_dataset",
    "one_per_sequence",
    "precise",
    "rehearsed",
    "require_finite",
    "require_loss",
    "require_room",
    "room_for_results",
    "token_by_token",
    "whole",
    "with_gradients",
]
