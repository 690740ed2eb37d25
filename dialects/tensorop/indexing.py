"""Ops that take or return data-dependent indices.

An index lies in [-size, size), and a negative one counts from the end. Any other makes the call raise `IndexError`.
"""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType
from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from gaia.dialects.elements import I64, Shape, dtype_of, get_common_dtype, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_int
from gaia.dialects.tensorop.base import AxisOp, ValueOp, check_indices, check_operand_shape

COMBINER_BY_MODE = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
"""The combiner that each accumulating `mode` of `tensorop.scatter` applies."""


def get_bounds_message(op: Operation, size: int) -> str:
    if isinstance(message := op.properties.get("message"), StringAttr):
        return message.data
    return f"an index is out of bounds for an axis of size {size}"


def _infer_gather_shape(op: AxisOp) -> Shape:
    table, indices = op.operands[:2]
    check_indices(indices)
    shape = shape_of(table)
    axis = op.normalized_axis
    return (*shape[:axis], *shape_of(indices), *shape[axis + 1 :])


@irdl_op_definition
class GatherOp(ValueOp, AxisOp):
    """`np.take`: the axes of `indices` replace `axis`."""

    name = "tensorop.gather"

    input = operand_def(TensorType)
    indices = operand_def(TensorType)

    def infer(self) -> Types:
        return tensor_type(_infer_gather_shape(self), dtype_of(self.input))


@irdl_op_definition
class ScatterOp(ValueOp, AxisOp):
    """`base`, with `updates` combined into the elements that a gather would read. With `set`, the last one wins."""

    name = "tensorop.scatter"
    MNEMONIC: ClassVar = "mode"
    CHOICES: ClassVar = {"mode": ("set", "add", "mul", "max", "min")}

    base = operand_def(TensorType)
    indices = operand_def(TensorType)
    updates = operand_def(TensorType)
    mode = prop_def(StringAttr)

    def infer(self) -> Types:
        check_operand_shape(self.updates, _infer_gather_shape(self), "updates")
        get_common_dtype(self.base, self.updates)
        return self.base.type


@irdl_op_definition
class WrapIndexOp(ValueOp):
    """Bounds-checks indices into an axis of `size` elements, and returns them as i64 in [0, size).

    `message` is the text of the `IndexError`.
    """

    name = "tensorop.wrap_index"

    indices = operand_def(TensorType)
    size = prop_def(IntegerAttr)
    message = opt_prop_def(StringAttr)

    def infer(self) -> Types:
        check_indices(self.indices)
        require(get_int(self.size) >= 0, f"the size cannot be {get_int(self.size)}")
        return tensor_type(shape_of(self.indices), I64)


@irdl_op_definition
class ArgsortOp(ValueOp, AxisOp):
    """The indices that stably sort the input along `axis`, in ascending order with NaN last."""

    name = "tensorop.argsort"

    input = operand_def(TensorType)

    def infer(self) -> Types:
        _ = self.normalized_axis
        require(dtype_of(self.input).kind != "c", f"cannot sort {dtype_of(self.input)}")
        return tensor_type(shape_of(self.input), I64)


@irdl_op_definition
class SortOp(ValueOp, AxisOp):
    """Sorts along `axis` in ascending order, with NaN last. The order of 0.0 and -0.0 is unspecified."""

    name = "tensorop.sort"

    input = operand_def(TensorType)

    def infer(self) -> Types:
        _ = self.normalized_axis
        require(dtype_of(self.input).kind != "c", f"cannot sort {dtype_of(self.input)}")
        return self.input.type


@irdl_op_definition
class SearchSortedOp(ValueOp):
    """The insertion index of each of `values` in `sorted`: before equal elements (`left`) or after them (`right`)."""

    name = "tensorop.searchsorted"
    MNEMONIC: ClassVar = "side"
    CHOICES: ClassVar = {"side": ("left", "right")}

    sorted = operand_def(TensorType)
    values = operand_def(TensorType)
    side = prop_def(StringAttr)

    def infer(self) -> Types:
        require(len(shape_of(self.sorted)) == 1, f"cannot search a tensor of shape {list(shape_of(self.sorted))}")
        require(get_common_dtype(self.sorted, self.values).kind != "c", f"cannot search {dtype_of(self.sorted)}")
        return tensor_type(shape_of(self.values), I64)
