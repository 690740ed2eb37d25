"""Finds the values of a fused body whose sum overflows in one order only if it does in every order."""

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import F16, dtype_of, kind
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.matching import match_apply, match_constant, strip_rounding

_NONNEGATIVE_RESULT = frozenset(
    {"abs", "relu", "sqrt", "rsqrt", "hypot", "exp", "exp2", "coarse_exp", "coarse_exp2", "sigmoid", "cosh"}
)
_PRESERVES_NONNEGATIVE = frozenset(
    {"add", "mul", "fma", "div", "coarse_div", "recip", "coarse_recip", "min", "pow", "cast", "select"}
)
_BOUNDED_RESULT = frozenset({"sin", "cos", "tanh", "coarse_tanh", "erf", "sign", "log", "log2", "log10", "log1p"})


class OverflowSafetyAnalysis:
    """A value is safe if it is never negative, or if it is bounded far below the largest float."""

    def __init__(self, node: fused.FusedOp) -> None:
        self.nonnegative_values: set[SSAValue] = set()
        for op in node.body.block.ops:
            if len(op.results) == 1 and self._is_nonnegative(op):
                self.nonnegative_values.add(op.results[0])

    def __contains__(self, value: SSAValue) -> bool:
        return value in self.nonnegative_values or _is_bounded(value)

    def _is_nonnegative(self, op: Operation) -> bool:
        value = op.results[0]
        if (literal := match_constant(value)) is not None:
            return literal >= 0
        if (source := strip_rounding(value)[0]) is not value:
            return source in self.nonnegative_values
        if isinstance(op, fused.ReductionAxesOp):
            return op.state[0] in self.nonnegative_values
        if not isinstance(op, fused.ApplyOp):
            return False
        operator = op.operator.data
        nonnegative = [
            operand in self.nonnegative_values for operand in op.scalar_operator.get_typed_operands(op.operands)
        ]
        if operator in ("mul", "fma") and op.operands[0] is op.operands[1]:
            return all(nonnegative[2:])
        if operator == "max":
            return any(nonnegative)
        return operator in _NONNEGATIVE_RESULT or (operator in _PRESERVES_NONNEGATIVE and all(nonnegative))


def _is_bounded(value: SSAValue) -> bool:
    source, half_dtype = strip_rounding(value)
    if half_dtype == F16 or match_constant(source) == 0 or match_apply(source, *_BOUNDED_RESULT):
        return True
    if isinstance(source.owner, fused.LoadOp):
        return dtype_of(source.owner.source) == F16
    if operands := match_apply(source, "cast"):
        return kind(dtype_of(operands[0])) != "f"
    choices = match_apply(source, "select")
    return bool(choices) and match_constant(choices[2]) == 0 and _is_bounded(choices[1])
