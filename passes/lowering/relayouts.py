"""`domain.relayout`: by warp shuffles where they suffice, and otherwise through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.domain import tiles
from gaia.dialects.domain.layout import Digit, Layout, layout_of
from gaia.dialects.index import ZERO, Access, Index, at_least, linearize
from gaia.dialects.scalars import Scalar
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.collectives import can_shuffle, emit_shuffle, split_into_rounds
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering


@register_lowering(tiles.RelayoutOp)
def lower_relayout(state: Lowering, op: tiles.RelayoutOp) -> Sequence[LoweredValue]:
    value = state.get_full_vector(op.input)
    source = layout_of(op.input)
    result = layout_of(op.result)
    exchanges = plan_register_exchanges(state, source, result)
    if exchanges:
        return [_relayout_by_shuffles(state, value, *exchanges)]
    return [_relayout_through_shared(state, value, source, result)]


def _compute_register_coordinates(layout: Layout, thread: Index) -> list[tuple[Index, ...]]:
    """Return the coordinates in the tile of each register of `thread`."""
    return list(product(*(layout.compute_coordinates(axis, thread) for axis in range(len(layout.axes)))))


def stage_in_shared(state: Lowering, value: Scalar, layout: Layout, shape: Sequence[int]) -> SSAValue:
    """Store the tile `value` to a row-major shared buffer of `shape` that every thread can read, and return it."""
    (buffer,) = state.allocate_scratch(prod(shape), [value.dtype])
    election_guards = state.elect_thread(layout.thread_digits)
    accesses = [
        Access.of([linearize(coordinates, shape)], election_guards)
        for coordinates in _compute_register_coordinates(layout, state.thread_index)
    ]
    vector_access.emit_stores(state.builder, buffer, accesses, [(value, register) for register in range(len(accesses))])
    state.emit_barrier()
    return buffer


def _relayout_through_shared(state: Lowering, value: Scalar, source: Layout, result: Layout) -> Scalar:
    # An odd pitch spreads the elements of a column over all banks.
    shape = (*source.shape[:-1], source.shape[-1] | (len(source.shape) > 1))
    accesses = [
        Access.of([linearize(coordinates, shape)])
        for coordinates in _compute_register_coordinates(result, state.thread_index)
    ]
    buffer = stage_in_shared(state, value, source, shape)
    return state.builder.gather_lanes(vector_access.emit_loads(state.builder, buffer, accesses))


def _compute_thread_strides(state: Lowering, layout: Layout) -> dict[Digit, int]:
    """Return the stride in the flat tile of each digit of the thread index. Lane digits are split into bits."""
    strides = {}
    stride = 1
    for digit in split_into_rounds(state, [digit for axis in layout.axes for digit in axis]):
        bits = [Digit(2, digit.stride << bit) for bit in range(digit.size.bit_length() - 1)]
        for part in bits if can_shuffle(state, digit) else [digit]:
            strides.update({part: stride} if part.stride else {})
            stride *= part.size
    return strides


RegisterExchange = tuple[Digit, list[int], list[int]]
"""A bit of the lane index, and the registers whose index has the exchanged bit clear, and those that have it set."""


def plan_register_exchanges(
    state: Lowering, source: Layout, result: Layout
) -> tuple[list[RegisterExchange], list[int]] | None:
    """Return the exchanges and the final register order, or None unless swapping lane and register bits suffices."""
    source_strides = _compute_thread_strides(state, source)
    result_strides = _compute_thread_strides(state, result)
    offsets, result_offsets = (
        [linearize(coordinates, source.shape).offset for coordinates in _compute_register_coordinates(layout, ZERO)]
        for layout in (source, result)
    )
    if source_strides.keys() != result_strides.keys():
        return None
    exchanges = []
    pending = [bit for bit in source_strides if source_strides[bit] != result_strides[bit]]
    while pending:
        # The stride that one bit needs may reach the registers only through another bit's exchange.
        for bit in pending:
            lower = [offset for offset in offsets if offset // result_strides[bit] % 2 == 0]
            upper = [offset + result_strides[bit] for offset in lower]
            if can_shuffle(state, bit) and sorted(offsets) == sorted([*lower, *upper]):
                break
        else:
            return None
        registers = {offset: index for index, offset in enumerate(offsets)}
        exchanges.append((bit, [registers[offset] for offset in lower], [registers[offset] for offset in upper]))
        offsets = [*lower, *(offset + source_strides[bit] for offset in lower)]
        pending.remove(bit)
    if sorted(offsets) != sorted(result_offsets):
        return None
    return exchanges, [offsets.index(offset) for offset in result_offsets]


def _relayout_by_shuffles(
    state: Lowering, value: Scalar, exchanges: Sequence[RegisterExchange], order: Sequence[int]
) -> Scalar:
    builder = state.builder
    for bit, low_registers, high_registers in exchanges:
        is_upper = builder.emit_predicate([at_least(bit.get_coordinate(state.thread_index), 1)])
        low = builder.extract_lanes(value, low_registers)
        high = builder.extract_lanes(value, high_registers)
        received = emit_shuffle(state, "xor", is_upper.select(low, high), bit.stride)
        halves = is_upper.select(received, low), is_upper.select(high, received)
        value = builder.gather_lanes((half, lane) for half in halves for lane in range(len(low_registers)))
    return builder.extract_lanes(value, order)
