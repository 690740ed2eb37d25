"""Constants, and the two ops that cross between host scalars and tensors."""

from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import (
    HALF_DTYPES,
    Array,
    DType,
    dtype_of,
    element_type,
    get_compute_dtype,
    kind,
    shape_of,
    tensor_type,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, Types, get_int
from gaia.dialects.tensorop.base import ValueOp, check_operand_shape
from gaia.dialects.traits import Canonicalizable


@irdl_op_definition
class ConstantOp(ValueOp):
    """A constant tensor.

    `full` repeats a number, and `dense` lists every element. `range [start, step]` is the vector `start + i * step`.
    `eye` is the matrix with ones where column - row = `diagonal`.
    """

    name = "tensorop.constant"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {"kind": ("zeros", "ones", "full", "range", "eye", "dense")}

    kind = prop_def(StringAttr)
    literal = opt_prop_def(DenseAttr)
    diagonal = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        mnemonic = self.kind.data
        shape = shape_of(self.declared_type)
        dtype = dtype_of(self.declared_type)
        rank = {"range": 1, "eye": 2}.get(mnemonic, len(shape))
        require(len(shape) == rank, f"{mnemonic} has rank {rank}, not {len(shape)}")
        require(mnemonic != "range" or kind(dtype) in "iuf", f"range is not defined on {dtype}")
        require(self.diagonal is None or mnemonic == "eye", f"{mnemonic} takes no diagonal")
        literal_shape = {"full": (), "range": (2,), "dense": shape}.get(mnemonic)
        if self.literal is None or literal_shape is None:
            require(literal_shape is None, f"{mnemonic} needs a literal")
            require(self.literal is None, f"{mnemonic} takes no literal")
        elif ((data := self.literal.data).shape, data.dtype) != (literal_shape, dtype):
            expected_type = tensor_type(literal_shape, dtype)
            actual_type = tensor_type(data.shape, data.dtype)
            require(False, f"the literal of {mnemonic} must be {expected_type}, not {actual_type}")
        return tensor_type(shape, dtype)

    def evaluate(self) -> Array:
        """Returns an array that equals the constant once it is cast and broadcast to the result type."""
        shape = shape_of(self.result)
        if self.kind.data == "eye":
            return np.eye(shape[0], shape[1], get_int(self.diagonal))
        if self.literal is None:
            return np.asarray(self.kind.data == "ones")
        if self.kind.data == "range":
            start, step = self.literal.array.astype(wide_dtype := get_compute_dtype(dtype_of(self.result)))
            return np.asarray(start + np.arange(shape[0]).astype(wide_dtype) * step)
        return self.literal.array


def get_splat_value(tensor: SSAValue) -> Array | None:
    """Return the value of every element if `tensor` is a splat constant, or None."""
    op = tensor.owner
    if not isinstance(op, ConstantOp):
        return None
    if op.kind.data in ("zeros", "ones"):
        return DenseAttr.of(op.kind.data == "ones", dtype_of(tensor)).array
    return op.literal.array.reshape(()) if op.literal is not None and op.literal.array.size == 1 else None


def is_host_scalar(dtype: DType) -> bool:
    """Returns whether a value of `dtype` can exist outside a tensor, and be passed to a kernel by value."""
    return kind(dtype) != "c" and dtype not in HALF_DTYPES


@irdl_op_definition
class SplatOp(ValueOp):
    """A host scalar as a tensor of rank 0."""

    name = "tensorop.splat"

    input = operand_def()

    def infer(self) -> Types:
        dtype = dtype_of(self.input)
        if self.input.type != element_type(dtype) or not is_host_scalar(dtype):
            require(False, f"{self.input.type} is not a host scalar")
        return tensor_type((), dtype)


@irdl_op_definition
class ItemOp(Op):
    """A tensor of rank 0 as a host scalar, for control flow. The host synchronizes with the device here."""

    name = "tensorop.item"

    input = operand_def(TensorType)
    result = result_def()
    traits = traits_def(Pure(), Canonicalizable())

    def infer(self) -> Types:
        check_operand_shape(self.input, (), "input")
        require(is_host_scalar(dtype_of(self.input)), f"a host scalar cannot be {dtype_of(self.input)}")
        return element_type(dtype_of(self.input))
