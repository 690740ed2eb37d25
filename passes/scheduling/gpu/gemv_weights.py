"""Loads and dequantizes the left MMA fragments of a warp's 16-row panel, one K step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from gaia.dialects import opnode
from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.fragments import FragmentMmaOp
from gaia.dialects.domain.layout import Layout
from gaia.dialects.elements import BF16, F32, U32
from gaia.dialects.index import Index, IndexLike, as_index
from gaia.dialects.opnode.panel_layout import CHUNK_COLUMNS, PANEL_ROWS, FieldArray, PanelLayout
from gaia.dialects.opnode.quantization import BlockField, multiply_fields
from gaia.dialects.scalars import Scalar
from gaia.passes.scheduling.gpu.gemv_pipeline import OperandStream

_BROADCAST_HALVES = 0x00010001
_MAGIC_BIAS = 128
"""From 128 to 256, the ulp of bf16 is 1, so a code of up to 7 bits can be placed directly in the mantissa."""
_MAGIC_BIAS_BITS = 0x4300
_SIGN_BIT = 0x8000


def pack_bf16_pair(low: Scalar, high: Scalar) -> Scalar:
    """Pack two f32 values that are exact in bf16 into one bf16x2 word."""
    return (low.bitcast(U32) >> 16) | (high.bitcast(U32) & 0xFFFF0000)


def emit_fragment_mma(
    builder: TileBuilder, layout: Layout, left: Sequence[Scalar], right: Sequence[Scalar], sums: Sequence[Scalar]
) -> list[Scalar]:
    operands = [to_ssa(builder.emit_broadcast(fragment, layout)) for fragment in (*left, *right, *sums)]
    return builder.wrap_values(builder.add_op(FragmentMmaOp.of(*operands)).results)


def _insert_bits(word: Scalar, mask: int, base: Scalar | int) -> Scalar:
    """Return `word & mask | base`. `mask`, and `base` if it is an int, are repeated in both 16-bit halves."""
    return word.apply("and_or", mask * _BROADCAST_HALVES, base * _BROADCAST_HALVES if isinstance(base, int) else base)


def make_weight_streams(op: opnode.GemvOp, panel_count: int, columns: int) -> list[OperandStream]:
    """Return the streams for `panel_count` panels by `columns` a step. Packed weights have one for each field."""
    if op.panel_layout is None:
        return [
            OperandStream.from_matrix(BF16, 0, op.matrix_shape, op.matrix_shape[1], (panel_count * PANEL_ROWS, columns))
        ]
    row_count, stride = op.panel_layout.shape
    return [
        OperandStream.from_matrix(
            U32, array.start, (row_count, array.stop - array.start), stride, (panel_count, array.count_words(columns))
        )
        for array in op.panel_layout.field_arrays.values()
    ]


def get_columns_per_scale(op: opnode.GemvOp) -> int:
    """Return the columns of a scale group. Each of four lanes holds a contiguous quarter of them."""
    return op.panel_layout.columns_per_scale if op.panel_layout else 32


@dataclass
class WeightLoader(ABC):
    """A lane's part of one K step. A weight is scale * (the sum of its terms + bias) + offset."""

    builder: TileBuilder
    load_element: Callable[[int, IndexLike, IndexLike], Scalar]
    """Takes a stream index, and a row and a column of that stream's current stage."""
    panel_index: Index
    lane: Index
    first_column: Index
    """The warp's first column in the stage. The `column` parameters are relative to it."""
    chunk_count: int

    @property
    def bias(self) -> int:
        return 0

    @abstractmethod
    def iter_fragments(self, column: int) -> Iterator[tuple[int, Sequence[Scalar]]]:
        """Yield the fragments of the scale group at `column`, each with the index of its block of 16 columns."""

    def load_scales(self, column: Index) -> list[list[Scalar]]:
        """Return the scales and, if there are any, the offsets divided by the bias. Each is [upper row, lower row]."""
        return [[self.builder.emit_literal(1, F32)] * 2]


class DenseWeightLoader(WeightLoader):
    """Loads a row-major bf16 matrix."""

    def iter_fragments(self, column: int) -> Iterator[tuple[int, Sequence[Scalar]]]:
        row = self.panel_index * PANEL_ROWS + self.lane // 4
        start = self.first_column + column + self.lane % 4 * 8
        rows = [
            [self.load_element(0, row + 8 * row_half, start + offset) for offset in range(8)] for row_half in (0, 1)
        ]
        for k_block in (0, 1):
            yield (
                k_block,
                [
                    pack_bf16_pair(*row_values[4 * k_block + offset :][:2])
                    for offset, row_values in product((0, 2), rows)
                ],
            )


@dataclass
class QuantizedWeightLoader(WeightLoader):
    panel_layout: PanelLayout

    @property
    def bias(self) -> int:
        quantization = self.panel_layout.quantization
        return 0 if quantization.code_fields[0].bit_width == 8 else -_MAGIC_BIAS - quantization.zero_point

    def _load_word(self, array: FieldArray, period: Index, lane: Index, word: IndexLike) -> Scalar:
        stream_index = list(self.panel_layout.field_arrays).index(array.field)
        return self.load_element(
            stream_index, self.panel_index, array.compute_address(period, lane, word) - array.start
        )

    @cached_property
    def _code_words(self) -> dict[tuple[BlockField, int, int], Scalar]:
        """The words of codes, by field, chunk and word index. They are loaded together, so that loads vectorize."""
        arrays = (self.panel_layout.field_arrays[field] for field in self.panel_layout.quantization.code_fields)
        return {
            (array.field, chunk, word): self._load_word(
                array, self.first_column // CHUNK_COLUMNS + chunk, self.lane, word
            )
            for array in arrays
            for chunk, word in product(range(self.chunk_count), range(array.words_per_lane))
        }

    def _extract_field(self, row_half: int, column: int, field: BlockField, first_bit: int = 0) -> Scalar:
        """Return the word with lane 0's weight at `row_half` and `column`, shifted to put `field` at `first_bit`."""
        array = self.panel_layout.field_arrays[field]
        packed_index = array.get_packed_index(as_index(8 * row_half), as_index(column))
        word, shift = (index.offset for index in array.locate_pair(packed_index.pair))
        value = self._code_words[field, packed_index.period.offset, word]
        shift = shift + 16 * packed_index.half.offset - first_bit
        return value >> shift if shift > 0 else value << -shift if shift else value

    def _decode_pair(self, row_half: int, column: int) -> list[Scalar]:
        first, *others = self.panel_layout.quantization.code_fields
        low = self._extract_field(row_half, column, first)
        if first.bit_width == 8:
            # The top bit of a byte falls in the exponent, and turns -128 into -256.
            return [_insert_bits(low, 0x7F, _MAGIC_BIAS_BITS), _insert_bits(low, 0x80, _MAGIC_BIAS_BITS | _SIGN_BIT)]
        word = _insert_bits(low, (1 << first.bit_width) - 1, _MAGIC_BIAS_BITS)
        for field in others:
            high = self._extract_field(row_half, column, field, first.bit_width)
            word = _insert_bits(high, (1 << field.bit_width) - 1 << first.bit_width, word)
        return [word]

    def iter_fragments(self, column: int) -> Iterator[tuple[int, Sequence[Scalar]]]:
        for k_block in range(self.panel_layout.columns_per_scale // 16):
            words = [
                self._decode_pair(row_half, column + 4 * k_block + offset)
                for offset, row_half in product((0, 2), (0, 1))
            ]
            yield from ((k_block, fragment) for fragment in zip(*words, strict=True))

    def load_scales(self, column: Index) -> list[list[Scalar]]:
        quantization = self.panel_layout.quantization

        def load_halves(field: BlockField) -> list[Scalar]:
            array = self.panel_layout.field_arrays[field]
            packed_index = array.get_packed_index(as_index(0), self.first_column + column)
            word, shift = array.locate_pair(packed_index.pair)
            value = self._load_word(array, packed_index.period, self.lane // 4, word)
            value = value >> self.builder.emit_index(shift, U32)
            return [value, value >> 16]

        bits = {field: load_halves(field) for field in quantization.scales + quantization.offsets}
        rows = [{field: halves[row_half] for field, halves in bits.items()}.__getitem__ for row_half in (0, 1)]
        offsets = (
            [[multiply_fields(quantization.offsets, row) * (quantization.sign / self.bias) for row in rows]]
            if quantization.offsets
            else []
        )
        return [[multiply_fields(quantization.scales, row) for row in rows], *offsets]
