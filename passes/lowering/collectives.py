"""Reductions and scans: by shuffles within a subgroup, and through shared memory beyond it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from math import gcd, prod

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain import tiles
from gaia.dialects.domain.layout import Digit, Layout
from gaia.dialects.elements import I32, Array
from gaia.dialects.index import Access, Index, IndexLike, at_least, linearize
from gaia.dialects.kernel.memory import BarrierOp, PeerOp
from gaia.dialects.kernel.values import ShuffleOp
from gaia.dialects.operation import get_int
from gaia.dialects.scalars import Combiner, Scalar
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.builder import Lane
from gaia.passes.lowering.lanes import scan_lanes
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering

State = list[Scalar]

MAX_PEERS_PER_ROUND = 16
"""The most threads whose values one thread reads in one round through shared memory."""


def make_subgroup_uniform(state: Lowering, index: Index) -> Index:
    """Return `index`, which must be subgroup-uniform, through a shuffle, so that it can use a uniform register."""
    if index.is_constant:
        return index
    return state.builder.make_variable(emit_shuffle(state, "index", state.builder.emit_index(index), 0), index.high + 1)


def emit_shuffle(state: Lowering, mode: str, value: Scalar, lane: IndexLike) -> Scalar:
    word = value if value.dtype.itemsize >= 4 else value.cast(I32)
    op = ShuffleOp.of(to_ssa(word), to_ssa(state.builder.emit_index(lane, I32)), mode=mode)
    return state.builder.wrap_value(state.builder.add_op(op).result).cast(value.dtype)


def can_shuffle(state: Lowering, digit: Digit) -> bool:
    """Return whether the threads along `digit` are a power of two apart, within one subgroup."""
    subgroup_size = state.target.subgroup_size
    return (
        bool(digit.stride)
        and subgroup_size % (digit.stride * digit.size) == 0
        and state.function.thread_count % subgroup_size == 0
    )


def split_into_rounds(state: Lowering, digits: Iterable[Digit]) -> list[Digit]:
    """Return `digits`, least significant first, with thread digits split into parts that one exchange can serve."""
    parts = []
    pending = list(digits)
    while pending:
        digit = pending.pop()
        divisors = [size for size in range(2, digit.size + 1) if digit.size % size == 0] if digit.stride else []
        if (local_size := state.local_thread_count // max(digit.stride, 1)) > 1:
            divisors = [size for size in divisors if size <= local_size]
        by_shuffles = [size for size in divisors if can_shuffle(state, Digit(size, digit.stride))]
        size = max(
            by_shuffles or [size for size in divisors if size <= MAX_PEERS_PER_ROUND] or divisors[:1] or [digit.size]
        )
        upper, lower = digit.split(size)
        parts.append(lower)
        pending += [upper] if upper.size > 1 else []
    return parts


def exchange_through_shared(
    state: Lowering, values: State, register_count: int, digit: Digit, other_digits: Sequence[Digit]
) -> list[State]:
    """Return the `values` of each thread along `digit`. `other_digits` are those that the values also vary with."""
    other_digits = [other for other in other_digits if other.stride < state.local_thread_count]
    builder = state.builder
    sizes = [digit.size, *(other.size for other in other_digits[::-1])]
    coordinates = [other.get_coordinate(state.thread_index) for other in other_digits[::-1]]

    def make_accesses(peer: IndexLike, guards: Sequence[Index] = ()) -> list[Access]:
        return [
            Access.of([linearize([peer, *coordinates, register], [*sizes, register_count])], guards)
            for register in range(register_count)
        ]

    lanes = [[(value, register) for register in range(register_count)] for value in values]
    own_accesses = make_accesses(
        digit.get_coordinate(state.thread_index),
        state.elect_thread([digit, *other_digits, Digit(state.cluster_size, state.local_thread_count)]),
    )
    if digit.stride < state.local_thread_count:
        buffers = state.allocate_scratch(prod(sizes) * register_count, [value.dtype for value in values])
        for buffer, value_lanes in zip(buffers, lanes, strict=True):
            vector_access.emit_stores(builder, buffer, own_accesses, value_lanes)
        state.emit_barrier()
    else:
        buffers = state.allocate_cluster_scratch(prod(sizes) * register_count, [value.dtype for value in values])
        _store_to_cluster(
            state, buffers, make_accesses(digit.get_coordinate(state.thread_index)), lanes, digit, other_digits
        )
    peer_accesses = [access for peer in range(digit.size) for access in make_accesses(peer)]
    loaded = [vector_access.emit_loads(builder, buffer, peer_accesses) for buffer in buffers]
    return [
        [builder.gather_lanes(lanes[peer * register_count : (peer + 1) * register_count]) for lanes in loaded]
        for peer in range(digit.size)
    ]


def _store_to_cluster(
    state: Lowering,
    buffers: Sequence[SSAValue],
    accesses: Sequence[Access],
    lanes: Sequence[Sequence[Lane]],
    digit: Digit,
    other_digits: Sequence[Digit],
) -> None:
    """Store `lanes` to each workgroup along `digit`. Threads that hold the same values divide up the workgroups."""
    builder = state.builder
    covered_threads = max((other.stride * other.size for other in other_digits), default=1)
    replicas = Digit(gcd(state.local_thread_count // covered_threads, digit.size), covered_threads)
    election_guards = state.elect_thread([*other_digits, replicas, Digit(state.cluster_size, state.local_thread_count)])
    with builder.emit_if(builder.emit_predicate(election_guards)):
        for first in range(0, digit.size, replicas.size):
            peer_coordinate = first + replicas.get_coordinate(state.thread_index)
            peer = state.thread_index + (peer_coordinate - digit.get_coordinate(state.thread_index)) * digit.stride
            rank = to_ssa(builder.emit_index(peer // state.local_thread_count, I32))
            for buffer, value_lanes in zip(buffers, lanes, strict=True):
                vector_access.emit_stores(
                    builder, builder.add_op(PeerOp.of(buffer, rank)).result, accesses, value_lanes
                )
    builder.add_op(BarrierOp.of(cluster=True))


def _combine_as_tree(combiner: Combiner, terms: Sequence[State]) -> State:
    half = len(terms) // 2
    if not half:
        return terms[0]
    return combiner.combine_states(_combine_as_tree(combiner, terms[:half]), _combine_as_tree(combiner, terms[half:]))


def _extract_registers(state: Lowering, values: State, registers: Array) -> State:
    return [state.builder.extract_lanes(value, registers.reshape(-1).tolist()) for value in values]


def _get_register_indices(layout: Layout, axis: int) -> Array:
    """Return the register indices in an array of shape [outer axes, `axis`, inner axes]."""
    shape = layout.register_shape
    return np.arange(prod(shape)).reshape(prod(shape[:axis]), shape[axis], -1)


def _get_other_digits(layout: Layout, axis: int) -> list[Digit]:
    return list(layout.replace_axis(axis).thread_digits)


@register_lowering(tiles.ReduceOp)
def lower_reduce(state: Lowering, op: tiles.ReduceOp) -> Sequence[LoweredValue]:
    """Reduce within registers, then by shuffles, then through shared memory. All threads get bit-identical results."""
    builder = state.builder
    combiner = op.scalar_combiner
    layout = op.layout
    axis = get_int(op.axis)
    values = [state.get_full_vector(value) for value in op.state]
    outer_size, length, inner_size = _get_register_indices(layout, axis).shape
    leftovers: list[State] = []
    while length > 1:
        registers = np.arange(outer_size * length * inner_size).reshape(outer_size, length, inner_size)
        half = length // 2
        leftovers += [_extract_registers(state, values, registers[:, -1])] if length % 2 else []
        values = combiner.combine_states(
            *(_extract_registers(state, values, registers[:, start : start + half]) for start in (0, half))
        )
        length = half
    values = _combine_as_tree(combiner, [values, *leftovers])
    parts = split_into_rounds(state, [digit for digit in layout.get_digits(axis) if digit.stride])
    parts.sort(key=lambda digit: (not can_shuffle(state, digit), digit.stride))
    for position, digit in enumerate(parts):
        if can_shuffle(state, digit):
            for bit in range(digit.size.bit_length() - 1):
                values = combiner.combine_states(
                    values, [emit_shuffle(state, "xor", value, digit.stride << bit) for value in values]
                )
        else:
            other_digits = sorted(
                [*_get_other_digits(layout, axis), *parts[position + 1 :]], key=lambda digit: digit.stride
            )
            values = _combine_as_tree(
                combiner, exchange_through_shared(state, values, outer_size * inner_size, digit, other_digits)
            )
    return [builder.broadcast_lanes(value, outer_size * inner_size) for value in values]


@register_lowering(tiles.ScanOp)
def lower_scan(state: Lowering, op: tiles.ScanOp) -> Sequence[LoweredValue]:
    """An up-sweep of totals through the axis's digits, then a down-sweep of each part's exclusive prefix."""
    builder = state.builder
    combiner = op.scalar_combiner
    layout = op.layout
    axis = get_int(op.axis)
    values = [state.get_full_vector(value) for value in op.state]
    if state.function.thread_count == 1 and axis == -1:
        return scan_lanes(builder, combiner, values, layout.shape[-1])
    dtypes = [value.dtype for value in values]
    identity = [
        builder.emit_literal(start, dtype) for start, dtype in zip(combiner.get_identity(dtypes), dtypes, strict=True)
    ]
    outer_size, length, inner_size = _get_register_indices(layout, axis).shape
    parts = split_into_rounds(state, layout.get_digits(axis))
    levels: list[tuple[State, int]] = []
    totals = values
    inclusive = values
    for position, digit in enumerate(parts):
        if digit.stride:
            other_digits = [*_get_other_digits(layout, axis), *(part for part in parts[position + 1 :] if part.stride)]
            count = outer_size * length * inner_size
            exclusive, totals = _scan_threads(state, combiner, totals, identity, count, digit, other_digits)
            levels.append((exclusive, length))
            continue
        registers = np.arange(outer_size * length * inner_size).reshape(
            outer_size, length // digit.size, digit.size, inner_size
        )
        sums = [_extract_registers(state, totals, registers[:, :, 0])]
        for step in range(1, digit.size):
            sums.append(combiner.combine_states(sums[-1], _extract_registers(state, totals, registers[:, :, step])))
        if position == 0:
            inclusive = _interleave_states(state, sums, registers.shape)
        else:
            levels.append((_interleave_states(state, [identity, *sums[:-1]], registers.shape), length))
        totals = sums[-1]
        length = length // digit.size
    levels.insert(0, (inclusive, _get_register_indices(layout, axis).shape[1]))
    result, length = levels.pop()
    for lower_level, lower_length in reversed(levels):
        repeated = (
            np.arange(outer_size * length * inner_size)
            .reshape(outer_size, length, inner_size)
            .repeat(lower_length // length, axis=1)
        )
        result = combiner.combine_states(_extract_registers(state, result, repeated), lower_level)
        length = lower_length
    return [*result, *totals]


def _interleave_states(state: Lowering, steps: Sequence[State], shape: Sequence[int]) -> State:
    """Merge the state of each step of a digit into one, with registers [outer, upper digits, this digit, inner]."""
    outer_size, upper_size, size, inner_size = shape
    order = [
        (step, outer * inner_size + inner)
        for outer, step, inner in product(*map(range, (outer_size * upper_size, size, inner_size)))
    ]
    return [
        state.builder.gather_lanes((steps[step][part], lane) for step, lane in order) for part in range(len(steps[0]))
    ]


def _scan_threads(
    state: Lowering,
    combiner: Combiner,
    values: State,
    identity: State,
    register_count: int,
    digit: Digit,
    other_digits: list[Digit],
) -> tuple[State, State]:
    """Return the exclusive prefix of this thread along `digit`, and the total of all threads along it."""
    coordinate = digit.get_coordinate(state.thread_index)

    def select_from_index(position: int, if_true: State, if_false: State) -> State:
        return [
            state.builder.emit_predicate([at_least(coordinate, position)]).select(x, y)
            for x, y in zip(if_true, if_false, strict=True)
        ]

    if not can_shuffle(state, digit):
        total, *rest = exchange_through_shared(
            state, values, register_count, digit, sorted(other_digits, key=lambda other: other.stride)
        )
        exclusive = identity
        for position, peer in enumerate(rest, 1):
            exclusive = select_from_index(position, total, exclusive)
            total = combiner.combine_states(total, peer)
        return exclusive, total
    for distance in (1 << bit for bit in range(digit.size.bit_length() - 1)):
        shuffled = [emit_shuffle(state, "up", value, distance * digit.stride) for value in values]
        values = select_from_index(distance, combiner.combine_states(shuffled, values), values)
    last_lane = state.thread_index % state.target.subgroup_size + (digit.size - 1 - coordinate) * digit.stride
    exclusive = select_from_index(1, [emit_shuffle(state, "up", value, digit.stride) for value in values], identity)
    return exclusive, [emit_shuffle(state, "index", value, last_lane) for value in values]
