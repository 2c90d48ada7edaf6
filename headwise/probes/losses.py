"""The paper's two losses, and losses made from any function of the activations."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from headwise.core.model.anatomy import Anatomy
from headwise.core.passes.losses import Loss, Measure, Value, one_per_sequence
from headwise.core.passes.sites import SITES, Point
from headwise.core.passes.taps import Place, Readings, Tap, precise
from headwise.probes.selection import Layers, Selection
from headwise.records.errors import HeadwiseError, name_of, require_number
from headwise.records.head import Heads, as_heads
from headwise.records.prompt import Prompt, Where

RowLogits = Float[Tensor, "batch row vocab"]
LogWeights = Float[Tensor, "*heads row key"]
DEFAULT_ON = ("suffix", -1)


def target_ids(prompt: Prompt) -> Int[Tensor, " row"]:
    if "target" not in prompt.spans:
        raise HeadwiseError("This prompt has no target. Give one: lens.prompt(..., target=...).")
    return prompt.ids[prompt.spans["target"]]


@dataclass(frozen=True)
class TargetLoss(Loss):
    """Eq. 3: the sum over the output rows of −log p(target token)."""

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        targets = target_ids(prompt).tolist()

        def surprise(logits: RowLogits, _: Place) -> Float[Tensor, " batch"]:
            index = torch.tensor(targets, device=logits.device).expand(len(logits), -1)[..., None]
            return -precise(logits).log_softmax(-1).gather(-1, index).sum((1, 2))

        tap = Tap(Point("logits"), surprise, prompt.output_rows)
        return Measure([tap], lambda readings: Value(readings[tap], {"nll": readings[tap]}))


@dataclass(frozen=True)
class ActivationLoss(Loss):
    """A function from a site's activations [batch, row, ...] on `rows` to [batch].

    It is summed over `layers`, or over the layers of `heads`, and then gets only those heads.
    """

    site: str
    fn: Callable[[Float[Tensor, "batch row *rest"]], Float[Tensor, " batch"]]
    _: KW_ONLY
    layers: Layers | None = None
    heads: Heads | None = None
    rows: Where = "output"

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        selection = Selection.of(anatomy, self.site, self.heads, self.layers)
        site = SITES[self.site]
        if self.heads is not None and site.head_axis is None:
            raise HeadwiseError(f"The site {self.site!r} has no heads. Choose layers= instead.")

        def apply(x: Tensor, _: Place) -> Float[Tensor, " batch"]:
            x = precise(x).movedim(site.axis("row"), 1)
            if "key" in site.axes:  # a pass may end before keys that no row could see anyway
                masked = -torch.inf if self.site == "scores" else 0.0
                x = nn.functional.pad(x, (0, len(prompt) - x.shape[-1]), value=masked)
            return one_per_sequence(self.fn(x), x, f"The loss's function {name_of(self.fn)}")

        def value(readings: Readings) -> Value:
            return Value(torch.stack([readings[tap].to(anatomy.device) for tap in taps]).sum(0))

        taps = selection.taps(apply, prompt.positions(self.rows))
        return Measure(taps, value)

    def __repr__(self) -> str:
        limits = {"layers": self.layers, "heads": self.heads, "rows": self.rows}
        shown = ", ".join(f"{name}={x!r}" for name, x in limits.items() if x is not None)
        return f"ActivationLoss({self.site!r}, {name_of(self.fn)}, {shown})"


@dataclass(frozen=True)
class LogitLoss(Loss):
    """A function from logits [batch, row, vocab] on `rows` to [batch]."""

    fn: Callable[[RowLogits], Float[Tensor, " batch"]]
    rows: Where = "output"

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        return ActivationLoss("logits", self.fn, rows=self.rows).measure(anatomy, prompt)

    def __repr__(self) -> str:
        return f"LogitLoss({name_of(self.fn)}, rows={self.rows!r})"


@dataclass(frozen=True)
class AttentionLoss(Loss):
    """Eq. 9, averaged over `heads`: over `rows`, −log A[i,t] + lam·Σ log A[i,j], j ≠ t.

    `on` is t. With `lam` above 1 / (visible keys − 1) the loss has no lower bound, and rewards
    concentration on any key.
    """

    on: Where = DEFAULT_ON
    lam: float = 0.0
    heads: Heads | None = None
    rows: Where = "output"

    def __post_init__(self) -> None:
        require_number("lam", self.lam)
        if self.heads is not None:
            object.__setattr__(self, "heads", as_heads(self.heads))

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        keys, layers = prompt.positions(self.on), anatomy.heads_by_layer(self.heads)
        n_heads, rows = sum(map(len, layers.values())), prompt.positions(self.rows)
        taps = [
            Tap(Point("log_pattern", layer), partial(_head_terms, keys, heads), rows)
            for layer, heads in layers.items()
        ]

        def value(readings: Readings) -> Value:
            found = torch.stack([readings[tap].to(anatomy.device) for tap in taps], 2)
            table = found.new_zeros(*found.shape[:2], anatomy.n_layers, anatomy.n_heads)
            table[:, :, list(layers)] = found
            focus, rest, dropped = table[0] / n_heads, table[1] / n_heads, table[2].sum((1, 2))
            if focus.isposinf().any():
                raise HeadwiseError(
                    f"An edit or hook leaves a head no attention on {self.on!r}, so the attention "
                    "loss is infinite. Leave such heads out of it with heads=."
                )
            if (dropped == n_heads * len(rows)).any():
                raise HeadwiseError(
                    f"No {self.rows} row of the chosen heads can see {self.on!r}: it comes after "
                    "them, or lies outside their window."
                )
            by_head = focus + self.lam * rest if self.lam else focus
            terms = {"focus": focus.sum((1, 2)), "rest": rest.sum((1, 2)), "dropped_rows": dropped}
            return Value(by_head.sum((1, 2)), terms, by_head)

        return Measure(taps, value)


def split_attention(
    log_weights: LogWeights, keys: Sequence[int]
) -> tuple[Float[Tensor, "*heads row"], LogWeights, Bool[Tensor, "*heads row"]]:
    """The log of the weight on `keys`, the other keys' logs, and the rows that cannot see `keys`.

    The first is meaningless in those rows, and is kept finite there for its gradient's sake.
    """
    # A pass may have ended before the last of the keys, which no row could see anyway.
    present = [key for key in keys if key < log_weights.shape[-1]]
    index = torch.tensor(present, dtype=torch.long, device=log_weights.device)
    on = log_weights.index_select(-1, index)
    blind = on.isneginf().all(-1)
    log_on = on.masked_fill(blind[..., None], 0).logsumexp(-1)
    return log_on, log_weights.index_fill(-1, index, -torch.inf), blind


def _head_terms(
    keys: Sequence[int], heads: list[int], log_weights: LogWeights, place: Place
) -> Float[Tensor, "3 batch head"]:
    """Each head's two terms and its count of dropped rows; zeros for heads not chosen."""
    all_heads = len(heads) == log_weights.shape[1]
    log_on, others, blind = split_attention(
        log_weights if all_heads else log_weights[:, heads], keys
    )
    rest = others.masked_fill(others.isneginf(), 0).sum(-1)
    assert place.visible is not None
    # Only the model's mask excuses a row. Otherwise blocking t would lower the loss.
    allowed = place.visible[..., [key for key in keys if key < log_weights.shape[-1]]].any(-1)
    focus = -log_on.masked_fill(blind, 0).masked_fill(blind & allowed, -torch.inf)
    terms = torch.stack([focus, rest.masked_fill(blind, 0), blind]).sum(-1)
    if all_heads:
        return terms
    index = torch.tensor(heads, device=terms.device)
    return terms.new_zeros(3, *log_weights.shape[:2]).index_copy(2, index, terms)
