"""A pool for large results on a CPU. The OS zeroes each new page, which takes longer than most kernels do."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from gaia.dialects.elements import Array, DType, Shape

MIN_POOLED_BYTES = 128 << 10
"""`malloc` already reuses the pages of smaller arrays."""

MAX_IDLE_BYTES = 512 << 20
"""The most unused memory that the pool retains."""


class HostAllocation(NamedTuple):
    memory: Array
    buffer: cl.Buffer


def allocate_pages(nbytes: int) -> Array:
    """Return `nbytes` page-aligned bytes. NumPy requests huge pages where they fit."""
    padded = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    return padded[-padded.ctypes.data % mmap.PAGESIZE :][:nbytes]


class HostMemoryPool:
    """An allocation is reused only after its array, and every view of that array, has been collected.

    That can happen in any thread and at any time, so each change to the idle allocations is one atomic operation.
    """

    def __init__(self, wrap_host_array: Callable[[Array], cl.Buffer]) -> None:
        self._wrap_host_array = wrap_host_array
        self._idle_allocations: dict[int, HostAllocation] = {}

    def allocate_array(self, shape: Shape, dtype: DType, nbytes: int) -> tuple[Array, cl.Buffer]:
        idle = reversed(self._idle_allocations.copy().items())
        matching_keys = (key for key, candidate in idle if candidate.memory.size == nbytes)
        if (allocation := self._idle_allocations.pop(next(matching_keys, 0), None)) is None:
            allocation = HostAllocation(memory := allocate_pages(nbytes), self._wrap_host_array(memory))
        # NumPy makes each view refer to the first array over a foreign buffer, so this one outlives them all.
        base = np.frombuffer(allocation.memory.data, np.uint8)
        weakref.finalize(base, self._return_allocation, allocation).atexit = False
        return np.ndarray(shape, dtype, base), allocation.buffer

    def _return_allocation(self, allocation: HostAllocation) -> None:
        if allocation.memory.size <= MAX_IDLE_BYTES:
            self._idle_allocations[id(allocation)] = allocation
        idle_bytes = 0
        for key, idle in reversed(self._idle_allocations.copy().items()):
            if (idle_bytes := idle_bytes + idle.memory.size) > MAX_IDLE_BYTES:
                self._idle_allocations.pop(key, None)

    def free_idle(self) -> None:
        self._idle_allocations.clear()
