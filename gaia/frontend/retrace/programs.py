"""Runs a straight-line sequence of array operations as a cached program, if it is likely to recur."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gaia.dialects.errors import GaiaError
from gaia.frontend.retrace.inference import DeferredOperation, OperandType
from gaia.runtime.eviction import insert_with_eviction

_HOT_CALL_COUNT = 4
"""A segment of host arrays that the first call did not have is compiled once so many calls have had it."""
_MAX_COMPILATIONS_PER_CALL = 16
_MAX_SEGMENTS = 256


class TapeStep(NamedTuple):
    operation: DeferredOperation
    registers: tuple[int, ...]
    """Of its operands. Step n writes register n, and input n is in register -1 - n."""


class Segment(NamedTuple):
    """It is hashable, and so the key of its program."""

    steps: tuple[TapeStep, ...]
    input_types: tuple[OperandType, ...]
    outputs: tuple[int, ...]

    def evaluate(self, *inputs: Any) -> tuple[Any, ...]:
        """On traced inputs, or on real ones."""
        values = [*[None] * len(self.steps), *reversed(inputs)]
        last_uses = {register: index for index, step in enumerate(self.steps) for register in step.registers}
        for index, (operation, registers) in enumerate(self.steps):
            values[index] = operation.apply([values[register] for register in registers])
            for register in registers:
                if last_uses[register] == index and register not in self.outputs:
                    values[register] = None
        return tuple(values[register] for register in self.outputs)

    def as_function(self) -> Callable[..., tuple[Any, ...]]:
        def retraced_segment(*inputs: Any) -> tuple[Any, ...]:
            return self.evaluate(*inputs)

        return retraced_segment


@dataclass
class _CacheEntry:
    program: Callable[..., Any] | None = None
    is_refused: bool = False
    call_count: int = 0
    last_call_index: int = -1


@dataclass
class CallState:
    index: int
    is_first: bool
    """Whether it is the function's first call with arrays of about this size."""
    compilation_count: int = 0


class SegmentCache:
    """The segments of one function."""

    def __init__(self, jit: Callable[..., Any]) -> None:
        self._jit = jit
        self._entries: dict[Segment, _CacheEntry] = {}
        self._lock = threading.Lock()

    def run_compiled(
        self, call: CallState, segment: Segment, inputs: Sequence[Any], is_on_device: bool
    ) -> tuple[Any, ...] | None:
        """None if NumPy should run the segment."""
        with self._lock:
            entry = self._entries.get(segment) or insert_with_eviction(
                self._entries, segment, _CacheEntry(), _MAX_SEGMENTS
            )
            entry.call_count += entry.last_call_index != call.index
            entry.last_call_index = call.index
            is_due = is_on_device or call.is_first or entry.call_count >= _HOT_CALL_COUNT
            if entry.program is None and is_due and call.compilation_count < _MAX_COMPILATIONS_PER_CALL:
                call.compilation_count += 1
                entry.program = self._jit(segment.as_function(), strict=True, dynamic=False)
        if entry.program is None or entry.is_refused:
            return None
        try:
            results: tuple[Any, ...] = entry.program(*inputs)
        except GaiaError:
            entry.is_refused = True
            return None
        return results
