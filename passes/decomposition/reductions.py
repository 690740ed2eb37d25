"""Decompositions of reductions, scans and softmax, each into one node with reduction axes."""

from collections.abc import Callable, Sequence
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import DType, dtype_of, get_compute_dtype, get_real_dtype, kind, shape_of
from gaia.dialects.index import Index, linearize
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.half_precision import apply_in_registers
from gaia.dialects.scalars import COMBINERS, Complex, Scalar
from gaia.dialects.scalars.symbolic import flatten_complex, unflatten_complex
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, get_count_dtype, register_decomposition
from gaia.passes.decomposition.ordered_products import emit_ordered_product

_COMBINER_BY_REDUCTION = {"all": "and", "any": "or", "mean": "sum", "l2": "sum"}
"""For the reductions that are not in `COMBINERS` under their own name."""


def clear_negative_zero(total: Scalar) -> Scalar:
    """NumPy starts a float sum from +0.0, so it never returns -0.0."""
    return total + 0 if kind(total.dtype) in "fc" else total


def scale_components(value: Scalar, operator: str, factor: Scalar | float) -> Scalar:
    """Apply `operator`, "mul" or "div", with a real `factor` to each component of a real or complex `value`."""
    return unflatten_complex([part.apply(operator, factor) for part in flatten_complex([value])], [value])[0]


def _emit_combiner(
    builder: NodeBuilder, combine: Callable[..., list[Scalar]], name: str, x: Scalar, index: Index, dtype: DType
) -> Scalar:
    """`combine` is `builder.emit_accumulate` or `builder.emit_prefix`. For a mean, the result is the sum."""
    combiner = _COMBINER_BY_REDUCTION.get(name, name)
    if COMBINERS[combiner].width == 2:
        return combine(combiner, x, builder.emit_index(index, get_count_dtype(index.high)))[1].cast(dtype)
    if name == "l2":
        square = x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x
        return combine(combiner, square)[0].apply("sqrt")
    return combine(combiner, x.cast(dtype))[0]


def _interleave_indices(parallel: Sequence[Index], reduced: Sequence[Index], axes: Sequence[int]) -> list[Index]:
    """Return the point that has the indices `reduced` on `axes`, and `parallel` on the other axes."""
    parallel_indices = iter(parallel)
    reduced_indices = iter(reduced)
    return [next(reduced_indices if axis in axes else parallel_indices) for axis in range(len(parallel) + len(reduced))]


def emit_reduction(
    emitter: DecompositionEmitter, name: str, x: SSAValue, axes: Sequence[int], signed_zeros: bool = True
) -> SSAValue:
    """Reduce `x` over `axes` with the reduction `name`. `signed_zeros=False` asserts that no element is -0.0."""
    extents = [shape_of(x)[axis] for axis in axes]
    count = prod(extents)
    dtype = get_compute_dtype(dtype_of(emitter.op.results[0]))
    combiner = _COMBINER_BY_REDUCTION.get(name, name)

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        def load_input(reduced: Sequence[Index]) -> Scalar:
            return builder.emit_load(x, _interleave_indices(point, reduced, axes))

        if name == "prod" and kind(dtype) in "fc":
            return emit_ordered_product(builder, extents, load_input, builder.emit_literal(1, dtype))
        if count:
            indices = builder.add_reduction_axes(extents)
            value = load_input(indices)
            total = _emit_combiner(builder, builder.emit_accumulate, name, value, linearize(indices, extents), dtype)
        else:
            total = builder.emit_literal(COMBINERS[combiner].get_initial_value(get_real_dtype(dtype)), dtype)
        if combiner == "sum" and ((signed_zeros and name != "l2") or not count):
            total = clear_negative_zero(total)
        return scale_components(total, "div", count) if name == "mean" else total

    return emitter.emit_result(emit_element)


def _emit_along_axis(
    emitter: DecompositionEmitter, x: SSAValue, axis: int, emit_element: Callable[[NodeBuilder, Scalar, Index], Scalar]
) -> SSAValue:
    """Emit a node in the shape of `x` with the reduction axis `axis`. `emit_element` takes an element and its index."""
    builder = emitter.create_builder()
    shape = shape_of(x)
    parallel = builder.add_parallel_axes(shape[:axis] + shape[axis + 1 :])
    point = _interleave_indices(parallel, builder.add_reduction_axes([shape[axis]]), [axis])
    output = builder.add_output(shape, dtype_of(emitter.op.results[0]))
    builder.emit_store(output, point, emit_element(builder, builder.emit_load(x, point), point[axis]))
    return emitter.insert_node(builder)[0]


@register_decomposition(tensorop.ScanOp)
def decompose_scan(emitter: DecompositionEmitter, op: tensorop.ScanOp) -> SSAValue:
    name = op.combiner.data
    dtype = get_compute_dtype(dtype_of(op.result))

    def emit_element(builder: NodeBuilder, value: Scalar, index: Index) -> Scalar:
        prefix = _emit_combiner(builder, builder.emit_prefix, name, value, index, dtype)
        if name == "mean":
            return scale_components(prefix, "div", builder.emit_index(index + 1).cast(get_real_dtype(dtype)))
        return prefix

    return _emit_along_axis(emitter, op.input, op.normalized_axis, emit_element)


def emit_softmax(emitter: DecompositionEmitter, x: SSAValue, axis: int) -> SSAValue:
    dtype = dtype_of(x)

    def emit_element(builder: NodeBuilder, value: Scalar, _: Index) -> Scalar:
        weight = apply_in_registers("exp", [value - builder.emit_accumulate("max", value)[0]], dtype, dtype)
        return apply_in_registers("div", [weight, *builder.emit_accumulate("sum", weight)], dtype, dtype)

    return _emit_along_axis(emitter, x, axis, emit_element)
