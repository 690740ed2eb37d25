"""Finds the iteration points of each node that lie past a dynamic size, and whose results are never used."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from gaia.dialects.elements import dtype_of
from gaia.dialects.index import ZERO, Access, BoundedType, Guard, Index, Variable, extent_of, linearize, make_variable
from gaia.dialects.index.solving import invert_index
from gaia.dialects.operation import AccessOp, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.matching import (
    match_accumulate,
    match_apply,
    match_constant,
    match_softmax_numerator,
    strip_rounding,
)
from gaia.dialects.program import get_host_functions

type DemandedRegion = frozenset[Guard]
"""Guards that hold wherever a value is used. With no guards, it may be used anywhere."""


def _intersect_guards(demands: Iterable[DemandedRegion]) -> DemandedRegion:
    return frozenset.intersection(*(list(demands) or [frozenset()]))


def _make_coordinates(tensor: SSAValue) -> list[Index]:
    return [make_variable(f"c{i}", extent) for i, extent in enumerate(fused.get_indexed_shape(tensor))]


class _NodeDemandAnalysis:
    def __init__(self, node: fused.FusedOp, size_arguments: dict[Variable, BlockArgument]) -> None:
        self.node = node
        self.size_arguments = size_arguments
        self.symbols: dict[SSAValue, Index] = {}
        self.axes = {variable: axis for axis in node.body.block.args for variable in self.get_variable(axis).variables}
        self.reduction_variables = {variable for variable, axis in self.axes.items() if axis in node.reduction_axes}
        self.demands: dict[SSAValue, DemandedRegion] = {}

    def get_variable(self, symbol: SSAValue) -> Index:
        if (size := fused.find_dynamic_size(symbol)) and size.type == symbol.type:
            return make_variable(f"size{size.index}", extent_of(size))
        return self.symbols.setdefault(symbol, make_variable(f"a{len(self.symbols)}", extent_of(symbol)))

    def get_access(self, op: AccessOp) -> Access:
        return op.substitute_symbols(self.get_variable)

    def filter_size_guards(self, guards: Iterable[Guard]) -> DemandedRegion:
        """Return the `guards` that compare axes of the node with dynamic sizes."""
        return frozenset(
            guard
            for guard in Access.of((), guards).guards
            if self.size_arguments.keys() & guard.variables
            and frozenset() < guard.variables - self.size_arguments.keys() <= self.axes.keys()
        )

    def get_condition_guards(self, value: SSAValue) -> DemandedRegion:
        """Return size guards that hold wherever the condition `value` is true."""
        if isinstance(value.owner, fused.HoldsOp):
            return self.filter_size_guards(self.get_access(value.owner).guards)
        return frozenset().union(*map(self.get_condition_guards, match_apply(value, "and")))

    def get_effect_demand(self, op: Operation, regions: dict[SSAValue, DemandedRegion]) -> DemandedRegion:
        if not isinstance(op, fused.StoreOp | fused.RequireOp):
            return _intersect_guards(
                self.get_effect_demand(inner, regions) for inner in op.regions[0].block.ops if has_effects(inner)
            )
        access = self.get_access(op)
        guards = []
        if isinstance(op, fused.StoreOp):
            point = dict(
                zip((coordinate.atom for coordinate in _make_coordinates(op.destination)), access.indices, strict=True)
            )
            guards = [
                guard.substitute(cast("dict[Variable, Index]", point)) for guard in regions.get(op.destination, ())
            ]
        return self.filter_size_guards([*access.guards, *guards])

    def propagate_demands(
        self, effects: dict[Operation, DemandedRegion]
    ) -> Iterator[tuple[fused.LoadOp, DemandedRegion]]:
        """Propagate the demands of `effects` backwards through the body. Yields each load with its demand."""
        for op in reversed(list(self.node.body.block.ops)):
            result_demands = [self.demands[result] for result in op.results if result in self.demands]
            demand = _intersect_guards([*result_demands, effects[op]] if op in effects else result_demands)
            if isinstance(op, fused.ReductionAxesOp):
                demand = frozenset(
                    guard
                    for guard in demand
                    if self.reduction_variables.isdisjoint(guard.variables) or self.is_scan_upper_bound(op, guard)
                )
            elif isinstance(op, fused.LoadOp):
                demand |= self.filter_size_guards(self.get_access(op).guards)
            yield from ((inner, demand) for inner in op.walk() if isinstance(inner, fused.LoadOp))
            select_operands = match_apply(op.results[0], "select") if op.results else ()
            for i, value in enumerate(get_used_values(op)):
                operand_demand = (
                    demand | self.get_condition_guards(select_operands[0]) if select_operands and i == 1 else demand
                )
                self.demands[value] = self.demands.get(value, operand_demand) & operand_demand

    def is_scan_upper_bound(self, op: fused.ReductionAxesOp, guard: Guard) -> bool:
        """Whether `op` is a scan and `guard` only drops its last elements."""
        terms = [(atom, slope) for atom, slope in guard.terms if self.reduction_variables & atom.variables]
        return (
            isinstance(op, fused.PrefixOp)
            and len(self.reduction_variables) == 1
            and all(atom in self.reduction_variables and slope < 0 for atom, slope in terms)
        )

    def compute_source_demand(self, load: fused.LoadOp, demand: DemandedRegion) -> DemandedRegion:
        """Return the `demand` of `load` in terms of the coordinates of its source tensor."""
        access = self.get_access(load)
        shape = fused.get_indexed_shape(load.source)
        coordinates = _make_coordinates(load.source)
        pairs = [
            *zip(access.indices, coordinates, strict=True),
            (linearize(access.indices, shape), linearize(coordinates, shape)),
        ]
        guards = []
        for index, coordinate in pairs:
            is_static = self.size_arguments.keys().isdisjoint(index.variables)
            point = (invert_index(index, coordinate) or [{}])[0] if is_static else {}
            for guard in (*demand, *access.guards):
                if (guard + index).variables <= self.size_arguments.keys():
                    guards.append(guard + index - coordinate)
                elif guard.variables - self.size_arguments.keys() <= point.keys():
                    guards.append(guard.substitute(point))
        return frozenset(
            guard
            for guard in Access.of((), guards).guards
            if self.size_arguments.keys() & guard.variables and guard.depth <= 2
        )

    def find_support_guards(self, value: SSAValue, constant: float) -> DemandedRegion:
        """Return guards such that `value` equals `constant` wherever one of them fails."""
        op = (value := strip_rounding(value)[0]).owner
        if (operands := match_apply(value, "select")) and match_constant(operands[2]) == constant:
            return self.get_condition_guards(operands[0])
        if isinstance(op, fused.LoadOp) and constant == 0:
            return self.filter_size_guards(self.get_access(op).guards)
        if (operands := match_apply(value, "mul")) and constant == 0:
            return _intersect_guards(self.find_support_guards(operand, 0) for operand in operands)
        if (operands := match_apply(value, "div", "coarse_div")) and constant == 0:
            summand = match_accumulate(strip_rounding(operands[1])[0], "sum")
            is_softmax = summand is operands[0] and match_softmax_numerator(operands[0])
            return self.find_support_guards(operands[0], 0) if is_softmax else frozenset()
        # Where the maximum makes a weight in the padding NaN, it makes the valid weights NaN too.
        if (scores := match_softmax_numerator(value)) and constant == 0:
            return self.find_support_guards(scores[0], -inf)
        return frozenset()

    def compute_valid_region(self, effects: dict[Operation, DemandedRegion]) -> list[Guard]:
        """Return guards such that the node may skip each point at which one of them fails."""
        node = self.node
        axes_of = node.compute_axis_dependences()
        varying = {value for value, axes in axes_of.items() if not axes.isdisjoint(node.reduction_axes)}
        demands = [demand for op, demand in effects.items() if not varying.isdisjoint(get_used_values(op))]
        for op in node.body.block.ops:
            if isinstance(op, fused.PrefixOp):
                guards = self.demands.get(op.state[0], ())
                demands.append(frozenset(guard for guard in guards if self.is_scan_upper_bound(op, guard)))
            elif isinstance(op, fused.ReductionAxesOp):
                identity = op.scalar_combiner.get_initial_value(dtype_of(op.state[0]))
                demands.append(self.find_support_guards(op.state[0], identity))
        parallel_guards = [
            guard
            for guard in _intersect_guards(effects.values())
            if self.reduction_variables.isdisjoint(guard.variables)
        ]
        # A reduction must keep its first point.
        origin = dict.fromkeys(self.reduction_variables, ZERO)
        reduction_guards = [
            guard
            for guard in _intersect_guards(demands)
            if self.reduction_variables & guard.variables and guard.substitute(origin).low >= 0
        ]
        return parallel_guards + reduction_guards

    def emit_valid_region(self, guards: list[Guard]) -> None:
        builder = NodeBuilder(self.node.location)
        builder.block = self.node.body.block
        values = {variable: builder.get_variable(axis) for variable, axis in self.axes.items()}
        for variable in sorted(self.size_arguments.keys() & set(Access.of((), guards).variables), key=repr):
            values[variable] = builder.clamp_index(
                builder.emit_load(self.size_arguments[variable], []), variable.extent
            )
        access = Access.of((), [guard.substitute(values) for guard in guards])
        builder.add_op(fused.WithinOp.of(*builder.get_symbols(access), access=access))


@dataclass(frozen=True)
class SkipPaddingPass(ModulePass):
    """Adds an `opnode.within` valid-region hint to each `opnode.fused` that has points whose results are unused.

    It works backwards from the guards of stores, checks, loads and selects that compare an axis with a dynamic size.
    Nodes in loops and branches, and programs with static shapes, are unchanged.
    """

    name = "skip-padding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_host_functions(op):
            size_arguments = {
                variable: argument
                for block in function.body.blocks
                for argument in block.args
                if isinstance(argument.type, BoundedType)
                for variable in make_variable(f"size{argument.index}", extent_of(argument)).variables
            }
            if size_arguments:
                _annotate_valid_regions(list(function.body.block.ops), size_arguments)


def _annotate_valid_regions(ops: list[Operation], size_arguments: dict[Variable, BlockArgument]) -> None:
    regions: dict[SSAValue, DemandedRegion] = {}
    for op in reversed(ops):
        is_analyzable = isinstance(op, fused.FusedOp) and not op.first_shift
        regions.update(dict.fromkeys(op.operands if is_analyzable else get_used_values(op), frozenset()))
        if isinstance(op, fused.FusedOp) and is_analyzable:
            analysis = _NodeDemandAnalysis(op, size_arguments)
            effects = {
                inner: analysis.get_effect_demand(inner, regions) for inner in op.body.block.ops if has_effects(inner)
            }
            for load, demand in analysis.propagate_demands(effects):
                region = analysis.compute_source_demand(load, demand) if regions.get(load.source, True) else frozenset()
                regions[load.source] = regions.get(load.source, region) & region
            if not op.has_op(fused.WithinOp) and (guards := analysis.compute_valid_region(effects)):
                analysis.emit_valid_region(guards)
