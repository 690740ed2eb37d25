"""Decompositions of sorts into merge sorts, or into the named ops that `schedule-sorts` schedules directly."""

from collections.abc import Sequence
from functools import partial
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import I32, I64, DType, Shape, dtype_of, get_value_range, kind, shape_of, size_of
from gaia.dialects.index import Index, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide, clamp, next_power_of_two, round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.decomposition.binary_search import emit_binary_search
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, get_count_dtype, replace_index
from gaia.passes.decomposition.sort_keys import (
    decode_reversible_key,
    encode_reversible_key,
    encode_sort_key,
    get_key_dtype,
)

INITIAL_RUN_LENGTH = 32
"""Runs of this length are sorted by comparing every pair of keys."""

SORT_BLOCK_LENGTH = 1024
"""Keys in a block whose merges fuse into one kernel."""

MERGE_OUTPUTS_PER_POINT = 8
"""Output elements for each iteration point of a merge-path merge."""

MIN_RADIX_KEYS_PER_BYTE = 1 << 16
"""A GPU uses radix sort from this many keys for each byte of the key type, and merge sort below."""

NETWORK_VECTOR_BYTES = 64

VECTORS_PER_NETWORK = 8
"""Vector registers in a CPU's sorting network. A row is padded to whole networks, or to one shorter power of two."""

SortingOp = opnode.ArgsortOp | opnode.SortOp


def emit_merge_sort(
    emitter: DecompositionEmitter, keys: SSAValue, axis: int, with_indices: bool = True
) -> Sequence[SSAValue]:
    """Return the integer `keys` stably sorted along `axis`, followed by their source indices if `with_indices`."""
    shape = shape_of(keys)
    length = shape[axis]
    if axis == len(shape) - 1 and length > 4 * SORT_BLOCK_LENGTH:
        # Too few keys for a radix sort do not fill a GPU, so the latency of one iteration point dominates.
        tensors = _sort_blocks(emitter, keys, with_indices)
        run_length = SORT_BLOCK_LENGTH
        merge_runs = _merge_by_rank
    else:
        tensors = _sort_runs(emitter, keys, axis, with_indices)
        run_length = INITIAL_RUN_LENGTH
        merge_runs = _merge_by_merge_path
    while run_length < length:
        tensors = merge_runs(emitter, tensors, axis, run_length)
        run_length *= 2
    return tensors


def _sort_blocks(emitter: DecompositionEmitter, keys: SSAValue, with_indices: bool) -> Sequence[SSAValue]:
    """Sort each block of the last axis as a separate row, so that its merges can fuse into one kernel."""
    *batch_shape, length = shape = shape_of(keys)
    dtype = dtype_of(keys)
    index_dtype = get_count_dtype(length)

    def load_padded(builder: NodeBuilder, point: Point) -> Scalar:
        index = point[-2] * SORT_BLOCK_LENGTH + point[-1]
        guards = [less_than(index, length)]
        in_bounds = builder.emit_predicate(guards)
        return in_bounds.select(builder.emit_load(keys, [*point[:-2], index], guards), get_value_range(dtype)[1])

    def load_from_blocks(tensor: SSAValue, builder: NodeBuilder, point: Point) -> Scalar:
        return builder.emit_load(tensor, [*point[:-1], point[-1] // SORT_BLOCK_LENGTH, point[-1] % SORT_BLOCK_LENGTH])

    def load_source_index(order: SSAValue, builder: NodeBuilder, point: Point) -> Scalar:
        offset = load_from_blocks(order, builder, point).cast(index_dtype)
        return offset + builder.emit_index(point[-1] // SORT_BLOCK_LENGTH * SORT_BLOCK_LENGTH, index_dtype)

    blocked_shape = [*batch_shape, ceil_divide(length, SORT_BLOCK_LENGTH), SORT_BLOCK_LENGTH]
    blocks = emitter.emit_map(blocked_shape, dtype, load_padded)
    blocks, *orders = emit_merge_sort(emitter, blocks, len(batch_shape) + 1, with_indices)
    sorted_keys = emitter.emit_map(shape, dtype, partial(load_from_blocks, blocks))
    return [sorted_keys, *(emitter.emit_map(shape, index_dtype, partial(load_source_index, order)) for order in orders)]


def _sort_runs(emitter: DecompositionEmitter, keys: SSAValue, axis: int, with_indices: bool) -> Sequence[SSAValue]:
    """Rank sort: each key counts the keys of its run that precede it, and is stored at that rank."""
    shape = shape_of(keys)
    length = shape[axis]
    run_length = min(INITIAL_RUN_LENGTH, length)
    dtype = get_count_dtype(length)
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape)
    key = builder.emit_load(keys, point)
    start = point[axis] // run_length * run_length

    def count_if_preceding(offset: Index) -> list[Scalar]:
        guards = [less_than(start + offset, length)]
        other = builder.emit_load(keys, replace_index(point, axis, start + offset), guards)
        is_earlier = builder.emit_predicate([less_than(offset, point[axis] % run_length)])
        return [(builder.emit_predicate(guards) & is_earlier.select(other <= key, other < key)).cast(dtype)]

    run_start = builder.emit_index(start, dtype)
    (rank,) = builder.reduce_serially("sum", [run_length], [dtype], count_if_preceding)
    destination = replace_index(point, axis, builder.clamp_index(run_start + rank, length))
    for value in [key, builder.emit_index(point[axis], dtype)] if with_indices else [key]:
        builder.emit_store(builder.add_output(shape, value.dtype), destination, value)
    return emitter.insert_node(builder)


def _merge_by_rank(
    emitter: DecompositionEmitter, tensors: Sequence[SSAValue], axis: int, run_length: int
) -> Sequence[SSAValue]:
    """Merge pairs of runs: each key finds its rank in the other run by binary search. `tensors[0]` holds the keys."""
    keys = tensors[0]
    shape = shape_of(keys)
    length = shape[axis]
    dtype = get_count_dtype(2 * length)
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape)
    key = builder.emit_load(keys, point)
    run_parity = point[axis] // run_length % 2
    start = point[axis] // (2 * run_length) * (2 * run_length)
    other_start = builder.emit_index(start + run_length - run_parity * run_length, dtype)
    is_first_run = builder.emit_predicate([less_than(run_parity, 1)])

    def is_before_key(offset: Scalar) -> Scalar:
        other = builder.emit_load(keys, replace_index(point, axis, builder.clamp_index(other_start + offset, length)))
        return (offset < run_length) & (other_start + offset < length) & is_first_run.select(other < key, other <= key)

    index = builder.emit_index(start + point[axis] % run_length, dtype)
    rank = emit_binary_search(builder, run_length, dtype, is_before_key)
    destination = replace_index(point, axis, builder.clamp_index(index + rank, length))
    for tensor in tensors:
        builder.emit_store(builder.add_output(shape, dtype_of(tensor)), destination, builder.emit_load(tensor, point))
    return emitter.insert_node(builder)


def _merge_by_merge_path(
    emitter: DecompositionEmitter, tensors: Sequence[SSAValue], axis: int, run_length: int
) -> Sequence[SSAValue]:
    """Merge pairs of runs: each iteration point binary-searches its diagonal, then merges a few outputs serially."""
    keys, *payloads = tensors
    shape = shape_of(keys)
    length = shape[axis]
    dtype = get_count_dtype(2 * length)
    builder = emitter.create_builder()
    point = builder.add_parallel_axes([*shape[:axis], ceil_divide(length, MERGE_OUTPUTS_PER_POINT), *shape[axis + 1 :]])
    first_output = point[axis] * MERGE_OUTPUTS_PER_POINT
    start = builder.emit_index(first_output // (2 * run_length) * (2 * run_length), dtype)
    diagonal = builder.emit_index(first_output % (2 * run_length), dtype)
    middle, end = ((start + count * run_length).apply("min", length) for count in (1, 2))

    def load_clamped(tensor: SSAValue, index: Scalar) -> Scalar:
        return builder.emit_load(tensor, replace_index(point, axis, builder.clamp_index(index, length)))

    def is_consumed(offset: Scalar) -> Scalar:
        left = start + offset
        right = middle + diagonal - 1 - offset
        in_bounds = (left < middle) & (offset < diagonal)
        return in_bounds & ((right >= end) | (load_clamped(keys, left) <= load_clamped(keys, right)))

    consumed_count = emit_binary_search(builder, run_length, dtype, is_consumed)
    left = start + consumed_count
    right = middle + diagonal - consumed_count
    left_key = load_clamped(keys, left)
    right_key = load_clamped(keys, right)
    outputs = [builder.add_output(shape, dtype_of(tensor)) for tensor in tensors]
    for index in (first_output + step for step in range(MERGE_OUTPUTS_PER_POINT)):
        is_left = (right >= end) | ((left < middle) & (left_key <= right_key))
        source = is_left.select(left, right)
        values = is_left.select(left_key, right_key), *(load_clamped(payload, source) for payload in payloads)
        for output, value in zip(outputs, values, strict=True):
            builder.emit_store(output, replace_index(point, axis, index), value, [less_than(index, length)])
        next_key = load_clamped(keys, source + 1)
        left = is_left.select(source + 1, left)
        left_key = is_left.select(next_key, left_key)
        right = is_left.select(right, source + 1)
        right_key = is_left.select(right_key, next_key)
    return emitter.insert_node(builder)


def _should_radix_sort(shape: Shape, key_dtype: DType, axis: int, target: Target) -> bool:
    """A CPU scatters keys faster than its SIMD lanes can search. A GPU needs three launches for each key byte."""
    if target.has_serial_scatter:
        return prod(shape) > 0 and shape[axis] > INITIAL_RUN_LENGTH
    is_long = axis == len(shape) - 1 and 4 * SORT_BLOCK_LENGTH < shape[axis] < 1 << 30
    return is_long and prod(shape) >= MIN_RADIX_KEYS_PER_BYTE * key_dtype.itemsize


def count_network_lanes(key_dtype: DType) -> int:
    return NETWORK_VECTOR_BYTES // key_dtype.itemsize


def _get_network_length(length: int, key_dtype: DType) -> int:
    lane_count = count_network_lanes(key_dtype)
    return round_up(length, clamp(next_power_of_two(length), lane_count, lane_count * VECTORS_PER_NETWORK))


def has_custom_schedule(op: SortingOp, target: Target) -> bool:
    """Whether `schedule-sorts` schedules `op` directly."""
    shape = shape_of(op.input)
    key_dtype = dtype_of(op.input)
    if isinstance(op, opnode.ArgsortOp) or not target.has_vector_permute:
        return _should_radix_sort(shape, key_dtype, op.normalized_axis, target)
    if not size_of(op.input) or op.normalized_axis != len(shape) - 1:
        return False
    return key_dtype.itemsize >= 4 and shape[-1] == _get_network_length(shape[-1], key_dtype)


def decompose_sort(emitter: DecompositionEmitter, op: tensorop.SortOp) -> SSAValue:
    """Encode the values as integer keys, sort those without indices, and decode them."""
    shape = shape_of(op.input)
    axis = op.normalized_axis
    dtype = dtype_of(op.input)
    key_dtype = get_key_dtype(dtype) if dtype.itemsize >= 4 else I32
    if emitter.target.has_vector_permute and 2 * shape[axis] > count_network_lanes(key_dtype):
        return _emit_network_sort(emitter, op, key_dtype)

    def load_key(builder: NodeBuilder, point: Point) -> Scalar:
        return encode_reversible_key(builder.emit_load(op.input, point), dtype).cast(key_dtype)

    keys = emitter.emit_map(shape, key_dtype, load_key)
    if _should_radix_sort(shape, key_dtype, axis, emitter.target):
        keys = emitter.emit_op(opnode.SortOp, keys, axis=axis)
    else:
        keys = emit_merge_sort(emitter, keys, axis, with_indices=False)[0]
    return emitter.emit_result(lambda builder, point: decode_reversible_key(builder.emit_load(keys, point), dtype))


def _emit_network_sort(emitter: DecompositionEmitter, op: tensorop.SortOp, key_dtype: DType) -> SSAValue:
    """Move the sorted axis last and pad it with the largest key, as the CPU's sorting network requires."""
    shape = shape_of(op.input)
    axis = op.normalized_axis
    dtype = dtype_of(op.input)

    def load_padded_key(builder: NodeBuilder, point: Point) -> Scalar:
        guards = [less_than(point[-1], shape[axis])]
        x = builder.emit_load(op.input, [*point[:axis], point[-1], *point[axis:-1]], guards)
        in_bounds = builder.emit_predicate(guards)
        return in_bounds.select(encode_reversible_key(x, dtype).cast(key_dtype), get_value_range(key_dtype)[1])

    padded_shape = [*shape[:axis], *shape[axis + 1 :], _get_network_length(shape[axis], key_dtype)]
    keys = emitter.emit_map(padded_shape, key_dtype, load_padded_key)
    keys = emitter.emit_op(opnode.SortOp, keys, axis=len(shape) - 1)

    def load_value(builder: NodeBuilder, point: Point) -> Scalar:
        return decode_reversible_key(builder.emit_load(keys, [*point[:axis], *point[axis + 1 :], point[axis]]), dtype)

    return emitter.emit_result(load_value)


def decompose_argsort(emitter: DecompositionEmitter, op: tensorop.ArgsortOp) -> SSAValue:
    keys = op.input
    dtype = dtype_of(op.input)

    def load_key(builder: NodeBuilder, point: Point) -> Scalar:
        return encode_sort_key(builder.emit_load(op.input, point), dtype)

    if kind(dtype) == "f":
        keys = emitter.emit_map(shape_of(keys), get_key_dtype(dtype), load_key)
    if _should_radix_sort(shape_of(keys), dtype_of(keys), op.normalized_axis, emitter.target):
        return emitter.emit_op(opnode.ArgsortOp, keys, axis=op.normalized_axis)
    return emit_merge_argsort(emitter, keys, op.normalized_axis)


def sort_vector(emitter: DecompositionEmitter, keys: SSAValue) -> Sequence[SSAValue]:
    """Return the sorted vector `keys` and their source indices, using the target's fastest algorithm."""
    if not _should_radix_sort(shape_of(keys), dtype_of(keys), 0, emitter.target):
        return emit_merge_sort(emitter, keys, 0)
    (length,) = shape_of(keys)
    order = emitter.emit_op(opnode.ArgsortOp, keys, axis=0)

    def gather_key(builder: NodeBuilder, point: Point) -> Scalar:
        return builder.emit_load(keys, [builder.clamp_index(builder.emit_load(order, point), length)])

    return emitter.emit_map([length], dtype_of(keys), gather_key), emitter.emit_cast(order, get_count_dtype(length))


def emit_merge_argsort(emitter: DecompositionEmitter, keys: SSAValue, axis: int) -> SSAValue:
    return emitter.emit_cast(emit_merge_sort(emitter, keys, axis)[1], I64)
