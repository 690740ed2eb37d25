"""Turns a sort of which only a prefix or suffix is used, as in `np.sort(x)[:k]`, into a top-k selection."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import I64, dtype_of, shape_of, size_of
from gaia.dialects.index import Guard, Index, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.value_ranges import ValueRangeAnalysis
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, replace_index
from gaia.passes.decomposition.top_k import TopKInput, TopKTournament

_MAX_SEARCH_DEPTH = 12
"""The longest chain of users that is followed from a sort to a slice of it."""


def find_top_k_range(op: tensorop.ArgsortOp | tensorop.SortOp, value_ranges: ValueRangeAnalysis) -> range | None:
    """Return the used indices of the sorted axis, widened to a prefix or suffix, or None if a full sort is cheaper."""
    length = shape_of(op.input)[op.normalized_axis]
    used = _find_used_range(op.result, op.normalized_axis - len(shape_of(op.input)), value_ranges, _MAX_SEARCH_DEPTH)
    selected = min(range(used.stop), range(used.start, length), key=len)
    # A tournament is quadratic in its candidates; a sort costs a few hundred instructions for each element.
    return selected if selected and len(selected) ** 2 <= 4 * length and 4 * len(selected) <= length else None


def _find_used_range(value: SSAValue, axis: int, value_ranges: ValueRangeAnalysis, depth: int) -> range:
    """Return the indices on the negative `axis` outside which no element of `value` affects the program's results."""
    full_range = range(shape_of(value)[axis])
    bounds = []
    for use in value.uses:
        op = use.operation
        if not depth or not (isinstance(op, tensorop.SliceOp) or _is_pointwise(op, value, axis, value_ranges)):
            return full_range
        read_indices = op.ranges[axis] if isinstance(op, tensorop.SliceOp) else full_range
        result_range = _find_used_range(op.results[0], axis, value_ranges, depth - 1)
        if used := read_indices[result_range.start : result_range.stop]:
            bounds += [used[0], used[-1]]
    return range(min(bounds), max(bounds) + 1) if bounds else range(0)


def _is_pointwise(op: Operation, value: SSAValue, axis: int, value_ranges: ValueRangeAnalysis) -> bool:
    """Whether each index of the result on `axis` reads only the same index of `value`, and no check can fail."""
    if isinstance(op, tensorop.ElementwiseOp):
        return op.operator.data != "pow" and shape_of(op.result)[axis] == shape_of(value)[axis]
    if isinstance(op, tensorop.WrapIndexOp):
        size = op.size.value.data
    elif (
        isinstance(op, tensorop.GatherOp)
        and op.input is not value
        and op.normalized_axis == len(shape_of(op.input)) - 1
    ):
        size = shape_of(op.input)[op.normalized_axis]
    else:
        return False
    return bool(size_of(value)) and value_ranges[value].low >= 0 and value_ranges[value].high < size


def emit_partial_sort(
    emitter: DecompositionEmitter, op: tensorop.ArgsortOp | tensorop.SortOp, selected: range
) -> SSAValue:
    """Return a tensor that equals the sort's result at `selected`, with arbitrary indices or elements elsewhere."""
    shape = shape_of(op.input)
    axis = op.normalized_axis
    length = shape[axis]
    descending = selected.start > 0

    def reverse_if_descending(index: Index) -> Index:
        return length - 1 - index if descending else index

    def load_input(builder: NodeBuilder, batch: Point, index: Index, guards: Sequence[Guard]) -> Scalar:
        return builder.emit_load(op.input, [*batch[:axis], reverse_if_descending(index), *batch[axis:]], guards)

    tournament = TopKTournament(emitter, (*shape[:axis], *shape[axis + 1 :]), len(selected))
    _, indices = tournament.emit_top_k(TopKInput(load_input, length, dtype_of(op.input), descending))

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        rank = reverse_if_descending(point[axis])
        guards = [less_than(rank, len(selected))]
        index = builder.emit_load(indices, [*point[:axis], *point[axis + 1 :], rank], guards).cast(I64)
        if descending:
            index = length - 1 - index
        if isinstance(op, tensorop.ArgsortOp):
            return index
        return builder.emit_load(op.input, replace_index(point, axis, builder.clamp_index(index, length)))

    return emitter.emit_result(emit_element)
