"""Chooses the vectorized axis of a node, and the tile around it."""

from __future__ import annotations

from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import floor_power_of_two, round_up
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, Axis, MemoryAccess
from gaia.passes.scheduling.cpu.loop_nests import LANES

MIN_VECTOR_EXTENT = 8
"""An axis with a smaller extent is collapsed with the next outer one to fill a vector."""

MAX_TILE_POINTS = 128

GATHER_COST_INSTRUCTIONS = 2 * LANES
"""The cost of loading or storing one vector element by element."""

LANE_REDUCTION_COST_INSTRUCTIONS = 10
"""The cost of combining the lanes of one vector."""

COST_TOLERANCE = 1.25
"""Axes whose cost is within this factor of the least count as equally good."""

MAX_INTERLEAVED_SEARCH_OPS = 64
MAX_INTERLEAVED_INSTRUCTIONS = 128
"""The largest bodies for which several vectors are interleaved: with a search loop, and with any other loop."""


def get_element_stride(access: MemoryAccess, axis: Axis) -> float:
    """Return the stride of `access` along `axis`, in real elements: a complex element counts as two."""
    component_count = 2 if kind(dtype_of(access.tensor)) == "c" else 1
    return access.strides.get(axis, 0) * component_count / access.itemsize


def estimate_vectorized_cost(accesses: AccessAnalysis, axis: Axis) -> float:
    """Return the approximate instruction count for `LANES` points of the node, if `axis` is vectorized."""
    reduction_axes = accesses.node.reduction_axes
    extent = extent_of(axis)
    reduction_size = count_iterations(reduction_axes)
    cost = accesses.dynamic_instructions / 4
    for access in accesses.memory_accesses:
        stride = get_element_stride(access, axis)
        trip_count = 1.0
        parent = access.op.parent_op()
        while isinstance(parent, fused.LoopOp):
            trip_count = trip_count * parent.extent
            parent = parent.parent_op()
        cost += min(2 * max(stride, 0.5), GATHER_COST_INSTRUCTIONS) * (
            trip_count / reduction_size if access.strides.keys().isdisjoint(reduction_axes) else trip_count
        )
    # Vectorizing a reduction axis needs a final cross-lane reduction.
    return cost * round_up(extent, LANES) / extent + (
        LANE_REDUCTION_COST_INSTRUCTIONS * LANES / reduction_size if axis in reduction_axes else 0
    )


def choose_vector_axis(accesses: AccessAnalysis, order: Axes) -> Axis:
    """Return the innermost axis of `order` whose cost is within `COST_TOLERANCE` of the least."""
    costs = {axis: estimate_vectorized_cost(accesses, axis) for axis in order}
    return next(axis for axis in reversed(order) if costs[axis] <= COST_TOLERANCE * min(costs.values()))


def count_lanes(axis: Axis, vector_count: int = 1) -> int:
    """Return the tile size along `axis`: `vector_count` vectors, or the whole axis if that is shorter."""
    return min(vector_count * LANES, extent_of(axis))


def collapse_inner_axes(order: Axes) -> dict[Axis, int]:
    """Return tile sizes that cover the short innermost axes, and enough of the next axis to fill some vectors."""
    sizes: dict[Axis, int] = {}
    for axis in reversed(order):
        max_size = MAX_TILE_POINTS // count_iterations(list(sizes))
        if extent_of(axis) >= MIN_VECTOR_EXTENT or extent_of(axis) > max_size:
            return {axis: min(count_lanes(axis), floor_power_of_two(max_size)), **sizes}
        sizes = {axis: extent_of(axis), **sizes}
        if count_iterations(list(sizes)) >= LANES:
            break
    return sizes


def find_interleaved_axes(access: MemoryAccess | None) -> list[Axis]:
    """Return short axes that are together contiguous over whole vectors, outermost first, as in repacked weights."""
    axes: list[Axis] = []
    for axis in sorted(access.strides, key=access.strides.__getitem__) if access else ():
        assert access
        fits = extent_of(axis) <= MIN_VECTOR_EXTENT and count_iterations([axis, *axes]) <= MAX_TILE_POINTS
        if not fits or get_element_stride(access, axis) != count_iterations(axes):
            break
        axes.insert(0, axis)
    return axes if len(axes) > 2 and count_iterations(axes) % LANES == 0 else []


def find_subword_axes(access: MemoryAccess, axes: Axes) -> list[Axis]:
    """Return the short `axes` that `access` does not vary with, as where a word packs several values, to unroll."""
    invariant_axes = [axis for axis in axes if axis not in access.strides]
    return invariant_axes if count_iterations(invariant_axes) <= LANES else []


def is_latency_bound(accesses: AccessAnalysis) -> bool:
    """Return whether each point is a long dependence chain, so that several vectors should be interleaved."""
    loops = [op for op in accesses.node.body.block.ops if isinstance(op, fused.LoopOp) and not op.settles]
    has_search = any(isinstance(op, fused.PositionOp) for loop in loops for op in loop.body.block.ops)
    if has_search and sum(1 for _ in accesses.node.body.walk()) <= MAX_INTERLEAVED_SEARCH_OPS:
        return True
    return (
        accesses.dynamic_instructions >= 4 * accesses.static_instructions
        and accesses.static_instructions <= MAX_INTERLEAVED_INSTRUCTIONS
    )
