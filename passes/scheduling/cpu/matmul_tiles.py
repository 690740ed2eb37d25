"""Chooses a CPU matmul's configuration: the vectorized dimension, the register tile and the cache blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm, prod
from statistics import fmean

from xdsl.ir import SSAValue

from gaia.dialects.elements import dtype_of
from gaia.dialects.index import count_iterations, extent_of, make_variable
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, round_up
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import (
    AccessAnalysis,
    Axes,
    Axis,
    MemoryAccess,
    compute_backward_slice,
    delinearize_axes,
)
from gaia.passes.analysis.matmul import MatmulMatch, MatmulTerm
from gaia.passes.scheduling.cpu.loop_nests import LANES, MIN_THREAD_INSTRUCTIONS, Blocking, VectorTile
from gaia.passes.scheduling.cpu.matmul import CopyNest, CpuMatmulConfig
from gaia.passes.scheduling.cpu.microkernel import compute_pitch, iter_register_tiles
from gaia.passes.scheduling.cpu.prefetch import find_sequential_accesses
from gaia.passes.scheduling.cpu.vectorization import (
    MIN_VECTOR_EXTENT,
    count_lanes,
    find_interleaved_axes,
    find_subword_axes,
    get_element_stride,
)

MIN_MN_SIZE = 5
"""With a smaller M or N, the matmul is memory-bound, and runs as a reduction unless an operand is streamed."""

MIN_K_SIZE = 4

K_BLOCK_SIZE = 256
N_BLOCK_BYTES = 1024
M_BLOCK_SIZE = 384
"""With these block sizes, the packed operands and the accumulators fit in one core's L2 cache together."""

MAX_STREAMED_ROWS = 64
STREAMED_K_BLOCK_SIZE = 32
"""With at most `MAX_STREAMED_ROWS` rows, packing the right operand costs as much as the matmul.

It is read in place, in K blocks of this size.
"""

MAX_BUFFER_BYTES = 1280 << 10
"""The limit on a workgroup's buffers, which are on its thread's stack."""

COPY_COST_FMAS = 4
"""The cost of copying one vector, in vector FMAs."""

TRANSPOSE_COST_FMAS = 16
"""The cost of copying one vector through a transpose, in vector FMAs."""

LOADS_PER_FMA_COST = 4
"""The number of microkernel loads that cost as much as one vector FMA."""

MIN_ACCUMULATOR_VECTORS = 8
"""The independent accumulators that hide the latency of an FMA."""

MIN_M_BLOCK_SIZE = 48
"""Blocks are not shrunk below this many rows, and a smaller M is divided evenly among row groups."""


def choose_matmul_config(accesses: AccessAnalysis, match: MatmulMatch, target: Target) -> CpuMatmulConfig | None:
    """Return the configuration of least estimated cost, or None if the node should run as a reduction."""
    matmuls = match.terms
    mn_axes = (match.m_axes, match.n_axes)
    if max(map(count_iterations, mn_axes)) < MIN_MN_SIZE or count_iterations(accesses.node.reduction_axes) < MIN_K_SIZE:
        return None
    swapped = [MatmulTerm(term.accumulate, term.right, term.left) for term in matmuls]
    candidates = [
        *_iter_candidates(accesses, target, matmuls, match.batch_axes, *mn_axes),
        *_iter_candidates(accesses, target, swapped, match.batch_axes, *mn_axes[::-1]),
    ]
    if min(map(count_iterations, mn_axes)) < MIN_MN_SIZE:
        candidates = [
            config
            for config in candidates
            if config.streamed_operands and count_iterations(list(config.n_blocking.sizes)) >= LANES
        ]
    fitting = (config for config in candidates if _count_buffer_bytes(config) <= MAX_BUFFER_BYTES)
    return min(
        fitting, key=lambda config: _estimate_cost(config) * _estimate_load_imbalance(config, target), default=None
    )


def _find_primary_load(accesses: AccessAnalysis, value: SSAValue) -> MemoryAccess | None:
    """Return the load with the most traffic in the backward slice of `value`."""
    ops = compute_backward_slice([value])
    return max(
        (access for access in accesses.memory_accesses if access.op in ops),
        key=lambda access: access.traffic_bytes,
        default=None,
    )


def _plan_packing(order: Axes, load: MemoryAccess | None) -> CopyNest:
    if load is None or not (interleaved_axes := find_interleaved_axes(load)) or not set(interleaved_axes) <= set(order):
        return _plan_copy(order, load.fastest_axis if load else None)
    inner_axes = find_subword_axes(load, order)
    outer_axes = [axis for axis in order if axis not in inner_axes]
    return CopyNest(
        [*outer_axes, *inner_axes], VectorTile([{axis: extent_of(axis)} for axis in interleaved_axes]), inner_axes
    )


def _plan_copy(order: Axes, source_axis: Axis | None) -> CopyNest:
    """Return a nest that stores along the last axis of `order`, and transposes if `source_axis` is another."""
    inner_axis = order[-1]
    if (
        source_axis is not None
        and source_axis is not inner_axis
        and source_axis in order
        and extent_of(source_axis) >= MIN_VECTOR_EXTENT
    ):
        outer_axes = [axis for axis in order[:-1] if axis is not source_axis]
        return CopyNest(
            [*outer_axes, inner_axis, source_axis],
            VectorTile([{source_axis: count_lanes(source_axis)}, {inner_axis: count_lanes(inner_axis)}]),
        )
    return CopyNest(order, VectorTile([{inner_axis: count_lanes(inner_axis)}]))


def _is_k_major_load(accesses: AccessAnalysis, value: SSAValue, k_axes: Axes) -> bool:
    """Return whether `value` is an unguarded load with a stride of 1 or 2 along the flattened `k_axes`."""
    load = _find_primary_load(accesses, value)
    if load is None or load.op is not value.owner or load.access.guards or dtype_of(load.tensor) != dtype_of(value):
        return False
    k = make_variable("depth", count_iterations(k_axes))
    address = load.address.substitute(
        {accesses.get_atom(axis): index for axis, index in delinearize_axes(k, k_axes).items()}
    )
    is_direct = all(symbol.owner is accesses.node.body.block for symbol in load.op.symbols)
    return is_direct and any((address - k * stride).variables.isdisjoint(k.variables) for stride in (1, 2))


def _find_streamed_operands(
    accesses: AccessAnalysis, matmuls: Sequence[MatmulTerm], k_axes: Axes, n_axes: Axes
) -> dict[SSAValue, MemoryAccess]:
    """Return the right operands that are unguarded loads of large tensors, contiguous along N."""
    if not len(k_axes) == len(n_axes) == 1:
        return {}
    loads = (
        access
        for access in find_sequential_accesses(accesses, VectorTile([{n_axes[0]: LANES}]))
        if get_element_stride(access, n_axes[0]) == 1
    )
    unguarded_loads = {SSAValue.get(load.op): load for load in loads if load.op.results and not load.access.guards}
    return {matmul.right: unguarded_loads[matmul.right] for matmul in matmuls if matmul.right in unguarded_loads}


def _iter_candidates(
    accesses: AccessAnalysis,
    target: Target,
    matmuls: Sequence[MatmulTerm],
    batch_axes: Axes,
    m_axes: Axes,
    n_axes: Axes,
) -> Iterator[CpuMatmulConfig]:
    left, right = (_find_primary_load(accesses, value) for value in (matmuls[0].left, matmuls[0].right))
    store = accesses.find_primary_access(
        [access for access in accesses.memory_accesses if isinstance(access.op, fused.StoreOp)]
    )
    m_axes = accesses.sort_by_stride(m_axes, store)
    n_axes = accesses.sort_by_stride(n_axes, right)
    k_axes = accesses.sort_by_stride(accesses.node.reduction_axes, left)
    packed = dict[SSAValue, CopyNest]()
    if left and (interleaved_axes := find_interleaved_axes(left)):
        inner_axes = find_subword_axes(left, k_axes)
        k_axes.sort(key=lambda axis: (axis in interleaved_axes, axis in inner_axes))
    streamed = (
        _find_streamed_operands(accesses, matmuls, k_axes, n_axes)
        if count_iterations(m_axes) <= MAX_STREAMED_ROWS
        else {}
    )
    for matmul in matmuls:
        for value, order in ((matmul.left, [*m_axes, *k_axes]), (matmul.right, [*k_axes, *n_axes])):
            if not (value in streamed if value is matmul.right else _is_k_major_load(accesses, value, k_axes)):
                packed[value] = _plan_packing(order, _find_primary_load(accesses, value))
    epilogue = _plan_copy(accesses.sort_by_stride([*m_axes, *n_axes], store), n_axes[-1])
    granularity: dict[Axis, int] = {}
    for axis, size in (pair for nest in (*packed.values(), epilogue) for pair in nest.tile.sizes.items()):
        granularity[axis] = lcm(granularity.get(axis, 1), size)

    dtype = max((dtype_of(matmul.left) for matmul in matmuls), key=lambda dtype: dtype.itemsize)
    packed_lefts = max(len({matmul.left for matmul in matmuls} & packed.keys()) * dtype.itemsize // 4, 1)
    for max_rows, register_columns in iter_register_tiles(target, dtype):
        # A small M is divided evenly, since each padding row of the last row group is a large fraction of it.
        m_size = extent_of(m_axes[-1])
        register_rows = max_rows if m_size >= MIN_M_BLOCK_SIZE else ceil_divide(m_size, ceil_divide(m_size, max_rows))
        sizes = {**granularity, m_axes[-1]: lcm(granularity.get(m_axes[-1], 1), register_rows)}
        if len(n_axes) == 1:
            sizes[n_axes[0]] = lcm(register_columns, LANES)
        for aspect in (1, 1.5, 2):
            n_block_size = int(aspect * N_BLOCK_BYTES) // (max(dtype.itemsize, 4) * len(matmuls))
            config = CpuMatmulConfig(
                matmuls,
                Blocking.cover_axes(accesses.sort_by_stride(batch_axes, store), 1),
                Blocking.cover_axes(m_axes, int(M_BLOCK_SIZE / aspect) // packed_lefts, sizes),
                Blocking.cover_axes(n_axes, n_block_size, sizes),
                Blocking.cover_axes(k_axes, STREAMED_K_BLOCK_SIZE if streamed else K_BLOCK_SIZE, sizes),
                register_rows,
                register_columns,
                packed,
                epilogue,
                streamed,
            )
            yield (config := _shrink_blocks(config, sizes, target))
            block_count = config.output_blocking.block_count
            if block_count > 1 and block_count % target.compute_unit_count:
                yield from (
                    replace(config, m_blocking=_increase_block_count(config.m_blocking, extra_blocks, sizes))
                    for extra_blocks in (1, 2)
                )


def _increase_block_count(blocking: Blocking, extra_blocks: int, granularity: dict[Axis, int]) -> Blocking:
    order = list(blocking.sizes)
    point_count = ceil_divide(count_iterations(order), blocking.block_count + extra_blocks)
    return Blocking.cover_axes(order, point_count + granularity[order[-1]] - 1, granularity)


def _estimate_load_imbalance(config: CpuMatmulConfig, target: Target) -> float:
    """Return the slowdown factor from cores that idle in the last wave, averaged over several core counts."""
    block_count = config.output_blocking.block_count
    return fmean(
        round_up(block_count, core_count) / block_count if block_count > core_count else 1
        for core_count in (2, target.compute_unit_count // 2, target.compute_unit_count)
    )


def _shrink_blocks(config: CpuMatmulConfig, granularity: dict[Axis, int], target: Target) -> CpuMatmulConfig:
    """Return `config` with its M or N blocks halved until each core has one, or the blocks are too small to split."""
    k_size = count_iterations(list(config.k_blocking.sizes))
    while config.output_blocking.block_count < target.compute_unit_count:
        row_count = prod(config.m_blocking.shape)
        column_count = prod(config.n_blocking.shape)
        if row_count * column_count * k_size < 2 * MIN_THREAD_INSTRUCTIONS:
            break
        m_size = max(row_count // 2 + config.register_rows, MIN_M_BLOCK_SIZE)
        n_size = (column_count + config.register_columns) // 2
        halved = [
            replace(config, m_blocking=Blocking.cover_axes(list(config.m_blocking.sizes), m_size, granularity)),
            replace(config, n_blocking=Blocking.cover_axes(list(config.n_blocking.sizes), n_size, granularity)),
        ]
        candidates = [
            candidate
            for candidate in halved
            if candidate.output_blocking.block_count > config.output_blocking.block_count
        ]
        if not candidates:
            break
        config = min(candidates, key=_estimate_cost)
    return config


def _count_buffer_bytes(config: CpuMatmulConfig) -> int:
    row_count = prod(config.m_blocking.shape)
    k_pitch = compute_pitch(prod(config.k_blocking.shape))
    n_pitch = compute_pitch(round_up(prod(config.n_blocking.shape), config.register_columns))
    left_operands = {matmul.left for matmul in config.matmuls}
    operand_bytes = sum(
        (row_count if value in left_operands else n_pitch) * k_pitch * dtype_of(value).itemsize
        for value in config.packed_operands
    )
    return operand_bytes + sum(row_count * n_pitch * dtype_of(matmul.left).itemsize for matmul in config.matmuls)


def _estimate_cost(config: CpuMatmulConfig) -> float:
    """Return the estimated cost of `config`, in scalar FMAs."""
    m_size, n_size, k_size = (
        count_iterations(list(blocking.sizes)) for blocking in (config.m_blocking, config.n_blocking, config.k_blocking)
    )
    row_length = prod(config.n_blocking.shape) if len(config.n_blocking.sizes) > 1 else n_size
    padded_n_size = n_size * round_up(row_length, config.register_columns) / row_length
    # Loads compete with FMAs for issue slots, and too few accumulators expose the FMA latency.
    vector_count = max(config.register_columns / LANES, 1)
    left_operands = {matmul.left for matmul in config.matmuls}
    slowdown = max(
        1 + (config.register_rows + vector_count) / (LOADS_PER_FMA_COST * config.register_rows * vector_count),
        MIN_ACCUMULATOR_VECTORS / (config.register_rows * vector_count),
    )
    fma_count = len(config.matmuls) * m_size * padded_n_size * k_size
    cost = fma_count * slowdown * vector_count * LANES / config.register_columns
    for value, nest in config.packed_operands.items():
        packed_row_count = (
            m_size * config.n_blocking.block_count if value in left_operands else n_size * config.m_blocking.block_count
        )
        cost += _estimate_copy_cost(nest) * k_size * packed_row_count
    cost += len(config.streamed_operands) * k_size * n_size * config.m_blocking.block_count
    return cost + _estimate_copy_cost(config.epilogue) * m_size * n_size


def _estimate_copy_cost(nest: CopyNest) -> float:
    """Return the cost for each element, in scalar FMAs."""
    sizes = list(nest.tile.sizes.values())
    return (
        (TRANSPOSE_COST_FMAS if len(sizes) > 1 else COPY_COST_FMAS) * LANES / (min(sizes) if len(sizes) < 3 else LANES)
    )
