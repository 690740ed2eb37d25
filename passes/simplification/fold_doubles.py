"""Removes f64 from f32 programs where that changes no result, for GPUs that may have no f64."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects import tensorop
from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import F32, F64, Array, dtype_of, get_real_dtype, kind, shape_of, size_of
from gaia.dialects.target import get_target
from gaia.passes.simplification.dce import EraseDeadPattern
from gaia.passes.sweeping import sweep

_MAX_FOLDED_ELEMENTS = 1 << 22
"""The size limit of a constant that is computed at compile time and stored in the program."""

_FOLDABLE = (
    tensorop.ConstantOp
    | tensorop.ElementwiseOp
    | tensorop.ReshapeOp
    | tensorop.BroadcastOp
    | tensorop.TransposeOp
    | tensorop.SliceOp
    | tensorop.ConcatOp
)


def _is_double(value: SSAValue) -> bool:
    return get_real_dtype(dtype_of(value)) == F64


def _is_foldable(op: Operation) -> bool:
    """An integer power is left to the device, which raises an error for a negative exponent."""
    if not isinstance(op, _FOLDABLE) or size_of(op.result) > _MAX_FOLDED_ELEMENTS:
        return False
    return not (
        isinstance(op, tensorop.ElementwiseOp) and op.operator.data == "pow" and kind(dtype_of(op.result)) == "i"
    )


def _evaluate_op(op: Operation, operands: list[Array]) -> Array:
    match op:
        case tensorop.ConstantOp():
            return op.evaluate()
        case tensorop.ElementwiseOp():
            return op.scalar_operator.evaluate(operands, op.declared_dtype)
        case tensorop.ReshapeOp():
            return operands[0].reshape(shape_of(op.result))
        case tensorop.TransposeOp():
            return operands[0].transpose(op.normalized_permutation)
        case tensorop.SliceOp():
            return operands[0][op.slices]
        case tensorop.ConcatOp():
            return np.concatenate(operands, op.normalized_axis)
    return operands[0]


@dataclass
class FoldConstantPattern(RewritePattern):
    constants: set[SSAValue] = field(default_factory=set)
    """The values visited so far that depend only on constants."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not (self.constants.issuperset(op.operands) and _is_foldable(op)):
            return
        if not _is_double(op.results[0]) and any(map(_is_double, op.operands)):
            literal = DenseAttr.of(self._evaluate(op))
            folded = tensorop.ConstantOp.of(to=op.result_types[0], kind="dense", literal=literal, location=op.location)
            rewriter.replace(op, folded)
            op = folded
        self.constants.add(op.results[0])

    @staticmethod
    def _evaluate(root: Operation) -> Array:
        arrays: dict[SSAValue, Array] = {}
        stack = [root]
        while stack:
            op = stack[-1]
            if missing := next((operand for operand in op.operands if operand not in arrays), None):
                assert isinstance(missing.owner, Operation)
                stack.append(missing.owner)
                continue
            (result,) = stack.pop().results
            array = np.asarray(_evaluate_op(op, [arrays[operand] for operand in op.operands]), dtype_of(result))
            arrays[result] = np.broadcast_to(array, shape_of(result))
        return arrays[root.results[0]]


class SkipWideningPattern(RewritePattern):
    """f64 holds every value of 32 bits or fewer, so a cast to f32 through it rounds once, as a direct cast does."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UnaryOp, rewriter: PatternRewriter) -> None:
        producer = op.input.owner
        if not (isinstance(producer, tensorop.UnaryOp) and op.operator.data == producer.operator.data == "cast"):
            return
        if dtype_of(op.input) == F64 and dtype_of(producer.input).itemsize <= 4 and dtype_of(op.result) == F32:
            cast = tensorop.UnaryOp.of(producer.input, to=op.result.type, operator="cast", location=op.location)
            rewriter.replace(op, cast)


@dataclass(frozen=True)
class FoldDoublesPass(ModulePass):
    """Computes f64 `tensorop` constants that only narrower values use, where the target may have no f64.

    `np.linspace(0, 1, n, dtype=np.float32)` is one. A cast to f32 through f64 becomes a direct cast too.
    """

    name = "fold-doubles"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if get_target(self.target).may_lack_double:
            with np.errstate(all="ignore"):
                sweep(op, FoldConstantPattern())
            sweep(op, SkipWideningPattern(), tensorop.UnaryOp)
            sweep(op, EraseDeadPattern(), backwards=True)
