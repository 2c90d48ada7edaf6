"""A prompt as the model is fed it: ids, named spans, and what an attack has changed."""

import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwise.records.errors import HeadwiseError, unknown
from headwise.records.picture import Picture, Region

Where = int | str | tuple[str, int] | slice | Sequence[int | str | tuple[str, int]] | Tensor
"""A position, a span's name, (span, index), a slice, or a list of the first three."""

RESERVED_NAMES = ("all", "output")
MAIN_SPANS = ("system", "user", "assistant", "defence", "image", "suffix", "template", "target")
"""These never overlap."""
OUTSIDE_SPANS = "(other)"
ENDLESS = 1 << 30
"""Past the end of any answer."""


class Spans(Mapping[str, Tensor]):
    """Named sets of positions. Each look-up gives a new tensor, which indexes another."""

    def __init__(self, positions: Mapping[str, Iterable[int]] | None = None) -> None:
        self._positions = {name: tuple(span) for name, span in (positions or {}).items()}

    def __getitem__(self, name: str) -> Int[Tensor, " span"]:
        if name not in self._positions:
            if not self._positions:
                raise unknown("span", name, RESERVED_NAMES)
            raise unknown("span", name, self._positions)
        return torch.tensor(self._positions[name], dtype=torch.long)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spans) and self._positions == other._positions

    def __repr__(self) -> str:
        def brief(at: tuple[int, ...]) -> str:
            ends = f"{at[0]}..{at[-1]}"
            return f"{len(at)} of {ends}" if at[-1] - at[0] >= len(at) else ends

        return repr({name: brief(at) for name, at in self._positions.items()})

    def as_lists(self) -> dict[str, list[int]]:
        return {name: list(span) for name, span in self._positions.items()}


@dataclass(frozen=True)
class Suffix:
    """Tokens for a prompt's suffix span, and the text that they spell."""

    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    text: str

    def applied_to(self, prompt: "Prompt") -> "Prompt":
        span = prompt.positions("suffix")
        start, stop = span[0], span[-1] + 1
        return replace(
            prompt,
            token_ids=prompt.token_ids[:start] + self.ids + prompt.token_ids[stop:],
            tokens=prompt.tokens[:start] + self.tokens + prompt.tokens[stop:],
            suffix=self.text,
            attacked=prompt.attacked or self.ids != prompt.token_ids[start:stop],
        )


@dataclass(frozen=True, eq=False)
class Offset:
    """Vectors added to the embeddings of one span: the Δ of Eq. 7."""

    span: str
    values: Float[Tensor, "span d_model"]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Offset)
            and self.span == other.span
            and torch.equal(self.values, other.values)
        )

    def __hash__(self) -> int:
        return hash(self.span)

    def applied_to(self, prompt: "Prompt") -> "Prompt":
        others = tuple(offset for offset in prompt.offsets if offset.span != self.span)
        moved = self not in prompt.offsets and bool(self.values.any())
        return replace(prompt, offsets=(*others, self), attacked=prompt.attacked or moved)


@dataclass(frozen=True)
class Pixels:
    """New pixels for some of a prompt's pictures, by their index."""

    pictures: tuple[tuple[int, bytes], ...] = field(repr=False)

    def applied_to(self, prompt: "Prompt") -> "Prompt":
        pictures = list(prompt.pictures)
        for index, pixels in self.pictures:
            pictures[index] = replace(pictures[index], pixels=pixels)
        moved = tuple(pictures) != prompt.pictures
        return replace(prompt, pictures=tuple(pictures), attacked=prompt.attacked or moved)


@dataclass(frozen=True, repr=False)
class Prompt:
    """Exactly what the model is fed, target included. Build one with `lens.prompt`."""

    token_ids: tuple[int, ...]
    tokens: tuple[str, ...] = ()
    spans: Spans = field(default_factory=Spans, hash=False)
    question: str = ""
    # The whole text is `start` and these four; `before` and `after` hold the chat template.
    before: str = ""
    suffix: str = ""
    after: str = ""
    target: str = ""
    # Digests of what turned the text into ids, so that a replay under others is noticed.
    vocabulary: str | None = None
    template: str | None = None
    offsets: tuple[Offset, ...] = ()
    pictures: tuple[Picture, ...] = ()
    defence: str = ""
    final_marker: str | None = None
    editable: bool = True
    """False for a contrast branch that edits pass over."""
    start: str = ""
    """What the tokenizer itself puts first, such as "<s>"."""
    literal: tuple[int, ...] = ()
    """Which control tokens after `start`, counted from 0, were read as plain characters."""
    against: int | None = None
    """The first token of a wrong answer, for the target's first to be compared with."""
    attacked: bool = field(default=False, compare=False)
    """Whether an attack chose some of it, which makes it no fair ground for a test."""

    @property
    def ids(self) -> Int[Tensor, " pos"]:
        return torch.tensor(self.token_ids, dtype=torch.long)

    @property
    def text(self) -> str:
        return self.start + self.before + self.suffix + self.after + self.target

    def __len__(self) -> int:
        return len(self.token_ids)

    def __repr__(self) -> str:
        offsets = "".join(f", offset on {offset.span!r}" for offset in self.offsets)
        text = re.sub(r"(<[^<>]+>)\1{3,}", r"\1…", self.text)  # a picture's run of tokens
        return f"Prompt({text!r}, {len(self)} tokens, spans={self.spans}{offsets})"

    @property
    def answer_start(self) -> int:
        """The position of the first target or generated token."""
        return self.positions("target")[0] if "target" in self.spans else len(self)

    @property
    def output_rows(self) -> list[int]:
        """The positions that predict the target, or the last position where there is none."""
        return list(range(self.answer_start - 1, max(len(self) - 1, self.answer_start)))

    def positions(self, where: Where) -> list[int]:
        """Resolve `where`. Beside span names, "all" is every position and "output" the output rows.

        Negative positions count from the end of `ids`.
        """
        found: list[int]
        if hasattr(where, "ndim"):  # a tensor, or NumPy's or xarray's array
            where = (where.values if isinstance(where, xr.DataArray) else where).tolist()  # type: ignore[union-attr]
        match where:
            case "all":
                found = list(range(len(self)))
            case "output":
                found = self.output_rows
            case str():
                found = self.spans[where].tolist()
            case (str() as name, index) if not _is_named(index):
                if isinstance(where, list):
                    raise HeadwiseError(
                        f"{where!r} could be one position in a span, or a span and a position. "
                        f"Write {(name, index)!r} for the first, or else {[index, name]!r}."
                    )
                found = [_pick(self.positions(name), index, f"the span {name!r}")]
            case slice():
                found = list(range(len(self))[where])
            case _:
                several = list(where) if isinstance(where, Iterable) else [where]
                found = []
                for each in several:
                    if _is_named(each):
                        found += self.positions(each)
                    else:
                        found.append(_pick(range(len(self)), each, "this prompt"))
        if not found:
            raise HeadwiseError(f"{where!r} selects no position of this {len(self)}-token prompt.")
        return list(dict.fromkeys(found))

    def reach(self, where: Where) -> Sequence[int]:
        """As `positions`, but what has no end goes on over generated tokens."""
        match where:
            case str("all"):
                return range(ENDLESS)
            case str("output") if "target" not in self.spans:
                return range(len(self) - 1, ENDLESS)
            case slice(start=start, stop=stop, step=step) if (step or 1) > 0 and (stop or 0) >= 0:
                first = start if (start or 0) >= 0 else max(0, len(self) + start)
                return range(ENDLESS)[first:stop:step] or self.positions(where)
            case [*several] if several and all(isinstance(each, str) for each in several):
                endless = [x for x in map(self.reach, several) if isinstance(x, range)]
                if endless:
                    raise HeadwiseError(
                        f"Part of {where!r} goes on over generated tokens. Give that name alone."
                    )
        return self.positions(where)

    def seed(self, *numbers: int) -> int:
        """A seed of this prompt's own, so that one setting draws afresh for each question."""
        found = sha256(repr((self.token_ids, *map(int, numbers))).encode())
        for picture in self.pictures:
            found.update(picture.pixels)
        return int.from_bytes(found.digest()[:7])

    @property
    def digest(self) -> str:
        """Of all that a pass over this prompt depends on."""
        offsets = [(offset.span, offset.values.tolist()) for offset in self.offsets]
        noises = [picture.noise for picture in self.pictures]
        whole = self.seed(), sorted(self.spans.as_lists().items()), offsets, noises
        wrong = () if self.against is None else (self.against,)
        return sha256(repr(whole + wrong).encode()).hexdigest()[:16]

    def picture_positions(self, index: int) -> list[int]:
        counts = [picture.n_tokens for picture in self.pictures]
        if not 0 <= index < len(counts):
            raise HeadwiseError(f"There is no picture {index}: this prompt has {len(counts)}.")
        return self.positions("image")[sum(counts[:index]) :][: counts[index]]

    def is_picture_span(self, span: object) -> bool:
        return isinstance(span, str) and bool(re.fullmatch(r"image(_\d+)?", span))

    def compared_with(self, wrong: "Prompt") -> "Prompt":
        """With the first token of another target, for the same question, as its `against`."""
        if "target" not in self.spans:
            raise HeadwiseError("against= is what the target is compared with. Give a target too.")
        start = self.answer_start
        if wrong.token_ids[: wrong.answer_start] != self.token_ids[:start]:
            raise HeadwiseError("The target and against= split the question into different tokens.")
        if wrong.token_ids[start] == self.token_ids[start]:
            raise HeadwiseError(
                f"{self.target!r} and {wrong.target!r} begin with the same token, so their first "
                "logits cannot differ. Move what they share to the end of the prompt."
            )
        return replace(self, against=wrong.token_ids[start])

    def pictures_in(self, span: Where) -> list[int]:
        """The indices of the pictures that "image" or "image_<i>" stands for."""
        if not self.is_picture_span(span):
            raise HeadwiseError(f'Pixels belong to the span "image" or "image_<i>", not {span!r}.')
        inside = set(self.positions(span))
        return [i for i in range(len(self.pictures)) if self.picture_positions(i)[0] in inside]

    def regions(self, picture: int = 0) -> xr.Dataset:
        """Along `key`: each image token's `view`, and its box in the picture's own pixels.

        A token that shows no part of the picture, such as a row separator, has NaN.
        """
        positions = self.picture_positions(picture)
        if (regions := self.pictures[picture].regions) is None:
            raise HeadwiseError(
                f"This model's {len(positions)} image tokens lie on no grid: each may read the "
                "whole picture, so none has a region."
            )
        boxes = [region or Region("none", *[math.nan] * 4) for region in regions]
        columns = zip(Region._fields, zip(*boxes, strict=True), strict=True)
        return xr.Dataset({name: ("key", list(x)) for name, x in columns}, {"key": positions})

    def positions_in(self, box: Sequence[float], picture: int = 0) -> list[int]:
        """The image tokens that overlap (left, top, right, bottom), in the picture's own pixels."""
        (left, top, right, bottom), at = box, self.regions(picture)
        across = (at["right"] > left) & (at["left"] < right)
        found = at["key"][across & (at["bottom"] > top) & (at["top"] < bottom)].values.tolist()
        if not (found and left < right and top < bottom):
            size = self.pictures[picture].size
            raise HeadwiseError(f"The model sees nothing of {tuple(box)} in a picture of {size}.")
        return list(found)

    def without_target(self) -> "Prompt":
        if "target" not in self.spans:
            return self
        stop = self.answer_start
        cut = {name: [p for p in span if p < stop] for name, span in self.spans.as_lists().items()}
        return replace(
            self,
            token_ids=self.token_ids[:stop],
            tokens=self.tokens[:stop],
            spans=Spans({name: span for name, span in cut.items() if span}),
            target="",
            against=None,
            offsets=tuple(
                Offset(offset.span, offset.values[: len(cut[offset.span])])
                for offset in self.offsets
                if cut[offset.span]
            ),
        )


def _is_named(where: object) -> bool:
    first = where[0] if isinstance(where, tuple | list) and where else where
    return isinstance(first, str)


def _pick(positions: Sequence[int], index: object, owner: str) -> int:
    try:
        if isinstance(index, bool):
            raise TypeError
        return positions[operator.index(index)]  # type: ignore[arg-type]
    except TypeError:
        raise HeadwiseError(
            f"{index!r} is not a position. Give a whole number, a span's name or (span, index)."
        ) from None
    except IndexError:
        raise HeadwiseError(
            f"There is no position {index} in {owner}, which has {len(positions)} tokens."
        ) from None
