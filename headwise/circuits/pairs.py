"""Clean and corrupt prompts, checked to line up, and the passes over a batch of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from jaxtyping import Float
from torch import Tensor, nn

from headwise.circuits.graph import STREAMS, Graph, Outlet
from headwise.core.lens import Lens, Prompts
from headwise.core.model.weights import Stream
from headwise.core.passes.losses import Loss
from headwise.core.passes.memory import PassSize, require_room, room_for_results
from headwise.core.passes.reading import Reading
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Place, Tap
from headwise.interventions.metrics import Metric, Scorer
from headwise.interventions.replacing import require_as_many
from headwise.probes.batching import in_batches, padded
from headwise.probes.wiring import Wiring, input_norms
from headwise.records.errors import HeadwiseError, for_each_prompt
from headwise.records.prompt import Prompt, Spans, Where

_T = TypeVar("_T")
Feed = Callable[[Outlet, Stream], Stream]
"""From the stream at an outlet to what is read there."""

# An edit anywhere else would act on many edges at once.
_EDITABLE = {"embed", "pos_embed", "rot_q", "scores", "pattern", "z", "mlp_out"}
_UNREADABLE = {"embed", "pos_embed", "image_out", "k", "v", "rot_k"}


class Pairs:
    """The metric always takes its answers from the clean prompt."""

    def __init__(
        self,
        lens: Lens,
        clean: Prompts,
        corrupt: Prompts,
        metric: Metric,
        rows: Where,
        max_bytes: int | None,
    ) -> None:
        self.lens, self.graph, self.clean = lens, Graph(lens.cfg), lens.as_prompts(clean)
        require_as_many(self.clean, others := lens.as_prompts(corrupt))
        self.corrupt = for_each_prompt(self._lined_up, zip(self.clean, others, strict=True))
        self.scorer = Scorer(lens, self.clean, metric, rows)
        self.taps = (
            metric.measure(lens.cfg, self.clean[0]).reads if isinstance(metric, Loss) else ()
        )
        self._require_plain()
        self._most_tokens = self._room(max_bytes)
        layer = 16 * lens.cfg.d_model * lens.cfg.n_heads * lens.cfg.d_head
        kept = max(1, room_for_results(lens.cfg.device) // (4 * layer))
        self.wiring = lru_cache(kept)(partial(Wiring.of, lens))

    def _lined_up(self, pair: tuple[Prompt, Prompt]) -> Prompt:
        """The corrupt question, followed by the clean prompt's target."""
        clean, corrupt = pair[0], pair[1].without_target()
        if (start := clean.answer_start) != len(corrupt):
            raise HeadwiseError(
                f"The pair does not line up: before any target, {clean.question[:40]!r} has "
                f"{start} tokens and {corrupt.question[:40]!r} has {len(corrupt)}."
            )
        ours, theirs = clean.spans.as_lists(), corrupt.spans.as_lists()
        for name in ("image", "suffix"):
            if name in ours and name in theirs and ours[name] != theirs[name]:
                raise HeadwiseError(f"The pair does not line up: its {name} lies in two places.")
        vision = self.lens.cfg.family.vision
        if vision and vision.deep and clean.pictures != corrupt.pictures:
            raise HeadwiseError("This model feeds its picture to later layers too, by no edge.")
        return replace(
            corrupt,
            token_ids=corrupt.token_ids + clean.token_ids[start:],
            tokens=corrupt.tokens + clean.tokens[start:],
            spans=Spans(theirs | {name: ours[name] for name in ours.keys() & {"target"}}),
            target=clean.target,
        )

    def _require_plain(self) -> None:
        if self.lens.raw_hooks:
            raise HeadwiseError(
                "Circuits cannot follow a raw hook. Use an edit of z or of pattern."
            )
        if edited := self.lens.stem().edited_sites - _EDITABLE:
            raise HeadwiseError(
                f"Circuits cannot follow an edit at {min(edited)!r}. Edit z instead."
            )
        if read := {tap.point.site for tap in self.taps} & _UNREADABLE:
            raise HeadwiseError(
                f"A circuit's metric cannot read {min(read)!r}, which no node owns."
            )
        pairs = zip(self.clean, self.corrupt, strict=True)
        if all(
            (a.token_ids, a.pictures, a.offsets) == (b.token_ids, b.pictures, b.offsets)
            for a, b in pairs
        ):
            raise HeadwiseError("Each corrupt prompt is the same as its clean one.")

    def _room(self, max_bytes: int | None) -> int:
        """How many tokens a batch may have."""
        anatomy, longest, graph = self.lens.cfg, max(map(len, self.clean)), self.graph
        vectors = len(graph.sources) + 12 * anatomy.n_heads + 12 * anatomy.n_layers
        tracked = PassSize(1, longest, longest, 1, (), keeps=True, tracked=True).needs(anatomy)
        pair, scores = 4 * vectors * anatomy.d_model * longest + tracked, 24 * graph.exists.size
        advice = (
            f"That is for {int(graph.exists.sum()):,} edges and one pair of {longest:,} tokens. "
            "Use shorter prompts, or fewer tiles."
        )
        require_room(pair + scores, anatomy.device, advice, max_bytes)
        return longest * (((max_bytes or room_for_results(anatomy.device)) - scores) // pair)

    def batches(
        self, work: Callable[["PairBatch"], _T], progress: bool
    ) -> Iterator[tuple[list[int], _T]]:
        options: dict[str, Any] = {"progress": progress, "most_tokens": self._most_tokens}
        return in_batches(self.lens, self.clean, lambda at: work(PairBatch(self, at)), **options)


class PairBatch:
    """The corrupt run, and passes from the first column where the clean one departs from it."""

    def __init__(self, pairs: Pairs, indices: list[int]) -> None:
        self.lens, self.graph, self.wiring = pairs.lens, pairs.graph, pairs.wiring
        input_norms(self.lens, 0)  # which takes a pass, and cannot within an ungrouped one
        self._batch, other = (
            padded(self.lens, [side[i] for i in indices]) for side in (pairs.clean, pairs.corrupt)
        )
        self._metric, stem = pairs.scorer.of_batch(indices), self.lens.stem(ungrouped=True)
        start, layers = (
            stem.departure(self._batch, other, self._metric.reads),
            range(self.graph.n_layers),
        )
        points = {Point(site, i) for site in ("resid_pre", "z", "mlp_out") for i in layers}
        points |= {self.graph.end().point, *(self.graph.mlp(i).point for i in layers)}
        points |= {tap.point for tap in self._metric.reads if tap.point.site in STREAMS}
        taps = [Tap(point, columns=range(start, other.width)) for point in points]
        readings, self._stem = stem.grown(other, taps, start)
        self.corrupt: dict[Point, Tensor] = {tap.point: readings[tap] for tap in taps}

    def run(
        self, feed: Feed, taps: Sequence[Tap], writes: Sequence[Tap], *, tracked: bool = False
    ) -> tuple[Float[Tensor, " batch"], Reading]:
        """The metric of a pass over the clean prompts, in which `feed` serves every outlet."""
        graph, anatomy, streams = self.graph, self.lens.cfg, dict[Point, Tensor]()
        before = {anatomy.final_norm: partial(feed, graph.end())}
        around, noted = {}, []

        def renormed(outlet: Outlet, norm: nn.Module, x: Tensor, _: Tensor) -> Tensor:
            shape = self.corrupt[outlet.point].shape  # OPT's MLP works on one flat list of tokens
            return norm.forward(feed(outlet, x.view(shape)).view_as(x))

        def beside(outlet: Outlet, norm: nn.Module | None, _: Tensor) -> Tensor:
            x = feed(outlet, streams[outlet.point])
            return norm.forward(x) if norm else x

        def outlet_for(tap: Tap, x: Tensor, place: Place) -> Any:
            return tap.read(feed(graph.end(tap.point), x), place)

        for layer, block in enumerate(anatomy.blocks):
            outlet = graph.mlp(layer)
            if block.after_mid:
                around[block.after_mid] = partial(renormed, outlet, block.after_mid)
            elif block.mlp:  # whose norm may be attention's too
                noted.append(
                    Tap(outlet.point, lambda x, at: streams.update({at.point: x}), grad=False)
                )
                before[block.mlp] = partial(beside, outlet, input_norms(self.lens, layer)[1])
        measured = {
            tap: Tap(tap.point, partial(outlet_for, tap), grad=False)
            if tap.point.site in STREAMS
            else replace(tap, grad=False)
            for tap in self._metric.reads
        }
        reading = self._stem.read(
            self._batch,
            [*taps, *noted, *measured.values()],
            keep_graph=tracked,
            writes=writes,
            before=before,
            around=around,
        )
        return self._metric.value(
            {tap: reading[own] for tap, own in measured.items()}
        ).total, reading
