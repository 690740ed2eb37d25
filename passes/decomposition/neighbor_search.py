"""Brute-force neighbor searches, which test every (query, point) pair but store no distance matrix."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import I64, DType, dtype_of, get_compute_dtype, shape_of
from gaia.dialects.index import Guard, Index, as_index, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.binary_search import emit_binary_search
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, get_count_dtype
from gaia.passes.decomposition.top_k import TopKInput, TopKTournament, choose_chunk_length

MAX_UNROLLED_DIMENSIONS = 8


def _fold_coordinates(
    builder: NodeBuilder,
    op: opnode.NeighborOp,
    query: Index,
    point: Index,
    initial: Scalar,
    combine: Callable[[Scalar, Scalar], Scalar],
    guards: Sequence[Guard] = (),
) -> Scalar:
    """Fold `combine(accumulator, difference)` over the coordinate differences between `point` and `query`."""

    def accumulate_axis(axis: Index, state: list[Scalar]) -> list[Scalar]:
        difference = builder.emit_load(op.points, [point, axis], guards) - builder.emit_load(op.queries, [query, axis])
        return [combine(state[0], difference)]

    dimension_count = shape_of(op.points)[1]
    state = [initial]
    if dimension_count > MAX_UNROLLED_DIMENSIONS:
        return builder.emit_loop(dimension_count, state, accumulate_axis)[0]
    for axis in range(dimension_count):
        state = accumulate_axis(as_index(axis), state)
    return state[0]


def _emit_squared_distance(
    builder: NodeBuilder, op: opnode.NeighborOp, query: Index, point: Index, guards: Sequence[Guard] = ()
) -> Scalar:
    # With an explicit fma, every pass rounds a distance in the same way.
    zero = builder.emit_literal(0, get_compute_dtype(dtype_of(op.points)))
    return _fold_coordinates(builder, op, query, point, zero, lambda total, x: x.apply("fma", x, total), guards)


def _is_within_radius(
    builder: NodeBuilder, op: opnode.NeighborOp, query: Index, point: Index, extra_guards: Sequence[Guard] = ()
) -> Scalar:
    radius = op.k_or_r.value.data
    guards = [less_than(point, shape_of(op.points)[0]), *extra_guards]
    in_bounds = builder.emit_predicate(guards)
    if op.kind.data == "frnn":
        return in_bounds & (_emit_squared_distance(builder, op, query, point, guards) <= radius * radius)
    return _fold_coordinates(builder, op, query, point, in_bounds, lambda near, x: near & (abs(x) <= radius), guards)


def _emit_prefix_counts(
    emitter: DecompositionEmitter, op: opnode.NeighborOp, chunk_count: int, chunk_length: int, dtype: DType
) -> SSAValue:
    """Return, for each (chunk, query), the number of neighbors in that chunk of points and those before it."""
    query_count = shape_of(op.indices)[0]

    def count_neighbors(builder: NodeBuilder, indices: Point) -> Scalar:
        chunk, query = indices
        (offset,) = builder.add_reduction_axes([chunk_length])
        is_neighbor = _is_within_radius(builder, op, query, chunk * chunk_length + offset)
        return builder.emit_accumulate("sum", is_neighbor.cast(dtype))[0]

    counts = emitter.emit_map((chunk_count, query_count), dtype, count_neighbors)
    builder = emitter.create_builder()
    indices = *builder.add_reduction_axes([chunk_count]), *builder.add_parallel_axes([query_count])
    output = builder.add_output((chunk_count, query_count), dtype)
    builder.emit_store(output, indices, builder.emit_prefix("sum", builder.emit_load(counts, indices))[0])
    return emitter.insert_node(builder)[0]


def emit_radius_search(emitter: DecompositionEmitter, op: opnode.NeighborOp) -> Sequence[SSAValue]:
    """Count the neighbors in each chunk of points. Each result element then scans the one chunk with its neighbor."""
    query_count, capacity = shape_of(op.indices)
    point_count = shape_of(op.points)[0]
    if not point_count:
        return emitter.emit_full((query_count, capacity), I64, -1), emitter.emit_full([query_count], I64, 0)
    chunk_length = choose_chunk_length(query_count, point_count, max(capacity, 1))
    chunk_count = ceil_divide(point_count, chunk_length)
    dtype = get_count_dtype(2 * max(point_count, capacity))
    prefix_counts = _emit_prefix_counts(emitter, op, chunk_count, chunk_length, dtype)

    def find_neighbor(builder: NodeBuilder, indices: Point) -> Scalar:
        query = indices[0]
        rank = builder.emit_index(indices[1], dtype)

        def load_prefix_count(chunk: Scalar) -> Scalar:
            return builder.emit_load(prefix_counts, [builder.clamp_index(chunk, chunk_count), query])

        def is_before_neighbor(chunk: Scalar) -> Scalar:
            return (chunk < chunk_count) & (load_prefix_count(chunk) <= rank)

        chunk = emit_binary_search(builder, chunk_count, dtype, is_before_neighbor)
        start = builder.clamp_index(chunk, chunk_count) * chunk_length
        exists = chunk < chunk_count
        guards = [builder.emit_guard(exists)]

        def emit_iteration(offset: Index, state: list[Scalar]) -> list[Scalar]:
            count, point = state
            count = count + _is_within_radius(builder, op, query, start + offset, guards).cast(dtype)
            return [count, point + (count <= rank).cast(dtype)]

        initial = [(chunk > 0).select(load_prefix_count(chunk - 1), 0), builder.emit_index(start, dtype)]
        _, point = builder.emit_loop(chunk_length, initial, emit_iteration)
        return exists.select(point, -1).cast(I64)

    def load_total_count(builder: NodeBuilder, indices: Point) -> Scalar:
        return builder.emit_load(prefix_counts, [chunk_count - 1, *indices]).cast(I64)

    return emitter.emit_result(find_neighbor), emitter.emit_map([query_count], I64, load_total_count)


def emit_knn_search(emitter: DecompositionEmitter, op: opnode.NeighborOp) -> Sequence[SSAValue]:
    query_count, k = shape_of(op.indices)
    dtype = dtype_of(op.points)
    squared_distances = TopKInput(
        lambda builder, batch, point, guards: _emit_squared_distance(builder, op, batch[0], point, guards),
        shape_of(op.points)[0],
        get_compute_dtype(dtype),
    )
    keys, indices = TopKTournament(emitter, (query_count,), k).emit_top_k(squared_distances)

    def decode_distance(builder: NodeBuilder, point: Point) -> Scalar:
        # The key of a non-negative float is its bit pattern, and that of NaN is the bit pattern of another NaN.
        return builder.emit_load(keys, point).bitcast(get_compute_dtype(dtype)).apply("sqrt")

    distances = emitter.emit_map((query_count, k), dtype, decode_distance)
    return emitter.emit_cast(indices, I64), distances
