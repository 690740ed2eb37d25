"""The rule for each op class that can take operands with dynamic shapes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from math import inf, prod

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import dtype_of, get_compute_dtype, kind
from gaia.dialects.operation import get_int, get_ints
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rules import RuleTable
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.dialects.tensorop.indexing import COMBINER_BY_MODE
from gaia.passes.dynamic_shapes import data_movement
from gaia.passes.dynamic_shapes.builder import PaddedTensor, Point
from gaia.passes.dynamic_shapes.lowering import PaddingLowering, PaddingRule
from gaia.passes.dynamic_shapes.padded_axes import PaddedAxis, is_dynamic_axis, normalize_axis, reshape_axes
from gaia.passes.dynamic_shapes.trace_matching import TracedOp, get_traced_shape

PADDING_RULES = RuleTable[PaddingRule]()
"""An op that has no rule, or whose rule declines, is rejected if any of its axes is dynamic."""

_COMBINER_BY_REDUCTION = {"all": "and", "any": "or", "mean": "sum"}


def _broadcast_axes(*shapes: Sequence[PaddedAxis]) -> tuple[PaddedAxis, ...]:
    """Return the axes of a broadcast. Each takes its padding layout from the first shape in which it is not size 1."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=())
    return tuple(next(filter(None, axes), ()) for axes in columns)[::-1]


@PADDING_RULES.register(tensorop.ElementwiseOp, tensorop.MapOp, tensorop.ZipWithOp)
def _lower_elementwise(lowering: PaddingLowering, traced: TracedOp, *operands: PaddedTensor) -> PaddedTensor:
    axes = _broadcast_axes(*(operand.axes for operand in operands))
    aligned = [lowering.align_for_broadcast(operand, axes) for operand in operands]
    is_power = isinstance(traced.op, tensorop.BinaryOp) and traced.op.operator.data == "pow"
    if lowering.softmax_matcher.is_max_subtracted(traced.result):
        aligned[0] = lowering.program.mask_padding(aligned[0], [len(aligned[0].axes) - 1], -inf)
    elif is_power and kind(dtype_of(traced.result[0])) == "i":
        # A negative exponent in the padding would raise an error.
        aligned[1] = lowering.program.mask_padding(aligned[1], range(len(aligned[1].axes)))
    return lowering.clone_at_capacity(traced, aligned, axes)


@PADDING_RULES.register(tensorop.ReshapeOp)
def _lower_reshape(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    program = lowering.program
    sizes = get_traced_shape(traced.result)
    if (axes := reshape_axes(x.axes, sizes)) is None:
        return program.emit_unpack(program.get_flat_tensor(x), list(map(program.make_axis, sizes)))
    return PaddedTensor(program.emit_pure(tensorop.ReshapeOp, x.value, to=traced.result[0].type), axes)


@PADDING_RULES.register(tensorop.BroadcastOp)
def _lower_broadcast(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    program = lowering.program
    sizes = get_traced_shape(traced.result)
    input_axes = [()] * (len(sizes) - len(x.axes)) + list(x.axes)
    axes = tuple(axis or program.make_axis(size) for axis, size in zip(input_axes, sizes, strict=True))
    return PaddedTensor(program.emit_pure(tensorop.BroadcastOp, x.value, to=traced.result[0].type), axes)


@PADDING_RULES.register(tensorop.TransposeOp)
def _lower_transpose(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    return lowering.clone_at_capacity(traced, [x], [x.axes[axis] for axis in traced.op.normalized_permutation])


@PADDING_RULES.register(tensorop.SliceOp, tensorop.SplitOp)
def _lower_slice(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    return data_movement.lower_slice(lowering.program, traced, x)


@PADDING_RULES.register(tensorop.UpdateOp)
def _lower_update(lowering: PaddingLowering, traced: TracedOp, base: PaddedTensor, value: PaddedTensor) -> PaddedTensor:
    return data_movement.lower_update(lowering.program, traced, base, value)


@PADDING_RULES.register(tensorop.ConcatOp)
def _lower_concat(lowering: PaddingLowering, traced: TracedOp, *inputs: PaddedTensor) -> PaddedTensor | None:
    if not traced.is_uniform:
        return None
    return data_movement.lower_concat(lowering.program, traced, inputs) if len(inputs) > 1 else inputs[0]


@PADDING_RULES.register(tensorop.PadOp)
def _lower_pad(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor, value: PaddedTensor) -> PaddedTensor:
    return data_movement.lower_pad(lowering.program, traced, x, value)


@PADDING_RULES.register(tensorop.StridedOp)
def _lower_strided(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    return data_movement.lower_strided(lowering.program, traced, lowering.program.get_flat_tensor(x))


@PADDING_RULES.register(tensorop.GatherOp)
def _lower_gather(
    lowering: PaddingLowering, traced: TracedOp, table: PaddedTensor, indices: PaddedTensor
) -> PaddedTensor | None:
    if not traced.is_uniform:
        return None
    index_range = lowering.get_value_range(traced.operands[1])
    return data_movement.lower_gather(lowering.program, traced, table, indices, index_range)


@PADDING_RULES.register(tensorop.WrapIndexOp)
def _lower_wrap_index(lowering: PaddingLowering, traced: TracedOp, indices: PaddedTensor) -> PaddedTensor:
    size = tuple(get_int(op.size) for op in traced.ops)
    index_range = lowering.get_value_range(traced.operands[0])
    return data_movement.emit_padded_indices(lowering.program, traced, indices, (size,), index_range, size)


@PADDING_RULES.register(tensorop.ScatterOp)
def _lower_scatter(
    lowering: PaddingLowering, traced: TracedOp, base: PaddedTensor, indices: PaddedTensor, updates: PaddedTensor
) -> PaddedTensor:
    """Padding scatters the combiner's identity to index 0."""
    program = lowering.program
    mode = traced.op.mode.data
    axis = traced.op.normalized_axis
    updates = program.convert_layout(updates, (*base.axes[:axis], *indices.axes, *base.axes[axis + 1 :]))
    if any(map(is_dynamic_axis, indices.axes)) and (mode == "set" or kind(dtype_of(base.value)) == "c"):
        cause = "the number of elements that are assigned by index is a run-time size"
        raise traced.make_error(f"{cause}; got indices = {indices.value.type} at capacity")
    size = get_traced_shape(traced.operands[0])[axis]
    index_axes = range(len(indices.axes))
    index_range = lowering.get_value_range(traced.operands[1])
    padded_indices = data_movement.emit_padded_indices(program, traced, indices, base.axes[axis], index_range, size)
    padded_indices = program.mask_padding(padded_indices, index_axes)
    if mode != "set":
        identity = COMBINERS[COMBINER_BY_MODE[mode]].get_initial_value(dtype_of(base.value))
        updates = program.mask_padding(updates, [axis + index_axis for index_axis in index_axes], identity)
    return lowering.clone_at_capacity(traced, [base, padded_indices, updates], base.axes)


@PADDING_RULES.register(tensorop.ReductionOp)
def _lower_reduction(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor | None:
    if not traced.is_uniform:
        return None
    name = traced.op.combiner.data
    reduced_axes = traced.op.reduced_axes
    dtype = dtype_of(x.value)
    result_axes = tuple(axis for i, axis in enumerate(x.axes) if i not in reduced_axes)
    combiner = COMBINERS[_COMBINER_BY_REDUCTION.get(name, name)]
    if not any(is_dynamic_axis(x.axes[i]) for i in reduced_axes):
        return lowering.clone_at_capacity(traced, [x], result_axes)
    if combiner.width > 1 and len(normalize_axis(digit for i in reduced_axes for digit in x.axes[i])) > 1:
        raise traced.make_error(f"{name} cannot count positions across a run-time size")
    if combiner.name != "sum":
        if kind(dtype) == "c":
            raise traced.make_error(f"a complex {name} cannot go along a run-time size")
        identity = 1 if name == "all" else combiner.get_initial_value(dtype)
        masked = lowering.program.mask_padding(x, reduced_axes, identity)
        return lowering.clone_at_capacity(traced, [masked], result_axes)
    masked = lowering.mask_with_zeros(traced.operands[0], reduced_axes)
    if name == "sum":
        return lowering.clone_at_capacity(traced, [masked], result_axes)
    return _lower_mean(lowering, traced, masked, result_axes)


def _lower_mean(
    lowering: PaddingLowering, traced: TracedOp, masked: PaddedTensor, result_axes: tuple[PaddedAxis, ...]
) -> PaddedTensor:
    """Divide the sum of `masked`, whose padding is zero, by the run-time element count."""
    program = lowering.program
    reduced_axes = traced.op.reduced_axes
    result_dtype = dtype_of(traced.result[0])
    compute_dtype = get_compute_dtype(result_dtype)
    input_sizes = get_traced_shape(traced.operands[0])
    element_count = tuple(map(prod, zip(*(input_sizes[i] for i in reduced_axes), strict=True)))

    def emit_count(builder: NodeBuilder, _: Point) -> Scalar:
        return builder.emit_index(program.emit_size(builder, element_count)).cast(compute_dtype)

    terms = lowering.emit_cast(masked.value, compute_dtype)
    total = program.emit_pure(tensorop.ReduceOp, terms, combiner="sum", axes=reduced_axes)
    divisor = program.emit_map("size", [], compute_dtype, emit_count)
    mean = program.emit_pure(tensorop.BinaryOp, total, divisor.value, operator="div")
    return PaddedTensor(lowering.emit_cast(mean, result_dtype), result_axes)


@PADDING_RULES.register(tensorop.ScanOp)
def _lower_scan(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    x = lowering.program.compact_padding(x, [traced.op.normalized_axis])
    return lowering.clone_at_capacity(traced, [x], x.axes)


@PADDING_RULES.register(opnode.SoftmaxOp)
def _lower_softmax(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    masked = lowering.program.mask_padding(x, [traced.op.normalized_axis], -inf)
    return lowering.clone_at_capacity(traced, [masked], x.axes)


@PADDING_RULES.register(tensorop.MatMulOp, tensorop.BatchMatMulOp, tensorop.DotOp)
def _lower_matmul(lowering: PaddingLowering, traced: TracedOp, left: PaddedTensor, right: PaddedTensor) -> PaddedTensor:
    right_k_axis = max(len(right.axes) - 2, 0)
    batch_axes = _broadcast_axes(left.axes[:-2], right.axes[:-2])
    n_axes = right.axes[right_k_axis + 1 :]
    right = lowering.align_for_broadcast(right, [*batch_axes, left.axes[-1], *n_axes])
    masked_left = lowering.mask_with_zeros(traced.operands[0], [len(left.axes) - 1])
    masked_right = lowering.program.mask_padding(right, [right_k_axis])
    return lowering.clone_at_capacity(traced, [masked_left, masked_right], [*batch_axes, *left.axes[-2:-1], *n_axes])


@PADDING_RULES.register(tensorop.OuterOp)
def _lower_outer(lowering: PaddingLowering, traced: TracedOp, *operands: PaddedTensor) -> PaddedTensor | None:
    if any(len(operand.axes) != 1 for operand in operands):
        return None
    return lowering.clone_at_capacity(traced, operands, [operand.axes[0] for operand in operands])


@PADDING_RULES.register(tensorop.ConvOp)
def _lower_conv(lowering: PaddingLowering, traced: TracedOp, image: PaddedTensor, weight: PaddedTensor) -> PaddedTensor:
    if any(map(is_dynamic_axis, weight.axes)):
        raise traced.make_error(
            f"the weights of a convolution have a run-time size; got {weight.value.type} at capacity"
        )
    image = lowering.program.compact_padding(image, range(2, len(image.axes)))
    axes = [image.axes[0], *(normalize_axis([size]) for size in get_traced_shape(traced.result)[1:])]
    masked = lowering.program.mask_padding(image, range(2, len(axes)))
    return lowering.clone_at_capacity(traced, [masked, weight], axes)


@PADDING_RULES.register(tensorop.RollOp)
def _lower_roll(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    unshifted_axes = [axis for axis, shift in enumerate(get_ints(traced.op.shifts)) if not shift]
    return lowering.clone_batched(traced, [x], unshifted_axes)


@PADDING_RULES.register(tensorop.ArgsortOp, tensorop.SortOp)
def _lower_sort(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    return lowering.clone_batched(traced, [x], set(range(len(x.axes))) - {traced.op.normalized_axis})


@PADDING_RULES.register(tensorop.SearchSortedOp)
def _lower_search_sorted(lowering: PaddingLowering, traced: TracedOp, *operands: PaddedTensor) -> PaddedTensor:
    return lowering.clone_batched(traced, operands, range(len(operands[1].axes)), batched_operands=[1])


@PADDING_RULES.register(opnode.FftOp)
def _lower_fft(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor) -> PaddedTensor:
    return lowering.clone_batched(traced, [x], range(len(x.axes) - 1))


@PADDING_RULES.register(opnode.GemvOp)
def _lower_gemv(lowering: PaddingLowering, traced: TracedOp, *operands: PaddedTensor) -> PaddedTensor:
    return lowering.clone_batched(traced, operands, range(len(operands[1].axes) - 1), batched_operands=[1])


@PADDING_RULES.register(opnode.RopeOp)
def _lower_rope(lowering: PaddingLowering, traced: TracedOp, x: PaddedTensor, positions: PaddedTensor) -> PaddedTensor:
    operands = [x, lowering.align_for_broadcast(positions, x.axes[:-1])]
    return lowering.clone_batched(traced, operands, range(len(x.axes) - 1), batched_operands=[0, 1])


@PADDING_RULES.register(opnode.Pool2dOp, opnode.Resize2dOp)
def _lower_image_op(lowering: PaddingLowering, traced: TracedOp, image: PaddedTensor) -> PaddedTensor:
    return lowering.clone_batched(traced, [image], range(len(image.axes) - 2))
