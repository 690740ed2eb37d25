"""The CPU schedule of nodes with no reduction axes."""

from __future__ import annotations

from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import fused
from gaia.passes.analysis.accesses import AccessAnalysis, Axis
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    AxisIndices,
    Blocking,
    VectorTile,
    choose_workgroup_points,
    distribute_blocks,
    make_axis_guards,
)
from gaia.passes.scheduling.cpu.prefetch import (
    find_prefetch_streams,
    prefetch_along_axis,
    prefetch_gathered_rows,
    prefetch_streams,
)
from gaia.passes.scheduling.cpu.vectorization import (
    MIN_VECTOR_EXTENT,
    choose_vector_axis,
    collapse_inner_axes,
    count_lanes,
    get_element_stride,
    is_latency_bound,
)

TRANSPOSE_BLOCK_SIZE = 128
"""The block size along both axes of a transpose. Loads and stores then both use runs of whole cache lines."""


MAX_TRANSPOSE_INSTRUCTIONS = 128
"""The largest body, in static instructions, that gets a 2D transpose tile."""


def emit_elementwise(kernel: KernelBuilder) -> LaunchConfig:
    accesses = kernel.accesses
    order = accesses.sort_by_stride(kernel.node.parallel_axes)
    tile = choose_tile(accesses, order)
    point_count = choose_workgroup_points(kernel, count_iterations(order), accesses.dynamic_instructions)
    blocking = Blocking.cover_axes(order, point_count, tile.sizes)
    if len(tile.axis_groups) > 1:
        outer_axes = [axis for axis in order if axis not in tile.sizes]
        block_sizes = {
            axis: Blocking.cover_axes([axis], TRANSPOSE_BLOCK_SIZE, tile.sizes).sizes[axis] for axis in tile.sizes
        }
        blocking = Blocking(
            {**Blocking.cover_axes(outer_axes, point_count // TRANSPOSE_BLOCK_SIZE**2).sizes, **block_sizes}
        )
    streams = find_prefetch_streams(accesses, tile)

    def emit_tile(point: AxisIndices) -> None:
        prefetch_gathered_rows(kernel, tile, point)
        body = TileBody(kernel, point, make_axis_guards(point))
        if len(tile.axis_groups) > 1:
            prefetch_along_axis(body, streams, order[-1], TRANSPOSE_BLOCK_SIZE)
        else:
            prefetch_streams(body, streams)
        body.emit_outputs()

    return LaunchConfig(distribute_blocks(kernel, blocking, tile, emit_tile), 1, is_pointwise=True)


def choose_tile(accesses: AccessAnalysis, order: list[Axis]) -> VectorTile:
    """Return the vector tile for the axes in `order`, whose last is innermost in memory."""
    if not order:
        return VectorTile([])
    if extent_of(order[-1]) < MIN_VECTOR_EXTENT and not is_latency_bound(accesses):
        return VectorTile([collapse_inner_axes(order)])
    if (transposed_axis := _find_transposed_axis(accesses, order[-1])) is not None:
        return VectorTile([{transposed_axis: count_lanes(transposed_axis)}, {order[-1]: count_lanes(order[-1])}])
    axis = choose_vector_axis(accesses, order)
    return VectorTile([{axis: count_lanes(axis, 4 if is_latency_bound(accesses) else 1)}])


def _find_transposed_axis(accesses: AccessAnalysis, inner_axis: Axis) -> Axis | None:
    """Return the contiguous axis of a dominant access that has a large stride along `inner_axis`, if any."""
    if accesses.static_instructions > MAX_TRANSPOSE_INSTRUCTIONS:
        return None
    for access in accesses.dominant_accesses:
        is_strided = (
            isinstance(access.op.parent_op(), fused.FusedOp) and get_element_stride(access, inner_axis) >= LANES
        )
        if (
            is_strided
            and (axis := access.fastest_axis) is not None
            and get_element_stride(access, axis) <= 2
            and extent_of(axis) >= 4
        ):
            return axis
    return None
