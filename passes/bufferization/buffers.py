"""Buffers, their live intervals, and their offsets in one arena."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import Block, SSAValue

from gaia.dialects.elements import bytes_of
from gaia.dialects.rounding import round_up

ARENA_ALIGNMENT = 512
"""In bytes. It matches a GPU allocator's alignment, so no two buffers share a cache line."""

_INFINITY = 1 << 62


@dataclass(eq=False)
class PlannedBuffer:
    """Memory that holds one live tensor at a time."""

    value: SSAValue
    definition_time: int
    is_writable: bool = True
    owner_block: Block | None = None
    """The block that allocated this scratch buffer, while it can still be coalesced or assigned to the arena."""
    aliases: tuple[PlannedBuffer, ...] = ()
    """For a loop result: the buffers that it may alias, depending on the trip count."""
    overwritable_inputs: frozenset[PlannedBuffer] = frozenset()
    """The inputs that the kernel which first writes this buffer may overwrite in place."""
    live_start: int = _INFINITY
    live_end: int = -1

    def collect_aliases(self) -> set[PlannedBuffer]:
        """Return this buffer and the transitive closure of its aliases."""
        aliases = {self}
        pending = [self]
        while pending:
            unvisited = set(pending.pop().aliases) - aliases
            aliases |= unvisited
            pending += unvisited
        return aliases

    def can_reuse(self, other: PlannedBuffer) -> bool:
        """Return whether `other` has the same type and is dead when this buffer is first written."""
        is_dead = other.live_end < self.live_start or (
            other.live_end == self.live_start and other in self.overwritable_inputs
        )
        return is_dead and other.value.type == self.value.type

    def coalesce_with(self, other: PlannedBuffer) -> None:
        """Replace this buffer by `other`, and extend the live interval of `other` to cover both."""
        self.value.replace_all_uses_with(other.value)
        self.value = other.value
        self.owner_block = None
        other.live_start = min(other.live_start, self.live_start)
        other.live_end = max(other.live_end, self.live_end)


@dataclass
class LivenessTracker:
    """Computes live intervals. Time counts the ops of the host function in program order."""

    current_time: int = 0
    _used_in_loops: list[set[PlannedBuffer]] = field(default_factory=list)

    def record_use(self, buffers: Iterable[PlannedBuffer]) -> None:
        """Advance the time by one op, which reads or writes `buffers`."""
        self.current_time += 1
        used = set().union(*(buffer.collect_aliases() for buffer in buffers))
        for buffer in used:
            buffer.live_start = min(buffer.live_start, self.current_time)
            buffer.live_end = self.current_time
        if self._used_in_loops:
            self._used_in_loops[-1] |= used

    @contextmanager
    def enter_loop(self) -> Iterator[None]:
        """Keep each buffer that is defined before the loop and used inside it live throughout the loop."""
        self.current_time += 1
        start = self.current_time
        self._used_in_loops.append(set())
        yield
        outer_buffers = [buffer for buffer in self._used_in_loops.pop() if buffer.definition_time < start]
        for buffer in outer_buffers:
            buffer.live_start = min(buffer.live_start, start)
        self.record_use(outer_buffers)


def assign_arena_offsets(buffers: Iterable[PlannedBuffer]) -> tuple[dict[PlannedBuffer, int], int]:
    """Return each buffer's byte offset, the lowest that is free throughout its live interval, and the arena's size.

    Buffers are assigned in order of decreasing size, since small ones can fill the gaps that large ones leave.
    """
    sizes = {buffer: round_up(bytes_of(buffer.value), ARENA_ALIGNMENT) for buffer in buffers}
    offsets = dict.fromkeys(sorted(sizes, key=lambda buffer: (buffer.live_start, -sizes[buffer])), 0)
    assignments = np.zeros((4, len(sizes)), np.int64)
    for count, buffer in enumerate(sorted(offsets, key=lambda buffer: -sizes[buffer])):
        live_starts, live_ends, starts, stops = assignments[:, :count]
        interferes = (live_starts <= buffer.live_end) & (live_ends >= buffer.live_start)
        # Between the n-th stop and the next start in sorted order, equally many buffers have started and stopped.
        gap_starts = np.append(0, np.sort(stops[interferes]))
        gap_stops = np.append(np.sort(starts[interferes]), _INFINITY)
        offset = offsets[buffer] = int(gap_starts[np.argmax(gap_stops - gap_starts >= sizes[buffer])])
        assignments[:, count] = buffer.live_start, buffer.live_end, offset, offset + sizes[buffer]
    return offsets, int(assignments[3].max(initial=0))
