"""Finds the axes of a fused node that a dynamic dimension bounds."""

from collections.abc import Collection

from gaia.dialects.index import extent_of
from gaia.dialects.opnode import fused
from gaia.passes.analysis.accesses import Axis


def find_within_op(node: fused.FusedOp) -> fused.WithinOp | None:
    return next((op for op in node.body.block.ops if isinstance(op, fused.WithinOp)), None)


def find_dynamic_bound(node: fused.FusedOp, axes: Collection[Axis]) -> int | None:
    """Return the capacity of a dynamic dimension that bounds one of `axes`, or None if there is none."""
    symbols = dict(within.get_bindings()) if (within := find_within_op(node)) else {}
    for guard in within.access.data.guards if within else ():
        guard_symbols = [symbols[variable] for variable in sorted(guard.variables, key=repr)]
        if any(symbol in axes for symbol in guard_symbols):
            return next((extent_of(symbol) for symbol in guard_symbols if fused.find_dynamic_size(symbol)), None)
    return None
