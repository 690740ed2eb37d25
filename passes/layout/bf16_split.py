"""f32 matmuls on tensor cores, at f32 accuracy.

An f32 is exactly the sum of three bf16 terms, and only six of the nine products of terms affect an f32 sum. That fails
for NaN, for values so small that their last term underflows, and for values so large that products of terms could
overflow with both signs. Packing sets a flag if it finds such a value, and the plain matmul then overwrites the result.
Without the flag, the plain matmul exits at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from xdsl.ir import SSAValue

from gaia.dialects.elements import BF16
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import (
    AxisBindings,
    BodyCloner,
    clone_node,
    emit_cleared_flag,
    emit_flag_guard,
    set_flag,
)
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.real import round_to_half
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.fusion.packed_operand import PackedOperand

_TERM_PAIRS = ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0))
"""Smallest first, so that the small products are summed before a large one can swamp them."""

BF16_PRODUCT_COUNT = len(_TERM_PAIRS)

_MIN_SAFE_MAGNITUDE = 2.0**-103
_MAX_SAFE_MAGNITUDE = 2.0**56


def _split_to_bf16(flag: SSAValue, builder: NodeBuilder, x: Scalar) -> Sequence[Scalar]:
    is_safe = x.eq(0) | ((abs(x) >= _MIN_SAFE_MAGNITUDE) & (abs(x) < _MAX_SAFE_MAGNITUDE))
    set_flag(builder, flag, ~is_safe)
    high = round_to_half(x, BF16)
    middle = round_to_half(x - high, BF16)
    return high, middle, x - high - middle


def emit_bf16_split_matmul(problem: MatmulProblem) -> fused.FusedOp:
    """Insert the nodes that replace the f32 matmul `problem`, and return the one that has its results."""
    node = problem.accesses.node
    flag = emit_cleared_flag(node)
    stored = {}
    for mn_index, value in problem.iter_operands():
        packed = PackedOperand.from_problem(problem, mn_index, value, problem.k_axes[-1])
        tensor, flag = packed.emit_pack_node(BF16, partial(_split_to_bf16, flag))
        stored[value] = packed, tensor

    def override_sums(cloner: BodyCloner, point: AxisBindings) -> None:
        builder = cloner.builder

        def load_term(value: SSAValue, term_index: int) -> Scalar:
            packed, tensor = stored[value]
            return packed.emit_load(builder, tensor, point, term_index)

        for matmul_sum in problem.sums:
            terms = (
                load_term(left, i) * load_term(right, j)
                for i, j in _TERM_PAIRS
                for left, right in matmul_sum.operand_pairs
            )
            cloner.value_map[matmul_sum.value] = reduce(
                lambda x, y: x + y, [builder.emit_accumulate("sum", term)[0] for term in terms]
            )

    def guard_stores(cloner: BodyCloner, point: AxisBindings) -> None:
        cloner.store_guards = [emit_flag_guard(cloner.builder, flag)]

    split_matmul = clone_node(node, problem.k_axes, node.inits_by_output, override_sums)
    return clone_node(node, node.reduction_axes, dict(enumerate(split_matmul.results)), guard_stores)
