"""Chooses the tile of a stencil with a cost model whose unit is one instruction of one thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import dtype_of
from gaia.dialects.operation import get_ints
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, next_power_of_two, round_up
from gaia.dialects.target import REGISTERS_PER_COMPUTE_UNIT, Target
from gaia.passes.analysis.stencil_dataflow import StencilDataflow
from gaia.passes.fusion import costs

MAX_THREAD_REGISTERS = 255

MAX_ROW_INSTRUCTIONS = 1400
"""The instructions of one thread for one row. More would overflow the instruction cache, and compile slowly."""

SATURATION_THREADS = 256
"""An SM with fewer resident threads than this takes no less time."""

_MAX_RESIDENT_THREADS = 1024
_BASE_REGISTERS = 32
"""Registers that a thread needs for addresses and counters."""

_REGISTER_GRANULARITY = 8
_THREAD_GRANULARITY = 128
"""Each of the four partitions of an SM has its own registers, allocated by warp, in multiples of 8 a thread."""

_ROW_OVERHEAD_INSTRUCTIONS = 24
_MIN_ROW_INSTRUCTIONS = 64
_EXCHANGE_INSTRUCTIONS = 2
_BARRIER_INSTRUCTIONS = 160
_MASK_INSTRUCTIONS = 6

_UNHIDDEN_COST_FRACTION = 0.25
"""The part of the smaller of the compute and memory costs that does not overlap the larger."""

_UNROLL_FACTOR = 3
"""Most values live for three rows, so with three copies of the loop body few have to move between registers."""

_MAX_UNROLLED_ROW_INSTRUCTIONS = 900

_GPU_PREFETCH_ROWS = 2
_CPU_PREFETCH_ROWS = 3

_CPU_TILE_ROWS = 64
_CPU_TILE_ROWS_PER_WARMUP_ROW = 16
"""A CPU tile has few rows, so that the next tile finds its pages in the TLB and its halo in the cache."""

_FALLBACK_TILE_ROWS = 64
_FALLBACK_TILE_COLUMNS = 16

_INSTRUCTIONS_PER_BYTE = 1.15 * costs.INSTRUCTIONS_PER_BYTE
"""Streaming down narrow tiles achieves less bandwidth than an elementwise kernel does."""

_GPU_LAUNCH_INSTRUCTIONS = 6 * costs.LAUNCH_INSTRUCTIONS
_CPU_LAUNCH_INSTRUCTIONS = costs.LAUNCH_INSTRUCTIONS // 2

_MAX_1D_WORKGROUP_THREADS = 128
"""The most threads of a workgroup for a stencil of rank 1."""


@dataclass(frozen=True)
class HaloTiling:
    """How tiles cover an axis: each stores `interior_size` points, which start `halo` points after its first."""

    axis: int
    halo: int
    interior_size: int


@dataclass(frozen=True)
class StencilConfig:
    layout: Layout
    thread_count: int
    tilings: tuple[HaloTiling, ...]
    """One for each axis of `layout`."""
    rows_per_tile: int
    """The rows that a workgroup stores along the streaming axis."""
    occupancy: int | None
    cost: float
    load_distance: int
    """How many rows before its first use a load is issued."""
    prefetch_distance: int
    """How many rows before the load its prefetch is issued, or 0 for none."""
    unroll_factor: int


@dataclass(frozen=True)
class ThreadTile:
    """For each axis of a tile: the thread count, and the adjacent points that each thread holds."""

    thread_counts: tuple[int, ...]
    points_per_thread: tuple[int, ...]

    @property
    def layout(self) -> Layout:
        digits = (
            [
                thread_digit(thread_count, prod(self.thread_counts[axis + 1 :])),
                register_digit(self.points_per_thread[axis]),
            ]
            for axis, thread_count in enumerate(self.thread_counts)
        )
        return Layout.of(*digits)


@dataclass(frozen=True)
class ResourceUsage:
    """What a `ThreadTile` requires of a compute unit."""

    row_instructions: int
    """The instructions of one thread for one row. Those of a CPU count once for each lane."""
    occupancy: int
    saturation_threads: int
    """A compute unit with fewer threads than this takes no less time."""
    load_distance: int
    prefetch_distance: int
    unroll_factor: int


def get_tiled_axes(dataflow: StencilDataflow) -> list[int]:
    return sorted({*dataflow.shifted_axes, len(dataflow.shape) - 1} - {dataflow.streaming_axis})


def choose_stencil_config(dataflow: StencilDataflow, target: Target) -> StencilConfig | None:
    """Returns the configuration with the lowest estimated cost, or None if no tile fits in registers."""
    model = _StencilCostModel(dataflow, target)
    configs = [config for tile in _iter_thread_tiles(dataflow, target) if (config := model.make_config(tile))]
    return min(configs, key=lambda config: config.cost, default=None)


def make_fallback_config(dataflow: StencilDataflow) -> StencilConfig:
    """Returns a configuration with one thread per tile, which supports any shifts on any target."""
    axes = get_tiled_axes(dataflow)
    halo = dataflow.halo
    interior_size = _FALLBACK_TILE_COLUMNS if len(axes) == 1 else 1
    tile = ThreadTile((1,) * len(axes), tuple(halo.high[axis] - halo.low[axis] + interior_size for axis in axes))
    return StencilConfig(
        tile.layout,
        thread_count=1,
        tilings=tuple(HaloTiling(axis, -halo.low[axis], interior_size) for axis in axes),
        rows_per_tile=_FALLBACK_TILE_ROWS,
        occupancy=None,
        cost=0,
        load_distance=0,
        prefetch_distance=0,
        unroll_factor=1,
    )


def _iter_thread_tiles(dataflow: StencilDataflow, target: Target) -> Iterator[ThreadTile]:
    rank = len(get_tiled_axes(dataflow))
    if target.is_cpu:
        yield from (ThreadTile((1,), (width,)) for width in (32, 64, 128) if rank == 1)
    elif rank == 1:
        thread_count = target.subgroup_size
        if thread_count == 1:
            thread_count = min(next_power_of_two(dataflow.shape[-1] // 2), _MAX_1D_WORKGROUP_THREADS)
        if thread_count <= target.max_threads:
            yield from (ThreadTile((thread_count,), (width,)) for width in (2, 4, 8, 16))
    elif rank == 2:
        for thread_counts in ((8, 32), (16, 32), (16, 16), (32, 16), (8, 16), (16, 8)):
            if prod(thread_counts) <= target.max_threads:
                yield from (ThreadTile(thread_counts, points) for points in ((1, 2), (1, 4), (2, 4), (4, 4)))


class _StencilCostModel:
    def __init__(self, dataflow: StencilDataflow, target: Target) -> None:
        self.dataflow = dataflow
        self.target = target
        self.axes = get_tiled_axes(dataflow)
        count_words = dataflow.count_register_words
        ops = [op for op in dataflow.ops if op.results[0] in dataflow.required_offsets and count_words(op.results[0])]
        self.instructions_per_point = sum(
            op.scalar_operator.instruction_count * count_words(op.result) for op in ops if type(op) is fused.ApplyOp
        )
        self.instructions_per_point += sum(isinstance(op, fused.HoldsOp | fused.IndexOp) for op in ops)
        self.live_words = sum(
            count_words(value) * dataflow.count_live_rows(value) for value in dataflow.required_offsets
        )
        self.loaded_words = sum(map(count_words, dataflow.loaded_values))
        self.bytes_loaded = sum(dtype_of(value).itemsize for value in dataflow.loaded_values if count_words(value))
        self.bytes_stored = sum(dtype_of(value).itemsize for value in dataflow.results)
        self.exchange_counts = [
            sum(abs(get_ints(op.offsets)[axis]) * count_words(op.input) for op in dataflow.shifts) for axis in self.axes
        ]
        """For each tiled axis: how many edges of a thread's tile come from other threads."""

    def _make_tilings(self, tile: ThreadTile) -> tuple[HaloTiling, ...]:
        """Along the last axis, the halo is rounded up to whole vectors."""
        halo = self.dataflow.halo
        tilings = []
        for axis, thread_count, point_count in zip(self.axes, tile.thread_counts, tile.points_per_thread, strict=True):
            alignment = min(point_count, 4) if axis == self.axes[-1] else 1
            before = round_up(-halo.low[axis], alignment)
            after = round_up(halo.high[axis], alignment)
            tilings.append(HaloTiling(axis, before, thread_count * point_count - before - after))
        return tuple(tilings)

    def _estimate_gpu_usage(self, tile: ThreadTile) -> ResourceUsage | None:
        point_count = prod(tile.points_per_thread)
        thread_count = prod(tile.thread_counts)
        is_one_subgroup = thread_count <= self.target.subgroup_size
        load_distance = int(self.dataflow.streaming_axis is not None)
        words_per_point = self.live_words + (load_distance + 1) * self.loaded_words + 2
        register_count = words_per_point * point_count + _BASE_REGISTERS
        exchanged_words = sum(
            count * point_count // extent
            for count, extent in zip(self.exchange_counts, tile.points_per_thread, strict=True)
        )
        row_instructions = (
            (self.instructions_per_point + self.loaded_words) * point_count
            + _EXCHANGE_INSTRUCTIONS * exchanged_words
            + _ROW_OVERHEAD_INSTRUCTIONS
            + (0 if is_one_subgroup else _BARRIER_INSTRUCTIONS)
        )
        allocation = _THREAD_GRANULARITY * round_up(register_count, _REGISTER_GRANULARITY)
        resident_threads = min(REGISTERS_PER_COMPUTE_UNIT // allocation * _THREAD_GRANULARITY, _MAX_RESIDENT_THREADS)
        occupancy = resident_threads // thread_count
        if register_count > MAX_THREAD_REGISTERS or not occupancy or row_instructions > MAX_ROW_INSTRUCTIONS:
            return None
        return ResourceUsage(
            max(row_instructions, _MIN_ROW_INSTRUCTIONS),
            occupancy,
            SATURATION_THREADS,
            load_distance,
            # The device compiler sinks a load to its use, so a single subgroup needs prefetches to hide its latency.
            prefetch_distance=_GPU_PREFETCH_ROWS if load_distance and is_one_subgroup else 0,
            unroll_factor=_UNROLL_FACTOR if row_instructions < _MAX_UNROLLED_ROW_INSTRUCTIONS else 1,
        )

    def _estimate_cpu_usage(self, tile: ThreadTile) -> ResourceUsage | None:
        """Live rows spill to the L1 cache, so each costs an instruction."""
        dataflow = self.dataflow
        if any(dtype_of(value).itemsize < 4 for value in dataflow.results):
            return None  # Elementwise kernels on narrow types have more lanes, and little memory traffic to save.
        mask_count = sum(isinstance(op, fused.HoldsOp) for op in dataflow.ops)
        row_instructions = prod(tile.points_per_thread) * (
            self.instructions_per_point
            + self.loaded_words
            + self.live_words
            + len(dataflow.shifts)
            + _MASK_INSTRUCTIONS * mask_count
        )
        if row_instructions > MAX_ROW_INSTRUCTIONS * self.target.vector_bytes // 4:
            return None
        return ResourceUsage(
            row_instructions,
            occupancy=1,
            saturation_threads=1,
            load_distance=0,
            prefetch_distance=0 if dataflow.streaming_axis is None else _CPU_PREFETCH_ROWS,
            unroll_factor=_UNROLL_FACTOR,
        )

    def make_config(self, tile: ThreadTile) -> StencilConfig | None:
        """Returns the configuration for `tile` with the best row count, or None if `tile` is infeasible."""
        dataflow = self.dataflow
        is_cpu = self.target.is_cpu
        compute_unit_count = self.target.compute_unit_count
        tilings = self._make_tilings(tile)
        usage = self._estimate_cpu_usage(tile) if is_cpu else self._estimate_gpu_usage(tile)
        if usage is None or min(tiling.interior_size for tiling in tilings) <= 0:
            return None
        thread_count = prod(tile.thread_counts)
        points_per_row = thread_count * prod(tile.points_per_thread)
        occupancy = usage.occupancy
        tile_counts = dict(enumerate(dataflow.shape))
        for tiling in tilings:
            tile_counts[tiling.axis] = ceil_divide(dataflow.shape[tiling.axis], tiling.interior_size)
        total_rows = 1
        warmup_rows = 0
        if (axis := dataflow.streaming_axis) is not None:
            total_rows = tile_counts.pop(axis)
            warmup_rows = dataflow.halo.high[axis] - dataflow.halo.low[axis] + usage.load_distance
        tiles_per_row = prod(tile_counts.values())
        total_points = prod(dataflow.shape)

        def estimate_cost(rows_per_tile: int) -> float:
            workgroup_count = tiles_per_row * ceil_divide(total_rows, rows_per_tile)
            full_waves, remainder = divmod(ceil_divide(workgroup_count, compute_unit_count), occupancy)
            thread_slots = full_waves * max(occupancy * thread_count, usage.saturation_threads)
            thread_slots += max(remainder * thread_count, usage.saturation_threads) if remainder else 0
            computed_rows = rows_per_tile + warmup_rows
            compute_cost = compute_unit_count * thread_slots * computed_rows * usage.row_instructions
            # Neighboring tiles run at the same time, so the cache serves about half of their overlapping halos.
            load_redundancy = (1 + workgroup_count * points_per_row * computed_rows / total_points) / 2
            bytes_per_point = self.bytes_loaded * load_redundancy + self.bytes_stored
            memory_cost = _INSTRUCTIONS_PER_BYTE * total_points * bytes_per_point
            launch_cost = _CPU_LAUNCH_INSTRUCTIONS if is_cpu else _GPU_LAUNCH_INSTRUCTIONS
            return (
                max(compute_cost, memory_cost) + _UNHIDDEN_COST_FRACTION * min(compute_cost, memory_cost) + launch_cost
            )

        min_workgroups = min(ceil_divide(usage.saturation_threads, thread_count), occupancy)
        row_counts = sorted(
            ceil_divide(total_rows, max(compute_unit_count * workgroups_per_unit // tiles_per_row, 1))
            for workgroups_per_unit in {min_workgroups, occupancy, 2 * occupancy, 4 * occupancy}
        )
        row_count = min(row_counts, key=estimate_cost)
        if is_cpu:
            row_count = min(row_count, max(_CPU_TILE_ROWS_PER_WARMUP_ROW * warmup_rows, _CPU_TILE_ROWS))
        return StencilConfig(
            tile.layout,
            thread_count,
            tilings,
            row_count,
            None if is_cpu else occupancy,
            estimate_cost(row_count),
            usage.load_distance,
            usage.prefetch_distance,
            usage.unroll_factor,
        )
