"""Flash attention on CPUs. A workgroup takes a few vectors of queries through the key blocks that its mask keeps.

The query axis is always the vectorized one. Both matmuls therefore use the GEMM microkernel, and the running maximum
and sum need no cross-lane operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import inf, nan

from xdsl.ir import SSAValue

from gaia.dialects.domain.builder import State
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.index import ZERO, Index, extent_of
from gaia.dialects.rounding import ceil_divide, round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import CPU_CACHE_LINE_BYTES
from gaia.passes.analysis.accesses import Axis, MemoryAccess
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.scheduling.common.attention_masks import AttentionMask, TileMask
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.common.softmax_normalization import compute_normalizer, compute_rescaling
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    AxisIndices,
    Blocking,
    VectorTile,
    clamp_to_extent,
    for_each_tile,
    make_axis_guards,
)
from gaia.passes.scheduling.cpu.microkernel import compute_pitch, emit_microkernel, iter_register_tiles
from gaia.passes.scheduling.cpu.prefetch import prefetch_at_offset

KEYS_PER_BLOCK = 48
"""With this many keys, a block's softmax weights fit in the L1 cache beside the queries."""

MAX_HEAD_SIZE = 512

VECTOR_LOAD_COST_FMAS = 0.25
"""The cost of loading one vector of queries or weights, in vector FMAs."""


def is_supported_on_cpu(attention: AttentionProblem) -> bool:
    same_type = len({dtype_of(value) for value in (attention.dot, attention.score, attention.weighted_sum)}) == 1
    return same_type and max(map(extent_of, (attention.head_axis, attention.value_axis))) <= MAX_HEAD_SIZE


def _choose_key_block_size(attention: AttentionProblem, register_rows: int) -> int:
    return round_up(min(KEYS_PER_BLOCK, extent_of(attention.key_axis)), register_rows)


def _estimate_tile_cost(query_count: int, row_count: int, column_count: int) -> float:
    """Return the padded query count, weighted by the loads that each FMA of the register tile needs."""
    return round_up(query_count, column_count) * (1 + 1 / column_count + VECTOR_LOAD_COST_FMAS / row_count)


def emit_attention(kernel: KernelBuilder, attention: AttentionProblem) -> LaunchConfig:
    query_count = extent_of(attention.query_axis)
    tiles = iter_register_tiles(kernel.target, dtype_of(attention.dot))
    register_rows, register_columns = min(tiles, key=lambda tile: _estimate_tile_cost(query_count, *tile))
    blocking = Blocking({**dict.fromkeys(attention.batch_axes, 1), attention.query_axis: register_columns})
    origin = blocking.compute_origin(kernel.builder.emit_workgroup_id(blocking.block_count))
    mask = AttentionMask(attention)
    needs_retry = mask.needs_retry(register_columns, _choose_key_block_size(attention, register_rows))
    launch_guards = [kernel.enable_retry().has_work] if needs_retry else []

    def emit_tile() -> None:
        CpuQueryTileEmitter(kernel, attention, origin, register_rows, register_columns).emit_tile(mask)

    kernel.builder.emit_if(
        launch_guards, (), lambda _: kernel.valid_region.emit_if_valid(origin, blocking.sizes, emit_tile)
    )
    return LaunchConfig(blocking.block_count, 1)


class CpuQueryTileEmitter:
    def __init__(
        self,
        kernel: KernelBuilder,
        attention: AttentionProblem,
        origin: AxisIndices,
        register_rows: int,
        register_columns: int,
    ) -> None:
        self.kernel = kernel
        self.attention = attention
        self.origin = origin
        self.height = register_rows
        self.width = register_columns
        self.builder = kernel.builder
        builder = self.builder
        self.keys_per_block = _choose_key_block_size(attention, register_rows)
        self.layout = Layout.of([register_digit(register_columns)])
        self.lane = builder.emit_iota(self.layout, -1)
        self.dtype = dtype_of(attention.dot)
        head_size = extent_of(attention.head_axis)
        padded_value_size = round_up(extent_of(attention.value_axis), register_rows)
        self.queries, self.weights, self.sums = (
            builder.allocate_shared([row_count, register_columns], self.dtype)
            for row_count in (head_size, self.keys_per_block, padded_value_size)
        )
        self.row_axes = {1: attention.head_axis, 2: attention.value_axis}
        """By operand index (1 for keys, 2 for values), the axis along one key or value."""
        self.direct_loads = {
            operand_index: load for operand_index in self.row_axes if (load := self.find_direct_load(operand_index))
        }
        self.packed_buffers = {
            operand_index: builder.allocate_shared([self.keys_per_block, compute_pitch(length)], self.dtype)
            for operand_index, length in zip(self.row_axes, (head_size, padded_value_size), strict=True)
            if operand_index not in self.direct_loads
        }

    def find_direct_load(self, operand_index: int) -> MemoryAccess | None:
        """Return the load that defines the operand, if its rows are contiguous in memory and so need no packing."""
        accesses = self.kernel.accesses
        value = self.attention.operands[operand_index]
        load = next((access for access in accesses.memory_accesses if access.op is value.owner), None)
        if load is None or load.access.guards or dtype_of(load.tensor) != self.dtype:
            return None
        channel_axis = self.row_axes[operand_index]
        if not {*load.op.symbols} <= {*self.attention.batch_axes, self.attention.key_axis, channel_axis}:
            return None
        return load if dict(load.address.terms).get(accesses.get_atom(channel_axis)) == 1 else None

    def load_element(self, operand_index: int, first_key: Index, key: Index, channel: Index) -> Scalar:
        """Load one element of a block's keys or values. Indices past an end are clamped; those results are unused."""
        if operand_index in self.packed_buffers:
            return self.builder.emit_load(self.packed_buffers[operand_index], [key, channel])
        key_axis = self.attention.key_axis
        channel_axis = self.row_axes[operand_index]
        point = {
            key_axis: self.kernel.clamp_index(first_key + key, extent_of(key_axis)),
            channel_axis: self.kernel.clamp_index(channel, extent_of(channel_axis)),
        }
        return TileBody(self.kernel, {**self.origin, **point}).get_scalar(self.attention.operands[operand_index])

    def prefetch_next_block(self, keys: Sequence[Index], part_index: Index, part_count: int) -> None:
        """Prefetch part `part_index` of `part_count` of the rows that are one block after `keys`."""
        elements_per_line = CPU_CACHE_LINE_BYTES // self.dtype.itemsize
        for (operand_index, load), key in product(self.direct_loads.items(), keys):
            line_count = ceil_divide(extent_of(self.row_axes[operand_index]), elements_per_line * part_count)
            point = {
                self.attention.key_axis: key + self.keys_per_block,
                self.row_axes[operand_index]: part_index * line_count * elements_per_line,
            }
            access = TileBody(self.kernel, {**self.origin, **point}).map_access(load.op)
            for line in range(line_count):
                prefetch_at_offset(self.kernel, load.tensor, access, line * elements_per_line)

    def emit_tile(self, mask: AttentionMask) -> None:
        builder = self.builder
        attention = self.attention
        zero = self.builder.emit_literal(0, self.dtype)
        for buffer in (self.queries, self.sums, *self.packed_buffers.values()):
            self.clear_buffer(buffer, zero)
        self.pack_operand(0, self.queries, attention.head_axis, attention.query_axis, self.origin)
        batch = TileBody(self.kernel, {axis: self.origin[axis] for axis in attention.batch_axes})
        first_block, last_offset = TileMask(
            mask, batch, self.origin[attention.query_axis], self.width, self.keys_per_block
        ).compute_key_tile_range()
        initial = [builder.emit_broadcast(zero.as_scalar(value), self.layout) for value in (-inf, 0)]
        final = builder.emit_loop(
            last_offset + 1, initial, lambda step, state: self.accumulate_block(first_block + step, state)
        )
        self.emit_epilogue(final)

    def clear_buffer(self, buffer: SSAValue, zero: Scalar) -> None:
        """Zero `buffer`. Packing skips its padding, where stale subnormal values would slow the FMAs."""
        row_count, length = shape_of(buffer)
        size = min(length, LANES)
        lane = self.builder.emit_iota(Layout.of([register_digit(size)]), -1)
        vectors_per_row = length // size

        def clear_vector(counter: Index) -> None:
            self.builder.emit_store(buffer, [counter // vectors_per_row, counter % vectors_per_row * size + lane], zero)

        self.builder.emit_for_each(row_count * vectors_per_row, clear_vector)

    def for_each_point(
        self, row_axis: Axis, column_axis: Axis, origin: AxisIndices, action: Callable[[TileBody, list[Index]], None]
    ) -> None:
        """Run `action` on this block's part of two axes. With the query axis, tiles are 2D, for register transposes."""
        sizes = {self.attention.query_axis: self.width, self.attention.key_axis: self.keys_per_block}
        lanes = {axis: min(LANES, sizes.get(axis, extent_of(axis))) for axis in (row_axis, column_axis)}
        blocking = Blocking({axis: sizes.get(axis, round_up(extent_of(axis), lanes[axis])) for axis in lanes})
        tile = VectorTile(
            [{axis: lanes[axis]} for axis in lanes if axis is column_axis or self.attention.query_axis in lanes]
        )
        start = {row_axis: ZERO, column_axis: ZERO, **origin}

        def emit_iteration(point: AxisIndices) -> None:
            body = TileBody(self.kernel, {**origin, **point}, make_axis_guards(point))
            action(body, [point[axis] - start[axis] for axis in lanes])

        for_each_tile(self.kernel, blocking, start, tile, emit_iteration)

    def pack_operand(
        self, operand: int, buffer: SSAValue, row_axis: Axis, column_axis: Axis, origin: AxisIndices
    ) -> None:
        def copy_element(body: TileBody, indices: list[Index]) -> None:
            value = body.get_scalar(self.attention.operands[operand])
            self.builder.emit_store(buffer, indices, value, body.get_guards([row_axis, column_axis]))

        self.for_each_point(row_axis, column_axis, origin, copy_element)

    def for_each_row_group(self, count: Index | int, action: Callable[[Sequence[Index]], None]) -> None:
        group_count = (count + self.height - 1) // self.height
        self.builder.emit_for_each(
            group_count, lambda group_index: action([group_index * self.height + row for row in range(self.height)])
        )

    def accumulate_block(self, block_index: Index, softmax_state: State) -> State:
        """Emit the online softmax step for one key block, and return the new maximum and weight sum."""
        builder = self.builder
        attention = self.attention
        lane = self.lane
        key_extent = extent_of(attention.key_axis)
        first_key = (
            clamp_to_extent(builder, block_index, ceil_divide(key_extent, self.keys_per_block)) * self.keys_per_block
        )
        origin = {**self.origin, attention.key_axis: first_key}
        key_stop = self.kernel.valid_region.find_upper_bound(attention.key_axis) or key_extent
        key_count = clamp_to_extent(builder, key_stop - first_key, self.keys_per_block + 1)
        for operand, buffer in self.packed_buffers.items():
            self.pack_operand(operand, buffer, attention.key_axis, self.row_axes[operand], origin)

        def emit_qk_matmul(keys: Sequence[Index]) -> None:
            def load_operands(channel: Index) -> tuple[list[Scalar], Scalar]:
                elements = [self.load_element(1, first_key, key, channel) for key in keys]
                return elements, builder.emit_load(self.queries, [channel, lane])

            prefetch = (
                partial(self.prefetch_next_block, [first_key + key for key in keys]) if self.direct_loads else None
            )
            totals = emit_microkernel(
                builder, extent_of(attention.head_axis), load_operands, len(keys), self.layout, self.dtype, prefetch
            )
            for key, total in zip(keys, totals, strict=True):
                builder.emit_store(self.weights, [key, lane], total)

        self.for_each_row_group(key_count, emit_qk_matmul)
        (maximum,) = builder.emit_loop(key_count, softmax_state[:1], partial(self.emit_score, first_key))
        shift = maximum.eq(-inf).select(0, maximum)
        decay = (softmax_state[0] - shift).apply("exp")

        def emit_weight(key: Index, total: State) -> State:
            weight = (builder.emit_load(self.weights, [key, lane]) - shift).apply("exp")
            builder.emit_store(self.weights, [key, lane], weight)
            return [total[0] + weight]

        (total,) = builder.emit_loop(key_count, [builder.emit_broadcast(decay.as_scalar(0), self.layout)], emit_weight)
        total = softmax_state[1].apply("fma", decay, total)
        weight_factor, decay = compute_rescaling(decay, softmax_state[1], total)

        def rescale_weight(key: Index) -> None:
            builder.emit_store(self.weights, [key, lane], builder.emit_load(self.weights, [key, lane]) * weight_factor)

        builder.emit_for_each(key_count, rescale_weight)

        def emit_pv_matmul(columns: Sequence[Index]) -> None:
            def load_operands(key: Index) -> tuple[list[Scalar], Scalar]:
                elements = [self.load_element(2, first_key, key, column) for column in columns]
                return elements, builder.emit_load(self.weights, [key, lane])

            block_sums = emit_microkernel(builder, key_count, load_operands, len(columns), self.layout, self.dtype)
            for column, block_sum in zip(columns, block_sums, strict=True):
                previous = builder.emit_load(self.sums, [column, lane])
                builder.emit_store(self.sums, [column, lane], previous.apply("fma", decay, block_sum))

        self.for_each_row_group(extent_of(attention.value_axis), emit_pv_matmul)
        return [maximum, total]

    def emit_score(self, first_key: Index, key: Index, maximum: State) -> State:
        attention = self.attention
        indices = [key, self.lane]
        queries = {attention.query_axis: self.origin[attention.query_axis] + self.lane}
        point = {
            **self.origin,
            **queries,
            attention.key_axis: clamp_to_extent(self.builder, first_key + key, extent_of(attention.key_axis)),
        }
        dot = self.builder.emit_load(self.weights, indices)
        body = TileBody(self.kernel, {**point, attention.dot: dot}, make_axis_guards(queries))
        self.builder.emit_store(self.weights, indices, score := body.get_scalar(attention.score))
        return [maximum[0].apply("max", score)]

    def emit_epilogue(self, softmax_state: State) -> None:
        builder = self.builder
        attention = self.attention
        state_buffer = builder.allocate_shared([len(softmax_state), self.width], self.dtype)
        for row, value in enumerate(softmax_state):
            builder.emit_store(state_buffer, [row, self.lane], value)

        if retry := self.kernel.retry:
            (checksum,) = builder.emit_loop(
                extent_of(attention.value_axis),
                [builder.emit_broadcast(builder.emit_literal(0, self.dtype), self.layout)],
                lambda column, state: [state[0] + builder.emit_load(self.sums, [column, self.lane])],
            )
            retry.request_if(builder.emit_reduce("or", [~checksum.apply("isfinite")], self.layout, -1)[0])

        def emit_output(body: TileBody, indices: list[Index]) -> None:
            maximum, total = (
                builder.emit_load(state_buffer, [row, indices[0]], body.get_guards([attention.query_axis]))
                for row in (0, 1)
            )
            # A fully masked row has NaN weights in NumPy.
            scale = maximum.eq(-inf).select(maximum.as_scalar(nan), 1)
            body.value_map[attention.maximum] = maximum
            if attention.weight_sum:
                body.value_map[attention.weight_sum] = total * scale
            sums = builder.emit_load(
                self.sums, indices[::-1], body.get_guards([attention.query_axis, attention.value_axis])
            )
            body.value_map[attention.weighted_sum] = sums * attention.apply_scale_factors(
                scale * compute_normalizer(total)[0], body.get_scalar
            )
            body.emit_outputs()

        self.for_each_point(attention.query_axis, attention.value_axis, self.origin, emit_output)
