"""The cost model that ranks the tilings of a matmul, including TMA multicast and the ping-pong schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from xdsl.ir import SSAValue

from gaia.dialects.index import count_iterations
from gaia.dialects.rounding import ceil_divide, next_power_of_two, round_up
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.analysis.strided_views import StridedView
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling, choose_box_tiling

MAX_SWIZZLE_BYTES = 128
"""The widest swizzle mode, and therefore the length of one K step."""

OperandViews = dict[SSAValue, StridedView]
MnTilings = tuple[AxisTiling, AxisTiling]

_MAX_TMA_BOX_ELEMENTS = 256
"""The limit on each dimension of a TMA box."""

_INSTRUCTIONS_PER_MATMUL = 4
"""The instructions of a body that belong to each matmul, and so not to the epilogue."""

_EFFICIENT_STORE_BYTES = 64
"""Stores of shorter contiguous runs are slower in proportion."""

_EXPOSED_LOAD_FRACTION = 1 / 8
"""The fraction of the load time that arithmetic does not hide."""

_WGMMA_ROWS = 64
"""The M extent of one wgmma instruction."""

_CLUSTER_OVERHEAD_TILES = 4
"""The fixed cost of multicast, in units of the fixed cost of one tile."""

_MAX_SMALL_K_ELEMENTS = 128
"""Up to this K, a matmul with a trivial epilogue is bound by memory."""

_MAX_TRIVIAL_EPILOGUE_INSTRUCTIONS = 4
"""An epilogue this short adds nothing to the time of its stores."""


def _choose_axis_tiling(
    problem: MatmulProblem, views: OperandViews, mn_index: int, size: int, itemsize: int
) -> AxisTiling | None:
    """Return a tiling of M (`mn_index` 0) or N (1) with `size` points a tile, or None if the operands allow none."""
    axes = problem.mn_axes[mn_index]
    operand_views = [views[value] for value in problem.operand_values[mn_index] if value in views]
    if not operand_views:
        return AxisTiling(axes, size) if size == next_power_of_two(size) else None
    fits_swizzle = size * itemsize % MAX_SWIZZLE_BYTES == 0 or size * itemsize in (32, 64)
    if any(view.contiguous_axis in axes for view in operand_views) and not fits_swizzle:
        return None
    if len(operand_views) < len(problem.operand_values[mn_index]) and size != next_power_of_two(size):
        return None
    tileable_axes = [
        axis
        for axis in axes
        if all(axis in problem.find_tileable_axes(view, mn_index, problem.k_axes[-1]) for view in operand_views)
    ]
    steps = [
        dimension.coefficients[axis]
        for view in operand_views
        for dimension in view.dimensions
        for axis in dimension.filter_axes(tileable_axes)
    ]
    tiling = choose_box_tiling(axes, size, tileable_axes, _MAX_TMA_BOX_ELEMENTS // max(steps, default=1))
    return (
        tiling if tiling and tiling.box and max(tiling.box) * max(steps, default=1) <= _MAX_TMA_BOX_ELEMENTS else None
    )


@dataclass(frozen=True)
class MatmulTiling:
    mn_tilings: MnTilings
    multicast_axis: int | None = None
    uses_ping_pong: bool = False

    def count_tiles(self, problem: MatmulProblem, fill_ratio: float = 1) -> int:
        """Return the number of tiles that run when each dynamic size is `fill_ratio` of its upper bound."""
        total = count_iterations(problem.batch_axes)
        for mn_index, (axis_tiling, capacity) in enumerate(zip(self.mn_tilings, problem.dynamic_bounds, strict=True)):
            sequence_count = axis_tiling.count_sequences(capacity) if capacity else 1
            count = (
                sequence_count * ceil(axis_tiling.tile_count // sequence_count * fill_ratio)
                if capacity
                else axis_tiling.tile_count
            )
            total *= count + (count % 2 if self.multicast_axis == mn_index else 0)
        return total

    def count_workgroups(self, problem: MatmulProblem, max_count: int) -> int:
        """Return the fewest workgroups that need no extra wave, which leaves each more cache and more power."""
        tile_count = self.count_tiles(problem)
        cluster_size = 1 if self.multicast_axis is None else 2
        balanced_count = ceil_divide(tile_count, ceil_divide(tile_count, max_count))
        return round_up(min(tile_count, max_count) if any(problem.dynamic_bounds) else balanced_count, cluster_size)


@dataclass(frozen=True)
class CostCoefficients:
    """The coefficients of the cost model, in the time of one FMA."""

    per_load: int
    """For one operand element. Loads overlap with the multiplication."""
    per_store: int
    """For one result element."""
    per_instruction: int
    """For one epilogue instruction on one element."""
    per_tile: int
    min_efficient_rows: int
    """A tile with fewer rows multiplies no faster than one with this many."""


TENSOR_CORE_COSTS_IN_FMAS = CostCoefficients(
    per_load=76, per_store=256, per_instruction=22, per_tile=1 << 20, min_efficient_rows=76
)
SIMT_COSTS_IN_FMAS = CostCoefficients(
    per_load=24, per_store=32, per_instruction=0, per_tile=1 << 16, min_efficient_rows=0
)

_SAMPLE_FILL_RATIOS = 0.15, 0.25, 0.4, 0.6, 0.9
"""Ratios of a dynamic size to its upper bound. A tiling should be close to the best at each."""

_PING_PONG_SLOWDOWN_RATIOS = 1.03, 1.3
"""How much longer one warpgroup takes than two: for the main loop, and for the epilogue."""

_MULTICAST_EPILOGUE_RATIO = 1.8
"""The factor on epilogue arithmetic when each workgroup of a cluster also waits for the other's epilogue."""


_MULTICAST_SLOWDOWN_RATIO = 1.04
"""A cluster of two runs at the speed of its slower workgroup."""

_WGMMA_OPERAND_READ_RATIO = 0.62
"""The time to read an operand row from shared memory, over the time to multiply by one column."""


def rank_tilings(
    problem: MatmulProblem,
    views: OperandViews,
    shapes: Sequence[tuple[int, int]],
    itemsize: int,
    compute_unit_count: int,
    costs: CostCoefficients,
    allow_multicast: bool = False,
    max_ping_pong_area: int = 0,
) -> list[MatmulTiling]:
    """Return the tilings of `shapes`, cheapest first, with ping-pong variants of up to `max_ping_pong_area` elements.

    The cost counts whole waves, since the last one may not fill the device.
    """
    axis_tilings = {
        key: _choose_axis_tiling(problem, views, *key, itemsize)
        for key in {key for shape in shapes for key in enumerate(shape)}
    }
    matmul_count = sum(len(matmul_sum.operand_pairs) for matmul_sum in problem.sums)
    load_weights = [
        sum(2 if value in views and not views[value].is_cache_line_aligned else 1 for value in values)
        for values in problem.operand_values
    ]

    epilogue_instructions = max(problem.accesses.static_instructions - _INSTRUCTIONS_PER_MATMUL * matmul_count, 0)

    def estimate_cost(tiling: MatmulTiling, fill_ratio: float) -> float:
        mn_tilings = tiling.mn_tilings
        wave_count = ceil_divide(tiling.count_tiles(problem, fill_ratio), compute_unit_count)
        load_fractions = [0.5 if tiling.multicast_axis == 1 - mn_index else 1 for mn_index in (0, 1)]
        tile_sizes = [axis_tiling.tile_size for axis_tiling in mn_tilings]
        load_cost = costs.per_load * sum(map(prod, zip(tile_sizes, load_weights, load_fractions, strict=True)))
        area = mn_tilings[0].tile_size * mn_tilings[1].tile_size
        store_penalty = max(_EFFICIENT_STORE_BYTES // (mn_tilings[1].contiguous_length * itemsize), 1)
        effective_rows = max(mn_tilings[0].tile_size, costs.min_efficient_rows)
        step_cost = (
            max(effective_rows * mn_tilings[1].tile_size * matmul_count, load_cost) + load_cost * _EXPOSED_LOAD_FRACTION
        )
        main_loop_cost = step_cost * problem.k_size
        store_cost = area * costs.per_store * store_penalty
        epilogue_factor = (
            _MULTICAST_EPILOGUE_RATIO if tiling.uses_ping_pong and tiling.multicast_axis is not None else 1
        )
        epilogue_cost = store_cost + area * costs.per_instruction * epilogue_instructions * epilogue_factor
        if tiling.uses_ping_pong:
            # Each wgmma reads 64 rows from shared memory again, which limits tiles with few columns.
            read_slowdown = max(
                _WGMMA_OPERAND_READ_RATIO * (_WGMMA_ROWS + mn_tilings[1].tile_size) / mn_tilings[1].tile_size, 1
            )
            main_loop_cost *= _PING_PONG_SLOWDOWN_RATIOS[0] * read_slowdown
            epilogue_cost *= _PING_PONG_SLOWDOWN_RATIOS[1]
            overlapped_cost = max(main_loop_cost, store_cost, (main_loop_cost + epilogue_cost) / 2)
            cost = wave_count * overlapped_cost + min(main_loop_cost, epilogue_cost)
            cost += costs.per_tile
        else:
            cost = wave_count * (main_loop_cost + epilogue_cost + costs.per_tile)
        return (
            cost
            if tiling.multicast_axis is None
            else _MULTICAST_SLOWDOWN_RATIO * cost + _CLUSTER_OVERHEAD_TILES * costs.per_tile
        )

    tilings = [
        MatmulTiling((rows, columns), multicast_axis)
        for rows, columns in ((axis_tilings[0, rows], axis_tilings[1, columns]) for rows, columns in shapes)
        for multicast_axis in ((None, 0, 1) if allow_multicast else (None,))
        if rows and columns
    ]
    # A small-K matmul with a trivial epilogue is bound by memory, so ping-pong has nothing to hide.
    can_overlap = problem.k_size > _MAX_SMALL_K_ELEMENTS or epilogue_instructions > _MAX_TRIVIAL_EPILOGUE_INSTRUCTIONS
    tilings += [
        replace(tiling, uses_ping_pong=True)
        for tiling in tilings
        if can_overlap
        and tiling.mn_tilings[0].tile_size * tiling.mn_tilings[1].tile_size <= max_ping_pong_area
        and tiling.count_tiles(problem) > compute_unit_count
    ]
    fill_ratios = _SAMPLE_FILL_RATIOS if any(problem.dynamic_bounds) else (1,)
    return sorted(tilings, key=lambda tiling: prod(estimate_cost(tiling, fill_ratio) for fill_ratio in fill_ratios))
