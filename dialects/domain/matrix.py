"""MMA ops that add to a tile of accumulators, from operands in shared memory."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, MemRefType, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from gaia.dialects.domain.layout import (
    Layout,
    TileType,
    get_common_layout,
    layout_of,
    register_digit,
    thread_digit,
    tile_type,
)
from gaia.dialects.domain.memory import is_shared
from gaia.dialects.domain.tiles import CollectiveOp
from gaia.dialects.elements import (
    F32,
    HALF_DTYPES,
    MMA_FORMATS,
    U32,
    dtype_of,
    element_type,
    get_compute_dtype,
    shape_of,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import AccessOp, Op, Types, get_bool, get_int


def make_accumulator_layout(row_warps: int, column_warps: int, rows: int, columns: int) -> Layout:
    """Returns the tensor core layout of a rows x columns tile: blocks of 16 x 8, with four elements in each thread."""
    return Layout.of(
        [register_digit(rows // (16 * row_warps)), thread_digit(row_warps, 32), register_digit(2), thread_digit(8, 4)],
        [
            thread_digit(column_warps, 32 * row_warps),
            register_digit(columns // (8 * column_warps)),
            thread_digit(4),
            register_digit(2),
        ],
    )


def _get_matrix_shape(operand: SSAValue, transposed: bool) -> tuple[int, ...]:
    if isinstance(operand.type, MemRefType):
        is_valid = is_shared(operand) and len(shape_of(operand)) == 3
        require(is_valid, "an operand is a shared [stages, rows, columns]", operand=operand)
    shape = (1, 1, *shape_of(operand))[-2:]
    return shape[::-1] if transposed else shape


def _has_column_pairs(tile: SSAValue) -> bool:
    return any(not digit.stride and digit.size % 2 == 0 for digit in layout_of(tile).get_digits(-1)[-1:])


@irdl_op_definition
class PairOp(Op):
    """Packs a tile to f16x2 or bf16x2 for the left of a `domain.mma`, so a loop carries half as many registers.

    Columns 2i and 2i + 1 of the result both hold the bits of the two, the first in the low half.
    """

    name = "domain.pair"
    MNEMONIC: ClassVar = "format"
    CHOICES: ClassVar = {"format": list(MMA_FORMATS.values())}

    input = operand_def(TileType)
    format = prop_def(StringAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def infer(self) -> Types:
        is_valid = dtype_of(self.input) == F32 and _has_column_pairs(self.input)
        require(is_valid, "expected a tile of f32 whose threads hold pairs of adjacent columns", input=self.input)
        return tile_type(layout_of(self.input), element_type(U32))


@irdl_op_definition
class MmaOp(AccessOp, CollectiveOp):
    """Asynchronous MMA: starts `accumulators + left @ right`. The indices are the pipeline stages of the operands.

    The left operand may also be a tile, which is rounded to the right one's element type unless `domain.pair` made it.
    Only another `domain.mma` may use the result, and the operands must not change, until a `domain.mma_wait` covers it.
    """

    name = "domain.mma"

    accumulators = operand_def(TileType)
    left = operand_def()
    right = operand_def(MemRefType)
    symbols = var_operand_def()
    transpose_left = opt_prop_def(IntegerAttr)
    transpose_right = opt_prop_def(IntegerAttr)
    result = result_def(TileType)

    @property
    def k_size(self) -> int:
        return _get_matrix_shape(self.right, get_bool(self.transpose_right))[0]

    def infer(self) -> Types:
        self.check_access(self.symbols, 2)
        is_uniform = not self.access.data.guards and not get_common_layout(self.symbols).axes
        require(
            is_uniform,
            "stage indices must be uniform and unguarded",
            symbols=self.symbols,
            guards=self.access.data.guards,
        )
        rows, left_k = _get_matrix_shape(self.left, get_bool(self.transpose_left))
        right_k, columns = _get_matrix_shape(self.right, get_bool(self.transpose_right))
        shape = _get_matrix_shape(self.accumulators, False)
        is_compatible = left_k == right_k and shape == (rows, columns) and len(shape_of(self.accumulators)) <= 2
        require(is_compatible, f"cannot add [{rows}, {left_k}] x [{right_k}, {columns}] to {list(shape)}")
        in_registers = bool(layout_of(self.left).axes)
        dtype = dtype_of(self.right)
        require(
            not (in_registers and get_bool(self.transpose_left)), "a tile operand cannot be transposed", left=self.left
        )
        allowed = [get_compute_dtype(dtype), *[U32] * (dtype in HALF_DTYPES)] if in_registers else [dtype]
        require(dtype_of(self.left) in allowed, "the operands' types differ", left=self.left, right=self.right)
        require(
            _has_column_pairs(self.left) or dtype_of(self.left) == allowed[0],
            "a thread holds both columns of a pair",
            left=self.left,
        )
        if (actual := dtype_of(self.accumulators)) != get_compute_dtype(dtype):
            require(False, f"products of {dtype} add up in {get_compute_dtype(dtype)}, not {actual}")
        return self.accumulators.type


@irdl_op_definition
class MmaWaitOp(CollectiveOp):
    """Waits until at most the `pending` latest MMAs are unfinished, and forwards the accumulators."""

    name = "domain.mma_wait"

    accumulators = var_operand_def(TileType)
    pending = prop_def(IntegerAttr)
    ready = var_result_def(TileType)

    def infer(self) -> Types:
        require(0 <= get_int(self.pending) <= 7, "from 0 to 7 products can be pending", pending=get_int(self.pending))
        return [tile.type for tile in self.accumulators]
