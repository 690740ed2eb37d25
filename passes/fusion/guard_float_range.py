"""Keeps reordered sums and scans finite wherever NumPy's are.

A sum gets a second accumulator for its terms times a small power of two, which cannot overflow and is used only if the
first is not finite. A scan would need twice the registers for that. So it sets a flag on a value for which the order
matters, and a second node then repeats it in sequence. Without the flag, that node ends at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.elements import BOOL, dtype_of, kind
from gaia.dialects.index import count_iterations
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.cloning import AxisBindings, BodyCloner, clone_node, emit_cleared_flag, set_flag
from gaia.dialects.opnode.matching import match_apply
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.accesses import AccessAnalysis, compute_backward_slice
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.analysis.overflow_safety import OverflowSafetyAnalysis
from gaia.passes.analysis.schedule_queries import ScheduleAwarePass, ScheduleQueries
from gaia.passes.fusion.scaled_sums import emit_scaled_sum
from gaia.passes.fusion.sequential_scan import emit_sequential_node
from gaia.passes.sweeping import sweep

_MIN_ROWS_FOR_FAST_CHECK = 1024
"""With this many rows, the sequential node is fast enough to run needlessly for infinite terms too."""


def _compute_headroom(node: fused.FusedOp) -> float:
    """Return a power of two that is at least twice the reduction length of `node`."""
    return 2.0 ** (count_iterations(node.reduction_axes).bit_length() + 1)


def _is_matmul(op: fused.ReductionAxesOp, node: fused.FusedOp) -> bool:
    """Whether `op` sums products with a factor that several rows share, for which BLAS leaves the order open."""
    if not isinstance(op, fused.AccumulateOp) or not match_apply(op.state[0], "mul"):
        return False
    axes_of = node.compute_axis_dependences()
    loaded_axes = (axes_of[load.result] for load in compute_backward_slice(op.state) if isinstance(load, fused.LoadOp))
    return any(
        not axes.isdisjoint(node.reduction_axes) and not axes.issuperset(node.parallel_axes) for axes in loaded_axes
    )


def _list_unsafe_ops(node: fused.FusedOp) -> list[fused.ReductionAxesOp]:
    """The float sums and running products of `node` that can leave the float range in one order and not another."""
    ops = [
        op for op in node.body.block.ops if isinstance(op, fused.ReductionAxesOp) and kind(dtype_of(op.state[0])) == "f"
    ]
    products = [op for op in ops if isinstance(op, fused.PrefixOp) and op.combiner.data == "prod"]
    sums = [op for op in ops if op.combiner.data == "sum"]
    if not sums or match_matmul(node):
        return [*products]
    safe_terms = OverflowSafetyAnalysis(node)
    sums = [op for op in sums if not all(term in safe_terms for term in op.state) and not _is_matmul(op, node)]
    if sums and AttentionProblem.match_node(AccessAnalysis(node)):
        return []
    return [op for op in ops if op in sums or op in products]


def _can_repeat(node: fused.FusedOp, scans: Sequence[fused.ReductionAxesOp]) -> bool:
    """Whether a second run of `node` undoes all effects of a first run in which `scans` had wrong values."""
    checks = [value for op in node.walk() if isinstance(op, fused.RequireOp) for value in op.operands]
    addresses = [symbol for op in node.iter_stores() for symbol in op.symbols]
    has_scatter = any(op.combiner for op in node.iter_stores())
    return not has_scatter and compute_backward_slice([*checks, *addresses]).isdisjoint(scans)


def _add_scaled_accumulators(node: fused.FusedOp, sums: Sequence[fused.ReductionAxesOp]) -> fused.FusedOp:
    headroom = _compute_headroom(node)

    def override_values(cloner: BodyCloner, _: AxisBindings) -> None:
        for op in sums:
            for result, term in zip(op.results, map(cloner.get_scalar, op.state), strict=True):
                cloner.value_map[result] = emit_scaled_sum(partial(cloner.emit_combiner_op, op), term, headroom)

    return clone_node(node, node.reduction_axes, node.inits_by_output, override_values)


def _is_too_large(term: Scalar, running_sum: Scalar, node: fused.FusedOp) -> Scalar:
    """Return a condition that is true somewhere in each row in which partial sums could overflow.

    NaN needs no check: it is the same in any order.
    """
    limit = float(np.finfo(term.dtype).max) / _compute_headroom(node)
    if count_iterations(node.parallel_axes) >= _MIN_ROWS_FOR_FAST_CHECK:
        return abs(running_sum) > limit  # This takes one instruction, and keeps no term in a register.
    return (abs(term) > limit) & (abs(term) < np.inf)


def _add_range_check(node: fused.FusedOp, scans: Sequence[fused.ReductionAxesOp]) -> Sequence[SSAValue]:
    """Return the results of a clone of `node`, followed by a flag that is set if the order of `scans` matters."""
    flag = emit_cleared_flag(node)

    def override_values(cloner: BodyCloner, _: AxisBindings) -> None:
        builder = cloner.builder
        is_unsafe = builder.emit_literal(False, BOOL)
        for op in scans:
            terms = list(map(cloner.get_scalar, op.state))
            if op.combiner.data == "prod":
                products = builder.emit_prefix("normal_prod", *terms)
                cloner.value_map.update(zip(op.results, products, strict=True))
                conditions = [~product.apply("isfinite") for product in products]
            else:
                conditions = [
                    _is_too_large(term, cloner.get_scalar(result), node)
                    for term, result in zip(terms, op.results, strict=True)
                ]
            for condition in conditions:
                is_unsafe |= condition
        set_flag(builder, flag, is_unsafe)

    return clone_node(node, node.reduction_axes, node.inits_by_output, override_values).results


class ScaleSumsPattern(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fused.FusedOp, rewriter: PatternRewriter) -> None:
        unsafe_ops = _list_unsafe_ops(op)
        scans = [unsafe_op for unsafe_op in unsafe_ops if isinstance(unsafe_op, fused.PrefixOp)]
        repeated = scans if scans and _can_repeat(op, scans) else []
        if sums := [
            unsafe_op for unsafe_op in unsafe_ops if unsafe_op.combiner.data == "sum" and unsafe_op not in repeated
        ]:
            rewriter.replace(op, [], _add_scaled_accumulators(op, sums).results)


@dataclass
class RepeatScansPattern(RewritePattern):
    queries: ScheduleQueries

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fused.FusedOp, rewriter: PatternRewriter) -> None:
        if not op.has_op(fused.PrefixOp) or self.queries.is_scanned_in_sequence(op):
            return
        scans = [unsafe_op for unsafe_op in _list_unsafe_ops(op) if isinstance(unsafe_op, fused.PrefixOp)]
        if scans and _can_repeat(op, scans):
            *results, flag = _add_range_check(op, scans)
            rewriter.replace(op, [], emit_sequential_node(op, dict(enumerate(results)), flag).results)
        elif any(scan.combiner.data == "prod" for scan in scans):
            rewriter.replace(op, [], emit_sequential_node(op, op.inits_by_output, None).results)


@dataclass(frozen=True)
class GuardFloatRangePass(ScheduleAwarePass):
    """Rewrites each `opnode.fused` float sum, running sum and running product that could overflow in another order.

    A sum gets a second, scaled accumulator. A scan gets a check, and a sequential node that runs if the check fails.
    Matrix products, attention, and sums of nonnegative or bounded terms are unchanged.
    """

    name = "guard-float-range"

    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None:
        sweep(module, ScaleSumsPattern(), fused.FusedOp)
        sweep(module, RepeatScansPattern(queries), fused.FusedOp)
