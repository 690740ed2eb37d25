"""In-place bitonic sort on CPUs. The network's comparisons do not depend on the keys, so they vectorize fully.

Sorted runs are merged in pairs. A merge compares each key with its mirror image in the pair, and then with the keys at
half, a quarter, ... of a run's length. The lesser key always goes to the lower index, so indices past the end of a row
act as the greatest key, and need no memory. Repeating a comparison is harmless.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from xdsl.ir import Block, SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import I32, I64, buffer_type, dtype_of, element_type, get_value_range, shape_of
from gaia.dialects.index import ZERO, Index, as_index, delinearize, less_than, linearize
from gaia.dialects.rounding import ceil_divide, clamp, next_power_of_two
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.decomposition.sorting import VECTORS_PER_NETWORK, count_network_lanes
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.sort_steps import SortStep
from gaia.passes.scheduling.cpu.loop_nests import WORKGROUPS_PER_COMPUTE_UNIT, clamp_to_extent, distribute_range

ROUNDS_PER_PASS = VECTORS_PER_NETWORK.bit_length() - 1
"""The rounds of comparisons that one pass over memory applies to the vectors that it holds in registers."""

MIN_CHUNK_KEYS = 1 << 13
"""The fewest keys that justify a workgroup."""

CHUNK_BYTES = 64 << 10
"""The part of a row whose merges, or their last rounds, run in one kernel."""

KeyVectors = list[Scalar]


class RegisterNetwork:
    """A sorting network over a few vectors of keys in registers."""

    def __init__(self, builder: TileBuilder, layout: Layout, vectors: KeyVectors) -> None:
        self.builder = builder
        self.layout = layout
        self.vectors = vectors
        self.lane_bits = len(layout.axes)
        self.index_bits = self.lane_bits + len(vectors).bit_length() - 1

    def is_upper(self, bit: int) -> Scalar:
        return self.builder.emit_predicate([self.builder.emit_iota(self.layout, -1 - bit) - 1])

    def permute_lanes(self, vector: Scalar, bits: Sequence[int]) -> Scalar:
        """Return `vector` with each lane exchanged with the lane whose index differs in `bits`."""
        for bit in bits:
            vector = self.is_upper(bit).select(
                *(self.builder.emit_shift(vector, -1 - bit, distance) for distance in (-1, 1))
            )
        return vector

    def compare_vectors(self, mask: int, lane_bits: Sequence[int] = ()) -> None:
        """Compare and exchange the vectors whose indices differ in the bits of `mask`."""
        for low in (index for index in range(len(self.vectors)) if index < index ^ mask):
            x = self.vectors[low]
            y = self.permute_lanes(self.vectors[low ^ mask], lane_bits)
            # A reversed bitonic run is still bitonic, so the greater keys are not permuted back.
            self.vectors[low] = x.apply("min", y)
            self.vectors[low ^ mask] = x.apply("max", y)

    def compare_exchange(self, bits: Sequence[int]) -> None:
        """Compare and exchange the keys whose indices differ in `bits`."""
        if mask := sum(1 << bit for bit in bits) >> self.lane_bits:
            return self.compare_vectors(mask, [bit for bit in bits if bit < self.lane_bits])
        pairs = ((x, self.permute_lanes(x, bits)) for x in self.vectors)
        self.vectors = [self.is_upper(max(bits)).select(x.apply("max", y), x.apply("min", y)) for x, y in pairs]
        return None

    def finish_merges(self, bits: int | None = None) -> None:
        for bit in reversed(range(self.index_bits if bits is None else bits)):
            self.compare_exchange([bit])

    def sort_keys(self) -> None:
        for bits in range(1, self.index_bits + 1):
            self.compare_exchange(range(bits))
            self.finish_merges(bits - 1)


class BitonicSegment:
    """Emits passes over the segment of one row that starts at `start` and has at most `size` keys."""

    def __init__(self, builder: TileBuilder, keys: SSAValue, row: Index, start: Index, size: int) -> None:
        self.builder = builder
        self.keys = keys
        self.start = start
        self.size = size
        *batch_shape, self.length = shape_of(keys)
        self.batch_indices = delinearize(row, batch_shape)
        self.lane_count = count_network_lanes(dtype_of(keys))
        self.block_size = self.lane_count * VECTORS_PER_NETWORK
        self.lane_bits = self.lane_count.bit_length() - 1
        self.layout = Layout.of(*[[register_digit(2)]] * self.lane_bits)
        """One axis for each bit of the lane index."""
        self.lane = linearize(builder.emit_iotas(self.layout, self.lane_bits), self.layout.shape)

    def update_vectors(
        self, starts: Sequence[Index], action: Callable[[RegisterNetwork], None], reversed_count: int = 0
    ) -> None:
        """Load the vectors at `starts`, apply `action` and store them. The last `reversed_count` are lane-reversed."""
        builder = self.builder
        dtype = dtype_of(self.keys)
        lanes = [*[self.lane] * (len(starts) - reversed_count), *[self.lane_count - 1 - self.lane] * reversed_count]
        accesses = [
            ([*self.batch_indices, start + lane], [less_than(start, self.length)])
            for start, lane in zip(starts, lanes, strict=True)
        ]
        padding_key = get_value_range(dtype)[1]
        loaded = [
            builder.emit_predicate(guards).select(builder.emit_load(self.keys, indices, guards), padding_key)
            for indices, guards in accesses
        ]
        action(network := RegisterNetwork(builder, self.layout, loaded))
        for (indices, guards), vector in zip(accesses, network.vectors, strict=True):
            builder.emit_store(self.keys, indices, vector, guards)

    def for_each_block(self, action: Callable[[RegisterNetwork], None]) -> None:
        block_size = min(self.block_size, self.length)

        def emit_iteration(counter: Index) -> None:
            block_index = clamp_to_extent(self.builder, self.start // block_size + counter, self.length // block_size)
            start = block_index * block_size
            self.update_vectors([start + offset for offset in range(0, block_size, self.lane_count)], action)

        block_count = clamp_to_extent(
            self.builder, (self.length - self.start) // block_size, self.size // block_size + 1
        )
        self.builder.emit_for_each(block_count, emit_iteration, unroll=1)

    def emit_comparisons(self, span: Index, stride: Index, offset: Index, is_mirrored: bool) -> None:
        """Run the rounds among the vectors `stride` apart from `span + offset`. All three are in units of vectors."""
        half = VECTORS_PER_NETWORK // 2
        offsets = [offset] * half + [stride - 1 - offset if is_mirrored else offset] * half

        def emit_rounds(network: RegisterNetwork) -> None:
            network.compare_vectors(VECTORS_PER_NETWORK - 1 if is_mirrored else half)
            for bit in reversed(range(ROUNDS_PER_PASS - 1)):
                network.compare_vectors(1 << bit)

        starts = [
            self.start + (span + stride * index + vector_offset) * self.lane_count
            for index, vector_offset in enumerate(offsets)
        ]
        self.update_vectors(starts, emit_rounds, half * is_mirrored)

    def compute_stride(self, bits: Scalar) -> Index:
        """Return the distance in vectors between compared vectors, for spans of 2 ** `bits` keys."""
        return self.builder.clamp_index(
            (bits.as_scalar(1) << bits) >> self.lane_bits + ROUNDS_PER_PASS, self.size // self.block_size + 1
        )

    def emit_merge_pass(self, bits: Index, is_mirrored: bool = False) -> None:
        """Emit `ROUNDS_PER_PASS` rounds within spans of 2 ** `bits` keys: with `is_mirrored`, the first of a merge."""
        builder = self.builder
        stride = self.compute_stride(self.builder.emit_index(bits))
        key_count = builder.emit_index(self.length - self.start).apply("min", self.size)
        span_count = builder.clamp_index(
            ((key_count - 1) >> builder.emit_index(bits)) + 1, self.size // self.block_size + 1
        )

        def merge_span(span_index: Index) -> None:
            span = clamp_to_extent(builder, span_index * stride, self.size // self.block_size) * VECTORS_PER_NETWORK
            builder.emit_for_each(
                stride, partial(self.emit_comparisons, span, stride, is_mirrored=is_mirrored), unroll=1
            )

        builder.emit_for_each(span_count, merge_span, unroll=1)

    def emit_partial_merge_pass(self, bits: Scalar, first_set: Index, count: int, is_mirrored: bool) -> None:
        """Emit `count` of a merge pass's vector sets, from `first_set`. They must all lie in one span."""
        builder = self.builder
        stride = self.compute_stride(bits.cast(I64))
        set_count = self.size // self.block_size
        offset = builder.clamp_index(builder.emit_index(first_set) & (builder.emit_index(stride) - 1), set_count)
        span = clamp_to_extent(builder, first_set - offset, set_count) * VECTORS_PER_NETWORK
        builder.emit_if(
            [less_than((span + offset) * self.lane_count, self.length)],
            (),
            lambda _: builder.emit_for_each(
                count, lambda step: self.emit_comparisons(span, stride, offset + step, is_mirrored), unroll=1
            ),
        )

    def finish_merges(self, bits: Index) -> None:
        """Emit the remaining rounds within spans of 2 ** `bits` keys."""
        pass_count = (bits - self.lane_bits - 1) // ROUNDS_PER_PASS
        count = clamp_to_extent(self.builder, pass_count, max(pass_count.high, 0) + 1)
        self.builder.emit_for_each(
            count, lambda pass_index: self.emit_merge_pass(bits - pass_index * ROUNDS_PER_PASS), unroll=1
        )
        self.for_each_block(RegisterNetwork.finish_merges)

    def sort_keys(self) -> None:
        def merge_level(level: Index) -> None:
            self.emit_merge_pass(bits := level + self.block_size.bit_length(), is_mirrored=True)
            self.finish_merges(bits - ROUNDS_PER_PASS)

        self.for_each_block(RegisterNetwork.sort_keys)
        self.builder.emit_for_each((self.size // self.block_size).bit_length() - 1, merge_level, unroll=1)


class BitonicSort:
    def __init__(self, op: opnode.SortOp, target: Target) -> None:
        self.op = op
        self.target = target
        self.tensor_spec = (shape_of(op.input), dtype_of(op.input))
        *batch_shape, self.length = shape_of(op.input)
        self.batch_size = prod(batch_shape)
        self.padded_length = next_power_of_two(self.length)
        keys_per_core = next_power_of_two(ceil_divide(self.batch_size * self.length, target.compute_unit_count))
        self.chunk_size = min(
            self.padded_length, clamp(keys_per_core, MIN_CHUNK_KEYS, CHUNK_BYTES // dtype_of(op.input).itemsize)
        )

    def iter_steps(self) -> Iterator[SortStep]:
        yield self.build_chunk_step(BitonicSegment.sort_keys)
        if self.chunk_size == self.padded_length:
            return
        chunk_bits = self.chunk_size.bit_length() - 1
        first_step, middle_step = (self.build_cross_chunk_step(is_mirrored) for is_mirrored in (True, False))
        last_step = self.build_chunk_step(lambda segment: segment.finish_merges(as_index(chunk_bits)))
        for level in range(chunk_bits + 1, self.padded_length.bit_length()):
            yield replace(first_step, scalar_arguments=[level])
            yield from (
                replace(middle_step, scalar_arguments=[bits])
                for bits in range(level - ROUNDS_PER_PASS, chunk_bits, -ROUNDS_PER_PASS)
            )
            yield last_step

    def build_step(self, chunk_count: int, scalar_count: int, action: Callable[..., None]) -> SortStep:
        """Return a kernel that calls `action(builder, row, chunk, *scalar_arguments, keys)` for each chunk."""
        block = Block(arg_types=[*[element_type(I32)] * scalar_count, buffer_type(*self.tensor_spec)])
        builder = TileBuilder(block, self.op.location)
        item_count = self.batch_size * chunk_count
        items_per_workgroup = max(
            item_count // (WORKGROUPS_PER_COMPUTE_UNIT * self.target.compute_unit_count),
            ceil_divide(MIN_CHUNK_KEYS, self.chunk_size),
        )
        workgroup_count = distribute_range(
            builder,
            item_count,
            items_per_workgroup,
            lambda item: action(builder, item // chunk_count, item % chunk_count, *block.args),
        )
        return SortStep(block, LaunchConfig(workgroup_count, 1), ["keys"], {"keys": self.tensor_spec}, in_place=True)

    def build_chunk_step(self, action: Callable[[BitonicSegment], None]) -> SortStep:
        def emit_chunk(builder: TileBuilder, row: Index, chunk: Index, keys: SSAValue) -> None:
            action(BitonicSegment(builder, keys, row, chunk * self.chunk_size, self.chunk_size))

        return self.build_step(ceil_divide(self.length, self.chunk_size), 0, emit_chunk)

    def build_cross_chunk_step(self, is_mirrored: bool) -> SortStep:
        def emit_chunk(builder: TileBuilder, row: Index, chunk: Index, bits: SSAValue, keys: SSAValue) -> None:
            set_count = (
                self.chunk_size // (segment := BitonicSegment(builder, keys, row, ZERO, self.padded_length)).block_size
            )
            segment.emit_partial_merge_pass(builder.wrap_value(bits), chunk * set_count, set_count, is_mirrored)

        return self.build_step(self.padded_length // self.chunk_size, 1, emit_chunk)
