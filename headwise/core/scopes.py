"""Whose calls a `with` block of edits or hooks applies to: those made inside it, and no others.

A block in a plain function belongs to its thread. One in a generator or coroutine belongs to that
frame, and rests while the frame is paused. A context variable could not tell generators apart.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, filterfalse
from types import FrameType
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from headwise.records.errors import HeadwiseError

_T = TypeVar("_T")
_CAN_PAUSE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__", "enter_context")
_UNCLEAR = (
    "so it is unclear whether the block is meant for this call. Use lens.edited(...) instead."
)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_entering(frame: FrameType) -> bool:
    """Part of a context manager's start, and so opening the block for its own caller."""
    return any(each and each.f_code.co_name in _ENTERING for each in (frame, frame.f_back))


class _Scope(Generic[_T]):
    def __init__(self, content: _T, opener: FrameType) -> None:
        self.content, self.used, self.thread = content, False, threading.current_thread()
        self.frame = opener if opener.f_code.co_flags & _CAN_PAUSE else None
        self.older_threads = threading.enumerate()

    def applies(self) -> bool:
        if self.frame:
            return self.frame in _stack(sys._getframe())
        return threading.current_thread() is self.thread

    def require_not_meant(self, *, has_own_frame: bool) -> None:
        """Refuse a call that this block does not apply to, if it may have been meant to."""
        thread = threading.current_thread()
        if self.frame and thread is self.thread and not (self.used or has_own_frame):
            raise HeadwiseError(
                f"{self.frame.f_code.co_name}() is paused inside a block of edits or hooks that it "
                f"has not used, {_UNCLEAR}"
            )
        if self.thread is threading.main_thread() and thread not in self.older_threads:
            raise HeadwiseError(f"This thread began inside a block of edits or hooks, {_UNCLEAR}")


class Scopes(Generic[_T]):
    def __init__(self) -> None:
        # Weakly, so that a block whose exit was itself interrupted still goes away.
        self._open = WeakValueDictionary[int, _Scope[_T]]()
        self._numbers = count()

    @contextmanager
    def opened(self, content: _T) -> Iterator[None]:
        number, scope = (
            next(self._numbers),
            _Scope(content, next(filterfalse(_is_entering, _stack(sys._getframe())))),
        )
        try:
            self._open[number] = scope
            yield
        finally:
            self._open.pop(number, None)

    def current(self) -> list[_T]:
        """The contents of the caller's blocks, outermost first."""
        scopes = [scope for reference in self._open.valuerefs() if (scope := reference())]
        own = [scope for scope in scopes if scope.applies()]
        for scope in scopes:
            if scope in own:
                scope.used = True
            else:
                scope.require_not_meant(has_own_frame=any(each.frame for each in own))
        return [scope.content for scope in own]
