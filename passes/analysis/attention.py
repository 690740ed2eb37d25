"""Matches fused nodes that compute attention. Their reduction axis runs over the keys:

dot = loop over the head dimension, of q * k
weight = exp(score(dot) - max of score(dot))
weighted = sum of (weight, scaled by values that do not depend on the key) * v
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant
from gaia.dialects.elements import DType, dtype_of, kind
from gaia.dialects.index import extent_of
from gaia.dialects.operation import get_terminator, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.dialects.opnode.matching import (
    match_accumulate,
    match_apply,
    match_constant,
    match_softmax_numerator,
    strip_rounding,
)
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, compute_backward_slice
from gaia.passes.analysis.strided_views import TMA_ALIGNMENT_BYTES, StridedView, ViewDimension

ScaleFactor = tuple[str, SSAValue]
"""One scaling of a softmax weight: `mul` or `div` by a value, or replacement by 0 `if` or `unless` it is true."""


@dataclass(frozen=True)
class AttentionProblem:
    accesses: AccessAnalysis
    batch_axes: tuple[Axis, ...]
    """The axes over which k and v are broadcast, as in grouped-query attention, come last."""
    query_axis: Axis
    key_axis: Axis
    head_axis: Axis
    """The induction variable of the dot product's loop."""
    value_axis: Axis
    operands: tuple[SSAValue, SSAValue, SSAValue]
    """q, k and v."""
    dot: SSAValue
    score: SSAValue
    maximum: SSAValue
    weight_sum: SSAValue | None
    """The softmax denominator."""
    scale_factors: tuple[ScaleFactor, ...]
    weight_dtype: DType | None
    """The type that the scaled weights are rounded to."""
    weighted_sum: SSAValue

    @staticmethod
    def match_node(accesses: AccessAnalysis) -> AttentionProblem | None:
        node = accesses.node
        axes = accesses.axes_of
        results = [op.results[0] for op in node.body.block.ops if isinstance(op, fused.ReductionAxesOp)]
        if len(node.reduction_axes) != 1 or len(results) not in (2, 3):
            return None
        (key,) = node.reduction_axes
        maximum = results[0]
        if any(has_effects(op) and _depends_on_axis(accesses, get_used_values(op), key) for op in node.body.block.ops):
            return None
        if (score := match_accumulate(maximum, "max")) is None or not (dot := _match_dot_product(accesses, score, key)):
            return None
        terms = {result: match_accumulate(result, "sum") for result in results[1:]}
        weight_sum = next(
            (result for result, term in terms.items() if term and match_softmax_numerator(term) == (score, maximum)),
            None,
        )
        value_axes = [axis for axis in node.parallel_axes if axis not in axes[score]]
        others = [(result, term) for result, term in terms.items() if result is not weight_sum]
        if len(others) != 1 or len(value_axes) != 1:
            return None
        (weighted, term) = others[0]
        (loop, q, k) = dot
        if not (term and (pair := match_apply(term, "mul"))):
            return None
        weight, v = pair[::-1] if value_axes[0] in axes[pair[0]] else pair
        weight, weight_dtype = strip_rounding(weight)
        factors = _match_scale_factors(accesses, weight, key, score, maximum)
        query_axes = [axis for axis in node.parallel_axes if axis in axes[q] - axes[k] - axes[v]]
        is_v_independent = not any(
            isinstance(op, fused.ReductionAxesOp) or op is loop for op in compute_backward_slice([v])
        )
        if (
            factors is None
            or value_axes[0] in axes[weight]
            or not (query_axes and is_v_independent and {key, value_axes[0]} <= axes[v])
        ):
            return None
        query = max(reversed(query_axes), key=extent_of)
        batch = [axis for axis in node.parallel_axes if axis not in (query, *value_axes)]
        batch.sort(key=lambda axis: axis in query_axes)
        return AttentionProblem(
            accesses=accesses,
            batch_axes=tuple(batch),
            query_axis=query,
            key_axis=key,
            head_axis=loop.body.block.args[0],
            value_axis=value_axes[0],
            operands=(q, k, v),
            dot=loop.results[0],
            score=score,
            maximum=maximum,
            weight_sum=weight_sum,
            scale_factors=factors,
            weight_dtype=weight_dtype,
            weighted_sum=weighted,
        )

    @property
    def operand_axes(self) -> list[tuple[Axis, Axis]]:
        """The row and column axes of the tiles of q, k and v."""
        return [(self.query_axis, self.head_axis), (self.key_axis, self.head_axis), (self.key_axis, self.value_axis)]

    def apply_scale_factors(
        self, scale: Scalar, get_scalar: Callable[[SSAValue], Scalar], divide: str = "div"
    ) -> Scalar:
        """Return `scale` with `scale_factors` applied. `divide` names the division operator to use."""
        for operator, value in self.scale_factors:
            other = get_scalar(value)
            if operator in ("mul", "div"):
                scale = scale.apply(divide if operator == "div" else operator, other)
            else:
                scale = other.select(0, scale) if operator == "if" else other.select(scale, 0)
        return scale

    def find_operand_view(self, operand: int) -> StridedView | None:
        """Return `operands[operand]` as a strided view with contiguous, TMA-aligned rows, if it is one."""
        accesses = self.accesses
        (row_axis, column_axis) = self.operand_axes[operand]
        load = next((access for access in accesses.memory_accesses if access.op is self.operands[operand].owner), None)
        if load is None or load.access.guards or kind(dtype_of(load.tensor)) != "f":
            return None
        axes = {accesses.get_variable(axis).atom: axis for axis in (*self.batch_axes, row_axis, column_axis)}
        if any(atom not in axes or stride < 1 for atom, stride in load.address.terms):
            return None
        strides = {axes[atom]: stride for atom, stride in load.address.terms}
        offsets = [load.address.offset, *(stride for axis, stride in strides.items() if axis is not column_axis)]
        is_misaligned = any(offset * load.itemsize % TMA_ALIGNMENT_BYTES for offset in offsets)
        if row_axis not in strides or strides.get(column_axis) != 1 or is_misaligned:
            return None
        dimensions: list[ViewDimension] = []
        for axis in sorted(strides, key=strides.__getitem__):
            inner = dimensions[0] if dimensions else None
            extent = extent_of(axis)
            if (
                inner
                and not {row_axis, column_axis} & {axis, *inner.coefficients}
                and strides[axis] == inner.size * inner.stride
            ):
                dimensions[0] = ViewDimension(
                    {**inner.coefficients, axis: inner.size}, 0, inner.size * extent, inner.stride
                )
            else:
                dimensions.insert(0, ViewDimension({axis: 1}, 0, extent, strides[axis]))
        return StridedView(load.tensor, load.address.offset, tuple(dimensions), column_axis)


def _depends_on_axis(accesses: AccessAnalysis, values: Iterable[SSAValue], axis: Axis) -> bool:
    return any(axis in accesses.axes_of.get(value, ()) for value in values)


def _match_dot_product(
    accesses: AccessAnalysis, score: SSAValue, key: Axis
) -> tuple[fused.LoopOp, SSAValue, SSAValue] | None:
    """Return the only loop on which `score` depends, with its q and k, if that loop is a dot product."""
    loops = [op for op in compute_backward_slice([score]) if isinstance(op, fused.LoopOp)]
    if len(loops) != 1 or len(loops[0].initial) != 1 or has_effects(loop := loops[0]):
        return None
    (counter, state) = loop.body.block.args
    fma_operands = match_apply(get_terminator(loop.body.block).operands[0], "fma")
    if get_constant(loop.initial[0]) != 0 or fma_operands[2:] != (state,) or not state.has_one_use():
        return None
    q, k = sorted(fma_operands[:2], key=lambda factor: key in accesses.axes_of[factor])
    is_match = (
        key not in accesses.axes_of[q] and counter in accesses.axes_of[q] and {key, counter} <= accesses.axes_of[k]
    )
    return (loop, q, k) if is_match else None


def _match_scale_factors(
    accesses: AccessAnalysis, value: SSAValue, key: Axis, score: SSAValue, maximum: SSAValue
) -> tuple[ScaleFactor, ...] | None:
    """Return the factors that turn a softmax weight into `value`.

    None may depend on `key`, so that they can be applied after the sum over the keys.
    """
    factors: list[ScaleFactor] = []
    while match_softmax_numerator(value) != (score, maximum):
        if operands := match_apply(value, "mul"):
            other, value = sorted(operands, key=lambda operand: key in accesses.axes_of[operand])
            factors.append(("mul", other))
        elif operands := match_apply(value, "div", "coarse_div"):
            value = operands[0]
            factors.append(("div", operands[1]))
        elif (operands := match_apply(value, "select")) and 0 in (
            constants := [match_constant(operand) for operand in operands[1:]]
        ):
            value = operands[2 - constants.index(0)]
            factors.append((("if", "unless")[constants.index(0)], operands[0]))
        else:
            return None
    return None if _depends_on_axis(accesses, [value for _, value in factors], key) else tuple(factors[::-1])
