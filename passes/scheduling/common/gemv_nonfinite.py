"""The slow path of a GEMV with stored weights: sums that are not finite are recomputed from decoded weights.

The fast paths apply scales and offsets after they sum, and tensor cores add a bias to each code and split each
element into pieces. An infinity then gives NaN, and a large element overflows where the true products do not.
"""

from __future__ import annotations

from collections.abc import Callable

from gaia.dialects import opnode
from gaia.dialects.domain.builder import State
from gaia.dialects.elements import F32, U32
from gaia.dialects.index import Index, less_than
from gaia.dialects.opnode.panel_layout import PANEL_ROWS
from gaia.dialects.opnode.quantization import BlockField
from gaia.dialects.scalars import Scalar
from gaia.passes.scheduling.common.gemv_fusion import CompositeKernel


def recompute_nonfinite_sum(
    kernel: CompositeKernel, total: Scalar, row: Index, load_element: Callable[[Index], Scalar]
) -> Scalar:
    """Returns `total` where it is finite, and elsewhere the sum over columns of a weight of `row` times an element."""
    builder = kernel.builder
    op = kernel.fusion_group.op
    assert isinstance(op, opnode.GemvOp)
    weights = kernel.parameters[op.weights]
    in_bounds = [less_than(row, op.matrix_shape[0])]

    def load_weight(column: Index) -> Scalar:
        if (panel_layout := op.panel_layout) is None:
            return builder.emit_load(weights, [row, column], in_bounds)

        def load_field(field: BlockField) -> Scalar:
            word, shift = panel_layout.locate_field(field, row, column)
            return builder.emit_load(weights, [row // PANEL_ROWS, word], in_bounds) >> builder.emit_index(shift, U32)

        return panel_layout.quantization.dequantize_weight(load_field)

    def add_product(column: Index, state: State) -> State:
        return [load_weight(column).apply("fma", load_element(column), state[0])]

    (recomputed,) = builder.emit_loop(op.matrix_shape[1], [builder.emit_literal(0, F32)], add_product, unroll=1)
    return total.apply("isfinite").select(total, recomputed)
