"""A plugin: the `robust` dialect, and a pass that lowers its op `robust.soft_threshold`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from robust_huber import HuberOp
from xdsl.dialects.builtin import FloatAttr, TensorType
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern, op_type_rewrite_pattern
from xdsl.traits import Pure
from xdsl.universe import Universe

import gaia
from gaia.dialects import make_context
from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import dtype_of, kind, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Op
from gaia.dialects.parsing import parse_module
from gaia.dialects.tensorop import BinaryOp, ConstantOp, UnaryOp
from gaia.passes.sweeping import sweep


@irdl_op_definition
class SoftThresholdOp(Op):
    """Moves each element towards zero by `amount`, and no further than zero."""

    name = "robust.soft_threshold"

    input = operand_def(TensorType)
    amount = prop_def(FloatAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def infer(self):
        """The verifier, the parser and `of` all call this. The op's syntax follows from its fields."""
        require(kind(dtype_of(self.input)) == "f", f"input must have float elements, not {dtype_of(self.input)}")
        require(self.amount.value.data >= 0, f"amount must not be negative, but is {self.amount.value.data}")
        return self.input.type


class ExpandSoftThreshold(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: SoftThresholdOp, rewriter):
        def emit_op(op_class, *operands, **properties):
            """With the location, errors and `gaia explain` name the user's line."""
            return rewriter.insert(op_class.of(*operands, location=op.location, **properties)).result

        dtype = dtype_of(op.input)
        amount = DenseAttr.of(op.amount.value.data, dtype)
        high = emit_op(ConstantOp, to=tensor_type((), dtype), kind="full", literal=amount)
        low = emit_op(UnaryOp, high, operator="neg")
        clipped = emit_op(BinaryOp, emit_op(BinaryOp, op.input, low, operator="max"), high, operator="min")
        rewriter.replace(op, [], [emit_op(BinaryOp, op.input, clipped, operator="sub")])


@dataclass(frozen=True)
class ExpandRobustPass(ModulePass):
    """Turns `robust.soft_threshold` into `tensorop` ops, which Gaia then fuses with their producers and consumers."""

    name = "expand-robust"

    def apply(self, ctx, op):
        sweep(op, ExpandSoftThreshold(), SoftThresholdOp)


Robust = Dialect("robust", [SoftThresholdOp, HuberOp])

UNIVERSE = Universe(all_dialects={"robust": lambda: Robust}, all_passes={"expand-robust": lambda: ExpandRobustPass})
"""Named in pyproject.toml, so that Gaia's commands and `xdsl-opt` find both once this is installed."""


def read(path):
    context = make_context()
    context.load_dialect(Robust)
    return parse_module(Path(path).read_text(), str(path), context)


if __name__ == "__main__":
    module = read(Path(__file__).with_name("shrink.mlir"))
    program = gaia.compile(module, passes={"tensorop": [ExpandRobustPass()]})
    print(program(np.linspace(-2, 2, 1024, dtype=np.float32), np.zeros(1024, np.float32)))
