"""Chooses the configuration of a matmul: tensor cores or SIMT, the tile shape, and how tiles load."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from math import gcd, prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Digit, Layout, register_digit, thread_digit
from gaia.dialects.domain.matrix import make_accumulator_layout
from gaia.dialects.elements import F64, HALF_DTYPES, DType, dtype_of
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.rounding import ceil_divide, clamp, largest_power_of_two_divisor, next_power_of_two, round_up
from gaia.dialects.target import WARP_SIZE, MmaScope, Target
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.scheduling.gpu.matmul import MatmulConfig, MatmulOperand
from gaia.passes.scheduling.gpu.matmul_costs import (
    MAX_SWIZZLE_BYTES,
    SIMT_COSTS_IN_FMAS,
    TENSOR_CORE_COSTS_IN_FMAS,
    MnTilings,
    OperandViews,
    rank_tilings,
)
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling

_TILE_SIZES = (128, 64, 32, 16)

_RESERVED_SHARED_BYTES = 1024
"""Shared memory that is left for mbarriers and alignment."""

_MAX_UNPROMOTED_K_SIZE = 256
"""Past this K, the truncation in tensor core accumulators would show in an f32 result."""

_MAX_TMA_STAGES = 8
"""The most stages of a TMA pipeline."""

_LONG_K_ELEMENTS = 1024
"""The K from which the main loop dominates the time of a tile."""

_MIN_STREAMED_ROWS_PER_SM = 32
"""With fewer rows, a narrow matmul does not saturate memory bandwidth."""

_MAX_STREAMED_COLUMNS = 32
"""The largest N of a bandwidth-bound matmul."""

_SIMT_STEP_BYTES = 8192
"""The operand bytes of one K step with synchronous copies and a long K."""


def choose_matmul_config(problem: MatmulProblem, target: Target, candidate_index: int = 0) -> MatmulConfig:
    """Return the configuration at `candidate_index` in order of estimated cost, or the last if there are fewer."""
    if problem.half_dtype and target.find_mma(problem.half_dtype):
        return _choose_tensor_core_config(problem, target, problem.half_dtype, candidate_index)
    return _choose_simt_config(problem, target, dtype_of(problem.sums[0].value), candidate_index)


def _make_k_tiling(problem: MatmulProblem, views: OperandViews, size: int) -> AxisTiling:
    return AxisTiling(problem.k_axes, size, (*[1] * (len(problem.k_axes) - 1), size) if views else None)


def _make_operands(
    problem: MatmulProblem,
    views: OperandViews,
    mn_tilings: MnTilings,
    k_tile_size: int,
    dtype: DType,
    thread_count: int,
    target: Target,
    is_swizzled: bool,
) -> tuple[MatmulOperand, ...]:
    operands = []
    for mn_index, value in problem.iter_operands():
        is_k_major = is_swizzled and problem.is_k_major(value)
        contiguous_size = k_tile_size if is_k_major else mn_tilings[mn_index].tile_size
        swizzle = min(contiguous_size * dtype.itemsize, MAX_SWIZZLE_BYTES) if is_swizzled else 0
        source = views.get(value) or _choose_load_layout(
            problem, mn_index, value, (mn_tilings[mn_index].tile_size, k_tile_size), thread_count, target
        )
        operands.append(MatmulOperand(value, mn_index, is_k_major, swizzle, source))
    return tuple(operands)


def _choose_load_layout(
    problem: MatmulProblem, mn_index: int, value: SSAValue, shape: tuple[int, int], thread_count: int, target: Target
) -> Layout:
    """Return the layout of an [M or N, K] operand tile, with adjacent threads along the axis contiguous in memory."""
    is_k_major = problem.is_k_major(value)
    load = problem.find_primary_load(value)
    axes = problem.k_axes if is_k_major else problem.mn_axes[mn_index]
    row_count, length = shape if is_k_major else shape[::-1]
    point_count = count_iterations(axes)
    width = problem.accesses.choose_vector_width(axes, target.vector_bytes, True, [load]) if load else 1
    width = min(width, largest_power_of_two_divisor(point_count), length, max(row_count * length // thread_count, 1))
    lane_count = min(length // width, thread_count)
    thread_rows = min(thread_count // lane_count, row_count)
    digits = (
        [register_digit(row_count // thread_rows), thread_digit(thread_rows, lane_count)],
        [register_digit(length // (lane_count * width)), thread_digit(lane_count), register_digit(width)],
    )
    return Layout.of(*(digits if is_k_major else digits[::-1]))


def _choose_tensor_core_config(
    problem: MatmulProblem, target: Target, dtype: DType, candidate_index: int
) -> MatmulConfig:
    uses_wgmma = target.find_mma(dtype, MmaScope.WARPGROUP) is not None
    k_tile_size = MAX_SWIZZLE_BYTES // 2
    views = problem.views
    promotes_partial_sums = problem.k_size > _MAX_UNPROMOTED_K_SIZE and any(
        dtype_of(store.tensor) not in HALF_DTYPES for store in problem.stores
    )
    uses_tma = target.has_tma and len(views) == len(list(problem.iter_operands()))
    max_width = max(
        (256 if uses_tma else 128) // next_power_of_two(len(problem.sums) * (1 + promotes_partial_sums)), 16
    )
    widths = [*range(256, 63, -32), 56, 48, 32, 16] if uses_wgmma else list(_TILE_SIZES)
    shapes = [shape for shape in product((128, 64), widths) if shape[1] <= max_width]
    available_bytes = (target.shared_bytes - _RESERVED_SHARED_BYTES) // (1 if uses_tma else 2)
    is_streaming = uses_tma and _is_bandwidth_bound(problem, target)
    if is_streaming:
        k_tile_size = 4 * k_tile_size
        shapes = [shape for shape in shapes if shape[0] == 64 and shape[1] <= _MAX_STREAMED_COLUMNS]

    def count_stage_bytes(sizes: Iterable[int]) -> int:
        row_count = sum(size * len(values) for size, values in zip(sizes, problem.operand_values, strict=True))
        return 2 * k_tile_size * row_count

    shapes = [shape for shape in shapes if 2 * count_stage_bytes(shape) <= available_bytes] or shapes[-1:]
    allow_multicast = uses_tma and not is_streaming
    ping_pong_area = allow_multicast * 64 * max_width
    ranked_tilings = rank_tilings(
        problem,
        views,
        shapes,
        2,
        target.compute_unit_count,
        TENSOR_CORE_COSTS_IN_FMAS,
        allow_multicast,
        ping_pong_area,
    )
    if not ranked_tilings:
        views = {}
        uses_tma = False
        ranked_tilings = rank_tilings(problem, views, shapes, 2, target.compute_unit_count, TENSOR_CORE_COSTS_IN_FMAS)
    tiling = ranked_tilings[min(candidate_index, len(ranked_tilings) - 1)]
    mn_tilings = tiling.mn_tilings
    rows = mn_tilings[0].tile_size
    columns = mn_tilings[1].tile_size
    row_warps, column_warps = (rows // 16, 1) if uses_wgmma or columns < 64 else (rows // 32, 2)
    row_warps = 4 if tiling.uses_ping_pong else row_warps
    thread_count = WARP_SIZE * row_warps * column_warps
    layout = make_accumulator_layout(row_warps, column_warps, rows, columns)
    wave_count = ceil_divide(tiling.count_tiles(problem), target.compute_unit_count)
    step_count = _make_k_tiling(problem, views, k_tile_size).tile_count * wave_count
    max_stages = (
        min(_MAX_TMA_STAGES, step_count + 2)
        if uses_tma
        else 3
        if len(views) == len(list(problem.iter_operands()))
        else 2
    )
    persistent_workgroups = tiling.count_workgroups(problem, target.compute_unit_count) if uses_tma else None
    return MatmulConfig(
        batch_axes=problem.batch_axes,
        mn_tilings=mn_tilings,
        k_tiling=_make_k_tiling(problem, views, k_tile_size),
        operands=_make_operands(problem, views, mn_tilings, k_tile_size, dtype, thread_count, target, is_swizzled=True),
        sums=problem.sums,
        dtype=dtype,
        stage_count=clamp(available_bytes // count_stage_bytes((rows, columns)), 1, max_stages),
        thread_count=thread_count,
        accumulator_layout=layout,
        # Longer runs are worth their shuffles only if the main loop is short.
        epilogue_layout=choose_store_layout(
            problem.accesses,
            layout,
            mn_tilings[1],
            columns // column_warps,
            128 if problem.k_size <= _LONG_K_ELEMENTS else 64,
        ),
        promotes_partial_sums=promotes_partial_sums,
        persistent_workgroups=target.compute_unit_count if is_streaming else persistent_workgroups,
        k_stagger=int(is_streaming),
        multicast_axis=tiling.multicast_axis,
        uses_ping_pong=tiling.uses_ping_pong,
    )


def _is_bandwidth_bound(problem: MatmulProblem, target: Target) -> bool:
    """Whether reading the left operands dominates the time. That is fastest in long contiguous runs of each row."""
    rows, columns = problem.mn_sizes
    k_axis = problem.k_axes[-1]
    is_k_major = all(problem.is_k_major(value) for value in problem.operand_values[0])
    is_zero_padded = all(view.is_zero_padded(k_axis) for view in problem.views.values())
    is_large = extent_of(k_axis) >= _LONG_K_ELEMENTS and rows >= _MIN_STREAMED_ROWS_PER_SM * target.compute_unit_count
    return columns <= _MAX_STREAMED_COLUMNS and is_large and is_k_major and is_zero_padded and len(problem.sums) <= 2


def choose_store_layout(
    accesses: AccessAnalysis, layout: Layout, columns: AxisTiling, warp_columns: int, run_bytes: int = 64
) -> Layout:
    """Return the epilogue layout for accumulators in `layout`, which holds runs of 8 columns.

    Lanes exchange registers by shuffles until each store of a warp writes `run_bytes` contiguous bytes.
    """
    stores = accesses.stores
    width = accesses.choose_vector_width(columns.axes, 16, True, stores)
    width = gcd(width, columns.contiguous_length, 8)
    itemsize = max(store.itemsize for store in stores)
    lane_count = clamp(run_bytes // (width * itemsize), 4, 16)
    lane_count = min(
        lane_count,
        next_power_of_two(ceil_divide(columns.contiguous_length, width)),
        largest_power_of_two_divisor(warp_columns) // width,
    )
    primary_access = accesses.find_primary_access(stores)
    if (
        lane_count < 4
        or primary_access is None
        or primary_access.fastest_axis not in columns.axes
        or (width >= 2 and itemsize >= 4)
    ):
        return layout
    *outer_rows, _ = layout.get_digits(-2)
    outer_columns = [digit for digit in layout.get_digits(-1)[:1] if digit.stride >= WARP_SIZE]
    return Layout.of(
        [*outer_rows, thread_digit(WARP_SIZE // lane_count, lane_count), register_digit(lane_count // 4)],
        [
            *outer_columns,
            register_digit(warp_columns // (lane_count * width)),
            thread_digit(lane_count),
            register_digit(width),
        ],
    )


def _choose_simt_config(problem: MatmulProblem, target: Target, dtype: DType, candidate_index: int) -> MatmulConfig:
    """Return a configuration that multiplies with scalar FMAs, or with the f64 MMA instruction where it applies.

    Operands are pipelined if the target has asynchronous copies.
    """
    lane_count = 16
    copyable_operands = [
        value for value in problem.views if dtype_of(problem.views[value].tensor) == dtype and dtype.itemsize >= 4
    ]
    uses_async_copy = target.has_async_copy and len(copyable_operands) == len(list(problem.iter_operands()))
    # A workgroup that has an SM to itself has the registers for twice the accumulators.
    accumulator_words = len(problem.sums) * (
        1 if uses_async_copy and target.find_mma(F64) else max(dtype.itemsize // 4, 1)
    )
    views, k_tile_size = (problem.views, MAX_SWIZZLE_BYTES // dtype.itemsize) if uses_async_copy else ({}, 16)
    shapes = [
        shape
        for shape in product(_TILE_SIZES, _TILE_SIZES)
        if prod(shape) * accumulator_words <= max(128 * 128, 256 * accumulator_words)
    ]
    ranked_tilings = rank_tilings(problem, views, shapes, dtype.itemsize, target.compute_unit_count, SIMT_COSTS_IN_FMAS)
    if not ranked_tilings:
        views = {}
        uses_async_copy = False
        ranked_tilings = rank_tilings(
            problem, views, shapes, dtype.itemsize, target.compute_unit_count, SIMT_COSTS_IN_FMAS
        )
    tiling = ranked_tilings[min(candidate_index, len(ranked_tilings) - 1)]
    mn_tilings = tiling.mn_tilings
    bytes_per_k = dtype.itemsize * sum(mn_tilings[mn_index].tile_size for mn_index, _ in problem.iter_operands())
    has_k_major_operand = any(problem.is_k_major(value) for _, value in problem.iter_operands())
    # Transposing stores cause bank conflicts without a swizzle. Those cost least in the smallest tiles.
    is_swizzled = uses_async_copy or (
        target.has_async_copy
        and has_k_major_operand
        and dtype.itemsize >= 4
        and prod(axis_tiling.tile_size for axis_tiling in mn_tilings) > 32 * 32
    )
    k_extent = extent_of(problem.k_axes[-1])
    if not uses_async_copy and problem.k_size >= _LONG_K_ELEMENTS and not has_k_major_operand:
        # Each K step waits for its loads, so a small tile takes longer steps.
        k_tile_size = clamp(_SIMT_STEP_BYTES // next_power_of_two(bytes_per_k), 16, 64)
    elif uses_async_copy and 4 * round_up(k_extent, k_tile_size // 2) <= 3 * round_up(k_extent, k_tile_size):
        k_tile_size //= 2
    while k_tile_size > 1 and k_tile_size * bytes_per_k > target.shared_bytes:
        k_tile_size //= 2
    operands = _make_operands(
        problem, views, mn_tilings, k_tile_size, dtype, lane_count * lane_count, target, is_swizzled=is_swizzled
    )

    def make_digits(mn_index: int) -> list[Digit]:
        """Adjacent threads read adjacent rows of a K-major operand, and adjacent vectors of any other."""
        is_k_major = any(operand.is_k_major for operand in operands if operand.mn_index == mn_index)
        vector_width = (
            1 if is_k_major else min(mn_tilings[mn_index].tile_size // lane_count, max(16 // dtype.itemsize, 2), 4)
        )
        return [
            register_digit(mn_tilings[mn_index].tile_size // (lane_count * vector_width)),
            thread_digit(lane_count, lane_count // lane_count**mn_index),
            register_digit(vector_width),
        ]

    uses_f64_mma = (
        uses_async_copy
        and target.find_mma(F64)
        and dtype == F64
        and min(axis_tiling.tile_size for axis_tiling in mn_tilings) >= 64
    )
    layout = (
        make_accumulator_layout(4, 2, *(axis_tiling.tile_size for axis_tiling in mn_tilings))
        if uses_f64_mma
        else Layout.of(make_digits(0), make_digits(1))
    )
    return MatmulConfig(
        batch_axes=problem.batch_axes,
        mn_tilings=mn_tilings,
        k_tiling=_make_k_tiling(problem, views, k_tile_size),
        operands=operands,
        sums=problem.sums,
        dtype=dtype,
        stage_count=clamp(target.shared_bytes // (2 * k_tile_size * bytes_per_k), 1, 3) if uses_async_copy else 1,
        thread_count=lane_count * lane_count,
        accumulator_layout=layout,
        epilogue_layout=layout,
        persistent_workgroups=target.compute_unit_count if uses_async_copy and target.has_tma else None,
        occupancy=1 if uses_async_copy and target.has_tma else 2,
    )
