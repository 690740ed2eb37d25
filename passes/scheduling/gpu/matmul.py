"""The matmul schedule. A multistage pipeline loads operand tiles into shared memory, and the epilogue is fused.

An operand that is a strided view is copied in boxes, by TMA where the target has it; an NHWC convolution is such a
view. Any other operand is evaluated elementwise, so padding, gathers and dequantization need no special handling.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout
from gaia.dialects.elements import DType, bytes_of, dtype_of
from gaia.dialects.index import ZERO, Index, count_iterations, delinearize, make_variable
from gaia.dialects.opnode.fused import LoadOp
from gaia.dialects.rounding import round_up
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.accesses import Axis, delinearize_axes
from gaia.passes.analysis.dynamic_bounds import find_dynamic_bound
from gaia.passes.analysis.matmul_problem import MatmulSum
from gaia.passes.analysis.strided_views import TMA_ALIGNMENT_BYTES, StridedView
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling, TilePosition

TILE_SWIZZLE_HEIGHT = 8
"""In tiles. Concurrent workgroups take a band of about this height, so that they share operands in the L2 cache."""


@dataclass(frozen=True)
class MatmulOperand:
    value: SSAValue
    mn_index: int
    """0 if the operand varies along M, 1 if along N."""
    is_k_major: bool
    """Whether K is the contiguous axis in shared memory."""
    swizzle: int
    source: StridedView | Layout
    """The view to copy, or the [M or N, K] layout in which to evaluate the operand."""


@dataclass(frozen=True)
class MatmulConfig:
    batch_axes: tuple[Axis, ...]
    mn_tilings: tuple[AxisTiling, AxisTiling]
    k_tiling: AxisTiling
    operands: tuple[MatmulOperand, ...]
    sums: tuple[MatmulSum, ...]
    dtype: DType
    """The element type of the operands in shared memory."""
    stage_count: int
    thread_count: int
    accumulator_layout: Layout
    epilogue_layout: Layout
    promotes_partial_sums: bool = False
    """Whether each K step starts from 0 and is then added. Tensor cores truncate, which f32 results would show."""
    persistent_workgroups: int | None = None
    """If set, the kernel is persistent: this many workgroups are launched, and each loops over tiles."""
    occupancy: int | None = None
    k_stagger: int = 0
    """The K steps by which each row of tiles starts after the previous one, cyclically, to spread out its reads."""
    multicast_axis: int | None = None
    """The axis (0: M, 1: N) along which a cluster of two takes adjacent tiles. TMA multicasts the other operand."""
    uses_ping_pong: bool = False
    """Whether two consumer warpgroups alternate over the tiles of a persistent workgroup."""


def emit_matmul(kernel: KernelBuilder, config: MatmulConfig) -> LaunchConfig:
    builder = kernel.builder
    cluster_shape = [2 if config.multicast_axis == mn_index else 1 for mn_index in (0, 1)]
    tile_counts = [
        round_up(tiling.tile_count, cluster_extent)
        for tiling, cluster_extent in zip(config.mn_tilings, cluster_shape, strict=True)
    ]
    tile_count = count_iterations(config.batch_axes) * prod(tile_counts)
    operands = {operand.value: operand for operand in config.operands}
    buffers = {
        operand.value: builder.allocate_shared(
            [config.stage_count, *_get_stage_shape(operand, config)], config.dtype, operand.swizzle
        )
        for operand in config.operands
    }

    def make_accumulators() -> list[Scalar]:
        return [
            builder.emit_broadcast(builder.emit_literal(0, dtype_of(matmul_sum.value)), config.accumulator_layout)
            for matmul_sum in config.sums
        ]

    def emit_consumer(step: Index, stage: Index, totals: list[Scalar]) -> list[Scalar]:
        sums = make_accumulators() if config.promotes_partial_sums else list(totals)
        for index, matmul_sum in enumerate(config.sums):
            for left, right in matmul_sum.operand_pairs:
                transposed = not operands[left].is_k_major, operands[right].is_k_major
                sums[index] = builder.emit_mma(sums[index], buffers[left], buffers[right], [stage, stage], transposed)
        if config.promotes_partial_sums:
            return [total + part for total, part in zip(totals, builder.emit_mma_wait(sums), strict=True)]
        return builder.emit_mma_wait(sums, pending=len(sums) if config.stage_count > 2 else 0)

    def emit_if_needed(body: Callable[[Index], None], tile_index: Index) -> None:
        """The workgroups of a cluster run in lockstep, so they skip a tile only if neither needs its own."""
        cluster_size = prod(cluster_shape)
        cluster_tile = tile_index // cluster_size * cluster_size + make_variable("either", cluster_size)
        point, origin = _compute_tile_coordinates(kernel, config, cluster_tile, tile_counts, cluster_shape)
        for mn_index, tile in enumerate(origin):
            tile_offset = make_variable(f"along{mn_index}", config.mn_tilings[mn_index].tile_size)
            point |= config.mn_tilings[mn_index].compute_indices(tile, tile_offset)[0]
        kernel.valid_region.emit_if_valid(point, {}, partial(body, tile_index))

    def emit_tile(tile_index: Index) -> None:
        batch, tile = _compute_tile_coordinates(kernel, config, tile_index, tile_counts, cluster_shape)
        tile_positions = [
            TilePosition.clamp_to_axis(
                builder, config.mn_tilings[mn_index], tile[mn_index], _get_tile_alignment(config, mn_index)
            )
            for mn_index in (0, 1)
        ]

        def emit_producer(step: Index, stage: Index) -> None:
            staggered_step = (
                (step + tile[0] * config.k_stagger) % config.k_tiling.tile_count if config.k_stagger else step
            )
            _load_operands(kernel, config, buffers, batch, tile_positions, staggered_step, stage)

        sums = builder.emit_mma_wait(
            builder.emit_pipeline(
                config.k_tiling.tile_count, config.stage_count, make_accumulators(), emit_producer, emit_consumer
            )
        )
        value_map: dict[SSAValue, Index | Scalar] = dict(batch)
        axis_guards: list[AxisGuard] = []
        for tile_position, offset in zip(tile_positions, builder.emit_iotas(config.epilogue_layout, 2), strict=True):
            point, guards = tile_position.compute_indices(offset)
            value_map = value_map | point
            axis_guards = axis_guards + guards
        value_map |= {
            matmul_sum.value: builder.emit_relayout(total, config.epilogue_layout)
            for matmul_sum, total in zip(config.sums, sums, strict=True)
        }
        TileBody(kernel, value_map, axis_guards).emit_outputs()

    if config.persistent_workgroups is None or tile_count <= config.persistent_workgroups:
        point_count = config.mn_tilings[0].tile_size * config.mn_tilings[1].tile_size * config.k_tiling.extent
        workgroup_count = kernel.distribute_tiles(tile_count, point_count, partial(emit_if_needed, emit_tile))
        return LaunchConfig(workgroup_count, config.thread_count, config.occupancy)
    emit_iteration = (
        (lambda tile_index: builder.emit_ping_pong(partial(emit_tile, tile_index)))
        if config.uses_ping_pong
        else emit_tile
    )
    workgroup_count = kernel.emit_persistent_loop(
        tile_count, config.persistent_workgroups, partial(emit_if_needed, emit_iteration)
    )
    return LaunchConfig(workgroup_count, config.thread_count, config.occupancy)


def _get_stage_shape(operand: MatmulOperand, config: MatmulConfig) -> tuple[int, int]:
    mn = config.mn_tilings[operand.mn_index].tile_size
    k = config.k_tiling.tile_size
    return (mn, k) if operand.is_k_major else (k, mn)


def _get_tile_alignment(config: MatmulConfig, mn_index: int) -> int:
    """Return the alignment, in elements, that TMA requires of a tile's start along M (`mn_index` 0) or N (1)."""
    is_contiguous = any(not operand.is_k_major for operand in config.operands if operand.mn_index == mn_index)
    return TMA_ALIGNMENT_BYTES // config.dtype.itemsize if is_contiguous else 1


def _compute_tile_coordinates(
    kernel: KernelBuilder,
    config: MatmulConfig,
    tile_index: Index,
    tile_counts: Sequence[int],
    cluster_shape: Sequence[int],
) -> tuple[dict[Axis, Index], list[Index]]:
    """Return the batch indices and [M, N] coordinates of a tile. The second tile of a cluster may be out of bounds."""
    row_count, column_count = sizes = [
        count // cluster_extent for count, cluster_extent in zip(tile_counts, cluster_shape, strict=True)
    ]
    row_bytes = config.k_tiling.extent * config.dtype.itemsize
    cache_fractions = [tiling.extent * row_bytes / kernel.target.cache_bytes for tiling in config.mn_tilings]
    # If the left operand stays in the cache and the right one cannot, a single band reads the right one only once.
    max_height = row_count if cache_fractions[0] <= 0.25 and cache_fractions[1] >= 1 else TILE_SWIZZLE_HEIGHT
    batch = tile_index // prod(tile_counts)
    origin = _swizzle_tile_index(
        tile_index % prod(tile_counts) // prod(cluster_shape), row_count, column_count, max_height
    )
    for mn_index, tiling in enumerate(config.mn_tilings):
        if (capacity := find_dynamic_bound(kernel.node, tiling.axes)) and cache_fractions[1 - mn_index] <= 0.5:
            # The tiles that a dynamic size needs come first, so that they are distributed evenly.
            sequence_count = gcd(tiling.count_sequences(capacity), sizes[mn_index])
            extents = (
                sizes[mn_index] // sequence_count,
                count_iterations(config.batch_axes),
                sequence_count,
                sizes[1 - mn_index],
            )
            sequence_tile, batch, sequence, other_coordinate = delinearize(tile_index // prod(cluster_shape), extents)
            dynamic_coordinate = sequence * extents[0] + sequence_tile
            origin = (other_coordinate, dynamic_coordinate) if mn_index else (dynamic_coordinate, other_coordinate)
            break
    coordinates = [
        coordinate * size + tile_index % size for coordinate, size in zip(origin, cluster_shape, strict=True)
    ]
    return delinearize_axes(batch, config.batch_axes), coordinates


def _swizzle_tile_index(tile_index: Index, row_count: int, column_count: int, max_height: int) -> tuple[Index, Index]:
    """Return the (row, column) of a tile in grouped order: by columns, in bands of about `max_height` rows."""
    height = max(size for size in range(1, max_height + 1) if row_count % size == 0)
    height = row_count if height < min(row_count, TILE_SWIZZLE_HEIGHT // 2) and row_count <= column_count else height
    band, column, row = delinearize(tile_index, [row_count // height, column_count, height])
    return band * height + row, column


def _load_operands(
    kernel: KernelBuilder,
    config: MatmulConfig,
    buffers: Mapping[SSAValue, SSAValue],
    batch: Mapping[Axis, Index],
    tile_positions: Sequence[TilePosition],
    step: Index,
    stage: Index,
) -> None:
    """Fill pipeline stage `stage` with the operand tiles of K step `step`."""
    builder = kernel.builder
    evaluated = []
    for operand in config.operands:
        tiling = config.mn_tilings[operand.mn_index]
        source = operand.source
        mn, k = (ZERO, ZERO) if isinstance(source, StridedView) else builder.emit_iotas(source, 2)
        mn_indices, mn_guards = tile_positions[operand.mn_index].compute_indices(mn)
        k_indices, k_guards = config.k_tiling.compute_indices(step, k)
        if isinstance(source, StridedView):
            tilings = (tiling, config.k_tiling) if operand.is_k_major else (config.k_tiling, tiling)
            multicast = config.multicast_axis == 1 - operand.mn_index
            operand_elements = count_iterations([*config.batch_axes, *tiling.axes, *config.k_tiling.axes])
            total_elements = operand_elements * config.mn_tilings[1 - operand.mn_index].tile_count
            emit_box_copy(
                kernel,
                source,
                tilings,
                {**batch, **mn_indices, **k_indices},
                buffers[operand.value],
                stage,
                multicast,
                total_elements,
            )
            continue
        body = TileBody(kernel, {**batch, **mn_indices, **k_indices}, [*mn_guards, *k_guards])
        value = body.get_scalar(operand.value)
        varies_along_k = kernel.accesses.axes_of[operand.value].issuperset(config.k_tiling.axes)
        if not (isinstance(operand.value.owner, LoadOp) and varies_along_k):
            value = builder.emit_predicate(guard for _, guard in k_guards).select(value, 0)
        indices = [stage, mn, k] if operand.is_k_major else [stage, k, mn]
        evaluated.append((buffers[operand.value], indices, value))
    for buffer, indices, value in evaluated:
        builder.emit_store(buffer, indices, value)


def emit_box_copy(
    kernel: KernelBuilder,
    view: StridedView,
    tilings: Sequence[AxisTiling],
    origin: Mapping[Axis, Index],
    buffer: SSAValue,
    stage: Index,
    multicast: bool = False,
    total_elements: int | None = None,
) -> None:
    """Copy the tile of `view` at `origin` into `stage` of `buffer`, whose rows and columns are the two `tilings`.

    `total_elements` is the number of elements that the whole kernel copies. A large tensor that is read only once gets
    the evict-first policy, so that it does not fill the L2 cache.
    """
    total_bytes = (total_elements or 0) * dtype_of(buffer).itemsize
    evict_first = total_bytes and kernel.target.cache_bytes // 2 <= total_bytes <= bytes_of(view.tensor)
    box = {
        axis: size for tiling in tilings for axis, size in zip(tiling.axes, tiling.box or (), strict=True) if size > 1
    }
    tiled = {axis: dimension for axis in box for dimension in view.dimensions if axis in dimension.coefficients}
    dimensions = [
        *(dimension for dimension in view.dimensions if not dimension.filter_axes(list(box))),
        *tiled.values(),
    ]
    ones = [1] * (len(dimensions) - len(tiled))
    steps = [*ones, *(dimension.coefficients[axis] for axis, dimension in tiled.items())]
    kernel.builder.emit_copy(
        kernel.parameters[view.tensor],
        buffer,
        [stage, *(dimension.compute_index(origin) for dimension in dimensions)],
        offset=view.offset,
        sizes=[dimension.size for dimension in dimensions],
        strides=[dimension.stride for dimension in dimensions],
        box=[*ones, *box.values()],
        steps=steps if max(steps) > 1 else None,
        paired=multicast or None,
        once=evict_first or None,
    )
