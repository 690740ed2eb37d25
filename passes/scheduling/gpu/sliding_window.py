"""The schedule for sliding windows, such as depthwise convolutions and filters.

A thread takes a tile of adjacent points. Their windows overlap, so with the taps unrolled it loads each element once
for all of the points that use it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.index import (
    Access,
    Index,
    as_index,
    count_iterations,
    delinearize,
    extent_of,
    in_bounds_guards,
    less_than,
)
from gaia.dialects.operation import AccessOp
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two, largest_power_of_two_divisor
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, Axis, MemoryAccess
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.analysis.reduction_passes import plan_reduction_passes
from gaia.passes.analysis.reduction_states import combine_states, split_states
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig
from gaia.passes.scheduling.gpu.reduction import ReductionBody, emit_identity

MAX_KERNEL_INSTRUCTIONS = 2400
"""About the most instructions that unrolling may produce."""

MAX_TAPS = 1 << 12

_THREAD_TILE_BYTES = 128

MIN_TAPS = 12
"""An elementwise node with fewer loads from one tensor is bound by memory, even if it repeats loads."""

_MIN_POINTS_PER_COMPUTE_UNIT = 512
"""With fewer points per SM, a thread cannot take several."""

_SATURATION_THREADS = 256
"""The threads per SM that keep the device full."""


@dataclass(frozen=True)
class SlidingWindowConfig:
    axis_order: tuple[Axis, ...]
    thread_tile: Mapping[Axis, int]
    """The number of adjacent points that a thread takes along each of one or two axes."""
    max_unrolled_taps: int
    thread_count: int = 128


class SlidingWindowBody(ReductionBody):
    """Guards a load by the bounds of its tensor, not of its point, so that the points of a thread can share it."""

    def map_access(self, op: AccessOp) -> Access:
        if not isinstance(op, fused.LoadOp):
            return super().map_access(op)
        access = self._map_unguarded_access(op)
        return access.add_guards(in_bounds_guards(access.indices, fused.get_indexed_shape(op.source)))


def emit_sliding_window(kernel: KernelBuilder, config: SlidingWindowConfig) -> LaunchConfig:
    builder = kernel.builder
    thread_tile = config.thread_tile
    layout = Layout.of(
        [thread_digit(config.thread_count)], *([register_digit(count)] for count in thread_tile.values())
    )
    extents = [ceil_divide(extent_of(axis), thread_tile.get(axis, 1)) for axis in config.axis_order]

    def emit_tile(position: Index) -> None:
        point = dict(zip(config.axis_order, delinearize(position, extents), strict=True))
        for (axis, count), offset in zip(
            thread_tile.items(), builder.emit_iotas(layout, len(thread_tile)), strict=True
        ):
            point[axis] = point[axis] * count + offset
        axis_guards = [([axis], less_than(point[axis], extent_of(axis))) for axis in thread_tile]
        body = SlidingWindowBody(kernel, point, axis_guards, layout)
        for reduction_pass in plan_reduction_passes(kernel.accesses):
            states = _reduce_window(
                body, reduction_pass.accumulates, config.max_unrolled_taps, kernel.node.reduction_axes, {}
            )
            totals = iter(states)
            body.value_map.update({result: next(totals) for op in reduction_pass.accumulates for result in op.results})
        body.emit_outputs()

    workgroup_count = ceil_divide(prod(extents), config.thread_count)
    position = builder.emit_workgroup_id(workgroup_count) * config.thread_count
    position += builder.emit_iota(layout, -1 - len(thread_tile))
    builder.emit_if(
        [less_than(position, prod(extents))], (), lambda _: emit_tile(kernel.clamp_index(position, prod(extents)))
    )
    return LaunchConfig(workgroup_count, config.thread_count)


def _reduce_window(
    body: SlidingWindowBody,
    ops: Sequence[fused.AccumulateOp],
    max_taps: int,
    axes: Axes,
    fixed_indices: Mapping[SSAValue, Index],
) -> list[Scalar]:
    """Return the states of `ops` reduced over `axes`, by a loop over blocks of at most `max_taps` unrolled taps."""
    kernel = body.kernel
    extent, *inner_extents = map(extent_of, axes)
    identity = [value for op in ops for value in emit_identity(kernel, op)]

    def emit_block(first: Index, count: int) -> list[Scalar]:
        if prod(inner_extents) > max_taps:
            return _reduce_window(body, ops, max_taps, axes[1:], {**fixed_indices, axes[0]: first})
        state = identity
        for tap in range(count * prod(inner_extents)):
            tap_indices = dict(
                zip(
                    axes,
                    (first + tap // prod(inner_extents), *delinearize(tap % prod(inner_extents), inner_extents)),
                    strict=True,
                )
            )
            tap_body = SlidingWindowBody(
                kernel, {**body.value_map, **fixed_indices, **tap_indices}, body.axis_guards, body.layout
            )
            state = [
                value for op, partial in split_states(ops, state) for value in tap_body.accumulate_tile(op, partial)
            ]
        return state

    if extent * prod(inner_extents) <= max_taps:
        return emit_block(as_index(0), extent)
    # Power-of-two blocks keep vectors aligned, and the remainder is shorter than one block.
    count = floor_power_of_two(max_taps // (2 * prod(inner_extents)))
    block_count, remainder = divmod(extent, count)
    state = kernel.builder.emit_loop(
        block_count,
        identity,
        lambda block_index, state: combine_states(ops, state, emit_block(block_index * count, count)),
    )
    return combine_states(ops, state, emit_block(as_index(extent - remainder), remainder)) if remainder else state


def _find_sliding_axes(accesses: AccessAnalysis) -> list[Axis]:
    """Return the parallel axes along which adjacent points load some of the same elements."""
    node = accesses.node
    loads = [access for access in accesses.dominant_accesses if isinstance(access.op, fused.LoadOp)]
    if node.reduction_axes:
        return [
            axis
            for axis in node.parallel_axes
            if any(_has_overlapping_windows(load, axis, node.reduction_axes) for load in loads)
        ]
    tap_counts = Counter((load.tensor, load.address - load.address.offset) for load in loads)
    taps = [load for load in loads if tap_counts[load.tensor, load.address - load.address.offset] >= MIN_TAPS]
    offsets = {load.address.offset for load in taps}
    block_count = {
        axis: dict(taps[0].address.terms).get(accesses.get_atom(axis)) for axis in node.parallel_axes if taps
    }
    return [
        axis
        for axis, step in block_count.items()
        if step and not offsets.isdisjoint(offset + step for offset in offsets)
    ]


def _has_overlapping_windows(load: MemoryAccess, axis: Axis, axes: Axes) -> bool:
    step = load.strides.get(axis, 0)
    strides = ((load.strides.get(window_axis, 0), extent_of(window_axis)) for window_axis in axes)
    return step > 0 and any(stride and step % stride == 0 and step < stride * extent for stride, extent in strides)


def _is_supported(accesses: AccessAnalysis) -> bool:
    """Whether the node only reduces windows, and stores with no combiner at its own points."""
    node = accesses.node
    allowed = fused.STATIC_MAP_OPS | fused.AccumulateOp if node.reduction_axes else fused.STATIC_MAP_OPS
    passes = plan_reduction_passes(accesses)
    has_other_effects = any(op.combiner for op in node.iter_stores()) or any(
        reduction_pass.effects for reduction_pass in passes
    )
    return not has_other_effects and all(isinstance(op, allowed) for op in node.body.block.ops)


def choose_sliding_window_config(accesses: AccessAnalysis, target: Target) -> SlidingWindowConfig | None:
    """Return None unless windows overlap, and there are enough points for each thread to take several."""
    node = accesses.node
    tap_count = count_iterations(node.reduction_axes)
    point_count = count_iterations(node.parallel_axes)
    if (
        point_count < _MIN_POINTS_PER_COMPUTE_UNIT * target.compute_unit_count
        or tap_count > MAX_TAPS
        or not (sliding_axes := _find_sliding_axes(accesses))
    ):
        return None
    if not _is_supported(accesses) or ((problem := MatmulProblem.match_node(accesses)) and min(problem.mn_sizes) > 2):
        return None
    stores = accesses.stores
    *outer_axes, column_axis = accesses.sort_by_stride(node.parallel_axes, accesses.find_primary_access(stores))
    itemsize = max(access.itemsize for access in accesses.dominant_accesses)
    # The instructions for one tap of one point. Loads are shared, and a multiply and an add fuse into an FMA.
    arithmetic = sum(
        op.scalar_operator.instruction_count for op in node.body.block.ops if isinstance(op, fused.ApplyOp)
    )
    tap_instructions = max(arithmetic - 2, 1) if node.reduction_axes else accesses.static_instructions // 2
    max_points = min(
        point_count // (_SATURATION_THREADS * target.compute_unit_count),
        _THREAD_TILE_BYTES // max(itemsize, 4),
        MAX_KERNEL_INSTRUCTIONS // (tap_instructions * min(tap_count, 32)),
    )
    max_width = floor_power_of_two(max_points)
    if (row_axis := next((axis for axis in reversed(outer_axes) if axis in sliding_axes), None)) is None:
        thread_tile = {column_axis: min(max_width, 16)}
    else:
        alignment = largest_power_of_two_divisor(extent_of(column_axis))
        width = min(clamp(min(target.vector_bytes // itemsize, alignment), 4, 8), max_width)
        heights = range(1, clamp(max_points // width, 1, 8) + 1)
        thread_tile = {
            row_axis: min(heights, key=lambda rows: ceil_divide(extent_of(row_axis), rows) * (rows + 1)),
            column_axis: width,
        }
    max_unrolled_taps = clamp(MAX_KERNEL_INSTRUCTIONS // (tap_instructions * prod(thread_tile.values())), 1, 64)
    return SlidingWindowConfig((*outer_axes, column_axis), thread_tile, max_unrolled_taps)
