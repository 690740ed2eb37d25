"""Low-dimensional neighbor searches with a bounding volume hierarchy (BVH) over points in Hilbert order.

The lower bound that a node's box gives on the distance to its points is computed, and so rounded, exactly as a distance
is. The result therefore equals that of a brute-force search, in any order. A point is a leaf with a degenerate box.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import BOOL, I32, I64, DType, dtype_of, get_compute_dtype, get_value_range, shape_of
from gaia.dialects.index import Index
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide, round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.decomposition.binary_search import emit_binary_search
from gaia.passes.decomposition.emitter import DecompositionEmitter
from gaia.passes.decomposition.hilbert_curve import HilbertCurve
from gaia.passes.decomposition.sort_keys import encode_sort_key, get_key_dtype
from gaia.passes.decomposition.sorting import sort_vector

BRANCHING_BITS = 2
BRANCHING_FACTOR = 1 << BRANCHING_BITS
"""The number of children of a node."""

MAX_NEIGHBORS = 64
"""Per query, since its thread keeps them in registers."""

MAX_DIMENSIONS = 8

MIN_PAIRS_PER_COMPUTE_UNIT = 1 << 22
MIN_POINTS = 2048
"""With fewer pairs, or fewer points or queries than this, sorting takes longer than a brute-force search."""

MIN_QUERIES_TO_SORT = 1 << 16
"""This many queries fill the device, and sorting them then reduces divergence between adjacent threads."""

Candidate = Sequence[Scalar]
"""Integers that are compared lexicographically."""


def is_profitable(op: opnode.NeighborOp, target: Target) -> bool:
    """Whether a BVH supports `op`, and is either requested by `op.enc` or faster than a brute-force search."""
    point_count, dimension_count = shape_of(op.points)
    query_count, neighbor_count = shape_of(op.indices)
    if not (0 < point_count < 1 << 28 and 0 < dimension_count <= MAX_DIMENSIONS):
        return False
    if not 0 < neighbor_count <= MAX_NEIGHBORS:
        return False
    pair_cost = target.distance_test_cost
    is_large = (
        pair_cost * point_count * query_count >= MIN_PAIRS_PER_COMPUTE_UNIT * target.compute_unit_count
        and pair_cost * min(point_count, query_count) >= MIN_POINTS
    )
    return op.enc is not None or (is_large and dimension_count <= 3)


def _is_lexicographically_less(candidate: Candidate, other: Candidate) -> Scalar:
    is_less = candidate[0] < other[0]
    if len(candidate) == 1:
        return is_less
    return is_less | (candidate[0].eq(other[0]) & _is_lexicographically_less(candidate[1:], other[1:]))


def _mask_candidate(candidate: Candidate, is_valid: Scalar) -> list[Scalar]:
    """Return `candidate` if `is_valid`, and otherwise one that sorts last."""
    return [is_valid.select(value, get_value_range(value.dtype)[1]) for value in candidate]


def _insert_sorted(candidate: Candidate, best: Sequence[Candidate]) -> list[Candidate]:
    """Insert `candidate` into the sorted list `best`, and drop the last entry."""
    precedes = [_is_lexicographically_less(candidate, entry) for entry in best]

    def select_candidate(condition: Scalar, if_true: Candidate, if_false: Candidate) -> Candidate:
        return [condition.select(x, y) for x, y in zip(if_true, if_false, strict=True)]

    shifted = [select_candidate(precedes[rank], entry, candidate) for rank, entry in enumerate(best[:-1])]
    return list(map(select_candidate, precedes, [candidate, *shifted], best))


@dataclass(frozen=True)
class BoundingBox:
    low: Sequence[Scalar]
    high: Sequence[Scalar]
    min_point_index: Scalar
    """The lowest index of its points, which breaks ties."""

    def merge_with(self, other: BoundingBox) -> BoundingBox:
        """A coordinate of the union is NaN only if it is NaN in all points."""
        return BoundingBox(
            [x.apply("fmin", y) for x, y in zip(self.low, other.low, strict=True)],
            [x.apply("fmax", y) for x, y in zip(self.high, other.high, strict=True)],
            self.min_point_index.apply("min", other.min_point_index),
        )

    def compute_offsets(self, query: Sequence[Scalar]) -> list[Scalar]:
        """Return the vector from `query` to the nearest point of the box."""
        axes = zip(query, self.low, self.high, strict=True)
        return [x.apply("max", low).apply("min", high) - x for x, low, high in axes]


BoxReader = Callable[[NodeBuilder, Index], BoundingBox]


class Bvh:
    """An implicit tree in one tensor, level by level from the leaves. Each node is a row of integer words."""

    def __init__(self, emitter: DecompositionEmitter, points: SSAValue, order: SSAValue) -> None:
        self.point_count, self.dimension_count = shape_of(points)
        self.coordinate_dtype = get_compute_dtype(dtype_of(points))
        self.word_dtype = get_key_dtype(self.coordinate_dtype)
        self.top_level = max(((self.point_count - 1).bit_length() - 2) // BRANCHING_BITS, 0)
        # With this alignment, level n starts at node_capacity - node_capacity / BRANCHING_FACTOR^n.
        alignment = BRANCHING_FACTOR ** (self.top_level + 1)
        node_count = ceil_divide(self.point_count * BRANCHING_FACTOR, BRANCHING_FACTOR - 1)
        self.node_capacity = round_up(node_count, alignment) + alignment
        self.words_per_node = round_up(2 * self.dimension_count + 1, 4)

        def load_leaf(builder: NodeBuilder, leaf: Index) -> BoundingBox:
            point = builder.emit_load(order, [builder.clamp_index(builder.emit_index(leaf), self.point_count)])
            coordinates = [
                builder.emit_load(points, [builder.clamp_index(point, self.point_count), axis])
                for axis in range(self.dimension_count)
            ]
            return BoundingBox(coordinates, coordinates, point)

        builder = emitter.create_builder()
        (node,) = builder.add_parallel_axes([self.node_capacity])
        output = builder.add_output([self.node_capacity, self.words_per_node], self.word_dtype)
        self._store_box(builder, output, node, load_leaf(builder, node))
        (self.nodes,) = emitter.insert_node(builder)
        load_child: BoxReader = load_leaf
        for level in range(1, self.top_level + 1):
            load_child = self._add_level(emitter, level, load_child)

    def _add_level(self, emitter: DecompositionEmitter, level: int, load_child: BoxReader) -> BoxReader:
        """Add `level` to `nodes`, and return a reader that clamps to its last node.

        The reader uses a copy of the level, so that the next one can update `nodes` in place.
        """
        node_count = ceil_divide(self.point_count, BRANCHING_FACTOR**level)
        start = self.node_capacity - self.node_capacity // BRANCHING_FACTOR**level
        builder = emitter.create_builder()
        (node,) = builder.add_parallel_axes([node_count])
        children = (load_child(builder, node * BRANCHING_FACTOR + child) for child in range(BRANCHING_FACTOR))
        box = reduce(BoundingBox.merge_with, children)
        output = builder.add_output([self.node_capacity, self.words_per_node], self.word_dtype, self.nodes)
        self._store_box(builder, output, start + node, box)
        self._store_box(builder, builder.add_output([node_count, self.words_per_node], self.word_dtype), node, box)
        self.nodes, level_copy = emitter.insert_node(builder)

        def load_node(builder: NodeBuilder, index: Index) -> BoundingBox:
            return self._load_box(builder, level_copy, builder.clamp_index(builder.emit_index(index), node_count))

        return load_node

    def _store_box(self, builder: NodeBuilder, output: int, node: Index, box: BoundingBox) -> None:
        words = [x.bitcast(self.word_dtype) for x in (*box.low, *box.high)]
        for column in range(self.words_per_node):
            word = words[column] if column < len(words) else box.min_point_index.cast(self.word_dtype)
            builder.emit_store(output, [node, column], word)

    def _load_box(self, builder: NodeBuilder, tensor: SSAValue, node: Index) -> BoundingBox:
        *words, point = (builder.emit_load(tensor, [node, column]) for column in range(2 * self.dimension_count + 1))
        corners = [word.bitcast(self.coordinate_dtype) for word in words]
        return BoundingBox(corners[: self.dimension_count], corners[self.dimension_count :], point.cast(I32))

    def emit_traversal(
        self,
        builder: NodeBuilder,
        start_leaf: Scalar,
        initial: Sequence[Scalar],
        visit_node: Callable[[BoundingBox, Scalar, Scalar, list[Scalar]], tuple[Scalar, Sequence[Scalar]]],
    ) -> list[Scalar]:
        """Emit a stackless traversal, and return the visitor's final state.

        `visit_node(box, is_point, exists, state)` returns whether to descend into the node, and the next state. The
        j-th leaf in traversal order is `j ^ start_leaf`, so ever larger subtrees around `start_leaf` are visited.
        """
        end = 1 << (self.point_count - 1).bit_length()

        def emit_iteration(_: Index, state: list[Scalar]) -> list[Scalar]:
            cursor, shift, *visitor_state = state[1:]
            # The loop exits one iteration after the last node, so that the visitor can finish deferred work.
            is_done = cursor >= end
            node = (cursor ^ start_leaf) >> shift
            exists = ~is_done & (node << shift < self.point_count)
            capacity = shift.as_scalar(self.node_capacity)
            row = builder.clamp_index(capacity - (capacity >> shift) + node, self.node_capacity)
            box = self._load_box(builder, self.nodes, row)
            is_hit, next_state = visit_node(box, shift.eq(0), exists, visitor_state)
            descends = is_hit & (shift > 0)
            cursor = (descends | is_done).select(cursor, cursor + (shift.as_scalar(1) << shift))
            trailing_zeros = ((cursor & -cursor) - 1).bitcast(np.dtype(np.uint32)).apply("popcount").cast(I32)
            ancestor_shift = (trailing_zeros & -BRANCHING_BITS).apply("min", self.top_level * BRANCHING_BITS)
            return [is_done, cursor, descends.select(shift - BRANCHING_BITS, ancestor_shift), *next_state]

        start = [builder.emit_literal(False, BOOL), builder.emit_literal(0, I32), builder.emit_literal(0, I32)]
        return builder.emit_loop(2 * end + 1, [*start, *initial], emit_iteration, early_exit=True)[3:]


def emit_bvh_search(emitter: DecompositionEmitter, op: opnode.NeighborOp) -> Sequence[SSAValue]:
    query_count, neighbor_count = shape_of(op.indices)
    point_count = shape_of(op.points)[0]
    curve = HilbertCurve.from_points(emitter, op.points)
    point_codes, point_order = sort_vector(emitter, curve.emit_codes(emitter, op.points))
    bvh = Bvh(emitter, op.points, point_order)
    query_codes = curve.emit_codes(emitter, op.queries)
    query_order = None
    if query_count >= MIN_QUERIES_TO_SORT:
        query_codes, query_order = sort_vector(emitter, query_codes)

    builder = emitter.create_builder()
    (index,) = builder.add_parallel_axes([query_count])
    row = builder.clamp_index(builder.emit_load(query_order, [index]), query_count) if query_order else index
    code = builder.emit_load(query_codes, [index])
    coordinates = [builder.emit_load(op.queries, [row, axis]) for axis in range(bvh.dimension_count)]

    def is_before_query(leaf: Scalar) -> Scalar:
        in_bounds = leaf < point_count - 1
        return in_bounds & (builder.emit_load(point_codes, [builder.clamp_index(leaf, point_count)]) < code)

    start_leaf = emit_binary_search(builder, point_count - 1, I32, is_before_query)
    query = BvhQuery(bvh, coordinates, start_leaf, uses_chebyshev_distance=op.kind.data == "range")
    emit_traversal = _emit_knn_traversal if op.kind.data == "knn" else _emit_radius_traversal
    for result, values in zip(op.results, emit_traversal(builder, op, query, neighbor_count), strict=True):
        output = builder.add_output(shape_of(result), dtype_of(result))
        for rank, value in enumerate(values):
            builder.emit_store(output, (row, rank)[: len(shape_of(result))], value)
    return emitter.insert_node(builder)


@dataclass(frozen=True)
class BvhQuery:
    bvh: Bvh
    coordinates: Sequence[Scalar]
    start_leaf: Scalar
    """The query's rank among the sorted points."""
    uses_chebyshev_distance: bool

    def compute_distance_key(self, box: BoundingBox, is_point: Scalar) -> Scalar:
        """Return the sort key of the squared or Chebyshev distance. For a box, it is a lower bound over its points."""
        offsets = box.compute_offsets(self.coordinates)
        if self.uses_chebyshev_distance:
            distance = reduce(lambda maximum, x: maximum.apply("max", x), map(abs, offsets))
        else:
            distance = reduce(lambda total, x: x.apply("fma", x, total), offsets[1:], offsets[0] * offsets[0])
        # An infinite query is at distance NaN from an infinite corner, but at infinity from the box's other points.
        is_nan = reduce(lambda x, y: x | y, (x.ne(x) for x in self.coordinates))
        distance = (is_point | is_nan).select(distance, distance.apply("fmin", np.inf))
        return encode_sort_key(distance, self.bvh.coordinate_dtype)


def _emit_max_literal(builder: NodeBuilder, dtype: DType) -> Scalar:
    return builder.emit_literal(get_value_range(dtype)[1], dtype)


SearchResult = tuple[Sequence[Scalar], Sequence[Scalar]]
"""The neighbors' indices, and either their distances or their count."""


def _emit_knn_traversal(builder: NodeBuilder, op: opnode.NeighborOp, query: BvhQuery, k: int) -> SearchResult:
    """A point is inserted one iteration after it is found, which hides the latency of the next node's load."""

    def visit_node(
        box: BoundingBox, is_point: Scalar, exists: Scalar, state: list[Scalar]
    ) -> tuple[Scalar, list[Scalar]]:
        pending, *previous = zip(state[::2], state[1::2], strict=True)
        best = _insert_sorted(pending, previous)
        candidate = query.compute_distance_key(box, is_point), box.min_point_index
        is_hit = exists & _is_lexicographically_less(candidate, best[-1])
        return is_hit, [*_mask_candidate(candidate, is_hit & is_point), *(value for entry in best for value in entry)]

    sentinel = [_emit_max_literal(builder, query.bvh.word_dtype), _emit_max_literal(builder, I32)]
    state = query.bvh.emit_traversal(builder, query.start_leaf, sentinel * (k + 1), visit_node)
    indices = [index.cast(I64) for index in state[3::2]]
    return indices, [key.bitcast(query.bvh.coordinate_dtype).apply("sqrt") for key in state[2::2]]


def _emit_radius_traversal(builder: NodeBuilder, op: opnode.NeighborOp, query: BvhQuery, capacity: int) -> SearchResult:
    radius = op.k_or_r.value.data
    max_distance = abs(radius) if query.uses_chebyshev_distance else radius * radius
    max_key = builder.emit_literal(max_distance, query.bvh.coordinate_dtype).bitcast(query.bvh.word_dtype)

    def visit_node(
        box: BoundingBox, is_point: Scalar, exists: Scalar, state: list[Scalar]
    ) -> tuple[Scalar, list[Scalar]]:
        count, *indices = state
        is_hit = exists & (query.compute_distance_key(box, is_point) <= max_key)
        best = _insert_sorted(_mask_candidate([box.min_point_index], is_hit & is_point), [[index] for index in indices])
        return is_hit, [count + (is_hit & is_point).cast(I32), *(index for (index,) in best)]

    initial = [builder.emit_literal(0, I32), *[_emit_max_literal(builder, I32)] * capacity]
    count, *indices = query.bvh.emit_traversal(builder, query.start_leaf, initial, visit_node)
    return [(count > rank).select(index, -1).cast(I64) for rank, index in enumerate(indices)], [count.cast(I64)]
