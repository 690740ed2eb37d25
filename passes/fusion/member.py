"""What the fusion planner knows about one fused node of the program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import cast

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import Shape, dtype_of, kind
from gaia.dialects.index import ZERO, Access, Index, Variable, count_iterations, extent_of, linearize, make_variable
from gaia.dialects.index.solving import invert_index
from gaia.dialects.operation import AccessOp, get_int, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.fused import FusedOp, get_indexed_shape
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.fusion import costs

_VIEW_OPERATORS = {"select", "cast", "convert", "bitcast"}
"""Operators that a view may use."""


@dataclass(frozen=True)
class SliceSummary:
    """The size, cost and accesses of a backward slice of a body, for one iteration point."""

    op_count: int
    """Literals and stores are not counted."""
    instruction_count: int
    accesses: tuple[tuple[AccessOp, int], ...]
    """The ops with index expressions, each with its trip count."""
    is_data_movement: bool

    @cached_property
    def loads(self) -> list[tuple[fused.LoadOp, int]]:
        return [(op, trip_count) for op, trip_count in self.accesses if isinstance(op, fused.LoadOp)]


@dataclass(frozen=True)
class InvertedStore:
    """A store with its index map inverted: `inverse` maps the `coordinates` of an element to the storing point."""

    store: fused.StoreOp
    coordinates: tuple[Variable | None, ...]
    inverse: Access

    def get_source_point(self, indices: Sequence[Index]) -> Access:
        pairs = zip(self.coordinates, indices, strict=True)
        return self.inverse.substitute({coordinate: index for coordinate, index in pairs if coordinate})


class FusionMember:
    """A fused node. A slice mask is a backward slice, as a bit set of the node's axes and then its top-level ops."""

    def __init__(self, node: FusedOp, position: int = 0) -> None:
        self.node = node
        self.position = position
        self.arguments = node.body.block.args
        self.axes = tuple(make_variable(f"a{i}", extent_of(axis)) for i, axis in enumerate(self.arguments))
        self.parallel_count = get_int(node.parallel)
        self.iteration_count = count_iterations(self.arguments)
        self.reduction_size = count_iterations(self.arguments[self.parallel_count :])
        self.inits = node.inits_by_output if node.operands else {}
        self.ops = list(node.body.block.ops)
        self.reduction_ops = [op for op in self.ops if isinstance(op, fused.ReductionAxesOp)]
        self.stores: dict[SSAValue, list[fused.StoreOp]] = {output: [] for output in node.results}
        self.checks: list[Operation] = []
        self.slice_masks: dict[Operation, int] = {}
        self.output_slice_masks: dict[SSAValue, int] = dict.fromkeys(node.results, 0)
        self.check_slice_mask = 0
        self._summaries: dict[int, SliceSummary] = {}
        self._inverted_stores: dict[SSAValue, list[InvertedStore] | None] = {}
        self._compute_backward_slices()

    def _compute_backward_slices(self) -> None:
        value_masks: dict[SSAValue, int] = {axis: 1 << i for i, axis in enumerate(self.arguments)}
        for i, op in enumerate(self.ops, len(self.arguments)):
            slice_mask = 1 << i
            for value in get_used_values(op):
                slice_mask |= value_masks.get(value, 0)
            self.slice_masks[op] = slice_mask
            for result in op.results:
                value_masks[result] = slice_mask
            for inner in op.walk() if op.regions else (op,):
                if type(inner) is fused.StoreOp:
                    output = self.node.results[get_int(inner.output)]
                    self.stores[output].append(inner)
                    self.output_slice_masks[output] |= slice_mask
                elif type(inner) is fused.RequireOp and op not in self.checks[-1:]:
                    self.checks.append(op)
                    self.check_slice_mask |= slice_mask

    def iter_slice_ops(self, slice_mask: int) -> Iterator[Operation]:
        slice_mask >>= len(self.arguments)
        while slice_mask:
            lowest = slice_mask & -slice_mask
            yield self.ops[lowest.bit_length() - 1]
            slice_mask ^= lowest

    def summarize_slice(self, slice_mask: int) -> SliceSummary:
        if slice_mask not in self._summaries:
            self._summaries[slice_mask] = _summarize_ops([(op, 1) for op in self.iter_slice_ops(slice_mask)])
        return self._summaries[slice_mask]

    def get_backward_slice(self, outputs: Sequence[SSAValue]) -> int:
        """Return the slice mask for storing `outputs` and running the checks."""
        slice_mask = self.check_slice_mask
        for output in outputs:
            slice_mask |= self.output_slice_masks[output]
        return slice_mask

    @cached_property
    def summary(self) -> SliceSummary:
        return self.summarize_slice(self.get_backward_slice(self.node.results))

    @cached_property
    def is_matmul(self) -> bool:
        """False for a very small K: as a plain reduction, such a matmul fuses more freely."""
        return self.reduction_size > 2 * costs.MAX_UNROLLED_EXTENT and match_matmul(self.node) is not None

    def _get_direct_access(self, store: fused.StoreOp) -> Access | None:
        """Return the access of `store` in terms of `axes`, if it has no combiner and depends on them alone."""
        block = self.node.body.block
        if store.combiner or store.parent is not block or any(symbol.owner is not block for symbol in store.symbols):
            return None
        point = dict(zip(self.arguments, self.axes, strict=True))
        return bind_access(store, cast("dict[SSAValue, Index]", point))

    def invert_stores(self, output: SSAValue) -> list[InvertedStore] | None:
        """Return the inverse of each store to `output`, or None if any is not invertible."""
        if output not in self._inverted_stores:
            parallel_axes = self.axes[: self.parallel_count]
            inverses = []
            for store in self.stores[output]:
                access = self._get_direct_access(store)
                inverted = access and _invert_access(access, get_indexed_shape(output), parallel_axes)
                inverses.append(inverted and InvertedStore(store, *inverted))
            self._inverted_stores[output] = cast("list[InvertedStore]", inverses) if all(inverses) else None
        return self._inverted_stores[output]

    def is_stored_once(self, output: SSAValue) -> bool:
        """Whether one unguarded store, or one for each part of a complex number, sets the whole output."""
        accesses = [self._get_direct_access(store) for store in self.stores[output]]
        if self.node.results.index(output) in self.inits or not all(
            access and not access.guards for access in accesses
        ):
            return False
        if kind(dtype_of(output)) != "c":
            return len(accesses) == 1
        return [access and access.indices[-1] for access in accesses] == [ZERO, ZERO + 1]


def bind_access(op: AccessOp, values: dict[SSAValue, Index]) -> Access:
    """Return the indices and guards of `op`, with `values` substituted for its symbols."""
    return op.substitute_symbols(values.__getitem__)


def _summarize_ops(ops: list[tuple[Operation, int]]) -> SliceSummary:
    op_count = instruction_count = 0
    accesses: list[tuple[AccessOp, int]] = []
    is_data_movement = True
    for op, trip_count in ops:
        if type(op) is fused.LiteralOp:
            continue
        if type(op) is fused.PositionOp and fused.find_dynamic_size(op.input):
            continue
        op_count += type(op) is not fused.StoreOp
        if type(op) is fused.ApplyOp:
            instruction_count += op.scalar_operator.instruction_count * trip_count
            is_data_movement = is_data_movement and op.operator.data in _VIEW_OPERATORS
        elif isinstance(op, AccessOp):
            accesses.append((op, trip_count))
            instruction_count += trip_count * (not isinstance(op, fused.LoadOp | fused.StoreOp))
            is_data_movement = is_data_movement and not isinstance(op, fused.RequireOp)
        else:
            instruction_count = instruction_count + trip_count
            is_data_movement = False
            if isinstance(op, fused.LoopOp):
                ops += [(inner, trip_count * op.extent) for inner in op.body.block.ops]
    return SliceSummary(op_count, instruction_count, tuple(accesses), is_data_movement)


@lru_cache(maxsize=1024)
def _invert_access(
    access: Access, shape: Shape, axes: tuple[Index, ...]
) -> tuple[tuple[Variable | None, ...], Access] | None:
    coordinates = [make_variable(f"c{i}", extent) for i, extent in enumerate(shape)]
    used_axes = frozenset[Variable]().union(*(index.variables for index in access.indices))
    if not used_axes.issuperset(access.variables) or not used_axes.issubset(axis.atom for axis in axes):
        return None
    solutions = list(map(invert_index, access.indices, coordinates))
    if not all(solutions) or sum(len(index.variables) for index in access.indices) > len(used_axes):
        solutions = [invert_index(linearize(access.indices, shape), linearize(coordinates, shape))]
    point = {cast(Variable, axis.atom): ZERO for axis in axes}
    guards: list[Index] = []
    for solution in solutions:
        if solution is None:
            return None
        point.update(solution[0])
        guards += solution[1]
    guards += [guard.substitute(point) for guard in access.guards]
    inverse = Access.of([axis.substitute(point) for axis in axes], guards)
    return tuple(cast("Variable | None", coordinate.atom) for coordinate in coordinates), inverse
