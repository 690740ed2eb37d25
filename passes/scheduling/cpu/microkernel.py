"""The GEMM microkernel that CPU matmuls and attention share: a tile of accumulators in SIMD registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gaia.dialects.domain.builder import State, TileBuilder
from gaia.dialects.domain.layout import Layout
from gaia.dialects.elements import DType
from gaia.dialects.index import Index, IndexLike, as_index
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.scheduling.cpu.loop_nests import (
    LANES,
    clamp_to_extent,
)

MAX_REGISTER_ROWS = 8
"""Rows that are a multiple of 4 KiB apart map to one set of the L1 cache, and must all fit in it."""

PREFETCH_INTERVAL_STEPS = 16
"""The iterations of the microkernel's K loop between two groups of prefetches."""


def iter_register_tiles(target: Target, dtype: DType) -> Iterator[tuple[int, int]]:
    """Yield the (rows, columns) of accumulator tiles that fit in registers beside one panel row, widest first."""
    # AVX-512 has 32 registers of 64 bytes. Narrower instruction sets are assumed to have 16.
    lane_count = target.vector_bytes // max(dtype.itemsize, 4)
    register_count = 32 if target.vector_bytes >= 64 else 16
    for vector_count in range(4, 0, -1):
        if vector_count * lane_count % LANES == 0 or LANES % (vector_count * lane_count) == 0:
            row_count = min((register_count - 2 - vector_count) // vector_count, MAX_REGISTER_ROWS)
            yield row_count // 2 * 2, vector_count * lane_count


def emit_microkernel(
    builder: TileBuilder,
    k_size: IndexLike,
    load_operands: Callable[[Index], tuple[Sequence[Scalar], Scalar]],
    row_count: int,
    layout: Layout,
    dtype: DType,
    prefetch: Callable[[Index, int], None] | None = None,
) -> list[Scalar]:
    """Return `row_count` accumulators: for each row, the sum over K of its scalar times the vector that all rows share.

    `load_operands(k)` returns the scalars and the vector. With `prefetch`, the K loop runs in chunks, and
    `prefetch(chunk_index, chunk_count)` is emitted before each.
    """
    k_size = as_index(k_size)
    zeros = [builder.emit_broadcast(builder.emit_literal(0, dtype), layout)] * row_count

    def emit_k_loop(first: IndexLike, count: Index, initial: State) -> list[Scalar]:
        def emit_k_step(counter: Index, sums: State) -> State:
            lefts, right = load_operands(first + counter)
            return [left.apply("fma", right, total) for left, total in zip(lefts, sums, strict=True)]

        # If the unroll factor does not divide a constant trip count, OpenCL compilers unroll the loop fully.
        return builder.emit_loop(count, initial, emit_k_step, 2 if count.divisor % 2 == 0 else 1)

    if prefetch is None:
        return emit_k_loop(0, k_size, zeros)
    chunk_count = ceil_divide(k_size.high, PREFETCH_INTERVAL_STEPS)

    def emit_k_chunk(chunk_index: Index, sums: State) -> State:
        prefetch(chunk_index, chunk_count)
        first = chunk_index * PREFETCH_INTERVAL_STEPS
        is_whole = k_size.is_constant and k_size.offset % PREFETCH_INTERVAL_STEPS == 0
        if is_whole:
            return emit_k_loop(first, as_index(PREFETCH_INTERVAL_STEPS), sums)
        return emit_k_loop(first, clamp_to_extent(builder, k_size - first, PREFETCH_INTERVAL_STEPS + 1), sums)

    return builder.emit_loop(chunk_count, zeros, emit_k_chunk, unroll=1)


def compute_pitch(length: int) -> int:
    """Round `length` up to an odd number of vectors, so that a column's elements map to different cache sets."""
    return (ceil_divide(length, LANES) | 1) * LANES
