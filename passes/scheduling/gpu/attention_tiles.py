"""Chooses the configuration of attention: wgmma, mma.sync or SIMT, the tile shape, and the pipeline stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.domain.matrix import make_accumulator_layout
from gaia.dialects.elements import HALF_DTYPES, dtype_of, get_compute_dtype
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import NO_TENSOR_CORES
from gaia.dialects.rounding import largest_power_of_two_divisor, next_power_of_two, round_up
from gaia.dialects.target import WARPGROUP_SIZE, Target
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.strided_views import MAX_TMA_RANK, StridedView
from gaia.passes.scheduling.common.attention_masks import AttentionMask
from gaia.passes.scheduling.gpu.attention import AttentionConfig, OperandBuffer
from gaia.passes.scheduling.gpu.attention_tile_order import QueryTileOrder
from gaia.passes.scheduling.gpu.matmul_costs import MAX_SWIZZLE_BYTES
from gaia.passes.scheduling.gpu.matmul_tiles import choose_store_layout
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling

MAX_HEAD_SIZE = 256
_BARRIER_BYTES = 1024

_REGISTERS_PER_THREAD = {(128, 1): 232, (192, 1): 160, (64, 2): 224, (64, 1): 248}
"""The registers of a consumer thread, by queries per tile and workgroups per SM."""

_MAX_HEAD_SIZE_AT_512_THREADS = 128
"""With 512 threads on an SM, each starts with 128 registers, and any one instruction must fit in those."""

_RESERVED_REGISTERS = 32
"""The registers of a thread for everything but the scores, the weights and the accumulators."""

_CACHE_OVERFLOW_RATIO = 1.03
"""The slowdown of an order whose keys exceed their share of the L2 cache."""

_LONG_STEP_RATIO = 1.03
"""The slowdown of a step with more than 128 keys."""

_TILE_OVERHEAD_KEYS = 100
"""The prologue and epilogue of a tile take as long as this many keys."""

_IMBALANCE_WAVES = 0.4
"""The time lost to load imbalance when tiles have unequal costs."""

_CACHE_TO_KV_RATIO = 3
"""The size of the L2 cache over the keys and values that concurrent batches may keep in it."""

_MAX_CONCURRENT_BATCHES = 1024
"""Bounds the search for a tile order."""

_MAX_SIMULATED_ORDERS = 6
"""Only the orders with the most concurrent batches have their makespan computed."""

_MAX_STEP_KEYS = 192
"""The most keys of one wgmma step."""

_MIN_STEP_KEYS = 48
"""The fewest keys of one wgmma step, unless there are fewer in all."""

_MAX_NARROW_HEAD_ELEMENTS = 128
"""Up to this sum of the key and value widths, attention is bound by the softmax."""

_TILE_COST_RATIOS = {(128, 1): 1.0, (192, 1): 1.45, (64, 2): 1.15, (64, 1): 0.75}
"""The time of a step relative to one of 128 queries, by queries per tile and workgroups per SM."""

_NARROW_TILE_COST_RATIOS = _TILE_COST_RATIOS | {(192, 1): 1.35, (64, 2): 1.02}
"""The same for narrow heads."""

_RESCALED_COLUMNS_PER_KEY = 6
"""Rescaling this many accumulator columns takes as long as one key."""

_MAX_SHORT_STEP_KEYS = 128
"""A longer step amortizes the rescaling no further."""


def choose_attention_config(
    attention: AttentionProblem, target: Target, candidate_index: int = 0
) -> AttentionConfig | None:
    """Return None unless Q, K and V are strided views of the types in which they are multiplied, and some tile fits."""
    views = [view for operand in range(3) if (view := attention.find_operand_view(operand))]
    width = max(extent_of(attention.head_axis), extent_of(attention.value_axis))
    if len(views) < 3 or target.is_cpu or width > MAX_HEAD_SIZE:
        return None
    q, k, v = (dtype_of(view.tensor) for view in views)
    if (
        q != k
        or v != (attention.weight_dtype or dtype_of(attention.weighted_sum))
        or get_compute_dtype(q) != dtype_of(attention.dot)
    ):
        return None
    tiler = AttentionTiler(attention, target, views)
    if (
        target.has_tensor_cores
        and q in HALF_DTYPES
        and v in HALF_DTYPES
        and NO_TENSOR_CORES not in attention.accesses.node.attributes
    ):
        uses_tma = target.has_tma and all(len(view.dimensions) <= MAX_TMA_RANK for view in views)
        if uses_tma:
            return tiler.make_wgmma_config(*tiler.rank_tile_shapes()[: candidate_index + 1][-1])
        return tiler.choose_warp_mma_config()
    return tiler.choose_simt_config()


class AttentionTiler:
    def __init__(self, attention: AttentionProblem, target: Target, views: Sequence[StridedView]) -> None:
        self.attention = attention
        self.target = target
        self.views = views
        self.mask = AttentionMask(attention)
        self.padded_widths = [round_up(extent_of(columns), 32) for _, columns in attention.operand_axes]
        """The columns of the Q, K and V tiles. Those past the operand's extent are 0."""
        self.batch_size = count_iterations(attention.batch_axes)
        self.query_count = extent_of(attention.query_axis)

    def make_buffers(self, queries: int, keys: int, stage_counts: Sequence[int]) -> tuple[OperandBuffer, ...]:
        def make_buffer(view: StridedView, stage_count: int, height: int, width: int) -> OperandBuffer:
            row_bytes = width * dtype_of(view.tensor).itemsize
            swizzle = 0 if height % 8 else min(largest_power_of_two_divisor(row_bytes), MAX_SWIZZLE_BYTES)
            return OperandBuffer(view, (stage_count, height, width), swizzle)

        return tuple(map(make_buffer, self.views, stage_counts, (queries, keys, keys), self.padded_widths))

    def count_free_shared_bytes(self, queries: int, keys: int, stage_counts: Sequence[int], occupancy: int = 1) -> int:
        """Return the shared memory that remains to a workgroup after its buffers; negative if they do not fit."""
        used_bytes = sum(
            prod(buffer.shape) * dtype_of(buffer.view.tensor).itemsize
            for buffer in self.make_buffers(queries, keys, stage_counts)
        )
        return self.target.shared_bytes // occupancy - used_bytes - _BARRIER_BYTES * occupancy * self.target.has_tma

    def choose_tile_order(self, queries: int, keys: int, workgroup_count: int | None = None) -> QueryTileOrder:
        """Return the best-balanced order among those whose keys about fit in the L2 cache."""
        attention = self.attention
        step_counts = self.mask.count_key_tiles(queries, keys)
        key_axes = attention.accesses.axes_of[attention.operands[1]]
        key_sharers = prod(extent_of(axis) for axis in attention.batch_axes if axis not in key_axes)
        kv_bytes = extent_of(attention.key_axis) * sum(self.padded_widths[1:]) * dtype_of(self.views[1].tensor).itemsize
        max_batches = max(self.target.cache_bytes // _CACHE_TO_KV_RATIO // kv_bytes, 1) * key_sharers
        tile_count = self.batch_size * len(step_counts)
        batch_counts = [
            count
            for count in range(1, min(2 * max_batches, self.batch_size, _MAX_CONCURRENT_BATCHES) + 1)
            if self.batch_size % count == 0
        ]
        orders = [
            QueryTileOrder(
                self.batch_size,
                len(step_counts),
                count,
                min(workgroup_count or tile_count, tile_count),
                bool(step_counts[-1] >= step_counts[0]),
            )
            for count in batch_counts
        ]
        if step_counts.min() == step_counts.max():
            return orders[0]
        if workgroup_count is None:
            return [order for order in orders if order.concurrent_batches <= max_batches][-1]

        def estimate_time(order: QueryTileOrder) -> float:
            slowdown = _CACHE_OVERFLOW_RATIO if order.concurrent_batches > max_batches else 1
            return order.compute_makespan(step_counts + 1) * slowdown

        return min(orders[::-1][:_MAX_SIMULATED_ORDERS], key=estimate_time)

    def make_tensor_core_config(
        self, queries: int, keys: int, stage_counts: Sequence[int], workgroup_count: int | None = None
    ) -> AttentionConfig:
        """Each warp takes 16 queries, so their maxima and sums never leave the warp."""
        attention = self.attention
        width = self.padded_widths[2]
        accumulator_layout = make_accumulator_layout(queries // 16, 1, queries, width)
        store_layout = choose_store_layout(
            attention.accesses, accumulator_layout, AxisTiling((attention.value_axis,), width), width
        )
        return AttentionConfig(
            buffers=self.make_buffers(queries, keys, stage_counts),
            thread_count=2 * queries,
            score_layout=make_accumulator_layout(queries // 16, 1, queries, keys),
            accumulator_layout=accumulator_layout,
            epilogue_layout=store_layout
            if store_layout.get_digits(-2) == accumulator_layout.get_digits(-2)
            else accumulator_layout,
            tile_order=self.choose_tile_order(queries, keys, workgroup_count),
        )

    def rank_tile_shapes(self) -> list[tuple[int, int, int]]:
        """Return each (queries, keys, workgroups per SM) that fits, in order of estimated cost."""
        max_keys = min(round_up(extent_of(self.attention.key_axis), 16), _MAX_STEP_KEYS)
        shapes = [
            (queries, keys, occupancy)
            for (queries, occupancy), register_count in _REGISTERS_PER_THREAD.items()
            if (2 * queries + WARPGROUP_SIZE) * occupancy < 512
            or self.padded_widths[2] <= _MAX_HEAD_SIZE_AT_512_THREADS
            for keys in range(min(max_keys, _MIN_STEP_KEYS), max_keys + 1, 16)
            if 3 * keys // 4 + self.padded_widths[2] // 2 + _RESERVED_REGISTERS <= register_count
            and self.count_free_shared_bytes(queries, keys, (1, 2, 2), occupancy) >= 0
        ]
        return sorted(shapes, key=lambda shape: self.estimate_cost(*shape))

    def estimate_cost(self, queries: int, keys: int, occupancy: int) -> float:
        """Return the estimated time, in units of one key against 128 queries.

        Narrow heads are bound by the softmax, which a third warpgroup hides. A single warpgroup overlaps nothing.
        """
        step_counts = self.mask.count_key_tiles(queries, keys)
        is_narrow = sum(self.padded_widths[1:]) <= _MAX_NARROW_HEAD_ELEMENTS
        relative_costs = _NARROW_TILE_COST_RATIOS if is_narrow else _TILE_COST_RATIOS
        # Each step rescales the accumulators, and nothing overlaps with the start and the end of a tile.
        rescale_ratio = self.padded_widths[2] / _RESCALED_COLUMNS_PER_KEY / min(keys, _MAX_SHORT_STEP_KEYS)
        step_cost = keys * (1 + rescale_ratio) * (_LONG_STEP_RATIO if keys > _MAX_SHORT_STEP_KEYS else 1)
        tile_costs = (step_counts * step_cost + _TILE_OVERHEAD_KEYS) * relative_costs[queries, occupancy]
        wave_count = self.batch_size * len(step_counts) / (self.target.compute_unit_count * occupancy)
        effective_waves = ceil(wave_count) if step_counts.min() == step_counts.max() else wave_count + _IMBALANCE_WAVES
        return float(max(tile_costs.max(), effective_waves * tile_costs.mean()))

    def make_wgmma_config(self, queries: int, keys: int, occupancy: int) -> AttentionConfig:
        stage_counts = next(
            candidate
            for candidate in ((2, 3, 3), (2, 2, 2), (1, 2, 2))
            if self.count_free_shared_bytes(queries, keys, candidate, occupancy) >= 0
        )
        config = self.make_tensor_core_config(queries, keys, stage_counts, self.target.compute_unit_count * occupancy)
        return replace(config, overlaps_softmax=True, occupancy=occupancy)

    def choose_warp_mma_config(self) -> AttentionConfig | None:
        large_shapes = [(128, 64)] if self.query_count > 64 and max(self.padded_widths) <= 128 else []
        for shape in (*large_shapes, (64, 64), (64, 32), (64, 16)):
            if self.count_free_shared_bytes(*shape, (1, 2, 2)) >= 0:
                return self.make_tensor_core_config(*shape, (1, 2, 2))
        return None

    def choose_simt_config(self) -> AttentionConfig | None:
        """Multiply with scalar FMAs. The weights pass from the QK matmul to the PV matmul through shared memory."""
        width = self.padded_widths[2]
        itemsize = dtype_of(self.attention.weighted_sum).itemsize
        target = self.target
        stage_counts = (1, *[2 if target.has_async_copy else 1] * 2)
        max_queries = max(next_power_of_two(self.query_count), 16)
        for queries, keys in ((128, 64), (64, 64), (64, 32), (32, 32), (32, 16), (16, 16), (16, 8), (8, 8), (4, 4)):
            lane_count = min(keys, 16)
            thread_rows = min(queries, target.max_threads // lane_count, 16)
            vector_width = 4 if width % (4 * lane_count) == 0 else 2
            fits = (
                self.count_free_shared_bytes(queries, keys, stage_counts) >= queries * keys * itemsize
                and queries * width * itemsize <= 256 * thread_rows * lane_count
            )
            if fits and queries <= max_queries:
                row_digits = [register_digit(queries // thread_rows), thread_digit(thread_rows, lane_count)]
                accumulator_layout = Layout.of(
                    row_digits,
                    [
                        register_digit(width // (lane_count * vector_width)),
                        thread_digit(lane_count),
                        register_digit(vector_width),
                    ],
                )
                score_layout = Layout.of(row_digits, [register_digit(keys // lane_count), thread_digit(lane_count)])
                buffers = self.make_buffers(queries, keys, stage_counts)
                return AttentionConfig(
                    buffers,
                    thread_rows * lane_count,
                    score_layout,
                    accumulator_layout,
                    accumulator_layout,
                    self.choose_tile_order(queries, keys),
                )
        return None
