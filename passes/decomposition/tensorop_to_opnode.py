"""The `tensorop-to-opnode` pass, and the rules that need its analyses or select a named op."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import HALF_DTYPES, dtype_of, kind, shape_of, size_of
from gaia.dialects.errors import NEGATIVE_POWER_MESSAGE
from gaia.dialects.operation import get_int
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target, get_target
from gaia.dialects.tensorop.constants import get_splat_value
from gaia.dialects.tensorop.indexing import get_bounds_message
from gaia.passes.analysis.value_ranges import ValueRangeAnalysis
from gaia.passes.decomposition import (  # noqa: F401 (importing a module registers its rules)
    binary_search,
    indexing,
    matmul,
    partial_sorts,
    reductions,
    region_ops,
    sorting,
    views,
)
from gaia.passes.decomposition.emitter import (
    DECOMPOSITION_RULES,
    DecompositionEmitter,
    Point,
    get_op_label,
    load_broadcast,
    register_decomposition,
)
from gaia.passes.decomposition.expand_classes import IN_RANGE, NO_NEGATIVE_ZEROS, get_indexed_axis_size
from gaia.passes.simplification.dce import is_dead
from gaia.passes.sweeping import sweep

MAX_EXPANDED_FLOAT_EXPONENT = 4
"""Up to this exponent, repeated multiplication has no more rounding error than a device's `pow`."""


@dataclass(frozen=True)
class TensorOpToOpNodePass(ModulePass):
    """Takes `tensorop` ops, and leaves named `opnode` ops where one fits and `opnode.fused` nodes elsewhere.

    Dense and empty constants, `tensorop.item` and control flow stay in the host function. With `deterministic`, a
    float scatter adds in a fixed order. The target selects the sorting algorithm.
    """

    name = "tensorop-to-opnode"

    deterministic: bool = False
    target: str = "sm_90a"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        value_ranges = ValueRangeAnalysis(op)
        top_k_ranges: dict[Operation, range | None] = {
            sort: partial_sorts.find_top_k_range(sort, value_ranges)
            for sort in op.walk()
            if isinstance(sort, tensorop.ArgsortOp | tensorop.SortOp)
        }
        pattern = LowerTensorOpPattern(value_ranges, top_k_ranges, self.deterministic, get_target(self.target))
        # In reverse order, each rule still sees the `tensorop` producers of its operands.
        sweep(op, pattern, backwards=True)


@dataclass(kw_only=True)
class TensorOpEmitter(DecompositionEmitter):
    """Also holds the results of the analyses that run before the first op is replaced."""

    value_ranges: ValueRangeAnalysis
    top_k_range: range | None
    """For a sort, the prefix or suffix of its result that is used, if that is short."""

    def make_index_operand(
        self, op: tensorop.GatherOp | tensorop.ScatterOp | tensorop.WrapIndexOp, axis_size: int
    ) -> indexing.IndexOperand:
        message = get_bounds_message(op, axis_size)
        return indexing.IndexOperand(op.indices, axis_size, self.value_ranges[op.indices], message)


@dataclass
class LowerTensorOpPattern(RewritePattern):
    value_ranges: ValueRangeAnalysis
    top_k_ranges: Mapping[Operation, range | None]
    deterministic: bool
    target: Target

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, opnode.GatherDequantOp | opnode.ScatterAccumOp):
            interval = self.value_ranges[op.indices]
            if interval.low >= 0 and interval.high < get_indexed_axis_size(op):
                op.attributes[IN_RANGE] = UnitAttr()
        if isinstance(op, opnode.NamedOp) or not (rule := DECOMPOSITION_RULES.get_rule(op)):
            return
        if is_dead(op):
            rewriter.erase(op)
        elif not _is_host_constant(op):
            emitter = TensorOpEmitter(
                op,
                get_op_label(op),
                self.target,
                self.deterministic,
                value_ranges=self.value_ranges,
                top_k_range=self.top_k_ranges.get(op),
            )
            emitter.replace_op(rewriter, rule)


def _is_host_constant(op: Operation) -> bool:
    if not isinstance(op, tensorop.ConstantOp):
        return False
    return (op.kind.data == "dense" and size_of(op.result) > 1) or (op.kind.data == "zeros" and not size_of(op.result))


@register_decomposition(tensorop.ElementwiseOp)
def _lower_elementwise(emitter: TensorOpEmitter, op: tensorop.ElementwiseOp) -> SSAValue:
    operator = op.operator.data
    result_type = op.result.type
    if operator == "pow" and (power := _lower_power(emitter, op)) is not None:
        return power
    if operator in ("mul", "add") and kind(dtype_of(result_type)) == "f":
        for x, other in (op.operands, op.operands[::-1]):
            alpha = get_splat_value(other)
            # A float attribute preserves neither the sign of a zero nor the payload of a NaN.
            if alpha is not None and 0 < abs(float(alpha)) < np.inf and x.type == result_type:
                operator = "scale" if operator == "mul" else "bias"
                return emitter.emit_op(opnode.ElementwiseOp, x, to=result_type, operator=operator, alpha=float(alpha))
    return emitter.emit_op(opnode.ElementwiseOp, *op.operands, to=result_type, operator=operator)


def _lower_power(emitter: TensorOpEmitter, op: tensorop.ElementwiseOp) -> SSAValue | None:
    """Expand a constant exponent, or check an integer exponent that may be negative. Return None in other cases."""
    base, exponent = op.operands
    constant = get_splat_value(exponent)
    dtype_kind = kind(dtype_of(op.result))
    expanded_exponents = range(1, 1 << 64 if dtype_kind in "iu" else MAX_EXPANDED_FLOAT_EXPONENT + 1)
    if constant is not None and base.type == op.result.type and constant.item() in expanded_exponents:
        return _emit_power_by_squaring(emitter, base, int(constant.real))
    if dtype_kind != "i" or emitter.value_ranges[exponent].low >= 0:
        return None

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        x, y = (load_broadcast(builder, operand, point) for operand in op.operands)
        builder.emit_require(y >= 0, NEGATIVE_POWER_MESSAGE)
        return x.apply("pow", y)

    return emitter.emit_result(emit_element)


def _emit_power_by_squaring(emitter: DecompositionEmitter, base: SSAValue, exponent: int) -> SSAValue:
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = emitter.emit_op(opnode.ElementwiseOp, result, result, operator="mul")
        if bit == "1":
            result = emitter.emit_op(opnode.ElementwiseOp, result, base, operator="mul")
    return result


@register_decomposition(tensorop.GatherOp)
def _lower_gather(emitter: TensorOpEmitter, op: tensorop.GatherOp) -> SSAValue:
    axis = op.normalized_axis
    indices = emitter.make_index_operand(op, shape_of(op.input)[axis])
    return emitter.emit_result(
        lambda builder, point: builder.emit_load(op.input, indices.compute_source_point(builder, point, axis))
    )


@register_decomposition(tensorop.ScatterOp)
def _lower_scatter(emitter: TensorOpEmitter, op: tensorop.ScatterOp) -> SSAValue:
    indices = emitter.make_index_operand(op, shape_of(op.base)[op.normalized_axis])
    return indexing.emit_scatter(emitter, op.mode.data, op.base, indices, op.updates, op.normalized_axis)


@register_decomposition(tensorop.WrapIndexOp)
def _lower_wrap_index(emitter: TensorOpEmitter, op: tensorop.WrapIndexOp) -> SSAValue:
    indices = emitter.make_index_operand(op, get_int(op.size))
    return emitter.emit_result(lambda builder, point: builder.emit_index(indices.load_checked(builder, point)))


@register_decomposition(tensorop.ArgsortOp, tensorop.SortOp)
def _lower_sort(emitter: TensorOpEmitter, op: tensorop.ArgsortOp | tensorop.SortOp) -> SSAValue:
    if emitter.top_k_range:
        return partial_sorts.emit_partial_sort(emitter, op, emitter.top_k_range)
    if isinstance(op, tensorop.ArgsortOp):
        return sorting.decompose_argsort(emitter, op)
    return sorting.decompose_sort(emitter, op)


def _may_be_negative_zero(value: SSAValue) -> bool:
    op = value.owner
    if not isinstance(op, tensorop.ElementwiseOp) or kind(dtype_of(value)) != "f":
        return kind(dtype_of(value)) in "fc"
    is_square = op.operator.data == "mul" and op.operands[0] is op.operands[1]
    return not (is_square or op.operator.data in ("exp", "exp2", "abs", "sigmoid"))


@register_decomposition(tensorop.ReductionOp)
def _lower_reduction(emitter: DecompositionEmitter, op: tensorop.ReductionOp) -> SSAValue:
    combiner = op.combiner.data
    axes = op.reduced_axes
    signed_zeros = _may_be_negative_zero(op.input)
    if combiner not in opnode.ReduceOp.KINDS or len(axes) != 1 or dtype_of(op.input) != dtype_of(op.result):
        return reductions.emit_reduction(emitter, combiner, op.input, axes, signed_zeros)
    reduction = emitter.add_op(opnode.ReduceOp.of(op.input, kind=combiner, axis=axes[0]))
    if combiner != "max" and not signed_zeros:
        reduction.attributes[NO_NEGATIVE_ZEROS] = UnitAttr()
    return reduction.result


@register_decomposition(tensorop.MatMulOp, tensorop.BatchMatMulOp, tensorop.DotOp)
def _lower_matmul(emitter: DecompositionEmitter, op: Operation) -> SSAValue:
    lhs, rhs = op.operands
    ranks = len(shape_of(lhs)), len(shape_of(rhs))
    if ranks == (2, 1):
        return emitter.emit_op(opnode.GemvOp, lhs, rhs)
    if ranks != (2, 2):
        return matmul.emit_matmul(emitter, lhs, rhs)
    use_tensor_cores = dtype_of(lhs) in HALF_DTYPES or None
    if isinstance(producer := rhs.owner, tensorop.TransposeOp) and producer.normalized_permutation == (1, 0):
        return emitter.emit_op(opnode.MatMulOp, lhs, producer.input, trans_b=True, tc=use_tensor_cores)
    return emitter.emit_op(opnode.MatMulOp, lhs, rhs, tc=use_tensor_cores)


@register_decomposition(tensorop.ConvOp)
def _lower_convolution(emitter: DecompositionEmitter, op: tensorop.ConvOp) -> SSAValue:
    before, after = zip(*op.padding_pairs, strict=True)
    strides = op.stride_per_axis
    if (op.dilation_per_axis, op.group_count, before) != ((1, 1), 1, after) or kind(dtype_of(op.result)) == "b":
        return matmul.emit_convolution(emitter, before, strides, op.dilation_per_axis, op.group_count)
    window = {"stride_h": strides[0], "stride_w": strides[1], "pad_h": before[0], "pad_w": before[1]}
    return emitter.emit_op(opnode.Conv2dOp, op.input, op.weight, to=op.result.type, **window)


@register_decomposition(tensorop.BroadcastOp)
def _lower_broadcast(emitter: DecompositionEmitter, op: tensorop.BroadcastOp) -> SSAValue:
    return emitter.emit_op(opnode.BroadcastOp, op.input, shape=shape_of(op.result))


@register_decomposition(tensorop.TransposeOp)
def _lower_transpose(emitter: DecompositionEmitter, op: tensorop.TransposeOp) -> SSAValue:
    return emitter.emit_op(opnode.TransposeOp, op.input, permutation=op.normalized_permutation)


@register_decomposition(tensorop.SliceOp)
def _lower_slice(emitter: DecompositionEmitter, op: tensorop.SliceOp) -> SSAValue:
    shape = shape_of(op.result)
    if len(shape) == 1 and op.ranges[0].step == 1:
        return emitter.emit_op(opnode.SliceOp, op.input, offset=op.ranges[0].start, len=shape[0])
    return views.emit_view(emitter, op.input, partial(views.map_slice_indices, op))
