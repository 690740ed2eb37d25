"""Attention of one query over a KV cache.

A workgroup takes all heads through adjacent keys, so it reads sequentially.
"""

from __future__ import annotations

from functools import partial
from math import inf, prod

import numpy as np

from gaia.dialects import opnode
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import F32, shape_of
from gaia.dialects.index import Access, Index, delinearize, less_than
from gaia.dialects.operation import get_int
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.scheduling.common.gemv_fusion import CompositeKernel
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.softmax_normalization import count_headroom_bits
from gaia.passes.scheduling.cpu.loop_nests import LANES, clamp_to_extent
from gaia.passes.scheduling.cpu.microkernel import emit_microkernel

KEYS_PER_BLOCK = 64
"""The online softmax rescales its sums once for each block of this many keys."""


class _CpuKvAttentionEmitter:
    def __init__(self, kernel: CompositeKernel) -> None:
        op = kernel.fusion_group.op
        builder = kernel.builder
        assert isinstance(op, opnode.AttendOp)
        query_count, self.head_count, self.head_size = shape_of(op.queries)
        self.capacity, self.kv_head_count, _ = shape_of(op.keys)
        self.queries, self.keys, self.values, positions = (kernel.parameters[operand] for operand in op.operands)
        self.result, *self.logsumexp_outputs = (kernel.parameters[result] for result in op.results)
        self.builder = builder
        self.grid_shape = [query_count, get_int(op.parts, 1)]
        self.heads_per_kv_head = self.head_count // self.kv_head_count
        self.query_index, self.split_index = delinearize(
            builder.emit_workgroup_id(prod(self.grid_shape)), self.grid_shape
        )
        self.sequence_length = (
            builder.clamp_index(builder.emit_input_load(positions, Access.of([self.query_index])), self.capacity) + 1
        )
        max_tile_size = min(self.heads_per_kv_head, 6 * kernel.target.vector_bytes // self.head_size)
        tile_sizes = range(2, max_tile_size + 1)
        self.heads_per_tile = max((size for size in tile_sizes if self.heads_per_kv_head % size == 0), default=1)
        """The number of heads whose weighted sums are in registers at one time."""
        self.weight_scale = 2.0 ** -count_headroom_bits(self.capacity)
        self.head_layout = Layout.of([register_digit(self.head_size)])
        self.channel = builder.emit_iota(self.head_layout, -1)
        self.weights = builder.allocate_shared([self.head_count, KEYS_PER_BLOCK], F32)
        self.weighted_sums = builder.allocate_shared([self.head_count, self.head_size], F32)
        self.maxima, self.weight_sums, self.decays = (builder.allocate_shared([self.head_count], F32) for _ in range(3))

    def emit_kernel(self) -> None:
        builder = self.builder
        split_count = self.grid_shape[1]
        block_count = clamp_to_extent(
            builder, (self.sequence_length + KEYS_PER_BLOCK - 1) // KEYS_PER_BLOCK, self.capacity // KEYS_PER_BLOCK + 2
        )
        scaled_bounds = (
            builder.emit_index(block_count) * builder.emit_index(split_index)
            for split_index in (self.split_index, self.split_index + 1)
        )
        begin, end = (
            builder.clamp_index(bound, block_count.high * split_count + 1) // split_count for bound in scaled_bounds
        )
        builder.emit_for_each(self.head_count, self.initialize_head)
        builder.emit_for_each(
            clamp_to_extent(builder, end - begin, block_count.high + 1),
            lambda counter: self.accumulate_block(begin + counter),
        )
        builder.emit_for_each(self.head_count, self.emit_epilogue)

    def initialize_head(self, head: Index) -> None:
        """Start the maximum at the lowest finite value, since -inf minus itself is NaN."""
        self.builder.emit_store(self.maxima, [head], self.builder.emit_literal(np.finfo(F32).min, F32))
        self.builder.emit_store(self.weight_sums, [head], zero := self.builder.emit_literal(0, F32))
        self.builder.emit_store(self.weighted_sums, [head, self.channel], zero)

    def accumulate_block(self, block_index: Index) -> None:
        builder = self.builder
        first_key = clamp_to_extent(builder, block_index, ceil_divide(self.capacity, KEYS_PER_BLOCK)) * KEYS_PER_BLOCK
        key_count = clamp_to_extent(builder, self.sequence_length - first_key, KEYS_PER_BLOCK + 1)
        builder.emit_for_each(
            (key_count + LANES - 1) // LANES,
            lambda vector_index: builder.emit_for_each(
                self.kv_head_count, partial(self.emit_scores, first_key, vector_index)
            ),
        )
        builder.emit_for_each(self.head_count, partial(self.emit_online_softmax, key_count))
        builder.emit_for_each(
            self.head_count // self.heads_per_tile, partial(self.accumulate_values, first_key, key_count)
        )

    def emit_scores(self, first_key: Index, vector_index: Index, kv_head: Index) -> None:
        builder = self.builder
        width = min(LANES, self.head_size)
        key_offset, lane = builder.emit_iotas(layout := Layout.of([register_digit(LANES)], [register_digit(width)]), 2)
        key = first_key + vector_index * LANES + key_offset
        for start in range(0, self.head_size, LANES):
            builder.emit_prefetch(self.values, Access.of([key, kv_head, start]))
            builder.emit_prefetch(self.keys, Access.of([key + LANES, kv_head, start]))

        def emit_head_scores(head_offset: Index) -> None:
            head = kv_head * self.heads_per_kv_head + head_offset
            dots = builder.emit_literal(0, F32)
            for channel in (start + lane for start in range(0, self.head_size, width)):
                guards = [less_than(channel, self.head_size), less_than(key, self.capacity)]
                query = builder.emit_input_load(self.queries, Access.of([self.query_index, head, channel], guards[:1]))
                dots = query.apply(
                    "fma", builder.emit_input_load(self.keys, Access.of([key, kv_head, channel], guards)), dots
                )
            (scores,) = builder.emit_reduce("sum", [dots], layout, -1)
            builder.emit_store(self.weights, [head, vector_index * LANES + key_offset], scores)

        builder.emit_for_each(self.heads_per_kv_head, emit_head_scores)

    def emit_online_softmax(self, key_count: Index, head: Index) -> None:
        builder = self.builder
        key_offset = builder.emit_iota(layout := Layout.of([register_digit(KEYS_PER_BLOCK)]), -1)
        scores = builder.emit_predicate([less_than(key_offset, key_count)]).select(
            builder.emit_load(self.weights, [head, key_offset]) * self.head_size**-0.5, -inf
        )
        old_maximum = builder.emit_load(self.maxima, [head])
        maximum = old_maximum.apply("max", *builder.emit_reduce("max", [scores], layout, -1))
        builder.emit_store(
            self.weights, [head, key_offset], weights := (scores - maximum).apply("exp") * self.weight_scale
        )
        builder.emit_store(self.maxima, [head], maximum)
        builder.emit_store(self.decays, [head], decay := (old_maximum - maximum).apply("exp"))
        total = builder.emit_load(self.weight_sums, [head]).apply(
            "fma", decay, *builder.emit_reduce("sum", [weights], layout, -1)
        )
        builder.emit_store(self.weight_sums, [head], total)

    def accumulate_values(self, first_key: Index, key_count: Index, tile_index: Index) -> None:
        builder = self.builder
        heads = [tile_index * self.heads_per_tile + offset for offset in range(self.heads_per_tile)]

        def load_operands(key_offset: Index) -> tuple[list[Scalar], Scalar]:
            indices = [
                clamp_to_extent(builder, first_key + key_offset, self.capacity),
                heads[0] // self.heads_per_kv_head,
                self.channel,
            ]
            weights = [builder.emit_load(self.weights, [head, key_offset]) for head in heads]
            return weights, builder.emit_input_load(self.values, Access.of(indices))

        block_sums = emit_microkernel(builder, key_count, load_operands, len(heads), self.head_layout, F32)
        for head, block_sum in zip(heads, block_sums, strict=True):
            previous = builder.emit_load(self.weighted_sums, [head, self.channel])
            weighted_sum = previous.apply("fma", builder.emit_load(self.decays, [head]), block_sum)
            builder.emit_store(self.weighted_sums, [head, self.channel], weighted_sum)

    def emit_epilogue(self, head: Index) -> None:
        builder = self.builder
        total = self.builder.emit_load(self.weight_sums, [head])
        indices = [*[self.split_index] * len(self.logsumexp_outputs), self.query_index, head]
        for buffer in self.logsumexp_outputs:
            builder.emit_store(
                buffer, indices, builder.emit_load(self.maxima, [head]) + (total * (1 / self.weight_scale)).apply("log")
            )
            total = total.eq(0).select(1, total)
        builder.emit_store(
            self.result, [*indices, self.channel], builder.emit_load(self.weighted_sums, [head, self.channel]) / total
        )


def emit_cpu_kv_attention(kernel: CompositeKernel) -> LaunchConfig:
    emitter = _CpuKvAttentionEmitter(kernel)
    emitter.emit_kernel()
    return LaunchConfig(prod(emitter.grid_shape), 1)
