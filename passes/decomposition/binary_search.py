"""Binary search, and the decomposition of `searchsorted`."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import I64, DType, dtype_of, kind, size_of
from gaia.dialects.index import Index
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.half_precision import cast_register
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, get_count_dtype, register_decomposition


def emit_binary_search(
    builder: NodeBuilder, max_count: int, dtype: DType, predicate: Callable[[Scalar], Scalar]
) -> Scalar:
    """Return the number of leading indices for which `predicate` is true. It must be false from `max_count` on."""

    def emit_iteration(_: Index, state: list[Scalar]) -> list[Scalar]:
        count, stride = state
        return [predicate(count + stride - 1).select(count + stride, count), stride >> 1]

    step_count = max_count.bit_length()
    initial = [builder.emit_literal(0, dtype), builder.emit_literal(1 << step_count >> 1, dtype)]
    return builder.emit_loop(step_count, initial, emit_iteration)[0]


def _is_in_order(first: Scalar, second: Scalar) -> Scalar:
    """`first <= second`, with NaN ordered last."""
    return (first <= second) | second.ne(second) if kind(first.dtype) == "f" else first <= second


@register_decomposition(tensorop.SearchSortedOp)
def decompose_searchsorted(emitter: DecompositionEmitter, op: tensorop.SearchSortedOp) -> SSAValue:
    length = size_of(op.sorted)
    dtype = dtype_of(op.sorted)
    is_left = op.side.data == "left"

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        value = cast_register(builder.emit_load(op.values, point), dtype)

        def is_before_value(index: Scalar) -> Scalar:
            other = cast_register(builder.emit_load(op.sorted, [builder.clamp_index(index, length)]), dtype)
            return (index < length) & (~_is_in_order(value, other) if is_left else _is_in_order(other, value))

        return emit_binary_search(builder, length, get_count_dtype(length), is_before_value).cast(I64)

    return emitter.emit_result(emit_element)
