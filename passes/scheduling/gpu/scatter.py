"""Privatized scatter, for many updates to few elements. Each workgroup accumulates into bins in shared memory.

If there is enough shared memory, each lane of a subgroup has a replica of the bins in its own bank, so that no two
lanes conflict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import BOOL, I32, DType, dtype_of, get_unsigned_dtype, kind
from gaia.dialects.index import Index, count_iterations, delinearize, extent_of, less_than, linearize
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.fused import get_indexed_shape, get_register_dtype
from gaia.dialects.opnode.matching import match_apply, match_constant
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two, round_up
from gaia.dialects.scalars import COMBINERS, Combiner, Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody

_MIN_POINTS_PER_BIN = 4
"""The updates per bin that a workgroup needs to amortize clearing the bin and flushing it."""

_LOAD_BYTES_PER_THREAD = 64
"""What a thread loads before it accumulates. With two workgroups on an SM, it has no registers for more."""

_WORKGROUP_SIZE = 1024
_RESERVED_BYTES = 1024

_MAX_LIGHT_INSTRUCTIONS = 64
"""A shorter body leaves enough registers for two workgroups on an SM."""


@dataclass(frozen=True)
class PrivateBins:
    """A workgroup's private copy of one output."""

    combiner: Combiner
    size: int
    dtype: DType

    @property
    def identity(self) -> float:
        return self.combiner.get_identity([self.dtype])[0]


@dataclass(frozen=True)
class ScatterConfig:
    axis_order: tuple[Axis, ...]
    bins: Mapping[SSAValue, PrivateBins]
    replica_count: int
    workgroup_count: int
    thread_count: int
    vectors_per_thread: int
    vector_width: int
    occupancy: int


class PrivatizedScatterBody(TileBody):
    def __init__(
        self,
        kernel: KernelBuilder,
        value_map: Mapping[SSAValue, Index],
        axis_guards: Iterable[AxisGuard],
        buffers: Mapping[SSAValue, SSAValue],
        replica_index: Index,
    ) -> None:
        super().__init__(kernel, value_map, axis_guards)
        self.buffers = buffers
        self.replica_index = replica_index

    def flush_stores(self) -> None:
        binned_stores = [store for store in self.pending_stores if store[0].destination in self.buffers]
        self.pending_stores = [store for store in self.pending_stores if store[0].destination not in self.buffers]
        for op, access, value in binned_stores:
            buffer = self.buffers[op.destination]
            index = linearize(access.indices, get_indexed_shape(op.destination))
            with self.builder.use_location(op.location):
                value = value.cast(dtype_of(buffer))
                self.builder.emit_store(buffer, [index, self.replica_index], value, access.guards, op.combiner_name)
        super().flush_stores()


def emit_scatter(
    kernel: KernelBuilder, config: ScatterConfig, prefetch: Callable[[TileBody], None] = lambda _: None
) -> LaunchConfig:
    """Emit the kernel. `prefetch` is called with the body of each tile before the tile is emitted."""
    builder = kernel.builder
    replica_count = config.replica_count
    layout = Layout.of(
        [register_digit(config.vectors_per_thread)],
        [thread_digit(config.thread_count)],
        [register_digit(config.vector_width)],
    )
    vector, thread, lane = builder.emit_iotas(layout, 3)
    buffers = {
        output: builder.allocate_shared([bins.size, replica_count], bins.dtype) for output, bins in config.bins.items()
    }

    def clear_bins(output: SSAValue, step: Index) -> None:
        bins = config.bins[output]
        index = step * config.thread_count + thread
        guards = [less_than(index, bins.size * replica_count)]
        identity = builder.emit_literal(bins.identity, bins.dtype)
        builder.emit_store(buffers[output], [index // replica_count, index % replica_count], identity, guards)

    def flush_bins(output: SSAValue, step: Index) -> None:
        bins = config.bins[output]
        index = step * config.thread_count + thread
        guards = [less_than(index, bins.size)]
        combiner = bins.combiner
        # Adjacent threads start at different replicas, and therefore in different banks.
        partials = [
            [builder.emit_load(buffers[output], [index, (thread + replica_index) % replica_count], guards)]
            for replica_index in range(replica_count)
        ]
        (total,) = reduce(combiner.combine_states, partials)
        indices = delinearize(index, get_indexed_shape(output))
        value = total.cast(get_register_dtype(output))
        has_update = builder.emit_guard(_differs_from_identity(total, bins))
        builder.emit_store(
            kernel.parameters[output],
            indices,
            value,
            [*guards, has_update],
            combiner.name,
        )

    point_count = count_iterations(config.axis_order)
    tile_size = prod(layout.shape)

    def accumulate_tile(first: Index | int, is_guarded: bool) -> None:
        position = first + (vector * config.thread_count + thread) * config.vector_width + lane
        axis_guards = [(config.axis_order, less_than(position, point_count))] if is_guarded else []
        point = delinearize_axes(position, config.axis_order)
        body = PrivatizedScatterBody(kernel, point, axis_guards, buffers, thread % replica_count)
        prefetch(body)
        body.emit_outputs()

    for output, bins in config.bins.items():
        builder.emit_for_each(ceil_divide(bins.size * replica_count, config.thread_count), partial(clear_bins, output))
    builder.emit_barrier()
    workgroup_id = builder.emit_workgroup_id(config.workgroup_count)
    tile_count = point_count // tile_size
    step_count = ceil_divide(tile_count, config.workgroup_count)

    def emit_iteration(step: Index) -> None:
        # Concurrent workgroups read adjacent tiles at each step. A CPU thread reads one contiguous range.
        tile_index = (
            step * config.workgroup_count + workgroup_id
            if config.thread_count > 1
            else workgroup_id * step_count + step
        )
        builder.emit_if(
            [less_than(tile_index, tile_count)],
            (),
            lambda _: accumulate_tile(kernel.clamp_index(tile_index, tile_count) * tile_size, False),
        )

    builder.emit_for_each(step_count, emit_iteration, unroll=1)
    if point_count % tile_size:
        builder.emit_if(
            [workgroup_id - (config.workgroup_count - 1)], (), lambda _: accumulate_tile(tile_count * tile_size, True)
        )
    builder.emit_barrier()
    for output, bins in config.bins.items():
        builder.emit_for_each(ceil_divide(bins.size, config.thread_count), partial(flush_bins, output))
    return LaunchConfig(config.workgroup_count, config.thread_count, config.occupancy)


def _differs_from_identity(total: Scalar, bins: PrivateBins) -> Scalar:
    """Return whether combining `total` into the output could change it."""
    bits = get_unsigned_dtype(bins.dtype)
    return total.bitcast(bits).ne(total.as_scalar(bins.identity).bitcast(bits))


def _is_zero_or_one(value: SSAValue) -> bool:
    """Whether the integer `value` is known to be 0 or 1."""
    if source := match_apply(value, "cast"):
        return dtype_of(source[0]) == BOOL
    return match_constant(value) in (0, 1)


def _find_private_bins(node: fused.FusedOp, point_count: int) -> dict[SSAValue, PrivateBins]:
    """Return bins for each output whose stores all have the same combiner. Counts that fit in 32 bits use i32."""
    bins: dict[SSAValue, PrivateBins] = {}
    for output in node.results:
        stores = [op for op in node.iter_stores() if op.destination is output]
        combiners = {op.combiner for op in stores}
        dtype = get_register_dtype(output)
        if len(combiners) == 1 and (combiner := combiners.pop()) and all(op.parent_op() is node for op in stores):
            is_count = (
                kind(dtype) in "iu" and combiner.data == "sum" and all(_is_zero_or_one(op.value) for op in stores)
            )
            fits_i32 = is_count and point_count * len(stores) < 1 << 31
            bins[output] = PrivateBins(
                COMBINERS[combiner.data], prod(get_indexed_shape(output)), I32 if fits_i32 else dtype
            )
    return bins


def choose_scatter_config(accesses: AccessAnalysis, target: Target) -> ScatterConfig | None:
    """Return None unless some bins fit in shared memory and each workgroup has several updates for each bin."""
    if not accesses.node.operands:
        return None
    order = accesses.sort_by_stride(accesses.node.parallel_axes)
    point_count = count_iterations(order)
    used_bytes = 0
    bins = {}
    for output, candidate in sorted(
        _find_private_bins(accesses.node, point_count).items(), key=lambda pair: pair[1].size
    ):
        fits = used_bytes + candidate.size * candidate.dtype.itemsize + _RESERVED_BYTES <= target.shared_bytes
        if fits and point_count >= _MIN_POINTS_PER_BIN * max(candidate.size, 16) * target.compute_unit_count:
            bins[output] = candidate
            used_bytes = used_bytes + round_up(candidate.size * candidate.dtype.itemsize, 128)
    if not bins:
        return None
    # Points that are adjacent in memory and update adjacent bins are already in different banks.
    stores = [access for access in accesses.memory_accesses if access.tensor in bins]
    is_conflict_free = (
        all(store.fastest_axis is order[-1] for store in stores) and extent_of(order[-1]) >= target.subgroup_size > 1
    )
    thread_count = min(_WORKGROUP_SIZE, target.max_threads)
    width = 1 if is_conflict_free else min(accesses.choose_vector_width(order, target.vector_bytes), 4)
    load_bytes = sum(
        access.itemsize for access in accesses.memory_accesses if isinstance(access.op, fused.LoadOp) and access.strides
    )
    max_vectors = point_count // (target.compute_unit_count * thread_count * width)
    vectors_per_thread = clamp(
        min(_LOAD_BYTES_PER_THREAD // (max(load_bytes, 8) * width), max_vectors),
        1,
        8,
    )
    # An SM's updates amortize this many sets of bins. They go first to a second workgroup, then to replicas.
    max_bin_sets = point_count // (
        _MIN_POINTS_PER_BIN * sum(chosen.size for chosen in bins.values()) * target.compute_unit_count
    )
    is_light = accesses.static_instructions < _MAX_LIGHT_INSTRUCTIONS and load_bytes * width <= _LOAD_BYTES_PER_THREAD
    occupancy = clamp(min(target.shared_bytes // (used_bytes + _RESERVED_BYTES), max_bin_sets), 1, 2 if is_light else 1)
    max_replicas = min((target.shared_bytes // occupancy - _RESERVED_BYTES) // used_bytes, max_bin_sets // occupancy)
    replica_count = 1 if is_conflict_free else floor_power_of_two(min(max_replicas, 32))
    workgroup_count = min(
        occupancy * target.compute_unit_count, max(point_count // (vectors_per_thread * thread_count * width), 1)
    )
    return ScatterConfig(
        tuple(order), bins, replica_count, workgroup_count, thread_count, vectors_per_thread, width, occupancy
    )
