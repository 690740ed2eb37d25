"""Turns a scatter of whole rows into a gather. An atomic update of a row costs several times as much as reading one.

One kernel partitions the updates into a bucket for each output row. A second reduces each bucket in registers and
stores its row once. Updates that overflow their bucket go to a list, which a third kernel scatters atomically.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt
from typing import cast

from xdsl.ir import Attribute, SSAValue

from gaia.dialects.builder import get_constant
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import (
    I32,
    U32,
    U64,
    Array,
    buffer_type,
    bytes_of,
    dtype_of,
    get_unsigned_dtype,
    kind,
    size_of,
)
from gaia.dialects.index import BoundedType, Guard, Index, at_least, count_iterations, delinearize, extent_of, less_than
from gaia.dialects.index.solving import get_mixed_radix_terms, is_contiguous
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.fused import FusedOp, get_indexed_shape
from gaia.dialects.rounding import ceil_divide, largest_power_of_two_divisor, next_power_of_two, round_up
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.dialects.target import CACHE_LINE_BYTES, Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.gpu.scatter import choose_scatter_config

MIN_ROW_BYTES = 96
"""Partitioning one update costs as much as atomically updating a row of this size."""

MIN_POINTS = 1 << 22
"""The iteration points that amortize three more launches."""
MIN_POINTS_PER_COMPUTE_UNIT = 1 << 10
"""The output elements per SM that fill the device."""

MAX_PAYLOAD_WORDS = 4
_WORKGROUP_SIZE = 128
_UPDATES_PER_THREAD = 4

_CAPACITY_STANDARD_DEVIATIONS = 3.5
"""A bucket's margin over the mean of its size, which has a Poisson distribution."""

_MIN_UPDATES_PER_BUCKET = 3
"""The mean bucket size from which partitioning is profitable."""


def _count_words(value: SSAValue) -> int:
    return 1 if isinstance(value.type, BoundedType) else ceil_divide(dtype_of(value).itemsize, 4)


@dataclass(frozen=True)
class BucketedScatter:
    """A node that, for each point of `update_axes`, combines all of `column_axes` into output row `bucket_index`."""

    accesses: AccessAnalysis
    store: fused.StoreOp
    bucket_index: SSAValue
    update_axes: tuple[Axis, ...]
    column_axes: tuple[Axis, ...]

    @property
    def bucket_count(self) -> int:
        return extent_of(self.bucket_index)

    @property
    def update_count(self) -> int:
        return count_iterations(self.update_axes)

    @property
    def row_length(self) -> int:
        return count_iterations(self.column_axes)

    @property
    def capacity(self) -> int:
        """The entries of a bucket. Uniformly distributed updates overflow about one bucket in a thousand."""
        mean = self.update_count / self.bucket_count
        return round_up(round(mean + _CAPACITY_STANDARD_DEVIATIONS * sqrt(mean)), 8)

    @cached_property
    def payload(self) -> list[SSAValue]:
        """The values of a bucket entry: those that all columns of an update share if they fit, or else its indices."""
        axes_of = self.accesses.axes_of
        columns = set(self.column_axes)
        users = [
            op for op in self.accesses.node.body.block.ops if any(axes_of[result] & columns for result in op.results)
        ]
        used = dict.fromkeys([*(value for op in users for value in get_used_values(op)), self.store.value])
        shared_values = [value for value in used if axes_of.get(value) and not axes_of[value] & columns]
        fits_i32 = all(extent_of(value) < 1 << 31 for value in shared_values if isinstance(value.type, BoundedType))
        return (
            shared_values
            if fits_i32 and 0 < sum(map(_count_words, shared_values)) <= MAX_PAYLOAD_WORDS
            else list(self.update_axes)
        )

    @property
    def payload_words(self) -> int:
        return next_power_of_two(sum(map(_count_words, self.payload)))

    @cached_property
    def initial_value(self) -> Array | None:
        """The value of every output element before the scatter, if its producer is a constant fill."""
        producer = self.accesses.node.inits[0].owner
        ops = list(producer.body.block.ops) if isinstance(producer, FusedOp) and not producer.operands else []
        return get_constant(ops[1].value) if len(ops) == 2 and isinstance(ops[1], fused.StoreOp) else None

    @property
    def scratch_types(self) -> list[Attribute]:
        """The types of the bucket sizes (followed by the overflow count), the bucket entries and the overflow list."""
        shapes = [(self.bucket_count, self.capacity, self.payload_words), (self.update_count,)]
        return [buffer_type((self.bucket_count + 1,), I32), buffer_type(shapes[0], U32), buffer_type(shapes[1], I32)]


def match_bucketed_scatter(node: FusedOp, target: Target) -> BucketedScatter | None:
    """Return None unless the rows are wide, most get several updates, and they are too many for private bins."""
    if len(node.inits) != 1 or node.reduction_axes or len(stores := list(node.iter_stores())) != 1:
        return None
    (store,) = stores
    accesses = AccessAnalysis(node)
    point_count = count_iterations(node.parallel_axes)
    positions = [symbol for symbol in store.symbols if isinstance(symbol.owner, fused.PositionOp)]
    is_plain = store.combiner and store.parent_op() is node and not store.access.data.guards
    if not is_plain or len(positions) != 1 or point_count < MIN_POINTS or choose_scatter_config(accesses, target):
        return None
    (position,) = positions
    output = store.destination
    row_length = size_of(output) // extent_of(position)
    store_access = next(access for access in accesses.memory_accesses if access.op is store)
    row_offset = store_access.address - accesses.get_variable(position) * row_length
    axes = {accesses.get_atom(axis): axis for axis in node.parallel_axes}
    terms = get_mixed_radix_terms(row_offset) or []
    if not terms or not all(atom in axes and step > 0 for atom, step in terms) or kind(dtype_of(output)) == "c":
        return None
    column_axes = tuple(axes[atom] for atom, _ in terms)
    buckets = BucketedScatter(
        accesses, store, position, tuple(axis for axis in node.parallel_axes if axis not in column_axes), column_axes
    )
    has_whole_rows = (
        is_contiguous(row_offset)
        and not row_offset.offset
        and buckets.row_length * buckets.bucket_count == size_of(output)
    )
    checks = [op for op in node.body.walk() if isinstance(op, fused.RequireOp)]
    selectors = [position, *(operand for op in checks for operand in op.operands)]
    is_separable = all(op.parent_op() is node for op in checks)
    is_separable &= all(accesses.axes_of[value].isdisjoint(column_axes) for value in selectors)
    is_profitable = (
        row_length * dtype_of(output).itemsize >= MIN_ROW_BYTES
        and _MIN_UPDATES_PER_BUCKET * buckets.bucket_count <= buckets.update_count < 1 << 31
    )
    fills_device = size_of(output) >= MIN_POINTS_PER_COMPUTE_UNIT * target.compute_unit_count
    return buckets if has_whole_rows and is_separable and is_profitable and fills_device else None


def _make_kernel_builder(
    buckets: BucketedScatter, target: Target, is_partition: bool
) -> tuple[KernelBuilder, list[SSAValue]]:
    """Return a kernel and its scratch buffers, which follow the node's inputs. The partition kernel has no output."""
    kernel = KernelBuilder(buckets.accesses.node, target)
    output = kernel.block.args[-1]
    scratch = [kernel.block.insert_arg(scratch_type, output.index) for scratch_type in buckets.scratch_types]
    if is_partition:
        kernel.block.erase_arg(output)
    return kernel, list(scratch)


def emit_partition_kernel(buckets: BucketedScatter, target: Target) -> tuple[KernelBuilder, LaunchConfig]:
    kernel, (bucket_sizes, bucket_entries, overflow_list) = _make_kernel_builder(buckets, target, is_partition=True)
    builder = kernel.builder
    layout = Layout.of([register_digit(_UPDATES_PER_THREAD), thread_digit(_WORKGROUP_SIZE)])
    workgroup_count = ceil_divide(buckets.update_count, _UPDATES_PER_THREAD * _WORKGROUP_SIZE)
    first_update = builder.emit_workgroup_id(workgroup_count) * _UPDATES_PER_THREAD * _WORKGROUP_SIZE
    update_index = first_update + builder.emit_iota(layout, -1)
    in_bounds = less_than(update_index, buckets.update_count)
    body = TileBody(kernel, delinearize_axes(update_index, buckets.update_axes), [(buckets.update_axes, in_bounds)])
    body.emit_effects(op for op in kernel.node.body.block.ops if isinstance(op, fused.RequireOp))
    for value in (buckets.bucket_index, *buckets.payload):
        body.get_scalar(value)
    row = cast(Index, body.value_map[buckets.bucket_index])
    words = [word for value in buckets.payload for word in _encode_words(kernel, body.value_map[value])]
    words += words[-1:] * (buckets.payload_words - len(words))
    slot_index = builder.clamp_index(
        builder.fetch_and_increment(bucket_sizes, [row], layout, [in_bounds]), buckets.capacity + 1
    )
    for word_index, word in enumerate(words):
        builder.emit_store(
            bucket_entries, [row, slot_index, word_index], word, [in_bounds, less_than(slot_index, buckets.capacity)]
        )
    overflow_guards = [in_bounds, at_least(slot_index, buckets.capacity)]
    overflow_index = builder.clamp_index(
        builder.fetch_and_increment(bucket_sizes, [buckets.bucket_count], layout, overflow_guards), buckets.update_count
    )
    builder.emit_store(overflow_list, [overflow_index], builder.emit_index(update_index, I32), overflow_guards)
    return kernel, LaunchConfig(workgroup_count, _WORKGROUP_SIZE)


def _encode_words(kernel: KernelBuilder, value: Index | Scalar) -> list[Scalar]:
    if isinstance(value, Index):
        return [kernel.builder.emit_index(value, U32)]
    bits = value.bitcast(get_unsigned_dtype(value.dtype)) if kind(value.dtype) == "f" else value
    return [bits.cast(U32), *([(bits.cast(U64) >> 32).cast(U32)] if value.dtype.itemsize == 8 else [])]


def _decode_words(kernel: KernelBuilder, original: SSAValue, words: Sequence[Scalar]) -> Index | Scalar:
    if isinstance(original.type, BoundedType):
        return kernel.builder.clamp_index(words[0], extent_of(original))
    bits = words[0].cast(U64) | words[1].cast(U64) << 32 if len(words) == 2 else words[0]
    return bits.bitcast(dtype_of(original)) if kind(dtype_of(original)) == "f" else bits.cast(dtype_of(original))


def _make_row_layout(buckets: BucketedScatter, target: Target, block_bytes: int) -> Layout:
    """Return a layout of several rows by up to `block_bytes` of columns, with one vector's bytes for each thread."""
    itemsize = dtype_of(buckets.store.destination).itemsize
    elements_per_thread = max(target.vector_bytes // itemsize, 1)
    width = min(elements_per_thread, largest_power_of_two_divisor(buckets.row_length))
    lane_count = min(
        block_bytes // target.vector_bytes, next_power_of_two(ceil_divide(buckets.row_length, elements_per_thread))
    )
    return Layout.of(
        [thread_digit(_WORKGROUP_SIZE // lane_count, lane_count)],
        [register_digit(elements_per_thread // width), thread_digit(lane_count), register_digit(width)],
    )


def emit_bucket_reduction_kernel(buckets: BucketedScatter, target: Target) -> tuple[KernelBuilder, LaunchConfig]:
    kernel, (bucket_sizes, bucket_entries, _) = _make_kernel_builder(buckets, target, is_partition=False)
    builder = kernel.builder
    store = buckets.store
    output = kernel.block.args[-1]
    # If the gathered rows exceed the cache, all workgroups process one block of columns at a time.
    loads = [
        access
        for access in kernel.accesses.dominant_accesses
        if buckets.column_axes[-1] in access.strides and access.op is not store
    ]
    point_count = buckets.update_count * buckets.row_length
    gathered_bytes = sum(bytes_of(load.tensor) for load in loads if size_of(load.tensor) < point_count)
    # A block that is narrower than a cache line would occupy no less of the cache.
    block_bytes = CACHE_LINE_BYTES if 2 * gathered_bytes > target.cache_bytes else 4 * CACHE_LINE_BYTES
    layout = _make_row_layout(buckets, target, block_bytes)
    block_counts = [
        ceil_divide(buckets.row_length, layout.shape[1]),
        ceil_divide(buckets.bucket_count, layout.shape[0]),
    ]
    column_block, row_block = delinearize(builder.emit_workgroup_id(prod(block_counts)), block_counts)
    row = row_block * layout.shape[0] + builder.emit_iota(layout, -2)
    column = column_block * layout.shape[1] + builder.emit_iota(layout, -1)
    in_bounds = [less_than(row, buckets.bucket_count), less_than(column, buckets.row_length)]
    size = builder.clamp_index(builder.emit_load(bucket_sizes, [row], in_bounds[:1]), buckets.capacity + 1)
    assert store.combiner is not None
    combiner = COMBINERS[store.combiner.data]
    dtype = dtype_of(store.value)
    identity = builder.emit_literal(combiner.get_identity([dtype])[0], dtype)

    def load_update(slot_index: Index) -> Scalar:
        is_occupied: Guard = less_than(slot_index, size)
        words = iter(
            [
                builder.emit_load(bucket_entries, [row, slot_index, word_index], in_bounds[:1])
                for word_index in range(buckets.payload_words)
            ]
        )
        value_map = {
            field: _decode_words(kernel, field, [next(words) for _ in range(_count_words(field))])
            for field in buckets.payload
        }
        axis_guards: list[AxisGuard] = [(buckets.update_axes, is_occupied), (buckets.column_axes, in_bounds[1])]
        body = TileBody(kernel, value_map | delinearize_axes(column, buckets.column_axes), axis_guards)
        value = body.get_scalar(store.value)
        return builder.emit_predicate([is_occupied]).select(value, identity)

    def accumulate_updates(step: Index, total: Sequence[Scalar]) -> Sequence[Scalar]:
        for value in [load_update(step * _UPDATES_PER_THREAD + offset) for offset in range(_UPDATES_PER_THREAD)]:
            total = combiner.combine_states(total, [value])
        return total

    shape = get_indexed_shape(store.destination)
    indices = delinearize(row * buckets.row_length + column, shape)
    initial = (
        builder.emit_load(output, indices, in_bounds)
        if buckets.initial_value is None
        else builder.emit_literal(buckets.initial_value, dtype)
    )
    step_count = (size + _UPDATES_PER_THREAD - 1) // _UPDATES_PER_THREAD
    (total,) = builder.emit_loop(
        step_count,
        [builder.emit_broadcast(initial, layout)],
        accumulate_updates,
        unroll=1,
    )
    builder.emit_store(output, indices, total, in_bounds)
    return kernel, LaunchConfig(prod(block_counts), _WORKGROUP_SIZE)


def emit_overflow_kernel(buckets: BucketedScatter, target: Target) -> tuple[KernelBuilder, LaunchConfig]:
    kernel, (bucket_sizes, _, overflow_list) = _make_kernel_builder(buckets, target, is_partition=False)
    builder = kernel.builder
    layout = _make_row_layout(buckets, target, 4 * CACHE_LINE_BYTES)
    workgroup_count = 8 * target.compute_unit_count
    height, width = layout.shape
    workgroup_id = builder.emit_workgroup_id(workgroup_count)
    overflow_count = builder.clamp_index(
        builder.emit_load(bucket_sizes, [buckets.bucket_count]), buckets.update_count + 1
    )

    def scatter_column_block(update_index: Index, is_occupied: Guard, step: Index) -> None:
        column = step * width + builder.emit_iota(layout, -1)
        axis_guards: list[AxisGuard] = [
            (buckets.update_axes, is_occupied),
            (buckets.column_axes, less_than(column, buckets.row_length)),
        ]
        point = delinearize_axes(update_index, buckets.update_axes) | delinearize_axes(column, buckets.column_axes)
        TileBody(kernel, point, axis_guards).emit_outputs([buckets.store])

    def scatter_row_block(step: Index) -> None:
        overflow_index = (step * workgroup_count + workgroup_id) * height + builder.emit_iota(layout, -2)
        is_occupied = less_than(overflow_index, overflow_count)
        update_index = builder.clamp_index(
            builder.emit_load(overflow_list, [overflow_index], [is_occupied]), buckets.update_count
        )
        builder.emit_for_each(
            ceil_divide(buckets.row_length, width),
            lambda column_block: scatter_column_block(update_index, is_occupied, column_block),
            unroll=1,
        )

    builder.emit_for_each(
        (overflow_count + workgroup_count * height - 1) // (workgroup_count * height), scatter_row_block, unroll=1
    )
    return kernel, LaunchConfig(workgroup_count, _WORKGROUP_SIZE)
