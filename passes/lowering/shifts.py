"""`domain.shift`. Most elements only move between registers; those at a thread's boundary come from another thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.domain import tiles
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.elements import DType, dtype_of
from gaia.dialects.index import Access
from gaia.dialects.operation import get_int, iter_following_ops
from gaia.dialects.rounding import largest_power_of_two_divisor
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.builder import Lane
from gaia.passes.lowering.collectives import can_shuffle, emit_shuffle
from gaia.passes.lowering.state import MAX_SCRATCH_BYTES, Lowering, register_lowering


class ShiftSource(NamedTuple):
    """A register of `tile`, in the thread whose index is this thread's plus `thread_offset`."""

    tile: SSAValue
    register: int
    thread_offset: int


def _compute_sources(op: tiles.ShiftOp) -> list[ShiftSource]:
    shape = layout_of(op.input).register_shape
    axis = get_int(op.axis)
    coordinates = np.indices(shape)
    thread_steps, coordinates[axis] = np.divmod(coordinates[axis] + get_int(op.distance), shape[axis])
    stride = layout_of(op.input).get_digits(axis)[0].stride
    pairs = zip(np.ravel_multi_index(tuple(coordinates), shape).flat, thread_steps.flat, strict=True)
    return [ShiftSource(op.input, int(register), int(step) * stride) for register, step in pairs]


def _needs_shared_memory(state: Lowering, op: tiles.ShiftOp) -> bool:
    digit = layout_of(op.input).get_digits(get_int(op.axis))[0]
    return bool(digit.stride) and not can_shuffle(state, digit)


def _collect_batch(state: Lowering, first: tiles.ShiftOp) -> list[tiles.ShiftOp]:
    """Return `first` and the shifts that can share its shuffles or its barriers."""
    if _needs_shared_memory(state, first):
        following = [
            op for op in iter_following_ops(first) if isinstance(op, tiles.ShiftOp) and op not in state.lowered_ops
        ]
        return [first, *(op for op in following if op.input in state.value_map and _needs_shared_memory(state, op))]
    siblings = [use.operation for use in first.input.uses if use.operation.parent is first.parent]
    shifts = [op for op in siblings if isinstance(op, tiles.ShiftOp) and op.result not in state.value_map]
    return [first, *(op for op in shifts if op is not first and not _needs_shared_memory(state, op))]


def _fetch_by_shuffles(state: Lowering, sources: Sequence[ShiftSource]) -> dict[ShiftSource, Lane]:
    fetched: dict[ShiftSource, Lane] = {}
    for source in sources:
        value = state.builder.extract_lanes(state.get_vector(source.tile), [source.register])
        lane = (state.thread_index + source.thread_offset) % state.target.subgroup_size
        fetched[source] = emit_shuffle(state, "index", value, lane), 0
    return fetched


def _fetch_through_shared(state: Lowering, sources: Sequence[ShiftSource], dtype: DType) -> dict[ShiftSource, Lane]:
    """Return the lane of each of `sources`. Adjacent threads store adjacent vectors, which avoids bank conflicts."""
    thread_count = state.function.thread_count
    exported = list(dict.fromkeys(source[:2] for source in sources))
    run_lengths = [prod(layout_of(source.tile).register_shape[-1:]) for source in sources]
    width = min(
        16 // dtype.itemsize,
        *map(largest_power_of_two_divisor, run_lengths),
        largest_power_of_two_divisor(len(exported)),
    )
    (buffer,) = state.allocate_scratch(len(exported) * thread_count, [dtype])

    def make_access(index: int, thread_offset: int) -> Access:
        thread = (state.thread_index + thread_offset) % thread_count
        return Access.of([(index // width * thread_count + thread) * width + index % width])

    lanes = [(state.get_vector(tile), register) for tile, register in exported]
    vector_access.emit_stores(state.builder, buffer, [make_access(index, 0) for index in range(len(exported))], lanes)
    state.emit_barrier()
    accesses = [make_access(exported.index(source[:2]), source.thread_offset) for source in sources]
    return dict(zip(sources, vector_access.emit_loads(state.builder, buffer, accesses), strict=True))


@register_lowering(tiles.ShiftOp)
def lower_shift(state: Lowering, op: tiles.ShiftOp) -> None:
    sources = {shift: _compute_sources(shift) for shift in _collect_batch(state, op)}
    by_dtype: dict[DType, list[ShiftSource]] = defaultdict(list)
    for source in dict.fromkeys(
        source for shift_sources in sources.values() for source in shift_sources if source.thread_offset
    ):
        by_dtype[dtype_of(source.tile)].append(source)
    fetched: dict[ShiftSource, Lane] = {}
    for dtype, remote_sources in by_dtype.items():
        if not _needs_shared_memory(state, op):
            fetched |= _fetch_by_shuffles(state, remote_sources)
            continue
        capacity = min(MAX_SCRATCH_BYTES, state.target.shared_bytes)
        batch_size = max(capacity // (state.function.thread_count * dtype.itemsize), 1)
        for first in range(0, len(remote_sources), batch_size):
            fetched |= _fetch_through_shared(state, remote_sources[first : first + batch_size], dtype)
    for shift, shift_sources in sources.items():
        value = state.get_vector(shift.input)
        state.value_map[shift.result] = state.builder.gather_lanes(
            fetched.get(source, (value, source.register)) for source in shift_sources
        )
    state.lowered_ops.update(list(sources)[1:])
