"""Decode attention: one query against the KV cache. A workgroup takes some heads over its split of the entries.

Each warp keeps its own online softmax, and the warps merge once, at the end. On tensor cores, the heads that share a KV
head are processed together, so that the cache is read once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import add

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import BF16, F32, I32, U32, dtype_of, shape_of
from gaia.dialects.index import Access, Guard, Index, IndexLike, delinearize, less_than
from gaia.dialects.operation import get_int
from gaia.dialects.opnode.half_precision import cast_register
from gaia.dialects.rounding import ceil_divide, largest_power_of_two_divisor, next_power_of_two
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import CACHE_LINE_BYTES, WARP_SIZE, Target
from gaia.passes.decomposition.llm_decode import count_mma_heads, get_softmax_operators
from gaia.passes.scheduling.common.gemv_fusion import CompositeKernel
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.softmax_normalization import count_headroom_bits
from gaia.passes.scheduling.gpu.gemv_weights import emit_fragment_mma, pack_bf16_pair

_F32_MIN = float(np.finfo(F32).min)
"""The initial running maximum. Unlike minus infinity, it can be subtracted from itself."""

_SPLIT_INTERLEAVE_KEYS = 16
"""The splits are interleaved in blocks of this many entries, which keeps every SM busy on a short sequence."""


@dataclass(frozen=True)
class KvAttentionConfig:
    warp_count: int
    lanes_per_key: int
    keys_per_warp: int
    """The entries that a warp spreads across its lanes."""
    vector_width: int
    keys_per_thread: int
    """The entries of which a thread holds a part in each step."""
    prefetches_first_step: bool = False
    """Whether the first step's entries are prefetched while the preceding kernel is still running."""
    prefetches_next_step: bool = False
    """Whether each step prefetches the next. A few workgroups cannot saturate memory otherwise."""
    mma_head_count: int = 0
    """The heads that a workgroup processes on tensor cores. If 0, it processes one head with scalar FMAs."""

    @property
    def thread_count(self) -> int:
        return self.warp_count * self.keys_per_warp * self.lanes_per_key


def choose_kv_attention_config(op: opnode.AttendOp, target: Target) -> KvAttentionConfig:
    query_count, head_count, head_size = shape_of(op.queries)
    itemsize = dtype_of(op.keys).itemsize
    if mma_head_count := count_mma_heads(op, target):
        has_few_workgroups = (
            2 * query_count * get_int(op.parts, 1) * head_count // mma_head_count <= target.compute_unit_count
        )
        return KvAttentionConfig(
            8,
            4,
            8,
            8,
            2,
            prefetches_first_step=True,
            prefetches_next_step=has_few_workgroups,
            mma_head_count=mma_head_count,
        )
    vector_width = min(target.vector_bytes // itemsize, largest_power_of_two_divisor(head_size))
    lane_count = min(next_power_of_two(head_size // vector_width), WARP_SIZE)
    if query_count * head_count > 2 * target.compute_unit_count:
        return KvAttentionConfig(4, lane_count, WARP_SIZE // lane_count, vector_width, 4)
    warp_count = min(16, target.max_threads // WARP_SIZE)
    return KvAttentionConfig(
        warp_count, lane_count, WARP_SIZE // lane_count, vector_width, 4, prefetches_first_step=True
    )


class _KvAttentionEmitter:
    def __init__(self, kernel: CompositeKernel, config: KvAttentionConfig) -> None:
        op = kernel.fusion_group.op
        assert isinstance(op, opnode.AttendOp)
        self.builder = kernel.builder
        self.config = config
        self.split_count = get_int(op.parts, 1)
        self.heads_per_workgroup = max(config.mma_head_count, 1)
        query_count, head_count, self.head_size = shape_of(op.queries)
        self.capacity, kv_head_count, _ = shape_of(op.keys)
        self.queries, self.keys, self.values, positions = (kernel.parameters[operand] for operand in op.operands)
        self.result, *self.logsumexp_outputs = (kernel.parameters[result] for result in op.results)
        self.exp_operator, self.divide_operator = get_softmax_operators(op)
        self.weight_scale = 2.0 ** -count_headroom_bits(self.capacity)
        self.workgroup_count = query_count * self.split_count * head_count // self.heads_per_workgroup
        self.keys_per_step = config.warp_count * config.keys_per_thread * config.keys_per_warp
        sizes = query_count, self.split_count, head_count // self.heads_per_workgroup
        workgroup_id = self.builder.emit_workgroup_id(self.workgroup_count)
        self.query_index, self.split_index, head_block = delinearize(workgroup_id, sizes)
        self.first_head = head_block * self.heads_per_workgroup
        self.kv_head = self.first_head // (head_count // kv_head_count)
        position = self.builder.emit_input_load(positions, Access.of([self.query_index]))
        self.last_position = self.builder.clamp_index(position, self.capacity)
        first_key = self.split_index * _SPLIT_INTERLEAVE_KEYS
        self.step_count = (self.last_position - first_key) // (self.keys_per_step * self.split_count) + 1
        if config.warp_count > 1:
            self.weighted_sums = self.builder.allocate_shared(
                [config.warp_count, self.heads_per_workgroup, self.head_size], F32
            )
            self.softmax_states = self.builder.allocate_shared([2, self.heads_per_workgroup, config.warp_count], F32)

    def compute_key_index(self, step: IndexLike, offset: Index) -> Index:
        """Return the index in the KV cache of the entry at `offset` within `step`."""
        first_key = step * self.keys_per_step * self.split_count
        block = offset // _SPLIT_INTERLEAVE_KEYS * self.split_count + self.split_index
        return first_key + block * _SPLIT_INTERLEAVE_KEYS + offset % _SPLIT_INTERLEAVE_KEYS

    def load_cache_entry(self, cache: SSAValue, key_index: Index, column: Index) -> Scalar:
        """Load with `key_index` clamped to the last position. Unlike guarded loads, these can all be issued at once."""
        builder = self.builder
        clamped = builder.emit_index(key_index, I32).apply("min", builder.emit_index(self.last_position, I32))
        entry_index = builder.clamp_index(clamped, self.capacity)
        return builder.emit_input_load(
            cache, Access.of([entry_index, self.kv_head, column], [less_than(column, self.head_size)])
        )

    def load_query(self, head: IndexLike, column: Index) -> Scalar:
        indices = self.query_index, self.first_head + head, column
        return self.builder.emit_input_load(self.queries, Access.of(indices, [less_than(column, self.head_size)]))

    def emit_score(self, dot: Scalar, key_index: Index) -> Scalar:
        is_visible = self.builder.emit_predicate([self.last_position - key_index])
        return is_visible.select(dot * self.head_size**-0.5, -float("inf"))

    def reduce_axes(self, combiner: str, value: Scalar, layout: Layout, *axes: int) -> Scalar:
        for axis in axes:
            (value,) = self.builder.emit_reduce(combiner, [value], layout, axis)
        return value

    def prefetch_step(self, step: IndexLike) -> None:
        """Prefetch the keys and values of `step`, with one cache line for each thread at a time."""
        line_elements = CACHE_LINE_BYTES // dtype_of(self.keys).itemsize
        thread_count = self.config.thread_count
        lines_per_key = ceil_divide(self.head_size, line_elements)
        line_layout = Layout.of(
            [register_digit(ceil_divide(self.keys_per_step * lines_per_key, thread_count)), thread_digit(thread_count)]
        )
        point = self.builder.emit_iota(line_layout, -1)
        key_index = self.compute_key_index(step, point // lines_per_key)
        in_bounds = less_than(point, self.keys_per_step * lines_per_key)
        access = Access.of(
            [key_index, self.kv_head, point % lines_per_key * line_elements],
            [self.last_position - key_index, in_bounds],
        )
        for cache in (self.keys, self.values):
            self.builder.emit_prefetch(cache, access)

    def store_softmax_state(
        self, warp: Index, head: IndexLike, state: Sequence[Scalar], guards: Sequence[Guard] = ()
    ) -> None:
        for index, value in enumerate(state):
            self.builder.emit_store(self.softmax_states, [index, head, warp], value, guards)

    def store_output(
        self, head: IndexLike, column: Index, maximum: Scalar, denominator: Scalar, weighted_sum: Scalar
    ) -> None:
        indices = [*[self.split_index] * len(self.logsumexp_outputs), self.query_index, self.first_head + head]
        for buffer in self.logsumexp_outputs:
            logsumexp = maximum + (denominator * (1 / self.weight_scale)).apply("log")
            self.builder.emit_store(buffer, indices, logsumexp, [less_than(column, 1)])
            denominator = denominator.eq(0).select(1, denominator)
        output = weighted_sum.apply(self.divide_operator, denominator)
        self.builder.emit_store(self.result, [*indices, column], output, [less_than(column, self.head_size)])

    def merge_warps(self) -> None:
        builder = self.builder
        warps = range(self.config.warp_count)
        thread_count = self.config.thread_count
        width = next_power_of_two(ceil_divide(self.heads_per_workgroup * self.head_size, thread_count))
        width = min(width, largest_power_of_two_divisor(self.head_size))

        def merge_element(element: Index, _: object) -> None:
            head, column = delinearize(element, [self.heads_per_workgroup, self.head_size])
            maxima = [builder.emit_load(self.softmax_states, [0, head, warp]) for warp in warps]
            maximum = reduce(lambda x, y: x.apply("max", y), maxima)
            weights = [(warp_maximum - maximum).apply(self.exp_operator) for warp_maximum in maxima]
            denominator = reduce(
                add, (weights[warp] * builder.emit_load(self.softmax_states, [1, head, warp]) for warp in warps)
            )
            for output_column in (column + offset for offset in range(width)):
                sums = (builder.emit_load(self.weighted_sums, [warp, head, output_column]) for warp in warps)
                weighted_sum = reduce(add, (weight * total for weight, total in zip(weights, sums, strict=True)))
                self.store_output(head, output_column, maximum, denominator, weighted_sum)

        builder.emit_barrier()
        for first in range(0, self.heads_per_workgroup * self.head_size, thread_count * width):
            element = first + builder.emit_iota(Layout.of([thread_digit(thread_count)]), -1) * width
            builder.emit_if(
                [less_than(element, self.heads_per_workgroup * self.head_size)], (), partial(merge_element, element)
            )

    def emit_simt_loop(self) -> None:
        builder = self.builder
        config = self.config
        vector_digit = register_digit(ceil_divide(self.head_size, config.lanes_per_key * config.vector_width))
        layout = Layout.of(
            [thread_digit(config.warp_count, config.keys_per_warp * config.lanes_per_key)],
            [register_digit(config.keys_per_thread)],
            [thread_digit(config.keys_per_warp, config.lanes_per_key)],
            [vector_digit, thread_digit(config.lanes_per_key), register_digit(config.vector_width)],
        )
        warp, register, warp_key, column = builder.emit_iotas(layout, 4)

        def emit_iteration(iteration: Index, state: list[Scalar]) -> list[Scalar]:
            maximum, denominator, weighted_sum = state
            key_offset = (register * config.warp_count + warp) * config.keys_per_warp + warp_key
            key_index = self.compute_key_index(iteration, key_offset)
            key = self.load_cache_entry(self.keys, key_index, column)
            value = self.load_cache_entry(self.values, key_index, column)
            score = self.emit_score(self.reduce_axes("sum", self.load_query(0, column) * key, layout, -1), key_index)
            new_maximum = maximum.apply("max", self.reduce_axes("max", score, layout, -3, -2))
            weight = (score - new_maximum).apply(self.exp_operator) * self.weight_scale
            decay = (maximum - new_maximum).apply(self.exp_operator)
            terms = (self.reduce_axes("sum", term, layout, -3) for term in (weight, weight * value))
            return [
                new_maximum,
                *(decay.apply("fma", *pair) for pair in zip((denominator, weighted_sum), terms, strict=True)),
            ]

        maximum, *sums = builder.emit_loop(
            self.step_count, [builder.emit_literal(value, F32) for value in (_F32_MIN, 0, 0)], emit_iteration
        )
        denominator, weighted_sum = (self.reduce_axes("sum", total, layout, -2) for total in sums)
        if config.warp_count == 1:
            self.store_output(0, column, maximum, denominator, weighted_sum)
            return
        builder.emit_store(self.weighted_sums, [warp, 0, column], weighted_sum, [less_than(column, self.head_size)])
        self.store_softmax_state(warp, 0, [maximum, denominator])
        self.merge_warps()

    def emit_tensor_core_loop(self) -> None:
        """Each warp takes 16 entries a step. Scores come out as [heads, entries], the layout that PV takes."""
        builder = self.builder
        layout = Layout.of([thread_digit(self.config.warp_count, WARP_SIZE)], [thread_digit(8, 4)], [thread_digit(4)])
        warp, row, quarter = builder.emit_iotas(layout, 3)
        zero = builder.emit_literal(0, F32)
        blocks = list(product(range(0, self.head_size, 64), range(0, 8, 2)))

        def emit_iteration(iteration: Index, state: list[Scalar]) -> list[Scalar]:
            maximum, denominator, *weighted_sum = state
            first_key = self.compute_key_index(iteration, 16 * warp)
            key_indices = [first_key + block + 2 * quarter + index for block in (0, 8) for index in (0, 1)]
            values = {
                (column_block, half): [
                    self.load_cache_entry(self.values, key_index, column_block[0] + 8 * row + column_block[1] + half)
                    for key_index in key_indices
                ]
                for column_block, half in product(blocks, (0, 1))
            }
            if self.config.prefetches_next_step:
                self.prefetch_step(iteration + 1)
            dots = [[zero] * 4, [zero] * 4]
            for start, offset, block in product(range(0, self.head_size, 32), (0, 4), (0, 1)):
                columns = [start + 8 * quarter + offset + index for index in range(4)]
                q = [self.load_query(row % self.heads_per_workgroup, column) for column in columns]
                k = [self.load_cache_entry(self.keys, first_key + 8 * block + row, column) for column in columns]
                left = [
                    pack_bf16_pair(*q[:2]),
                    builder.emit_literal(0, U32),
                    pack_bf16_pair(*q[2:]),
                    builder.emit_literal(0, U32),
                ]
                key_fragment = (pack_bf16_pair(*k[:2]), pack_bf16_pair(*k[2:]))
                dots[block] = emit_fragment_mma(builder, layout, left, key_fragment, dots[block])
            scores = list(map(self.emit_score, dots[0][:2] + dots[1][:2], key_indices))
            new_maximum = self.reduce_axes("max", reduce(lambda x, y: x.apply("max", y), scores, maximum), layout, -1)
            weights = [
                cast_register((score - new_maximum).apply(self.exp_operator) * self.weight_scale, BF16)
                for score in scores
            ]
            decay = (maximum - new_maximum).apply(self.exp_operator)
            # A lane has the scores of head `row`, but the accumulators of heads 2 * `quarter` and the next.
            selectors = (
                builder.emit_predicate([row - 2 * quarter - index, 2 * quarter + index - row]) for index in (0, 1)
            )
            decays = [self.reduce_axes("sum", selector.select(decay, 0), layout, -2) for selector in selectors]
            next_state = [new_maximum, decay.apply("fma", denominator, reduce(add, weights))]
            for block_index, column_block in enumerate(blocks):
                left = [
                    pack_bf16_pair(*values[column_block, half][start : start + 2])
                    for start in (0, 2)
                    for half in (0, 1)
                ]
                sums = [weighted_sum[4 * block_index + index] * decays[index % 2] for index in range(4)]
                weight_fragment = (pack_bf16_pair(*weights[:2]), pack_bf16_pair(*weights[2:]))
                next_state += emit_fragment_mma(builder, layout, left, weight_fragment, sums)
            return next_state

        initial_state = [builder.emit_literal(_F32_MIN, F32), *[zero] * (1 + 4 * len(blocks))]
        maximum, denominator, *weighted_sum = builder.emit_loop(self.step_count, initial_state, emit_iteration)
        for index in (0, 1):
            head = 2 * quarter + index
            for ((start, offset), half), value in zip(product(blocks, (0, 1)), weighted_sum[index::2], strict=True):
                indices = [warp, head, start + 8 * row + offset + half]
                builder.emit_store(self.weighted_sums, indices, value, [less_than(head, self.heads_per_workgroup)])
        denominator = self.reduce_axes("sum", denominator, layout, -1)
        self.store_softmax_state(warp, row, [maximum, denominator], [less_than(row, self.heads_per_workgroup)])
        self.merge_warps()


def emit_kv_attention(kernel: CompositeKernel, config: KvAttentionConfig) -> LaunchConfig:
    attention = _KvAttentionEmitter(kernel, config)
    if config.prefetches_first_step:
        attention.prefetch_step(0)
    (attention.emit_tensor_core_loop if config.mma_head_count else attention.emit_simt_loop)()
    occupancy = 2 if config.mma_head_count and attention.head_size <= 128 else None
    return LaunchConfig(attention.workgroup_count, config.thread_count, occupancy=occupancy)
