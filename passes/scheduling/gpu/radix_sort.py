"""LSD radix sort of long rows on a GPU, one byte at a time.

For each byte, one kernel builds each tile's histogram of digits, and a second scans the histograms across tiles. A
third sorts each tile by that byte in shared memory, so that its stores of keys with the same digit coalesce.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from xdsl.ir import Block, SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.builder import State, TileBuilder
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import I32, I64, U32, U64, buffer_type, dtype_of, element_type, get_value_range, shape_of
from gaia.dialects.index import Guard, Index, delinearize, less_than
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.sort_steps import RADIX, SortStep, TensorSpec, get_sign_bias

NIBBLE_BITS = 4
NIBBLE_VALUES = 1 << NIBBLE_BITS
"""A tile is sorted one nibble at a time, so that each thread can have a private counter for each value."""

BANK_COUNT = 32
COUNTER_PITCH = 36
"""Rows of counters are padded, so that neither one counter nor a run for each thread causes bank conflicts."""

SCAN_DIGITS_PER_WORKGROUP = 8
"""The counts of this many digits fill a sector."""
SCAN_TILES_PER_THREAD = 8
"""The tiles whose counts a thread scans in one iteration."""

NamedTensorSpecs = Mapping[str, TensorSpec]
NamedBuffers = Mapping[str, SSAValue]


class RadixSort:
    def __init__(self, op: opnode.ArgsortOp | opnode.SortOp, target: Target) -> None:
        self.op = op
        self.target = target
        self.key_dtype = dtype_of(op.input)
        *self.batch_shape, self.length = self.shape = shape_of(op.input)
        self.word_dtype = U64 if self.key_dtype.itemsize > 4 else U32
        self.is_argsort = isinstance(op, opnode.ArgsortOp)
        # An odd number of keys per thread spreads the threads' ranges over the banks.
        self.thread_count, self.keys_per_thread = (256, 13) if target.shared_bytes >= 96 << 10 else (128, 11)
        self.tile_size = self.thread_count * self.keys_per_thread
        self.batch_size = prod(self.batch_shape)
        self.tile_count = ceil_divide(self.length, self.tile_size)
        self.striped_layout = Layout.of([register_digit(self.keys_per_thread), thread_digit(self.thread_count)])
        self.digit_layout = Layout.of([thread_digit(self.thread_count), register_digit(RADIX // self.thread_count)])
        self.builder = TileBuilder(Block(), op.location)

    def iter_steps(self) -> Iterator[SortStep]:
        keys = {"keys": (self.shape, self.key_dtype)}
        byte_count = self.key_dtype.itemsize
        counts = {"counts": ((self.batch_size, self.tile_count, RADIX), I32)}
        sums = {"sums": ((self.batch_size, self.tile_count + 1, RADIX), I32)}
        histogram_step = self.build_step(self.emit_histogram_kernel, keys, counts)
        scan_step = self.build_step(self.emit_scan_kernel, counts, sums, scalar_count=0)
        scatter_steps: dict[tuple[bool, bool], SortStep] = {}
        for byte_index in range(byte_count):
            variant = self.is_argsort and byte_index == 0, self.is_argsort and byte_index == byte_count - 1
            if variant not in scatter_steps:
                origins = {"origins": (self.shape, I32)} if self.is_argsort else {}
                outputs = {"order": (self.shape, I64)} if variant[1] else keys | origins
                inputs = keys | sums | ({} if variant[0] else origins)
                scatter_steps[variant] = self.build_step(self.emit_scatter_kernel, inputs, outputs)
            yield replace(histogram_step, scalar_arguments=[8 * byte_index])
            yield scan_step
            yield replace(scatter_steps[variant], scalar_arguments=[8 * byte_index])

    def build_step(
        self,
        emit_kernel: Callable[..., LaunchConfig],
        inputs: NamedTensorSpecs,
        outputs: NamedTensorSpecs,
        scalar_count: int = 1,
    ) -> SortStep:
        """Return the step that `emit_kernel` emits. It takes the scalar arguments, then the inputs and the outputs."""
        buffers = [buffer_type(*spec) for spec in (*inputs.values(), *outputs.values())]
        block = Block(arg_types=[*[element_type(I32)] * scalar_count, *buffers])
        self.builder = TileBuilder(block, self.op.location)
        arguments = iter(block.args[scalar_count:])
        named_buffers = [{name: next(arguments) for name in specs} for specs in (inputs, outputs)]
        launch = emit_kernel(*map(self.builder.wrap_value, block.args[:scalar_count]), *named_buffers)
        return SortStep(block, launch, list(inputs), outputs)

    def get_tile(self) -> tuple[Index, Index, list[Index], list[Guard]]:
        """Return the workgroup's batch index and tile index, the indices of that tile's keys, and their guards."""
        workgroup_id = self.builder.emit_workgroup_id(self.batch_size * self.tile_count)
        batch_index, tile_index = delinearize(workgroup_id, [self.batch_size, self.tile_count])
        position = tile_index * self.tile_size + self.builder.emit_iota(self.striped_layout, -1)
        return (
            batch_index,
            tile_index,
            [*delinearize(batch_index, self.batch_shape), position],
            [less_than(position, self.length)],
        )

    def encode_key(self, key: Scalar) -> Scalar:
        return key.cast(self.word_dtype) + get_sign_bias(self.key_dtype)

    def extract_digit(self, word: Scalar, shift: Scalar, radix: int = RADIX) -> Index:
        # The mask on the shift lets the compiler see that it is less than the width.
        shifted = word >> (shift & 8 * self.word_dtype.itemsize - 1).cast(self.word_dtype)
        return self.builder.clamp_index(shifted.cast(U32) & (radix - 1), radix)

    def emit_histogram_kernel(self, shift: Scalar, inputs: NamedBuffers, outputs: NamedBuffers) -> LaunchConfig:
        builder = self.builder
        batch_index, tile_index, indices, guards = self.get_tile()
        digit = builder.emit_iota(self.digit_layout, -1)
        bins = builder.allocate_shared([RADIX], I32)
        key_digit = self.extract_digit(self.encode_key(builder.emit_load(inputs["keys"], indices, guards)), shift)
        builder.emit_store(bins, [digit], builder.emit_literal(0, I32))
        builder.emit_barrier()
        builder.emit_store(
            bins, [key_digit], builder.emit_broadcast(builder.emit_literal(1, I32), self.striped_layout), guards, "sum"
        )
        builder.emit_barrier()
        builder.emit_store(outputs["counts"], [batch_index, tile_index, digit], builder.emit_load(bins, [digit]))
        return LaunchConfig(self.batch_size * self.tile_count, self.thread_count)

    def emit_scan_kernel(self, inputs: NamedBuffers, outputs: NamedBuffers) -> LaunchConfig:
        """Emit the exclusive scan: row n of `sums` counts the tiles before tile n, so the last row counts them all."""
        builder = self.builder
        thread_count = min(self.target.max_threads, 512)
        block_count = RADIX // SCAN_DIGITS_PER_WORKGROUP
        row_digits = [
            thread_digit(thread_count // SCAN_DIGITS_PER_WORKGROUP, SCAN_DIGITS_PER_WORKGROUP),
            register_digit(SCAN_TILES_PER_THREAD),
        ]
        layout = Layout.of(row_digits, [thread_digit(SCAN_DIGITS_PER_WORKGROUP)])
        batch_index, digit_block = delinearize(
            builder.emit_workgroup_id(self.batch_size * block_count), [self.batch_size, block_count]
        )
        row, column = builder.emit_iotas(layout, 2)

        def scan_tiles(iteration: Index, carry: State) -> State:
            indices = [batch_index, iteration * layout.shape[0] + row, digit_block * SCAN_DIGITS_PER_WORKGROUP + column]
            counts = builder.emit_load(inputs["counts"], indices, [less_than(indices[1], self.tile_count)])
            (running,), (total,) = builder.emit_scan("sum", [counts], layout, -2)
            builder.emit_store(
                outputs["sums"], indices, carry[0] + running - counts, [less_than(indices[1], self.tile_count + 1)]
            )
            return [carry[0] + total]

        builder.emit_loop(ceil_divide(self.tile_count + 1, layout.shape[0]), [builder.emit_literal(0, I32)], scan_tiles)
        return LaunchConfig(self.batch_size * block_count, thread_count)

    def emit_scatter_kernel(self, shift: Scalar, inputs: NamedBuffers, outputs: NamedBuffers) -> LaunchConfig:
        """Emit the kernel that moves the keys. A row is padded with the largest key, which stays last in its tile."""
        builder = self.builder
        batch_index, tile_index, indices, guards = self.get_tile()
        position = builder.emit_iota(self.striped_layout, -1)
        digit = builder.emit_iota(self.digit_layout, -1)
        loaded = [
            builder.emit_predicate(guards).select(
                self.encode_key(builder.emit_load(inputs["keys"], indices, guards)), get_value_range(self.word_dtype)[1]
            )
        ]
        if self.is_argsort:
            loaded.append(
                builder.emit_load(inputs["origins"], indices, guards)
                if "origins" in inputs
                else builder.emit_index(indices[-1], I32)
            )
        preceding, inclusive, total = (
            builder.emit_load(inputs["sums"], [batch_index, row, digit])
            for row in (tile_index, tile_index + 1, self.tile_count)
        )
        buffers = [builder.allocate_shared([self.tile_size], column.dtype) for column in loaded]
        starts = builder.allocate_shared([RADIX], I32)
        for buffer, values in zip(buffers, loaded, strict=True):
            builder.emit_store(buffer, [position], values)
        # A key's index in the sorted tile already counts the tile's own keys with lower digits.
        other_counts = total - (inclusive - preceding)
        scanned = builder.emit_scan("sum", [other_counts], self.digit_layout, -1)[0][0]
        builder.emit_store(starts, [digit], scanned - other_counts + preceding)
        builder.emit_barrier()
        counters = builder.allocate_shared([NIBBLE_VALUES * self.thread_count // BANK_COUNT, COUNTER_PITCH], I32)
        builder.emit_for_each(
            2,
            lambda half: self.sort_tile(buffers, counters, shift + builder.emit_index(half * NIBBLE_BITS, I32)),
            unroll=1,
        )
        word, *origins = (builder.emit_load(buffer, [position]) for buffer in buffers)
        destination = builder.emit_load(starts, [self.extract_digit(word, shift)]) + builder.emit_index(position, I32)
        output_index = builder.clamp_index(destination.cast(U32), self.length)
        for name, output in outputs.items():
            value = word - get_sign_bias(self.key_dtype) if name == "keys" else origins[0]
            builder.emit_store(output, [*indices[:-1], output_index], value.cast(dtype_of(output)), guards)
        occupancy = 4 - self.is_argsort - (self.word_dtype == U64)
        return LaunchConfig(self.batch_size * self.tile_count, self.thread_count, occupancy)

    def sort_tile(self, buffers: Sequence[SSAValue], counters: SSAValue, shift: Scalar) -> None:
        """Sort by the nibble at `shift`. A scan of the counters, by digit and then by thread, gives the new indices."""
        builder = self.builder
        thread = self.builder.emit_iota(Layout.of([thread_digit(self.thread_count)]), -1)

        def get_counter_indices(counter_index: Index) -> list[Index]:
            return [counter_index // BANK_COUNT, counter_index % BANK_COUNT]

        records = [
            [builder.emit_load(buffer, [thread * self.keys_per_thread + offset]) for buffer in buffers]
            for offset in range(self.keys_per_thread)
        ]
        counter_indices = [
            get_counter_indices(self.extract_digit(word, shift, NIBBLE_VALUES) * self.thread_count + thread)
            for word, *_ in records
        ]
        for digit in range(NIBBLE_VALUES):
            builder.emit_store(
                counters, get_counter_indices(digit * self.thread_count + thread), builder.emit_literal(0, I32)
            )
        ranks = []
        for indices in counter_indices:
            ranks.append(builder.emit_load(counters, indices))
            builder.emit_store(counters, indices, ranks[-1] + 1)
        builder.emit_barrier()
        layout = Layout.of([thread_digit(self.thread_count), register_digit(NIBBLE_VALUES)])
        counts = builder.emit_load(counters, range_indices := get_counter_indices(builder.emit_iota(layout, -1)))
        builder.emit_store(counters, range_indices, builder.emit_scan("sum", [counts], layout, -1)[0][0] - counts)
        builder.emit_barrier()
        positions = [
            (builder.emit_load(counters, indices) + rank).cast(U32)
            for indices, rank in zip(counter_indices, ranks, strict=True)
        ]
        for position, record in zip(positions, records, strict=True):
            for buffer, value in zip(buffers, record, strict=True):
                builder.emit_store(buffer, [builder.clamp_index(position, self.tile_size)], value)
        builder.emit_barrier()
