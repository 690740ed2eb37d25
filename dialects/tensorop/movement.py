"""Data movement ops whose indices are known at compile time."""

from abc import ABC
from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, TensorType
from xdsl.ir import Attribute
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import Pure

from gaia.dialects.elements import (
    Shape,
    check_broadcast,
    dtype_of,
    get_common_dtype,
    shape_of,
    size_of,
    tensor_type,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_int, get_ints
from gaia.dialects.tensorop.base import AxisOp, ValueOp, check_lengths, check_operand_shape

_NO_INPUT_AXIS_MESSAGE = "a `?` has no axis of the input to take its size from"


@irdl_op_definition
class ReshapeOp(ValueOp):
    """The same elements in row-major order, in the shape of the result."""

    name = "tensorop.reshape"

    input = operand_def(TensorType)

    def resolve_declared_type(self) -> Attribute:
        """Infers the last `?` from the element count. Any other takes the input's size on the same axis."""
        old_shape, new_shape = shape_of(self.input), list(shape_of(self.declared_type))
        *copied, last = (axis for axis, size in enumerate(new_shape) if size < 0)
        require(
            max(copied, default=-1) < len(old_shape), _NO_INPUT_AXIS_MESSAGE, input=old_shape, result=self.declared_type
        )
        new_shape = [
            old_shape[axis] if axis in copied else 1 if axis == last else size for axis, size in enumerate(new_shape)
        ]
        new_shape[last] = prod(old_shape) // max(prod(new_shape), 1)
        return tensor_type(new_shape, dtype_of(self.input))

    def infer(self) -> Types:
        old_shape, new_shape = shape_of(self.input), shape_of(self.declared_type)
        require(prod(old_shape) == prod(new_shape), f"cannot reshape {list(old_shape)} to {list(new_shape)}")
        return tensor_type(new_shape, dtype_of(self.input))


@irdl_op_definition
class TransposeOp(ValueOp):
    """Reorder axes: axis i of the result is axis `permutation[i]` of the input."""

    name = "tensorop.transpose"

    input = operand_def(TensorType)
    permutation = prop_def(DenseArrayBase)

    @property
    def normalized_permutation(self) -> tuple[int, ...]:
        """The permutation, with no negative axis."""
        rank = len(shape_of(self.input))
        return tuple(axis + rank if axis < 0 else axis for axis in get_ints(self.permutation))

    def infer(self) -> Types:
        shape = shape_of(self.input)
        order = self.normalized_permutation
        if sorted(order) != list(range(len(shape))):
            require(False, f"{list(get_ints(self.permutation))} is not a permutation of {len(shape)} axes")
        return tensor_type([shape[axis] for axis in order], dtype_of(self.input))


@irdl_op_definition
class BroadcastOp(ValueOp):
    """Repeats the input to the shape of the result, by NumPy's rule."""

    name = "tensorop.broadcast"

    input = operand_def(TensorType)

    def resolve_declared_type(self) -> Attribute:
        old_shape, new_shape = shape_of(self.input), shape_of(self.declared_type)
        added_sizes = new_shape[: max(len(new_shape) - len(old_shape), 0)]
        require(min(added_sizes, default=0) >= 0, _NO_INPUT_AXIS_MESSAGE, input=old_shape, result=self.declared_type)
        shape = [old_shape[axis] if size < 0 else size for axis, size in enumerate(new_shape, -len(new_shape))]
        return tensor_type(shape, dtype_of(self.input))

    def infer(self) -> Types:
        old_shape, new_shape = shape_of(self.input), shape_of(self.declared_type)
        check_broadcast(old_shape, new_shape)
        return tensor_type(new_shape, dtype_of(self.input))


class SlicingOp(ValueOp, ABC):
    """Selects `start:stop:step` on each axis of its first operand, as Python does: bounds wrap once, then clamp."""

    starts = prop_def(DenseArrayBase)
    stops = prop_def(DenseArrayBase)
    steps = prop_def(DenseArrayBase)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, get_ints(self.starts), get_ints(self.stops), get_ints(self.steps)))

    @property
    def ranges(self) -> list[range]:
        """The selected indices on each axis."""
        return [range(size)[part] for size, part in zip(shape_of(self.operands[0]), self.slices, strict=True)]

    def infer_slice_shape(self) -> Shape:
        rank = len(shape_of(self.operands[0]))
        steps = get_ints(self.steps)
        check_lengths(rank, starts=get_ints(self.starts), stops=get_ints(self.stops), steps=steps)
        require(0 not in steps, f"steps = {list(steps)} has a zero")
        return tuple(map(len, self.ranges))


@irdl_op_definition
class SliceOp(SlicingOp):
    """A strided block of the input."""

    name = "tensorop.slice"

    input = operand_def(TensorType)

    def infer(self) -> Types:
        return tensor_type(self.infer_slice_shape(), dtype_of(self.input))


@irdl_op_definition
class UpdateOp(SlicingOp):
    """`base`, with a strided block replaced by `value`."""

    name = "tensorop.update"

    base = operand_def(TensorType)
    value = operand_def(TensorType)

    def infer(self) -> Types:
        check_operand_shape(self.value, self.infer_slice_shape(), "value")
        get_common_dtype(self.base, self.value)
        return self.base.type


def compute_strided_range(offset: int, shape: Sequence[int], strides: Sequence[int]) -> range:
    """Returns the range from the lowest to the highest linear index of a strided view."""
    if 0 in shape:
        return range(0)
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return range(offset + sum(min(span, 0) for span in spans), offset + sum(max(span, 0) for span in spans) + 1)


def has_nested_strides(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Returns whether each stride exceeds the span of the smaller ones, so that no two elements overlap."""
    span = 0
    for stride, size in sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride <= span:
            return 0 in shape
        span += stride * (size - 1)
    return True


class StridedViewOp(ValueOp, ABC):
    """Element (i, j, ...) of a view is at `offset + i * strides[0] + j * strides[1] + ...` in the flat operand."""

    offset = prop_def(IntegerAttr)
    strides = prop_def(DenseArrayBase)

    def check_view(self, shape: Shape) -> None:
        flat = self.operands[0]
        strides = get_ints(self.strides)
        require(len(shape_of(flat)) == 1, f"strides need a flat tensor, not one of shape {list(shape_of(flat))}")
        check_lengths(len(shape), strides=strides)
        span = compute_strided_range(get_int(self.offset), shape, strides)
        in_bounds = span.start >= 0 and span.stop <= size_of(flat)
        require(in_bounds, f"the view reaches positions {span.start} to {span.stop - 1} of {size_of(flat)} elements")


@irdl_op_definition
class StridedOp(StridedViewOp):
    """A view of a flat tensor, in the shape of the result. Its elements may repeat, as sliding windows do."""

    name = "tensorop.strided"

    input = operand_def(TensorType)

    def infer(self) -> Types:
        self.check_view(shape_of(self.declared_type))
        return tensor_type(shape_of(self.declared_type), dtype_of(self.input))


@irdl_op_definition
class PlaceOp(StridedViewOp):
    """Strided insert, the inverse of `strided`: a flat `base` with the elements of a view replaced by `value`."""

    name = "tensorop.place"

    base = operand_def(TensorType)
    value = operand_def(TensorType)

    def infer(self) -> Types:
        shape = shape_of(self.value)
        strides = get_ints(self.strides)
        self.check_view(shape)
        require(
            has_nested_strides(shape, strides), f"strides = {list(strides)} interleave or overlap for {list(shape)}"
        )
        get_common_dtype(self.base, self.value)
        return self.base.type


@irdl_op_definition
class ConcatOp(ValueOp, AxisOp):
    """Concatenates tensors along `axis`."""

    name = "tensorop.concat"

    inputs = var_operand_def(TensorType)

    def infer(self) -> Types:
        require(self.inputs, "there must be a tensor to concatenate")
        axis = self.normalized_axis
        shapes = [shape_of(tensor) for tensor in self.inputs]
        before, after = shapes[0][:axis], shapes[0][axis + 1 :]
        for shape in shapes:
            if (len(shape), shape[:axis], shape[axis + 1 :]) != (len(shapes[0]), before, after):
                require(False, f"cannot join {list(shapes[0])} and {list(shape)} along axis {axis}")
        return tensor_type((*before, sum(shape[axis] for shape in shapes), *after), get_common_dtype(*self.inputs))


@irdl_op_definition
class SplitOp(AxisOp):
    """Splits a tensor along `axis` into pieces of the given `sizes`."""

    name = "tensorop.split"

    input = operand_def(TensorType)
    sizes = prop_def(DenseArrayBase)
    pieces = var_result_def(TensorType)
    traits = traits_def(Pure())

    def infer(self) -> Types:
        axis = self.normalized_axis
        shape = shape_of(self.input)
        sizes = get_ints(self.sizes)
        require(sizes and sum(sizes) == shape[axis], f"sizes = {list(sizes)} do not add up to {shape[axis]}")
        return [tensor_type((*shape[:axis], size, *shape[axis + 1 :]), dtype_of(self.input)) for size in sizes]


@irdl_op_definition
class RollOp(ValueOp):
    """`np.roll`: rotates the elements forward by `shifts[i]` along each axis i."""

    name = "tensorop.roll"

    input = operand_def(TensorType)
    shifts = prop_def(DenseArrayBase)

    def infer(self) -> Types:
        check_lengths(len(shape_of(self.input)), shifts=get_ints(self.shifts))
        return self.input.type


@irdl_op_definition
class PadOp(ValueOp):
    """Surrounds the input with `value`, a tensor of rank 0: `before[i]` and `after[i]` times on each axis i."""

    name = "tensorop.pad"

    input = operand_def(TensorType)
    value = operand_def(TensorType)
    before = prop_def(DenseArrayBase)
    after = prop_def(DenseArrayBase)

    def infer(self) -> Types:
        shape = shape_of(self.input)
        before, after = get_ints(self.before), get_ints(self.after)
        check_lengths(len(shape), before=before, after=after)
        require(min(before + after, default=0) >= 0, f"cannot pad by {list(before)} and {list(after)}")
        check_operand_shape(self.value, (), "value")
        padded = [sum(sizes) for sizes in zip(before, shape, after, strict=True)]
        return tensor_type(padded, get_common_dtype(self.input, self.value))
