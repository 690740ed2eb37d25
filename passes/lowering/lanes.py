"""Operations across the lanes of a thread's vectors, in forms that compile to a few SIMD instructions on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import BOOL, I32, I64, DType
from gaia.dialects.index import Guard, Index
from gaia.dialects.kernel.memory import VECTOR_LANES
from gaia.dialects.kernel.values import PackOp, get_lane_count
from gaia.dialects.scalars import Combiner, Scalar
from gaia.passes.lowering.builder import Lane, ThreadBuilder, get_index_dtype

MAX_LANES = VECTOR_LANES[-1]


def _emit_constant_vector(builder: ThreadBuilder, values: Sequence[int], dtype: DType) -> Scalar:
    is_uniform = len({*values}) <= 1
    return builder.pack_scalars(builder.emit_literal(value, dtype) for value in (values[:1] if is_uniform else values))


def emit_index_vector(builder: ThreadBuilder, indices: Sequence[Index], dtype: DType) -> Scalar:
    """Return a vector of `dtype` with the value of one of `indices` in each lane."""
    if not builder.target.has_unaligned_vectors or len(indices) == 1:
        return builder.pack_scalars(builder.emit_index(index, dtype) for index in indices)
    index_dtype = I64 if I64 in map(get_index_dtype, indices) else I32
    bases = builder.pack_scalars(builder.emit_index(index - index.offset, index_dtype) for index in indices)
    return bases.apply("plus", _emit_constant_vector(builder, [index.offset for index in indices], index_dtype)).cast(
        dtype
    )


def emit_mask(builder: ThreadBuilder, guards: Sequence[Sequence[Guard]]) -> Scalar:
    """Return whether each lane's `guards` hold. Guards that differ only by a constant share one vector comparison."""
    if len({*map(tuple, guards)}) == 1:
        return builder.emit_predicate(guards[0])
    common = [guard for guard in guards[0] if all(guard in lane_guards for lane_guards in guards)]
    if common and builder.target.has_unaligned_vectors:
        # Without the common guards, the per-lane mask is often loop-invariant.
        remaining = [[guard for guard in lane_guards if guard not in common] for lane_guards in guards]
        return emit_mask(builder, remaining) & builder.emit_predicate(common)
    bounds: dict[Index, dict[int, int]] = {}
    for lane, lane_guards in enumerate(guards):
        for guard in lane_guards:
            bounds.setdefault(guard - guard.offset, {})[lane] = -guard.offset
    if not builder.target.has_unaligned_vectors or 2 * len(bounds) > len(guards):
        return builder.pack_scalars(map(builder.emit_predicate, guards))
    checks = []
    for base, minima in bounds.items():
        if base.is_constant:
            checks.append(
                builder.pack_scalars(builder.emit_literal(lane not in minima, BOOL) for lane in range(len(guards)))
            )
        else:
            thresholds = [minima.get(lane, base.low) for lane in range(len(guards))]
            checks.append(builder.emit_index(base) >= _emit_constant_vector(builder, thresholds, get_index_dtype(base)))
    return reduce(lambda conjunction, check: conjunction & check, checks)


def emit_any_lane(builder: ThreadBuilder, condition: Scalar) -> Scalar:
    """Return whether any lane of `condition` is true.

    A tree reduction keeps a CPU's work in vectors. A GPU folds each `or` of a chain into a comparison.
    """
    if not builder.target.has_unaligned_vectors:
        return reduce(
            or_, (builder.extract_lanes(condition, [lane]) for lane in range(get_lane_count(to_ssa(condition))))
        )
    while (count := get_lane_count(to_ssa(condition))) > 1:
        low_half = builder.extract_lanes(condition, range((count + 1) // 2))
        condition = low_half | builder.extract_lanes(condition, range(count // 2, count))
    return condition


def deinterleave_lanes(builder: ThreadBuilder, lanes: Sequence[Lane]) -> Sequence[Lane]:
    """Return `lanes`, gathered into one vector if they are every n-th lane of n vectors, and otherwise unchanged.

    The gather is a tree of even-odd shuffles. The n results of a transpose share its steps.
    """
    if len(lanes) != MAX_LANES or not builder.target.has_unaligned_vectors:
        return lanes
    sources = list(dict.fromkeys((to_ssa(vector), lane // MAX_LANES) for vector, lane in lanes))
    count = len(sources)
    phase = lanes[0][1] % MAX_LANES
    positions = [
        sources.index((to_ssa(vector), lane // MAX_LANES)) * MAX_LANES + lane % MAX_LANES for vector, lane in lanes
    ]
    are_full_vectors = all(get_lane_count(source) >= (piece + 1) * MAX_LANES for source, piece in sources)
    if count not in (4, 8, 16) or not are_full_vectors or positions != list(range(phase, count * MAX_LANES, count)):
        return lanes
    vectors = [
        builder.extract_lanes(builder.wrap_value(source), range(piece * MAX_LANES, (piece + 1) * MAX_LANES))
        for source, piece in sources
    ]
    while len(vectors) > 1:
        pairs = [
            builder.emit_pure(PackOp, to_ssa(low), to_ssa(high))
            for low, high in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        vectors = [
            builder.extract_lanes(builder.wrap_value(pair), range(phase % 2, 2 * MAX_LANES, 2)) for pair in pairs
        ]
        phase = phase // 2
    return [(vectors[0], lane) for lane in range(MAX_LANES)]


def scan_lanes(builder: ThreadBuilder, combiner: Combiner, state: Sequence[Scalar], length: int) -> list[Scalar]:
    """Return the inclusive scan of `state` along each row of `length` lanes, then the row totals (a Sklansky scan)."""
    lanes = np.arange(get_lane_count(to_ssa(state[0])))
    for half in (1 << bit for bit in range((length - 1).bit_length())):
        position = lanes % length % (2 * half)
        is_upper = builder.pack_scalars(builder.emit_literal(flag, BOOL) for flag in position >= half)
        source_lanes = np.where(position >= half, lanes - position + half - 1, lanes).tolist()
        combined = combiner.combine_states([builder.extract_lanes(value, source_lanes) for value in state], state)
        state = [is_upper.select(new, old) for new, old in zip(combined, state, strict=True)]
    return [*state, *(builder.extract_lanes(value, lanes[length - 1 :: length].tolist()) for value in state)]
