"""Multistage kernels on CPUs. A workgroup runs all stages on one batch element, so intermediates stay in its cache.

Expensive values that do not vary with the batch, such as FFT twiddle factors, are first stored in lookup tables.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import gcd

from xdsl.ir import Block, SSAValue

from gaia.dialects.elements import DType, bytes_of, dtype_of, get_real_dtype, kind
from gaia.dialects.index import ZERO, Access, Index, count_iterations, extent_of, linearize
from gaia.dialects.operation import get_int
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import Axis, MemoryAccess
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, KernelScope, LaunchConfig, TileBody
from gaia.passes.scheduling.common.multistage_matching import BatchSplit, KernelStage, StageChain, get_batch_stride
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    MIN_THREAD_INSTRUCTIONS,
    AxisIndices,
    Blocking,
    VectorTile,
    distribute_range,
    for_each_tile,
    make_axis_guards,
    make_bounds_guards,
)
from gaia.passes.scheduling.cpu.prefetch import find_sequential_accesses, prefetch_at_offset
from gaia.passes.scheduling.cpu.vectorization import MIN_VECTOR_EXTENT, choose_vector_axis

MAX_BYTES_PER_BATCH = 256 << 10
"""The limit on one batch element of an intermediate tensor, and on all lookup tables together."""

MIN_BATCHES_FOR_TABLES = 4
MIN_TABULATED_INSTRUCTIONS = 8
"""A cheaper operator is recomputed and gets no lookup table."""


def make_multistage_target(target: Target) -> Target:
    return replace(target, shared_bytes=MAX_BYTES_PER_BATCH)


class CpuStageBuilder(KernelBuilder):
    """One stage's part of the chain's kernel."""

    def __init__(self, parent: CpuMultistageKernel, stage: KernelStage, batch_split: BatchSplit) -> None:
        super().__init__(stage.node, parent.target, parent, stage.accesses)
        self.parent = parent
        self.batch_split = batch_split
        order = self.accesses.sort_by_stride(list(batch_split.inner_extents))
        wide_axes = [axis for axis in order if self.count_lanes(axis) >= MIN_VECTOR_EXTENT] or order
        vector_axes = [choose_vector_axis(self.accesses, wide_axes)] if order else []
        self.tile = VectorTile([{axis: self.count_lanes(axis)} for axis in vector_axes])
        self.blocking = Blocking({axis: batch_split.inner_extents[axis] for axis in order})
        self.tables: dict[SSAValue, tuple[SSAValue, list[Axis]]] = {}

    def count_lanes(self, axis: Axis) -> int:
        """Return the tile size along `axis`.

        If it is also a batch axis, a tile must not cross into the next element.
        """
        size = self.batch_split.inner_extents[axis]
        return gcd(size, LANES) if axis in self.batch_split.batch_extents else min(size, LANES)

    @property
    def is_batch_minor(self) -> bool:
        """Whether adjacent elements of a large tensor belong to different batch elements."""
        inner_axes = self.batch_split.inner_extents
        batch_axes = self.batch_split.batch_extents
        global_accesses = (
            access for access in self.accesses.dominant_accesses if access.tensor not in self.parent.buffers
        )
        return any(
            access.fastest_axis in batch_axes
            and access.fastest_axis not in inner_axes
            and access.strides.keys() & inner_axes
            for access in global_accesses
        )

    @property
    def prefetched_accesses(self) -> list[MemoryAccess]:
        """The accesses to prefetch. A stage reads in many short runs, which hardware prefetchers do not predict."""
        large = (
            access for access in find_sequential_accesses(self.accesses, self.tile) if access.tensor in self.parameters
        )
        real = (access for access in large if _count_components(access.tensor) == 1 or access.address.offset % 2 == 0)
        return [access for access in real if access.strides.keys() & self.batch_split.batch_extents]

    def fill_tables(self, free_bytes: int) -> int:
        """Emit the lookup tables that fit in `free_bytes`, and return the bytes that remain."""
        axes_of = self.accesses.axes_of
        unbatched_axes = self.batch_split.inner_extents.keys() - self.batch_split.batch_extents.keys()
        by_axes: dict[tuple[Axis, ...], list[SSAValue]] = {}
        for op in self.node.body.block.ops:
            is_expensive = (
                isinstance(op, fused.ApplyOp) and op.scalar_operator.instruction_count >= MIN_TABULATED_INSTRUCTIONS
            )
            if is_expensive and (value := op.results[0]) and axes_of[value] and axes_of[value] <= unbatched_axes:
                axes = [axis for axis in self.blocking.sizes if axis in axes_of[value]]
                if (free_bytes := free_bytes - count_iterations(axes) * dtype_of(value).itemsize) >= 0:
                    self.tables[value] = self.builder.allocate_shared(list(map(extent_of, axes)), dtype_of(value)), axes
                    by_axes.setdefault(tuple(axes), []).append(value)

        def store_entries(values: list[SSAValue], point: AxisIndices) -> None:
            body = TileBody(self, point, make_axis_guards(point))
            for value in values:
                self.builder.emit_store(
                    self.tables[value][0], list(point.values()), body.get_scalar(value), make_bounds_guards(point)
                )

        for order, values in by_axes.items():
            tile = VectorTile([{order[-1]: self.count_lanes(order[-1])}])
            blocking = Blocking({axis: extent_of(axis) for axis in order})
            for_each_tile(self, blocking, dict.fromkeys(order, ZERO), tile, partial(store_entries, values))
        return free_bytes

    def emit_stage(self, batch_index: Index) -> None:
        origin = dict.fromkeys(list[Axis](self.node.parallel_axes), ZERO) | self.batch_split.compute_axis_indices(
            batch_index, ZERO
        )

        def emit_tile(point: AxisIndices) -> None:
            body = CpuMultistageBody(self, {**origin, **point}, batch_index)
            for value, (buffer, axes) in self.tables.items():
                table_point = {axis: point[axis] for axis in axes}
                body.value_map[value] = self.builder.emit_load(
                    buffer, list(table_point.values()), make_bounds_guards(table_point)
                )
            for access in self.prefetched_accesses:
                batch_stride = get_batch_stride(access.tensor, self.parent.chain.batch_size)
                prefetch_at_offset(self, access.tensor, body.map_access(access.op), batch_stride)
            body.emit_outputs()

        self.valid_region.emit_if_valid(
            origin, self.blocking.sizes, lambda: for_each_tile(self, self.blocking, origin, self.tile, emit_tile)
        )


class CpuMultistageBody(TileBody):
    def __init__(self, kernel: CpuStageBuilder, point: AxisIndices, batch_index: Index) -> None:
        super().__init__(kernel, point, make_axis_guards(point))
        self.parent = kernel.parent
        self.batch_index = batch_index

    def _locate_in_buffer(self, tensor: SSAValue, access: Access) -> tuple[SSAValue, list[Index]]:
        """Return the buffer and the indices. Complex numbers are stored planar, so that vectors need no shuffles."""
        offset = linearize(access.indices, fused.get_indexed_shape(tensor))
        offset -= self.batch_index * get_batch_stride(tensor, self.parent.chain.batch_size)
        return self.parent.buffers[tensor], [offset % _count_components(tensor), offset // _count_components(tensor)]

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        if op.source not in self.parent.buffers:
            return super().emit_load(op, access)
        return self.builder.emit_load(*self._locate_in_buffer(op.source, access), access.guards)

    def flush_stores(self) -> None:
        for op, access, value in sorted(self.pending_stores, key=lambda store: get_int(store[0].output)):
            if op.destination in self.parent.buffers:
                with self.builder.use_location(op.location):
                    self.builder.emit_store(*self._locate_in_buffer(op.destination, access), value, access.guards)
        self.pending_stores = [store for store in self.pending_stores if store[0].destination in self.parent.parameters]
        super().flush_stores()


def _count_components(tensor: SSAValue) -> int:
    return 2 if kind(dtype_of(tensor)) == "c" else 1


class CpuMultistageKernel(KernelScope):
    """Builds the `domain.func` that runs all stages of `chain`."""

    def __init__(self, chain: StageChain, target: Target) -> None:
        super().__init__([*chain.inputs, *chain.outputs], chain.stages[-1].node.location, target)
        self.chain = chain
        self.buffers = self._allocate_buffers()
        self.stages = [
            CpuStageBuilder(self, *stage_and_split)
            for stage_and_split in zip(chain.stages, chain.batch_splits, strict=True)
        ]

    def _allocate_buffers(self) -> Mapping[SSAValue, SSAValue]:
        """Return a buffer for each intermediate tensor. It is reused after the last stage that loads the tensor."""
        chain = self.chain
        buffers = dict[SSAValue, SSAValue]()
        last_reader = {tensor: stage for stage in chain.stages for tensor in stage.node.inputs}
        free_lists: dict[tuple[tuple[int, int], DType], list[SSAValue]] = {}

        def get_buffer_type(tensor: SSAValue) -> tuple[tuple[int, int], DType]:
            length = get_batch_stride(tensor, chain.batch_size) // _count_components(tensor)
            return (_count_components(tensor), length + LANES), get_real_dtype(dtype_of(tensor))

        for stage in chain.stages:
            for result in (value for value in stage.node.results if value in chain.intermediates):
                free_list = free_lists.get(get_buffer_type(result))
                buffers[result] = (
                    free_list.pop() if free_list else self.builder.allocate_shared(*get_buffer_type(result))
                )
            for tensor in stage.node.inputs:
                if tensor in chain.intermediates and last_reader[tensor] is stage:
                    free_lists.setdefault(get_buffer_type(tensor), []).append(buffers[tensor])
        return buffers

    @property
    def is_profitable(self) -> bool:
        """Whether each stage fills its vectors from one batch element, and the buffers fit in the cache."""
        fills_vectors = all(max(stage.tile.sizes.values(), default=1) >= MIN_VECTOR_EXTENT for stage in self.stages)
        is_batch_major = not any(stage.is_batch_minor for stage in self.stages)
        return (
            (fills_vectors or self.chain.batch_size == 1)
            and is_batch_major
            and sum(map(bytes_of, {*self.buffers.values()})) <= 3 * MAX_BYTES_PER_BATCH
        )


def emit_multistage(chain: StageChain, target: Target) -> tuple[Block, LaunchConfig] | None:
    """Return the kernel's body and launch configuration, or None if fusing `chain` is not profitable."""
    if not (kernel := CpuMultistageKernel(chain, target)).is_profitable:
        return None
    instructions_per_batch = sum(
        stage.batch_split.inner_size * stage.accesses.dynamic_instructions for stage in kernel.stages
    )
    batches_per_workgroup = clamp(
        ceil_divide(MIN_THREAD_INSTRUCTIONS, instructions_per_batch),
        ceil_divide(chain.batch_size, 2 * target.compute_unit_count),
        chain.batch_size,
    )
    free_bytes = MAX_BYTES_PER_BATCH
    for stage in kernel.stages if batches_per_workgroup >= MIN_BATCHES_FOR_TABLES else ():
        free_bytes = stage.fill_tables(free_bytes)

    def emit_batch(batch_index: Index) -> None:
        for stage in kernel.stages:
            stage.emit_stage(batch_index)

    return kernel.block, LaunchConfig(
        distribute_range(kernel.builder, chain.batch_size, batches_per_workgroup, emit_batch), 1
    )
