"""Decompositions of gathers and scatters, with the bounds checks on their indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from gaia.dialects.elements import BOOL, F32, I32, U32, dtype_of, get_compute_dtype, kind, shape_of, size_of
from gaia.dialects.index import Guard, Index, at_least, delinearize, less_than, linearize
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.dialects.scalars.combiners import REDUCTION_COMBINERS
from gaia.dialects.scalars.symbolic import flatten_complex, unflatten_complex
from gaia.dialects.tensorop.indexing import COMBINER_BY_MODE
from gaia.passes.analysis.value_ranges import Interval, is_arithmetic_progression
from gaia.passes.decomposition.emitter import (
    DecompositionEmitter,
    Point,
    get_count_dtype,
    load_broadcast,
    replace_index,
)
from gaia.passes.decomposition.sorting import sort_vector

MAX_PAIRWISE_INDICES = 16
"""Up to this many indices find duplicates by pairwise comparison, without a table as long as the axis."""


@dataclass(frozen=True)
class IndexOperand:
    """A tensor of indices into an axis of `axis_size` elements."""

    tensor: SSAValue
    axis_size: int
    value_range: Interval
    error_message: str

    @property
    def index_count(self) -> int:
        return size_of(self.tensor)

    @property
    def are_distinct(self) -> bool:
        return self.index_count == 1 or (self.value_range.low >= 0 and is_arithmetic_progression(self.tensor))

    def load_checked(self, builder: NodeBuilder, point: Sequence[Index]) -> Index:
        """Load the index at `point`, with a runtime check for each bound that `value_range` does not prove."""
        value = load_broadcast(builder, self.tensor, point)
        is_valid = builder.emit_literal(True, BOOL)
        if self.value_range.low < -self.axis_size:
            is_valid &= value >= -self.axis_size
        if self.value_range.high >= self.axis_size:
            is_valid &= value < self.axis_size
        builder.emit_require(is_valid, self.error_message)
        return builder.clamp_index(value, self.axis_size, wrap=self.value_range.low < 0)

    def load_flat(self, builder: NodeBuilder, flat_index: Index) -> Index:
        return self.load_checked(builder, delinearize(flat_index, shape_of(self.tensor)))

    def compute_source_point(self, builder: NodeBuilder, point: Point, axis: int) -> Point:
        """Return the indices that a gather along `axis` reads for its result element at `point`."""
        stop = axis + len(shape_of(self.tensor))
        return (*point[:axis], self.load_checked(builder, point[axis:stop]), *point[stop:])

    def emit_checked_indices(self, emitter: DecompositionEmitter) -> SSAValue:
        """Return the indices as a vector of values in [0, axis_size)."""
        dtype = get_count_dtype(self.axis_size)

        def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
            return builder.emit_index(self.load_flat(builder, point[0]), dtype)

        return emitter.emit_map([self.index_count], dtype, emit_element)


def emit_scatter(
    emitter: DecompositionEmitter, mode: str, base: SSAValue, indices: IndexOperand, updates: SSAValue, axis: int
) -> SSAValue:
    """Return `base` with `updates` merged in at `indices` along `axis`, by "set" or a key of `COMBINER_BY_MODE`."""
    if not size_of(updates):
        return base
    dtype = dtype_of(base)
    if mode == "set":
        return _emit_scatter_stores(emitter, base, indices, updates, axis, None)
    # Atomics update a complex value one component at a time, and floats in an order that changes their rounding.
    allows_any_order = mode == "add" and not emitter.deterministic
    if not allows_any_order and (kind(dtype) == "c" or (kind(dtype) == "f" and mode in ("add", "mul"))):
        return _emit_ordered_scatter(emitter, base, indices, updates, axis, COMBINER_BY_MODE[mode])
    atomic_dtype = dtype if dtype.itemsize >= 4 else {"f": F32, "i": I32}.get(kind(dtype), U32)
    combiner = "or" if dtype == BOOL and mode == "add" else COMBINER_BY_MODE[mode]
    result = _emit_scatter_stores(emitter, emitter.emit_cast(base, atomic_dtype), indices, updates, axis, combiner)
    return emitter.emit_cast(result, dtype)


def _emit_scatter_stores(
    emitter: DecompositionEmitter,
    base: SSAValue,
    indices: IndexOperand,
    updates: SSAValue,
    axis: int,
    combiner: str | None,
) -> SSAValue:
    dtype = dtype_of(base)
    index_shape = shape_of(indices.tensor)
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape_of(updates))
    destination = indices.compute_source_point(builder, point, axis)
    update_index = linearize(point[axis : axis + len(index_shape)], index_shape)
    guards = []
    if not (combiner or indices.are_distinct):
        guards.append(_emit_last_writer_guard(emitter, builder, indices, update_index, destination[axis]))
    value = load_broadcast(builder, updates, point).cast(get_compute_dtype(dtype))
    builder.emit_store(builder.add_output(shape_of(base), dtype, base), destination, value, guards, combiner)
    return emitter.insert_node(builder)[0]


def _emit_last_writer_guard(
    emitter: DecompositionEmitter, builder: NodeBuilder, indices: IndexOperand, update_index: Index, destination: Index
) -> Guard:
    """Return a guard that is true if no update after `update_index` has the same `destination`."""
    dtype = get_count_dtype(indices.index_count)

    def select_if_duplicate(other: Index) -> list[Scalar]:
        is_duplicate = builder.emit_index(indices.load_flat(builder, other)).eq(builder.emit_index(destination))
        return [is_duplicate.select(builder.emit_index(other, dtype), 0)]

    if indices.index_count <= MAX_PAIRWISE_INDICES:
        (last_writer,) = builder.reduce_serially("max", [indices.index_count], [dtype], select_if_duplicate)
    else:
        last_writer = builder.emit_load(_emit_last_writer_table(emitter, indices), [destination])
    return builder.emit_guard(last_writer.eq(builder.emit_index(update_index, dtype)))


def _emit_last_writer_table(emitter: DecompositionEmitter, indices: IndexOperand) -> SSAValue:
    """Return, for each destination on the axis, the index of the last update that writes it."""
    dtype = get_count_dtype(indices.index_count)
    shape = [max(indices.axis_size, 1)]
    builder = emitter.create_builder()
    (update_index,) = builder.add_parallel_axes([indices.index_count])
    output = builder.add_output(shape, dtype, emitter.emit_full(shape, dtype, 0))
    destination = indices.load_flat(builder, update_index)
    builder.emit_store(output, [destination], builder.emit_index(update_index, dtype), combiner="max")
    return emitter.insert_node(builder)[0]


def _emit_ordered_scatter(
    emitter: DecompositionEmitter, base: SSAValue, indices: IndexOperand, updates: SSAValue, axis: int, combiner: str
) -> SSAValue:
    """Sort the updates by destination, and reduce each segment of equal destinations in a fixed tree order.

    A segment whose tree leaves the float range is reduced again from left to right, as in NumPy.
    """
    count = indices.index_count
    dtype = dtype_of(base)
    destinations, order = sort_vector(emitter, indices.emit_checked_indices(emitter))
    shape = (*shape_of(base)[:axis], count, *shape_of(base)[axis + 1 :])
    operator = COMBINERS[combiner].operator
    tree_combiner = REDUCTION_COMBINERS["normal_prod" if combiner == "prod" else combiner]

    def load_sorted_update(builder: NodeBuilder, point: Point) -> Scalar:
        update_index = builder.clamp_index(builder.emit_load(order, [point[axis]]), count)
        source = delinearize(update_index, shape_of(indices.tensor))
        return load_broadcast(builder, updates, (*point[:axis], *source, *point[axis + 1 :]))

    def is_same_segment(builder: NodeBuilder, index: Index, other: Index) -> Scalar:
        guards = [at_least(other, 0), less_than(other, count)]
        in_bounds = builder.emit_predicate(guards)
        return in_bounds & builder.emit_load(destinations, [other], guards).eq(builder.emit_load(destinations, [index]))

    def combine_with_later(totals: SSAValue, distance: int, builder: NodeBuilder, point: Point) -> Scalar:
        total = builder.emit_load(totals, point)
        later_index = point[axis] + distance
        later = builder.emit_load(totals, replace_index(point, axis, later_index), [less_than(later_index, count)])
        components = tree_combiner.combine_states(flatten_complex([total]), flatten_complex([later]))
        (combined,) = unflatten_complex(components, [total])
        return is_same_segment(builder, point[axis], later_index).select(combined, total)

    totals = sorted_updates = emitter.emit_map(shape, get_compute_dtype(dtype), load_sorted_update)
    for level in range((count - 1).bit_length()):
        totals = emitter.emit_map(shape, get_compute_dtype(dtype), partial(combine_with_later, totals, 1 << level))
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape)
    destination_index = builder.clamp_index(builder.emit_load(destinations, [point[axis]]), indices.axis_size)
    destination = replace_index(point, axis, destination_index)
    is_segment_head = ~is_same_segment(builder, point[axis], point[axis] - 1)
    initial = builder.emit_load(base, destination)
    merged = initial.apply(operator, builder.emit_load(totals, point))

    def merge_next_update(offset: Index, state: list[Scalar]) -> list[Scalar]:
        is_done, total = state
        index = point[axis] + offset
        is_done |= ~is_same_segment(builder, point[axis], index)
        update = builder.emit_load(sorted_updates, replace_index(point, axis, index), [less_than(index, count)])
        return [is_done, is_done.select(total, total.apply(operator, update))]

    if combiner in ("sum", "prod"):
        is_valid = ~is_segment_head | merged.apply("isfinite")
        initial_state = [is_valid, is_valid.select(merged, initial)]
        _, merged = builder.emit_loop(count, initial_state, merge_next_update, early_exit=True)
    output = builder.add_output(shape_of(base), dtype, base)
    builder.emit_store(output, destination, merged, [builder.emit_guard(is_segment_head)])
    return emitter.insert_node(builder)[0]
