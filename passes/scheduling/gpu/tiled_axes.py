"""Maps several axes of a node to one axis of a tile."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import gcd, prod

from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.index import Index, at_least, count_iterations, delinearize, extent_of, less_than
from gaia.dialects.rounding import ceil_divide, next_power_of_two
from gaia.passes.analysis.accesses import Axis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import AxisGuard


@dataclass(frozen=True)
class AxisTiling:
    """Tiles of `tile_size` points: ranges of the flattened `axes` or, if `box` is set, boxes with those extents."""

    axes: tuple[Axis, ...]
    tile_size: int
    box: tuple[int, ...] | None = None

    @property
    def extent(self) -> int:
        return count_iterations(self.axes)

    @property
    def tile_counts(self) -> list[int]:
        if self.box is None:
            return [ceil_divide(self.extent, self.tile_size)]
        return [ceil_divide(extent_of(axis), size) for axis, size in zip(self.axes, self.box, strict=True)]

    @property
    def tile_count(self) -> int:
        return prod(self.tile_counts)

    def count_sequences(self, capacity: int) -> int:
        """Return the number of equal ranges of tiles that each start at a sequence of `capacity` points."""
        count = max(self.extent // capacity, 1)
        return self.tile_count if count > self.tile_count else count if self.tile_count % count == 0 else 1

    @property
    def contiguous_length(self) -> int:
        """The number of points of a tile that are consecutive in the flattened axes."""
        length = 1
        for axis, size in zip(self.axes[::-1], (self.box or ())[::-1], strict=False):
            length *= size
            if size != extent_of(axis):
                break
        return length if self.box else self.tile_size

    def compute_indices(self, tile_index: Index, offset: Index) -> tuple[dict[Axis, Index], list[AxisGuard]]:
        """Return the axis indices of position `offset` in tile `tile_index`, and their bounds guards."""
        if self.box is None:
            position = tile_index * self.tile_size + offset
            return delinearize_axes(position, self.axes), [(self.axes, less_than(position, self.extent))]
        # A tile index past the last tile maps past the end of the first axis.
        coordinates = delinearize(tile_index, [self.tile_counts[0] + 1, *self.tile_counts[1:]])
        parts = zip(self.axes, coordinates, self.box, delinearize(offset, self.box), strict=True)
        point = {axis: coordinate * size + box_offset for axis, coordinate, size, box_offset in parts}
        return point, [([axis], less_than(index, extent_of(axis))) for axis, index in point.items()]


@dataclass(frozen=True)
class TilePosition:
    """One tile of a tiling. If `clamped_start` is set, the tile starts there and may overlap the previous one."""

    tiling: AxisTiling
    tile_index: Index
    clamped_start: Index | None = None

    @staticmethod
    def clamp_to_axis(builder: TileBuilder, tiling: AxisTiling, tile_index: Index, alignment: int) -> TilePosition:
        """Return the position of a tile, shifted back if it crosses the end of the axis: TMA zero-fills slowly."""
        unit = gcd(tiling.tile_size, tiling.extent)
        if (
            tiling.box is None
            or len(tiling.axes) > 1
            or unit % alignment
            or not tiling.tile_size < tiling.extent < (tile_index.high + 1) * tiling.tile_size
        ):
            return TilePosition(tiling, tile_index)
        max_start = (tiling.extent - tiling.tile_size) // unit
        return TilePosition(
            tiling,
            tile_index,
            builder.clamp_index(builder.emit_index(tile_index * (tiling.tile_size // unit)), max_start + 1) * unit,
        )

    def compute_indices(self, offset: Index) -> tuple[dict[Axis, Index], list[AxisGuard]]:
        if self.clamped_start is None:
            return self.tiling.compute_indices(self.tile_index, offset)
        position = self.clamped_start + offset
        axes = self.tiling.axes
        return {axes[0]: position}, [(axes, at_least(position, self.tile_index * self.tiling.tile_size))]


def choose_box_tiling(
    axes: tuple[Axis, ...], size: int, tileable_axes: Collection[Axis], max_extent: int = 256
) -> AxisTiling | None:
    """Return the box of `size` points that covers `axes` in the fewest tiles. Only `tileable_axes` may exceed 1."""

    def iter_boxes(remaining_axes: tuple[Axis, ...], point_count: int) -> Iterator[tuple[int, ...]]:
        """Yield the boxes of `point_count` points, those with the longest inner extents first."""
        if len(remaining_axes) == 1:
            yield from (
                [(point_count,)]
                if point_count == 1 or (remaining_axes[0] in tileable_axes and point_count <= 256)
                else []
            )
            return
        max_inner_extent = (
            min(next_power_of_two(extent_of(remaining_axes[-1])), max_extent)
            if remaining_axes[-1] in tileable_axes
            else 1
        )
        for inner_extent in (
            inner_extent for inner_extent in range(point_count, 0, -1) if point_count % inner_extent == 0
        ):
            if inner_extent <= max_inner_extent or (
                inner_extent == point_count and set(tileable_axes) == {remaining_axes[-1]}
            ):
                yield from (
                    (*outer, inner_extent) for outer in iter_boxes(remaining_axes[:-1], point_count // inner_extent)
                )

    tilings = (AxisTiling(axes, size, box) for box in iter_boxes(axes, size))
    return min(tilings, key=lambda tiling: tiling.tile_count, default=None)
