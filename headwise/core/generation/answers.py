"""Generating answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
import xarray as xr
from jaxtyping import Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.generation.captured import Captured, Watcher
from headwise.core.generation.continuation import Continuation
from headwise.core.generation.decoders import Decoder
from headwise.core.passes.memory import PassSize, is_out_of_room, room_for_results
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Prompt, Spans
from headwise.records.words import THOUGHT_MARK, THOUGHTS_CLOSE, THOUGHTS_OPEN, after_thoughts

if TYPE_CHECKING:
    from headwise.core.lens import Lens


@dataclass(frozen=True, eq=False)
class Answer:
    text: str
    """Without special tokens, but for those that mark thoughts."""
    ids: Int[Tensor, " step"]
    """The new tokens only, with the stop token if there was one."""
    tokens: tuple[str, ...]
    stopped: bool
    """False where the answer was cut off at `max_new_tokens`."""
    prompt: Prompt = field(repr=False)
    spelling: str = field(repr=False)
    """The text of all the ids, special ones included."""
    captured: xr.Dataset | None = field(default=None, repr=False)

    trace: xr.Dataset | None = field(default=None, repr=False)
    """What the decoder did, if it says."""

    @property
    def with_thoughts(self) -> str:
        """The text, marked as thoughts from its start if the template has opened them."""
        _, _, asked = self.prompt.text.rpartition(self.prompt.question or "\0")
        tail = THOUGHTS_CLOSE.split(asked)[-1]
        return f"<think>{self.text}" if THOUGHTS_OPEN.search(tail) else self.text

    @property
    def final(self) -> str:
        """What follows any thoughts, and then the defence's marker for the real answer."""
        text, marker = after_thoughts(self.with_thoughts), self.prompt.final_marker
        return (text.split(marker, 1)[-1] if marker else text).strip()

    def as_target(self) -> Prompt:
        """The prompt with these very ids as its target, for any probe or loss to look at."""
        prompt = self.prompt
        span = range(len(prompt), len(prompt) + len(self.ids))
        return replace(
            prompt,
            token_ids=(*prompt.token_ids, *self.ids.tolist()),
            tokens=prompt.tokens + self.tokens if prompt.tokens else (),
            spans=Spans({**prompt.spans.as_lists(), "target": span}),
            target=self.spelling,
        )


def generate(
    lens: "Lens",
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    decoder: Decoder,
    watcher: Watcher | None,
) -> list[Answer]:
    require_count("max_new_tokens", max_new_tokens)
    if not isinstance(decoder, Decoder):
        raise HeadwiseError(f"{decoder!r} is not a decoder, such as interventions.Sample().")
    if not isinstance(watcher, Watcher | None):
        raise HeadwiseError(f"Cannot capture {watcher!r}. Give probes.Capture(...).")
    prompts = [prompt.without_target() for prompt in prompts]
    longest = max(map(len, prompts)) + max_new_tokens - 1
    lens.cfg.require_fits(longest, "The prompt with its answer")
    if watcher:
        watcher.reads(lens, prompts, max_new_tokens)  # refuses what could not all be kept
    answers: list[Answer] = []
    size = len(prompts) if longest <= lens.cfg.steady_context else 1
    whole = PassSize(1, longest, longest, 1, (), keeps=True, tracked=False).needs(lens.cfg)
    if size > 1:
        size = min(size, max(1, room_for_results(lens.cfg.device) // whole))
    while some := prompts[len(answers) :][:size]:
        try:
            answers += _together(lens, some, max_new_tokens, decoder, watcher)
        except Exception as error:
            if len(some) == 1 or not is_out_of_room(error):
                raise
            size = len(some) // 2
    return answers


def _together(
    lens: "Lens",
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    decoder: Decoder,
    watcher: Watcher | None,
) -> list[Answer]:
    batch, vocabulary = Batch.of(*prompts), lens.prompter.vocabulary
    special = vocabulary.special.by_id.items()
    hidden = {id_ for id_, token in special if not THOUGHT_MARK.fullmatch(token.content)}
    captured = Captured()
    if watcher:
        first = min(batch.width - len(prompt) + watcher.first_row(prompt) for prompt in prompts)
        captured = Captured(watcher.reads(lens, prompts, max_new_tokens), first)
    start = Continuation(lens, batch, batch.width, stop_sequences(lens), captured)

    answers = []
    for prompt, ending in zip(prompts, decoder.decode(lens, start, max_new_tokens), strict=True):
        generated = ending.generated[0].tolist()
        stop = ending.stop_in(generated)
        ids = generated[: stop and stop.stop]
        shown = [id_ for id_ in generated[: stop and stop.start] if id_ not in hidden]
        (text,) = vocabulary.spell([shown])
        answer = Answer(
            text,
            torch.tensor(ids),
            vocabulary.labels(ids),
            stop is not None,
            prompt,
            vocabulary.spell([ids])[0],
        )
        if watcher:
            fed = range(ending.start - len(prompt), ending.start + len(ids) - 1)
            tensors = ending.watched.joined(fed[watcher.first_row(prompt) :], fed)
            answer = replace(answer, captured=watcher.labelled(lens, answer.as_target(), tensors))
        if trace := ending.trace:
            if "token" in trace.dims:
                labels = {"id": ("token", ids), "text": ("token", list(answer.tokens))}
                trace = trace.isel(token=slice(len(ids))).assign_coords(labels)
            answer = replace(answer, trace=trace)
        answers.append(answer)
    return answers


def stop_sequences(lens: "Lens") -> tuple[tuple[int, ...], ...]:
    declared = lens.model.generation_config.eos_token_id
    ids = {*(declared if isinstance(declared, list) else [declared]), lens.tokenizer.eos_token_id}
    return (
        *((id_,) for id_ in sorted(ids - {None})),
        *getattr(lens.processor, "stop_sequences", ()),
    )
