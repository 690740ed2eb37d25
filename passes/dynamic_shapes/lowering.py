"""Lowers traced ops to ops on padded tensors: the driver, and the helpers that the padding rules share."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import BlockArgument, OpResult, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import (
    DType,
    dtype_of,
    element_type,
    get_compute_dtype,
    kind,
    shape_of,
    size_of,
    tensor_type,
)
from gaia.dialects.program import get_host_function
from gaia.dialects.rules import RuleTable
from gaia.passes.analysis.value_ranges import Interval, ValueRangeAnalysis
from gaia.passes.dynamic_shapes.builder import PaddedProgramBuilder, PaddedTensor
from gaia.passes.dynamic_shapes.padded_axes import (
    PaddedAxis,
    compact_axis,
    is_dynamic_axis,
    is_dynamic_size,
    normalize_axis,
)
from gaia.passes.dynamic_shapes.softmax_matching import SoftmaxMatcher
from gaia.passes.dynamic_shapes.trace_matching import TracedOp, TracedValue, get_traced_shape

type PaddingRule = Callable[..., PaddedTensor | None]
"""Takes the `PaddingLowering`, a `TracedOp` and its padded operands. Returns the padded result, or None to decline."""


class PaddingLowering:
    """Emits `traced_ops` into `program`. `call_trace` is the trace of the current call."""

    def __init__(
        self, program: PaddedProgramBuilder, traced_ops: Mapping[TracedValue, TracedOp], call_trace: ModuleOp
    ) -> None:
        self.program = program
        self.traced_ops = traced_ops
        self.call_trace = call_trace
        self.softmax_matcher = SoftmaxMatcher(traced_ops)
        self.values: dict[TracedValue, PaddedTensor] = {}
        self.arguments: dict[TracedValue, SSAValue] = {}
        """The function arguments. One with a dynamic shape is flat."""

    def lower_ops(self, rules: RuleTable[PaddingRule]) -> None:
        for value, traced in self.traced_ops.items():
            self.program.location = (traced.op or get_host_function(self.call_trace)).location
            dynamic_sizes = [size for size in get_traced_shape(value) if is_dynamic_size(size)]
            if any(size[-1] > size[0] for size in dynamic_sizes):
                raise traced.make_error(f"a tensor shrinks as a size grows; got traced sizes = {dynamic_sizes}")
            if dynamic_sizes and 0 in map(size_of, value):
                raise traced.make_error(f"a tensor is empty; got traced sizes = {get_traced_shape(value)}")
            self.values[value] = result = self._lower_op(traced, rules)
            if list(map(compact_axis, result.axes)) != _get_compact_axes(value):
                traced_shape = get_traced_shape(value)
                raise traced.make_error(f"an axis is broadcast at some sizes only; got traced sizes = {traced_shape}")

    def _lower_op(self, traced: TracedOp, rules: RuleTable[PaddingRule]) -> PaddedTensor:
        if traced.op_class is None:
            return self._lower_source(traced)
        operands = [self.values[operand] for operand in traced.operands]
        result_axes = _get_compact_axes(traced.result)
        if not size_of(traced.result[0]):
            empty = self.program.emit_pure(tensorop.ConstantOp, to=traced.result[0].type, kind="zeros")
            return PaddedTensor(empty, tuple(result_axes))
        operand_axes = [axis for operand in operands for axis in operand.axes]
        if traced.is_uniform and not any(map(is_dynamic_axis, [*result_axes, *operand_axes])):
            return self.clone_at_capacity(traced, operands, result_axes)
        if (rule := rules.get_rule(traced.op)) and (result := rule(self, traced, *operands)):
            return result
        return self.clone_batched(traced, operands, batch_axes=())

    def _lower_source(self, traced: TracedOp) -> PaddedTensor:
        """Lower an argument or a constant. A constant that differs between the traces becomes an argument."""
        program = self.program
        capacity_value = traced.result[0]
        call_value = traced.result[-1]
        sizes = get_traced_shape(traced.result)
        dtype = dtype_of(call_value)
        constant_kinds = {op and op.kind.data for op in traced.ops}
        axes = tuple(map(program.make_axis, sizes))
        if traced.is_uniform:
            depends_on_index = constant_kinds & {"range", "eye"}
            return self.clone_at_capacity(traced, [], _get_compact_axes(traced.result) if depends_on_index else axes)
        if constant_kinds == {"full"} and kind(dtype) != "c":
            compute_dtype = get_compute_dtype(dtype)
            fill_value = traced.ops[-1].literal.array.astype(compute_dtype)[()]
            scalar = program.add_argument(element_type(compute_dtype), fill_value)
            value = self.emit_cast(program.emit_pure(tensorop.SplatOp, scalar), dtype)
            return PaddedTensor(program.emit_pure(tensorop.BroadcastOp, value, to=capacity_value.type), axes)
        source = call_value.index if isinstance(call_value, BlockArgument) else _evaluate_constant(traced)
        if len({isinstance(value.type, TensorType) for value in traced.result}) > 1:
            raise traced.make_error("the function runs other ops at other sizes")
        is_partial = any(map(is_dynamic_size, sizes))
        argument_type = tensor_type([size_of(capacity_value)], dtype) if is_partial else capacity_value.type
        self.arguments[traced.result] = argument = program.add_argument(argument_type, source, is_partial)
        return program.emit_unpack(argument, axes) if is_partial else PaddedTensor(argument, axes)

    @cached_property
    def _value_ranges(self) -> ValueRangeAnalysis:
        return ValueRangeAnalysis(self.call_trace)

    def get_value_range(self, indices: TracedValue) -> Interval:
        """Return bounds on the elements of `indices` in the current call."""
        return self._value_ranges[indices[-1]]

    def clone_at_capacity(
        self, traced: TracedOp, operands: Sequence[PaddedTensor], axes: Sequence[PaddedAxis]
    ) -> PaddedTensor:
        """Emit the op of the capacity trace on `operands`. Its result has the padding layout `axes`."""
        if not traced.is_uniform:
            raise traced.make_error(f"the properties of {traced.op.name} depend on a size")
        op = traced.op
        result = traced.result[0]
        assert isinstance(result, OpResult)
        clone = type(op).create(
            operands=[operand.value for operand in operands],
            result_types=op.result_types,
            properties=dict(op.properties),
            regions=[region.clone() for region in op.regions],
        )
        return PaddedTensor(self.program.add_op(clone).results[result.index], tuple(axes))

    def clone_batched(
        self,
        traced: TracedOp,
        operands: Sequence[PaddedTensor],
        batch_axes: Container[int],
        batched_operands: Sequence[int] = (0,),
    ) -> PaddedTensor:
        """Emit an op that is independent along `batch_axes`, which are the only axes that may be dynamic.

        `batched_operands` index the operands that have those axes. The result takes its padding from the first.
        """
        x = operands[batched_operands[0]]
        result_axes = _get_compact_axes(traced.result)
        core_axes = [axis for axes in (x.axes, result_axes) for i, axis in enumerate(axes) if i not in batch_axes]
        core_axes += [axis for i, operand in enumerate(operands) if i not in batched_operands for axis in operand.axes]
        if any(map(is_dynamic_axis, core_axes)):
            raise traced.make_error(f"{traced.op.name} cannot work along an axis of run-time size")
        axes = [x.axes[i] if i in batch_axes else axis for i, axis in enumerate(result_axes)]
        return self.clone_at_capacity(traced, operands, axes)

    def emit_cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return self.program.emit_pure(tensorop.UnaryOp, value, to=tensor_type(shape_of(value), dtype), operator="cast")

    def align_for_broadcast(self, x: PaddedTensor, axes: Sequence[PaddedAxis]) -> PaddedTensor:
        """Give `x` the padding layout of the trailing `axes`, except on its axes of size 1."""
        return self.program.convert_layout(x, [axis and axes[i] for i, axis in enumerate(x.axes, -len(x.axes))])

    def mask_with_zeros(self, value: TracedValue, summed_axes: Sequence[int]) -> PaddedTensor:
        """Return `value` with zeros in its padding along `summed_axes`. Softmax weights have them already."""
        x = self.values[value]
        last_axis = len(x.axes) - 1
        axes = [i for i in summed_axes if not (i == last_axis and self.softmax_matcher.has_zero_padding(value))]
        return self.program.mask_padding(x, axes)


def _get_compact_axes(value: TracedValue) -> list[PaddedAxis]:
    """Return the axes of `value` with all padding at their ends."""
    return [normalize_axis([size]) for size in get_traced_shape(value)]


def _evaluate_constant(traced: TracedOp) -> Any:
    """Return the array that a size-dependent constant has in the current call."""
    op = traced.ops[-1]
    shape = shape_of(traced.result[-1])
    dtype = dtype_of(traced.result[-1])
    if op.kind.data in ("dense", "full"):
        return np.array(np.broadcast_to(op.literal.array, shape), order="C")
    if op.kind.data == "range" and kind(dtype) in "iu":
        return op.literal.array[0] + np.arange(shape[0]).astype(dtype) * op.literal.array[1]
    raise traced.make_error(f"the elements of this {op.kind.data} depend on a size")
