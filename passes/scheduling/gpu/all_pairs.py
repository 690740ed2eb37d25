"""The all-pairs schedule, for reductions in which every point of some parallel axes reads the same row.

Adjacent threads take adjacent points, a few each, and keep those points' operands in registers. All threads of a
subgroup then read the same element of the row, so each load serves all of their pairs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

from gaia.dialects.domain.builder import State
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.index import Index, count_iterations, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two, next_power_of_two
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, delinearize_axes, should_unroll
from gaia.passes.analysis.reduction_passes import plan_reduction_passes
from gaia.passes.analysis.reduction_states import combine_states, split_states
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.gpu.reduction import MAX_SUM_BLOCK_LENGTH, ReductionBody, emit_identity

MIN_SHARED_POINTS = 32
"""The fewest points that must share a row. With fewer, it is faster to spread the threads along the row."""

MAX_REGISTER_WORDS = 144
"""The 32-bit registers that a thread has for the operands and accumulators of its points."""

SATURATION_THREADS = 1536
"""The threads per SM that hide the latency of loads that hit the cache."""

_UNROLL_BUDGET_INSTRUCTIONS = 512
"""An iteration takes fewer elements if the unrolled body would be longer than this."""

_LOAD_IMBALANCE_RATIO = 1.05
"""A wider workgroup is preferred while the busiest SM has at most this much more work."""


@dataclass(frozen=True)
class AllPairsConfig:
    outer_axes: tuple[Axis, ...]
    """The parallel axes that select the row. A workgroup takes one point of them."""
    shared_axes: tuple[Axis, ...]
    """The parallel axes whose points all read the same row."""
    lane_count: int
    points_per_thread: int
    split_count: int
    """The number of sets of `lane_count` threads that split the row."""
    vector_width: int
    """The adjacent elements of the row that one iteration loads as a vector."""


def emit_all_pairs(kernel: KernelBuilder, config: AllPairsConfig) -> LaunchConfig:
    builder = kernel.builder
    tile_size = config.points_per_thread * config.lane_count
    layout = Layout.of(
        [register_digit(config.points_per_thread), thread_digit(config.lane_count)],
        [thread_digit(config.split_count, config.lane_count)],
    )
    point_count = count_iterations(config.shared_axes)
    length = count_iterations(kernel.node.reduction_axes)
    tile_count = ceil_divide(point_count, tile_size)

    def emit_tile_if_needed(tile_index: Index) -> None:
        point = tile_index % tile_count * tile_size + builder.emit_iota(layout, -2)
        outer_indices = delinearize_axes(tile_index // tile_count, config.outer_axes)
        value_map = outer_indices | delinearize_axes(point, config.shared_axes)
        kernel.valid_region.emit_if_valid(
            value_map,
            {},
            lambda: emit_tile(TileBody(kernel, value_map, [(config.shared_axes, less_than(point, point_count))])),
        )

    def emit_tile(outer_body: TileBody) -> None:
        for load in _find_invariant_loads(kernel.accesses):
            outer_body.get_scalar(load.result)
        for reduction_pass in plan_reduction_passes(kernel.accesses):
            partials = _emit_reduction_loop(outer_body, reduction_pass.accumulates, layout, config)
            for op, partial in split_states(reduction_pass.accumulates, partials):
                with builder.use_location(op.location):
                    totals = builder.emit_reduce(op.combiner.data, partial, layout, -1)
                    outer_body.value_map.update(zip(op.results, totals, strict=True))
        outer_body.emit_outputs()

    workgroup_count = kernel.distribute_tiles(
        tile_count * count_iterations(config.outer_axes), tile_size * length, emit_tile_if_needed
    )
    return LaunchConfig(workgroup_count, config.lane_count * config.split_count)


def _emit_reduction_loop(
    outer_body: TileBody, ops: Sequence[fused.AccumulateOp], layout: Layout, config: AllPairsConfig
) -> State:
    """Return each split's partial results. Full steps need no guards, and run in blocks to keep float sums accurate."""
    kernel = outer_body.kernel
    builder = outer_body.builder
    reduction_axes = outer_body.kernel.node.reduction_axes
    length = count_iterations(reduction_axes)
    identity = [value for op in ops for value in emit_identity(kernel, op)]
    step_count, remainder = divmod(length, config.split_count * config.vector_width)
    block_length = max(MAX_SUM_BLOCK_LENGTH, isqrt(step_count))

    def accumulate_element(position: Index, state: State, axis_guards: Sequence[AxisGuard] = ()) -> State:
        point_values = outer_body.value_map | delinearize_axes(position, reduction_axes)
        body = ReductionBody(kernel, point_values, [*outer_body.axis_guards, *axis_guards], layout)
        return [value for op, partial in split_states(ops, state) for value in body.accumulate_tile(op, partial)]

    def emit_iteration(step: Index, state: State) -> State:
        for offset in range(config.vector_width):
            vector_index = step * config.split_count + builder.emit_iota(layout, -1)
            state = accumulate_element(vector_index * config.vector_width + offset, state)
        return state

    def emit_block(block_index: Index, state: State) -> State:
        count = (
            kernel.clamp_index(step_count - block_index * block_length, block_length + 1)
            if step_count % block_length
            else block_length
        )
        block_state = builder.emit_loop(
            count,
            identity,
            lambda iteration, loop_state: emit_iteration(block_index * block_length + iteration, loop_state),
        )
        return combine_states(ops, state, block_state)

    def emit_remainder(step: Index, state: State) -> State:
        position = length - remainder + step * config.split_count + builder.emit_iota(layout, -1)
        return accumulate_element(position, state, [(reduction_axes, less_than(position, length))])

    state = (
        builder.emit_loop(ceil_divide(step_count, block_length), identity, emit_block)
        if step_count > block_length
        else builder.emit_loop(step_count, identity, emit_iteration)
    )
    return builder.emit_loop(ceil_divide(remainder, config.split_count), state, emit_remainder)


def _find_invariant_loads(accesses: AccessAnalysis) -> list[fused.LoadOp]:
    """Return the loads whose addresses depend only on the parallel axes."""
    node = accesses.node
    loads = (op for op in node.body.block.ops if isinstance(op, fused.LoadOp))
    return [op for op in loads if set(op.symbols) <= set(node.parallel_axes)]


def choose_all_pairs_config(accesses: AccessAnalysis, target: Target) -> AllPairsConfig | None:
    """Return None unless the node only reduces, and at least `MIN_SHARED_POINTS` points share each row."""
    node = accesses.node
    reduction_axes = set(accesses.node.reduction_axes)
    access_axes = {
        access: {axis for symbol in access.op.symbols for axis in accesses.axes_of[symbol]}
        for access in accesses.memory_accesses
    }
    row_accesses = [access for access, axes in access_axes.items() if axes & reduction_axes]
    shared_axes = [
        axis for axis in node.parallel_axes if not any(axis in access_axes[access] for access in row_accesses)
    ]
    point_count = count_iterations(shared_axes)
    length = count_iterations(reduction_axes)
    passes = plan_reduction_passes(accesses)
    if (
        point_count < MIN_SHARED_POINTS
        or length < 8
        or not row_accesses
        or not passes
        or any(reduction_pass.effects or reduction_pass.prefixes for reduction_pass in passes)
    ):
        return None
    outer_axes = [axis for axis in node.parallel_axes if axis not in shared_axes]
    axes = (tuple(outer_axes), tuple(accesses.sort_by_stride(shared_axes)))
    total_points = point_count * count_iterations(outer_axes)
    operand_words = sum(
        _get_unroll_count(access.op)
        for access in accesses.memory_accesses
        if access not in row_accesses and isinstance(access.op, fused.LoadOp)
    )
    words_per_point = operand_words + 2 * sum(
        len(op.state) for reduction_pass in passes for op in reduction_pass.accumulates
    )
    vector_width = min(floor_power_of_two(_UNROLL_BUDGET_INSTRUCTIONS // (accesses.static_instructions + 1)), 4)
    max_splits = clamp(floor_power_of_two(length // 32), 1, target.max_threads // MIN_SHARED_POINTS // 2)
    saturation_threads = target.compute_unit_count * SATURATION_THREADS
    points_per_thread = clamp(
        min(
            MAX_REGISTER_WORDS // words_per_point,
            total_points * max_splits // saturation_threads,
            point_count // MIN_SHARED_POINTS,
        ),
        1,
        8,
    )
    points_per_thread = floor_power_of_two(points_per_thread)
    split_count = clamp(next_power_of_two(saturation_threads * points_per_thread // total_points), 1, max_splits)
    lane_count = clamp(
        floor_power_of_two(point_count // points_per_thread),
        MIN_SHARED_POINTS,
        max(128 // split_count, MIN_SHARED_POINTS),
    )
    if lane_count == MIN_SHARED_POINTS and split_count >= 8:
        # Narrower workgroups share each load among fewer points, but divide more evenly among the SMs.
        work_by_width = {
            width: ceil_divide(total_points, points_per_thread * width * target.compute_unit_count) * width
            for width in (MIN_SHARED_POINTS, MIN_SHARED_POINTS // 2, MIN_SHARED_POINTS // 4)
        }
        lane_count = max(
            width
            for width, work in work_by_width.items()
            if work <= _LOAD_IMBALANCE_RATIO * min(work_by_width.values())
        )
        split_count *= max(MIN_SHARED_POINTS // 2 // lane_count, 1)
    return AllPairsConfig(*axes, lane_count, points_per_thread, split_count, vector_width)


def _get_unroll_count(op: fused.LoadOp | fused.StoreOp) -> int:
    """Return the number of values that a thread keeps for `op`: the trip count of its loop if that is unrolled."""
    loop = op.parent_op()
    return loop.extent if isinstance(loop, fused.LoopOp) and should_unroll(loop) else 1
