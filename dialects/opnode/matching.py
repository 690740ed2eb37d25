"""Matchers for the values in the body of a fused node."""

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant
from gaia.dialects.elements import CONVERSIONS, DType
from gaia.dialects.opnode.body import AccumulateOp, ApplyOp


def match_apply(value: SSAValue, *operators: str) -> tuple[SSAValue, ...]:
    """Returns the operands if `value` is the result of one of `operators`, and otherwise ()."""
    op = value.owner
    return tuple(op.operands) if isinstance(op, ApplyOp) and op.operator.data in operators else ()


def match_accumulate(value: SSAValue, combiner: str) -> SSAValue | None:
    """Returns the term if `value` is a reduction of one real value with `combiner`."""
    op = value.owner
    return op.state[0] if isinstance(op, AccumulateOp) and op.combiner.data == combiner and not op.state[1:] else None


def match_softmax_numerator(value: SSAValue) -> tuple[SSAValue, SSAValue] | None:
    """Returns x and max(x) if `value` is exp(x - max(x)), with the max over the reduction axes."""
    exponent = match_apply(value, "exp", "coarse_exp")
    parts = match_apply(exponent[0], "sub") if exponent else ()
    return (parts[0], parts[1]) if parts and match_accumulate(parts[1], "max") is parts[0] else None


def strip_rounding(value: SSAValue) -> tuple[SSAValue, DType | None]:
    """Returns `value` before its rounding to a 16-bit float, and that dtype; or (value, None) if it is not rounded."""
    for half, conversions in CONVERSIONS.items():
        if (bits := match_apply(value, conversions.from_bits)) and (
            source := match_apply(bits[0], conversions.to_bits)
        ):
            return source[0], half
    return value, None


def match_constant(value: SSAValue) -> float | None:
    """Returns the value of a literal or of a rounded literal, and otherwise None."""
    source, half = strip_rounding(value)
    literal = get_constant(source)
    return None if literal is None else float(literal.astype(half or literal.dtype))
