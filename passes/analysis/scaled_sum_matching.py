"""Recognizes the sums with a second, scaled accumulator that `guard-float-range` emits."""

from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects.opnode import fused
from gaia.dialects.opnode.matching import match_apply, match_constant


@dataclass(frozen=True)
class ScaledSum:
    """An `accumulate` whose second total is used only where the first is not finite, so a schedule may defer it."""

    scale: float
    overhead_values: tuple[SSAValue, ...]
    """The values that a plain sum would not compute."""


def match_scaled_sum(op: Operation) -> ScaledSum | None:
    if not isinstance(op, fused.AccumulateOp) or op.combiner.data != "sum" or len(op.state) != 2:
        return None
    total, scaled_total = op.results
    factors = match_apply(op.state[1], "mul")
    rescaled = _get_only_use(scaled_total)
    selected = _get_only_use(rescaled) if rescaled and match_apply(rescaled, "mul") else None
    choices = match_apply(selected, "select") if selected else ()
    if not factors or factors[0] is not op.state[0] or choices[1:] != (total, rescaled):
        return None
    compared = match_apply(choices[0], "lt")
    if not compared or match_apply(compared[0], "abs") != (total,) or match_constant(compared[1]) != np.inf:
        return None
    scale = match_constant(factors[1])
    assert selected is not None
    return None if scale is None else ScaledSum(scale, (op.state[1], compared[0], choices[0], choices[2], selected))


def _get_only_use(value: SSAValue) -> SSAValue | None:
    user = value.get_user_of_unique_use()
    return user.result if isinstance(user, fused.ApplyOp) else None
