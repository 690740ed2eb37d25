"""Decompositions of the ops of an LLM decode step: weight repacking, and attention over a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import BF16, F16, F32, U32, dtype_of, get_compute_dtype, shape_of, size_of, tensor_type
from gaia.dialects.index import Index, as_index, in_bounds_guards, less_than
from gaia.dialects.operation import get_int
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.panel_layout import PANEL_ROWS, FieldArray, PackedIndex
from gaia.dialects.opnode.quantization import SCHEMES, QuantizedBlock
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.decomposition import reductions
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, register_decomposition

BF16_TERM_COUNTS = {BF16: 1, F16: 2, F32: 3}
"""The number of bf16 terms whose sum represents a value of each dtype exactly."""

MAX_GEMV_COLUMNS = 48
"""Vectors times their bf16 terms. With more, a GEMV is compute-bound, and is scheduled as a matmul."""

MAX_HEAD_SIZE = 256
"""In elements, for the KV cache attention schedule."""


def has_many_vectors(op: opnode.GemvOp) -> bool:
    return size_of(op.vector) * BF16_TERM_COUNTS.get(dtype_of(op.vector), 3) > MAX_GEMV_COLUMNS * op.matrix_shape[1]


def emit_unpack_op(emitter: DecompositionEmitter, op: opnode.GemvOp) -> SSAValue:
    """Return the weight matrix of `op`, unpacked to the dtype of its vectors."""
    matrix_type = tensor_type(op.matrix_shape, dtype_of(op.vector))
    return emitter.emit_op(opnode.UnpackOp, op.weights, to=matrix_type, scheme=op.scheme, packed=op.packed)


@register_decomposition(opnode.UnpackOp)
def decompose_unpack(emitter: DecompositionEmitter, op: opnode.UnpackOp) -> SSAValue:
    """Each iteration point dequantizes one lane's part of a chunk, so that words are read in storage order."""
    layout = op.panel_layout
    assert layout is not None
    dtype = dtype_of(op.result)
    codes = layout.field_arrays[layout.quantization.code_fields[0]]
    builder = emitter.create_builder()
    output = builder.add_output(op.matrix_shape, dtype)
    panel, chunk, lane = builder.add_parallel_axes([layout.shape[0], codes.period_count, codes.lane_count])
    for pair, half in product(range(codes.words_per_lane * codes.pairs_per_word), (0, 1)):
        row, column = codes.get_weight_coordinates(PackedIndex(chunk, lane, as_index(pair), as_index(half)))
        point = panel * PANEL_ROWS + row, column
        weight = op.emit_weight(builder, *point).cast(get_compute_dtype(dtype))
        builder.emit_store(output, point, weight, in_bounds_guards(point, op.matrix_shape))
    return emitter.insert_node(builder)[0]


@register_decomposition(opnode.RepackOp)
def decompose_repack(emitter: DecompositionEmitter, op: opnode.RepackOp) -> SSAValue:
    words = emitter.emit_full(op.panel_layout.shape, U32, 0)
    for array in op.panel_layout.field_arrays.values():
        words = _pack_field_array(emitter, op, array, words)
    return words


def _pack_field_array(
    emitter: DecompositionEmitter, op: opnode.RepackOp, array: FieldArray, words: SSAValue
) -> SSAValue:
    """Return `words` with the field of `array` stored. Rows and columns past the end of the matrix are zeros."""
    scheme = SCHEMES[op.scheme.data]
    layout = op.panel_layout
    builder = emitter.create_builder()
    extents = [layout.shape[0], array.period_count, array.lane_count, array.words_per_lane]
    panel, period, lane, word = builder.add_parallel_axes(extents)

    def emit_shifted_field(half: Index, pair: Index) -> list[Scalar]:
        row, column = array.get_weight_coordinates(PackedIndex(period, lane, word * array.pairs_per_word + pair, half))
        row += panel * PANEL_ROWS
        guards = less_than(row, layout.row_count), less_than(column, layout.column_count)
        block = QuantizedBlock(builder, op.blocks, row, column // scheme.block_size * scheme.words_per_block, guards)
        bits = array.field.load_bits(block, column % scheme.block_size).cast(U32)
        return [bits << builder.emit_index(16 * half + array.field.bit_width * pair, U32)]

    (value,) = builder.reduce_serially("or", [2, array.pairs_per_word], [U32], emit_shifted_field)
    output = builder.add_output(layout.shape, U32, words)
    builder.emit_store(output, [panel, array.compute_address(period, lane, word)], value)
    return emitter.insert_node(builder)[0]


@register_decomposition(opnode.AttendOp)
def decompose_kv_attention(emitter: DecompositionEmitter, op: opnode.AttendOp) -> Sequence[SSAValue]:
    """Materializes all the scores. If `op.parts` exceeds 1, the first part carries all the softmax weight."""
    query_count, head_count, head_size = shape_of(op.queries)
    capacity, kv_head_count, _ = shape_of(op.keys)

    def load_last_position(builder: NodeBuilder, query: Index) -> Index:
        return builder.clamp_index(builder.emit_load(op.positions, [query]), capacity)

    def load_cache_entry(
        builder: NodeBuilder, cache: SSAValue, query: Index, head: Index, key: Index, channel: Index
    ) -> Scalar:
        kv_head = head // (head_count // kv_head_count)
        return builder.emit_load(cache, [key, kv_head, channel], [load_last_position(builder, query) - key])

    def emit_score(builder: NodeBuilder, point: Point) -> Scalar:
        query, head, key = point
        (channel,) = builder.add_reduction_axes([head_size])
        q = builder.emit_load(op.queries, [query, head, channel])
        k = load_cache_entry(builder, op.keys, query, head, key, channel)
        (score,) = builder.emit_accumulate("sum", q * k)
        is_visible = builder.emit_predicate([load_last_position(builder, query) - key])
        return is_visible.select(score * head_size**-0.5, -float("inf"))

    scores = emitter.emit_map([query_count, head_count, capacity], F32, emit_score)
    weights = reductions.emit_softmax(emitter, scores, 2)

    def emit_weighted_sum(builder: NodeBuilder, point: Point) -> Scalar:
        query, head, channel = point[-3:]
        (key,) = builder.add_reduction_axes([capacity])
        weight = builder.emit_load(weights, [query, head, key])
        v = load_cache_entry(builder, op.values, query, head, key, channel)
        return builder.emit_accumulate("sum", weight * v)[0]

    def emit_log_sum_exp(builder: NodeBuilder, point: Point) -> Scalar:
        return builder.emit_predicate([less_than(point[0], 1)]).select(builder.emit_literal(0, F32), -float("inf"))

    result = emitter.emit_result(emit_weighted_sum)
    if get_int(op.parts, 1) == 1:
        return [result]
    return [result, emitter.emit_map(shape_of(op.results[1]), F32, emit_log_sum_exp)]


def get_softmax_operators(op: opnode.AttendOp) -> tuple[str, str]:
    """Return the exponential and division operators: exact for an f32 KV cache, and approximate otherwise."""
    return ("exp", "div") if dtype_of(op.keys) == F32 else ("coarse_exp", "coarse_div")


def count_mma_heads(op: opnode.AttendOp, target: Target) -> int:
    """Return the number of query heads of one KV head that share an MMA, or 0 if tensor cores cannot run `op`."""
    head_size = shape_of(op.queries)[2]
    heads_per_kv_head = shape_of(op.queries)[1] // shape_of(op.keys)[1]
    can_use_mma = (
        target.has_tensor_cores and dtype_of(op.queries) == dtype_of(op.keys) == BF16 and head_size in (64, 128)
    )
    return max(count for count in range(1, 9) if heads_per_kv_head % count == 0) if can_use_mma else 0


def emit_split_kv_attention(emitter: DecompositionEmitter, op: opnode.AttendOp, part_count: int) -> SSAValue:
    """Emit `op` with its KV cache split into `part_count` parts, and an elementwise node that merges their results."""
    partials, log_sum_exps = emitter.add_op(opnode.AttendOp.of(*op.operands, parts=part_count)).results
    exp, divide = get_softmax_operators(op)

    def merge_partials(builder: NodeBuilder, point: Point) -> Scalar:
        logits = [builder.emit_load(log_sum_exps, [part, *point[:-1]]) for part in range(part_count)]
        maximum = logits[0]
        for logit in logits[1:]:
            maximum = maximum.apply("max", logit)
        weights = [(logit - maximum).apply(exp) for logit in logits]
        reciprocal = maximum.as_scalar(1).apply(divide, sum(weights[1:], weights[0]))
        # Normalizing each weight first keeps the sum from overflowing.
        first, *others = (
            weight * reciprocal * builder.emit_load(partials, [part, *point]) for part, weight in enumerate(weights)
        )
        return sum(others, first)

    return emitter.emit_result(merge_partials)
