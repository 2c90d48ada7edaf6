"""The attention backend that headwise registers with transformers, selected only during a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import RLock
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from headwise.core.anatomy import Anatomy

_NAME = "headwise"


class Attender(Protocol):
    def mask(self, **request: Any) -> Tensor | None: ...

    def attend(self, module: nn.Module, *tensors: Any, **options: Any) -> Tensor: ...


_active: ContextVar[Attender | None] = ContextVar("headwise_pass", default=None)
active = _active.get
# Two models can share one config object, and the selection is written there.
_one_pass_at_a_time = RLock()


@contextmanager
def attending(attender: Attender | None) -> Iterator[None]:
    token = _active.set(attender)
    try:
        yield
    finally:
        _active.reset(token)


@contextmanager
def selected(anatomy: Anatomy, attender: Attender) -> Iterator[None]:
    """Route the text decoder's attention to `attender`."""
    with _one_pass_at_a_time, attending(attender):
        config = anatomy.config
        # The public setter would also switch sub-models, such as a vision tower.
        before = config._attn_implementation_internal
        try:
            config._attn_implementation_internal = _NAME
            with without_dropout(anatomy):
                yield
        finally:
            config._attn_implementation_internal = before


@contextmanager
def without_dropout(anatomy: Anatomy) -> Iterator[None]:
    training = [module for module in anatomy.modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


# With no pass active, the caller is a model that a user's hook runs: it gets stock attention.
def _attention(module: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
    if attender := active():
        return attender.attend(module, *tensors, **options), None
    return sdpa_attention_forward(module, *tensors, **options)


def _mask(**request: Any) -> Tensor | None:
    return attender.mask(**request) if (attender := active()) else sdpa_mask(**request)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)  # without this, transformers builds no mask at all
