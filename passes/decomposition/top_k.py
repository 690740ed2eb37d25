"""Top-k selection by a tournament, with no intermediate as long as a row.

The k least elements lie in the k chunks with the least minima. One pass finds the minimum of every chunk, and the
winning chunks are then subdivided repeatedly. No step branches on the data, and only the first reads all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt, prod

from xdsl.ir import SSAValue

from gaia.dialects.elements import DType, get_compute_dtype, get_value_range, kind
from gaia.dialects.index import ZERO, Guard, Index, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, get_count_dtype
from gaia.passes.decomposition.sort_keys import encode_sort_key, get_key_dtype

MAX_STORED_CHUNKS = 1 << 26
"""Over all rows. Past this, memory grows only with the size of the result."""

COMPARISONS_PER_LAUNCH = 1 << 26
"""The number of comparisons that take about as long as a kernel launch."""

MAX_CANDIDATES_PER_ROUND = 256
"""Per row. A round compares all pairs of its candidates."""

MAX_SERIAL_CHUNK_LENGTH = 16
"""A longer chunk is reduced by several threads."""

GuardedReader = Callable[[NodeBuilder, Point, Index, Sequence[Guard]], Scalar]
"""Loads an element, given the batch indices, the index in the row, and the guards under which that is in bounds."""

ChunkSelector = Callable[[NodeBuilder, Point, Index], Index]
"""Returns the chunk index of a candidate, given the batch indices and the candidate's index."""


def choose_chunk_length(row_count: int, length: int, result_count: int) -> int:
    """Return a power of two that balances storing a value for each chunk against rereading a chunk for each result."""
    max_chunk_count = max(MAX_STORED_CHUNKS // row_count, 8 * result_count)
    return 1 << (max(isqrt(length // result_count), ceil_divide(length, max_chunk_count), 2) - 1).bit_length()


@dataclass(frozen=True)
class TopKInput:
    load_element: GuardedReader
    length: int
    dtype: DType
    descending: bool = False

    def emit_chunk_key(self, builder: NodeBuilder, batch: Point, start: Index, chunk_length: int) -> Scalar:
        """Return the least key of a chunk. NaN is the largest value, and indices past the end sort last."""
        combiner = "max" if self.descending else "fmin" if kind(self.dtype) == "f" else "min"
        compute_dtype = get_compute_dtype(self.dtype)

        def emit_term(offset: Index) -> list[Scalar]:
            guards = [less_than(start + offset, self.length)]
            value = self.load_element(builder, batch, start + offset, guards)
            return [builder.emit_predicate(guards).select(value, COMBINERS[combiner].get_initial_value(compute_dtype))]

        if chunk_length > MAX_SERIAL_CHUNK_LENGTH:
            (best,) = builder.emit_accumulate(combiner, *emit_term(*builder.add_reduction_axes([chunk_length])))
        elif chunk_length > 1:
            (best,) = builder.reduce_serially(combiner, [chunk_length], [compute_dtype], emit_term)
        else:
            (best,) = emit_term(ZERO)
        key = encode_sort_key(best, self.dtype)
        in_bounds = builder.emit_predicate([less_than(start, self.length)])
        return in_bounds.select(~key if self.descending else key, get_value_range(key.dtype)[1])


@dataclass(frozen=True)
class TopKTournament:
    emitter: DecompositionEmitter
    batch_shape: tuple[int, ...]
    result_count: int

    @property
    def branching_factor(self) -> int:
        """The number of subchunks of a chunk. More need fewer rounds, but a round is quadratic in them."""
        candidate_count = min(isqrt(COMPARISONS_PER_LAUNCH // prod(self.batch_shape)), MAX_CANDIDATES_PER_ROUND)
        return floor_power_of_two(clamp(candidate_count // self.result_count, 4 if self.result_count <= 64 else 2, 16))

    def emit_top_k(self, rows: TopKInput) -> tuple[SSAValue, SSAValue]:
        """Return the keys and indices `[*batch_shape, result_count]` of the first elements in stable sorted order."""
        if 2 * rows.length <= 3 * self.branching_factor * self.result_count:
            return self._emit_round(rows, 1, rows.length, lambda _builder, _batch, candidate: candidate)
        chunk_length = min(
            choose_chunk_length(prod(self.batch_shape), rows.length, self.result_count),
            1 << ((rows.length - 1) // self.result_count).bit_length() - 1,
        )
        chunk_count = ceil_divide(rows.length, chunk_length)
        key_dtype = get_key_dtype(rows.dtype)

        def emit_minimum(builder: NodeBuilder, point: Point) -> Scalar:
            return rows.emit_chunk_key(builder, point[1:], point[0] * chunk_length, chunk_length)

        # With the chunk axis outermost, the threads of adjacent rows share their loads and coalesce their stores.
        minima = self.emitter.emit_map((chunk_count, *self.batch_shape), key_dtype, emit_minimum)

        def load_minimum(builder: NodeBuilder, batch: Point, chunk: Index, guards: Sequence[Guard]) -> Scalar:
            return builder.emit_load(minima, [chunk, *batch], guards)

        keys, winners = self.emit_top_k(TopKInput(load_minimum, chunk_count, key_dtype))
        while chunk_length > 1:
            subchunk_count = min(self.branching_factor, chunk_length)
            selector = _make_subchunk_selector(winners, subchunk_count, ceil_divide(rows.length, chunk_length))
            chunk_length //= subchunk_count
            keys, winners = self._emit_round(rows, chunk_length, self.result_count * subchunk_count, selector)
        return keys, winners

    def _emit_round(
        self, rows: TopKInput, chunk_length: int, candidate_count: int, select_chunk: ChunkSelector
    ) -> tuple[SSAValue, SSAValue]:
        """Return the keys and chunk indices of the best `result_count` of `candidate_count` chunks."""
        shape = [*self.batch_shape, candidate_count]
        builder = self.emitter.create_builder()
        point = builder.add_parallel_axes(shape)
        chunk = select_chunk(builder, point[:-1], point[-1])
        key = rows.emit_chunk_key(builder, point[:-1], chunk * chunk_length, chunk_length)
        for value in (key, builder.emit_index(chunk, get_count_dtype(2 * rows.length))):
            builder.emit_store(builder.add_output(shape, value.dtype), point, value)
        return self._emit_rank_selection(self.emitter.insert_node(builder), candidate_count)

    def _emit_rank_selection(self, candidates: Sequence[SSAValue], candidate_count: int) -> tuple[SSAValue, SSAValue]:
        """Each (key, chunk index) pair of `candidates` counts those that precede it, and is stored at that rank."""
        builder = self.emitter.create_builder()
        *batch, candidate = builder.add_parallel_axes([*self.batch_shape, candidate_count])
        key, chunk = (builder.emit_load(tensor, [*batch, candidate]) for tensor in candidates)

        def count_if_preceding(other: Index) -> list[Scalar]:
            other_key, other_chunk = (builder.emit_load(tensor, [*batch, other]) for tensor in candidates)
            return [((other_key < key) | (other_key.eq(key) & (other_chunk < chunk))).cast(chunk.dtype)]

        (rank,) = builder.reduce_serially("sum", [candidate_count], [chunk.dtype], count_if_preceding)
        for value in (key, chunk):
            output = builder.add_output([*self.batch_shape, self.result_count], value.dtype)
            destination = [*batch, builder.clamp_index(rank, self.result_count)]
            builder.emit_store(output, destination, value, [builder.emit_guard(rank < self.result_count)])
        keys, winners = self.emitter.insert_node(builder)
        return keys, winners


def _make_subchunk_selector(winners: SSAValue, subchunk_count: int, chunk_count: int) -> ChunkSelector:
    def get_subchunk_index(builder: NodeBuilder, batch: Point, candidate: Index) -> Index:
        winner = builder.emit_load(winners, [*batch, candidate // subchunk_count])
        return builder.clamp_index(winner, chunk_count) * subchunk_count + candidate % subchunk_count

    return get_subchunk_index
