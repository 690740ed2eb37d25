"""Matches the ops of several traces of one function with each other, backwards from their results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import get_ints, get_used_values
from gaia.passes.dynamic_shapes.padded_axes import TracedSize

type TracedValue = tuple[SSAValue, ...]
"""The corresponding SSA value in each trace."""

_ELIDABLE_OPS = (tensorop.SliceOp, tensorop.BroadcastOp, tensorop.ReshapeOp)
"""A trace omits these ops at the sizes where they are the identity."""


def get_traced_shape(traced_value: TracedValue) -> tuple[TracedSize, ...]:
    """Return the size of each axis of `traced_value` in each trace."""
    return tuple(zip(*map(shape_of, traced_value), strict=True))


@dataclass(frozen=True)
class TracedOp:
    """The op that defines `result` in each trace. `op_class` is None for a source: an argument or a constant."""

    result: TracedValue
    op_class: type[Operation] | None
    ops: Sequence[Any]
    """None for a trace in which the op is elided, or in which the value is an argument."""
    operands: Sequence[TracedValue]

    @property
    def op(self) -> Any:
        """The op of the first trace that has one."""
        return next((op for op in self.ops if op is not None), None)

    def make_error(self, cause: str) -> GaiaError:
        return GaiaError(cause, self.op.location) if self.op else GaiaError(cause)

    @property
    def is_uniform(self) -> bool:
        """Whether all traces have the same op, apart from its types."""
        return None not in self.ops and all(_is_equivalent_op(op, self.op) for op in self.ops)

    def get_ranges(self) -> list[list[range]]:
        """For each trace, the positions that a slice, an update or a piece of a split selects on each axis."""
        ranges = []
        for op, source, result in zip(self.ops, self.operands[0], self.result, strict=True):
            ranges.append(op.ranges if hasattr(op, "ranges") else list(map(range, shape_of(source))))
            if isinstance(op, tensorop.SplitOp) and isinstance(result, OpResult):
                sizes = get_ints(op.sizes)
                ranges[-1][op.normalized_axis] = range(sum(sizes[: result.index]), sum(sizes[: result.index + 1]))
        return ranges


def _is_equivalent_op(first: Operation, second: Operation) -> bool:
    regions = zip(first.regions, second.regions, strict=True)
    return first is second or (
        first.properties == second.properties and all(x.is_structurally_equivalent(y) for x, y in regions)
    )


def _match_defining_ops(traced_value: TracedValue) -> TracedOp:
    ops: list[Any] = [None if isinstance(value, BlockArgument) else value.owner for value in traced_value]
    op_classes = {type(op) for op in ops}
    if len({(len(shape_of(value)), dtype_of(value)) for value in traced_value}) == 1:
        if op_classes <= {type(None), tensorop.ConstantOp}:
            return TracedOp(traced_value, None, ops, ())
        pairs = zip(ops, traced_value, strict=True)
        if len(op_classes) == 1 and len({(len(op.operands), op.results.index(value)) for op, value in pairs}) == 1:
            traced = TracedOp(traced_value, type(ops[0]), ops, list(zip(*(op.operands for op in ops), strict=True)))
            if traced.op.regions and (traced.op.dialect_name() == "scf" or any(map(_has_captured_values, ops))):
                raise traced.make_error(f"{traced.op.name} cannot stand in a program with run-time sizes")
            return traced
        if elided_class := next((op_class for op_class in _ELIDABLE_OPS if op_class in op_classes), None):
            ops = [op if type(op) is elided_class else None for op in ops]
            return TracedOp(
                traced_value,
                elided_class,
                ops,
                [tuple(op.input if op else x for op, x in zip(ops, traced_value, strict=True))],
            )
    raise TracedOp(traced_value, None, ops, ()).make_error("the function runs other ops at other sizes")


def _has_captured_values(op: Operation) -> bool:
    return not set(get_used_values(op)) <= set(op.operands)


def collect_traced_ops(results: Iterable[TracedValue]) -> dict[TracedValue, TracedOp]:
    """Return the ops on which `results` depend, in topological order."""
    traced_ops: dict[TracedValue, TracedOp] = {}
    worklist: list[TracedValue | TracedOp] = [*reversed([*results])]
    while worklist:
        if isinstance(item := worklist.pop(), TracedOp):
            traced_ops[item.result] = item
        elif item not in traced_ops:
            traced = _match_defining_ops(item)
            worklist += [traced, *reversed(traced.operands)]
    return traced_ops
