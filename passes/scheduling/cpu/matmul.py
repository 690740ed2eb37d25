"""Matmul on CPUs. A workgroup takes one block of the result, and iterates over K in blocks that fit its cache.

The operand that varies with N is packed into panels, and the other into rows unless it is already K-major in memory.
Packing evaluates the operand, so views, padding, convolution windows and dequantization need no special case. The
microkernel accumulates a few rows times one panel in registers. The epilogue is elementwise on the finished sums.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import dtype_of
from gaia.dialects.index import ZERO, Index, as_index, at_least, extent_of, linearize
from gaia.dialects.rounding import ceil_divide, round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import CPU_CACHE_LINE_BYTES
from gaia.passes.analysis.accesses import Axis, MemoryAccess, delinearize_axes
from gaia.passes.analysis.matmul import MatmulTerm
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    AxisIndices,
    Blocking,
    VectorTile,
    clamp_to_extent,
    for_each_tile,
    make_axis_guards,
    make_bounds_guards,
)
from gaia.passes.scheduling.cpu.microkernel import compute_pitch, emit_microkernel
from gaia.passes.scheduling.cpu.prefetch import (
    find_dense_load,
    prefetch_at_offset,
    prefetch_block_slice,
    prefetch_next_rows,
)


@dataclass(frozen=True)
class CopyNest:
    """The loop nest that packs an operand or evaluates the epilogue."""

    order: Sequence[Axis]
    tile: VectorTile
    unrolled_axes: Sequence[Axis] = ()


@dataclass(frozen=True)
class CpuMatmulConfig:
    matmuls: Sequence[MatmulTerm]
    """Each left operand varies with the rows, and each right one with the columns."""
    batch_blocking: Blocking
    m_blocking: Blocking
    n_blocking: Blocking
    k_blocking: Blocking
    register_rows: int
    register_columns: int
    """With `register_rows`, the shape of the microkernel's accumulators."""
    packed_operands: dict[SSAValue, CopyNest]
    epilogue: CopyNest
    streamed_operands: Mapping[SSAValue, MemoryAccess]
    """The right operands that are read in place, since too few rows would reuse their packed panels."""

    @property
    def output_blocking(self) -> Blocking:
        """The blocks of the result. M is innermost, so consecutive blocks share their columns."""
        return Blocking({**self.batch_blocking.sizes, **self.n_blocking.sizes, **self.m_blocking.sizes})


def emit_matmul(kernel: KernelBuilder, config: CpuMatmulConfig) -> LaunchConfig:
    blocking = config.output_blocking
    origin = blocking.compute_origin(kernel.builder.emit_workgroup_id(blocking.block_count))
    kernel.valid_region.emit_if_valid(
        origin, blocking.sizes, lambda: MatmulBlockEmitter(kernel, config, origin).emit_block()
    )
    return LaunchConfig(blocking.block_count, 1)


def _linearize_in_block(blocking: Blocking, origin: AxisIndices, point: AxisIndices) -> Index:
    """Return the row-major index of `point` within the block at `origin`."""
    return linearize([point[axis] - origin[axis] for axis in blocking.sizes], blocking.shape)


class MatmulBlockEmitter:
    def __init__(self, kernel: KernelBuilder, config: CpuMatmulConfig, origin: AxisIndices) -> None:
        self.kernel = kernel
        self.config = config
        self.origin = origin
        self.builder = kernel.builder
        self.batch_indices = {axis: origin[axis] for axis in config.batch_blocking.sizes}
        m_size = prod(config.m_blocking.shape)
        k_size = prod(config.k_blocking.shape)
        n_size = round_up(prod(config.n_blocking.shape), config.register_columns)
        inner_n_size = config.n_blocking.shape[-1]
        # A vector must not straddle two panels. If one would, the right operand is packed row-major.
        self.uses_panels = config.register_columns % LANES == 0 and (
            len(config.n_blocking.shape) == 1 or inner_n_size % LANES == 0
        )
        right_shape = (
            [n_size // config.register_columns, k_size, config.register_columns]
            if self.uses_panels
            else [1, k_size, compute_pitch(n_size)]
        )
        self.left_operands = {matmul.left for matmul in config.matmuls}
        self.buffers = {
            value: self.builder.allocate_shared(
                [m_size, compute_pitch(k_size)] if value in self.left_operands else right_shape, dtype_of(value)
            )
            for value in config.packed_operands
        }
        self.accumulators = {
            matmul: self.builder.allocate_shared([m_size, compute_pitch(n_size)], dtype_of(matmul.left))
            for matmul in config.matmuls
        }
        self.lane = self.builder.emit_iota(Layout.of([register_digit(config.register_columns)]), -1)
        self.panel_count = (
            self.count_valid_points(config.n_blocking, origin) + config.register_columns - 1
        ) // config.register_columns
        operands = (operand for matmul in config.matmuls for operand in (matmul.left, matmul.right))
        loads = {
            operand: find_dense_load(kernel.accesses, operand)
            for operand in operands
            if operand not in config.streamed_operands
        }
        self.prefetched_loads = {value: load for value, load in loads.items() if load}
        """By operand, the load to prefetch during the microkernel."""

    def count_valid_points(self, blocking: Blocking, origin: AxisIndices) -> Index:
        """Return how many points of the block at `origin` are in bounds. They form a prefix of the block."""
        count = as_index(1)
        for axis, size in zip(blocking.sizes, blocking.shape, strict=True):
            start = origin[axis]
            if count.is_constant and count.offset == 1 and (stop := self.kernel.valid_region.find_upper_bound(axis)):
                count = clamp_to_extent(self.builder, stop - start, size + 1)
            elif extent_of(axis) % size == 0:
                count *= size
            else:
                count *= clamp_to_extent(self.builder, extent_of(axis) - start, size + 1)
        return count

    def get_panel_indices(self, panel: Index, k: Index) -> list[Index]:
        return (
            [panel, k, self.lane] if self.uses_panels else [ZERO, k, panel * self.config.register_columns + self.lane]
        )

    def emit_block(self) -> None:
        self.clear_padding_columns()
        k_blocking = self.config.k_blocking
        valid_region = self.kernel.valid_region
        self.builder.emit_for_each(
            k_blocking.block_count,
            lambda block_index: valid_region.emit_if_valid(
                k_blocking.compute_origin(block_index), k_blocking.sizes, partial(self.accumulate_k_block, block_index)
            ),
        )
        self.for_each_point(self.config.epilogue, self.origin, self.emit_epilogue)

    def clear_padding_columns(self) -> None:
        """Zero the last panel. Its padding is unused, but stale subnormal values there would slow the FMAs."""
        builder = self.builder
        config = self.config
        if self.count_valid_points(config.n_blocking, self.origin).divisor % config.register_columns == 0:
            return
        last_panel = clamp_to_extent(builder, self.panel_count - 1, self.panel_count.high)

        def clear_row(k: Index) -> None:
            for value in (value for value in self.buffers if value not in self.left_operands):
                builder.emit_store(
                    self.buffers[value], self.get_panel_indices(last_panel, k), builder.emit_literal(0, dtype_of(value))
                )

        builder.emit_for_each(prod(config.k_blocking.shape), clear_row)

    def for_each_point(self, nest: CopyNest, origin: AxisIndices, action: Callable[[AxisIndices], None]) -> None:
        sizes = {**self.config.m_blocking.sizes, **self.config.n_blocking.sizes, **self.config.k_blocking.sizes}
        blocking = Blocking({axis: sizes[axis] for axis in nest.order})
        for_each_tile(self.kernel, blocking, origin, nest.tile, action, nest.unrolled_axes)

    def make_body(self, point: AxisIndices) -> TileBody:
        return TileBody(self.kernel, {**self.batch_indices, **point}, make_axis_guards(point))

    def pack_operand(self, value: SSAValue, origin: AxisIndices, point: AxisIndices) -> None:
        config = self.config
        k = _linearize_in_block(self.config.k_blocking, origin, point)
        if value in self.left_operands:
            indices = [_linearize_in_block(config.m_blocking, origin, point), k]
        else:
            column = _linearize_in_block(config.n_blocking, origin, point)
            indices = (
                [column // config.register_columns, k, column % config.register_columns]
                if self.uses_panels
                else [ZERO, k, column]
            )
        body = self.make_body(point)
        nest = config.packed_operands[value]
        self.builder.emit_store(self.buffers[value], indices, body.get_scalar(value), make_bounds_guards(point))
        if not nest.unrolled_axes:
            prefetch_next_rows(body, nest.tile, nest.order[-2])

    def accumulate_k_block(self, k_block: Index) -> None:
        config = self.config
        origin = {**self.origin, **config.k_blocking.compute_origin(k_block)}
        for value, nest in config.packed_operands.items():
            self.for_each_point(nest, origin, partial(self.pack_operand, value, origin))
        m_axis = list(config.m_blocking.sizes)[-1]
        tile = VectorTile([{m_axis: config.register_rows}])
        k_size = self.count_valid_points(config.k_blocking, origin)

        def emit_row_group(point: AxisIndices) -> None:
            first_row = point[m_axis] - tile.emit_offsets(self.builder)[m_axis]
            rows = [
                {**point, m_axis: first_row + row}
                for row in range(min(config.register_rows, extent_of(m_axis) - first_row.low))
            ]
            for matmul in config.matmuls:
                self.builder.emit_for_each(
                    self.panel_count, partial(self.multiply_panel, matmul, origin, k_block, k_size, rows)
                )

        self.for_each_point(CopyNest(list(config.m_blocking.sizes), tile), origin, emit_row_group)

    def prefetch_operands(
        self, k_block: Index, start: AxisIndices, call_index: Index, part_index: Index, part_count: int
    ) -> None:
        """Prefetch one slice of the operands.

        The microkernel calls of a row group divide up the next row group, and all row groups divide up the operands
        that the next block packs.
        """
        config = self.config
        blocking = self.config.output_blocking
        slice_index = call_index * part_count + part_index
        slice_count = len(config.matmuls) * self.panel_count.high * part_count
        m_axis = list(config.m_blocking.sizes)[-1]
        block_count = blocking.block_count * config.k_blocking.block_count
        row_group_count = prod(config.m_blocking.shape[:-1]) * ceil_divide(
            config.m_blocking.shape[-1], config.register_rows
        )
        for value, load in self.prefetched_loads.items():
            if value in config.packed_operands:
                # A worker thread usually runs the next workgroup too.
                workgroup = self.builder.emit_workgroup_id(blocking.block_count)
                next_block = clamp_to_extent(
                    self.builder, workgroup * config.k_blocking.block_count + k_block + 1, block_count
                )
                origin = blocking.compute_origin(
                    next_block // config.k_blocking.block_count
                ) | config.k_blocking.compute_origin(next_block % config.k_blocking.block_count)
                row_group = _linearize_in_block(config.m_blocking, self.origin, start) // config.register_rows
                block_slice = row_group * slice_count + slice_index
                sizes = {**blocking.sizes, **config.k_blocking.sizes}
                prefetch_block_slice(self.kernel, load, origin, sizes, block_slice, row_group_count * slice_count)
            else:
                origin = {**start, m_axis: start[m_axis] + config.register_rows}
                sizes = {**config.k_blocking.sizes, m_axis: config.register_rows}
                prefetch_block_slice(self.kernel, load, origin, sizes, slice_index, slice_count)

    def multiply_panel(
        self,
        matmul: MatmulTerm,
        origin: AxisIndices,
        k_block: Index,
        k_size: Index,
        rows: Sequence[AxisIndices],
        panel: Index,
    ) -> None:
        builder = self.builder
        config = self.config
        k_axes = list(self.config.k_blocking.sizes)
        k_start = linearize([origin[axis] for axis in k_axes], [extent_of(axis) for axis in k_axes])

        def load_left(row: AxisIndices, k: Index) -> Scalar:
            if matmul.left in self.buffers:
                return builder.emit_load(
                    self.buffers[matmul.left], [_linearize_in_block(config.m_blocking, origin, row), k]
                )
            return TileBody(
                self.kernel, {**self.batch_indices, **row, **delinearize_axes(k_start + k, k_axes)}
            ).get_scalar(matmul.left)

        def load_operands(k: Index) -> tuple[list[Scalar], Scalar]:
            lefts = [load_left(row, k) for row in rows]
            if matmul.right in self.buffers:
                return lefts, builder.emit_load(self.buffers[matmul.right], self.get_panel_indices(panel, k))
            row_group = _linearize_in_block(config.m_blocking, origin, rows[0]) // config.register_rows
            return lefts, self.load_streamed_row(config.streamed_operands[matmul.right], origin, row_group, panel, k)

        call_index = config.matmuls.index(matmul) * self.panel_count.high + panel
        prefetch = (
            partial(self.prefetch_operands, k_block, {**origin, **rows[0]}, call_index)
            if self.prefetched_loads
            else None
        )
        layout = builder.get_index_layout([self.lane])
        sums = emit_microkernel(builder, k_size, load_operands, len(rows), layout, dtype_of(matmul.left), prefetch)
        for row, total in zip(rows, sums, strict=True):
            indices = [_linearize_in_block(config.m_blocking, origin, row), panel * config.register_columns + self.lane]
            if config.k_blocking.block_count > 1:
                previous = builder.emit_load(self.accumulators[matmul], indices, [at_least(k_block, 1)])
                builder.emit_store(self.accumulators[matmul], indices, total + previous)
            else:
                builder.emit_store(self.accumulators[matmul], indices, total)

    def load_streamed_row(
        self, load: MemoryAccess, origin: AxisIndices, row_group: Index, panel: Index, k: Index
    ) -> Scalar:
        """Load row `k` of `panel` in place. Each iteration also prefetches a slice of the next K block."""
        config = self.config
        elements_per_line = CPU_CACHE_LINE_BYTES // load.itemsize
        (k_axis,) = config.k_blocking.sizes
        (n_axis,) = config.n_blocking.sizes
        (k_size,) = config.k_blocking.shape
        line_count = ceil_divide(config.n_blocking.shape[0], elements_per_line)
        trip_counts = [ceil_divide(prod(config.m_blocking.shape), config.register_rows), self.panel_count.high, k_size]
        lines_per_step = ceil_divide(k_size * line_count, prod(trip_counts))
        repeats = max(prod(trip_counts) // (k_size * line_count), 1)
        step = linearize([row_group, panel, k], trip_counts) // repeats
        run_count = ceil_divide(line_count, lines_per_step)
        column_offset = step % run_count * lines_per_step * elements_per_line
        prefetch_point = {k_axis: origin[k_axis] + k_size + step // run_count, n_axis: origin[n_axis] + column_offset}
        access = TileBody(self.kernel, {**self.batch_indices, **prefetch_point}).map_access(load.op)
        for line in range(lines_per_step):
            prefetch_at_offset(self.kernel, load.tensor, access, line * elements_per_line)
        column = {n_axis: origin[n_axis] + panel * config.register_columns + self.lane}
        guards = make_axis_guards(column) if extent_of(n_axis) % config.register_columns else ()
        body = TileBody(self.kernel, {**self.batch_indices, **column, k_axis: origin[k_axis] + k}, guards)
        return body.get_scalar(load.op.results[0])

    def emit_epilogue(self, point: AxisIndices) -> None:
        body = self.make_body(point)
        indices = [
            _linearize_in_block(blocking, self.origin, point)
            for blocking in (self.config.m_blocking, self.config.n_blocking)
        ]
        for matmul, buffer in self.accumulators.items():
            body.value_map[matmul.accumulate.results[0]] = self.builder.emit_load(
                buffer, indices, make_bounds_guards(point)
            )
        body.emit_outputs()
