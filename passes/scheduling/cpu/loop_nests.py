"""Loop nests over a node's axes. A workgroup takes one block of points, and iterates over it by vector tiles.

A vectorized axis is split where a guard changes or an index wraps. Each segment has its own loop, whose range the index
algebra knows, so interior segments have no guards and those of a boundary segment fold at compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod

from gaia.dialects.domain.builder import State, TileBuilder
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.index import ZERO, FloorDiv, Guard, Index, Mod, as_index, at_least, delinearize, extent_of, less_than
from gaia.dialects.index.solving import iter_linear_parts
from gaia.dialects.operation import AccessOp
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, Axis
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder

LANES = 16
"""The lanes of one vector. The OpenCL compiler splits it where SIMD registers are narrower."""

MIN_THREAD_INSTRUCTIONS = 1 << 19
"""The least work for one thread, in scalar instructions. Less takes a shorter time than waking the thread."""

WORKGROUPS_PER_COMPUTE_UNIT = 8

MAX_KERNEL_INSTRUCTIONS = 4096
"""An axis is not split if the copies of the loop body would exceed this instruction count."""

MAX_AXIS_SEGMENTS = 8

AxisIndices = Mapping[Axis, Index]
AxisSizes = Mapping[Axis, int]
LoopBody = Callable[[AxisIndices, State], State]


def make_axis_guards(point: AxisIndices) -> list[AxisGuard]:
    return [([axis], less_than(index, extent_of(axis))) for axis, index in point.items()]


def make_bounds_guards(point: AxisIndices) -> list[Guard]:
    return [guard for _, guard in make_axis_guards(point)]


def clamp_to_extent(builder: TileBuilder, index: Index, extent: int) -> Index:
    return builder.clamp_index(builder.emit_index(index), extent)


@dataclass(frozen=True)
class Blocking:
    """Equal blocks that cover some axes, outermost first. The last block along an axis may extend past its end."""

    sizes: AxisSizes

    @staticmethod
    def cover_axes(order: Axes, point_count: int, tile: AxisSizes | None = None) -> Blocking:
        """Return blocks of whole tiles with about `point_count` points at most, filling the inner axes first."""
        tile = tile or {}
        sizes = {}
        tile_count = max(point_count // prod(tile.get(axis, 1) for axis in order), 1)
        for axis in reversed(order):
            step_count = ceil_divide(extent_of(axis), tile.get(axis, 1))
            sizes[axis] = ceil_divide(step_count, ceil_divide(step_count, tile_count)) * tile.get(axis, 1)
            tile_count = max(tile_count // step_count, 1)
        return Blocking({axis: sizes[axis] for axis in order})

    @property
    def shape(self) -> list[int]:
        """The block sizes, clamped to the extents of the axes."""
        return [min(size, extent_of(axis)) for axis, size in self.sizes.items()]

    @property
    def block_counts(self) -> list[int]:
        return [ceil_divide(extent_of(axis), size) for axis, size in self.sizes.items()]

    @property
    def block_count(self) -> int:
        return prod(self.block_counts)

    def compute_origin(self, block_index: Index) -> dict[Axis, Index]:
        coordinates = delinearize(block_index, self.block_counts)
        return {
            axis: coordinate * size for (axis, size), coordinate in zip(self.sizes.items(), coordinates, strict=True)
        }


def choose_workgroup_points(kernel: KernelBuilder, point_count: int, instructions_per_point: int) -> int:
    """Return how many of `point_count` points one workgroup takes."""
    return max(
        ceil_divide(MIN_THREAD_INSTRUCTIONS, max(instructions_per_point, 1)),
        ceil_divide(point_count, WORKGROUPS_PER_COMPUTE_UNIT * kernel.target.compute_unit_count),
    )


@dataclass(frozen=True)
class VectorTile:
    """The points of one iteration. Each of `axis_groups` is one axis of the layout, and spans some axes of the node."""

    axis_groups: Sequence[AxisSizes]

    @property
    def sizes(self) -> dict[Axis, int]:
        return {axis: size for group in self.axis_groups for axis, size in group.items()}

    @property
    def layout(self) -> Layout:
        return Layout.of(*([register_digit(prod(group.values()))] for group in self.axis_groups))

    def emit_offsets(self, builder: TileBuilder) -> dict[Axis, Index]:
        lanes = builder.emit_iotas(self.layout, len(self.axis_groups))
        return {
            axis: offset
            for group, lane in zip(self.axis_groups, lanes, strict=True)
            for axis, offset in zip(group, delinearize(lane, list(group.values())), strict=True)
        }


def emit_loop_nest(
    kernel: KernelBuilder,
    blocking: Blocking,
    origin: AxisIndices,
    tile: VectorTile,
    body: LoopBody,
    state: State = (),
    unrolled_axes: Axes = (),
    skips_reduction_padding: bool = False,
) -> State:
    """Emit `body` for each tile of the block at `origin`, in axis order, and return the final `state`.

    Tiles outside the valid region are skipped along parallel axes, and with `skips_reduction_padding` along reduction
    axes too.
    """
    axes = list(blocking.sizes)
    sizes = tile.sizes
    offsets = tile.emit_offsets(kernel.builder)

    def emit_level(point: AxisIndices, state: State) -> State:
        if len(point) == len(axes):
            return body(point, state)
        axis = axes[len(point)]
        size = sizes.get(axis, 1)

        may_skip = axis in kernel.node.parallel_axes or skips_reduction_padding
        stop = kernel.valid_region.find_upper_bound(axis) if may_skip else None

        def emit_iteration(tile_index: Index, state: State) -> State:
            inner_point = {**point, axis: tile_index * size + offsets.get(axis, ZERO)}
            guards = kernel.valid_region.make_uniform_guards(inner_point, [axis]) if may_skip else ()
            return kernel.builder.emit_if(guards, state, partial(emit_level, inner_point))

        tile_count = ceil_divide(extent_of(axis), size)
        bounds = range(tile_count + 1) if axis in unrolled_axes else _find_segment_bounds(kernel.accesses, axis, size)
        for low, high in pairwise(bounds):
            first = origin[axis] // size
            count = ceil_divide(blocking.sizes[axis], size)
            state = _emit_loop_segment(
                kernel.builder, first, count, low, high, emit_iteration, state, stop and (stop + size - 1) // size
            )
        return state

    return emit_level({}, state)


def for_each_tile(
    kernel: KernelBuilder,
    blocking: Blocking,
    origin: AxisIndices,
    tile: VectorTile,
    body: Callable[[AxisIndices], object],
    unrolled_axes: Axes = (),
) -> None:
    """As `emit_loop_nest`, with no loop-carried state."""

    def emit_iteration(point: AxisIndices, _: State) -> State:
        body(point)
        return ()

    emit_loop_nest(kernel, blocking, origin, tile, emit_iteration, unrolled_axes=unrolled_axes)


def distribute_blocks(
    kernel: KernelBuilder, blocking: Blocking, tile: VectorTile, body: Callable[[AxisIndices], object]
) -> int:
    """Emit `body` for every tile, with one workgroup for each block. Return the workgroup count."""
    for_each_tile(
        kernel, blocking, blocking.compute_origin(kernel.builder.emit_workgroup_id(blocking.block_count)), tile, body
    )
    return blocking.block_count


def distribute_range(
    builder: TileBuilder, item_count: int, items_per_workgroup: int, body: Callable[[Index], object]
) -> int:
    """Emit `body` for each index below `item_count`. Return the workgroup count."""
    items_per_workgroup = min(items_per_workgroup, item_count)
    first = (
        builder.emit_workgroup_id(workgroup_count := ceil_divide(item_count, items_per_workgroup)) * items_per_workgroup
    )
    count = (
        items_per_workgroup
        if item_count % items_per_workgroup == 0
        else clamp_to_extent(builder, item_count - first, items_per_workgroup + 1)
    )
    builder.emit_for_each(count, lambda counter: body(clamp_to_extent(builder, first + counter, item_count)), unroll=1)
    return workgroup_count


def _emit_loop_segment(
    builder: TileBuilder,
    first: Index,
    count: int,
    low: int,
    high: int,
    body: Callable[[Index, State], State],
    state: State,
    stop: Index | None,
) -> State:
    """Emit the iterations in [`first`, `first + count`) that are also in [`low`, `high`).

    Those from `stop` on may be skipped.
    """
    if first.is_constant:
        first, count = as_index(max(first.offset, low)), min(first.offset + count, high) - max(first.offset, low)
    if count <= 0 or first.low >= high or first.high + count <= low:
        return state
    if low <= first.low and first.high + count <= high:
        trip_count = count if stop is None else clamp_to_extent(builder, stop - first, count + 1)
        return builder.emit_loop(trip_count, state, lambda counter, carried: body(first + counter, carried))
    if high - low == 1:
        return builder.emit_if(
            [at_least(low, first), less_than(low, first + count)], state, lambda carried: body(as_index(low), carried)
        )
    begin, end = (clamp_to_extent(builder, bound - low, high - low + 1) for bound in (first, first + count))
    return builder.emit_loop(
        end - begin,
        state,
        lambda counter, carried: body(low + clamp_to_extent(builder, begin + counter, high - low), carried),
    )


def _find_segment_bounds(accesses: AccessAnalysis, axis: Axis, tile_size: int) -> list[int]:
    """Return the tile index at which each segment of `axis` starts, followed by the tile count."""
    extent = extent_of(axis)
    guards = _collect_split_guards(accesses) if tile_size > 1 else ()
    split_points = {point for guard in guards for point in _find_guard_transitions(accesses, guard, axis)}

    def compute_bounds(points: Sequence[int]) -> list[int]:
        return sorted(
            {0, *(bound for point in points for bound in (point // tile_size, ceil_divide(point, tile_size)))}
        )

    bounds = compute_bounds([*(point for point in split_points if 0 < point < extent), extent])
    segment_count = len(bounds) - 1
    if segment_count > MAX_AXIS_SEGMENTS or segment_count * accesses.static_instructions > MAX_KERNEL_INSTRUCTIONS:
        return compute_bounds([extent])
    return bounds


def _collect_split_guards(accesses: AccessAnalysis) -> Iterator[Guard]:
    """Yield the node's guards, and the conditions under which a clamp or a division with few quotients folds."""
    for op in accesses.node.body.walk():
        if not isinstance(op, AccessOp):
            continue
        access = op.access.data.substitute(
            {variable: accesses.get_variable(symbol) for variable, symbol in op.get_bindings()}
        )
        yield from access.guards
        for use in op.result.uses if isinstance(op, fused.IndexOp) else ():
            if isinstance(use.operation, fused.PositionOp):
                yield from (access.indices[0], less_than(access.indices[0], extent_of(use.operation.result)))
        parts = (part for index in (*access.indices, *access.guards) for part in iter_linear_parts(index))
        for atom in (atom for part in parts for atom, _ in part.terms if isinstance(atom, FloorDiv | Mod)):
            divisor = atom.right.offset
            quotients = range(atom.left.low // divisor + 1, atom.left.high // divisor + 1)
            yield from (
                at_least(atom.left, quotient * divisor) for quotient in (quotients if len(quotients) <= 2 else ())
            )


def _find_guard_transitions(accesses: AccessAnalysis, guard: Guard, axis: Axis) -> list[int]:
    """Return the coordinates along `axis` between which `guard` depends on other variables, if they are close."""
    if not (slope := dict(guard.terms).get(accesses.get_atom(axis))):
        return []
    rest = guard - accesses.get_variable(axis) * slope
    if rest.high - rest.low > 4 * LANES * abs(slope):
        return []
    return [ceil_divide(-end, slope) if slope > 0 else end // -slope + 1 for end in (rest.low, rest.high)]
