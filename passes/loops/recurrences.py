"""Rewrites a loop with the linear recurrence h = a * h + b as a parallel scan of affine maps.

Products of many factors are as accurate as the loop only while none is above 1 in magnitude, and the state is far from
both ends of the float range. Otherwise the scan sets a flag, and the sequential loop runs as a fallback.
"""

from __future__ import annotations

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import BOOL, HALF_DTYPES, dtype_of, kind
from gaia.dialects.index import at_least
from gaia.dialects.operation import get_int
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import insert_node, set_flag
from gaia.dialects.scalars import Scalar
from gaia.passes.loops.pointwise import PointwiseLoop, get_state_access


def match_linear_recurrence(loop: PointwiseLoop) -> list[fused.ApplyOp] | None:
    """The ops from the state's load to its store, if nothing else uses their values and each is linear in the state.

    With the state used once, `a` is a plain product. In h + k (x - h) it would be 1 - k, which loses a small k.
    """
    if len(loop.carried_scalars) != 1:
        return None
    (scalar,) = loop.carried_scalars
    dtype = dtype_of(scalar.initial_tensor)
    if len(scalar.loads) != 1 or dtype in HALF_DTYPES or kind(dtype) == "b":
        return None
    if any(op.regions and has_effects(op) for op in loop.node.body.block.ops):
        return None
    value: SSAValue = scalar.loads[0].result
    path = []
    while value is not scalar.store.value:
        op: Operation | None = value.get_user_of_unique_use()
        if not isinstance(op, fused.ApplyOp) or op.parent_op() is not loop.node:
            return None
        is_dividend = op.operator.data == "div" and op.operands[0] is value
        if op.operator.data not in ("add", "sub", "neg", "mul") and not is_dividend:
            return None
        path.append(op)
        value = op.result
    return path


def _is_accurate(factor: Scalar, factor_product: Scalar, initial: Scalar, value: Scalar) -> Scalar:
    """Whether a step of the scan is as accurate as that of the loop. `factor_product` is over all steps so far.

    A product of factors that underflows is off by up to the smallest subnormal, and multiplies an earlier state. The
    two limits keep that error below one rounding of `value`.
    """
    smallest_normal = float(np.finfo(value.dtype).smallest_normal)
    upper_limit: float = smallest_normal ** (-1 / 3)
    lower_limit = smallest_normal * upper_limit
    is_bounded = (abs(factor) <= 1) & (abs(initial) <= upper_limit) & (abs(value) <= upper_limit)
    # One comparison tests that `factor_product` is normal or `value` is above `lower_limit`.
    return is_bounded & (abs(factor_product).apply("fma", upper_limit, abs(value)) >= lower_limit)


def emit_affine_scan(loop: PointwiseLoop, path: list[fused.ApplyOp], flag: SSAValue) -> fused.FusedOp:
    """Insert the scan node for the recurrence `path`. Its last result is `flag`, set if the scan is inaccurate."""
    builder = NodeBuilder(loop.node.location)
    (scalar,) = loop.carried_scalars
    point = loop.declare_axes_and_outputs(builder, loop.stacked_outputs)
    (iteration,) = builder.add_reduction_axes([len(loop.iterations)])
    cloner = loop.create_iteration_cloner(builder, point, iteration)
    access = get_state_access(scalar, builder, point)
    initial = builder.emit_real_load(scalar.initial_tensor, access)
    state = scalar.loads[0].result
    factor = initial.as_scalar(1)
    term = initial.as_scalar(-0.0 if kind(initial.dtype) == "f" else 0)
    for op in path:
        operator = op.operator.data
        factors, terms = (
            [part if operand is state else cloner.get_scalar(operand) for operand in op.operands]
            for part in (factor, term)
        )
        if operator not in ("add", "sub"):
            factor = builder.apply(operator, factors)
        elif operator == "sub" and op.operands[1] is state:
            factor = -factor
        term = builder.apply(operator, terms)
        state = op.result
    factor_prefix, term_prefix = builder.emit_prefix("affine", factor, term)
    value = cloner.value_map[scalar.store.value] = factor_prefix * initial + term_prefix
    loop.emit_iteration_effects(cloner)
    builder.emit_real_store(
        get_int(scalar.store.output), access.add_guards([at_least(iteration, len(loop.iterations) - 1)]), value
    )
    is_float = kind(value.dtype) == "f"
    set_flag(
        builder,
        flag,
        ~_is_accurate(factor, factor_prefix, initial, value) if is_float else builder.emit_literal(False, BOOL),
    )
    return insert_node(builder, loop.loop, loop.node.member_names)
