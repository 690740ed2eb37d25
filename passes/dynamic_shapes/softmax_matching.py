"""Matches the ops of a softmax along the last axis, so that one mask on its scores serves all, as attention needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import dtype_of, kind, shape_of
from gaia.passes.dynamic_shapes.trace_matching import TracedOp, TracedValue, get_traced_shape


@dataclass(frozen=True)
class SoftmaxMatcher:
    traced_ops: Mapping[TracedValue, TracedOp]

    def _match_operator(self, value: TracedValue, operator: str) -> Sequence[TracedValue]:
        """Return the operands of `operator` if it defines `value` and all types are floats; otherwise nothing."""
        traced = self.traced_ops[value]
        is_match = isinstance(traced.op, tensorop.ElementwiseOp) and traced.op.operator.data == operator
        return (
            traced.operands if is_match and all(kind(dtype_of(x[0])) == "f" for x in (value, *traced.operands)) else ()
        )

    def _is_last_axis_reduction(self, total: TracedValue, combiner: str, x: TracedValue) -> bool:
        """Whether `total` is `combiner(x, axis=-1, keepdims=True)`."""
        traced = self.traced_ops[total]
        last_axis = len(shape_of(x[0])) - 1
        while traced.op_class is tensorop.ReshapeOp:
            traced = self.traced_ops[traced.operands[0]]
        is_match = (
            isinstance(traced.op, tensorop.ReductionOp)
            and traced.op.reduced_axes == (last_axis,)
            and traced.operands[0] == x
        )
        return (
            is_match
            and traced.op.combiner.data == combiner
            and get_traced_shape(total) == (*get_traced_shape(x)[:-1], (1,) * len(x))
        )

    def is_max_subtracted(self, value: TracedValue) -> bool:
        """Whether `value` is `x - max(x)`. Its padding is then set to minus infinity."""
        operands = self._match_operator(value, "sub")
        return bool(operands) and self._is_last_axis_reduction(operands[1], "max", operands[0])

    def _is_numerator(self, value: TracedValue) -> bool:
        return any(map(self.is_max_subtracted, self._match_operator(value, "exp")))

    def has_zero_padding(self, value: TracedValue) -> bool:
        """Whether the padding of each row is 0, unless that row holds a NaN anyway."""
        traced = self.traced_ops[value]
        while traced.op_class in (tensorop.ReshapeOp, tensorop.BroadcastOp) or self._match_operator(value, "cast"):
            if get_traced_shape(value)[-1:] != get_traced_shape(traced.operands[0])[-1:]:
                return False
            value = traced.operands[0]
            traced = self.traced_ops[traced.operands[0]]
        if operands := self._match_operator(value, "div"):
            return self._is_numerator(operands[0]) and self._is_last_axis_reduction(operands[1], "sum", operands[0])
        return self._is_numerator(value) or (
            traced.op_class is opnode.SoftmaxOp and traced.op.normalized_axis == len(get_traced_shape(value)) - 1
        )
