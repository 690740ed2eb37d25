"""Elementwise ops, defined by a scalar operator or by a region of scalar ops."""

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, region_def, result_def, traits_def, var_operand_def
from xdsl.traits import IsTerminator, Pure

from gaia.dialects.builder import ScalarBuilder
from gaia.dialects.elements import broadcast_shapes, dtype_of, element_type, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, Types, check_region, get_terminator
from gaia.dialects.scalars.ops import OperatorOp, ScalarLiteralOp
from gaia.dialects.tensorop.base import ValueOp


class ElementwiseOp(OperatorOp, ValueOp, ABC):
    """The operands have one element type, and broadcast as in NumPy."""

    def infer(self) -> Types:
        return tensor_type(broadcast_shapes(*map(shape_of, self.operands)), self.infer_result_dtype())


@irdl_op_definition
class UnaryOp(ElementwiseOp):
    """An operator of one operand. A cast takes its target from the result type."""

    name = "tensorop.unary"

    input = operand_def(TensorType)


@irdl_op_definition
class BinaryOp(ElementwiseOp):
    """An operator of two operands."""

    name = "tensorop.binary"

    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)


@irdl_op_definition
class TernaryOp(ElementwiseOp):
    """An operator of three operands: `select`, whose first is the condition, or `fma`."""

    name = "tensorop.ternary"

    first = operand_def(TensorType)
    second = operand_def(TensorType)
    third = operand_def(TensorType)


ELEMENTWISE_OPS: dict[int, type[ElementwiseOp]] = {1: UnaryOp, 2: BinaryOp, 3: TernaryOp}
"""By the operator's arity."""


def _check_scalar(value: SSAValue) -> None:
    if value.type != element_type(dtype_of(value)):
        require(False, f"expected a scalar, not {value.type}")


@irdl_op_definition
class LiteralOp(ScalarLiteralOp):
    """A constant in a region."""

    name = "tensorop.literal"


@irdl_op_definition
class ScalarOp(OperatorOp):
    """An operator on scalars, in a region."""

    name = "tensorop.scalar"

    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        for operand in self.inputs:
            _check_scalar(operand)
        return element_type(self.infer_result_dtype())


@irdl_op_definition
class YieldOp(Op):
    """The value of a region."""

    name = "tensorop.yield"

    value = operand_def()
    traits = traits_def(IsTerminator(), Pure())

    def infer(self) -> Types:
        _check_scalar(self.value)
        return ()


class RegionBuilder(ScalarBuilder):
    """Builds the region of a map, a zip or a fold."""

    LITERAL: ClassVar = LiteralOp
    APPLY: ClassVar = ScalarOp


class RegionOp(ValueOp, ABC):
    """Its region maps one element of each operand to one of the result, and may capture host scalars."""

    body = region_def("single_block")

    def infer_yielded_type(self) -> Attribute:
        """Checks the region, and returns the type that it yields."""
        block = self.body.block
        for op in block.ops:
            require(isinstance(op, LiteralOp | ScalarOp | YieldOp), f"{op.name} cannot stand in a scalar region")
        terminator = get_terminator(block)
        require(
            isinstance(terminator, YieldOp) and len(terminator.operands) == 1,
            "the region must end with tensorop.yield",
            terminator=terminator.name,
        )
        check_region(block, [element_type(dtype_of(operand)) for operand in self.operands], terminator.operand_types)
        return terminator.operands[0].type

    def infer(self) -> Types:
        return tensor_type(broadcast_shapes(*map(shape_of, self.operands)), dtype_of(self.infer_yielded_type()))


@irdl_op_definition
class MapOp(RegionOp):
    """The region's function of each element."""

    name = "tensorop.map"

    input = operand_def(TensorType)


@irdl_op_definition
class ZipWithOp(RegionOp):
    """The region's function of each pair of elements. The operands broadcast, and their element types may differ."""

    name = "tensorop.zip_with"

    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
