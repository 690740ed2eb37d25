"""LSD radix sort on CPUs. Each pass builds a histogram of one digit, and scatters the keys to their buckets.

Between passes, a record holds a key and its source index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

from xdsl.ir import Block, SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.builder import State, TileBuilder
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import I64, U32, U64, buffer_type, dtype_of, shape_of
from gaia.dialects.index import ZERO, Index, IndexLike, delinearize
from gaia.dialects.rounding import ceil_divide, clamp
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.sort_steps import RADIX, SortStep, TensorSpec, get_sign_bias
from gaia.passes.scheduling.cpu.loop_nests import LANES, WORKGROUPS_PER_COMPUTE_UNIT, clamp_to_extent, distribute_range

MAX_SINGLE_KERNEL_BYTES = 256 << 10
"""A row whose records fit in this size is sorted by one kernel that runs all passes."""

MIN_WORKGROUP_KEYS = 1 << 12
"""The fewest keys that justify a workgroup."""

RecordReader = Callable[[Index], tuple[Scalar, Scalar]]
RecordWriter = Callable[[Index, Scalar, Scalar], None]


class CpuRadixSort:
    def __init__(self, op: opnode.ArgsortOp, target: Target) -> None:
        self.op = op
        self.target = target
        self.shape = shape_of(op.input)
        self.key_dtype = dtype_of(op.input)
        self.length = self.shape[op.normalized_axis]
        self.batch_shape = [size for axis, size in enumerate(self.shape) if axis != op.normalized_axis]
        self.batch_size = prod(self.batch_shape)
        self.pass_count = self.key_dtype.itemsize
        self.word_dtype = U64 if self.pass_count > 4 or self.length >= 1 << 31 else U32
        self.partition_count = clamp(
            self.length // MIN_WORKGROUP_KEYS, 1, ceil_divide(target.compute_unit_count, self.batch_size)
        )
        self.builder = TileBuilder(Block(), op.location)

    def iter_steps(self) -> Iterator[SortStep]:
        source = (self.shape, self.key_dtype)
        result = (self.shape, I64)
        if 2 * self.length * self.word_dtype.itemsize <= MAX_SINGLE_KERNEL_BYTES:
            yield SortStep(
                *self.build_kernel([source, result], self.emit_single_kernel_sort), ["keys"], {"order": result}
            )
            return
        counts = (self.batch_size, self.partition_count, RADIX), self.word_dtype
        for pass_index in range(self.pass_count):
            output = (
                result if pass_index == self.pass_count - 1 else ((self.batch_size, self.length, 2), self.word_dtype)
            )
            histogram_kernel = self.build_kernel([source, counts], partial(self.emit_histogram_kernel, pass_index))
            yield SortStep(*histogram_kernel, ["keys"], {"counts": counts})
            scatter_kernel = self.build_kernel([source, counts, output], partial(self.emit_scatter_kernel, pass_index))
            yield SortStep(*scatter_kernel, ["keys", "counts"], {"keys": output})
            source = output

    def build_kernel(self, tensors: Sequence[TensorSpec], emit_body: Callable[..., int]) -> tuple[Block, LaunchConfig]:
        self.builder = TileBuilder(block := Block(arg_types=[buffer_type(*spec) for spec in tensors]), self.op.location)
        return block, LaunchConfig(emit_body(*block.args), 1)

    def get_element_indices(self, row: Index, position: Index) -> list[Index]:
        batch_indices = list(delinearize(row, self.batch_shape))
        return [*batch_indices[: self.op.normalized_axis], position, *batch_indices[self.op.normalized_axis :]]

    def make_reader(self, pass_index: int, buffer: SSAValue, row: Index) -> RecordReader:
        def read_key(position: Index) -> tuple[Scalar, Scalar]:
            value = self.builder.emit_load(buffer, self.get_element_indices(row, position))
            return value.cast(self.word_dtype) + get_sign_bias(self.key_dtype), self.builder.emit_index(
                position, self.word_dtype
            )

        def read_record(position: Index) -> tuple[Scalar, Scalar]:
            return self.builder.emit_load(buffer, [row, position, 0]), self.builder.emit_load(
                buffer, [row, position, 1]
            )

        return read_record if pass_index else read_key

    def make_writer(self, pass_index: int, buffer: SSAValue, row: Index) -> RecordWriter:
        def write_permutation(position: Index, _: Scalar, source_index: Scalar) -> None:
            self.builder.emit_store(buffer, self.get_element_indices(row, position), source_index.cast(I64))

        def write_record(position: Index, key: Scalar, source_index: Scalar) -> None:
            self.builder.emit_store(buffer, [row, position, 0], key)
            self.builder.emit_store(buffer, [row, position, 1], source_index)

        return write_permutation if pass_index == self.pass_count - 1 else write_record

    def extract_digit(self, pass_index: int, key: Scalar) -> Index:
        return self.builder.clamp_index((key >> 8 * pass_index) & (RADIX - 1), RADIX)

    def make_digit_vector(self, vector_index: Index) -> Index:
        """Return the `LANES` consecutive digits from `vector_index * LANES`."""
        return vector_index * LANES + self.builder.emit_iota(Layout.of([register_digit(LANES)]), -1)

    def for_each_key(self, first: Index, count: IndexLike, action: Callable[[Index], None]) -> None:
        def emit_iteration(counter: Index) -> None:
            position = first + counter
            action(position if position.high < self.length else clamp_to_extent(self.builder, position, self.length))

        self.builder.emit_for_each(count, emit_iteration)

    def emit_histogram(self, pass_index: int, read: RecordReader, first: Index, count: IndexLike) -> SSAValue:
        builder = self.builder
        counts = self.builder.allocate_shared([RADIX], self.word_dtype)

        def count_key(position: Index) -> None:
            digit = self.extract_digit(pass_index, read(position)[0])
            builder.emit_store(counts, [digit], builder.emit_load(counts, [digit]) + 1)

        def clear_counts(vector_index: Index) -> None:
            builder.emit_store(counts, [self.make_digit_vector(vector_index)], builder.emit_literal(0, self.word_dtype))

        builder.emit_for_each(RADIX // LANES, clear_counts)
        self.for_each_key(first, count, count_key)
        return counts

    def emit_bucket_offsets(self, load_counts: Callable[[Index], tuple[Scalar, Scalar]]) -> SSAValue:
        """Return a buffer of each digit's first output position.

        `load_counts(digit)` returns how many keys have the digit, in all partitions and in the earlier ones.
        """
        builder = self.builder
        bucket_offsets = self.builder.allocate_shared([RADIX], self.word_dtype)

        def scan_vector(vector_index: Index, carry: State) -> State:
            total, earlier = load_counts(digit := self.make_digit_vector(vector_index))
            (prefix_sum,), (vector_total,) = builder.emit_scan("sum", [total], Layout.of([register_digit(LANES)]), -1)
            builder.emit_store(bucket_offsets, [digit], carry[0] + prefix_sum - total + earlier)
            return [carry[0] + vector_total]

        builder.emit_loop(RADIX // LANES, [builder.emit_literal(0, self.word_dtype)], scan_vector)
        return bucket_offsets

    def scatter_record(
        self, pass_index: int, bucket_offsets: SSAValue, read: RecordReader, write: RecordWriter, position: Index
    ) -> None:
        key, source_index = read(position)
        digit = self.extract_digit(pass_index, key)
        self.builder.emit_store(
            bucket_offsets, [digit], (destination := self.builder.emit_load(bucket_offsets, [digit])) + 1
        )
        write(self.builder.clamp_index(destination, self.length), key, source_index)

    def emit_single_kernel_sort(self, keys: SSAValue, result: SSAValue) -> int:
        builder = self.builder
        zero = self.builder.emit_literal(0, self.word_dtype)
        rows_per_workgroup = max(
            ceil_divide(MIN_WORKGROUP_KEYS, self.length),
            self.batch_size // (WORKGROUPS_PER_COMPUTE_UNIT * self.target.compute_unit_count),
        )
        records = [builder.allocate_shared([1, self.length, 2], self.word_dtype) for _ in range(2)]

        def emit_pass(pass_index: int, row: Index) -> None:
            read = self.make_reader(pass_index, *((records[pass_index % 2], ZERO) if pass_index else (keys, row)))
            is_last = pass_index == self.pass_count - 1
            write = self.make_writer(pass_index, *((result, row) if is_last else (records[1 - pass_index % 2], ZERO)))
            counts = self.emit_histogram(pass_index, read, ZERO, self.length)
            bucket_offsets = self.emit_bucket_offsets(lambda digit: (builder.emit_load(counts, [digit]), zero))
            self.for_each_key(ZERO, self.length, partial(self.scatter_record, pass_index, bucket_offsets, read, write))

        def sort_row(row: Index) -> None:
            for pass_index in range(self.pass_count):
                emit_pass(pass_index, row)

        return distribute_range(builder, self.batch_size, rows_per_workgroup, sort_row)

    def get_partition(self) -> tuple[Index, Index, Index, Index]:
        """Return the workgroup's row, its partition, and that partition's start and length."""
        row, partition = delinearize(
            self.builder.emit_workgroup_id(self.batch_size * self.partition_count),
            [self.batch_size, self.partition_count],
        )
        size = ceil_divide(self.length, self.partition_count)
        return row, partition, partition * size, clamp_to_extent(self.builder, self.length - partition * size, size + 1)

    def emit_histogram_kernel(self, pass_index: int, source: SSAValue, counts: SSAValue) -> int:
        builder = self.builder
        row, partition, first, length = self.get_partition()
        histogram = self.emit_histogram(pass_index, self.make_reader(pass_index, source, row), first, length)

        def store_counts(vector_index: Index) -> None:
            digits = self.make_digit_vector(vector_index)
            builder.emit_store(counts, [row, partition, digits], builder.emit_load(histogram, [digits]))

        builder.emit_for_each(RADIX // LANES, store_counts)
        return self.batch_size * self.partition_count

    def emit_scatter_kernel(self, pass_index: int, source: SSAValue, counts: SSAValue, output: SSAValue) -> int:
        builder = self.builder
        row, partition, first, length = self.get_partition()

        def sum_counts(digit: Index) -> tuple[Scalar, Scalar]:
            def add_partition(other_partition: Index, total: State) -> State:
                return [total[0] + builder.emit_load(counts, [row, other_partition, digit])]

            total, earlier = (
                builder.emit_loop(partition_count, [builder.emit_literal(0, self.word_dtype)], add_partition)[0]
                for partition_count in (self.partition_count, partition)
            )
            return total, earlier

        read = self.make_reader(pass_index, source, row)
        write = self.make_writer(pass_index, output, row)
        self.for_each_key(
            first, length, partial(self.scatter_record, pass_index, self.emit_bucket_offsets(sum_counts), read, write)
        )
        return self.batch_size * self.partition_count
