"""A kernel during planning: an iteration space, and what its members load and store in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast

from xdsl.ir import SSAValue

from gaia.dialects.elements import Shape
from gaia.dialects.index import Access, Atom, Index, Mul, Variable, linearize
from gaia.dialects.index.solving import count_assignments
from gaia.passes.fusion import costs
from gaia.passes.fusion.member import FusionMember


@dataclass(eq=False)
class FusionRoot:
    """A member that runs once at each of its points, with the producers that are recomputed inside it."""

    member: FusionMember
    point: tuple[Index, ...]
    """The member's axes, in terms of the kernel's."""
    outputs: list[SSAValue]
    """The results that have other uses."""
    inlined_members: dict[FusionMember, None] = field(default_factory=dict)
    inputs: dict[SSAValue, None] = field(default_factory=dict)
    """The tensors that it loads, directly or in an inlined producer."""
    op_count: int = 0
    instruction_count: int = 0

    @property
    def inits(self) -> list[SSAValue]:
        results = self.member.node.results
        return [init for index, init in self.member.inits.items() if results[index] in self.outputs]


@dataclass(eq=False)
class PlannedAccess:
    """A load or a store, by its row-major address."""

    root: FusionRoot
    tensor: SSAValue
    address: Index


@lru_cache(maxsize=1024)
def compute_flat_address(indices: tuple[Index, ...], shape: Shape) -> Index:
    return linearize(indices, shape)


def _find_min_stride_atom(address: Index) -> Atom:
    """An axis that a dynamic size multiplies counts as having a large stride, whatever its own coefficient."""
    scaled = {variable for atom, _ in address.terms if isinstance(atom, Mul) for variable in atom.variables}
    return min(address.terms, key=lambda term: (not scaled.isdisjoint(term[0].variables), abs(term[1])))[0]


def get_axis_variables(axes: Iterable[Index]) -> list[Variable]:
    return [cast(Variable, axis.atom) for axis in axes if axis.terms]


class PlannedKernel:
    def __init__(self, root: FusionRoot) -> None:
        member = root.member
        self.roots = [root]
        self.parallel_axes = get_axis_variables(root.point[: member.parallel_count])
        self.reduction_axes = get_axis_variables(root.point[member.parallel_count :])
        self.loads: list[PlannedAccess] = []
        self.stores: list[PlannedAccess] = []
        self.guards: dict[Index, None] = {}
        self.index_values: dict[Index, None] = {}
        """The index expressions that are used as scalar values."""
        self.recompute_points: list[tuple[Index, ...]] = []
        """The points at which costly producers are recomputed."""

    @property
    def axes(self) -> list[Variable]:
        return self.parallel_axes + self.reduction_axes

    @property
    def iteration_count(self) -> int:
        return count_assignments(self.axes)

    @property
    def op_count(self) -> int:
        return sum(root.op_count for root in self.roots)

    @property
    def instruction_count(self) -> int:
        return sum(root.instruction_count for root in self.roots)

    @property
    def matmul_count(self) -> int:
        return sum(root.member.is_matmul for root in self.roots)

    @property
    def members(self) -> list[FusionMember]:
        """In program order."""
        members = {member: None for root in self.roots for member in (root.member, *root.inlined_members)}
        return sorted(members, key=lambda member: member.position)

    def has_reduction_op(self, op_class: type) -> bool:
        """Whether a root has a reduction or scan of the class `op_class`."""
        return any(isinstance(op, op_class) for root in self.roots for op in root.member.reduction_ops)

    def uses_all_axes(self, address: Index) -> bool:
        """Whether `address` depends on every axis."""
        return address.variables.issuperset(self.axes)

    def classify_contiguity(self, addresses: Iterable[Index]) -> set[bool]:
        """For each address that depends on every axis, whether its smallest stride is along a reduction axis."""
        atoms = (_find_min_stride_atom(address) for address in set(addresses) if self.uses_all_axes(address))
        return {not atom.variables.isdisjoint(self.reduction_axes) for atom in atoms}

    @property
    def rows_per_workgroup(self) -> int:
        """How many reductions a workgroup takes: more than one if adjacent elements belong to different ones."""
        is_column_reduction = self.classify_contiguity(access.address for access in self.loads + self.stores) == {False}
        return min(costs.COLUMNS_PER_WORKGROUP, count_assignments(self.parallel_axes)) if is_column_reduction else 1

    def iter_expressions(self) -> Iterator[Index]:
        yield from dict.fromkeys(access.address for access in self.loads + self.stores)
        yield from self.guards
        yield from self.index_values

    def substitute_variables(self, values: Mapping[Variable, Index]) -> None:
        """Replace variables wherever they are used. The caller sets the new axes."""
        for root in self.roots:
            root.point = substitute_indices(root.point, values)
        accesses = self.loads + self.stores
        addresses = substitute_indices([access.address for access in accesses], values)
        for access, address in zip(accesses, addresses, strict=True):
            access.address = address
        self.guards = {
            guard: None for old_guard in self.guards for guard in Access((), (old_guard,)).substitute(values).guards
        }
        self.index_values = dict.fromkeys(substitute_indices(list(self.index_values), values))
        self.recompute_points = [substitute_indices(point, values) for point in self.recompute_points]

    def merge_kernel(self, source: PlannedKernel, mapping: Mapping[Variable, Index]) -> None:
        """Absorb the kernel `source`, given an expression for each of its axes."""
        source.substitute_variables(mapping)
        self.roots = sorted(self.roots + source.roots, key=lambda root: root.member.position)
        self.loads += source.loads
        self.stores += source.stores
        self.guards |= source.guards
        self.index_values |= source.index_values
        self.recompute_points += source.recompute_points


def substitute_indices(indices: Sequence[Index], values: Mapping[Variable, Index]) -> tuple[Index, ...]:
    return Access(tuple(indices)).substitute(values).indices
