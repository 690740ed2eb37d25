"""The elementwise schedule. The points are flattened in memory order, and each thread takes a few vectors of them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.index import Atom, Index, count_iterations, delinearize, extent_of, less_than, make_variable
from gaia.dialects.index.expression import BinaryAtom
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two, next_power_of_two
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody

MAX_KERNEL_INSTRUCTIONS = 1024
"""A thread takes fewer points if the unrolled body would be longer than this."""

_SATURATION_THREADS = 1024
"""The threads per SM that keep the device full."""


@dataclass(frozen=True)
class ThreadCoarsening:
    """A thread takes `factor` points that are `stride` apart along `axis`, because they share work."""

    axis: Axis
    factor: int
    stride: int


@dataclass(frozen=True)
class ElementwiseConfig:
    axis_order: tuple[Axis, ...]
    thread_count: int
    vectors_per_thread: int
    vector_width: int
    coarsening: ThreadCoarsening | None = None


def emit_elementwise(kernel: KernelBuilder, config: ElementwiseConfig) -> LaunchConfig:
    builder = kernel.builder
    order = config.axis_order
    coarsening = config.coarsening
    layout = Layout.of(
        [register_digit(coarsening.factor if coarsening else 1)],
        [
            register_digit(config.vectors_per_thread),
            thread_digit(config.thread_count),
            register_digit(config.vector_width),
        ],
    )
    extents = [
        ceil_divide(extent_of(axis), coarsening.factor if coarsening and axis is coarsening.axis else 1)
        for axis in order
    ]
    point_count = prod(extents)
    tile_size = config.vectors_per_thread * config.thread_count * config.vector_width
    vectorized_count = point_count - point_count % config.vector_width

    def emit_points(position: Index, stop: int) -> None:
        point = dict(zip(order, delinearize(position, extents), strict=True))
        axis_guards: list[AxisGuard] = [(order, less_than(position, stop))]
        if coarsening:
            axis = coarsening.axis
            stride = coarsening.stride
            block = point[axis] // stride
            offset = point[axis] % stride
            point[axis] = (block * coarsening.factor + builder.emit_iota(layout, -2)) * stride + offset
            axis_guards += (
                [([axis], less_than(point[axis], extent_of(axis)))] if extent_of(axis) % coarsening.factor else []
            )
        kernel.valid_region.emit_if_valid(point, {}, TileBody(kernel, point, axis_guards).emit_outputs)

    def emit_tile(tile_index: Index) -> None:
        emit_points(tile_index * tile_size + builder.emit_iota(layout, -1), vectorized_count)
        if remainder := point_count - vectorized_count:
            remainder_layout = Layout.of(
                [thread_digit(config.thread_count)] if config.thread_count >= remainder else [register_digit(remainder)]
            )
            builder.emit_if(
                [less_than(tile_index, 1)],
                (),
                lambda _: emit_points(vectorized_count + builder.emit_iota(remainder_layout, -1), point_count),
            )

    workgroup_count = kernel.distribute_valid_tiles(ceil_divide(vectorized_count, tile_size), tile_size, emit_tile)
    return LaunchConfig(
        workgroup_count,
        config.thread_count,
        is_pointwise=True,
    )


def choose_elementwise_config(accesses: AccessAnalysis, target: Target) -> ElementwiseConfig:
    order = accesses.sort_by_stride(accesses.node.parallel_axes)
    point_count = count_iterations(order)
    width = accesses.choose_vector_width(order, target.vector_bytes)
    # A thread takes more than one point only while the device stays full and the kernel stays short.
    instruction_limit = MAX_KERNEL_INSTRUCTIONS // (accesses.static_instructions + 1)
    max_points = clamp(
        min(point_count // (target.compute_unit_count * _SATURATION_THREADS), instruction_limit),
        1,
        16,
    )
    width = min(width, next_power_of_two(max_points if accesses.dynamic_instructions > 64 else width))
    coarsening = _coarsen_concatenation(accesses, order, width)
    if coarsening is None and width == 1:
        coarsening = _coarsen_shared_addressing(accesses, order, max_points)
    itemsize = max((access.itemsize for access in accesses.dominant_accesses), default=4)
    vectors_per_thread = 1 if coarsening else clamp(min(max_points // width, 32 // (width * itemsize)), 1, 8)
    thread_count = clamp(
        next_power_of_two(point_count // (width * vectors_per_thread * target.compute_unit_count)),
        32,
        128 if width > 1 else 256,
    )
    return ElementwiseConfig(
        tuple(order), thread_count if point_count > 1 else 1, vectors_per_thread, width, coarsening
    )


def _coarsen_concatenation(accesses: AccessAnalysis, order: list[Axis], width: int) -> ThreadCoarsening | None:
    """Coarsen an axis that guards divide into a few equal parts. With one point of each part, the guards fold away."""
    axes: dict[Atom, Axis] = {accesses.get_atom(axis): axis for axis in order}
    for guard in (guard for access in accesses.dominant_accesses for guard in access.access.guards):
        if len(guard.terms) == 1 and guard.terms[0][1] == -1 and (axis := axes.get(guard.terms[0][0])) is not None:
            part_extent = guard.offset + 1
            inner_size = count_iterations(order[order.index(axis) + 1 :])
            if (
                extent_of(axis) in (2 * part_extent, 3 * part_extent, 4 * part_extent)
                and part_extent * inner_size % width == 0
            ):
                return ThreadCoarsening(axis, extent_of(axis) // part_extent, part_extent)
    return None


def _coarsen_shared_addressing(accesses: AccessAnalysis, order: list[Axis], max_points: int) -> ThreadCoarsening | None:
    """Coarsen the outermost axis if addresses need divisions that do not involve it, so that its points share them."""
    if len(order) < 2 or max_points < 2 or extent_of(order[0]) < 8 or count_iterations(order[1:]) < 64:
        return None
    indices = [index for access in accesses.memory_accesses for index in (access.address, *access.access.guards)]
    if any(
        isinstance(atom, BinaryAtom) and accesses.get_atom(order[0]) in atom.variables
        for index in indices
        for atom, _ in index.terms
    ):
        return None
    point = delinearize_axes(make_variable("point", count_iterations(order)), order)
    flattened = [
        index.substitute({accesses.get_atom(axis): index for axis, index in point.items()}) for index in indices
    ]
    return (
        ThreadCoarsening(order[0], min(floor_power_of_two(max_points), 8), 1)
        if any(index.depth for index in flattened)
        else None
    )
