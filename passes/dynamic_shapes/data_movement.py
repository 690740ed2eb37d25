"""Lowers the ops that move elements, at offsets that may depend on the dynamic sizes."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from gaia.dialects.elements import BOOL, I64, dtype_of, shape_of, size_of
from gaia.dialects.errors import format_check_message, make_check_error
from gaia.dialects.index import Guard, Index, at_least, in_bounds_guards, less_than
from gaia.dialects.operation import get_int, get_ints
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.dialects.tensorop.indexing import get_bounds_message
from gaia.passes.analysis.value_ranges import Interval
from gaia.passes.dynamic_shapes.builder import PaddedProgramBuilder, PaddedTensor, Point
from gaia.passes.dynamic_shapes.padded_axes import PaddedAxis, TracedSize, compact_axis, normalize_axis
from gaia.passes.dynamic_shapes.trace_matching import TracedOp, get_traced_shape

AxisSlice = tuple[TracedSize, int] | None
"""The start and step of a slice of an axis, or None for the whole axis."""


def _get_axis_slices(
    program: PaddedProgramBuilder, traced: TracedOp, x: PaddedTensor
) -> tuple[list[AxisSlice], PaddedTensor]:
    """Return the slices of a slice or update op, and `x` with the padding of each sliced axis at its end."""
    slices: list[AxisSlice] = []
    for ranges, size in zip(zip(*traced.get_ranges(), strict=True), get_traced_shape(traced.operands[0]), strict=True):
        if len(strides := {axis_range.step for axis_range in ranges if len(axis_range) > 1} or {1}) > 1:
            raise traced.make_error(f"the step of a slice depends on a size; got steps = {sorted(strides)}")
        is_full = list(ranges) == list(map(range, size))
        slices.append(None if is_full else (tuple(axis_range.start for axis_range in ranges), strides.pop()))
    return slices, program.compact_padding(x, [i for i, axis_slice in enumerate(slices) if axis_slice])


def lower_slice(program: PaddedProgramBuilder, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    (slices, x), shape = _get_axis_slices(program, traced, x), shape_of(x.value)
    axes = [
        normalize_axis([size]) if axis_slice else axis
        for axis_slice, axis, size in zip(slices, x.axes, get_traced_shape(traced.result), strict=True)
    ]

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        parts = zip(slices, point, shape, strict=True)
        source = [
            program.emit_bounded_index(builder, axis_slice[0], size) + index * axis_slice[1] if axis_slice else index
            for axis_slice, index, size in parts
        ]
        return builder.emit_load(x.value, source, in_bounds_guards(source, shape))

    return program.emit_map("slice", axes, dtype_of(x.value), emit_element)


def _emit_inserts(
    program: PaddedProgramBuilder,
    traced: TracedOp,
    axes: Sequence[PaddedAxis],
    base: PaddedTensor | None,
    parts: Sequence[tuple[PaddedTensor, Sequence[AxisSlice]]],
) -> PaddedTensor:
    """Return `base`, which may have rank 0, with each of `parts` inserted at its slices."""
    shape = shape_of(traced.result[0])

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        value = base and builder.emit_load(base.value, point[: len(base.axes)])
        for inserted, slices in parts:
            part = program.convert_layout(
                inserted,
                [
                    compact_axis(x) if axis_slice else y
                    for axis_slice, x, y in zip(slices, inserted.axes, axes, strict=True)
                ],
            )
            source = list(point)
            guards = list[Guard]()
            for i, (axis_slice, axis) in enumerate(zip(slices, part.axes, strict=True)):
                if axis_slice is not None:
                    distance = (point[i] - program.emit_bounded_index(builder, axis_slice[0], shape[i])) * (
                        1 if axis_slice[1] > 0 else -1
                    )
                    source[i] = index = distance // abs(axis_slice[1])
                    guards += [at_least(distance, 0), less_than(distance % abs(axis_slice[1]), 1)]
                    guards += [less_than(index, program.emit_size(builder, axis[0]) if axis else 1)]
            loaded = builder.emit_load(part.value, source, guards)
            value = loaded if value is None else builder.emit_predicate(guards).select(loaded, value)
        assert value is not None
        return value

    return program.emit_map(traced.op.name.partition(".")[2], axes, dtype_of(traced.result[0]), emit_element)


def lower_update(
    program: PaddedProgramBuilder, traced: TracedOp, base: PaddedTensor, value: PaddedTensor
) -> PaddedTensor:
    slices, base = _get_axis_slices(program, traced, base)
    return _emit_inserts(program, traced, base.axes, base, [(value, slices)])


def lower_concat(program: PaddedProgramBuilder, traced: TracedOp, inputs: Sequence[PaddedTensor]) -> PaddedTensor:
    concat_axis = traced.op.normalized_axis
    axes = list(inputs[0].axes)
    parts = []
    start = (0,) * len(traced.ops)
    for part, operand in zip(inputs, traced.operands, strict=True):
        slices: list[AxisSlice] = [(start, 1) if i == concat_axis else None for i in range(len(axes))]
        parts += [(part, slices)] if size_of(part.value) else []
        start = tuple(map(sum, zip(start, get_traced_shape(operand)[concat_axis], strict=True)))
    axes[concat_axis] = normalize_axis([start])
    return _emit_inserts(program, traced, axes, None, parts)


def lower_pad(program: PaddedProgramBuilder, traced: TracedOp, x: PaddedTensor, value: PaddedTensor) -> PaddedTensor:
    starts = zip(*(get_ints(op.before) for op in traced.ops), strict=True)
    sizes = list(zip(get_traced_shape(traced.operands[0]), get_traced_shape(traced.result), strict=True))
    slices: list[AxisSlice] = [
        None if old == new else (start, 1) for start, (old, new) in zip(starts, sizes, strict=True)
    ]
    axes = [axis if old == new else normalize_axis([new]) for axis, (old, new) in zip(x.axes, sizes, strict=True)]
    return _emit_inserts(program, traced, axes, value, [(x, slices)])


def lower_strided(program: PaddedProgramBuilder, traced: TracedOp, flat: SSAValue) -> PaddedTensor:
    """Lower a strided view of `flat`, such as an argument that is read in place."""
    axes = [program.make_axis(size) for size in get_traced_shape(traced.result)]

    def emit_signed_index(builder: NodeBuilder, traced_index: TracedSize) -> Index:
        sign = -1 if min(traced_index) < 0 else 1
        return program.emit_bounded_index(builder, tuple(sign * value for value in traced_index), size_of(flat)) * sign

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        address = emit_signed_index(builder, tuple(get_int(op.offset) for op in traced.ops))
        strides = zip(*(get_ints(op.strides) for op in traced.ops), strict=True)
        for axis, index, stride in zip(axes, point, strides, strict=True):
            address += program.emit_packed_index(builder, [axis], [index]) * emit_signed_index(builder, stride)
        return builder.emit_load(flat, [address], program.emit_valid_guards(builder, axes, point))

    return program.emit_map("strided", axes, dtype_of(flat), emit_element)


def _format_bounds_message(traced: TracedOp, size: TracedSize) -> str:
    messages = {get_bounds_message(op, axis_size) for op, axis_size in zip(traced.ops, size, strict=True)}
    if len(messages) == 1:
        return messages.pop()
    error_class = type(make_check_error(messages.pop()))
    return format_check_message(error_class, "an index is out of bounds for an axis of a run-time size")


def _load_padded_index(
    program: PaddedProgramBuilder,
    traced: TracedOp,
    builder: NodeBuilder,
    indices: PaddedTensor,
    point: Point,
    axis: PaddedAxis,
    index_range: Interval,
    size: TracedSize,
) -> Scalar:
    """Load `indices[point]`, check its bounds unless `point` is padding, and map it into the padded `axis`."""
    value = builder.emit_load(indices.value, point)
    length = builder.emit_index(program.emit_size(builder, size))
    # An unsigned index past 2^63 must not count from the end.
    signed = value.cast(I64)
    in_bounds = builder.emit_literal(True, BOOL)
    signed = (signed < 0).select(signed + length, signed) if index_range.low < 0 else signed
    if index_range.low < -size[-1] or index_range.high >= size[-1]:
        in_bounds = (signed >= 0) & (signed < length)
    builder.emit_require(
        in_bounds, _format_bounds_message(traced, size), program.emit_valid_guards(builder, indices.axes, point)
    )
    offset = builder.emit_literal(0, I64)
    stride = 1
    for digit in reversed(axis[1:]):
        radix = builder.emit_index(program.emit_size(builder, digit))
        signed, offset = signed.apply("floordiv", radix), offset + signed.apply("mod", radix) * stride
        stride *= digit[0]
    return offset + signed * stride if axis[1:] else signed


def lower_gather(
    program: PaddedProgramBuilder, traced: TracedOp, table: PaddedTensor, indices: PaddedTensor, index_range: Interval
) -> PaddedTensor:
    axis_index = traced.op.normalized_axis
    rank = len(indices.axes)
    axis = table.axes[axis_index]
    size = get_traced_shape(traced.operands[0])[axis_index]

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        index = builder.clamp_index(
            _load_padded_index(
                program, traced, builder, indices, point[axis_index : axis_index + rank], axis, index_range, size
            ),
            size[0],
        )
        return builder.emit_load(table.value, [*point[:axis_index], index, *point[axis_index + rank :]])

    axes = [*table.axes[:axis_index], *indices.axes, *table.axes[axis_index + 1 :]]
    return program.emit_map("gather", axes, dtype_of(table.value), emit_element)


def emit_padded_indices(
    program: PaddedProgramBuilder,
    traced: TracedOp,
    indices: PaddedTensor,
    axis: PaddedAxis,
    index_range: Interval,
    size: TracedSize,
) -> PaddedTensor:
    """Return `indices`, bounds-checked against `size` and mapped into the padded `axis`."""
    return program.emit_map(
        "index",
        indices.axes,
        I64,
        lambda builder, point: _load_padded_index(program, traced, builder, indices, point, axis, index_range, size),
    )
