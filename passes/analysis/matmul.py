"""Matches the fused nodes that are matmuls, with any operand views and any epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import BlockArgument, SSAValue

from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.dialects.opnode.fused import AccumulateOp, FusedOp, ReductionAxesOp
from gaia.dialects.opnode.matching import match_accumulate, match_apply


@dataclass(frozen=True)
class MatmulTerm:
    """`accumulate` sums `left * right` over the K axes."""

    accumulate: AccumulateOp
    left: SSAValue
    right: SSAValue


@dataclass(frozen=True)
class MatmulMatch:
    """Matmuls over the same K axes. Only left operands depend on `m_axes`, and only right ones on `n_axes`.

    `batch_axes` are the other parallel axes. Each tuple of axes is in the node's order.
    """

    terms: tuple[MatmulTerm, ...]
    batch_axes: tuple[BlockArgument, ...]
    m_axes: tuple[BlockArgument, ...]
    n_axes: tuple[BlockArgument, ...]


def match_matmul(node: FusedOp) -> MatmulMatch | None:
    """Return None for a GEMV, and if any other reduction, check or store depends on the K axes."""
    terms = _match_terms(node) if node.reduction_axes and len(node.parallel_axes) > 1 else None
    if not terms:
        return None
    axes_of = node.compute_axis_dependences()
    k_axes = frozenset[SSAValue](node.reduction_axes)
    for op in node.body.block.ops:
        if has_effects(op) and any(axes_of.get(value, frozenset()) & k_axes for value in get_used_values(op)):
            return None

    def get_mn_axes(term: MatmulTerm) -> tuple[frozenset[SSAValue], frozenset[SSAValue]]:
        left_axes = axes_of[term.left]
        right_axes = axes_of[term.right]
        return left_axes - right_axes - k_axes, right_axes - left_axes - k_axes

    m_axes, n_axes = get_mn_axes(terms[0])
    oriented_terms = tuple(
        term if get_mn_axes(term)[0] == m_axes else MatmulTerm(term.accumulate, term.right, term.left) for term in terms
    )
    for term in oriented_terms:
        depends_on_k = axes_of[term.left] & k_axes and axes_of[term.right] & k_axes
        if not (m_axes and n_axes and depends_on_k and get_mn_axes(term) == (m_axes, n_axes)):
            return None
    return MatmulMatch(
        oriented_terms,
        batch_axes=tuple(axis for axis in node.parallel_axes if axis not in m_axes and axis not in n_axes),
        m_axes=tuple(axis for axis in node.parallel_axes if axis in m_axes),
        n_axes=tuple(axis for axis in node.parallel_axes if axis in n_axes),
    )


def _match_terms(node: FusedOp) -> list[MatmulTerm] | None:
    """Return the reductions of `node` if all of them are mutually independent sums of products."""
    terms: list[MatmulTerm] = []
    epilogue_values: set[SSAValue] = set()
    for op in node.body.block.ops:
        uses_reduction = bool(epilogue_values) and not epilogue_values.isdisjoint(get_used_values(op))
        if isinstance(op, ReductionAxesOp):
            summand = match_accumulate(op.results[0], "sum")
            if uses_reduction or summand is None or not (factors := match_apply(summand, "mul")):
                return None
            assert isinstance(op, AccumulateOp)
            terms.append(MatmulTerm(op, *factors))
        if uses_reduction or isinstance(op, ReductionAxesOp):
            epilogue_values.update(op.results)
    return terms
