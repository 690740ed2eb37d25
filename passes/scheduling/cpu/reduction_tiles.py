"""Chooses a reduction's vector tile: along a reduction axis or a parallel axis, whichever gives contiguous accesses."""

from __future__ import annotations

from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import clamp, floor_power_of_two
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, Axis, MemoryAccess
from gaia.passes.analysis.reduction_passes import plan_reduction_passes
from gaia.passes.scheduling.cpu import vectorization
from gaia.passes.scheduling.cpu.loop_nests import LANES, Blocking, VectorTile
from gaia.passes.scheduling.cpu.prefetch import MIN_STREAM_BYTES
from gaia.passes.scheduling.cpu.reduction import CpuReductionConfig
from gaia.passes.scheduling.cpu.vectorization import (
    MAX_TILE_POINTS,
    MIN_VECTOR_EXTENT,
    collapse_inner_axes,
    count_lanes,
)

MAX_UNROLLED_INSTRUCTIONS = 256
"""A short reduction axis is unrolled up to this instruction count, so that its guards fold."""

COLUMN_BLOCK_BYTES = 2048

MAX_INSTRUCTIONS_FOR_4_ACCUMULATORS = 48
MAX_INSTRUCTIONS_FOR_2_ACCUMULATORS = 96

_LARGE_MATRIX_BYTES = 4 * MIN_STREAM_BYTES
"""A larger matrix is worth reading only once for all its vectors."""

_MIN_USES_PER_ELEMENT = 4
"""The data reuse that makes a node compute-bound."""


def choose_reduction_config(accesses: AccessAnalysis) -> CpuReductionConfig:
    node = accesses.node
    primary = accesses.find_primary_access(
        [access for access in accesses.dominant_accesses if not access.strides.keys().isdisjoint(node.reduction_axes)]
    )
    has_scan = any(isinstance(op, fused.PrefixOp) for op in node.body.block.ops)
    # A gather has no contiguous axis, so it does not determine the loop order.
    parallel_axes = accesses.sort_by_stride(node.parallel_axes, primary if primary and primary.fastest_axis else None)
    reduction_axes: Axes = node.reduction_axes if has_scan else accesses.sort_by_stride(node.reduction_axes, primary)
    is_inner_reduction = primary is None or primary.fastest_axis in reduction_axes
    if not reduction_axes:
        return CpuReductionConfig(parallel_axes, reduction_axes, VectorTile([collapse_inner_axes(parallel_axes), {}]))
    if primary and not has_scan and (interleaved_axes := vectorization.find_interleaved_axes(primary)):
        inner_axes = vectorization.find_subword_axes(primary, reduction_axes)
        reduction_axes = [*(axis for axis in reduction_axes if axis not in inner_axes), *inner_axes]
        tile = VectorTile([{axis: extent_of(axis)} for axis in interleaved_axes])
        return CpuReductionConfig(parallel_axes, reduction_axes, tile, unrolled_axes=inner_axes)
    if (
        parallel_axes
        and is_inner_reduction
        and count_iterations(reduction_axes) <= 2 * LANES
        and not _has_data_reuse(accesses)
    ):
        row_count = min(
            floor_power_of_two(MAX_TILE_POINTS // count_iterations(reduction_axes)), count_lanes(parallel_axes[-1])
        )
        tile = VectorTile([{parallel_axes[-1]: row_count}, {axis: extent_of(axis) for axis in reduction_axes}])
        return CpuReductionConfig(parallel_axes, reduction_axes, tile)
    if primary and is_inner_reduction and primary.traffic_bytes > _LARGE_MATRIX_BYTES:
        # Make short broadcast axes innermost, so that a large matrix is read once for all its vectors.
        parallel_axes.sort(key=lambda axis: axis not in primary.strides and extent_of(axis) < MIN_VECTOR_EXTENT)
    axis = vectorization.choose_vector_axis(
        accesses, [*parallel_axes, reduction_axes[-1]] if is_inner_reduction else [reduction_axes[-1], *parallel_axes]
    )
    if axis in reduction_axes:
        return CpuReductionConfig(
            parallel_axes, reduction_axes, _vectorize_reduction_axis(accesses, parallel_axes, reduction_axes, primary)
        )
    return _vectorize_parallel_axis(
        accesses, [other for other in parallel_axes if other is not axis], axis, reduction_axes, primary
    )


def _has_data_reuse(accesses: AccessAnalysis) -> bool:
    """Return whether every access reuses its elements at least four times, which makes the node compute-bound."""
    point_count = count_iterations(accesses.node.body.block.args)
    return all(
        _MIN_USES_PER_ELEMENT * access.traffic_bytes <= point_count * access.itemsize
        for access in accesses.memory_accesses
    )


def _count_accumulators(accesses: AccessAnalysis) -> int:
    """Return the number of independent accumulator vectors that hides the latency of the combiner."""
    if accesses.static_instructions <= MAX_INSTRUCTIONS_FOR_4_ACCUMULATORS:
        return 4
    return 2 if accesses.static_instructions <= MAX_INSTRUCTIONS_FOR_2_ACCUMULATORS else 1


def _vectorize_reduction_axis(
    accesses: AccessAnalysis, parallel_axes: Axes, reduction_axes: Axes, primary: MemoryAccess | None
) -> VectorTile:
    axis = reduction_axes[-1]
    parallel_axis = parallel_axes[-1] if parallel_axes else None
    accumulator_count = _count_accumulators(accesses)
    if extent_of(axis) < MIN_VECTOR_EXTENT:
        return VectorTile([collapse_inner_axes(reduction_axes)])
    if (
        parallel_axis is not None
        and primary is not None
        and primary.fastest_axis is parallel_axis
        and extent_of(parallel_axis) < LANES
    ):
        return VectorTile([{parallel_axis: extent_of(parallel_axis)}, {axis: count_lanes(axis)}])
    # Four rows share the loads that do not vary with the row, such as the vector of a GEMV.
    has_shared_load = any(
        axis in access.strides and parallel_axis not in access.strides for access in accesses.memory_accesses
    )
    if (
        parallel_axis is not None
        and has_shared_load
        and accumulator_count > 1
        and len(plan_reduction_passes(accesses)) == 1
    ):
        return VectorTile(
            [{parallel_axis: min(extent_of(parallel_axis), 4)}, {axis: count_lanes(axis, accumulator_count // 2)}]
        )
    return VectorTile([{axis: count_lanes(axis, clamp(extent_of(axis) // (2 * LANES), 1, accumulator_count))}])


def _vectorize_parallel_axis(
    accesses: AccessAnalysis, outer_axes: Axes, axis: Axis, reduction_axes: Axes, primary: MemoryAccess | None
) -> CpuReductionConfig:
    parallel_axes = [*outer_axes, axis]
    lane_count = count_lanes(axis, _count_accumulators(accesses))
    is_short = (
        extent_of(reduction_axes[-1]) <= MIN_VECTOR_EXTENT
        and extent_of(reduction_axes[-1]) * accesses.static_instructions <= MAX_UNROLLED_INSTRUCTIONS
    )
    unrolled_axes = reduction_axes[-1:] if is_short else ()
    # A short contiguous axis of a dominant access, such as the xyz of points, goes in the tile whole.
    for inner_axis in (access.fastest_axis for access in accesses.dominant_accesses):
        if inner_axis is not None and inner_axis in outer_axes and extent_of(inner_axis) < MIN_VECTOR_EXTENT:
            tile = VectorTile([{inner_axis: extent_of(inner_axis)}, {axis: count_lanes(axis)}, {}])
            return CpuReductionConfig(parallel_axes, reduction_axes, tile, unrolled_axes=unrolled_axes)
    block_size = 0
    if (
        not is_short
        and primary
        and primary.fastest_axis is axis
        and primary.traffic_bytes > MIN_STREAM_BYTES
        and extent_of(axis) > lane_count
    ):
        block_size = Blocking.cover_axes(
            [axis], COLUMN_BLOCK_BYTES // max(primary.itemsize, 2), {axis: lane_count}
        ).sizes[axis]
    return CpuReductionConfig(
        parallel_axes, reduction_axes, VectorTile([{axis: lane_count}, {}]), block_size, unrolled_axes
    )
