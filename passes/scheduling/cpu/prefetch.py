"""Software prefetching. A compute-bound core issues too few loads ahead of time to hide memory latency."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.elements import bytes_of, dtype_of, get_real_dtype
from gaia.dialects.index import Access, Index, count_iterations, delinearize, extent_of
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.target import CPU_CACHE_LINE_BYTES
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, MemoryAccess, compute_backward_slice
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, TileBody
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    AxisIndices,
    AxisSizes,
    VectorTile,
    clamp_to_extent,
    make_axis_guards,
)

PREFETCH_DISTANCE_BYTES = 4096
"""The prefetch distance along a sequential stream."""

GATHER_PREFETCH_POINTS = 12
"""The prefetch distance, in iterations, for rows with data-dependent indices."""

PREFETCH_DISTANCE_ROWS = 8

MAX_PREFETCH_LINES = 4

MIN_STREAM_BYTES = 256 << 10
"""A smaller tensor is likely to be in the core's L2 cache already."""


def _find_large_accesses(accesses: AccessAnalysis, tile: VectorTile) -> list[MemoryAccess]:
    """Return the accesses to large tensors whose contiguous axis is vectorized by `tile`."""
    top_level = (
        access
        for access in accesses.dominant_accesses
        if access.op.parent_op() is accesses.node and not access.address.depth
    )
    return [
        access
        for access in top_level
        if bytes_of(access.tensor) >= MIN_STREAM_BYTES and access.fastest_axis in tile.sizes
    ]


def _is_direct(access: MemoryAccess) -> bool:
    return all(symbol.owner is access.op.parent for symbol in access.op.symbols)


def find_sequential_accesses(accesses: AccessAnalysis, tile: VectorTile) -> list[MemoryAccess]:
    """Return the accesses that consecutive tiles read or write sequentially, in order of increasing traffic."""
    return sorted(filter(_is_direct, _find_large_accesses(accesses, tile)), key=lambda access: access.traffic_bytes)


def find_prefetch_streams(accesses: AccessAnalysis, tile: VectorTile) -> list[MemoryAccess]:
    """Return the sequential access with the most traffic for each tensor."""
    return list({access.tensor: access for access in find_sequential_accesses(accesses, tile)}.values())


def prefetch_at_offset(kernel: KernelBuilder, tensor: SSAValue, access: Access, element_offset: int) -> None:
    """Prefetch `element_offset` elements after `access`. A prefetch may point past the end of `tensor`."""
    *outer, last = access.indices
    kernel.builder.emit_prefetch(kernel.parameters[tensor], Access.of([*outer, last + element_offset]))


def prefetch_streams(body: TileBody, streams: Iterable[MemoryAccess]) -> None:
    for access in streams:
        distance = PREFETCH_DISTANCE_BYTES // get_real_dtype(dtype_of(access.tensor)).itemsize
        prefetch_at_offset(body.kernel, access.tensor, body.map_access(access.op), distance)


def prefetch_along_axis(body: TileBody, streams: Iterable[MemoryAccess], axis: Axis, distance: int) -> None:
    """Prefetch `streams` at `distance` points further along `axis`, for blocks that cut them into short runs."""
    for access in streams:
        if stride := dict(access.address.terms).get(body.kernel.accesses.get_atom(axis)):
            prefetch_at_offset(body.kernel, access.tensor, body.map_access(access.op), distance * stride)


def prefetch_gathered_rows(kernel: KernelBuilder, tile: VectorTile, point: AxisIndices) -> None:
    """Prefetch the gathered rows of a later iteration of the innermost loop around `tile`."""
    gathers = [access for access in _find_large_accesses(kernel.accesses, tile) if not _is_direct(access)]
    outer_axes = [axis for axis in point if axis not in tile.sizes and extent_of(axis) > LANES]
    if gathers and outer_axes:
        later_index = clamp_to_extent(
            kernel.builder, point[outer_axes[-1]] + GATHER_PREFETCH_POINTS, extent_of(outer_axes[-1])
        )
        body = TileBody(kernel, {**point, outer_axes[-1]: later_index}, make_axis_guards(point))
        for access in gathers:
            for symbol in access.op.symbols:
                body.get_scalar(symbol)
            prefetch_at_offset(kernel, access.tensor, body.map_access(access.op), 0)


def find_dense_load(accesses: AccessAnalysis, value: SSAValue) -> MemoryAccess | None:
    """Return the large load that `value` depends on, if it is contiguous and reads no element twice."""
    ops = compute_backward_slice([value])
    loads = (
        access for access in accesses.memory_accesses if access.op in ops and access.op.parent_op() is accesses.node
    )
    load = max(loads, key=lambda access: access.traffic_bytes, default=None)
    if load is None or load.traffic_bytes < 4 * MIN_STREAM_BYTES or load.fastest_axis is None or not _is_direct(load):
        return None
    return load if load.traffic_bytes == load.itemsize * count_iterations(list(load.strides)) else None


def prefetch_block_slice(
    kernel: KernelBuilder,
    load: MemoryAccess,
    origin: AxisIndices,
    sizes: AxisSizes,
    slice_index: Index,
    slice_count: int,
) -> None:
    """Prefetch slice `slice_index` of what `load` reads in a block.

    Prefetching all of it at once would stall the core.
    """
    inner_axis = load.fastest_axis
    order = kernel.accesses.sort_by_stride(list(load.strides), load)
    assert inner_axis
    points_per_line = int(max(CPU_CACHE_LINE_BYTES // max(load.strides[inner_axis], 1), 1))
    shape = {axis: min(sizes.get(axis, 1), extent_of(axis)) for axis in order}
    line_count = ceil_divide(shape.pop(inner_axis), points_per_line)
    lines_per_run = min(line_count, MAX_PREFETCH_LINES, ceil_divide(line_count * prod(shape.values()), slice_count))
    counts = [*shape.values(), ceil_divide(line_count, lines_per_run)]
    runs_per_slice = ceil_divide(prod(counts), slice_count)

    def prefetch_lines(counter: Index) -> None:
        *offsets, run = delinearize(
            clamp_to_extent(kernel.builder, slice_index * runs_per_slice + counter, prod(counts)), counts
        )
        point = {**origin, **{axis: origin[axis] + offset for axis, offset in zip(shape, offsets, strict=True)}}
        for line in range(lines_per_run):
            body = TileBody(
                kernel, {**point, inner_axis: origin[inner_axis] + (run * lines_per_run + line) * points_per_line}
            )
            prefetch_at_offset(kernel, load.tensor, body.map_access(load.op), 0)

    kernel.builder.emit_for_each(runs_per_slice, prefetch_lines, unroll=1)


def prefetch_next_rows(body: TileBody, tile: VectorTile, outer_axis: Axis) -> None:
    """Prefetch the tensors that `body` has loaded, for a later iteration of the loop over `outer_axis`."""
    loaded = (
        access
        for access in find_prefetch_streams(body.kernel.accesses, tile)
        if access.op.results and access.op.results[0] in body.value_map
    )
    prefetch_along_axis(body, loaded, outer_axis, max(tile.sizes.get(outer_axis, 0), PREFETCH_DISTANCE_ROWS))
