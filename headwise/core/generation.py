"""Generating answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwise.core.batch import Batch
from headwise.core.continuation import Continuation
from headwise.core.engine import Engine
from headwise.core.loss import require_finite
from headwise.core.protocols import Decoder
from headwise.core.vocabulary import Vocabulary
from headwise.records.errors import require_count
from headwise.records.prompt import Prompt


@dataclass(frozen=True, eq=False)
class Answer:
    text: str
    """Without special tokens."""
    ids: Int[Tensor, " step"]
    """The new tokens only, with the stop token if there was one."""
    tokens: tuple[str, ...]
    stopped: bool
    """False where the answer was cut off at `max_new_tokens`."""
    prompt: Prompt


@dataclass(frozen=True)
class Greedy(Decoder):
    def decode(self, start: Continuation, max_new_tokens: int) -> Continuation:
        sequence = start
        for _ in range(max_new_tokens):
            require_finite(sequence.logits.amax(-1), "The highest logit")
            sequence = sequence.extend(self.choose(sequence.logits))
            if sequence.finished.all():
                break
        return sequence

    def choose(self, logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
        return logits.argmax(-1)


def generate(
    engine: Engine,
    vocabulary: Vocabulary,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    decoder: Decoder,
) -> list[Answer]:
    require_count("max_new_tokens", max_new_tokens)
    prompts = [prompt.without_target() for prompt in prompts]
    batch = Batch.of(*prompts)
    engine.anatomy.require_fits(batch.width + max_new_tokens - 1, "The prompt with its answer")
    declared = engine.anatomy.model.generation_config.eos_token_id
    stops = [*(declared if isinstance(declared, list) else [declared])]
    stop_ids = tuple({*stops, vocabulary.tokenizer.eos_token_id} - {None})
    done = decoder.decode(Continuation(engine, batch, batch.width, stop_ids), max_new_tokens)

    answers = []
    for prompt, row in zip(prompts, done.generated.tolist(), strict=True):
        stop = next((step for step, id_ in enumerate(row) if id_ in stop_ids), None)
        ids = row if stop is None else row[: stop + 1]
        text = vocabulary.spell([ids[:stop]], special=False)[0]
        answers.append(
            Answer(text, torch.tensor(ids), vocabulary.labels(ids), stop is not None, prompt)
        )
    return answers
