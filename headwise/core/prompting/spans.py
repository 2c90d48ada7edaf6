"""From stretches of characters to positions of tokens."""

import re
from collections.abc import Collection, Sequence
from itertools import chain

from headwise.core.prompting.chat import Placed
from headwise.core.prompting.vocabulary import Vocabulary
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import MAIN_SPANS, RESERVED_NAMES, Prompt

SpanSpec = str | tuple[str, int] | int | slice | Sequence[int]
"""Text that occurs once, (text, which occurrence), or positions."""


class Encoded:
    """The ids of a prompt and its target, with the characters that each token covers."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        start: list[int],
        body: str,
        target: str,
        literal: Collection[int],
        *,
        apart: bool,
    ) -> None:
        """With `apart`, a target that would fuse with the body's end is tokenised by itself."""
        self.text = body + target
        own = vocabulary.encode([body], offsets=True, literal=literal)
        self.ids, offsets = (
            [*start, *own["input_ids"][0]],
            [(0, 0)] * len(start) + own["offset_mapping"][0],
        )
        if not self.ids:
            raise HeadwiseError("The prompt is empty.")
        asked = len(self.ids)
        for before in ([body, "\n", ""] if apart else [body]) if target else ():
            passed = 0 if before == body else len(vocabulary.special.pattern.findall(body))
            both = vocabulary.encode(
                [before, before + target], offsets=True, literal=[n - passed for n in literal]
            )
            alone, whole = both["input_ids"]
            if whole[: len(alone)] == alone and whole != alone:
                shift = len(body) - len(before)
                self.ids += whole[len(alone) :]
                offsets += [
                    (a + shift, b + shift) for a, b in both["offset_mapping"][1][len(alone) :]
                ]
                break
        self.target = list(range(asked, len(self.ids)))
        if target and not self.target:
            raise HeadwiseError(
                f"The target {target[:30]!r} fuses with the end of the prompt, {body[-30:]!r}, "
                "into other tokens. Start the target with a space, and end the prompt without one."
            )
        self.chars: list[range] = []
        for first, stop in offsets:
            # Some tokenizers leave a token's leading space out of its offsets.
            self.chars.append(range(min(first, self.chars[-1].stop) if self.chars else first, stop))

    def touching(self, *ranges: range) -> list[int]:
        return [
            position
            for position, token in enumerate(self.chars)
            if any(max(token.start, r.start) < min(token.stop, r.stop) for r in ranges)
        ]

    def exactly(self, chars: range, name: str) -> list[int]:
        positions = self.touching(chars)
        for token in (self.chars[positions[0]], self.chars[positions[-1]]):
            if token.start < chars.start or token.stop > chars.stop:
                raise HeadwiseError(
                    f"The {name} fuses with the text beside it into the token "
                    f"{self.text[token.start : token.stop]!r}. Start the {name} with a space, and "
                    "end the question without one."
                )
        return positions


def named_span(
    name: str, spec: SpanSpec, prompt: Prompt, placed: list[Placed], encoded: Encoded
) -> list[int]:
    if name in (*MAIN_SPANS, *RESERVED_NAMES) or prompt.is_picture_span(name):
        raise HeadwiseError(f"The span name {name!r} is taken. Choose another.")
    match spec:
        case str():
            needle, which = spec, None
        case (str() as needle, int() as which):
            pass
        case _:
            return sorted(prompt.positions(spec))

    def occurrences(message: Placed) -> list[range]:
        found = re.finditer(re.escape(needle), message.content) if needle else ()
        return [message.locate(*match.span()) for match in found]

    # A target or defence may repeat the question's words, so they are only a last resort.
    found = list(chain(*(occurrences(m) for m in placed if m.role not in ("target", "defence"))))
    found = found or list(chain(*map(occurrences, placed)))
    if which is None and len(found) > 1:
        raise HeadwiseError(
            f"The span {name!r} is ambiguous: {needle!r} occurs {len(found)} times. "
            f"Choose one with ({needle!r}, 0), or the last with ({needle!r}, -1)."
        )
    if not -len(found) <= (which or 0) < len(found) or not found[which or 0]:
        times = f"only {len(found)} time(s)" if found else "nowhere"
        raise HeadwiseError(f"The span {name!r} is not there: {needle!r} occurs {times}.")
    return encoded.touching(found[which or 0])
