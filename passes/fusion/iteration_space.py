"""Chooses the axes of a kernel: as few as possible, with addresses that are linear in them wherever they can be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from gaia.dialects.index import Access, FloorDiv, Index, Mod, Variable, make_variable
from gaia.dialects.index.solving import iter_linear_parts
from gaia.dialects.opnode.fused import PrefixOp
from gaia.passes.fusion import costs
from gaia.passes.fusion.planned_kernel import PlannedKernel, get_axis_variables

AxisGroup = tuple[Variable, ...]
"""Variables that are the digits of one axis, most significant first."""


@dataclass(frozen=True)
class IterationSpace:
    """The axes with which a kernel is emitted. Its body is repeated for each point of `unrolled_axes`."""

    parallel_axes: tuple[AxisGroup, ...]
    reduction_axes: tuple[AxisGroup, ...]
    unrolled_axes: AxisGroup


def split_axes(kernel: PlannedKernel) -> None:
    """Split each axis that is divided by a factor of its extent."""
    while candidate := next(_iter_split_candidates(kernel), None):
        _split_axis(kernel, *candidate)


def choose_iteration_space(kernel: PlannedKernel) -> IterationSpace:
    unrolled_axes = _choose_unrolled_axes(kernel)
    coefficients: dict[Variable, dict[Index, int]] = defaultdict(dict)
    for expression in kernel.iter_expressions():
        for part in iter_linear_parts(expression):
            for atom, coefficient in part.terms:
                if isinstance(atom, Variable):
                    coefficients[atom][part] = coefficient
    parallel_axes = [axis for axis in kernel.parallel_axes if axis not in unrolled_axes]
    reduction_groups = _collapse_axes(kernel.reduction_axes, coefficients, in_order=kernel.has_reduction_op(PrefixOp))
    return IterationSpace(_collapse_axes(parallel_axes, coefficients, in_order=False), reduction_groups, unrolled_axes)


def _iter_split_candidates(kernel: PlannedKernel) -> Iterator[tuple[Variable, int]]:
    """Yield axes, each with the extent of a low digit that a division would drop or a remainder keep."""
    parts = (
        part for expression in kernel.iter_expressions() if expression.depth for part in iter_linear_parts(expression)
    )
    for atom in (atom for part in parts for atom, _ in part.terms if isinstance(atom, FloorDiv | Mod)):
        divisor = atom.right.offset
        for axis, coefficient in atom.left.terms:
            factor = divisor // gcd(divisor, coefficient)
            if isinstance(axis, Variable) and axis in kernel.axes and _is_proper_factor(factor, axis):
                yield axis, factor


def _is_proper_factor(factor: int, axis: Variable) -> bool:
    return 1 < factor < axis.extent and axis.extent % factor == 0


def _split_axis(kernel: PlannedKernel, axis: Variable, factor: int) -> Variable:
    """Replace `axis` by two digits, the low one of extent `factor`. Returns the high one."""
    high = make_variable(f"{axis.name}h", axis.extent // factor)
    low = make_variable(f"{axis.name}l", factor)
    kernel.substitute_variables({axis: high * factor + low})
    axes = kernel.parallel_axes if axis in kernel.parallel_axes else kernel.reduction_axes
    position = axes.index(axis)
    axes[position : position + 1] = get_axis_variables([high, low])
    return axes[position]


def _choose_unrolled_axes(kernel: PlannedKernel) -> AxisGroup:
    """Return a tiny parallel axis whose points share work, or whose guards fold away once it is unrolled."""
    if kernel.matmul_count:
        return ()
    max_extent = min(costs.MAX_UNROLLED_EXTENT, costs.MAX_BODY_OPS // max(kernel.op_count, 1))
    for axis in kernel.parallel_axes:
        if period := _find_guard_period(kernel, axis):
            if axis.extent // period <= max_extent:
                return (_split_axis(kernel, axis, period) if period > 1 else axis,)
        elif axis.extent <= max_extent and kernel.reduction_axes and _has_invariant_work(kernel, axis):
            return (axis,)
    return ()


def _find_guard_period(kernel: PlannedKernel, axis: Variable) -> int:
    """Return the length of the equal segments of `axis` in which no guard on it changes; 0 if it has none."""
    boundaries = [
        guard.offset + 1 if guard.terms[0][1] < 0 else -guard.offset
        for guard in kernel.guards
        if len(guard.terms) == 1 and guard.terms[0][0] is axis
    ]
    return gcd(axis.extent, *boundaries) if boundaries else 0


def _has_invariant_work(kernel: PlannedKernel, axis: Variable) -> bool:
    """Whether a costly producer that varies along the reduction axes is invariant along `axis`."""
    points = (Access(point).variables for point in kernel.recompute_points)
    return any(axis not in used and not set(used).issubset(kernel.parallel_axes) for used in points)


def _collapse_axes(
    axes: Sequence[Variable], coefficients: dict[Variable, dict[Index, int]], in_order: bool
) -> tuple[AxisGroup, ...]:
    """Group the axes that every expression uses as digits of one number; with `in_order`, only adjacent ones."""

    def is_contiguous_pair(outer: Variable, inner: Variable) -> bool:
        return coefficients[outer] == {
            part: coefficient * inner.extent for part, coefficient in coefficients[inner].items()
        }

    groups: list[AxisGroup] = []
    for axis in axes:
        group: AxisGroup = (axis,)
        for earlier in groups[-1:] if in_order else groups[::-1]:
            if is_contiguous_pair(earlier[-1], group[0]):
                group = earlier + group
            elif not in_order and is_contiguous_pair(group[-1], earlier[0]):
                group = group + earlier
            else:
                continue
            groups.remove(earlier)
        groups.append(group)
    return tuple(groups)
