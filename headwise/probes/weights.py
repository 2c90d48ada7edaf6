"""What heads can do, from their weights alone: QK and OV, copying, and composition."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from headwise.core.lens import Lens
from headwise.core.model.weights import FrozenNorm, effective_norm
from headwise.core.passes.memory import require_room
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap, precise
from headwise.probes.batching import padded
from headwise.probes.capturing import capture
from headwise.probes.labelled import head_coords, to_numpy
from headwise.probes.unembedding import one_token
from headwise.probes.wiring import PerHead, Wiring
from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError, require_choice, require_count
from headwise.records.head import Head, Heads
from headwise.records.prompt import Prompt, Where

_WORDS, _ROWS_AT_ONCE = 50, 128


@dataclass(frozen=True)
class HeadWeights:
    """In TransformerLens's shapes, with the norms' gains and centring folded in, and no bias."""

    W_Q: Float[Tensor, "*head d_model d_head"] = field(repr=False)
    W_K: Float[Tensor, "*head d_model d_head"] = field(repr=False)
    W_V: Float[Tensor, "*head d_model d_head"] = field(repr=False)
    W_O: Float[Tensor, "*head d_head d_model"] = field(repr=False)

    @property
    def QK(self) -> FactoredMatrix:
        """From the query's stream, on the left, and the key's, to their unscaled score."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """From the key's stream, on the left, to what the head writes."""
        return FactoredMatrix(self.W_V, self.W_O)


def one_head(lens: Lens, head: Heads) -> Head:
    if len(found := lens.cfg.heads(head)) != 1:
        raise HeadwiseError(f"Give one head, not {len(found)}.")
    return found[0]


def head_weights(lens: Lens, head: Heads, *, offset: int = 0) -> HeadWeights:
    """One head's matrices. Under RoPE, QK is for a query `offset` positions after its key."""
    require_count("offset", offset, least=0)
    layer, index = one_head(lens, head)
    whole = _layer_weights(lens, layer, _turns(lens, [layer], offset)[0])
    return HeadWeights(*(x[index].clone() for x in vars(whole).values()))


def _frozen(lens: Lens, norm: nn.Module) -> FrozenNorm:
    anatomy = lens.cfg
    x = torch.arange(anatomy.d_model).to(anatomy.device, anatomy.dtype) % 3
    return lens.with_model(partial(effective_norm, norm, x))


@torch.no_grad()
def output_weights(lens: Lens, layer: int) -> PerHead:
    """Centred where layer norms read the stream, since none of them can see its mean."""
    wiring = Wiring.of(lens, layer)
    writes = lens.cfg.family.residual_scale * wiring.writes
    if wiring.output_norm:
        after = _frozen(lens, wiring.output_norm)
        writes = after.gain * after.centred(writes)
    return _frozen(lens, lens.cfg.final_norm).centred(writes)


@torch.no_grad()
def _layer_weights(lens: Lens, layer: int, turns: Sequence[Tensor]) -> HeadWeights:
    wiring = Wiring.of(lens, layer)
    reads = list(wiring.reads)
    if wiring.norm:
        before = _frozen(lens, wiring.norm)
        reads = [before.centred(x * before.gain) for x in reads]
    q, k = (x.mT @ turn.to(x) for x, turn in zip(reads, turns, strict=False))
    return HeadWeights(q, k, reads[2].mT, output_weights(lens, layer))


def _turns(lens: Lens, layers: Sequence[int], offset: int) -> list[list[Tensor]]:
    """For q and for k in each layer, the matrix of any norm and RoPE that follow its projection.

    It is found by writing each basis vector there, at the size that a norm leaves alone.
    """
    anatomy, size = lens.cfg, lens.cfg.d_head**0.5
    anatomy.require_fits(offset + 1, f"An offset of {offset}")
    basis = size * torch.eye(anatomy.d_head + 1, anatomy.d_head)[:, None, None]

    def turn(x: Tensor, _: Place) -> Float[Tensor, "head d_head d_head"]:
        found = (precise(x[:-1, 0]) - precise(x[-1, 0])).transpose(0, 1) / size
        return found.repeat_interleave(anatomy.n_heads // len(found), 0)

    writes = [
        Tap(Point(s, i), lambda x, _: basis.expand_as(x).contiguous()) for i in layers for s in "qk"
    ]
    reads = [
        [Tap(Point("rot_q", i), turn, [offset]), Tap(Point("rot_k", i), turn, [0])] for i in layers
    ]
    batch = padded(lens, [Prompt((2,) * (offset + 1))] * len(basis))
    reading = lens.unedited().stem().read(batch, sum(reads, []), writes=writes)  # noqa: RUF017
    return [[reading[tap] for tap in own] for own in reads]


@torch.no_grad()
def composition(lens: Lens, into: Literal["q", "k", "v"] = "q") -> xr.DataArray:
    """How much of what each head writes is read by the input `into` of each later head.

    It is ‖AB‖ / (‖A‖·‖B‖) for the earlier head's OV and the later one's QK, QKᵀ or OV, on (layer,
    head, reader_layer, reader_head). It is NaN unless the reader is in a later layer.
    """
    require_choice("input", into, ["q", "k", "v"])
    anatomy, layers, written = lens.cfg, range(lens.cfg.n_layers), list[Tensor]()
    advice = "Composition keeps a matrix for each layer."
    require_room(4 * len(layers) * anatomy.d_model**2, anatomy.device, advice)
    shape = anatomy.n_layers, anatomy.n_heads
    found = torch.full(shape * 2, torch.nan)
    for layer, turns in enumerate(_turns(lens, layers, 0)):
        own = _layer_weights(lens, layer, turns)
        factors = {"q": (own.W_Q, own.W_K), "k": (own.W_K, own.W_Q), "v": (own.W_V, own.W_O.mT)}
        read = _narrow(*factors[into]).flatten(0, 1)
        for earlier, writes in enumerate(written):
            blocks = (writes @ read.T).unflatten(1, (shape[1], -1)).unflatten(0, (shape[1], -1))
            found[earlier, :, layer] = blocks.square().sum((1, 3)).sqrt().to(found)
        written.append(_narrow(own.W_O.mT, own.W_V).flatten(0, 1))
    coords = head_coords(anatomy) | {f"reader_{n}": x for n, x in head_coords(anatomy).items()}
    return xr.DataArray(found.numpy(), coords, list(coords), f"{into}_composition")


def _narrow(near: Tensor, far: Tensor) -> PerHead:
    """far·nearᵀ at unit norm, less an orthogonal factor on the far side, which no norm feels."""
    product = torch.linalg.qr(far.cpu(), mode="r").R.to(near) @ near.mT
    return product / torch.linalg.matrix_norm(product, keepdim=True)


@torch.no_grad()
def copy_scores(
    lens: Lens,
    words: str | Prompt | Sequence[str | Prompt] | None = None,
    *,
    rows: Where = -1,
    top: int = 5,
) -> xr.Dataset:
    """How often a head's OV turns a token's stream into a prediction of that same token.

    The stream is taken after the first layer. `copy` is the share of tokens that land in the `top`
    logits, and `negative` the same for −OV. Each of `words` is one token, or a prompt whose `rows`
    hold the tokens. By default they are 50 capitalised words from across the vocabulary.
    """
    require_count("top", top)
    anatomy, vocabulary = lens.cfg, lens.prompter.vocabulary
    if words is None:
        known = [w for w in vocabulary.whole_words if w.istitle()] or vocabulary.whole_words
        words = known[:: max(1, len(known) // _WORDS)][:_WORDS]
    several: list[str | Prompt] = as_list(words)
    given = [
        Prompt((vocabulary.opening, one_token(lens, word))) if isinstance(word, str) else word
        for word in several
    ]
    read = capture(lens.unedited(), given, "resid_post", heads="0.0", rows=rows)
    present = read["position"].values >= 0
    streams = torch.from_numpy(read["resid_post"].values[:, 0][present]).to(anatomy.device)
    tokens = torch.cat([prompt.ids[prompt.positions(rows)] for prompt in given])[:, None]

    # Each layer is shown that stream, for the values that it would make of it, biases and all.
    layers, batch = range(anatomy.n_layers), padded(lens, [Prompt((2,))] * len(tokens))
    writes = [Tap(Point("resid_pre", i), lambda *_: streams[:, None].clone()) for i in layers]
    values = [Tap(Point("v", i)) for i in layers]
    reading = lens.unedited().stem().read(batch, values, writes=writes)

    def copied(outputs: Float[Tensor, "head token d_model"]) -> Float[Tensor, " head"]:
        logits = anatomy.logits_of(outputs.to(anatomy.dtype))
        own = logits.gather(2, tokens.to(logits.device).expand(len(logits), -1, -1))
        return ((logits >= own).sum(2) <= top).float().mean(1).cpu()

    def of_layer(layer: int) -> Float[Tensor, "2 head"]:
        v, matrices = reading[values[layer]][:, 0].transpose(0, 1), output_weights(lens, layer)
        outputs = v.repeat_interleave(len(matrices) // len(v), 0).to(matrices) @ matrices
        pieces = torch.cat([outputs, -outputs]).split(max(1, _ROWS_AT_ONCE // len(tokens)))
        return torch.cat(list(map(copied, pieces))).view(2, -1)

    found = lens.with_model(lambda: torch.stack(list(map(of_layer, layers)), 1), frozen=True)
    variables = {
        n: (("layer", "head"), x)
        for n, x in zip(("copy", "negative"), to_numpy(found), strict=True)
    }
    return xr.Dataset(variables, head_coords(anatomy), {"tokens": len(tokens)})
