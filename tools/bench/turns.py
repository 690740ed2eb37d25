"""Times a call, and times several implementations that share a CPU's cores."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

Timer = Callable[[], float]

SPIN_WAIT_SECONDS = 0.15
"""BLAS and OpenMP threads spin-wait after a call, which would slow the next timer."""


def measure_microseconds(call: Callable[[], Any], wait: Callable[[Any], object], batch_seconds: float = 0.01) -> float:
    """The median of five batches of queued calls, after a warm-up."""
    wait(call())
    start = time.perf_counter()
    wait(call())
    count, batches = min(max(int(batch_seconds / (time.perf_counter() - start)), 2), 2000), []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        wait(call())
        batches.append((time.perf_counter() - start) / count * 1e6)
    return statistics.median(batches)


def time_interleaved(timers: Sequence[Timer], rounds: int = 6, gaia_count: int = 1) -> list[float]:
    """Returns the minimum time of each timer. Timers are interleaved, so that transient load affects all equally.

    The first `gaia_count` are Gaia's. After two rounds, a peer is skipped if another takes less than half its time.
    """
    min_times = [inf] * len(timers)
    for round_index in range(rounds):
        for index, timer in enumerate(timers):
            if round_index < 2 or index < gaia_count or min_times[index] <= 2 * min(min_times[gaia_count:]):
                time.sleep(SPIN_WAIT_SECONDS)
                min_times[index] = min(min_times[index], timer())
    return min_times
