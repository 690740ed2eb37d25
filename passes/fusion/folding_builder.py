"""A node builder that folds what fusion makes redundant: selects that guards imply, and repeated roundings."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant, to_ssa
from gaia.dialects.elements import BF16, HALF_DTYPES, DType, dtype_of
from gaia.dialects.index import Access, Guard
from gaia.dialects.operation import AccessOp
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.matching import match_apply, strip_rounding
from gaia.dialects.scalars import Scalar, real


def _is_zero(value: SSAValue) -> bool:
    constant = get_constant(value)
    return constant is not None and not any(constant.tobytes())


def is_exactly_representable(value: SSAValue, dtype: DType, depth: int = 4) -> bool:
    """Whether storing `value` as `dtype` is known not to round it."""
    if dtype not in HALF_DTYPES:
        return True
    if isinstance(value.owner, fused.LoadOp):
        return dtype_of(value.owner.source) == dtype
    if (constant := get_constant(value)) is not None:
        return bool(constant == 0)
    if choices := match_apply(value, "select")[1:]:
        return depth > 0 and all(is_exactly_representable(choice, dtype, depth - 1) for choice in choices)
    return bool(match_apply(value, "from_bf16" if dtype == BF16 else "from_f16"))


class FoldingBuilder(NodeBuilder):
    def apply(self, operator: str, operands: Sequence[Scalar], to: DType | None = None) -> Scalar:
        if operator == "relu" and (unrounded := strip_rounding(to_ssa(operands[0])))[1] is BF16:
            # Rounding is monotonic, so it can come last, where a store does it at no cost.
            return real.round_to_half(super().apply(operator, [self.wrap_value(unrounded[0])]), BF16)
        if operator != "select":
            return super().apply(operator, operands, to)
        condition, if_true, if_false = map(to_ssa, operands)
        if (inner := match_apply(if_true, "select")) and inner[0] is condition:
            if_true = inner[1]
        if isinstance(condition.owner, fused.HoldsOp):
            guards = self._get_guards(condition.owner)
            if (inner := match_apply(if_false, "select")) and self._is_complement(inner[0], guards):
                if_false = inner[1]
            if _is_zero(if_false) and self._is_zero_unless(if_true, guards):
                return self.wrap_value(if_true)
            if _is_zero(if_true) and len(guards) == 1 and self._is_zero_unless(if_false, [-1 - guards[0]]):
                return self.wrap_value(if_false)
        return super().apply(operator, [self.wrap_value(operand) for operand in (condition, if_true, if_false)])

    def _get_guards(self, op: AccessOp) -> tuple[Guard, ...]:
        return op.substitute_symbols(self.get_variable).guards

    def _is_complement(self, condition: SSAValue, guards: Sequence[Guard]) -> bool:
        """Whether `condition` holds exactly where the guards do not."""
        op = condition.owner
        return isinstance(op, fused.HoldsOp) and len(guards) == 1 and self._get_guards(op) == (-1 - guards[0],)

    def _is_zero_unless(self, value: SSAValue, guards: Sequence[Guard]) -> bool:
        if not isinstance(value.owner, fused.LoadOp):
            return False
        load_guards = self._get_guards(value.owner)
        return Access.of((), (*load_guards, *guards)).guards == load_guards

    def round_to_storage(self, value: Scalar, dtype: DType) -> Scalar:
        """Return what a load would return after `value` is stored as `dtype`."""
        if dtype not in HALF_DTYPES or is_exactly_representable(to_ssa(value), dtype):
            return value
        return real.round_to_half(value, dtype)
