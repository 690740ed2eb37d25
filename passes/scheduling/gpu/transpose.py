"""The schedule for elementwise nodes whose loads and stores are contiguous along different axes.

Each access uses the layout that coalesces it, and the loaded tiles are transposed to the layout of the stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import cast

from xdsl.ir import Operation, SSAValue

from gaia.dialects.domain.layout import Digit, Layout, register_digit, thread_digit
from gaia.dialects.index import Access, Index, Variable, delinearize, extent_of, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, largest_power_of_two_divisor, next_power_of_two
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import SECTOR_BYTES, Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, MemoryAccess
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody

_MAX_BODY_INSTRUCTIONS = 256
"""A longer body is bound by arithmetic, and gains nothing from coalesced loads."""


@dataclass(frozen=True)
class TransposeConfig:
    outer_axes: tuple[Axis, ...]
    load_axis: Axis
    """The tile's first axis, along which `transposed_loads` are contiguous."""
    store_axis: Axis
    """The tile's second axis, along which the stores are contiguous."""
    thread_count: int
    store_layout: Layout
    load_layout: Layout
    """The layout of `transposed_loads`."""
    transposed_loads: frozenset[Operation]


class TransposeBody(TileBody):
    def __init__(
        self,
        kernel: KernelBuilder,
        value_map: Mapping[SSAValue, Index],
        axis_guards: Iterable[AxisGuard],
        config: TransposeConfig,
    ) -> None:
        super().__init__(kernel, value_map, axis_guards)
        self.config = config

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        if op not in self.config.transposed_loads:
            return super().emit_load(op, access)
        builder = self.builder
        layout = self.config.store_layout
        load_layout = self.config.load_layout
        pairs = zip(builder.emit_iotas(layout, 2), builder.emit_iotas(load_layout, 2), strict=True)
        loaded = super().emit_load(op, access.substitute({cast(Variable, old.atom): new for old, new in pairs}))
        return builder.emit_relayout(builder.emit_broadcast(loaded, load_layout), layout)


def emit_transpose(kernel: KernelBuilder, config: TransposeConfig) -> LaunchConfig:
    tiled_axes = (config.load_axis, config.store_axis)
    tile_counts = [
        ceil_divide(extent_of(axis), size) for axis, size in zip(tiled_axes, config.store_layout.shape, strict=True)
    ]
    extents = [*map(extent_of, config.outer_axes), *tile_counts]

    def emit_tile_if_needed(tile_index: Index) -> None:
        point = dict(zip((*config.outer_axes, *tiled_axes), delinearize(tile_index, extents), strict=True))
        offsets = kernel.builder.emit_iotas(config.store_layout, 2)
        for axis, size, offset in zip(tiled_axes, config.store_layout.shape, offsets, strict=True):
            point[axis] = point[axis] * size + offset
        kernel.valid_region.emit_if_valid(point, {}, lambda: emit_tile(point))

    def emit_tile(point: dict[Axis, Index]) -> None:
        axis_guards = [([axis], less_than(point[axis], extent_of(axis))) for axis in tiled_axes]
        body = TransposeBody(kernel, point, axis_guards, config)
        # The direct loads are issued first, so that they are in flight during the transposition.
        for op in kernel.node.body.block.ops:
            if (
                isinstance(op, fused.LoadOp)
                and op not in config.transposed_loads
                and body.value_map.keys() >= set(op.symbols)
            ):
                body.get_scalar(op.result)
        body.emit_outputs()

    workgroup_count = kernel.distribute_tiles(prod(extents), prod(config.store_layout.shape), emit_tile_if_needed)
    return LaunchConfig(
        workgroup_count,
        config.thread_count,
    )


def choose_transpose_config(accesses: AccessAnalysis, target: Target) -> TransposeConfig | None:
    """Return None if the elementwise schedule would already read whole sectors."""
    primary_access = accesses.find_primary_access(
        [access for access in accesses.dominant_accesses if isinstance(access.op, fused.StoreOp)]
    )
    if (
        primary_access is None
        or (store_axis := primary_access.fastest_axis) is None
        or accesses.static_instructions > _MAX_BODY_INSTRUCTIONS
    ):
        return None
    node = accesses.node
    strided_loads = [
        access
        for access in accesses.dominant_accesses
        if isinstance(access.op, fused.LoadOp) and access.op.parent_op() is node
        if all(symbol.owner is node.body.block for symbol in access.op.symbols)
        if access.fastest_axis not in (None, store_axis) and access.strides.get(store_axis, 0) > SECTOR_BYTES
    ]
    load_axis = max(strided_loads, key=lambda load: load.traffic_bytes).fastest_axis if strided_loads else None
    if load_axis is None or min(extent_of(load_axis), extent_of(store_axis)) < 8:
        return None
    transposed = [load for load in strided_loads if load.fastest_axis is load_axis]
    direct_accesses = [access for access in accesses.dominant_accesses if access not in strided_loads]
    needs_alignment = not target.has_unaligned_vectors
    itemsize = max(access.itemsize for access in accesses.dominant_accesses)
    tile_extent = 64 if itemsize <= 4 and len(transposed) <= 2 and accesses.static_instructions <= 64 else 32
    # Unaligned rows waste part of a cache line at each end, so their tiles are wider.
    is_unaligned = (
        tile_extent == 64
        and accesses.choose_vector_width([store_axis], target.vector_bytes, needs_alignment, direct_accesses) == 1
    )
    max_extents = zip(
        (load_axis, store_axis),
        (32, 128) if is_unaligned and extent_of(store_axis) >= 256 else (tile_extent, tile_extent),
        strict=True,
    )
    height, width = (clamp(next_power_of_two(extent_of(axis)), 8, max_extent) for axis, max_extent in max_extents)
    thread_count = min(256, target.max_threads, height * width // 2)

    def make_digits(
        axis: Axis, length: int, other_length: int, references: list[MemoryAccess]
    ) -> tuple[list[Digit], list[Digit]]:
        """Return the digits of the other axis, and those of `axis`, along which `references` are contiguous."""
        vector_width = accesses.choose_vector_width([axis], target.vector_bytes, needs_alignment, references)
        vector_width = min(
            vector_width, length, height * width // thread_count, largest_power_of_two_divisor(extent_of(axis))
        )
        lane_count = min(thread_count, length // vector_width)
        axis_digits = [
            register_digit(length // (vector_width * lane_count)),
            thread_digit(lane_count),
            register_digit(vector_width),
        ]
        return [
            register_digit(other_length * lane_count // thread_count),
            thread_digit(thread_count // lane_count, lane_count),
        ], axis_digits

    return TransposeConfig(
        outer_axes=tuple(
            axis
            for axis in accesses.sort_by_stride(node.parallel_axes, primary_access)
            if axis not in (load_axis, store_axis)
        ),
        load_axis=load_axis,
        store_axis=store_axis,
        thread_count=thread_count,
        store_layout=Layout.of(*make_digits(store_axis, width, height, direct_accesses)),
        load_layout=Layout.of(*make_digits(load_axis, height, width, transposed)[::-1]),
        transposed_loads=frozenset(load.op for load in transposed),
    )
