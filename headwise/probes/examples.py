"""Finding the texts that drive a head most."""

import heapq
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.probes.batching import Read, read_each
from headwise.probes.weights import one_head, output_weights
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.head import Heads
from headwise.records.prompt import Prompt, Where

_CONTEXT = 12  # tokens shown before the one that scored


@torch.no_grad()
def top_examples(
    lens: Lens,
    texts: Prompts,
    head: Heads,
    k: int = 20,
    *,
    rows: Where | None = None,
    direction: Float[Tensor, " d_head"] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """The `k` texts in which `head` writes most to the stream, each at its strongest token.

    `score` is the length of what it writes there, or with `direction`, the product of z with that.
    `attends_to` is the token that it then looks at most. `rows` are by default the text's own,
    without a chat template, and without the first of all, which can only look at itself.
    """
    require_count("k", k)
    (layer, index), prompts = one_head(lens, head), lens.as_prompts(texts)
    along = None if direction is None else torch.as_tensor(getattr(direction, "data", direction))
    if along is not None and along.shape != (lens.cfg.d_head,):
        raise HeadwiseError(f"direction needs {lens.cfg.d_head} values, not {list(along.shape)}.")
    writes = output_weights(lens, layer)[index].cpu()
    gram = writes @ writes.T

    def columns(prompt: Prompt) -> list[int]:
        if rows is not None:
            return prompt.positions(rows)
        said = [name for name in ("user", "suffix", "assistant", "target") if name in prompt.spans]
        return [p for p in prompt.positions(said or "all") if p] or [0]

    def taps_of(prompt: Prompt) -> list[Tap]:
        at, only = columns(prompt), [index]
        return [
            Tap(Point("z", layer), lambda z, _: precise(z[0, :, 0]).cpu(), at, heads=only),
            Tap(Point("pattern", layer), lambda a, _: a[0, 0].max(-1), at, heads=only),
        ]

    def strongest(number: int, read: Read) -> dict[str, Any]:
        prompt, (z, (weights, keys)) = read.prompt, read.values
        scores = ((z @ gram.to(z)) * z).sum(-1).sqrt() if along is None else z @ along.to(z)
        best, tokens = int(scores.argmax()), prompt.tokens or list(map(str, prompt.token_ids))
        position, key = columns(prompt)[best], int(keys[best])
        return {
            "prompt": number,
            "score": float(scores[best]),
            "position": position,
            "token": tokens[position],
            "key": key,
            "attends_to": tokens[key],
            "attention": float(weights[best]),
            "context": "".join(tokens[max(0, position - _CONTEXT) : position + 1]),
            "text": prompt.question or "".join(tokens),
        }

    batches = read_each(lens, prompts, taps_of, progress=progress)
    found = (row for indices, reads in batches for row in map(strongest, indices, reads))
    return pd.DataFrame(heapq.nlargest(k, found, key=lambda row: (row["score"], -row["prompt"])))
