"""Interval analysis of integer tensors. An index that is provably in bounds needs no run-time check."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import I64, dtype_of, get_value_range, kind, shape_of, size_of
from gaia.dialects.operation import get_int
from gaia.dialects.rules import RuleTable


class Interval(NamedTuple):
    """A closed interval of integers."""

    low: int
    high: int


type IntervalRule = Callable[[Any, ValueRangeAnalysis], Interval | None]
"""Takes an op whose first result has an integer type. Returns bounds on its elements, or None if there are none."""

INTERVAL_RULES = RuleTable[IntervalRule]()

_MONOTONIC_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
    "fmax": max,
    "fmin": min,
}


def _compute_hull(*values: int) -> Interval:
    return Interval(min(values), max(values))


def get_type_interval(value: SSAValue) -> Interval:
    """Return the full range of the integer or bool type of `value`."""
    return Interval(*map(int, get_value_range(I64 if isinstance(value.type, IndexType) else dtype_of(value))))


def _is_integer(value: SSAValue) -> bool:
    return isinstance(value.type, IndexType) or kind(dtype_of(value)) in "biu"


class ValueRangeAnalysis:
    """Maps each integer value of a module to an interval. It must run before any op of the module is lowered."""

    def __init__(self, module: ModuleOp) -> None:
        self._intervals: dict[SSAValue, Interval] = {}
        for op in module.walk():
            if isinstance(op, scf.ForOp):
                self._intervals[op.body.block.args[0]] = _compute_hull(self[op.lb].low, self[op.ub].high - 1)
            elif (rule := INTERVAL_RULES.get_rule(op)) and _is_integer(op.results[0]) and (interval := rule(op, self)):
                # A result that might not fit its type would wrap around.
                limits = get_type_interval(op.results[0])
                if limits.low <= interval.low <= interval.high <= limits.high:
                    results = op.results if isinstance(op, tensorop.SplitOp) else op.results[:1]
                    self._intervals.update(dict.fromkeys(results, interval))

    def __getitem__(self, value: SSAValue) -> Interval:
        return self._intervals.get(value) or get_type_interval(value)


def is_arithmetic_progression(value: SSAValue) -> bool:
    """Whether the integer tensor `value` is a range plus a scalar, so that its elements are distinct."""
    match op := value.owner:
        case tensorop.ConstantOp() if op.kind.data == "range" and op.literal is not None:
            return 0 < abs(int(op.literal.array[1])) * size_of(value) <= get_type_interval(value).high
        case tensorop.ReshapeOp():
            return is_arithmetic_progression(op.input)
        case tensorop.ElementwiseOp() if op.operator.data == "cast" and _is_integer(source := op.operands[0]):
            return dtype_of(value).itemsize >= dtype_of(source).itemsize and is_arithmetic_progression(source)
        case tensorop.ElementwiseOp() if op.operator.data == "add":
            orders = (op.operands, op.operands[::-1])
            return any(size_of(offset) == 1 and is_arithmetic_progression(base) for offset, base in orders)
    return False


@INTERVAL_RULES.register(arith.ConstantOp)
def _infer_scalar_constant(op: arith.ConstantOp, ranges: ValueRangeAnalysis) -> Interval | None:
    return _compute_hull(op.value.value.data) if isinstance(op.value, IntegerAttr) else None


@INTERVAL_RULES.register(tensorop.ConstantOp)
def _infer_tensor_constant(op: tensorop.ConstantOp, ranges: ValueRangeAnalysis) -> Interval | None:
    if op.literal is None:
        return Interval(int(op.kind.data == "ones"), int(op.kind.data != "zeros"))
    values = op.literal.array
    if op.kind.data == "range":
        return _compute_hull(int(values[0]), int(values[0]) + (size_of(op.result) - 1) * int(values[1]))
    return Interval(int(values.min()), int(values.max())) if values.size else None


@INTERVAL_RULES.register(
    arith.IndexCastOp,
    tensorop.BroadcastOp,
    tensorop.ConcatOp,
    tensorop.ItemOp,
    tensorop.PadOp,
    tensorop.PlaceOp,
    tensorop.ReshapeOp,
    tensorop.RollOp,
    tensorop.SliceOp,
    tensorop.SplatOp,
    tensorop.SplitOp,
    tensorop.StridedOp,
    tensorop.TransposeOp,
    tensorop.UpdateOp,
)
def _infer_data_movement(op: Operation, ranges: ValueRangeAnalysis) -> Interval:
    return _compute_hull(*(bound for operand in op.operands for bound in ranges[operand]))


@INTERVAL_RULES.register(tensorop.GatherOp, tensorop.SortOp)
def _infer_selected_elements(op: tensorop.GatherOp | tensorop.SortOp, ranges: ValueRangeAnalysis) -> Interval:
    return ranges[op.input]


@INTERVAL_RULES.register(tensorop.WrapIndexOp)
def _infer_wrap_index(op: tensorop.WrapIndexOp, ranges: ValueRangeAnalysis) -> Interval:
    return Interval(0, get_int(op.size) - 1)


@INTERVAL_RULES.register(tensorop.ArgsortOp)
def _infer_argsort(op: tensorop.ArgsortOp, ranges: ValueRangeAnalysis) -> Interval:
    return Interval(0, shape_of(op.input)[op.normalized_axis] - 1)


@INTERVAL_RULES.register(tensorop.SearchSortedOp)
def _infer_search_sorted(op: tensorop.SearchSortedOp, ranges: ValueRangeAnalysis) -> Interval:
    return Interval(0, size_of(op.sorted))


@INTERVAL_RULES.register(opnode.NeighborOp)
def _infer_neighbor_indices(op: opnode.NeighborOp, ranges: ValueRangeAnalysis) -> Interval:
    """Radius and range searches pad their indices with -1."""
    return Interval(0 if op.kind == StringAttr("knn") else -1, shape_of(op.points)[0] - 1)


@INTERVAL_RULES.register(tensorop.ReductionOp, tensorop.ScanOp)
def _infer_reduction(op: tensorop.ReductionOp | tensorop.ScanOp, ranges: ValueRangeAnalysis) -> Interval | None:
    axes = [op.normalized_axis] if isinstance(op, tensorop.ScanOp) else op.reduced_axes
    element_count = prod(shape_of(op.input)[axis] for axis in axes)
    match op.combiner.data:
        case "argmax" | "argmin":
            return Interval(0, element_count - 1)
        case "sum":
            return _compute_hull(0, *(bound * element_count for bound in ranges[op.input]))
        case "max" | "min":
            return ranges[op.input]
    return None


@INTERVAL_RULES.register(tensorop.ElementwiseOp)
def _infer_elementwise(op: tensorop.ElementwiseOp, ranges: ValueRangeAnalysis) -> Interval | None:
    if not all(map(_is_integer, op.operands)):
        return None
    return _infer_operator_interval(op.operator.data, [ranges[operand] for operand in op.operands])


def _infer_operator_interval(name: str, operands: Sequence[Interval]) -> Interval | None:
    x, y = operands[0], operands[-1]
    function = operator.floordiv if name == "floordiv" and y.low > 0 else _MONOTONIC_OPERATORS.get(name)
    if name == "shr" and y.low >= 0 and y.high < 64:
        function = operator.rshift
    if function is not None:
        return _compute_hull(*(function(left, right) for left in x for right in y))
    match name:
        case "cast":
            return x
        case "neg":
            return Interval(-x.high, -x.low)
        case "abs":
            return Interval(0, max(-x.low, x.high))
        case "select":
            return _compute_hull(*operands[1], *operands[2])
        case "lt":
            return Interval(int(x.high < y.low), int(x.low < y.high))
        case "gt":
            return _infer_operator_interval("lt", [y, x])
        case "eq" if x.high < y.low or y.high < x.low:
            return Interval(0, 0)
        case "or" if x == y == Interval(0, 0):
            return x
        case "mod" if y.low >= 0:
            return _compute_hull(0, max(y.high - 1, 0))
        case "and" if max(x.low, y.low) >= 0:
            return Interval(0, min(operand.high for operand in (x, y) if operand.low >= 0))
    return None
