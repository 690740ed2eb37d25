"""GEMV on tensor cores: stored weights times a few vectors. The weights stream once through a multistage pipeline.

A warp takes a 16-row panel and a split of K. Scales apply once for each scale group, a range of columns. If the vectors
leave some of the right operand's 8 columns free, several scale groups share one MMA and their scale loads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import BF16, F32, U16, U32, shape_of
from gaia.dialects.index import Guard, Index, IndexLike, delinearize, less_than, linearize
from gaia.dialects.opnode.panel_layout import CHUNK_COLUMNS, PANEL_ROWS
from gaia.dialects.rounding import ceil_divide, clamp, next_power_of_two
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import WARP_SIZE
from gaia.passes.scheduling.common.gemv_fusion import CompositeKernel, GemvEpilogue, GemvPrologue
from gaia.passes.scheduling.common.gemv_nonfinite import recompute_nonfinite_sum
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig, strip_redundant_rounding
from gaia.passes.scheduling.gpu.gemv_pipeline import PipelineBuffer
from gaia.passes.scheduling.gpu.gemv_tiles import GemvConfig
from gaia.passes.scheduling.gpu.gemv_vectors import GemvVectors
from gaia.passes.scheduling.gpu.gemv_weights import (
    DenseWeightLoader,
    QuantizedWeightLoader,
    WeightLoader,
    emit_fragment_mma,
    get_columns_per_scale,
    make_weight_streams,
    pack_bf16_pair,
)


class _GemvEmitter:
    def __init__(self, kernel: CompositeKernel, vectors: GemvVectors, config: GemvConfig) -> None:
        op = kernel.fusion_group.op
        builder = kernel.builder
        assert isinstance(op, opnode.GemvOp)
        self.kernel = kernel
        self.op = op
        self.builder = builder
        self.vectors = vectors
        self.config = config
        self.row_count = op.matrix_shape[0]
        self.columns_per_scale = get_columns_per_scale(op)
        self.workgroup_count = ceil_divide(self.row_count, config.rows_per_workgroup)
        self.workgroup_id = builder.emit_workgroup_id(self.workgroup_count)
        groups_per_step = config.chunks_per_step * CHUNK_COLUMNS // self.columns_per_scale
        self.scale_groups_per_mma = clamp(8 // next_power_of_two(vectors.column_count), 1, groups_per_step)
        self.columns_per_group = 8 // self.scale_groups_per_mma
        """The columns of the right operand that belong to each scale group."""
        lane_count = max(self.columns_per_group // 2, 1)
        self.layout = Layout.of(
            [thread_digit(config.thread_count // 4, 4)],
            [thread_digit(4 // lane_count, lane_count)],
            [thread_digit(lane_count)],
        )
        """The threads that hold the sums of different scale groups lie along the middle axis."""
        thread = linearize(builder.emit_iotas(self.layout, 3), [config.thread_count // 4, 4 // lane_count, lane_count])
        self.k_split_index, self.panel_index, self.lane = delinearize(
            thread, [config.k_split_count, config.panels_per_round, WARP_SIZE]
        )
        streams = make_weight_streams(op, config.panels_per_round, config.columns_per_step)
        self.weight_buffers = [
            PipelineBuffer(builder, kernel.parameters[op.weights], stream, config.stage_count, evict_first=True)
            for stream in streams
        ]
        self.right_operand: SSAValue | PipelineBuffer = (
            builder.allocate_shared(vectors.shape, BF16)
            if kernel.fusion_group.prologue
            else PipelineBuffer(
                builder, kernel.parameters[op.vector], vectors.make_stream(config.columns_per_step), config.stage_count
            )
        )
        self.partial_sums = builder.allocate_shared(
            [config.k_split_count, vectors.column_count, config.rows_per_workgroup], F32
        )
        self.has_nonfinite_sum = builder.allocate_shared([1], U32)

    def fill_stage(self, round_index: Index, step: Index, stage: Index) -> None:
        first_panel = (self.workgroup_id * self.config.round_count + round_index) * self.config.panels_per_round
        for buffer in self.weight_buffers:
            buffer.fill_stage(stage, first_panel if self.op.panel_layout else first_panel * PANEL_ROWS, step)
        if isinstance(self.right_operand, PipelineBuffer):
            self.right_operand.fill_stage(stage, 0, step)

    def store_vector_element(self, element: Index, value: Scalar, guards: Sequence[Guard]) -> None:
        assert isinstance(self.right_operand, SSAValue)
        vector, k = delinearize(element, [self.vectors.vector_count, self.vectors.k_size])
        for indices, term in self.vectors.split_to_bf16(vector, k, value):
            self.builder.emit_store(self.right_operand, indices, strip_redundant_rounding(term, BF16), guards)

    def load_right_fragments(self, step: Index, stage: Index, first_k: Index, block: int) -> list[list[Scalar]]:
        """Return the fragments for each 16 steps of K. Lanes past the last term wrap, and their sums are unused."""
        scale_group, term = delinearize(self.lane // 4, [self.scale_groups_per_mma, self.columns_per_group])
        column = (8 * block + term) % self.vectors.column_count
        quarter = self.columns_per_scale // 4

        def load_element(k: Index) -> Scalar:
            if isinstance(self.right_operand, PipelineBuffer):
                element = linearize(GemvVectors.get_indices(column, k), self.right_operand.stream.box[1:])
                return self.right_operand.load_element(stage, 0, element)
            k += step * self.config.columns_per_step
            return self.builder.emit_load(
                self.right_operand, GemvVectors.get_indices(column, k), [less_than(k, self.vectors.k_size)]
            )

        values = [
            load_element(first_k + scale_group * self.columns_per_scale + self.lane % 4 * quarter + offset)
            for offset in range(quarter)
        ]
        return [
            [pack_bf16_pair(*values[start + offset : start + offset + 2]) for offset in (0, 2)]
            for start in range(0, quarter, 4)
        ]

    def accumulate_scale_groups(
        self, weights: WeightLoader, column: int, right_fragments: list[list[list[Scalar]]], totals: list[Scalar]
    ) -> None:
        """Add to `totals`. Each scale group multiplies all 8 columns, and only the lanes with its own keep the sums."""
        builder = self.builder
        zeros = [self.builder.emit_literal(0, F32)] * 4
        owners = [(self.lane % 4 * 2 + parity) // self.columns_per_group for parity in (0, 1)]
        scales = {
            owner: weights.load_scales(column + owner * self.columns_per_scale) for owner in dict.fromkeys(owners)
        }
        terms = [
            list(weights.iter_fragments(column + scale_group * self.columns_per_scale))
            for scale_group in range(self.scale_groups_per_mma)
        ]
        bias = [builder.emit_literal(int(np.array(weights.bias, BF16).view(U16)) * 0x10001, U32)] * 4
        for block, fragments in enumerate(right_fragments):
            biased = zeros
            for right in fragments if weights.bias else ():
                biased = emit_fragment_mma(builder, self.layout, bias, right, biased)
            for scale_group, left_fragments in enumerate(terms):
                sums = biased
                for k_block, left in left_fragments:
                    sums = emit_fragment_mma(builder, self.layout, left, fragments[k_block], sums)
                for register, (row_half, parity) in enumerate(product((0, 1), repeat=2)):
                    if self.columns_per_group > 1 or parity == scale_group % 2:
                        owner = owners[parity]
                        total = totals[4 * block + register]
                        updated = scales[owner][0][row_half].apply("fma", sums[register], total)
                        is_owner = builder.emit_predicate([owner - scale_group, scale_group - owner])
                        totals[4 * block + register] = is_owner.select(updated, total)
            for register, (row_half, owner) in enumerate(product((0, 1), owners)):
                for offsets in scales[owner][1:]:
                    total = totals[4 * block + register]
                    totals[4 * block + register] = offsets[row_half].apply("fma", biased[register], total)

    def emit_k_loop(self, round_index: Index) -> None:
        """Emit the pipeline over K for one round, and leave each warp's partial sums in shared memory."""
        builder = self.builder
        config = self.config
        blocks = range(ceil_divide(self.vectors.column_count, 8))

        def emit_consumer(step: Index, stage: Index, totals: list[Scalar]) -> list[Scalar]:
            def load_weight(stream_index: int, row: IndexLike, column: IndexLike) -> Scalar:
                return self.weight_buffers[stream_index].load_element(stage, row, column)

            first_k = self.k_split_index * config.chunks_per_step * CHUNK_COLUMNS
            loader_arguments = builder, load_weight, self.panel_index, self.lane, first_k, config.chunks_per_step
            weights = (
                QuantizedWeightLoader(*loader_arguments, self.op.panel_layout)
                if self.op.panel_layout
                else DenseWeightLoader(*loader_arguments)
            )
            columns_per_mma = self.scale_groups_per_mma * self.columns_per_scale
            for column in range(0, config.chunks_per_step * CHUNK_COLUMNS, columns_per_mma):
                right_fragments = [self.load_right_fragments(step, stage, first_k + column, block) for block in blocks]
                self.accumulate_scale_groups(weights, column, right_fragments, totals)
            return totals

        step_count = ceil_divide(self.vectors.k_size, config.columns_per_step)
        zero = builder.emit_broadcast(builder.emit_literal(0, F32), self.layout)
        fill = partial(self.fill_stage, round_index)
        in_flight = config.stages_in_flight if config.stages_in_flight < config.stage_count else None
        totals = builder.emit_pipeline(
            step_count, config.stage_count, [zero] * 4 * len(blocks), fill, emit_consumer, in_flight
        )
        for pair_index, (block, row_half) in enumerate(product(blocks, (0, 1))):
            left, right = totals[2 * pair_index : 2 * pair_index + 2]
            for parity, total in enumerate([left, right] if self.columns_per_group > 1 else [left + right]):
                (total,) = builder.emit_reduce("sum", [total], self.layout, -2)
                column = 8 * block + (self.lane % 4 * 2 + parity) % self.columns_per_group
                panel = round_index * config.panels_per_round + self.panel_index
                row = panel * PANEL_ROWS + 8 * row_half + self.lane // 4
                indices = self.k_split_index, column, row
                builder.emit_store(self.partial_sums, indices, total, [less_than(column, self.vectors.column_count)])
                is_nonfinite = builder.emit_guard(~total.apply("isfinite"))
                guards = [
                    is_nonfinite,
                    less_than(column, self.vectors.column_count),
                    less_than(self.first_row + row, self.row_count),
                ]
                one = builder.emit_broadcast(builder.emit_literal(1, U32), self.layout)
                builder.emit_store(self.has_nonfinite_sum, [0], one, guards, "or")

    def load_element(self, vector: Index, k: Index) -> Scalar:
        """Reassemble an element of a vector from its bf16 terms. The terms of an infinity after the first are NaN."""
        source = (
            self.kernel.parameters[self.op.vector]
            if isinstance(self.right_operand, PipelineBuffer)
            else self.right_operand
        )
        if isinstance(self.right_operand, PipelineBuffer) and not self.vectors.needs_splitting:
            return self.builder.emit_load(source, [*delinearize(vector, shape_of(source)[:-1]), k])
        columns = range(0, self.vectors.column_count, self.vectors.vector_count)
        first, *others = (
            self.builder.emit_load(source, GemvVectors.get_indices(column + vector, k)) for column in columns
        )
        return first.apply("isfinite").select(sum(others, first), first)

    def repair_sums(self, _: list[Scalar]) -> None:
        """Replace the partial sums of each result by its total, which is recomputed if it is not finite."""
        builder = self.builder
        thread = builder.emit_iota(Layout.of([thread_digit(self.config.thread_count)]), -1)
        row = self.first_row + thread
        guards = [less_than(thread, self.config.rows_per_workgroup)]

        def repair_vector(vector: Index) -> None:
            total = self.sum_partials(vector, row, guards)
            total = recompute_nonfinite_sum(self.kernel, total, row, partial(self.load_element, vector))
            for split_index, column in product(
                range(self.config.k_split_count), range(0, self.vectors.column_count, self.vectors.vector_count)
            ):
                value = total.as_scalar(0) if split_index or column else total
                builder.emit_store(self.partial_sums, [split_index, column + vector, thread], value, guards)

        builder.emit_for_each(self.vectors.vector_count, repair_vector, unroll=1)
        builder.emit_barrier()

    def sum_partials(self, vector: Index | int, row: Index, guards: Sequence[Guard]) -> Scalar:
        """Return the total for `vector` and `row`, a row of the matrix that belongs to this workgroup."""
        columns = range(self.vectors.column_count - self.vectors.vector_count, -1, -self.vectors.vector_count)
        positions = product(columns, range(self.config.k_split_count))
        first, *others = (
            self.builder.emit_load(self.partial_sums, [split_index, column + vector, row - self.first_row], guards)
            for column, split_index in positions
        )
        return sum(others, first)

    @property
    def first_row(self) -> Index:
        return self.workgroup_id * self.config.rows_per_workgroup

    def prepare_epilogues(self) -> Sequence[Callable[[], None]]:
        """Return the functions that emit the rest of the kernel once the sums are ready."""
        thread = self.builder.emit_iota(Layout.of([thread_digit(self.config.thread_count)]), -1)
        row_count = self.config.rows_per_workgroup
        row = self.first_row + thread
        guards = (less_than(thread, row_count), less_than(row, self.row_count))
        fusion_group = self.kernel.fusion_group
        bodies = [
            GemvEpilogue(self.kernel, node, row, guards, lambda *arguments: self.sum_partials(0, *arguments))
            for node in fusion_group.epilogues
        ]
        return [body.emit_outputs for body in bodies] or [self.store_result]

    def store_result(self) -> None:
        result = self.kernel.fusion_group.op.results[0]
        row_count = self.config.rows_per_workgroup
        thread_count = self.config.thread_count
        layout = Layout.of(
            [
                register_digit(ceil_divide(self.vectors.vector_count * row_count, thread_count)),
                thread_digit(thread_count),
            ]
        )
        point = self.builder.emit_iota(layout, -1)
        vector = point // row_count
        row = self.first_row + point % row_count
        guards = less_than(vector, self.vectors.vector_count), less_than(row, self.row_count)
        indices = [*delinearize(vector, shape_of(result)[:-1]), row]
        self.builder.emit_store(self.kernel.parameters[result], indices, self.sum_partials(vector, row, guards), guards)


def emit_gemv(kernel: CompositeKernel, vectors: GemvVectors, config: GemvConfig) -> LaunchConfig:
    gemv = _GemvEmitter(kernel, vectors, config)
    builder = kernel.builder
    prologue = (
        GemvPrologue(kernel, gemv.workgroup_id, config.thread_count, gemv.store_vector_element)
        if kernel.fusion_group.prologue
        else None
    )
    epilogues = gemv.prepare_epilogues()
    if prologue:
        prologue.emit_outputs()
    builder.emit_store(gemv.has_nonfinite_sum, [0], builder.emit_literal(0, U32))
    builder.emit_barrier()
    builder.emit_for_each(config.round_count, gemv.emit_k_loop, unroll=1)
    builder.emit_barrier()
    builder.emit_if([builder.emit_guard(builder.emit_load(gemv.has_nonfinite_sum, [0]).ne(0))], (), gemv.repair_sums)
    for emit_epilogue in epilogues:
        emit_epilogue()
    return LaunchConfig(gemv.workgroup_count, config.thread_count)
