"""Bounds the work that a host loop queues ahead of the device, since an interrupt cannot cancel queued work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

WINDOW_SECONDS = 0.05
"""The device time between two fences. At most two windows are queued."""

_MAX_GROWTH = 64
"""The largest ratio of a window's length to the previous one's, since a few iterations give a poor estimate."""

type InsertFence = Callable[[Any], Callable[[], object] | None]
"""Takes a queue. Returns a function that waits for the work now in it, or None if the queue cannot be waited for."""


class LoopThrottle:
    """One loop of a launcher. It keeps its estimate between calls, so a loop that proved short never waits again."""

    def __init__(self, insert_fence: InsertFence) -> None:
        self._insert_fence = insert_fence
        self._window_length = 1

    def iterate(self, counters: range, queue: Any) -> Iterable[int]:
        return self._iterate_windows(counters, queue) if counters[2 * self._window_length :] else counters

    def _iterate_windows(self, counters: range, queue: Any) -> Iterator[int]:
        start_time = perf_counter()
        queued_count = 0
        previous_fence = None
        while True:
            window = counters[queued_count : queued_count + self._window_length]
            yield from window
            if not counters[queued_count + len(window) :]:
                return
            fence = self._insert_fence(queue)
            if previous_fence is not None:
                previous_fence()
                rate = queued_count / (perf_counter() - start_time)
                self._window_length = min(int(rate * WINDOW_SECONDS) + 1, _MAX_GROWTH * self._window_length)
            previous_fence = fence
            queued_count += len(window)
