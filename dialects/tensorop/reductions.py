"""Ops that combine the elements along axes."""

from abc import ABC
from math import prod
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, StringAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from gaia.dialects.elements import BOOL, F64, I64, U64, DType, dtype_of, kind, normalize_axis, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_ints
from gaia.dialects.scalars import COMBINERS, OPERATORS
from gaia.dialects.tensorop.base import AxisOp, ValueOp, check_operand_shape
from gaia.dialects.tensorop.elementwise import RegionOp

COMBINERS_WITHOUT_IDENTITY = ("max", "min", "fmax", "fmin", "argmax", "argmin")
"""Combiners to which NumPy gives no identity."""


def infer_reduction_dtype(combiner: str, dtype: DType) -> DType:
    """Returns NumPy's result dtype: sums and products of integers are 64 bits wide, and their mean is f64."""
    if combiner in ("all", "any"):
        return BOOL
    if combiner == "mean":
        return F64 if kind(dtype) in "biu" else dtype
    OPERATORS[COMBINERS[combiner].operator].infer_result_dtype([dtype, dtype])
    if combiner in ("sum", "prod") and kind(dtype) in "biu":
        return U64 if kind(dtype) == "u" else I64
    return I64 if COMBINERS[combiner].width == 2 else dtype


class CombiningOp(ValueOp, ABC):
    """Names a combiner from the table, or `all`, `any` or `mean`."""

    MNEMONIC: ClassVar = "combiner"
    CHOICES: ClassVar = {"combiner": [*COMBINERS, "all", "any", "mean"]}

    input = operand_def(TensorType)
    combiner = prop_def(StringAttr)

    def infer_result_dtype(self) -> DType:
        return infer_reduction_dtype(self.combiner.data, dtype_of(self.input))


class ReductionOp(CombiningOp, ABC):
    """Removes axes. `argmax` and `argmin` give the row-major index over them. A float sum starts from +0.0."""

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """In increasing order, counted from the front."""
        return tuple(range(len(shape_of(self.input))))

    def infer(self) -> Types:
        shape = shape_of(self.input)
        axes = self.reduced_axes
        require(len(set(axes)) == len(axes), f"the axes {list(axes)} repeat")
        if self.combiner.data in COMBINERS_WITHOUT_IDENTITY and prod(shape[axis] for axis in axes) == 0:
            require(False, f"{self.combiner.data} has no value over the empty axes {list(axes)} of {list(shape)}")
        return tensor_type([size for axis, size in enumerate(shape) if axis not in axes], self.infer_result_dtype())


@irdl_op_definition
class ReduceOp(ReductionOp):
    """Combines the elements along `axes`."""

    name = "tensorop.reduce"

    axes = prop_def(DenseArrayBase)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        rank = len(shape_of(self.input))
        return tuple(sorted(normalize_axis(axis, rank) for axis in get_ints(self.axes)))


@irdl_op_definition
class ReduceAllOp(ReductionOp):
    """Combines every element."""

    name = "tensorop.reduce_all"


@irdl_op_definition
class ScanOp(CombiningOp, AxisOp):
    """Element i along `axis` is the reduction of elements 0 to i."""

    name = "tensorop.scan"

    def infer(self) -> Types:
        _ = self.normalized_axis
        return tensor_type(shape_of(self.input), self.infer_result_dtype())


@irdl_op_definition
class FoldOp(RegionOp):
    """A left fold along the first axis of `input`. The region takes the accumulator, then the next element."""

    name = "tensorop.fold"

    initial = operand_def(TensorType)
    input = operand_def(TensorType)

    def infer(self) -> Types:
        require(shape_of(self.input), "cannot fold a tensor of rank 0", input=self.input)
        check_operand_shape(self.initial, shape_of(self.input)[1:], "initial value")
        yielded = dtype_of(self.infer_yielded_type())
        carried = dtype_of(self.initial)
        require(yielded == carried, f"the region must yield {carried}, as the initial value is, not {yielded}")
        return self.initial.type
