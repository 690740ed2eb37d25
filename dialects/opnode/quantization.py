"""Quantization schemes. Each is declared once, for both `gather_dequant` and `gemv`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from xdsl.ir import SSAValue

from gaia.dialects.elements import BF16, F16, F32, I8, U8, U16, U32, DType
from gaia.dialects.index import Guard, Index, IndexLike
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.half_precision import half_from_bits
from gaia.dialects.scalars import Scalar


@dataclass(frozen=True)
class QuantizedBlock:
    """The stored words of one block of weights."""

    builder: NodeBuilder
    table: SSAValue
    row: Index
    start: Index
    guards: Sequence[Guard] = ()

    def __getitem__(self, offset: IndexLike) -> Scalar:
        return self.builder.emit_load(self.table, [self.row, self.start + offset], self.guards)

    def extract_bits(self, offset: IndexLike, index: Index, width: int) -> Scalar:
        """Returns bit field `index`, of `width` bits and counted from the low bits, of the word at `offset`."""
        word = self[offset]
        return (word >> self.builder.emit_index(index * width, word.dtype)) & ((1 << width) - 1)


@dataclass(frozen=True, eq=False)
class BlockField:
    """`bit_width` bits for every `weights_per_value` weights. 16 bits are an f16, 8 are signed, and fewer unsigned."""

    bit_width: int
    weights_per_value: int
    load_bits: Callable[[QuantizedBlock, Index], Scalar]
    """Loads the bits for the weight at an index in a block."""

    def decode_value(self, word: Scalar) -> Scalar:
        """Returns the low bits of `word` as an f32."""
        if self.bit_width == 16:
            return half_from_bits(word, F16)
        return (word.cast(I8) if self.bit_width == 8 else word & ((1 << self.bit_width) - 1)).cast(F32)


@dataclass(frozen=True)
class AffineQuantization:
    """weight = scales x (code - zero) + sign x offsets. The scales are multiplied, and so are the offsets."""

    code_fields: tuple[BlockField, ...]
    """The parts of the code, lowest bits first."""
    zero_point: int
    scales: tuple[BlockField, ...]
    offsets: tuple[BlockField, ...] = ()
    sign: int = 1

    @property
    def fields(self) -> tuple[BlockField, ...]:
        return self.code_fields + self.scales + self.offsets

    def dequantize_weight(self, bits: Callable[[BlockField], Scalar]) -> Scalar:
        code = self.code_fields[0].decode_value(bits(self.code_fields[0]))
        for field in self.code_fields[1:]:
            code += field.decode_value(bits(field)) * (1 << self.code_fields[0].bit_width)
        scaled = multiply_fields(self.scales, bits) * (code - self.zero_point if self.zero_point else code)
        return scaled + multiply_fields(self.offsets, bits) * self.sign if self.offsets else scaled

    def __call__(self, block: QuantizedBlock, index: Index) -> Scalar:
        return self.dequantize_weight(lambda field: field.load_bits(block, index))


def multiply_fields(fields: Sequence[BlockField], bits: Callable[[BlockField], Scalar]) -> Scalar:
    return reduce(mul, (field.decode_value(bits(field)) for field in fields))


@dataclass(frozen=True)
class QuantizationScheme:
    name: str
    storage_dtype: DType
    block_size: int
    """Weights in one block."""
    words_per_block: int
    """Elements of the storage type in one block."""
    decode: Callable[[QuantizedBlock, Index], Scalar]
    """Emits the weight at an index in a block, as an f32."""
    has_separate_scales: bool = False
    """Whether a second tensor holds the scales."""


def _decode_unquantized(block: QuantizedBlock, _: Index) -> Scalar:
    return block[0]


def _make_f16_field(offset: int, weights_per_value: int = 32) -> BlockField:
    return BlockField(
        16, weights_per_value, lambda block, _: block[offset].cast(U16) | (block[offset + 1].cast(U16) << 8)
    )


def _make_nibble_field(offset: int, run_bytes: int) -> BlockField:
    """In each run of `run_bytes` bytes, the low nibbles hold that many weights, and the high nibbles the next ones."""
    return BlockField(
        4,
        1,
        lambda block, index: block.extract_bits(
            offset + index // (2 * run_bytes) * run_bytes + index % run_bytes, index // run_bytes % 2, 4
        ),
    )


def _make_fifth_bit_field(offset: int) -> BlockField:
    return BlockField(1, 1, lambda block, index: block.extract_bits(offset + index // 8, index % 8, 1))


def _make_k_quant_fields(field_index: int) -> tuple[BlockField, BlockField]:
    """Eight groups of 32, each with a 6-bit scale and offset. The last four keep their top bits with the others."""

    def load_six_bits(block: QuantizedBlock, index: Index) -> Scalar:
        group = index // 32
        low_byte = block[4 + 4 * field_index + group % 4]
        is_last_four = block.builder.emit_predicate([group - 4])
        return is_last_four.select(
            ((block[12 + group % 4] >> 4 * field_index) & 15) | ((low_byte >> 6) << 4), low_byte & 63
        )

    return _make_f16_field(2 * field_index, 256), BlockField(8, 32, load_six_bits)


_Q8_CODES = BlockField(8, 1, lambda block, index: block[2 + index])
_Q5_K_HIGH_BITS = BlockField(1, 1, lambda block, index: block.extract_bits(16 + index % 32, index // 32, 1))
_Q6_K_HIGH_BITS = BlockField(
    2, 1, lambda block, index: block.extract_bits(128 + index // 128 * 32 + index % 32, index // 32 % 4, 2)
)
_Q6_K_SCALES = _make_f16_field(208, 256), BlockField(8, 16, lambda block, index: block[192 + index // 16])


def _decode_ternary(block: QuantizedBlock, index: Index) -> Scalar:
    """The codes 0, 1, 2 and 3 mean 0, +1, -1 and 0."""
    code = block.extract_bits(0, index, 2)
    return (code & 1).cast(F32) - (code >> 1).cast(F32)


_SCALE = (_make_f16_field(0),)
_OFFSET = (_make_f16_field(2),)
_Q4_0 = AffineQuantization((_make_nibble_field(2, 16),), 8, _SCALE)
_Q4_1 = AffineQuantization((_make_nibble_field(4, 16),), 0, _SCALE, _OFFSET)
_Q5_0 = AffineQuantization((_make_nibble_field(6, 16), _make_fifth_bit_field(2)), 16, _SCALE)
_Q5_1 = AffineQuantization((_make_nibble_field(8, 16), _make_fifth_bit_field(4)), 0, _SCALE, _OFFSET)
_Q8_0 = AffineQuantization((_Q8_CODES,), 0, _SCALE)

_K_SCALES = _make_k_quant_fields(0)
_K_OFFSETS = _make_k_quant_fields(1)
_Q4_K = AffineQuantization((_make_nibble_field(16, 32),), 0, _K_SCALES, _K_OFFSETS, sign=-1)
_Q5_K = AffineQuantization((_make_nibble_field(48, 32), _Q5_K_HIGH_BITS), 0, _K_SCALES, _K_OFFSETS, sign=-1)
_Q6_K = AffineQuantization((_make_nibble_field(0, 64), _Q6_K_HIGH_BITS), 32, _Q6_K_SCALES)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        QuantizationScheme("f32", F32, 1, 1, _decode_unquantized),
        QuantizationScheme("f16", F16, 1, 1, _decode_unquantized),
        QuantizationScheme("bf16", BF16, 1, 1, _decode_unquantized),
        QuantizationScheme("q4_0", U8, 32, 18, _Q4_0),
        QuantizationScheme("q4_1", U8, 32, 20, _Q4_1),
        QuantizationScheme("q5_0", U8, 32, 22, _Q5_0),
        QuantizationScheme("q5_1", U8, 32, 24, _Q5_1),
        QuantizationScheme("q8_0", U8, 32, 34, _Q8_0),
        QuantizationScheme("q4_k", U8, 256, 144, _Q4_K),
        QuantizationScheme("q5_k", U8, 256, 176, _Q5_K),
        QuantizationScheme("q6_k", U8, 256, 210, _Q6_K),
        QuantizationScheme("ternary", U32, 16, 1, _decode_ternary, has_separate_scales=True),
    )
}

AFFINE_SCHEMES = {
    name: scheme.decode for name, scheme in SCHEMES.items() if isinstance(scheme.decode, AffineQuantization)
}
"""The schemes that can be repacked."""
