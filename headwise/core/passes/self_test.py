"""Whether a family is right for a model, decided by running that very model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from headwise.core.batch import Batch
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.families import Family
from headwise.core.model.layouts import layouts_of, refusal
from headwise.core.model.vision.base import Seen
from headwise.core.model.weights import effective_norm, working_device
from headwise.core.passes.borrowing import borrow
from headwise.core.passes.engine import Engine
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.memory import is_out_of_room
from headwise.core.passes.sites import WEIGHT_SITES, Point, hookable_points
from headwise.core.passes.taps import Place, Tap, precise
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt

_LENGTH = 8
_ACROSS_PASSES = 5  # rounding builds up from layer to layer
Sites = dict[Point, Tensor]


class Invariant(NamedTuple):
    name: str
    error: float
    """As a share of the size of what was compared."""
    limit: float


@with_gradients(False)
def proven_anatomy(model: PreTrainedModel, given: Family | None) -> Anatomy:
    """That of the first family to pass. One that headwise declares need only run."""
    if model.get_output_embeddings() is None:
        raise HeadwiseError(
            f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM."
        )
    families, proven = layouts_of(model, given)
    failures: list[tuple[int, str]] = []
    for family in families:
        passed = 0
        try:
            engine = Engine(anatomy := Anatomy(model, family), None, (), {}, None)
            engine.run(Batch.of(Prompt((0, 0))))
            ids = (torch.arange(_LENGTH) + 2) * (anatomy.d_vocab - 1) // (2 * _LENGTH)
            for each in (
                () if proven else SelfTest(engine, Prompt(tuple(ids.tolist()))).invariants()
            ):
                if not each.error <= each.limit:
                    raise HeadwiseError(f"The check “{each.name}” is off by {each.error:.2g}.")
                passed += 1
            return anatomy
        except Exception as error:  # a wrong layout can fail in any way
            if proven or is_out_of_room(error):
                raise
            _require_runnable(model)
            failures.append(
                (passed, str(error) if isinstance(error, HeadwiseError) else f"{error!r:.200}")
            )
    tried = "the family given" if given else "the closest known layout"
    reason = max(failures, key=lambda failure: failure[0])[1]
    raise refusal(model, f"{tried} does not fit it. {reason}")


def _require_runnable(model: PreTrainedModel) -> None:
    try:
        model(torch.tensor([[2, 3]], device=working_device(model.get_input_embeddings())))
    except Exception as error:
        raise refusal(model, f"it does not run here even by itself: {error!r:.200}") from error


def stock_logits(engine: Engine, prompt: Prompt) -> Float[Tensor, "pos vocab"]:
    """The model called as transformers documents it, with no hook of ours on it."""
    batch, anatomy = Batch.of(prompt), engine.anatomy
    more = engine.vision.stock_inputs(batch) if engine.vision and prompt.pictures else {}
    inputs = {
        name: x.to(anatomy.device, anatomy.dtype if x.is_floating_point() else x.dtype)
        for name, x in {"input_ids": batch.ids, **more}.items()
    }
    with with_gradients(False):
        return borrow(anatomy, lambda _: anatomy.model(**inputs, use_cache=False).logits[0].float())


class SelfTest:
    """Each site must be what its name says, and each way of saving work must change nothing."""

    def __init__(self, engine: Engine, prompt: Prompt) -> None:
        self.engine, self.anatomy, self.prompt = engine, engine.anatomy, prompt
        self.batch, self.layers = Batch.of(prompt), range(engine.anatomy.n_layers)
        self.rows = range(len(prompt))[-_LENGTH:]
        self.seen: Seen = {}

    def invariants(self) -> Iterator[Invariant]:
        near = partial(Invariant, limit=self.anatomy.rounding)
        far = partial(Invariant, limit=_ACROSS_PASSES * self.anatomy.rounding)
        points = hookable_points(self.anatomy)
        # A hook at resid_mid does the block's last sum again, which would hide a wrong term.
        at = self._sites([point for point in points if point.site != "resid_mid"])
        yield near("the stream's terms sum", max(self._sums(at)))
        at, stock = self._sites(points), stock_logits(self.engine, self.prompt)[None, -_LENGTH:]
        yield near("the MLP reads the stream that it should", max(self._middles(at)))
        yield far("cached logits equal the stock model's", _typical(at[Point("logits")], stock))
        yield near("pattern · v = z", max(self._mixes(at)))
        yield near("the scores are rot_q · rot_k", max(self._scores(at)))
        yield near("q and k feed their own heads", max(self._negations(at)))
        yield far("the heads' outputs sum to attn_out", self._called(self._outputs, at))
        yield far("the last stream gives the logits", self._called(self._unembedded, at))
        yield far("shared work changes nothing", max(_typical(x, stock) for x in self._shared(at)))

    def _sites(self, points: Sequence[Point], writes: Sequence[Tap] = ()) -> Sites:
        def kept(x: Tensor, _: Place) -> Tensor:
            return precise(x).to("cpu", copy=True)

        narrow = (*WEIGHT_SITES, "logits")
        taps = [Tap(p, kept, self.rows if p.site in narrow else None) for p in points]
        readings, _ = self.engine.run(self.batch, taps, writes=writes, seen=self.seen)
        return {tap.point: readings[tap] for tap in taps}

    def _called(self, work: Callable[[Sites], Iterator[float]], at: Sites) -> float:
        return borrow(self.anatomy, lambda _: max(work(at)))

    def _sums(self, at: Sites) -> Iterator[float]:
        def total(layer: int | None, *sites: str) -> Tensor:
            first, *rest = (at[Point(s, layer)] for s in sites if Point(s, layer) in at)
            return sum(rest, first)

        yield _worst(total(None, "embed", "pos_embed"), at[Point("resid_pre", 0)])
        for i in self.layers:
            terms = total(i, "resid_pre", "attn_out", "mlp_out", "image_out")
            yield _worst(terms, at[Point("resid_post", i)])
        for i, j in pairwise(self.layers):
            yield _worst(at[Point("resid_post", i)], at[Point("resid_pre", j)])

    def _middles(self, at: Sites) -> Iterator[float]:
        if self.anatomy.family.after_mid:
            for i in self.layers:
                terms = at[Point("resid_pre", i)] + at[Point("attn_out", i)]
                yield _worst(terms, at[Point("resid_mid", i)])
        else:
            mlp, turned = Point("mlp_out", 0), Tap(Point("attn_out", 0), lambda x, _: -x)
            yield _worst(self._sites([mlp], [turned])[mlp], at[mlp])

    def _for_each_head(self, x: Float[Tensor, "1 key kv_head d_head"]) -> Tensor:
        return x.repeat_interleave(self.anatomy.n_heads // self.anatomy.n_key_value_heads, 2)

    def _mixes(self, at: Sites) -> Iterator[float]:
        for i in self.layers:
            values = self._for_each_head(at[Point("v", i)])
            z = torch.einsum("bhrk,bkhd->brhd", at[Point("pattern", i)], values)
            yield _worst(z, at[Point("z", i)][:, -_LENGTH:])

    def _scores(self, at: Sites) -> Iterator[float]:
        taps = [Tap(Point("scores", i), lambda _, p: p.form, self.rows) for i in self.layers]
        forms, _ = self.engine.run(self.batch, taps, seen=self.seen)
        for i, tap in enumerate(taps):
            queries, keys = at[Point("rot_q", i)][:, -_LENGTH:], at[Point("rot_k", i)]
            (scale, cap, _), scores = forms[tap], at[tap.point]
            plain = scale * torch.einsum("brhd,bkhd->bhrk", queries, self._for_each_head(keys))
            plain, masked = cap * torch.tanh(plain / cap) if cap else plain, scores.isneginf()
            yield _worst(plain.masked_fill(masked, 0), scores.masked_fill(masked, 0))

    def _negations(self, at: Sites) -> Iterator[float]:
        """Negating one head of q or k, in one row, must change only that of rot_q or rot_k."""
        rows = {"q": self.rows[-1], "k": self.rows[-2]}
        writes = [
            Tap(Point(site, i), lambda x, _: -x, [row], heads=[0])
            for site, row in rows.items()
            for i in self.layers
        ]
        writes += [_holding(at, Point("resid_pre", i)) for i in self.layers]
        rotated = [Point(f"rot_{site}", i) for site in rows for i in self.layers]
        for point, new in self._sites(rotated, writes).items():
            old, row = at[point], rows[point.site[-1]]
            unmoved = torch.equal(new[0, row, 0], old[0, row, 0]) and bool(old[0, row, 0].any())
            new[0, row, 0] = old[0, row, 0]
            yield max(_worst(new, old), float(unmoved))

    def _native(self, x: Tensor) -> Tensor:
        return x[:, -_LENGTH:].to(self.anatomy.device, self.anatomy.dtype)

    def _outputs(self, at: Sites) -> Iterator[float]:
        for i, block in enumerate(self.anatomy.blocks):
            output = block.out(self._native(at[Point("z", i)]).flatten(2))[:, -1:]
            if block.attn_out is not block.attention:
                yield _norm_error(block.attn_out, output[0, 0])
                output = block.attn_out(output)
            added = self.anatomy.family.residual_scale * precise(output).cpu()
            yield _worst(added, at[Point("attn_out", i)][:, -1:])

    def _unembedded(self, at: Sites) -> Iterator[float]:
        stream = self._native(at[Point("resid_post", self.layers[-1])])
        yield _worst(self.anatomy.logits_of(stream).cpu(), at[Point("logits")])
        yield _norm_error(self.anatomy.final_norm, stream[0, -1])

    def _shared(self, at: Sites) -> Iterator[Float[Tensor, "1 row vocab"]]:
        """The last two rows' logits: after a kept prefix, from the last layer on, and padded."""
        run, width = partial(self.engine.run, seen=self.seen), len(self.prompt)
        tap, top = Tap(Point("logits"), columns=[width - 2, width - 1]), self.layers[-1]
        _, past = run(self.batch.cut(width - 2), keep=True)
        yield run(self.batch, [tap], past=past)[0][tap]
        writes = [_holding(at, Point("resid_pre", top))]
        yield run(self.batch, [tap], writes=writes, first_layer=top)[0][tap]
        longer = Prompt(self.prompt.token_ids[-1:] * (width + 3))
        if len(longer) <= self.anatomy.steady_context:
            tap = replace(tap, columns=[width + 1, width + 2])
            yield run(Batch.of(self.prompt, longer), [tap])[0][tap][:1]


def _holding(at: Sites, point: Point) -> Tap:
    return Tap(point, lambda *_: at[point])


def _norm_error(norm: torch.nn.Module, x: Float[Tensor, " d_model"]) -> float:
    """Logit attribution takes each norm for a layer norm or an RMS norm."""
    output, bias = precise(norm(torch.stack([x, 0 * x])[None])[0]).cpu()
    return _worst(effective_norm(norm, x)(x).cpu()[None, None], (output - bias)[None, None])


def _errors(found: Tensor, expected: Tensor) -> Float[Tensor, " row"]:
    if found.shape != expected.shape:
        return torch.ones(1)
    found, expected = (precise(x).cpu().flatten(2) for x in (found, expected))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    return errors.flatten().nan_to_num(torch.inf)


def _worst(found: Tensor, expected: Tensor) -> float:
    return float(_errors(found, expected).max())


def _typical(found: Tensor, expected: Tensor) -> float:
    """In half precision, rounding sends the odd token to another expert."""
    return float(_errors(found, expected[:, -found.shape[1] :]).median())
