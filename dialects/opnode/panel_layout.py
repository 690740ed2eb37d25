"""Quantized weights, repacked so that a warp loads its tensor core fragments as whole, aligned vectors.

Each 16 rows form a panel of u32 words, with an array for each field of the scheme. A word holds pairs of values, one in
each half, so that a shift and a mask extract two at once. Lane 4g + t of a warp holds rows g and g + 8.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gaia.dialects.index import Index, IndexLike, as_index, delinearize, linearize
from gaia.dialects.opnode.quantization import AffineQuantization, BlockField
from gaia.dialects.rounding import ceil_divide, round_up

PANEL_ROWS = 16
CHUNK_COLUMNS = 64
"""A lane holds 16 bytes of a chunk's 4-bit codes."""

_CACHE_LINE_WORDS = 32
"""Each field array starts on a cache line."""


class PackedIndex(NamedTuple):
    """The index of a value in a field array: its period of columns, lane, pair, and half of the word."""

    period: Index
    lane: Index
    pair: Index
    half: Index


@dataclass(frozen=True)
class FieldArray:
    field: BlockField
    start: int
    column_count: int
    columns_per_scale: int
    """Each of four lanes has a quarter of this many adjacent codes."""

    @property
    def is_codes(self) -> bool:
        """Other fields serve many columns, so four lanes share a word of them, with a row in each half."""
        return self.field.weights_per_value == 1

    @property
    def period_columns(self) -> int:
        return max(CHUNK_COLUMNS, self.field.weights_per_value)

    @property
    def period_count(self) -> int:
        return ceil_divide(self.column_count, self.period_columns)

    @property
    def lane_count(self) -> int:
        return 32 if self.is_codes else 8

    @property
    def pairs_per_word(self) -> int:
        return 16 // self.field.bit_width

    @property
    def words_per_lane(self) -> int:
        """The words that one lane holds in one period."""
        value_count = PANEL_ROWS * self.period_columns // self.field.weights_per_value
        return value_count * self.field.bit_width // 32 // self.lane_count

    @property
    def stop(self) -> int:
        return self.start + self.count_words(self.column_count)

    @property
    def _chunk_shape(self) -> tuple[int, int, int, int]:
        """The columns of a chunk, as [scale groups, lanes, pairs, halves]."""
        return CHUNK_COLUMNS // self.columns_per_scale, 4, self.columns_per_scale // 8, 2

    def count_words(self, columns: int) -> int:
        return ceil_divide(columns, self.period_columns) * self.lane_count * self.words_per_lane

    def compute_address(self, period: IndexLike, lane: IndexLike, word: IndexLike) -> Index:
        vector_words = min(self.words_per_lane, 4)
        word = as_index(word)
        sizes = [self.period_count, self.words_per_lane // vector_words, self.lane_count, vector_words]
        return self.start + linearize([period, word // vector_words, lane, word % vector_words], sizes)

    def locate_pair(self, pair: Index) -> tuple[Index, Index]:
        """Returns the index of the word that holds `pair`, and its bit offset in each half."""
        return pair // self.pairs_per_word, pair % self.pairs_per_word * self.field.bit_width

    def get_packed_index(self, row: Index, column: Index) -> PackedIndex:
        """Returns the index of the value for the weight at `row` of the panel and `column`."""
        period, rest = column // self.period_columns, column % self.period_columns
        if not self.is_codes:
            return PackedIndex(period, row % 8, rest // self.field.weights_per_value, row // 8)
        _, _, pair_count, _ = self._chunk_shape
        group, lane, pair, half = delinearize(rest, self._chunk_shape)
        return PackedIndex(period, row % 8 * 4 + lane, (group * 2 + row // 8) * pair_count + pair, half)

    def get_weight_coordinates(self, index: PackedIndex) -> tuple[Index, Index]:
        """Returns the row and the first column of the weights that use the value at `index`."""
        first_column = index.period * self.period_columns
        if not self.is_codes:
            return index.half * 8 + index.lane, first_column + index.pair * self.field.weights_per_value
        group_count, _, pair_count, _ = self._chunk_shape
        group, row_half, pair = delinearize(index.pair, [group_count, 2, pair_count])
        column = linearize([group, index.lane % 4, pair, index.half], self._chunk_shape)
        return row_half * 8 + index.lane // 4, first_column + column


@dataclass(frozen=True)
class PanelLayout:
    quantization: AffineQuantization
    row_count: int
    column_count: int

    @property
    def columns_per_scale(self) -> int:
        """The number of adjacent columns that share all scales and offsets."""
        return min(field.weights_per_value for field in self.quantization.scales + self.quantization.offsets)

    @cached_property
    def field_arrays(self) -> dict[BlockField, FieldArray]:
        arrays = {}
        start = 0
        for field in self.quantization.fields:
            arrays[field] = FieldArray(field, start, self.column_count, self.columns_per_scale)
            start = _align_to_cache_line(arrays[field].stop)
        return arrays

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the packed tensor: [panels, words]."""
        word_count = max(array.stop for array in self.field_arrays.values())
        return ceil_divide(self.row_count, PANEL_ROWS), _align_to_cache_line(word_count)

    def locate_field(self, field: BlockField, row: Index, column: Index) -> tuple[Index, Index]:
        """Returns the word index in the row's panel, and the bit offset, of one weight's `field`."""
        array = self.field_arrays[field]
        index = array.get_packed_index(row % PANEL_ROWS, column)
        word, shift = array.locate_pair(index.pair)
        return array.compute_address(index.period, index.lane, word), shift + 16 * index.half


def _align_to_cache_line(word: int) -> int:
    return round_up(word, _CACHE_LINE_WORDS)
