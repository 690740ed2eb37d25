"""Creates and releases driver objects without invalidating a stream capture, on this thread or on another.

A finalizer can run on any thread, in the middle of the user's capture, so it makes no driver call. Nothing here
synchronizes the context: that invalidates every capture in it, and the driver cannot report whether there is one.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Permit this thread the calls that a capture in global mode prohibits, such as allocating and unloading."""
    status, previous_mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        if not status:
            cu.cuThreadExchangeStreamCaptureMode(previous_mode)


class ReleaseQueue:
    """Handles of one kind whose owners have been collected. Flushing it at each creation bounds its length."""

    def __init__(self, release: Callable[[Any], object]) -> None:
        self._release = release
        self._pending: deque[tuple[Any, Any]] = deque()

    def register_handle(self, owner: object, handle: Any) -> None:
        """Queue `handle`, which belongs to the current context, when `owner` is collected."""
        weakref.finalize(owner, self._pending.append, (cu.cuCtxGetCurrent()[1], handle)).atexit = False

    def flush(self) -> None:
        with relax_capture_mode(), suppress(IndexError):  # Other threads may be emptying the queue too.
            while True:
                context, handle = self._pending.popleft()
                if not cu.cuCtxPushCurrent(context)[0]:
                    self._release(handle)
                    cu.cuCtxPopCurrent()
