"""A plugin registers the lowering of its own `domain`-tier op."""

from unittest.mock import patch

import pytest
from xdsl.context import Context
from xdsl.irdl import irdl_op_definition, operand_def, result_def

from gaia import GaiaError
from gaia.dialects.domain.tiles import ElementwiseOp
from gaia.dialects.operation import Op, erase_op
from gaia.dialects.parsing import parse_module, print_module
from gaia.passes.lowering import LOWERING_RULES, register_lowering
from gaia.passes.lowering.domain_to_kernel import DomainToKernelPass

KERNEL = """
domain.func @square grid = [1] group = [32] outputs = 1 (%x: memref<32xf32>, %y: memref<32xf32>) {
  %i = domain.iota : !domain.tile<32x!opnode.below<32>, "t32:1">
  %value = domain.load %x[%i]
  %placeholder = domain.elementwise neg %value
  domain.store %placeholder, %y[%i]
}
"""


@irdl_op_definition
class SquareOp(Op):
    name = "sample.square"

    input = operand_def()
    result = result_def()

    def infer(self):
        return self.input.type


@pytest.fixture
def module():
    module = parse_module(KERNEL)
    placeholder = next(op for op in module.walk() if isinstance(op, ElementwiseOp))
    square = SquareOp.of(placeholder.operands[0])
    placeholder.parent.insert_op_before(square, placeholder)
    placeholder.result.replace_all_uses_with(square.result)
    erase_op(placeholder)
    return module


def test_registered_rule_lowers_plugin_op(module):
    with patch.dict(LOWERING_RULES):

        @register_lowering(SquareOp)
        def lower_square(state, op):
            value = state.get_vector(op.input)
            return [value * value]

        DomainToKernelPass("opencl-gpu").apply(Context(), module)
    module.verify()
    assert "kernel.apply mul" in print_module(module)


def test_missing_rule_error_names_op(module):
    with pytest.raises(GaiaError, match=r"sample\.square has no lowering"):
        DomainToKernelPass("opencl-gpu").apply(Context(), module)
