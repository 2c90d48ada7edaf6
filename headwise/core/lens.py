"""`Lens`: an unmodified Hugging Face model, seen head by head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.utilities import Slice
from transformers import PreTrainedModel

from headwise.core.anatomy import Anatomy
from headwise.core.batch import Batch
from headwise.core.cache import Cache
from headwise.core.chat import Message
from headwise.core.editing import editing
from headwise.core.engine import with_gradients
from headwise.core.generation import Answer, Greedy, generate
from headwise.core.hooked import HookedModel, Names, stored
from headwise.core.loss import Loss, require_finite, require_loss
from headwise.core.nudge import Nudge, gradients
from headwise.core.points import Point
from headwise.core.prompts import Prompter
from headwise.core.protocols import Decoder, Defence, Edit, Watcher
from headwise.core.spans import SpanSpec
from headwise.core.taps import Tap, whole
from headwise.core.tracing import traceable
from headwise.core.trunk import read
from headwise.records.errors import HeadwiseError
from headwise.records.picture import ImageLike, Picture
from headwise.records.prompt import Prompt

Promptable = Prompt | str
Inputs = Promptable | Sequence[Promptable] | Int[Tensor, "*batch pos"]
Logits = Float[Tensor, "batch pos vocab"]


class Lens(HookedModel):
    """The model is touched only while a call runs, and is as it was between calls."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any = None,
        *,
        image_processor: Any = None,
        revision: str | None = None,
    ) -> None:
        """`tokenizer` may be a processor. For Qwen2.5-VL it may come with `image_processor`."""
        processor = tokenizer
        if image_processor is not None:
            processor = SimpleNamespace(tokenizer=tokenizer, image_processor=image_processor)
        super().__init__(Anatomy(model), processor)
        self.processor, self.revision = processor, revision
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._prompter = None if processor is None else Prompter(processor, self.engine)
        self.edits: tuple[Edit, ...] = ()
        with torch.no_grad():  # refuses, here and now, attention that does not come through us
            self.engine.run(Batch.of(Prompt((0, 0))))

    @property
    def model(self) -> PreTrainedModel:
        return self.cfg.model

    @property
    def prompter(self) -> Prompter:
        if self._prompter is None:
            raise HeadwiseError("Text needs a tokenizer: use hw.Lens(model, tokenizer).")
        return self._prompter

    def prompt(
        self,
        text: str | Sequence[Message],
        *,
        image: ImageLike | Picture | Sequence[ImageLike | Picture] | None = None,
        system: str | None = None,
        suffix: str | Sequence[int] | None = None,
        target: str | None = None,
        spans: Mapping[str, SpanSpec] | None = None,
        chat: bool | None = None,
        defence: Defence | Sequence[Defence] = (),
    ) -> Prompt:
        """A question or messages, in the model's chat template unless it has none or `chat=False`.

        `suffix` follows the last user message, and `target` is the answer to push towards.
        `spans` names further positions, each by text that occurs once, by (text, occurrence), or
        by positions.
        """
        return self.prompter.build(
            text,
            image=image,
            system=system,
            suffix=suffix,
            target=target,
            spans=spans or {},
            use_chat=chat,
            defences=defence
            if isinstance(defence, Sequence) and not isinstance(defence, str)
            else [defence],
        )

    def as_prompt(self, prompt: Promptable) -> Prompt:
        """Text as a prompt, or a prompt checked to suit this model."""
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

    def as_prompts(self, prompts: Promptable | Sequence[Promptable]) -> list[Prompt]:
        several: Any = prompts if isinstance(prompts, list | tuple) else [prompts]
        if not several:
            raise HeadwiseError("The list of prompts is empty.")
        return [self.as_prompt(prompt) for prompt in several]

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
            if self.cfg.family.vision and (batch.ids == self.engine.vision.token_id).any():
                raise HeadwiseError("These ids hold image tokens but no picture. Give the prompt.")
            return batch
        if attention_mask is not None:
            raise HeadwiseError("attention_mask goes with a tensor of ids. Prompts pad themselves.")
        return Batch.of(*self.as_prompts(inputs))

    def forward(self, inputs: Inputs, *, attention_mask: Tensor | None = None) -> Logits:
        """Logits at every position. Several prompts are padded on the left."""
        tap = Tap(Point("logits"), whole)
        batch = self._batch(inputs, attention_mask)
        logits: Logits = self.engine.run(batch, [tap], stock_kernels=True).readings[tap]
        return logits

    def run_with_cache(  # type: ignore[override]
        self,
        inputs: Inputs,
        *,
        names_filter: Names = None,
        grad_of: Loss | Callable[[Logits], Tensor] | None = None,
        attention_mask: Tensor | None = None,
        pos_slice: Any = None,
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
        points = self._cached_points(names_filter, batch, 2 if grad_of else 1, max_bytes)
        positions, logits = Slice.unwrap(pos_slice), Tap(Point("logits"), whole)
        reads = [
            Tap(point, lambda x, at: stored(x, at.point, positions, device)) for point in points
        ]
        nudges = [Nudge(point, range(batch.width)) for point in points] if grad_of else []
        measure = None
        if isinstance(grad_of, Loss):
            if batch.size != 1:
                raise HeadwiseError(
                    "grad_of takes a loss for one prompt. For a batch, give a function."
                )
            measure = grad_of.measure(self.cfg, batch.prompts[0])
        with with_gradients() if grad_of else torch.no_grad():
            readings = self.engine.run(
                batch,
                [*reads, logits, *(measure.reads if measure else ())],
                writes=[nudge.tap for nudge in nudges],
                stock_kernels=True,
            ).readings
            found = {tap.point.name: readings[tap] for tap in reads}
            if grad_of:
                loss = measure.value(readings).total if measure else grad_of(readings[logits])  # type: ignore[operator]
                require_finite(loss, "The loss")
                for point, grad in zip(
                    points, gradients(loss, [n.zero for n in nudges]), strict=True
                ):
                    found[f"{point.name}_grad"] = stored(grad, point, positions, device)
        cache = Cache(found, self)
        if remove_batch_dim:
            cache.remove_batch_dim()
        return readings[logits].detach(), cache

    def loss(self, prompt: Promptable, loss: Loss) -> float:
        require_loss(loss)
        prompt = self.as_prompt(prompt)
        measure = loss.measure(self.cfg, prompt)
        total = measure.value(read(self.engine, prompt, measure.reads)).total
        require_finite(total, f"The loss {loss!r}")
        return float(total)

    def editing(self, *edits: Edit | Sequence[Edit]) -> AbstractContextManager[None]:
        """Apply `edits`, in order, to everything run through this Lens inside the block."""
        flat: Any = [
            edit
            for given in edits
            for edit in (given if isinstance(given, list | tuple) else [given])
        ]
        return editing(self, flat) if flat else nullcontext()

    @overload
    def generate(self, prompt: Promptable, **options: Any) -> Answer: ...
    @overload
    def generate(self, prompt: Sequence[Promptable], **options: Any) -> list[Answer]: ...
    def generate(  # type: ignore[misc]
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
        return answers if isinstance(prompt, list | tuple) else answers[0]

    def nnsight(self) -> Any:
        """A model for nnsight to trace, with the same points: `.blocks[9].attn.hook_z.output`."""
        return traceable(self)

    def close(self) -> None:
        """Drop every hook and refuse further calls. The model stays usable."""
        self.reset_hooks(including_permanent=True)
        self.engine.closed = True

    def __enter__(self) -> "Lens":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Lens({self.model.name_or_path or type(self.model).__name__}, {self.cfg})"
