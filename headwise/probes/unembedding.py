"""Reading the residual stream through the model's own output head."""

from functools import partial

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwise.core.lens import Lens, Promptable
from headwise.core.model.weights import Stream
from headwise.core.passes.memory import require_room
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap, precise
from headwise.probes.directions import head_directions, logit_directions
from headwise.probes.labelled import head_coords, to_numpy, token_coords
from headwise.probes.losses import target_ids
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Where


@torch.no_grad()
def logit_attribution(
    lens: Lens,
    prompt: Promptable,
    token: str | int | None = None,
    *,
    against: str | int | None = None,
    step: int = 0,
) -> xr.Dataset:
    """What each part adds directly to the logit of `token`, less that of `against`.

    The row is the one that predicts the answer's token `step`, and `token` defaults to the target's
    there. `heads`, `mlps`, `embeddings` and `rest` (biases, and edits to the stream) sum to
    `logit`, which is taken before any soft cap. Norms keep the scale that they had in this pass.
    """
    prompt, anatomy = lens.as_prompt(prompt), lens.cfg
    row, layers = prompt.positions(("output", step)), range(anatomy.n_layers)
    tokens = [int(target_ids(prompt)[step]) if token is None else one_token(lens, token)]
    tokens += [] if against is None else [one_token(lens, against)]
    points = [Point(site, i) for site in ("z", "mlp_out") for i in layers]
    points += [Point("resid_pre", 0), Point("resid_post", layers[-1])]
    taps = [Tap(point, columns=row) for point in points]
    readings = lens.read(prompt, taps)
    found = lens.with_model(partial(_attributed, lens, tokens, [readings[t][0] for t in taps]))
    return xr.Dataset(
        {name: (("layer", "head")[: x.ndim], to_numpy(x)) for name, x in found.items()},
        head_coords(anatomy),
        {"token_ids": tokens, "row": row[0]},
    )


def _attributed(lens: Lens, tokens: list[int], read: list[Tensor]) -> dict[str, Tensor]:
    """`read` has each layer's z, each MLP's output, and the first and last streams."""
    anatomy, (*parts, first, last) = lens.cfg, read
    direction = logit_directions(anatomy, last, torch.tensor([tokens]))

    def added(x: Tensor, along: Tensor = direction) -> Tensor:
        return (x.to(along) * along).sum(-1)[0].cpu()

    outputs = zip(anatomy.blocks, parts, strict=False)
    heads = torch.stack([added(z, head_directions(anatomy, b, z, direction)) for b, z in outputs])
    mlps = torch.stack([added(x) for x in parts[anatomy.n_layers :]])
    logits = precise(anatomy.unembed(anatomy.final_norm(last))[0, tokens]).cpu()
    logit = anatomy.family.logit_scale * (logits[0] - logits[1:].sum())
    rest = logit - heads.sum() - mlps.sum() - added(first)
    return {"heads": heads, "mlps": mlps, "embeddings": added(first), "rest": rest, "logit": logit}


def one_token(lens: Lens, token: str | int) -> int:
    ids = lens.prompter.vocabulary.mid_sentence(token) if isinstance(token, str) else [int(token)]
    if len(ids) != 1 or not 0 <= ids[0] < lens.cfg.d_vocab:
        raise HeadwiseError(
            f"{token!r} is not one token of this model. Mind the leading space, or give an id."
        )
    return ids[0]


@torch.no_grad()
def logit_lens(
    lens: Lens, prompt: Promptable, *, rows: Where = "output", top: int = 5
) -> xr.Dataset:
    """What the model would predict if it ended after each layer.

    Gives `top_token` and `top_prob` (layer, row, rank), the `entropy`, and for the token that
    really follows each row, `next_log_prob` and `next_rank` (0 is the likeliest).
    """
    require_count("top", top)
    prompt, anatomy = lens.as_prompt(prompt), lens.cfg
    columns = prompt.positions(rows)
    following = torch.cat([prompt.ids[1:], torch.tensor([-1])])[columns, None]

    def summary(stream: Stream, _: object) -> dict[str, Tensor]:
        log_p = anatomy.logits_of(stream[0]).log_softmax(-1)
        index = following.to(log_p.device)
        next_log_p, best = log_p.gather(1, index.clamp(min=0)), log_p.topk(min(top, log_p.shape[1]))
        rank = (log_p > next_log_p).sum(1, keepdim=True).to(log_p)
        return {
            "top_id": best.indices,
            "top_prob": best.values.exp(),
            "entropy": torch.special.entr(log_p.exp()).sum(-1),
            "next_log_prob": next_log_p.masked_fill(index < 0, torch.nan)[:, 0],
            "next_rank": rank.masked_fill(index < 0, torch.nan)[:, 0],
        }

    require_room(8 * len(columns) * anatomy.d_vocab, anatomy.device, "Choose fewer rows.")
    taps = [Tap(Point("resid_post", i), summary, columns) for i in range(anatomy.n_layers)]
    readings = lens.read(prompt, taps)
    found = {
        n: torch.stack([readings[t][n].cpu() for t in taps]).numpy() for n in readings[taps[0]]
    }
    labels = lens.prompter.vocabulary.labels(found["top_id"].flatten().tolist())
    found["top_token"] = np.array(labels, object).reshape(found["top_id"].shape)
    return xr.Dataset(
        {name: (("layer", "row", "rank")[: x.ndim], x) for name, x in found.items()},
        {"layer": range(anatomy.n_layers)} | token_coords(prompt, row=columns),
    )
