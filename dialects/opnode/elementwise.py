"""`opnode.elementwise`, the only fusible named op."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import FloatAttr, StringAttr, TensorType
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from gaia.dialects.elements import broadcast_shapes, dtype_of, get_value_range, kind, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types
from gaia.dialects.opnode.base import Fusible, NamedOp
from gaia.dialects.opnode.half_precision import apply_in_registers
from gaia.dialects.scalars import OPERATORS, Scalar

ALPHA_OPERATORS = {"scale": "mul", "bias": "add", "axpy": "fma"}
"""The scalar operator of each of these mnemonics, with alpha as its first operand."""


@irdl_op_definition
class ElementwiseOp(NamedOp):
    """A scalar operator on each element, with NumPy's broadcasting. An operand may be a scalar of the host function.

    `scale` is alpha x, `bias` is alpha + x, and `axpy` is alpha x + y. Without the property, alpha is operand 0.
    """

    name = "opnode.elementwise"
    MNEMONIC: ClassVar = "operator"
    CHOICES: ClassVar = {"operator": [*OPERATORS, *ALPHA_OPERATORS]}

    inputs = var_operand_def()
    operator = prop_def(StringAttr)
    alpha = opt_prop_def(FloatAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Fusible())

    @property
    def label(self) -> str:
        return self.operator.data

    @property
    def scalar_operator_name(self) -> str:
        return ALPHA_OPERATORS.get(self.operator.data, self.operator.data)

    def infer(self) -> Types:
        require(self.inputs, "an operand is expected", operator=self.operator.data)
        dtypes = [dtype_of(operand) for operand in self.inputs]
        if self.alpha is not None:
            require(self.operator.data in ALPHA_OPERATORS, f"{self.operator.data} takes no alpha")
            alpha = self.alpha.value.data
            low, high = get_value_range(dtypes[0])
            is_representable = kind(dtypes[0]) in "fc" or (alpha.is_integer() and low <= alpha <= high)
            require(is_representable, f"{dtypes[0]} cannot hold an alpha of {alpha}")
            dtypes.insert(0, dtypes[0])
        operator = OPERATORS[self.scalar_operator_name]
        declared_dtype = dtype_of(self.declared_type) if operator.result_type_rule is None else None
        dtype = operator.infer_result_dtype(dtypes, declared_dtype)
        return tensor_type(broadcast_shapes(*map(shape_of, self.inputs)), dtype)

    def emit_element(self, operands: Sequence[Scalar]) -> Scalar:
        """Emits one result element from one element of each operand, all in their register dtypes."""
        if self.alpha is not None:
            operands = [operands[0].as_scalar(self.alpha.value.data), *operands]
        return apply_in_registers(
            self.scalar_operator_name, operands, dtype_of(self.operands[-1]), dtype_of(self.result)
        )
