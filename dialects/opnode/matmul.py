"""Named ops that multiply matrices or read quantized weights."""

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.elements import F32, U32, DType, dtype_of, get_compute_dtype, kind, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.index import Index
from gaia.dialects.operation import Types, get_bool, get_int, get_ints
from gaia.dialects.opnode.base import Barrier, NamedOp, require_dtype, require_rank
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.panel_layout import PANEL_ROWS, PanelLayout
from gaia.dialects.opnode.quantization import AFFINE_SCHEMES, SCHEMES, BlockField, QuantizationScheme, QuantizedBlock
from gaia.dialects.scalars import Scalar


def _get_matmul_dtype(op: NamedOp, dtype: DType) -> DType:
    """Returns the result dtype. A matmul of 16-bit floats may declare f32, to leave the accumulator unrounded."""
    return get_compute_dtype(dtype) if op.results and dtype_of(op.results[0]) == get_compute_dtype(dtype) else dtype


@irdl_op_definition
class MatMulOp(NamedOp):
    """[m, k] x [k, n]. With `trans_b`, the right operand is stored [n, k]. `tc = false` forbids tensor cores."""

    name = "opnode.matmul"

    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    trans_b = opt_prop_def(IntegerAttr)
    tc = opt_prop_def(IntegerAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        m, k = require_rank(self.lhs, 2, "left operand")
        right_shape = require_rank(self.rhs, 2, "right operand")
        right_k, n = right_shape[::-1] if get_bool(self.trans_b) else right_shape
        require(k == right_k, f"cannot multiply {k} columns by {right_k} rows")
        return tensor_type((m, n), _get_matmul_dtype(self, require_dtype("biufc", self.lhs, self.rhs)))


def _check_storage(table: SSAValue, scheme: QuantizationScheme) -> None:
    dtype = dtype_of(table)
    words = shape_of(table)[1]
    require(dtype == scheme.storage_dtype, f"{scheme.name} is stored as {scheme.storage_dtype}, not {dtype}")
    require(
        words % scheme.words_per_block == 0,
        f"a row of {words} is not whole {scheme.name} blocks of {scheme.words_per_block}",
    )


class WeightsOp(NamedOp, ABC):
    """Reads a matrix, its first operand, that is stored in a quantization scheme. A third operand holds any scales.

    With `packed`, which is the matrix's shape, the first operand is the result of `opnode.repack`.
    """

    CHOICES: ClassVar = {"scheme": list(SCHEMES)}

    scheme = opt_prop_def(StringAttr)
    block = opt_prop_def(IntegerAttr)
    packed = opt_prop_def(DenseArrayBase)

    @property
    def quantization_scheme(self) -> QuantizationScheme | None:
        return SCHEMES[self.scheme.data] if self.scheme else None

    @property
    def panel_layout(self) -> PanelLayout | None:
        if self.packed is None:
            return None
        require(
            self.scheme and self.scheme.data in AFFINE_SCHEMES,
            f"only {', '.join(AFFINE_SCHEMES)} can be packed",
            scheme=self.scheme,
        )
        require(
            len(shape := get_ints(self.packed)) == 2 and min(shape) >= 0,
            "`packed` is the shape of a matrix",
            packed=shape,
        )
        assert self.scheme is not None
        return PanelLayout(AFFINE_SCHEMES[self.scheme.data], *shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        if layout := self.panel_layout:
            return layout.row_count, layout.column_count
        rows, words = require_rank(self.operands[0], 2, "weights")
        scheme = self.quantization_scheme
        return rows, (words // scheme.words_per_block * scheme.block_size if scheme else words)

    def check_weights(self) -> None:
        rows, columns = self.matrix_shape
        scheme = self.quantization_scheme
        scales = self.operands[2:]
        has_scales = scheme is not None and scheme.has_separate_scales
        require(
            len(scales) == has_scales,
            "ternary weights, and no others, come with a tensor of scales",
            scheme=self.scheme,
            scales=scales,
        )
        if scheme is None:
            require(self.block is None, "a block needs a scheme", block=get_int(self.block))
            return
        table = self.operands[0]
        if layout := self.panel_layout:
            require(columns % scheme.block_size == 0, f"a row of {columns} is not whole blocks of {scheme.block_size}")
            packed = tensor_type(layout.shape, U32)
            require(
                table.type == packed, f"{rows} x {columns} {scheme.name} weights pack as {packed}, not {table.type}"
            )
            return
        _check_storage(table, scheme)
        block = get_int(self.block, scheme.block_size)
        if not has_scales:
            require(
                scheme.block_size in (1, block), f"a {scheme.name} block holds {scheme.block_size} weights, not {block}"
            )
            return
        require(block > 0 and columns % block == 0, f"a row of {columns} weights is not whole blocks of {block}")
        require_dtype("f", scales[0])
        expected = [rows, columns // block]
        actual = list(shape_of(scales[0]))
        require(actual == expected, f"the scales must have shape {expected}, not {actual}")

    def emit_weight(self, builder: NodeBuilder, row: Index, column: Index) -> Scalar:
        """Emits the dequantized element of the matrix at `row` and `column`."""
        table = self.operands[0]
        scheme = self.quantization_scheme
        if scheme is None:
            return builder.emit_load(table, [row, column])
        if layout := self.panel_layout:

            def load_field(field: BlockField) -> Scalar:
                word, shift = layout.locate_field(field, row, column)
                return builder.emit_load(table, [row // PANEL_ROWS, word]) >> builder.emit_index(shift, U32)

            return layout.quantization.dequantize_weight(load_field)
        block = QuantizedBlock(builder, table, row, column // scheme.block_size * scheme.words_per_block)
        value = scheme.decode(block, column % scheme.block_size)
        if scheme.has_separate_scales:
            scale = builder.emit_load(self.operands[2], [row, column // get_int(self.block, scheme.block_size)])
            return value * scale.cast(F32)
        return value


@irdl_op_definition
class GemvOp(WeightsOp):
    """GEMV: [m, n] x [n], with plain or block-quantized weights. Leading axes of the vector are batch axes."""

    name = "opnode.gemv"

    weights = operand_def(TensorType)
    vector = operand_def(TensorType)
    scales = opt_operand_def(TensorType)
    tc = opt_prop_def(IntegerAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        self.check_weights()
        m, n = self.matrix_shape
        shape = shape_of(self.vector)
        require(shape[-1:] == (n,), f"cannot multiply {n} columns by a vector of shape {list(shape)}")
        dtype = require_dtype("f", self.vector) if self.scheme else require_dtype("biufc", self.weights, self.vector)
        return tensor_type((*shape[:-1], m), _get_matmul_dtype(self, dtype))


@irdl_op_definition
class GatherDequantOp(WeightsOp):
    """Dequantized rows of a table [V, D]: indices [T] give [T, D], in f32 or the declared float type."""

    name = "opnode.gather_dequant"

    table = operand_def(TensorType)
    indices = operand_def(TensorType)
    scales = opt_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        self.check_weights()
        if self.scheme is None:
            require_dtype("f", self.table)
        require_dtype("iu", self.indices)
        dtype = dtype_of(self.result) if self.results and kind(dtype_of(self.result)) == "f" else F32
        return tensor_type((*shape_of(self.indices), self.matrix_shape[1]), dtype)


@irdl_op_definition
class RepackOp(NamedOp):
    """Repacks a matrix of GGUF blocks into 16-row panels, each with an aligned array for every field of the scheme."""

    name = "opnode.repack"
    CHOICES: ClassVar = {"scheme": list(AFFINE_SCHEMES)}

    blocks = operand_def(TensorType)
    scheme = prop_def(StringAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    @property
    def panel_layout(self) -> PanelLayout:
        rows, words = require_rank(self.blocks, 2, "weights")
        scheme = SCHEMES[self.scheme.data]
        _check_storage(self.blocks, scheme)
        return PanelLayout(AFFINE_SCHEMES[scheme.name], rows, words // scheme.words_per_block * scheme.block_size)

    def infer(self) -> Types:
        return tensor_type(self.panel_layout.shape, U32)


@irdl_op_definition
class UnpackOp(WeightsOp):
    """Dequantizes a whole repacked matrix to the declared float type."""

    name = "opnode.unpack"

    words = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        require(self.packed, "only a packed matrix can be unpacked", operands=self.operands)
        self.check_weights()
        dtype = dtype_of(self.declared_type)
        require(kind(dtype) == "f", f"weights decode to floats, not to {dtype}")
        return tensor_type(self.matrix_shape, dtype)
