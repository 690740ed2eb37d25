"""The CPU schedule of reductions and scans.

One that fits in a tile is read once; any other has a loop for each pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.elements import dtype_of
from gaia.dialects.index import ZERO, Index, count_iterations, extent_of
from gaia.dialects.rounding import round_up
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.accesses import Axes, compute_backward_slice
from gaia.passes.analysis.reduction_passes import plan_reduction_passes
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.cpu import loop_nests
from gaia.passes.scheduling.cpu.loop_nests import (
    AxisIndices,
    Blocking,
    VectorTile,
    distribute_blocks,
    for_each_tile,
    make_axis_guards,
)
from gaia.passes.scheduling.cpu.prefetch import find_prefetch_streams
from gaia.passes.scheduling.cpu.reduction_loops import ReductionLoopEmitter, find_values_to_cache, iter_required_values
from gaia.passes.scheduling.gpu.reduction import MAX_SUM_BLOCK_LENGTH, ReductionBody

MAX_CACHED_BYTES = 512 << 10
"""The limit on the values that one reduction pass caches for later ones."""

COLUMN_BLOCK_ROWS = 8
"""The rows of a column block that are read together. Hardware prefetchers track only a few streams."""


@dataclass(frozen=True)
class CpuReductionConfig:
    parallel_axes: Axes
    reduction_axes: Axes
    tile: VectorTile
    column_block_size: int = 0
    """If nonzero, the number of columns whose accumulators are kept in memory."""
    unrolled_axes: Axes = ()

    @property
    def is_resident(self) -> bool:
        """Whether the tile's last axis group covers all the reduction axes."""
        return all(self.tile.axis_groups[-1].get(axis, 1) >= extent_of(axis) for axis in self.reduction_axes)


def emit_reduction(kernel: KernelBuilder, config: CpuReductionConfig) -> LaunchConfig:
    point_count = loop_nests.choose_workgroup_points(
        kernel,
        count_iterations(config.parallel_axes),
        kernel.accesses.dynamic_instructions * count_iterations(config.reduction_axes),
    )
    if config.column_block_size:
        outer_blocking = Blocking.cover_axes(config.parallel_axes[:-1], point_count // config.column_block_size)
        column_axis = config.parallel_axes[-1]
        blocking = Blocking({**outer_blocking.sizes, column_axis: config.column_block_size})
        emitters = _make_loop_emitters(kernel, config)
        origin = blocking.compute_origin(kernel.builder.emit_workgroup_id(blocking.block_count))
        for_each_tile(
            kernel,
            outer_blocking,
            origin,
            VectorTile([]),
            lambda point: ColumnBlockEmitter(kernel, config, {**origin, **point}).emit_block(emitters),
        )
        return LaunchConfig(blocking.block_count, 1)
    blocking = Blocking.cover_axes(config.parallel_axes, point_count, config.tile.sizes)
    if config.is_resident:
        emit_tile = partial(_emit_resident_reduction, kernel, config)
        return LaunchConfig(distribute_blocks(kernel, blocking, config.tile, emit_tile), 1, is_pointwise=True)
    emit_tile = partial(_emit_looped_reduction, kernel, _make_loop_emitters(kernel, config))
    return LaunchConfig(distribute_blocks(kernel, blocking, config.tile, emit_tile), 1)


def _emit_resident_reduction(kernel: KernelBuilder, config: CpuReductionConfig, point: AxisIndices) -> None:
    point = {**dict.fromkeys(config.reduction_axes, ZERO), **config.tile.emit_offsets(kernel.builder), **point}
    ReductionBody(kernel, point, make_axis_guards(point), config.tile.layout).emit_outputs()


def _make_loop_emitters(kernel: KernelBuilder, config: CpuReductionConfig) -> list[ReductionLoopEmitter]:
    accesses = kernel.accesses
    sizes = config.tile.sizes
    tiles_per_block = COLUMN_BLOCK_ROWS if config.column_block_size else MAX_SUM_BLOCK_LENGTH
    blocking = Blocking.cover_axes(
        config.reduction_axes, tiles_per_block * prod(sizes.get(axis, 1) for axis in config.reduction_axes), sizes
    )
    emitters = [
        ReductionLoopEmitter(kernel, reduction_pass, blocking, config.tile, config.unrolled_axes)
        for reduction_pass in plan_reduction_passes(accesses)
    ]
    streams = [
        stream
        for stream in find_prefetch_streams(accesses, config.tile)
        if stream.strides.keys() & config.reduction_axes
    ]
    for emitter in emitters:
        ops = {
            *compute_backward_slice(iter_required_values(accesses, emitter.reduction_pass, {})),
            *emitter.reduction_pass.effects,
        }
        emitter.prefetched_accesses = [stream for stream in streams if stream.op in ops]
        emitter.is_column_blocked = bool(config.column_block_size)
        streams = [stream for stream in streams if config.column_block_size or stream.op not in ops]
    if sizes.keys().isdisjoint(config.parallel_axes):
        _allocate_value_caches(
            kernel, emitters, [round_up(extent_of(axis), sizes.get(axis, 1)) for axis in config.reduction_axes]
        )
    return emitters


def _allocate_value_caches(
    kernel: KernelBuilder, emitters: Sequence[ReductionLoopEmitter], shape: Sequence[int]
) -> None:
    producers = find_values_to_cache(kernel.accesses, [emitter.reduction_pass for emitter in emitters])
    caches = dict[SSAValue, SSAValue]()
    if prod(shape) * sum(dtype_of(value).itemsize for value in producers) > MAX_CACHED_BYTES:
        return
    for emitter in emitters:
        values = iter_required_values(kernel.accesses, emitter.reduction_pass, caches)
        emitter.input_caches = {value: caches[value] for value in values if value in caches}
        emitter.output_caches = {
            value: kernel.builder.allocate_shared(shape, dtype_of(value))
            for value in producers
            if producers[value] is emitter.reduction_pass
        }
        caches |= emitter.output_caches


def _emit_epilogue(outer_body: TileBody, emitters: Sequence[ReductionLoopEmitter]) -> None:
    emitted_ops = {op for emitter in emitters for op in emitter.reduction_pass.effects}
    outer_body.emit_outputs(op for op in outer_body.kernel.node.body.block.ops if op not in emitted_ops)


def _emit_looped_reduction(kernel: KernelBuilder, emitters: Sequence[ReductionLoopEmitter], point: AxisIndices) -> None:
    outer_body = TileBody(kernel, point, make_axis_guards(point))
    for emitter in emitters:
        outer_body.value_map.update(emitter.emit_pass(outer_body))
    _emit_epilogue(outer_body, emitters)


class ColumnBlockEmitter:
    """Reduces many adjacent columns, visiting all of them for one block of rows before the next."""

    def __init__(self, kernel: KernelBuilder, config: CpuReductionConfig, origin: AxisIndices) -> None:
        self.kernel = kernel
        self.builder = kernel.builder
        self.config = config
        self.origin = origin
        self.result_buffers: dict[SSAValue, SSAValue] = {}
        """By reduction result of an earlier pass, the buffer that holds it."""

    def emit_block(self, emitters: Sequence[ReductionLoopEmitter]) -> None:
        for emitter in emitters:
            self.emit_pass(emitter)
        self.for_each_vector(lambda outer_body, _: _emit_epilogue(outer_body, emitters))

    def for_each_vector(self, action: Callable[[TileBody, Index], None]) -> None:
        column_axis = self.config.parallel_axes[-1]

        def emit_iteration(point: AxisIndices) -> None:
            outer_body = TileBody(self.kernel, {**self.origin, **point}, make_axis_guards(point))
            column = point[column_axis] - self.origin[column_axis]
            outer_body.value_map.update(
                zip(self.result_buffers, self.load_state(self.result_buffers.values(), column), strict=True)
            )
            action(outer_body, column)

        blocking = Blocking({column_axis: self.config.column_block_size})
        for_each_tile(self.kernel, blocking, self.origin, self.config.tile, emit_iteration)

    def load_state(self, buffers: Iterable[SSAValue], column: Index) -> list[Scalar]:
        return [self.builder.emit_load(buffer, [column]) for buffer in buffers]

    def store_state(self, buffers: Iterable[SSAValue], column: Index, values: Iterable[Scalar]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            self.builder.emit_store(buffer, [column], value)

    def emit_pass(self, emitter: ReductionLoopEmitter) -> None:
        builder = self.builder
        shape = [self.config.column_block_size]
        state_buffers = [builder.allocate_shared(shape, value.dtype) for value in emitter.make_initial_state()]
        result_buffers = {
            value: builder.allocate_shared(shape, dtype_of(value))
            for op in emitter.reduction_pass.accumulates
            for value in op.results
        }

        def accumulate_block(block_index: Index, outer_body: TileBody, column: Index) -> None:
            emitter.hoist_invariants(outer_body)
            state = emitter.accumulate_block(outer_body, block_index, self.load_state(state_buffers, column))
            self.store_state(state_buffers, column, state)

        def store_results(outer_body: TileBody, column: Index) -> None:
            results = emitter.finalize_results(outer_body, self.load_state(state_buffers, column))
            self.store_state(result_buffers.values(), column, [results[value] for value in result_buffers])

        self.for_each_vector(lambda _, column: self.store_state(state_buffers, column, emitter.make_initial_state()))
        builder.emit_for_each(
            emitter.blocking.block_count,
            lambda block_index: self.for_each_vector(partial(accumulate_block, block_index)),
        )
        self.for_each_vector(store_results)
        self.result_buffers.update(result_buffers.items())
