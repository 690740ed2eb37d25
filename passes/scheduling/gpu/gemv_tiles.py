"""Chooses how a GEMV is divided among workgroups, warps and pipeline steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from gaia.dialects import opnode
from gaia.dialects.elements import F32
from gaia.dialects.opnode.panel_layout import CHUNK_COLUMNS, PANEL_ROWS
from gaia.dialects.rounding import ceil_divide, clamp
from gaia.dialects.target import WARP_SIZE, Target
from gaia.passes.scheduling.gpu.gemv_vectors import GemvVectors
from gaia.passes.scheduling.gpu.gemv_weights import make_weight_streams

_MAX_WARPS = 16

_IN_FLIGHT_BYTES = 36 << 10
"""The bytes in flight to one SM. Its other loads, and the tail of the preceding kernel, queue behind them."""

_LONG_STREAM_BYTES = 768 << 10
"""If an SM streams more than this, those delays are negligible, and twice as many bytes in flight is faster."""

_ROUND_OVERHEAD_CHUNKS = 0.3
"""The fixed cost of a round, in the time of one chunk."""

_COPY_OVERHEAD_BYTES = 2048
"""Starting a contiguous read takes as long as transferring this many bytes."""

_MISSING_STAGE_RATIO = 3
"""The slowdown for each stage that the pipeline has fewer than three."""

_SHARED_TO_SUMS_RATIO = 8
"""The size of shared memory over the part that is reserved for partial sums."""

_SPLITS_PER_CHUNK = 100
"""Summing this many split-K partial results takes the time of one chunk."""

_MIN_EFFICIENT_STAGES = 3
"""The pipeline stages that hide the latency of a copy."""


@dataclass(frozen=True)
class GemvConfig:
    round_count: int
    """The sets of panels that a workgroup processes, one after another."""
    panels_per_round: int
    k_split_count: int
    """The warps that split the columns of one panel (split-K)."""
    chunks_per_step: int
    """The chunks of `CHUNK_COLUMNS` columns that a warp takes in one step."""
    stage_count: int
    stages_in_flight: int

    @property
    def thread_count(self) -> int:
        return self.panels_per_round * self.k_split_count * WARP_SIZE

    @property
    def rows_per_workgroup(self) -> int:
        return self.round_count * self.panels_per_round * PANEL_ROWS

    @property
    def columns_per_step(self) -> int:
        return self.k_split_count * self.chunks_per_step * CHUNK_COLUMNS


def choose_gemv_config(op: opnode.GemvOp, vectors: GemvVectors, target: Target) -> GemvConfig:
    """Return the cheapest configuration. It has one workgroup for each SM, or whole waves of them."""
    return min(_iter_costed_configs(op, vectors, target), key=lambda candidate: candidate[0])[1]


def _iter_costed_configs(op: opnode.GemvOp, vectors: GemvVectors, target: Target) -> Iterator[tuple[float, GemvConfig]]:
    """Yield (cost, configuration). The cost is a warp's time, penalized for short reads and too few stages."""
    panel_count = ceil_divide(op.matrix_shape[0], PANEL_ROWS)
    is_resident = vectors.can_fit_in_shared(target)
    sum_bytes = vectors.column_count * PANEL_ROWS * F32.itemsize
    max_panels = clamp(target.shared_bytes // _SHARED_TO_SUMS_RATIO // sum_bytes, 1, _MAX_WARPS)
    wave_count = ceil_divide(panel_count, target.compute_unit_count * max_panels)
    workgroup_panels = ceil_divide(panel_count, target.compute_unit_count * wave_count)
    period = (
        max(array.period_columns for array in op.panel_layout.field_arrays.values())
        if op.panel_layout
        else CHUNK_COLUMNS
    )
    unreserved_bytes = target.shared_bytes * (_SHARED_TO_SUMS_RATIO - 1) // _SHARED_TO_SUMS_RATIO
    available_bytes = unreserved_bytes - vectors.byte_count * is_resident
    for panels, chunks in product(range(1, workgroup_panels + 1) if is_resident else [workgroup_panels], (1, 2, 4)):
        for splits in range(1, _MAX_WARPS // panels + 1):
            rounds = ceil_divide(workgroup_panels, panels)
            columns = splits * chunks * CHUNK_COLUMNS
            streams = make_weight_streams(op, panels, columns)
            steps = ceil_divide(vectors.k_size, columns)
            stage_bytes = sum(
                stream.stage_bytes for stream in (*streams, *([] if is_resident else [vectors.make_stream(columns)]))
            )
            stages = min((available_bytes - sum_bytes * rounds * panels * splits) // stage_bytes, rounds * steps)
            if stages < 1 or columns % period or rounds * PANEL_ROWS > splits * WARP_SIZE:
                continue
            warp_time = rounds * (steps * (chunks + 1) + _ROUND_OVERHEAD_CHUNKS) + splits / _SPLITS_PER_CHUNK
            cost = warp_time * rounds * panels / workgroup_panels
            copy_slowdown = 1 + _COPY_OVERHEAD_BYTES / streams[0].contiguous_bytes
            cost *= copy_slowdown * max(stage_bytes / _IN_FLIGHT_BYTES, 1) ** 2
            cost *= _MISSING_STAGE_RATIO ** max(min(rounds * steps, _MIN_EFFICIENT_STAGES) - stages, 0)
            in_flight_bytes = _IN_FLIGHT_BYTES << (wave_count * rounds * steps * stage_bytes > _LONG_STREAM_BYTES)
            stages_in_flight = min(ceil_divide(in_flight_bytes, stage_bytes), stages)
            yield cost, GemvConfig(rounds, panels, splits, chunks, stages, stages_in_flight)
