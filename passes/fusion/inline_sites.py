"""Finds the points at which an inlined producer would be evaluated, and whether inlining it there is legal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import Operation, SSAValue

from gaia.dialects.index import Access, Index, extent_of, linearize, make_variable
from gaia.dialects.index.solving import count_assignments, get_mixed_radix_terms, is_contiguous
from gaia.dialects.opnode import fused
from gaia.passes.fusion import costs
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.planned_kernel import PlannedKernel

_DATA_PREFIX = "p"
"""Starts the name of a variable that stands for a data-dependent index."""

_COUNTER_PREFIX = "k"
"""Starts the name of a variable that stands for an induction variable."""


@dataclass(frozen=True)
class PendingLoad:
    """A load in a kernel, whose producer is yet to be inlined or stored."""

    tensor: SSAValue
    access: Access
    trip_count: int
    """The product of the trip counts of the enclosing loops."""
    inline_depth: int


@dataclass
class InlineSite:
    """A point at which a member is evaluated inside a kernel, under the guards of the load that it replaces."""

    point: Access
    slice_mask: int
    trip_count: int = 1
    inline_depth: int = 0


class SymbolBindings(dict[SSAValue, Index]):
    """The index expression for each axis of a member. Any other symbol gets a fresh variable."""

    def __init__(self, member: FusionMember, point: Sequence[Index], variable_ids: Iterator[int]) -> None:
        super().__init__(zip(member.arguments, point, strict=False))
        self.variable_ids = variable_ids

    def __missing__(self, symbol: SSAValue) -> Index:
        if size := fused.find_dynamic_size(symbol):
            return make_variable(f"size{size.index}", extent_of(symbol))
        prefix = _DATA_PREFIX if isinstance(symbol.owner, Operation) else _COUNTER_PREFIX
        return self.setdefault(symbol, make_variable(f"{prefix}{next(self.variable_ids)}", extent_of(symbol)))


def find_legality_rejection(
    member: FusionMember, consumers: dict[PlannedKernel, list[PendingLoad]], max_reduction_length: int
) -> str | None:
    if member.inits:
        return "it updates part of another tensor"
    if member.reduction_ops:
        is_simple = (
            len(member.reduction_ops) == 1
            and isinstance(member.reduction_ops[0], fused.AccumulateOp)
            and not member.checks
        )
        if not is_simple or member.reduction_size > max_reduction_length or member.is_matmul:
            return "it is a reduction or a scan"
        axes = member.node.compute_axis_dependences()
        if any(axes[store.value].intersection(member.node.reduction_axes) for store in member.node.iter_stores()):
            return "it stores along its reduction axes"
    elif member.reduction_size > 1:
        return "it is a reduction or a scan"
    has_nested_stores = any(
        store.parent_op() is not member.node for stores in member.stores.values() for store in stores
    )
    if has_nested_stores or not all(
        member.invert_stores(load.tensor) for loads in consumers.values() for load in loads
    ):
        return "its store indices are not invertible"
    return None


def has_gather(member: FusionMember) -> bool:
    return any(isinstance(op, fused.PositionOp) and not fused.find_dynamic_size(op.input) for op in member.ops)


def collect_sites(member: FusionMember, loads: Sequence[PendingLoad]) -> list[InlineSite]:
    sites: dict[Access, InlineSite] = {}
    for load in loads:
        for inverse in member.invert_stores(load.tensor) or ():
            point = inverse.get_source_point(load.access.indices).add_guards(load.access.guards)
            if not point.is_unreachable:
                site = sites.setdefault(point, InlineSite(point, member.check_slice_mask))
                site.slice_mask |= member.slice_masks[inverse.store]
                site.trip_count = max(site.trip_count, load.trip_count)
                site.inline_depth = max(site.inline_depth, load.inline_depth)
    return list(sites.values())


def count_evaluations(kernel: PlannedKernel, member: FusionMember, site: InlineSite) -> int:
    """Return how many times the body of `member` would run at `site`."""
    used_axes = set(site.point.variables)
    reduction_size = count_assignments(kernel.reduction_axes)
    is_per_term = not used_axes.issubset(kernel.parallel_axes)
    point_count = count_assignments(kernel.parallel_axes) * (reduction_size if is_per_term else 1)
    if kernel.matmul_count:
        point_count = count_assignments(used_axes.intersection(kernel.axes))
    elif kernel.reduction_axes:
        point_count //= count_assignments(
            axis for axis in kernel.parallel_axes if axis.extent <= costs.MAX_UNROLLED_EXTENT and axis not in used_axes
        )
    elif kernel.parallel_axes and kernel.parallel_axes[-1] not in used_axes:
        point_count //= min(kernel.parallel_axes[-1].extent, costs.VECTOR_WIDTH)
    return point_count * site.trip_count * member.reduction_size


def is_epilogue(kernel: PlannedKernel, site: InlineSite) -> bool:
    """Whether `kernel` is a map that loads a reduction without guards, at indices linear in its own axes."""
    point = site.point
    is_direct = not point.guards and all(get_mixed_radix_terms(index) is not None for index in point.indices)
    return is_direct and not kernel.reduction_axes and set(point.variables).issubset(kernel.parallel_axes)


def covers_all_checks(member: FusionMember, site: InlineSite) -> bool:
    """Whether `site` reaches every point of the axes on which the checks of `member` depend."""
    axes = [i for i in range(len(member.axes)) if member.check_slice_mask >> i & 1]
    extents = [extent_of(member.arguments[i]) for i in axes]
    address = linearize([site.point.indices[i] for i in axes], extents)
    if site.point.guards or any(variable.name.startswith(_DATA_PREFIX) for variable in address.variables):
        return False
    return is_contiguous(address) and (address.low, address.high) == (0, prod(extents) - 1)
