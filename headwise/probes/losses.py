"""The paper's two losses, and a loss made from any function of the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwise.core.anatomy import Anatomy
from headwise.core.loss import Loss, Measure, Value
from headwise.core.points import Point
from headwise.core.taps import Place, Readings, Tap, precise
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
class LogitLoss(Loss):
    """A function from logits [batch, row, vocab] on `rows` to one value for each batch row."""

    fn: Callable[[RowLogits], Float[Tensor, " batch"]]
    rows: Where = "output"

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        def apply(logits: RowLogits, _: Place) -> Float[Tensor, " batch"]:
            return one_per_row(self.fn(precise(logits)), logits, "A LogitLoss's function")

        tap = Tap(Point("logits"), apply, prompt.positions(self.rows))
        return Measure([tap], lambda readings: Value(readings[tap]))

    def __repr__(self) -> str:
        return f"LogitLoss({name_of(self.fn)}, rows={self.rows!r})"


def one_per_row(values: object, logits: RowLogits, source: str) -> Float[Tensor, " batch"]:
    if not isinstance(values, Tensor) or values.shape != logits.shape[:1]:
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise HeadwiseError(
            f"{source} must return a tensor of shape [{len(logits)}], one value for each row of "
            f"its logits {list(logits.shape)}, and returned {got}."
        )
    return values


@dataclass(frozen=True)
class AttentionLoss(Loss):
    """Eq. 9, averaged over `heads`: over the output rows, −log A[i,t] + lam·Σ log A[i,j], j ≠ t.

    `on` is t. With `lam` above 1 / (visible keys − 1) the loss has no lower bound, and rewards
    concentration on any key.
    """

    on: Where = DEFAULT_ON
    lam: float = 0.0
    heads: Heads | None = None

    def __post_init__(self) -> None:
        require_number("lam", self.lam)
        if self.heads is not None:
            object.__setattr__(self, "heads", as_heads(self.heads))

    def measure(self, anatomy: Anatomy, prompt: Prompt) -> Measure:
        keys, layers = prompt.positions(self.on), anatomy.heads_by_layer(self.heads)
        n_heads, rows = sum(map(len, layers.values())), prompt.output_rows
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
                    f"No output row of the chosen heads can see {self.on!r}: it comes after them, "
                    "or lies outside their window."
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
