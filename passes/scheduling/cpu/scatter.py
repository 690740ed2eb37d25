"""Scatters with a combiner, on CPUs. An atomic update costs as much as twenty plain ones.

If the outputs are small, each workgroup therefore has private bins. Otherwise workgroups partition only the
conflict-free axes, even if that leaves a single workgroup.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.elements import U32, U64
from gaia.dialects.index import Access, Index, count_iterations, extent_of
from gaia.dialects.index.solving import get_mixed_radix_terms
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import clamp
from gaia.dialects.scalars import COMBINERS, Scalar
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
from gaia.passes.scheduling.cpu.prefetch import find_prefetch_streams, prefetch_gathered_rows, prefetch_streams
from gaia.passes.scheduling.cpu.vectorization import count_lanes
from gaia.passes.scheduling.gpu import scatter

MAX_BIN_BYTES = 512 << 10

MIN_POINTS_PER_BIN = 64
"""A workgroup flushes each private bin with an atomic update, which this many points amortize."""

MIN_WORKGROUP_COLUMNS = 4 * LANES
"""With fewer columns in a workgroup, false sharing of cache lines dominates."""


class ExclusiveScatterBody(TileBody):
    """Updates without atomics: no other workgroup accesses its elements, and its lanes access distinct ones."""

    def flush_stores(self) -> None:
        updates = [store for store in self.pending_stores if store[0].combiner]
        self.pending_stores = [store for store in self.pending_stores if not store[0].combiner]
        for op, access, value in updates:
            with self.builder.use_location(op.location):
                self.emit_update(op, access, value)
        super().flush_stores()

    def emit_update(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        assert op.combiner
        builder = self.builder
        buffer = self.kernel.parameters[op.destination]
        (total,) = COMBINERS[op.combiner.data].combine_states(
            [builder.emit_load(buffer, access.indices, access.guards)], [value]
        )
        builder.emit_store(buffer, access.indices, total, access.guards)


class SerializedScatterBody(ExclusiveScatterBody):
    """Its lanes may conflict, so indices are checked and wrapped as a vector, and updates run lane by lane."""

    def emit_update(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        builder = self.builder
        layout = layout_of(to_ssa(value))
        shape = fused.get_indexed_shape(op.destination)

        def spill_lanes(tile: Scalar) -> Callable[[Index], Scalar]:
            if not layout_of(to_ssa(tile)).axes:
                return lambda _: tile
            builder.emit_store(
                buffer := builder.allocate_shared(layout.shape, tile.dtype), [builder.emit_iota(layout, -1)], tile
            )
            return lambda lane: builder.emit_load(buffer, [lane])

        indices = (builder.emit_index(index, U32 if max(shape) < 1 << 31 else U64) for index in access.indices)
        lane_loaders = [spill_lanes(tile) for tile in (builder.emit_predicate(access.guards), value, *indices)]

        def update_lane(lane: Index) -> None:
            is_in_bounds, lane_value, *lane_indices = (load_lane(lane) for load_lane in lane_loaders)
            clamped = list(map(builder.clamp_index, lane_indices, shape))
            lane_access = Access.of(clamped, [builder.emit_guard(is_in_bounds)])
            ExclusiveScatterBody.emit_update(self, op, lane_access, lane_value)

        builder.emit_for_each(layout.shape[-1], update_lane, unroll=4)


def emit_scatter(kernel: KernelBuilder) -> LaunchConfig:
    accesses = kernel.accesses
    stores = [op for op in kernel.node.iter_stores() if op.combiner]
    order = accesses.sort_by_stride(kernel.node.parallel_axes)
    point_count = choose_workgroup_points(kernel, count_iterations(order), accesses.dynamic_instructions)
    config = scatter.choose_scatter_config(accesses, replace(kernel.target, shared_bytes=MAX_BIN_BYTES))
    if config and all(op.destination in config.bins for op in stores):
        workgroup_points = max(point_count, MIN_POINTS_PER_BIN * sum(bins.size for bins in config.bins.values()))
        workgroup_count = clamp(count_iterations(order) // workgroup_points, 1, 2 * kernel.target.compute_unit_count)
        if workgroup_count > 1:
            config = replace(
                config, replica_count=1, workgroup_count=workgroup_count, vectors_per_thread=1, vector_width=LANES
            )
            loads = find_prefetch_streams(accesses, VectorTile([{order[-1]: LANES}]))
            return scatter.emit_scatter(kernel, config, partial(prefetch_streams, streams=loads))
    conflict_free_axes = [axis for axis in order if all(_is_conflict_free(accesses, op, axis) for op in stores)]
    # Several stores are not vectorized, so that conflicting updates combine in iteration order.
    lanes_conflict = len(stores) == 1 and any(
        axis not in conflict_free_axes and extent_of(axis) >= 4 * LANES for axis in order[-1:]
    )
    tile = VectorTile(
        [{axis: count_lanes(axis, 2) for axis in order[-1:] if axis in conflict_free_axes or lanes_conflict}]
    )
    block_points = point_count // count_iterations([axis for axis in order if axis not in conflict_free_axes])
    if tile.sizes and not lanes_conflict:
        block_points = max(block_points, MIN_WORKGROUP_COLUMNS)
    block_sizes = Blocking.cover_axes(conflict_free_axes, block_points, tile.sizes).sizes
    blocking = Blocking({axis: block_sizes.get(axis, extent_of(axis)) for axis in order})

    def emit_tile(point: AxisIndices) -> None:
        prefetch_gathered_rows(kernel, tile, point)
        body_class = SerializedScatterBody if lanes_conflict else ExclusiveScatterBody
        body_class(kernel, point, make_axis_guards(point)).emit_outputs()

    return LaunchConfig(distribute_blocks(kernel, blocking, tile, emit_tile), 1)


def _is_conflict_free(accesses: AccessAnalysis, store: fused.StoreOp, axis: Axis) -> bool:
    """Return whether one index of the destination is injective in `axis`, and the same in every store to it."""

    def get_access(op: fused.StoreOp) -> Access:
        return op.access.data.substitute(
            {variable: accesses.get_variable(symbol) for variable, symbol in op.get_bindings()}
        )

    store_indices = [
        get_access(op).indices for op in accesses.node.iter_stores() if op.destination is store.destination
    ]
    return any(
        len({*column}) == 1
        and accesses.get_atom(axis) in column[0].variables
        and get_mixed_radix_terms(column[0]) is not None
        for column in zip(*store_indices, strict=True)
    )
