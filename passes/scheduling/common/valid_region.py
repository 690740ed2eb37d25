"""Lets a schedule skip the padding past a dynamic size. It has no effect on a node without an `opnode.within`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping

from xdsl.ir import SSAValue

from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.index import Guard, Index, extent_of, make_variable
from gaia.dialects.index.solving import compute_interval
from gaia.dialects.opnode import fused
from gaia.passes.analysis.accesses import Axis
from gaia.passes.analysis.dynamic_bounds import find_within_op

AxisIndices = Mapping[Axis, Index]


class ValidRegion:
    """The iteration points of `node` whose results are used. `get_size` returns a dynamic size as a kernel's index."""

    def __init__(self, node: fused.FusedOp, builder: TileBuilder, get_size: Callable[[SSAValue], Index]) -> None:
        self.node = node
        self.builder = builder
        self.get_size = get_size
        self.within_op = find_within_op(node)

    def _iter_guards(self, point: AxisIndices, axes: Collection[Axis]) -> Iterator[Guard]:
        """Yields the guards that constrain `axes`, at `point`. One with a reduction axis constrains only such axes."""
        if self.within_op is None:
            return
        bindings = dict(self.within_op.get_bindings())
        reduction_axes = set[Axis](self.node.reduction_axes)
        for guard in self.within_op.access.data.guards:
            symbols = {variable: bindings[variable] for variable in sorted(guard.variables, key=repr)}
            used = set(symbols.values())
            if not ((reduction_axes & used) or used).isdisjoint(axes):
                yield guard.substitute(
                    {
                        variable: self._resolve_symbol(variable.name, symbol, point)
                        for variable, symbol in symbols.items()
                    }
                )

    def _resolve_symbol(self, name: str, symbol: SSAValue, point: AxisIndices) -> Index:
        if fused.find_dynamic_size(symbol):
            return self.get_size(symbol)
        return point.get(symbol) or make_variable(f"any_{name}", extent_of(symbol))

    def make_uniform_guards(self, point: AxisIndices, axes: Collection[Axis]) -> list[Guard]:
        """Returns guards that are uniform across the workgroup, and fail only if no point of the tile is valid."""
        symbols = self.builder.symbols
        guards = []
        for guard in self._iter_guards(point, axes):
            varying = {
                variable for variable in guard.variables if variable not in symbols or layout_of(symbols[variable]).axes
            }
            guards.append(-compute_interval(-guard, varying)[0])
        return guards

    def emit_if_valid(self, origin: AxisIndices, sizes: Mapping[Axis, int], emit_body: Callable[[], None]) -> None:
        """Calls `emit_body` under the condition that the tile or box of `sizes` at `origin` has a valid point."""
        point = {
            axis: start + make_variable(f"box{position}", sizes.get(axis, 1))
            for position, (axis, start) in enumerate(origin.items())
        }
        self.builder.emit_if(self.make_uniform_guards(point, point), (), lambda _: emit_body())

    def find_upper_bound(self, axis: Axis) -> Index | None:
        """Returns the index along `axis` from which no point is valid, or None if the guards give none."""
        index = make_variable("bounded_axis", extent_of(axis))
        for guard in self._iter_guards({axis: index}, [axis]):
            bound = guard + index + 1
            if bound.variables <= self.builder.symbols.keys() and bound.high <= extent_of(axis):
                return bound
        return None
