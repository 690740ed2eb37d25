"""GEMV on packed, quantized weights. A workgroup takes some 16-row panels, and dequantizes 16 words at a time.

With few vectors, each lane keeps one word: it sums codes times elements, and scales once for each word. With many, the
lanes run along the vectors, and each dequantized weight is multiplied by all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.builder import State
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import F32, U32, shape_of
from gaia.dialects.index import ZERO, Access, Index, IndexLike, as_index, delinearize, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.opnode.panel_layout import CHUNK_COLUMNS, PANEL_ROWS, FieldArray, PackedIndex
from gaia.dialects.opnode.quantization import BlockField, multiply_fields
from gaia.dialects.rounding import ceil_divide, round_up
from gaia.dialects.scalars import Scalar
from gaia.passes.scheduling.common.gemv_fusion import CompositeKernel
from gaia.passes.scheduling.common.gemv_nonfinite import recompute_nonfinite_sum
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.cpu.loop_nests import LANES, WORKGROUPS_PER_COMPUTE_UNIT, clamp_to_extent

MAX_UNBATCHED_VECTORS = 6

MIN_WORKGROUP_FMAS = 1 << 15
"""The least work that justifies a workgroup, in scalar FMAs."""

VECTORS_PER_PANEL = LANES
"""The vectors that are interleaved two columns at a time, so that one load of two weights serves two FMAs."""

MAX_WORKGROUP_VECTORS = 128
"""The most vectors that reuse the weights which one workgroup has dequantized."""

PREFETCH_DISTANCE_WORDS = 2048
"""Each vector of codes prefetches one cache line this far ahead. A burst of prefetches would stall the core."""

_HALF_PANEL_ROWS = 8
"""The words of a chunk cover this many rows, each paired with a row in the other half of the panel."""


def count_vectors(op: opnode.GemvOp) -> int:
    return prod(shape_of(op.result)[:-1])


def build_vector_packing_node(op: opnode.GemvOp) -> FusedOp | None:
    """Return a node that interleaves the vectors in zero-padded f32 panels, or None if there are few vectors."""
    if (vector_count := count_vectors(op)) <= MAX_UNBATCHED_VECTORS:
        return None
    builder = NodeBuilder(op.location)
    *batch_shape, column_count = shape_of(op.vector)
    shape = (
        ceil_divide(vector_count, VECTORS_PER_PANEL),
        round_up(column_count, CHUNK_COLUMNS) // 2,
        VECTORS_PER_PANEL,
        2,
    )
    panel, pair, member, half = indices = builder.add_parallel_axes(shape)
    vector_index = panel * VECTORS_PER_PANEL + member
    column = pair * 2 + half
    value = builder.emit_load(
        op.vector,
        [*delinearize(vector_index, batch_shape), column],
        [less_than(vector_index, vector_count), less_than(column, column_count)],
    )
    builder.emit_store(builder.add_output(shape, F32), indices, value)
    return builder.build_node(["panels"])


def _count_chunk_words(field_array: FieldArray) -> int:
    return field_array.lane_count * field_array.words_per_lane * CHUNK_COLUMNS // field_array.period_columns


class _CpuGemvEmitter:
    def __init__(self, kernel: CompositeKernel) -> None:
        op = kernel.fusion_group.op
        assert isinstance(op, opnode.GemvOp) and op.panel_layout
        self.kernel = kernel
        self.builder = kernel.builder
        self.panel_layout = op.panel_layout
        self.quantization = op.panel_layout.quantization
        self.vector_count = count_vectors(op)
        self.packed_weights, self.vectors, self.result = (
            kernel.parameters[value] for value in (*op.operands, op.result)
        )
        self.code_array = self.panel_layout.field_arrays[self.quantization.code_fields[0]]
        self.scales_per_chunk = CHUNK_COLUMNS // self.panel_layout.columns_per_scale
        self.register_rows = _HALF_PANEL_ROWS if kernel.target.vector_bytes >= 64 else 2
        """The number of rows whose accumulators for one panel of vectors fit in registers."""
        self.layout = Layout.of([register_digit(LANES)])
        self.lane = self.builder.emit_iota(self.layout, -1)
        self.scale_buffer = self.builder.allocate_shared([2, _HALF_PANEL_ROWS, self.scales_per_chunk, 2], F32)
        """The scales and the offsets of one chunk."""
        self.word_offsets = range(0, self.code_array.words_per_lane, 4)
        """The first word of each SIMD vector, which holds four words from each of a row's four lanes."""

    def load_word(self, weight_panel: Index, row: Index, column: Index, field: BlockField) -> tuple[Scalar, Index]:
        word, shift = self.panel_layout.locate_field(field, row, column)
        return self.builder.emit_input_load(self.packed_weights, Access.of([weight_panel, word])), shift

    def load_field(self, weight_panel: Index, row: Index, column: Index, field: BlockField) -> Scalar:
        word, shift = self.load_word(weight_panel, row, column, field)
        return word >> self.builder.emit_index(shift, U32)

    def decode_code(self, weight_panel: Index, row: Index, column: Index) -> Scalar:
        """Return the code minus its zero point, in f32.

        Under a suitable exponent, the unshifted bits are the float `power + code`, so no conversion is needed.
        """
        builder = self.builder
        field, *high_fields = self.quantization.code_fields
        word, shift = self.load_word(weight_panel, row, column, field)
        bit_offset = shift.offset % 16 if shift.is_constant else 0
        sign_bias = 128 if field.bit_width == 8 else 0
        code = (word >> builder.emit_index(shift - bit_offset, U32)) & (((1 << field.bit_width) - 1) << bit_offset)
        for high_field in high_fields:
            code |= (self.load_field(weight_panel, row, column, high_field) & ((1 << high_field.bit_width) - 1)) << (
                field.bit_width + bit_offset
            )
        power = np.float32(1 << 23 - bit_offset)
        return (code ^ (int(power.view(U32)) | sign_bias << bit_offset)).bitcast(F32) - (
            int(power) + self.quantization.zero_point + sign_bias
        )

    def load_chunk_scales(self, weight_panel: Index, chunk: Index) -> None:
        builder = self.builder
        shape = shape_of(self.scale_buffer)[1:]
        indices = row, scale_index, half = delinearize(
            builder.emit_iota(Layout.of([register_digit(prod(shape))]), -1), shape
        )
        load_bits = partial(
            self.load_field,
            weight_panel,
            half * _HALF_PANEL_ROWS + row,
            chunk * CHUNK_COLUMNS + scale_index * self.panel_layout.columns_per_scale,
        )
        builder.emit_store(self.scale_buffer, [0, *indices], multiply_fields(self.quantization.scales, load_bits))
        if self.quantization.offsets:
            offsets = multiply_fields(self.quantization.offsets, load_bits) * self.quantization.sign
            builder.emit_store(self.scale_buffer, [1, *indices], offsets)
        for field_array in (array for array in self.panel_layout.field_arrays.values() if array is not self.code_array):
            for line in range(0, _count_chunk_words(field_array), LANES):
                self.prefetch_weights(weight_panel, chunk, field_array, line)

    def prefetch_weights(self, weight_panel: Index, chunk: Index, field_array: FieldArray, word: IndexLike) -> None:
        later_chunk = chunk + PREFETCH_DISTANCE_WORDS // _count_chunk_words(self.code_array)
        period_count = self.code_array.period_count
        first_word = field_array.start + later_chunk % period_count * _count_chunk_words(field_array)
        self.builder.emit_prefetch(
            self.packed_weights, Access.of([weight_panel + later_chunk // period_count, first_word + word])
        )

    def load_scale(self, buffer_index: int, row: Index, column: Index) -> Scalar:
        """Load a scale (`buffer_index` 0) or an offset (1) of the current chunk."""
        scale_index = column // self.panel_layout.columns_per_scale
        indices = buffer_index, row % _HALF_PANEL_ROWS, scale_index, row // _HALF_PANEL_ROWS
        return self.builder.emit_load(self.scale_buffer, indices)

    def iter_weight_coordinates(
        self, first_word: int, row: IndexLike, lane: Index
    ) -> Iterator[tuple[Index, list[Index]]]:
        """Yield each row that the words hold, with its columns in the chunk, which are adjacent and share a scale."""
        pair_count = min(self.code_array.pairs_per_word, self.panel_layout.columns_per_scale // 8)
        for start in range(0, self.code_array.pairs_per_word, pair_count):
            pair = (first_word + lane % 4) * self.code_array.pairs_per_word + start
            panel_row, column = self.code_array.get_weight_coordinates(
                PackedIndex(ZERO, row * 4 + lane // 4, pair, ZERO)
            )
            yield panel_row, [column + offset for offset in range(2 * pair_count)]

    def get_output_indices(self, vector: Index, row: Index) -> tuple[list[Index], Sequence[Index]]:
        """Return the indices into the result, and their bounds guards."""
        guards = [less_than(vector, self.vector_count), less_than(row, self.panel_layout.row_count)]
        return [*delinearize(vector, shape_of(self.result)[:-1]), row], guards

    def multiply_vector(self, weight_panel: Index, vector: Index) -> None:
        builder = self.builder
        column_count = self.panel_layout.column_count
        batch_indices = delinearize(vector, shape_of(self.vectors)[:-1])
        rows_in_word = len(list(self.iter_weight_coordinates(0, 0, ZERO)))

        def accumulate_chunk(chunk: Index, previous_sums: State) -> State:
            self.load_chunk_scales(weight_panel, chunk)
            sums = list(previous_sums)
            for first_word, row_index in product(self.word_offsets, range(_HALF_PANEL_ROWS)):
                self.prefetch_weights(
                    weight_panel, chunk, self.code_array, self.code_array.compute_address(0, 4 * row_index, first_word)
                )
                coordinates = self.iter_weight_coordinates(first_word, row_index, self.lane)
                for group_index, (row, chunk_columns) in enumerate(coordinates):
                    sum_index = group_index * _HALF_PANEL_ROWS + row_index
                    indices = [chunk * CHUNK_COLUMNS + column for column in chunk_columns]
                    guards = [less_than(chunk * CHUNK_COLUMNS + chunk_columns[0], column_count)]
                    elements = [
                        builder.emit_input_load(self.vectors, Access.of([*batch_indices, column], guards))
                        for column in indices
                    ]
                    dot = self.decode_code(weight_panel, row, indices[0]) * elements[0]
                    for column, element in zip(indices[1:], elements[1:], strict=True):
                        dot = self.decode_code(weight_panel, row, column).apply("fma", element, dot)
                    total = dot.apply("fma", self.load_scale(0, row, chunk_columns[0]), sums[sum_index])
                    if self.quantization.offsets:
                        total = sum(elements[1:], elements[0]).apply(
                            "fma", self.load_scale(1, row, chunk_columns[0]), total
                        )
                    sums[sum_index] = total
            return sums

        zeros = [builder.emit_broadcast(builder.emit_literal(0, F32), self.layout)] * (rows_in_word * _HALF_PANEL_ROWS)
        sums = builder.emit_loop(column_count // CHUNK_COLUMNS, zeros, accumulate_chunk)
        totals = self.reduce_lanes(
            accumulate_chunk(as_index(column_count // CHUNK_COLUMNS), sums) if column_count % CHUNK_COLUMNS else sums
        )
        rows = weight_panel * PANEL_ROWS + self.lane

        def load_element(column: Index) -> Scalar:
            return builder.emit_input_load(self.vectors, Access.of([*batch_indices, column]))

        def repair_sums(state: State) -> State:
            return [recompute_nonfinite_sum(self.kernel, state[0], rows, load_element)]

        (strip_total,) = builder.emit_reduce("sum", [totals], self.layout, -1)
        (totals,) = builder.emit_if([builder.emit_guard(~strip_total.apply("isfinite"))], [totals], repair_sums)
        indices, guards = self.get_output_indices(vector, rows)
        builder.emit_store(self.result, indices, totals, guards)

    def reduce_lanes(self, sums: State) -> Scalar:
        """Reduce the per-lane `sums` to one vector, with a lane for each row of the panel."""
        builder = self.builder
        shape = [len(sums), LANES]
        lane_sums = builder.allocate_shared(shape, F32)
        transposed = builder.allocate_shared(shape, F32)
        for sum_index, total in enumerate(sums):
            builder.emit_store(lane_sums, [sum_index, self.lane], total)
        row_index, lane = delinearize(
            builder.emit_iota(Layout.of([register_digit(_HALF_PANEL_ROWS * LANES)]), -1), [_HALF_PANEL_ROWS, LANES]
        )
        for group_index, (row, columns) in enumerate(self.iter_weight_coordinates(0, row_index, lane)):
            builder.emit_store(
                transposed,
                [columns[0] // len(columns), row],
                builder.emit_load(lane_sums, [group_index * _HALF_PANEL_ROWS + row_index, lane]),
            )
        terms = [builder.emit_load(transposed, [term_index, self.lane]) for term_index in range(len(sums))]
        return sum(terms[1:], terms[0])

    def dequantize_chunk(self, weight_panel: Index, chunk: Index, weights: SSAValue) -> None:
        lane, half = delinearize(self.builder.emit_iota(Layout.of([register_digit(2 * LANES)]), -1), [LANES, 2])

        def dequantize_words(first_word: int, row_index: Index) -> None:
            self.prefetch_weights(
                weight_panel, chunk, self.code_array, self.code_array.compute_address(0, 4 * row_index, first_word)
            )
            for row, columns in self.iter_weight_coordinates(first_word, row_index, lane):
                scale, offset = (self.load_scale(buffer_index, row, columns[0]) for buffer_index in (0, 1))
                for column in columns[::2]:
                    code = self.decode_code(weight_panel, row, chunk * CHUNK_COLUMNS + column + half)
                    weight = code.apply("fma", scale, offset) if self.quantization.offsets else code * scale
                    self.builder.emit_store(weights, [*self.get_dequantized_indices(row, column), half], weight)

        self.load_chunk_scales(weight_panel, chunk)
        for first_word in self.word_offsets:
            self.builder.emit_for_each(_HALF_PANEL_ROWS, partial(dequantize_words, first_word))

    def get_dequantized_indices(self, row: Index, column: Index) -> list[Index]:
        """Return the position within its word, and the word index, of the weight pair at the even `column`."""
        word, shift = self.panel_layout.locate_field(self.code_array.field, row, column)
        return [shift // self.code_array.field.bit_width, word - self.code_array.start]

    def multiply_batch(self, weight_panel: Index, first_panel: Index, panels_per_block: int) -> None:
        builder = self.builder
        total_panels = shape_of(self.vectors)[0]
        code_array = self.code_array
        weights = builder.allocate_shared(
            [code_array.pairs_per_word, code_array.lane_count * code_array.words_per_lane, 2], F32
        )
        sums = builder.allocate_shared([panels_per_block, PANEL_ROWS, VECTORS_PER_PANEL, 2], F32)
        layout = Layout.of([register_digit(2 * VECTORS_PER_PANEL)])
        member, half = delinearize(builder.emit_iota(layout, -1), [VECTORS_PER_PANEL, 2])
        panel_count = (
            panels_per_block
            if total_panels % panels_per_block == 0
            else clamp_to_extent(builder, total_panels - first_panel, panels_per_block + 1)
        )
        zero = builder.emit_broadcast(builder.emit_literal(0, F32), layout)

        def multiply_panel(chunk: Index, panel: Index, part: Index) -> None:
            rows = [part * self.register_rows + offset for offset in range(self.register_rows)]
            panel_index = clamp_to_extent(builder, first_panel + panel, total_panels)

            def emit_k_step(counter: Index, totals: State) -> State:
                for pair in (counter * 4 + offset for offset in range(4)):
                    elements = builder.emit_input_load(
                        self.vectors, Access.of([panel_index, chunk * CHUNK_COLUMNS // 2 + pair, member, half])
                    )
                    factors = (
                        builder.emit_load(weights, [*self.get_dequantized_indices(row, pair * 2), half]) for row in rows
                    )
                    totals = [
                        weight.apply("fma", elements, total) for weight, total in zip(factors, totals, strict=True)
                    ]
                return totals

            chunk_sums = builder.emit_loop(CHUNK_COLUMNS // 8, [zero] * self.register_rows, emit_k_step)
            for row, total in zip(rows, chunk_sums, strict=True):
                builder.emit_store(
                    sums, [panel, row, member, half], builder.emit_load(sums, [panel, row, member, half]) + total
                )

        def accumulate_chunk(chunk: Index) -> None:
            self.dequantize_chunk(weight_panel, chunk, weights)
            builder.emit_for_each(
                panel_count,
                lambda panel: builder.emit_for_each(
                    PANEL_ROWS // self.register_rows, partial(multiply_panel, chunk, panel)
                ),
            )

        def store_panel(panel: Index) -> None:
            transposed = builder.allocate_shared([PANEL_ROWS, VECTORS_PER_PANEL], F32)
            for row in range(PANEL_ROWS):
                even, odd = (builder.emit_load(sums, [panel, row, self.lane, parity]) for parity in (0, 1))
                builder.emit_store(transposed, [row, self.lane], even + odd)
            vector, panel_row = builder.emit_iotas(
                Layout.of([register_digit(VECTORS_PER_PANEL)], [register_digit(PANEL_ROWS)]), 2
            )
            indices, guards = self.get_output_indices(
                (first_panel + panel) * VECTORS_PER_PANEL + vector, weight_panel * PANEL_ROWS + panel_row
            )
            builder.emit_store(self.result, indices, builder.emit_load(transposed, [panel_row, vector]), guards)

        builder.emit_for_each(
            panels_per_block * PANEL_ROWS,
            lambda counter: builder.emit_store(sums, [counter // PANEL_ROWS, counter % PANEL_ROWS, member, half], zero),
        )
        builder.emit_for_each(code_array.period_count, accumulate_chunk)
        builder.emit_for_each(panel_count, store_panel)


def emit_cpu_gemv(kernel: CompositeKernel) -> LaunchConfig:
    emitter = _CpuGemvEmitter(kernel)
    builder = kernel.builder
    weight_panel_count = emitter.panel_layout.shape[0]
    vector_panel_count = shape_of(emitter.vectors)[0] if emitter.vector_count > MAX_UNBATCHED_VECTORS else 1
    block_count = ceil_divide(emitter.vector_count, MAX_WORKGROUP_VECTORS)
    min_panels = ceil_divide(MIN_WORKGROUP_FMAS, PANEL_ROWS * emitter.panel_layout.column_count * emitter.vector_count)
    target_workgroup_count = WORKGROUPS_PER_COMPUTE_UNIT * kernel.target.compute_unit_count
    workgroup_panels = min(max(min_panels, weight_panel_count // target_workgroup_count), weight_panel_count)
    grid_shape = [block_count, ceil_divide(weight_panel_count, workgroup_panels)]
    vector_block, row_block = delinearize(builder.emit_workgroup_id(prod(grid_shape)), grid_shape)

    def emit_panel(counter: Index) -> None:
        weight_panel = clamp_to_extent(builder, row_block * workgroup_panels + counter, weight_panel_count)
        if emitter.vector_count > MAX_UNBATCHED_VECTORS:
            panels_per_block = ceil_divide(vector_panel_count, block_count)
            emitter.multiply_batch(weight_panel, vector_block * panels_per_block, panels_per_block)
        else:
            builder.emit_for_each(emitter.vector_count, partial(emitter.multiply_vector, weight_panel))

    builder.emit_for_each(
        clamp_to_extent(builder, weight_panel_count - row_block * workgroup_panels, workgroup_panels + 1), emit_panel
    )
    return LaunchConfig(prod(grid_shape), 1)
