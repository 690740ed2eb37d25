"""`expand-neural`: replaces the layer ops of the `domain` dialect by simpler tile ops, with one rule for each op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain import neural
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.layout import Layout, layout_of, thread_digit
from gaia.dialects.domain.neural import get_padded_shape
from gaia.dialects.domain.tiles import get_enclosing_kernel
from gaia.dialects.elements import BOOL, dtype_of, shape_of
from gaia.dialects.index import Index, delinearize, in_bounds_guards, less_than
from gaia.dialects.operation import get_int
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.emitter import broadcast_point
from gaia.passes.sweeping import sweep

KEY_BLOCK_SIZE = 16
"""The number of keys whose attention scores are in shared memory at one time."""


@dataclass(frozen=True)
class ExpandNeuralPass(ModulePass):
    """Takes `domain.matmul`, `domain.conv2d` and `domain.neural`. Leaves shared buffers, barriers and loops."""

    name = "expand-neural"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, ExpandLayerPattern(), neural.LayerOp)


class ExpandLayerPattern(RewritePattern):
    """Applies the op's rule in `EXPANSION_RULES`. An op with no rule is left for `domain-to-kernel`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: neural.LayerOp, rewriter: PatternRewriter) -> None:
        if (rule := EXPANSION_RULES.get(type(op))) is None:
            return
        expander = LayerExpander(op)
        result = rule(expander, op)
        # In a loop, the next iteration overwrites the same shared buffers.
        expander.builder.emit_barrier()
        rewriter.replace(op, [], [to_ssa(expander.builder.emit_broadcast(result, expander.layout))])


class LayerExpander:
    """A builder positioned before `op`, with the helpers that the expansion rules share."""

    def __init__(self, op: neural.LayerOp) -> None:
        assert op.parent is not None
        self.op = op
        self.layout = layout_of(op.result)
        self.builder = TileBuilder(op.parent, op.location)
        self.builder.insert_before = op
        self.zero = self.builder.emit_literal(0, dtype_of(op.result))

    def stage_operands(self, rank: int) -> list[SSAValue]:
        """Copy each operand to a shared buffer of `rank` axes, so that any thread can read any element."""
        builder = self.builder
        buffers = [builder.allocate_shared(get_padded_shape(tile, rank), dtype_of(tile)) for tile in self.op.operands]
        for buffer, tile in zip(buffers, self.op.operands, strict=True):
            builder.emit_store(buffer, builder.emit_iotas(layout_of(tile), rank), builder.wrap_value(tile))
        builder.emit_barrier()
        return buffers

    def emit_broadcast_load(self, buffer: SSAValue, *indices: Index) -> Scalar:
        return self.builder.emit_load(buffer, broadcast_point(indices, shape_of(buffer)))

    def emit_sum(self, extents: Sequence[int], emit_term: Callable[..., Scalar]) -> Scalar:
        """Return the sum of `emit_term(*indices)` over all indices below `extents`."""
        return self.builder.emit_loop(
            prod(extents), [self.zero], lambda counter, state: [state[0] + emit_term(*delinearize(counter, extents))]
        )[0]

    def fill_shared_buffer(self, buffer: SSAValue, emit_element: Callable[..., Scalar]) -> None:
        """Store `emit_element(*indices)` to each element of `buffer`, in a workgroup-strided loop."""
        builder = self.builder
        shape = shape_of(buffer)
        thread_count = get_enclosing_kernel(self.op).thread_count
        thread_index = builder.emit_iota(Layout.of([thread_digit(thread_count)]), -1)

        def emit_iteration(counter: Index) -> None:
            flat_index = counter * thread_count + thread_index
            indices = delinearize(flat_index % prod(shape), shape)
            builder.emit_store(buffer, indices, emit_element(*indices), [less_than(flat_index, prod(shape))])

        builder.emit_for_each(ceil_divide(prod(shape), thread_count), emit_iteration)
        builder.emit_barrier()


def expand_matmul(expander: LayerExpander, op: neural.MatMulLayerOp) -> Scalar:
    """Return a `domain.mma` for a result of rank 1 or 2, and otherwise a loop over K."""
    builder = expander.builder
    left, right = expander.stage_operands(3)
    if 1 <= len(expander.layout.axes) <= 2:
        zeros = builder.emit_broadcast(expander.zero, expander.layout)
        return builder.emit_mma_wait([builder.emit_mma(zeros, left, right, (0, 0), op.transposed)])[0]
    is_left_transposed, is_right_transposed = op.transposed
    batch, row, column = builder.emit_iotas(expander.layout, 3)

    def emit_term(k: Index) -> Scalar:
        x = expander.emit_broadcast_load(left, batch, *((k, row) if is_left_transposed else (row, k)))
        y = expander.emit_broadcast_load(right, batch, *((column, k) if is_right_transposed else (k, column)))
        return x * y

    return expander.emit_sum([shape_of(right)[2 if is_right_transposed else 1]], emit_term)


def expand_convolution(expander: LayerExpander, op: neural.ConvLayerOp) -> Scalar:
    """Return a direct NCHW convolution: one loop over the input channels and the filter taps."""
    image, weight = expander.stage_operands(4)
    batch, output_channel, *pixel = expander.builder.emit_iotas(expander.layout, 4)
    output_channel_count, channels_per_group, *_ = shape_of(weight)
    group = output_channel // (output_channel_count // get_int(op.groups, 1))

    def emit_term(channel: Index, *taps: Index) -> Scalar:
        spatial_axes = zip(pixel, taps, op.geometry, strict=True)
        indices = [batch, group * channels_per_group + channel]
        indices += [x * stride - padding + tap * dilation for x, tap, (stride, padding, dilation) in spatial_axes]
        element = expander.builder.emit_load(image, indices, in_bounds_guards(indices, shape_of(image)))
        return element * expander.emit_broadcast_load(weight, output_channel, channel, *taps)

    return expander.emit_sum(shape_of(weight)[1:], emit_term)


def expand_attention(expander: LayerExpander, op: neural.NeuralOp) -> Scalar:
    """Return attention by online softmax over blocks of `KEY_BLOCK_SIZE` keys."""
    builder = expander.builder
    load_element = expander.emit_broadcast_load
    queries, keys, values, *masks = expander.stage_operands(3)
    head_count = get_int(op.heads, 1)
    batch_size, query_count, output_width = get_padded_shape(op.result, 3)
    key_count = shape_of(keys)[1]
    head_size = shape_of(keys)[2] // head_count
    scale = op.scale.value.data if op.scale else head_size**-0.5
    block_size = min(key_count, KEY_BLOCK_SIZE)
    scores = builder.allocate_shared((batch_size, head_count, query_count, block_size), expander.zero.dtype)
    output_batch, output_row, output_column = builder.emit_iotas(expander.layout, 3)

    def clamp_key(key: Index) -> Index:
        return builder.clamp_index(builder.emit_index(key), key_count)

    def emit_score(first_key: Index, batch: Index, head: Index, row: Index, key_offset: Index) -> Scalar:
        key = clamp_key(first_key + key_offset)
        start = head * head_size
        score = scale * expander.emit_sum(
            [head_size],
            lambda k: load_element(queries, batch, row, start + k) * load_element(keys, batch, key, start + k),
        )
        for mask in (load_element(buffer, batch, row, key) for buffer in masks):
            score = mask.select(score, -inf) if mask.dtype == BOOL else score + mask
        return builder.emit_predicate([less_than(first_key + key_offset, key_count)]).select(score, -inf)

    def accumulate_key(first_key: Index, key_offset: Index, state: list[Scalar]) -> list[Scalar]:
        maximum, weight_sum, weighted_sum = state
        head = output_column // (output_width // head_count)
        score = load_element(scores, output_batch, head, output_row, key_offset)
        new_maximum = maximum.apply("max", score)
        shift = new_maximum.eq(-inf).select(0, new_maximum)
        decay = (maximum - shift).apply("exp")
        weight = (score - shift).apply("exp")
        term = weight * load_element(values, output_batch, clamp_key(first_key + key_offset), output_column)
        return [new_maximum, weight_sum * decay + weight, weighted_sum * decay + term]

    def emit_key_block(block_index: Index, state: list[Scalar]) -> list[Scalar]:
        first_key = block_index * block_size
        expander.fill_shared_buffer(scores, lambda *indices: emit_score(first_key, *indices))
        state = builder.emit_loop(block_size, state, lambda offset, carried: accumulate_key(first_key, offset, carried))
        builder.emit_barrier()
        return state

    initial = [expander.zero.as_scalar(-inf), expander.zero, expander.zero]
    _, weight_sum, weighted_sum = builder.emit_loop(ceil_divide(key_count, block_size), initial, emit_key_block)
    return weight_sum.eq(0).select(0, weighted_sum / weight_sum)


def expand_neural(expander: LayerExpander, op: neural.NeuralOp) -> Scalar:
    """Return the expansion of the layer that `op.kind` names."""
    if op.is_attention:
        return expand_attention(expander, op)
    return expand_convolution(expander, op) if op.kind.data == "convolution" else expand_matmul(expander, op)


EXPANSION_RULES: dict[type[neural.LayerOp], Callable[[LayerExpander, Any], Scalar]] = {
    neural.MatMulOp: expand_matmul,
    neural.Conv2DOp: expand_convolution,
    neural.NeuralOp: expand_neural,
}
"""By op class, a rule that returns the result tile, or a value that broadcasts to it."""
