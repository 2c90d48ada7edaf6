"""Reading the residual stream through the model's own output head."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int
from torch import Tensor

from headwise.core.lens import Lens, Prompts
from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.probes.batching import Read
from headwise.probes.datasets import Part, over_prompts
from headwise.probes.directions import Streams, head_directions, logit_directions
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.probes.losses import target_ids
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Prompt, Where

_LOGITS_AT_ONCE = 1 << 23


@with_gradients(False)
def logit_attribution(
    lens: Lens,
    prompt: Prompts,
    token: str | int | None = None,
    *,
    against: str | int | None = None,
    step: int = 0,
    progress: bool = True,
) -> xr.Dataset:
    """What each part adds directly to the logit of `token`, less that of `against`.

    The row is the one that predicts the answer's token `step`. `token` defaults to the target's
    there, and at step 0 `against` then defaults to the prompt's own. `heads`, `mlps`, `embeddings`
    and `rest` (biases, and edits to the stream) sum to `logit`, which is taken before any soft cap.
    Norms keep the scale that they had in this pass.
    """
    anatomy, counts = lens.cfg, set[int]()
    points = [Point(site, i) for site in ("z", "mlp_out") for i in range(anatomy.n_layers)]
    points += [Point("resid_pre", 0), Point("resid_post", anatomy.n_layers - 1)]

    def tokens_of(one: Prompt) -> list[int]:
        right = int(target_ids(one)[step]) if token is None else one_token(lens, token)
        target_row = one.positions(("output", step)) if token is None else []
        wrong = wrong_token(lens, one, against, target_row)
        return [right] if wrong is None else [right, wrong]

    def taps_of(one: Prompt) -> list[Tap]:
        row = one.positions(("output", step))
        counts.add(len(tokens_of(one)))
        if len(counts) > 1:
            raise HeadwiseError("Some of these prompts have against=, and some do not.")
        return [Tap(point, columns=row) for point in points]

    def finish(reads: list[Read]) -> Iterator[Part]:
        tokens = [tokens_of(read.prompt) for read in reads]
        sites = [torch.cat(x)[:, 0] for x in zip(*(read.values for read in reads), strict=True)]
        found = lens.with_model(partial(_attributed, anatomy, torch.tensor(tokens), sites))
        for i, (read, own) in enumerate(zip(reads, tokens, strict=True)):
            yield Part(
                {n: (("layer", "head")[: x.ndim - 1], to_numpy(x[i])) for n, x in found.items()},
                head_coords(anatomy),
                {"token_ids": own, "row": read.prompt.output_rows[step]},
            )

    return over_prompts(lens, prompt, taps_of, finish, progress=progress)


def _attributed(
    anatomy: Anatomy, tokens: Int[Tensor, "prompt token"], read: list[Tensor]
) -> dict[str, Tensor]:
    """`read` has each layer's z, each MLP's output, and the first and last streams."""
    *parts, first, last = read
    direction = logit_directions(anatomy, last, tokens)

    def added(x: Tensor, along: Tensor = direction) -> Tensor:
        return (x.to(along) * along).sum(-1).cpu()

    outputs = zip(anatomy.blocks, parts, strict=False)
    heads = torch.stack(
        [added(z, head_directions(anatomy, b, z, direction)) for b, z in outputs], 1
    )
    mlps = torch.stack([added(x) for x in parts[anatomy.n_layers :]], 1)
    logits = precise(anatomy.unembed(anatomy.final_norm(last))).cpu().gather(1, tokens)
    logit = anatomy.family.logit_scale * (logits[:, 0] - logits[:, 1:].sum(1))
    rest = logit - heads.sum((1, 2)) - mlps.sum(1) - added(first)
    return {"heads": heads, "mlps": mlps, "embeddings": added(first), "rest": rest, "logit": logit}


def one_token(lens: Lens, token: str | int) -> int:
    ids = lens.prompter.vocabulary.mid_sentence(token) if isinstance(token, str) else [int(token)]
    if len(ids) != 1 or not 0 <= ids[0] < lens.cfg.d_vocab:
        raise HeadwiseError(
            f"{token!r} is not one token of this model. Mind the leading space, or give an id."
        )
    return ids[0]


def wrong_token(
    lens: Lens, prompt: Prompt, against: str | int | None, rows: Sequence[int]
) -> int | None:
    """`against`, or else the prompt's own, which is for the answer's first token alone."""
    if against is not None:
        return one_token(lens, against)
    return prompt.against if list(rows) == prompt.output_rows[:1] else None


@torch.no_grad()
def logit_lens(
    lens: Lens, prompt: Prompts, *, rows: Where = "output", top: int = 5, progress: bool = True
) -> xr.Dataset:
    """What the model would predict if it ended after each layer.

    Gives `top_token` and `top_prob` (layer, row, rank), the `entropy`, and for the token that
    really follows each row, `next_log_prob` and `next_rank` (0 is the likeliest). For a prompt with
    `against`, `logit_diff` is that of `LogitDiff`, in the row that predicts the answer.
    """
    require_count("top", top)
    anatomy, layers, compared = lens.cfg, range(lens.cfg.n_layers), list[bool]()

    def taps_of(one: Prompt) -> list[Tap]:
        compared.append(one.against is not None)
        return [Tap(Point("resid_post", i), columns=one.positions(rows)) for i in layers]

    def tokens_of(one: Prompt) -> Int[Tensor, "row 2"]:
        """What follows each row, and what it is compared with; −1 for none."""
        tokens = torch.full((len(one), 2), -1)
        tokens[:-1, 0] = one.ids[1:]
        tokens[one.answer_start - 1, 1] = -1 if one.against is None else one.against
        return tokens[one.positions(rows)].repeat(len(layers), 1)

    def finish(reads: list[Read]) -> Iterator[Part]:
        streams = torch.cat([x[0].to(anatomy.device) for read in reads for x in read.values])
        tokens, size = (
            [tokens_of(read.prompt) for read in reads],
            _LOGITS_AT_ONCE // anatomy.d_vocab,
        )
        pieces = zip(streams.split(size), torch.cat(tokens).split(size), strict=True)
        made = lens.with_model(
            lambda: [_predicted(anatomy, *piece, top) for piece in pieces], frozen=True
        )
        names = [name for name in made[0] if name != "logit_diff" or any(compared)]
        cut = {n: torch.cat([x[n] for x in made]).split(list(map(len, tokens))) for n in names}
        for index, one in enumerate(read.prompt for read in reads):
            found = {n: x[index].unflatten(0, (len(layers), -1)).numpy() for n, x in cut.items()}
            labels = lens.prompter.vocabulary.labels(found["top_id"].flatten().tolist())
            found["top_token"] = np.array(labels, object).reshape(found["top_id"].shape)
            yield Part(
                {name: (("layer", "row", "rank")[: x.ndim], x) for name, x in found.items()},
                {"layer": layers} | token_coords(one, row=one.positions(rows)),
            )

    return over_prompts(lens, prompt, taps_of, finish, progress=progress)


def _predicted(
    anatomy: Anatomy, streams: Streams, tokens: Int[Tensor, "row 2"], top: int
) -> dict[str, Tensor]:
    log_p = anatomy.logits_of(streams).log_softmax(-1)
    tokens, best = tokens.to(log_p.device), log_p.topk(min(top, log_p.shape[1]))
    right, wrong = log_p.gather(1, tokens.clamp(min=0)).masked_fill(tokens < 0, torch.nan).T
    found = {
        "top_id": best.indices,
        "top_prob": best.values.exp(),
        "entropy": torch.special.entr(log_p.exp()).sum(-1),
        "next_log_prob": right,
        "next_rank": (log_p > right[:, None])
        .sum(1)
        .to(log_p)
        .masked_fill(right.isnan(), torch.nan),
        "logit_diff": right - wrong,
    }
    return {name: x.cpu() for name, x in found.items()}
