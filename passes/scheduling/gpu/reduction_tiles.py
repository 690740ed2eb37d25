"""Chooses the layout of a reduction: adjacent threads run along the reduction or the parallel axes, as memory does."""

from __future__ import annotations

from itertools import product

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import dtype_of
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, largest_power_of_two_divisor, next_power_of_two, round_up
from gaia.dialects.target import WARP_SIZE, Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis
from gaia.passes.analysis.reduction_passes import plan_reduction_passes
from gaia.passes.scheduling.gpu.reduction import ReductionConfig

RESIDENT_BYTES_PER_THREAD = 128
"""The most bytes of a row that one thread keeps in registers."""

PREFETCH_DISTANCE_BYTES = 3 << 20
"""How far ahead a cluster prefetches. Much further, and the cache lines are evicted before they are used."""

MAX_ACCUMULATOR_WORDS = 64
"""The 32-bit registers that a thread has for partial results."""

_MAX_LIVE_ADDRESSES = 8
"""The most addresses that a thread can keep in registers from its loads to its stores."""

SATURATION_THREADS = 512
"""The threads per SM that saturate memory bandwidth."""

_UNROLL_BUDGET_INSTRUCTIONS = 4096
"""A thread holds fewer elements if the unrolled body would be longer than this."""

_MAX_CLUSTER_WORKGROUP_THREADS = 512
"""The most threads of each workgroup of a cluster."""

_MIN_BATCHED_LOADS = 8
"""From this many scalar loads per thread, a kernel gets an occupancy hint."""

_BATCHED_LOAD_THREADS_PER_SM = 1024
"""That occupancy hint."""

_COLUMN_SCAN_WORKGROUPS_PER_SM = 0.7, 4
"""The range in which the layout of a column scan beats the general one."""

_MIN_COLUMN_SCAN_TILES = 4
"""The fewest tiles along the scanned axis for that layout."""

_MAX_LIGHT_BODY_INSTRUCTIONS = 32
"""A body this short needs few registers, so more threads fit on an SM."""


def get_max_resident_length(target: Target) -> int:
    """Return about the most f32 elements that a workgroup or a cluster can hold in registers."""
    cluster_threads = _MAX_CLUSTER_WORKGROUP_THREADS * target.max_cluster_size * (target.max_cluster_size > 1)
    return max(target.max_threads, cluster_threads) * RESIDENT_BYTES_PER_THREAD // 4


def choose_reduction_config(accesses: AccessAnalysis, target: Target) -> ReductionConfig:
    node = accesses.node
    primary_access = accesses.find_primary_access(
        [access for access in accesses.dominant_accesses if not access.strides.keys().isdisjoint(node.reduction_axes)]
    )
    has_scan = node.has_op(fused.PrefixOp)
    parallel_axes = tuple(
        accesses.sort_by_stride(
            node.parallel_axes, primary_access if primary_access and primary_access.fastest_axis else None
        )
    )
    reduction_axes = tuple(
        node.reduction_axes if has_scan else accesses.sort_by_stride(node.reduction_axes, primary_access)
    )
    is_column_reduction = primary_access is not None and primary_access.fastest_axis in parallel_axes
    vector_width = _choose_vector_width(accesses, target, parallel_axes if is_column_reduction else reduction_axes)
    choose_layout = _choose_column_layout if is_column_reduction else _choose_row_layout
    _, length, max_elements = _compute_sizes(accesses)
    if has_scan and is_column_reduction and (scan_layout := _choose_column_scan_layout(accesses, target, vector_width)):
        return ReductionConfig(
            parallel_axes, reduction_axes, *scan_layout, occupancy=SATURATION_THREADS // scan_layout[0]
        )
    thread_count, layout = choose_layout(accesses, target, vector_width, max_elements)
    if (1, *layout.shape)[-1] < length:
        passes = plan_reduction_passes(accesses)
        if len(passes) > 1 and (
            cluster_config := _choose_cluster_config(
                accesses, target, vector_width, is_column_reduction, parallel_axes, reduction_axes
            )
        ):
            return cluster_config
        # In a loop, each element of the tile has its own partial results.
        state_words = max(
            (sum(map(_count_state_words, reduction_pass.accumulates)) for reduction_pass in passes), default=0
        )
        if state_words * layout.register_count > MAX_ACCUMULATOR_WORDS:
            thread_count, layout = choose_layout(
                accesses, target, vector_width, max(MAX_ACCUMULATOR_WORDS // state_words, 1)
            )
    # With no occupancy hint, the compiler saves registers by delaying each small load until its use.
    has_small_loads = (
        vector_width == 1 and layout.register_count >= _MIN_BATCHED_LOADS and (1, *layout.shape)[-1] < length
    )
    return ReductionConfig(
        parallel_axes,
        reduction_axes,
        thread_count,
        layout,
        occupancy=max(_BATCHED_LOAD_THREADS_PER_SM // thread_count, 1) if has_small_loads else None,
    )


def _count_state_words(op: fused.AccumulateOp) -> int:
    return sum(max(dtype_of(value).itemsize // 4, 1) for value in op.state)


def _choose_column_scan_layout(
    accesses: AccessAnalysis, target: Target, vector_width: int
) -> tuple[int, Layout] | None:
    """Return the thread count and layout of a scan down columns, or None if the general layout is as good.

    A scan finishes each tile before it loads the next, so the few workgroups on an SM need large tiles.
    """
    row_count, length, max_elements = _compute_sizes(accesses)
    lane_count = max(
        128 // (vector_width * max((access.itemsize for access in accesses.dominant_accesses), default=4)), 1
    )
    thread_count = min(
        512 if row_count <= lane_count * vector_width * target.compute_unit_count else 256, target.max_threads
    )
    state_count = sum(len(op.state) for op in accesses.node.body.block.ops if isinstance(op, fused.ReductionAxesOp))
    vectors_per_thread = max(2 * max_elements // (vector_width * next_power_of_two(state_count)), 1)
    min_workgroups, max_workgroups = (waves * target.compute_unit_count for waves in _COLUMN_SCAN_WORKGROUPS_PER_SM)
    if not (
        min_workgroups <= row_count / (lane_count * vector_width) <= max_workgroups
        and length >= _MIN_COLUMN_SCAN_TILES * vectors_per_thread * thread_count // lane_count
    ):
        return None
    return thread_count, Layout.of(
        [thread_digit(lane_count), register_digit(vector_width)],
        [thread_digit(thread_count // lane_count, lane_count), register_digit(vectors_per_thread)],
    )


def _choose_cluster_config(
    accesses: AccessAnalysis,
    target: Target,
    vector_width: int,
    is_column_reduction: bool,
    parallel_axes: tuple[Axis, ...],
    reduction_axes: tuple[Axis, ...],
) -> ReductionConfig | None:
    """Return a configuration that keeps a multi-pass row in the registers of a cluster, or None if it cannot fit."""
    _, length, max_elements = _compute_sizes(accesses)
    itemsize = min(access.itemsize for access in accesses.dominant_accesses) if accesses.dominant_accesses else 4
    column_lane_counts = (
        [max(size // (vector_width * itemsize), 1) for size in (128, 64, 32)] if is_column_reduction else [1]
    )
    # Columns are fastest in fewer, fuller workgroups: a cluster of more than 8 leaves SMs idle.
    column_candidates = (
        product((8, target.max_cluster_size), (2 * max_elements,), column_lane_counts[:2], (256, 512))
        if is_column_reduction
        else ()
    )
    for max_cluster_size, elements, column_lanes, workgroup_size in (
        *column_candidates,
        *product((target.max_cluster_size,), (max_elements, 2 * max_elements), column_lane_counts, (256, 512)),
    ):
        reduction_span = workgroup_size // column_lanes * (1 if is_column_reduction else vector_width)
        cluster_size = next_power_of_two(ceil_divide(length, reduction_span * max(elements // vector_width, 1)))
        if cluster_size <= min(max_cluster_size, target.max_cluster_size) > 1:
            break
    else:
        return None
    vectors_per_thread = ceil_divide(length, reduction_span * cluster_size)
    cluster_digit = thread_digit(cluster_size, workgroup_size)
    threads_per_compute_unit = (
        1280
        if vector_width > 1 and not is_column_reduction and accesses.static_instructions <= _MAX_LIGHT_BODY_INSTRUCTIONS
        else 1024
    )
    occupancy = threads_per_compute_unit // workgroup_size * max_elements // elements
    if is_column_reduction:
        layout = Layout.of(
            [thread_digit(column_lanes), register_digit(vector_width)],
            [cluster_digit, register_digit(vectors_per_thread), thread_digit(reduction_span, column_lanes)],
        )
        return ReductionConfig(
            parallel_axes, reduction_axes, workgroup_size * cluster_size, layout, occupancy, cluster_size
        )
    digits = [cluster_digit, register_digit(vectors_per_thread)]
    period = None
    if vectors_per_thread > _MAX_LIVE_ADDRESSES and (
        period := _choose_padding_period(accesses, reduction_axes, reduction_span * cluster_size, vectors_per_thread)
    ):
        digits = [
            register_digit(ceil_divide(length, period[1]) * period[0] // (reduction_span * cluster_size)),
            cluster_digit,
        ]
    layout = Layout.of([*digits, thread_digit(workgroup_size), register_digit(vector_width)])
    prefetch_distance = ceil_divide(PREFETCH_DISTANCE_BYTES, length * itemsize)
    return ReductionConfig(
        parallel_axes,
        reduction_axes,
        workgroup_size * cluster_size,
        layout,
        occupancy,
        cluster_size,
        prefetch_distance,
        period,
    )


def _choose_padding_period(
    accesses: AccessAnalysis, reduction_axes: tuple[Axis, ...], register_span: int, vectors_per_thread: int
) -> tuple[int, int] | None:
    """Return `ReductionConfig.padding_period` for a row that consists of separate contiguous runs, or None.

    A period is a few registers of each thread and holds whole runs, so the addresses of all other registers are
    constant offsets from those of the first period.
    """
    run_length = extent_of(reduction_axes[-1])
    length = count_iterations(reduction_axes)
    if len(reduction_axes) == 1 or all(
        access.strides.get(reduction_axes[-2], 0) == run_length * access.strides.get(reduction_axes[-1], 0)
        for access in accesses.dominant_accesses
    ):
        return None
    periods = [
        (count * register_span, count * register_span // run_length * run_length)
        for count in range(1, _MAX_LIVE_ADDRESSES + 1)
    ]
    padded_lengths = {period: ceil_divide(length, period[1]) * period[0] for period in periods if period[1]}
    best_period = min(padded_lengths, key=lambda period: padded_lengths[period] + period[0], default=None)
    return (
        best_period
        if best_period and 4 * padded_lengths[best_period] <= 5 * vectors_per_thread * register_span
        else None
    )


def _choose_vector_width(accesses: AccessAnalysis, target: Target, axes: tuple[Axis, ...]) -> int:
    point_count = count_iterations(axes)
    vector_width = accesses.choose_vector_width(axes, target.vector_bytes, aligned=not target.has_unaligned_vectors)
    return (
        vector_width if target.has_unaligned_vectors else min(vector_width, largest_power_of_two_divisor(point_count))
    )


def _compute_sizes(accesses: AccessAnalysis) -> tuple[int, int, int]:
    """Return the row count, the row length, and the most elements of a row that one thread should hold."""
    node = accesses.node
    row_count = count_iterations(node.parallel_axes)
    length = count_iterations(node.reduction_axes)
    itemsize = max([4, *(access.itemsize for access in accesses.dominant_accesses)])
    return (
        row_count,
        length,
        clamp(
            _UNROLL_BUDGET_INSTRUCTIONS // (accesses.static_instructions + 1), 2, RESIDENT_BYTES_PER_THREAD // itemsize
        ),
    )


def _choose_row_layout(
    accesses: AccessAnalysis, target: Target, vector_width: int, max_elements: int
) -> tuple[int, Layout]:
    """Return the thread count and layout for reduction axes that are contiguous in memory."""
    row_count, length, _ = _compute_sizes(accesses)
    is_narrow = all(access.itemsize < 4 for access in accesses.dominant_accesses)
    vector_count = length // vector_width
    default_vectors = max(
        min(max_elements, 4 * vector_width if vector_width > 2 else 16 if is_narrow else 12) // vector_width, 1
    )
    # Short rows still get enough lanes to read whole sectors, and few rows get more threads.
    lane_count = max(
        ceil_divide(vector_count, default_vectors),
        min(vector_count, 8),
        min(vector_count, target.compute_unit_count * SATURATION_THREADS // row_count),
    )
    lane_count = min(
        next_power_of_two(lane_count) if lane_count <= 64 or lane_count > 512 else round_up(lane_count, WARP_SIZE),
        target.max_threads,
    )
    vectors_per_thread = ceil_divide(vector_count, lane_count)
    if len(plan_reduction_passes(accesses)) == 1 and lane_count > 256 and row_count >= 2 * target.compute_unit_count:
        lane_count = 256
        vectors_per_thread = min(default_vectors, 8)
    elif vectors_per_thread * vector_width > max(max_elements, vector_width):
        vectors_per_thread = min(default_vectors, 8)
    thread_rows = clamp(
        next_power_of_two(ceil_divide(row_count, 2 * target.compute_unit_count)),
        max(WARP_SIZE // lane_count, 1),
        max(128 // lane_count, 1),
    )
    spare_rows = row_count // (thread_rows * target.compute_unit_count * 16)
    rows_per_thread = clamp(min(default_vectors // vectors_per_thread, spare_rows), 1, 4)
    return lane_count * thread_rows, Layout.of(
        [register_digit(rows_per_thread), thread_digit(thread_rows, lane_count)],
        [register_digit(vectors_per_thread), thread_digit(lane_count), register_digit(vector_width)],
    )


def _choose_column_layout(
    accesses: AccessAnalysis, target: Target, vector_width: int, max_elements: int
) -> tuple[int, Layout]:
    """Return the thread count and layout for parallel axes that are contiguous in memory."""
    row_count, length, _ = _compute_sizes(accesses)
    saturation_threads = target.compute_unit_count * SATURATION_THREADS
    vector_count = row_count // vector_width
    vectors_per_thread = max(
        min(max_elements, 16 if len(plan_reduction_passes(accesses)) == 1 else 32) // vector_width, 1
    )
    if vector_count >= saturation_threads or length <= vectors_per_thread:
        lane_count = clamp(next_power_of_two(vector_count // target.compute_unit_count), 32, 256)
        thread_rows = 1
    else:
        # Narrower tiles give more workgroups, down to a width of two sectors.
        min_lanes = clamp(64 // (vector_width * min(access.itemsize for access in accesses.dominant_accesses)), 4, 32)
        lane_count = min(
            clamp(next_power_of_two(vector_count // (2 * target.compute_unit_count) + 1) // 2, min_lanes, 32),
            next_power_of_two(vector_count),
        )
        thread_rows = max(next_power_of_two(2 * saturation_threads // vector_count), 128 // lane_count)
        thread_rows = clamp(
            min(thread_rows, next_power_of_two(ceil_divide(length, vectors_per_thread))),
            max(WARP_SIZE // lane_count, 1),
            target.max_threads // lane_count,
        )
    vectors_per_thread = min(vectors_per_thread, ceil_divide(length, thread_rows))
    return lane_count * thread_rows, Layout.of(
        [thread_digit(lane_count), register_digit(vector_width)],
        [thread_digit(thread_rows, lane_count), register_digit(vectors_per_thread)],
    )
