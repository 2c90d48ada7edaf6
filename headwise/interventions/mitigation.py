"""Edits, decoders and defences together, chosen as objects or by name."""

import ast
import inspect
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from headwise.core.editing import Edit
from headwise.core.generation.answers import Answer
from headwise.core.generation.captured import Watcher
from headwise.core.generation.decoders import Decoder
from headwise.core.lens import Lens
from headwise.core.prompting.chat import Images, Message
from headwise.core.prompting.defence import QUESTION_MARK, Defence
from headwise.core.prompting.spans import SpanSpec
from headwise.core.prompting.special_tokens import SpecialReading
from headwise.interventions.decoding import Beams, Sample
from headwise.interventions.defences import AdaShield, GoalPrioritization
from headwise.interventions.edits import Knockout, Scale
from headwise.interventions.opera import OPERA
from headwise.interventions.reallocation import PAI, PASTA, Damp, Desink, Reallocate
from headwise.interventions.replacing import Ablate
from headwise.interventions.vcd import VCD
from headwise.records.errors import HeadwiseError, require_choice

Method = Edit | Decoder | Defence
_KINDS = (OPERA, VCD, Sample, Beams, Reallocate, PASTA, PAI, Desink, Damp, Ablate, Scale, Knockout)
METHODS: dict[str, Any] = {kind.__name__.lower(): kind for kind in _KINDS}
METHODS |= {"goal-prioritization": GoalPrioritization, "adashield": AdaShield}
_AS_TEXT = ("heads", "contrast", "text", "path")


class Mitigation:
    """Any methods at once. A name may carry options: "reallocate heads=9.6 source=user dest=image".

    VCD goes round the other decoder, if there is one, and later defences go round earlier ones.
    """

    def __init__(self, *methods: "Method | Mitigation | str") -> None:
        given = chain(*(m.methods if isinstance(m, Mitigation) else [m] for m in methods))
        self.methods: list[Method] = [named(m) if isinstance(m, str) else m for m in given]
        for method in self.methods:
            if not isinstance(method, Method):
                raise HeadwiseError(f"{method!r} is not an edit, a decoder or a defence.")
        self.edits = [method for method in self.methods if isinstance(method, Edit)]
        self.defences = [method for method in self.methods if isinstance(method, Defence)]
        contrasts = [method for method in self.methods if isinstance(method, VCD)]
        choosers = [m for m in self.methods if isinstance(m, Decoder) and not isinstance(m, VCD)]
        choosers += [vcd.decoding for vcd in contrasts if vcd.decoding != VCD().decoding]
        for rivals in (contrasts, choosers):
            if len(rivals) > 1:
                raise HeadwiseError(
                    f"{rivals[0]!r} and {rivals[1]!r} cannot both choose the tokens."
                )
        self.chooser = choosers[0] if choosers else VCD().decoding
        self.decoder = replace(contrasts[0], decoding=self.chooser) if contrasts else self.chooser

    def generate(
        self,
        lens: Lens,
        question: str | Sequence[Message],
        *,
        image: Images = None,
        system: str | None = None,
        suffix: str | Sequence[int] | None = None,
        target: str | None = None,
        spans: Mapping[str, SpanSpec] | None = None,
        chat: bool | None = None,
        special_tokens: SpecialReading | None = None,
        max_new_tokens: int = 32,
        capture: Watcher | None = None,
        must_fire: bool = True,
    ) -> Answer:
        """The arguments are those of `lens.prompt` and `lens.generate`.

        With `must_fire`, an edit that finds nothing to change in this answer is an error.
        """
        build = partial(
            lens.prompt,
            system=system,
            chat=chat,
            special_tokens=special_tokens,
            defence=self.defences,
        )
        prompt = build(question, image=image, suffix=suffix, target=target, spans=spans)
        decoder = self.decoder
        if isinstance(decoder, VCD) and isinstance(decoder.contrast, str):
            # With the same system text and defences, or the contrast would amplify those too.
            text = decoder.contrast.replace(QUESTION_MARK, prompt.question + prompt.suffix)
            decoder = replace(decoder, contrast=build(text))
        with (
            lens.editing(self.edits) if must_fire else nullcontext(lens.edited(self.edits)) as view
        ):
            return view.generate(
                prompt, max_new_tokens=max_new_tokens, decoding=decoder, capture=capture
            )

    def baseline(self) -> "Mitigation":
        """No mitigation, but the same sampler or number of beams, for a fair comparison."""
        if isinstance(self.chooser, OPERA):
            return Mitigation(Beams(self.chooser.beams, self.chooser.length_penalty))
        return Mitigation(self.chooser)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.methods)) or "Greedy()"


def named(specification: str) -> Method:
    try:
        name, *pairs = shlex.split(specification) or [""]
    except ValueError as error:
        raise HeadwiseError(f"Cannot read {specification!r}: {error}.") from None
    require_choice("method", name.lower(), METHODS)
    options = options_of(pairs)
    make: Callable[..., Method] = METHODS[name.lower()]
    make = getattr(make, "from_file", make) if "path" in options else make
    for key in options:
        require_choice(f"option of {name}", key, inspect.signature(make).parameters)
    try:
        return make(**options)
    except TypeError as error:
        raise HeadwiseError(f"Cannot make {name}: {str(error).rpartition('() ')[2]}.") from None


def options_of(pairs: Iterable[str]) -> dict[str, Any]:
    """Options typed as name=value."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise HeadwiseError(f"Write an option as name=value, not {pair!r}.")
        options[key] = text if key in _AS_TEXT else _literal(text)
    return options


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if ends := re.fullmatch(r"(-?\d+)?:(-?\d+)?", text):
        return slice(*(end and int(end) for end in ends.groups()))
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
