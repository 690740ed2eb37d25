"""Decompositions of constants and data movement ops."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from xdsl.ir import SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import I64, dtype_of, get_compute_dtype, get_value_range, kind, shape_of, size_of
from gaia.dialects.index import Guard, Index, IndexLike, delinearize, in_bounds_guards, reshape_indices
from gaia.dialects.operation import get_int, get_ints
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.dialects.tensorop.constants import get_splat_value
from gaia.passes.decomposition.emitter import (
    DecompositionEmitter,
    Point,
    load_broadcast,
    register_decomposition,
    replace_index,
)

MAX_CONCAT_OPERANDS = 8
"""Per fused node: each element of a concatenation costs one select for each operand."""

IndexMap = Callable[[Point], Sequence[IndexLike]]


@register_decomposition(tensorop.ConstantOp)
def decompose_constant(emitter: DecompositionEmitter, op: tensorop.ConstantOp) -> SSAValue:
    dtype = get_compute_dtype(dtype_of(op.result))

    def emit_eye_element(builder: NodeBuilder, point: Point) -> Scalar:
        row, column = point
        return builder.emit_predicate(in_bounds_guards([column - row - get_int(op.diagonal)], [1])).cast(dtype)

    if (value := get_splat_value(op.result)) is not None:
        return emitter.emit_full(shape_of(op.result), dtype_of(op.result), value)
    if op.literal is None:
        return emitter.emit_result(emit_eye_element)
    start, step = op.literal.array.astype(dtype).tolist()
    low, high = get_value_range(I64)
    if kind(dtype) in "iu" and all(low < end < high for end in (start, start + size_of(op.result) * step)):
        return emitter.emit_result(lambda builder, point: builder.emit_index(start + point[0] * step).cast(dtype))
    return emitter.emit_result(lambda builder, point: builder.emit_index(point[0]).cast(dtype) * step + start)


def emit_view(emitter: DecompositionEmitter, source: SSAValue, index_map: IndexMap) -> SSAValue:
    """Return a tensor of the op's result type whose element at `point` is `source[index_map(point)]`."""
    return emitter.emit_result(lambda builder, point: builder.emit_load(source, index_map(point)))


def map_slice_indices(op: tensorop.SliceOp | tensorop.UpdateOp, point: Point) -> list[Index]:
    return [axis_range.start + index * axis_range.step for index, axis_range in zip(point, op.ranges, strict=True)]


def map_strided_indices(op: tensorop.StridedOp | tensorop.PlaceOp, point: Point) -> list[IndexLike]:
    offsets = (index * stride for index, stride in zip(point, get_ints(op.strides), strict=True))
    return [sum(offsets, get_int(op.offset))]


@register_decomposition(tensorop.SplatOp)
def decompose_splat(emitter: DecompositionEmitter, op: tensorop.SplatOp) -> SSAValue:
    return emit_view(emitter, op.input, lambda point: point)


@register_decomposition(tensorop.ReshapeOp)
def decompose_reshape(emitter: DecompositionEmitter, op: tensorop.ReshapeOp) -> SSAValue:
    return emit_view(emitter, op.input, lambda point: reshape_indices(point, shape_of(op.result), shape_of(op.input)))


@register_decomposition(tensorop.StridedOp)
def decompose_strided(emitter: DecompositionEmitter, op: tensorop.StridedOp) -> SSAValue:
    return emit_view(emitter, op.input, partial(map_strided_indices, op))


@register_decomposition(tensorop.RollOp)
def decompose_roll(emitter: DecompositionEmitter, op: tensorop.RollOp) -> SSAValue:
    def map_indices(point: Point) -> list[Index]:
        axes = zip(point, get_ints(op.shifts), shape_of(op.result), strict=True)
        return [(index - shift) % size for index, shift, size in axes]

    return emit_view(emitter, op.input, map_indices)


@register_decomposition(opnode.BroadcastOp)
def decompose_broadcast(emitter: DecompositionEmitter, op: opnode.BroadcastOp) -> SSAValue:
    return emitter.emit_result(lambda builder, point: load_broadcast(builder, op.input, point))


@register_decomposition(opnode.TransposeOp)
def decompose_transpose(emitter: DecompositionEmitter, op: opnode.TransposeOp) -> SSAValue:
    permutation = get_ints(op.permutation)
    return emit_view(emitter, op.input, lambda point: [point[permutation.index(axis)] for axis in range(len(point))])


@register_decomposition(opnode.SliceOp)
def decompose_flat_slice(emitter: DecompositionEmitter, op: opnode.SliceOp) -> SSAValue:
    return emit_view(emitter, op.input, lambda point: delinearize(point[0] + get_int(op.offset), shape_of(op.input)))


@register_decomposition(opnode.Resize2dOp)
def decompose_resize(emitter: DecompositionEmitter, op: opnode.Resize2dOp) -> SSAValue:
    *_, input_height, input_width = shape_of(op.input)
    *_, height, width = shape_of(op.result)

    def map_indices(point: Point) -> list[Index]:
        image, channel, y, x = point
        return [image, channel, y * input_height // height, x * input_width // width]

    return emit_view(emitter, op.input, map_indices)


def _load_or_default(
    builder: NodeBuilder, tensor: SSAValue, indices: Sequence[Index], default: Scalar, *extra_guards: Guard
) -> Scalar:
    """Return `tensor[indices]`, or `default` where `indices` are out of bounds or one of `extra_guards` fails."""
    guards = [*in_bounds_guards(indices, shape_of(tensor)), *extra_guards]
    return builder.emit_predicate(guards).select(builder.emit_load(tensor, indices, guards), default)


@register_decomposition(tensorop.PadOp)
def decompose_pad(emitter: DecompositionEmitter, op: tensorop.PadOp) -> SSAValue:
    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        indices = [index - before for index, before in zip(point, get_ints(op.before), strict=True)]
        if (value := get_splat_value(op.value)) is not None and not any(value.tobytes()):
            return builder.emit_load(op.input, indices, in_bounds_guards(indices, shape_of(op.input)))
        return _load_or_default(builder, op.input, indices, load_broadcast(builder, op.value, ()))

    return emitter.emit_result(emit_element)


@register_decomposition(tensorop.ConcatOp)
def decompose_concat(emitter: DecompositionEmitter, op: tensorop.ConcatOp) -> SSAValue:
    axis = op.normalized_axis
    pieces: Sequence[SSAValue] = [tensor for tensor in op.inputs if size_of(tensor)] or op.inputs[:1]
    while len(pieces) > 1:
        groups = [pieces[start : start + MAX_CONCAT_OPERANDS] for start in range(0, len(pieces), MAX_CONCAT_OPERANDS)]
        pieces = [_emit_concat_node(emitter, group, axis) if len(group) > 1 else group[0] for group in groups]
    return pieces[0]


def _emit_concat_node(emitter: DecompositionEmitter, pieces: Sequence[SSAValue], axis: int) -> SSAValue:
    shape = list(shape_of(pieces[0]))
    *starts, shape[axis] = accumulate((shape_of(piece)[axis] for piece in pieces), initial=0)

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        value = builder.emit_load(pieces[0], point, in_bounds_guards(point, shape_of(pieces[0])))
        for piece, start in zip(pieces[1:], starts[1:], strict=True):
            value = _load_or_default(builder, piece, replace_index(point, axis, point[axis] - start), value)
        return value

    return emitter.emit_map(shape, dtype_of(pieces[0]), emit_element)


@register_decomposition(tensorop.SplitOp)
def decompose_split(emitter: DecompositionEmitter, op: tensorop.SplitOp) -> list[SSAValue]:
    axis = op.normalized_axis

    def emit_element(start: int, builder: NodeBuilder, point: Point) -> Scalar:
        return builder.emit_load(op.input, replace_index(point, axis, point[axis] + start))

    return [
        emitter.emit_map(shape_of(piece), dtype_of(piece), partial(emit_element, start))
        for piece, start in zip(op.pieces, accumulate(get_ints(op.sizes), initial=0), strict=False)
    ]


def _emit_in_place_update(
    emitter: DecompositionEmitter, base: SSAValue, value: SSAValue, index_map: IndexMap
) -> SSAValue:
    """Emit a node whose output is initialized with `base` and that stores only `value`, so it can run in place."""
    if not size_of(value):
        return base
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape_of(value))
    output = builder.add_output(shape_of(base), dtype_of(base), base)
    builder.emit_store(output, index_map(point), load_broadcast(builder, value, point))
    return emitter.insert_node(builder)[0]


@register_decomposition(tensorop.PlaceOp)
def decompose_strided_insert(emitter: DecompositionEmitter, op: tensorop.PlaceOp) -> SSAValue:
    return _emit_in_place_update(emitter, op.base, op.value, partial(map_strided_indices, op))


@register_decomposition(tensorop.UpdateOp)
def decompose_update(emitter: DecompositionEmitter, op: tensorop.UpdateOp) -> SSAValue:
    """An update of at least half the elements becomes a select over the whole tensor, which fuses with consumers."""
    if 2 * size_of(op.value) < size_of(op.base):
        return _emit_in_place_update(emitter, op.base, op.value, partial(map_slice_indices, op))

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        distances = [
            ((index - axis_range.start) * (1 if axis_range.step > 0 else -1), abs(axis_range.step))
            for index, axis_range in zip(point, op.ranges, strict=True)
        ]
        step_guards = [-(distance % step) for distance, step in distances]
        indices = [distance // step for distance, step in distances]
        return _load_or_default(builder, op.value, indices, load_broadcast(builder, op.base, point), *step_guards)

    return emitter.emit_result(emit_element)
