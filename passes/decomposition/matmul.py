"""Decompositions of matmuls and convolutions into `accumulate sum (mul a b)`, the form that schedules match."""

from collections.abc import Callable, Sequence
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import dtype_of, get_compute_dtype, shape_of
from gaia.dialects.index import Index, delinearize, in_bounds_guards
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Complex, Scalar
from gaia.passes.decomposition import llm_decode
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, broadcast_point, register_decomposition
from gaia.passes.decomposition.reductions import clear_negative_zero

Factors = tuple[Scalar, Scalar]


def _emit_dot_product(
    emitter: DecompositionEmitter, builder: NodeBuilder, extents: Sequence[int], load_factors: Callable[..., Factors]
) -> Scalar:
    """Return the sum, over new reduction axes of `extents`, of the product of `load_factors(*indices)`."""
    if not prod(extents):
        return builder.emit_literal(0, get_compute_dtype(dtype_of(emitter.op.results[0])))

    def accumulate_product(x: Scalar, y: Scalar) -> Scalar:
        return builder.emit_accumulate("sum", x * y)[0]

    z, w = load_factors(*builder.add_reduction_axes(extents))
    if isinstance(z, Complex) and isinstance(w, Complex):
        real = accumulate_product(z.real, w.real) - accumulate_product(z.imag, w.imag)
        imaginary = accumulate_product(z.real, w.imag) + accumulate_product(z.imag, w.real)
        return clear_negative_zero(Complex(real, imaginary))
    return clear_negative_zero(accumulate_product(z, w))


def emit_matmul(emitter: DecompositionEmitter, lhs: SSAValue, rhs: SSAValue, transposed: bool = False) -> SSAValue:
    """Emit `np.matmul(lhs, rhs)`. If `transposed`, `rhs` is stored with its last two axes swapped."""
    lhs_shape = shape_of(lhs)
    rhs_shape = shape_of(rhs)

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        leading, column = (point[:-1], point[-1:]) if len(rhs_shape) > 1 else (point, ())
        batch, row = (leading[:-1], leading[-1:]) if len(lhs_shape) > 1 else (leading, ())

        def load_factors(k: Index) -> Factors:
            lhs_indices = [*broadcast_point(batch, lhs_shape[:-2]), *row, k]
            rhs_indices = [*broadcast_point(batch, rhs_shape[:-2]), *((*column, k) if transposed else (k, *column))]
            return builder.emit_load(lhs, lhs_indices), builder.emit_load(rhs, rhs_indices)

        return _emit_dot_product(emitter, builder, lhs_shape[-1:], load_factors)

    return emitter.emit_result(emit_element)


@register_decomposition(tensorop.OuterOp)
def decompose_outer(emitter: DecompositionEmitter, op: tensorop.OuterOp) -> SSAValue:
    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        x = builder.emit_load(op.lhs, delinearize(point[0], shape_of(op.lhs)))
        y = builder.emit_load(op.rhs, delinearize(point[1], shape_of(op.rhs)))
        return x * y

    return emitter.emit_result(emit_element)


def decompose_gemv(emitter: DecompositionEmitter, op: opnode.GemvOp) -> SSAValue:
    """With many vectors, packed weights are first unpacked to the vectors' dtype, and the op becomes a plain matmul."""
    if op.panel_layout and llm_decode.has_many_vectors(op):
        return emit_matmul(emitter, op.vector, llm_decode.emit_unpack_op(emitter, op), transposed=True)
    dtype = get_compute_dtype(dtype_of(op.vector))

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        def load_factors(k: Index) -> Factors:
            return op.emit_weight(builder, point[-1], k).cast(dtype), builder.emit_load(op.vector, [*point[:-1], k])

        return _emit_dot_product(emitter, builder, [op.matrix_shape[1]], load_factors)

    return emitter.emit_result(emit_element)


def emit_convolution(
    emitter: DecompositionEmitter,
    padding: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    group_count: int = 1,
) -> SSAValue:
    """The op's operands are the image, the weight and an optional bias. `padding` is that before each spatial axis."""
    image, weight, *bias = emitter.op.operands
    result = emitter.op.results[0]
    batch_size, filter_count, *output_size = shape_of(result)
    _, channels_per_group, *window = shape_of(weight)
    filters_per_group = filter_count // group_count
    builder = emitter.create_builder()
    batch, group, member, *pixel = builder.add_parallel_axes([batch_size, group_count, filters_per_group, *output_size])
    filter_index = group * filters_per_group + member

    def load_factors(channel: Index, *taps: Index) -> Factors:
        axes = zip(pixel, taps, strides, dilations, padding, strict=True)
        source = [batch, group * channels_per_group + channel]
        source += [index * stride + tap * dilation - pad for index, tap, stride, dilation, pad in axes]
        value = builder.emit_load(image, source, in_bounds_guards(source, shape_of(image)))
        return value, builder.emit_load(weight, [filter_index, channel, *taps])

    total = _emit_dot_product(emitter, builder, [channels_per_group, *window], load_factors)
    if bias:
        total += builder.emit_load(bias[0], [filter_index])
    builder.emit_store(builder.add_output(shape_of(result), dtype_of(result)), [batch, filter_index, *pixel], total)
    return emitter.insert_node(builder)[0]
