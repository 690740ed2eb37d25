"""Base classes of the ops that apply a scalar operator or a combiner, at every tier."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import DType, dtype_of, element_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, Types
from gaia.dialects.scalars.combiners import REDUCTION_COMBINERS, Combiner
from gaia.dialects.scalars.operators import OPERATORS, Operator


class OperatorOp(Op, ABC):
    """Applies an operator from the table to each element."""

    MNEMONIC: ClassVar = "operator"
    CHOICES: ClassVar = {"operator": list(OPERATORS)}

    operator = prop_def(StringAttr)

    @property
    def scalar_operator(self) -> Operator:
        return OPERATORS[self.operator.data]

    @property
    def declared_dtype(self) -> DType | None:
        """The declared element type of the result for a conversion, and otherwise None."""
        return dtype_of(self.declared_type) if self.scalar_operator.result_type_rule is None else None

    def infer_result_dtype(self) -> DType:
        dtypes = [dtype_of(operand) for operand in self.operands]
        return self.scalar_operator.infer_result_dtype(dtypes, self.declared_dtype)


class ScalarLiteralOp(Op, ABC):
    """A constant scalar."""

    literal = prop_def(DenseAttr)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        require(self.literal.data.shape == (), "a scalar literal is one number", shape=self.literal.data.shape)
        return element_type(self.literal.data.dtype)


class CombinerOp(Op, ABC):
    """Combines many states into one, or into running results."""

    MNEMONIC: ClassVar = "combiner"
    CHOICES: ClassVar = {"combiner": list(REDUCTION_COMBINERS)}

    combiner = prop_def(StringAttr)

    @property
    def scalar_combiner(self) -> Combiner:
        return REDUCTION_COMBINERS[self.combiner.data]

    def check_state(self, values: Sequence[SSAValue]) -> None:
        self.scalar_combiner.check_dtypes([dtype_of(value) for value in values])
