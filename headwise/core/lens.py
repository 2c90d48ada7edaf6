"""`Lens`: an unmodified Hugging Face model, seen head by head."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import date
from functools import lru_cache, partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Literal, Self, TypeVar, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.utilities import SliceInput

from headwise.core.adapters.activation_cache import Cache
from headwise.core.adapters.nnsight import traceable
from headwise.core.adapters.transformer_lens import HookedModel, Names, sliced_columns, stored
from headwise.core.batch import Batch
from headwise.core.editing import BoundEdit, Edit
from headwise.core.generation.answers import Answer, generate
from headwise.core.generation.captured import Watcher
from headwise.core.generation.decoders import Decoder, Greedy
from headwise.core.model.families import Family
from headwise.core.model.vision.base import Features, PictureInputs, Seen, Vision, required
from headwise.core.model.wrappers import unwrapped
from headwise.core.passes.borrowing import Around, Loan, borrow
from headwise.core.passes.branches import Branches
from headwise.core.passes.engine import Engine
from headwise.core.passes.gradients import with_gradients
from headwise.core.passes.losses import Loss, Measure, Value, require_loss
from headwise.core.passes.memory import Chunks
from headwise.core.passes.prefix_cache import NO_CACHE, PrefixCache
from headwise.core.passes.reading import Reading, TapRunner, take_reading
from headwise.core.passes.self_test import Invariant, SelfTest, proven_anatomy, stock_logits
from headwise.core.passes.sites import Point
from headwise.core.passes.stem import Stem
from headwise.core.passes.taps import Readings, Tap, require_taps
from headwise.core.prompting.builder import Prompter
from headwise.core.prompting.chat import Images, Message
from headwise.core.prompting.defence import Defence
from headwise.core.prompting.given_ids import is_dataset, is_ids, members
from headwise.core.prompting.spans import SpanSpec
from headwise.core.prompting.special_tokens import SpecialReading
from headwise.core.scopes import Scopes
from headwise.records.arguments import as_list
from headwise.records.errors import HeadwiseError, for_each_prompt
from headwise.records.picture import Picture
from headwise.records.prompt import Prompt

_T = TypeVar("_T")
Promptable = Prompt | str
Prompts = Promptable | Iterable[Promptable] | Int[Tensor, "*prompt pos"]
Inputs = Promptable | Sequence[Promptable] | Int[Tensor, "*batch pos"]
Logits = Float[Tensor, "batch pos vocab"]
Edits = Edit | Sequence[Edit]


class Lens(HookedModel):
    """The model is touched only while a call runs, and is as it was between calls.

    `edited`, `using` and `pinned` give views: cheap Lenses that share the model and its raw hooks.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        *,
        image_processor: Any = None,
        revision: str | None = None,
        family: Family | None = None,
    ) -> None:
        """`tokenizer` may be a processor. Or it may come with `image_processor`.

        `model` may have adapters, or be compiled. `family` says where the modules are, in a model
        that fits no known layout.
        """
        processor = tokenizer
        if image_processor is not None:
            processor = SimpleNamespace(tokenizer=tokenizer, image_processor=image_processor)
        super().__init__(anatomy := proven_anatomy(model := unwrapped(model), family))
        self.processor, self.revision = processor, revision
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._vision = anatomy.family.vision(model, processor) if anatomy.family.vision else None
        self._prompter = None if processor is None else Prompter(processor, anatomy, self._vision)
        self.chunks = Chunks(anatomy)
        self.span = "suffix"
        """Where the attack that this view was made for makes its changes."""
        self._cache = NO_CACHE
        self._remembered: Callable[[Picture], Features] | None = None
        self._edits: tuple[BoundEdit, ...] = ()
        self._edit_blocks = Scopes[list[BoundEdit]]()
        self._closed = (threading.Event(),)  # one for each Lens from the first to this view

    def _engine(self) -> Engine:
        if any(closed.is_set() for closed in self._closed):
            raise HeadwiseError(
                "This Lens is closed. Make a new one with hw.Lens(model, tokenizer)."
            )
        taps = tuple(tap for edit in self._bound_edits() for tap in edit.taps)
        return Engine(self.cfg, self._vision, taps, self.raw_hooks, self._remembered)

    @property
    def vision(self) -> Vision:
        return required(self._vision, self.model)

    @property
    def prompter(self) -> Prompter:
        if self._prompter is None:
            raise HeadwiseError("Text needs a tokenizer: use hw.Lens(model, tokenizer).")
        return self._prompter

    def prompt(
        self,
        text: str | Sequence[Message],
        *,
        image: Images = None,
        system: str | None = None,
        suffix: str | Sequence[int] | None = None,
        target: str | None = None,
        against: str | None = None,
        spans: Mapping[str, SpanSpec] | None = None,
        chat: bool | None = None,
        defence: Defence | Sequence[Defence] = (),
        special_tokens: SpecialReading | None = None,
    ) -> Prompt:
        """A question or messages, in the model's chat template unless it has none or `chat=False`.

        `suffix` follows the last user message, and `target` is the answer to push towards.
        `against` is a wrong answer, which `probes.LogitDiff` and the read-outs compare it with.
        `spans` names further positions, each by text that occurs once, by (text, occurrence), or
        by positions. A last message of the assistant's is an answer to go on with. A control token
        in a message is refused, unless `special_tokens` says to read it as "control" or "text".
        """
        build = partial(
            self.prompter.build,
            text,
            image=image,
            system=system,
            suffix=suffix,
            use_chat=chat,
            defences=as_list(defence),
            special_tokens=special_tokens,
        )
        prompt = build(target=target, spans=spans or {})
        return prompt if against is None else prompt.compared_with(build(target=against, spans={}))

    def as_prompt(self, prompt: Promptable) -> Prompt:
        """Text or ids as a prompt, or a prompt checked to suit this model."""
        if is_ids(prompt):
            ids = tuple(self._batch(torch.as_tensor(prompt), None).ids[0].tolist())
            return Prompt(ids, self._prompter.vocabulary.labels(ids) if self._prompter else ())
        if isinstance(prompt, str):
            return self.prompt(prompt)
        if not isinstance(prompt, Prompt):
            raise HeadwiseError(
                f"Expected text or a lens.prompt(...), not {type(prompt).__name__}."
            )
        if prompt.vocabulary is not None:
            self.prompter.require_ours(prompt)
        self._require_readable(prompt.ids)
        if any(offset.values.shape[1] != self.cfg.d_model for offset in prompt.offsets):
            raise HeadwiseError("This prompt's embedding offset is from a model of another width.")
        return prompt

    def as_prompts(self, prompts: Prompts) -> list[Prompt]:
        """One prompt or a dataset: texts, prompts, rows of ids, or a tokenizer's output."""
        if not is_dataset(prompts):
            return [self.as_prompt(prompts)]  # type: ignore[arg-type]
        if not (found := for_each_prompt(self.as_prompt, members(prompts, self.tokenizer))):
            raise HeadwiseError("The list of prompts is empty.")
        return found

    def _require_readable(self, ids: Int[Tensor, "*batch pos"]) -> None:
        self.cfg.require_fits(ids.shape[-1])
        if len(wrong := ids[(ids < 0) | (ids >= self.cfg.d_vocab)]):
            raise HeadwiseError(
                f"There is no token id {int(wrong[0])}: the model has {self.cfg.d_vocab:,} tokens."
            )

    def _batch(self, inputs: Inputs, attention_mask: Tensor | None) -> Batch:
        if isinstance(inputs, Tensor):
            batch = Batch.of_ids(inputs, attention_mask)
            self._require_readable(batch.ids)
            if self.cfg.family.vision and (batch.ids == self.vision.token_id).any():
                raise HeadwiseError("These ids hold image tokens but no picture. Give the prompt.")
            return batch
        if attention_mask is not None:
            raise HeadwiseError("attention_mask goes with a tensor of ids. Prompts pad themselves.")
        return Batch.of(*self.as_prompts(inputs))

    def forward(self, inputs: Inputs, *, attention_mask: Tensor | None = None) -> Logits:
        """Logits at every position. Several prompts are padded on the left."""
        tap = Tap(Point("logits"))
        batch = self._batch(inputs, attention_mask)
        logits: Logits = self._engine().run(batch, [tap], stock_kernels=True)[0][tap]
        return logits

    def run_with_cache(  # type: ignore[override]
        self,
        inputs: Inputs,
        *,
        names_filter: Names = None,
        grad_of: Loss | Callable[[Logits], Tensor] | None = None,
        attention_mask: Tensor | None = None,
        pos_slice: SliceInput = None,
        remove_batch_dim: bool = False,
        device: str | torch.device | None = None,
        max_bytes: int | None = None,
    ) -> tuple[Logits, Cache]:
        """Logits and the activations that `names_filter` names, all without a graph.

        With `grad_of`, a loss or a function of the logits, gradients are kept as `<name>_grad`.
        """
        batch = self._batch(inputs, attention_mask)
        if remove_batch_dim and batch.size != 1:
            raise HeadwiseError(f"remove_batch_dim needs a batch of 1, not {batch.size}.")
        columns, order = sliced_columns(pos_slice, batch.width)
        sizes = len(columns) if columns else batch.width, 2 if grad_of else 1
        points = self._cached_points(names_filter, batch, *sizes, max_bytes)
        taps = [Tap(p, lambda x, at: stored(x, at.point, order, device), columns) for p in points]
        logits = Tap(Point("logits"), grad=False)
        if isinstance(grad_of, Loss) and batch.size != 1:
            raise HeadwiseError(
                "grad_of takes a loss for one prompt. For a batch, give a function."
            )
        loss = grad_of if isinstance(grad_of, Loss | None) else _of_logits(grad_of, logits)
        engine = self._engine()

        def run(reads: Sequence[Tap], zeros: Sequence[Tap]) -> tuple[Readings, PrefixCache]:
            return engine.run(batch, reads, writes=zeros, stock_kernels=True)[0], NO_CACHE

        reading = take_reading(run, self.cfg, batch.prompts[0], [*taps, logits], loss, False)
        found = {tap.point.name: reading[tap] for tap in taps}
        for tap in taps if loss else ():
            found[f"{tap.point.name}_grad"] = stored(reading.grad[tap], tap.point, order, device)
        cache = Cache(found, self)
        if remove_batch_dim:
            cache.remove_batch_dim()
        return reading[logits], cache

    @overload
    def read(
        self,
        prompts: Promptable,
        taps: Tap | Loss | Sequence[Tap | Loss],
        *,
        grad_of: Loss | Measure | None = ...,
        fresh: bool = ...,
        keep_graph: bool | Literal["once"] = ...,
        pictures: Seen | None = ...,
        around: Mapping[nn.Module, Around] | None = ...,
        writes: Sequence[Tap] = ...,
    ) -> Reading: ...
    @overload
    def read(
        self,
        prompts: list[Prompt],
        taps: Tap | Loss | Sequence[Tap | Loss],
        *,
        grad_of: Loss | Measure | None = ...,
        fresh: bool = ...,
        keep_graph: bool | Literal["once"] = ...,
        pictures: Seen | None = ...,
        around: Mapping[nn.Module, Around] | None = ...,
        writes: Sequence[Tap] = ...,
    ) -> list[Reading]: ...
    def read(
        self,
        prompts: Promptable | Sequence[Promptable],
        taps: Tap | Loss | Sequence[Tap | Loss],
        *,
        grad_of: Loss | Measure | None = None,
        fresh: bool = False,
        keep_graph: bool | Literal["once"] = False,
        pictures: Seen | None = None,
        around: Mapping[nn.Module, Around] | None = None,
        writes: Sequence[Tap] = (),
    ) -> Reading | list[Reading]:
        """Run a prompt, or each of a list, and keep what `taps` read. Losses may be among them.

        `grad_of` adds that loss's gradient at each tap. `fresh` shares nothing with earlier passes,
        and makes a new `reading.cache`. `keep_graph` leaves results attached, for first and second
        derivatives of any function of them; "once" is for the first alone, and is leaner.
        `pictures` stand in for the tower's embeddings.
        `writes` are taps that change this pass alone, and `around` maps a module to a function
        from its input and output to the output to use.
        """
        engine, found = self._engine(), []
        for prompt in self.as_prompts(prompts):
            changes = pictures or {}, around or {}, writes
            run = TapRunner(engine, self._cache, prompt, fresh, keep_graph is True, *changes)
            found.append(
                take_reading(run, engine.anatomy, prompt, as_list(taps), grad_of, bool(keep_graph))
            )
        return found if is_dataset(prompts) else found[0]

    def stem(self, *, ungrouped: bool = False) -> Stem:
        """For passes over whole batches, which may share their first columns."""
        return Stem(self._engine(), ungrouped)

    def loss(self, prompt: Promptable, loss: Loss) -> float:
        require_loss(loss)
        return float(self.read(self.as_prompt(prompt), loss)[loss].total)

    def score(
        self, prompt: Prompt, variants: Int[Tensor, "variant pos"], loss: Loss
    ) -> Float[Tensor, " variant"]:
        """The loss of other ids in the layout of `prompt`, each computed from where it differs."""
        measure = loss.measure(self.cfg, prompt)
        return self._cache.score(self._engine(), self.chunks, prompt, variants, measure)

    def branches(self, prompt: Prompt, taps: Sequence[Tap]) -> Branches:
        """The prompt's pass, from which variants can begin at any layer. Sweeps stand on it."""
        require_taps(self.cfg, taps)
        return Branches(self._engine(), self.chunks, prompt, taps)

    def features(
        self, picture: Picture, inputs: PictureInputs | None = None, *, unfused: bool = False
    ) -> Features:
        """A picture's embeddings. `inputs` stand in for the image processor's output.

        `unfused` allows a second derivative, or one in forward mode.
        """
        return self._engine().features(picture, inputs, unfused=unfused)

    def _bound_edits(self) -> tuple[BoundEdit, ...]:
        return (*self._edits, *chain(*self._edit_blocks.current()))

    @property
    def edits(self) -> tuple[Edit, ...]:
        """Those that a call made here and now would run under."""
        return tuple(bound.edit for bound in self._bound_edits())

    def _bound(self, edits: Sequence[Edits]) -> list[BoundEdit]:
        with with_gradients(torch.is_grad_enabled()):
            return [BoundEdit(edit, self) for given in edits for edit in as_list(given)]

    def _view(self, **changes: object) -> Self:
        view = copy.copy(self)
        vars(view).update(changes, _closed=(*self._closed, threading.Event()))
        return view

    def edited(self, *edits: Edits) -> Self:
        """A view with the edits that are on now, and then these. This Lens is unchanged."""
        bound = (*self._bound_edits(), *self._bound(edits))
        return self._view(_edits=bound, _edit_blocks=Scopes[list[BoundEdit]]())

    def unedited(self) -> Self:
        """A view with no edits. Raw hooks stay, since every view shares them."""
        return self._view(_edits=(), _edit_blocks=Scopes[list[BoundEdit]]())

    @contextmanager
    def editing(self, *edits: Edits) -> Iterator[Self]:
        """Apply `edits`, in order, to the calls on this Lens that are made inside the block."""
        bound = self._bound(edits)
        with self._edit_blocks.opened(bound) if bound else nullcontext():
            yield self
        for edit in bound:
            edit.require_fired()

    def using(self, cache: PrefixCache, *, span: str | None = None) -> Self:
        """A view whose `read` and `score` start from a reading's cache, as far as it holds."""
        return self._view(_cache=cache, span=span or self.span)

    def in_chunks(self, tokens: int) -> Self:
        """A view whose passes over variants take this many tokens, or fewer if they must."""
        return self._view(chunks=Chunks(self.cfg, tokens))

    def pinned(self, day: date, chunk_tokens: int) -> Self:
        """A view for long work on a model that stays as it is.

        Its template writes `day`, its chunks start at one size, and it remembers two pictures.
        """
        return self._view(
            _prompter=self._prompter and self._prompter.on_day(day),
            chunks=Chunks(self.cfg, chunk_tokens),
            _remembered=lru_cache(2)(self.features),
        )

    @overload
    def generate(  # type: ignore[overload-overlap]  # text is a sequence too
        self,
        prompt: Promptable,
        *,
        max_new_tokens: int = ...,
        decoding: Decoder | None = ...,
        capture: Watcher | None = ...,
    ) -> Answer: ...
    @overload
    def generate(
        self,
        prompt: Sequence[Promptable],
        *,
        max_new_tokens: int = ...,
        decoding: Decoder | None = ...,
        capture: Watcher | None = ...,
    ) -> list[Answer]: ...
    def generate(
        self,
        prompt: Promptable | Sequence[Promptable],
        *,
        max_new_tokens: int = 32,
        decoding: Decoder | None = None,
        capture: Watcher | None = None,
    ) -> Answer | list[Answer]:
        """The model's answer to a prompt, without its target, or to each of several.

        Greedy unless `decoding` says otherwise; the checkpoint's generation settings give only the
        stop tokens. `capture=probes.Capture(...)` fills `answer.captured`.
        """
        prompts = self.as_prompts(prompt)
        answers = generate(self, prompts, max_new_tokens, decoding or Greedy(), capture)
        return answers if is_dataset(prompt) else answers[0]

    def self_test(self, prompt: Promptable) -> list[Invariant]:
        """Whether each site is what its name says, on this prompt. `headwise check` shows them."""
        with with_gradients(False):
            return list(SelfTest(self._engine(), self.as_prompt(prompt)).invariants())

    def stock_logits(self, prompt: Promptable) -> Float[Tensor, "pos vocab"]:
        """From the model called as transformers documents it, with no edit or hook of this Lens."""
        return stock_logits(self._engine(), self.as_prompt(prompt))

    def with_model(self, work: Callable[[], _T], *, frozen: bool = False) -> _T:
        """For `work` that calls the model or its modules itself: locked, and with dropout off.

        `frozen` allows the faster kernels, through which no gradient reaches the weights.
        """

        def lent(loan: Loan) -> _T:
            if frozen:
                loan.use_faster_kernels()
            return work()

        return borrow(self.cfg, lent)

    def nnsight(self) -> Any:
        """A model for nnsight to trace, with the same points: `.blocks[9].attn.hook_z.output`."""
        return traceable(self)

    def close(self) -> None:
        """Refuse further calls, here and in views of this Lens. The first Lens drops its hooks."""
        if len(self._closed) == 1:
            self.reset_hooks(including_permanent=True)
        self._closed[-1].set()

    def __enter__(self) -> "Lens":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        edits = "".join(f", {bound.edit!r}" for bound in self._edits)
        return f"Lens({self.model.name_or_path or type(self.model).__name__}, {self.cfg}{edits})"


def _of_logits(fn: Callable[[Logits], Tensor], logits: Tap) -> Measure:
    return Measure([], lambda readings: Value(fn(readings[logits])))
