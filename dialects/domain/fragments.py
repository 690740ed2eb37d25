"""MMA on operands that are already in registers, such as dequantized weights."""

from itertools import chain

from xdsl.irdl import irdl_op_definition, var_operand_def, var_result_def

from gaia.dialects.domain.layout import Layout, layout_of, thread_digit
from gaia.dialects.domain.tiles import CollectiveOp
from gaia.dialects.elements import F32, U32, dtype_of
from gaia.dialects.errors import require
from gaia.dialects.operation import Types
from gaia.dialects.target import WARP_SIZE


@irdl_op_definition
class FragmentMmaOp(CollectiveOp):
    """Warp MMA: each warp adds a 16 x 16 times a 16 x 8 matrix of bf16 to its 16 x 8 accumulators.

    The operands are tiles of one element for each thread: four words of the left matrix, two of the right, and four f32
    accumulators. A word holds two adjacent K indices. In lane 4g + t, left word i is at row g + 8 (i % 2) and K index
    2t + 8 (i // 2); right word i is at column g and K index 2t + 8i; accumulator i is at row g + 8 (i // 2) and column
    2t + i % 2.
    """

    name = "domain.fragment_mma"

    fragments = var_operand_def()
    sums = var_result_def()

    def infer(self) -> Types:
        dtypes = [dtype_of(fragment) for fragment in self.fragments]
        require(dtypes == [U32] * 6 + [F32] * 4, "expected six u32 fragments and four f32 accumulators", dtypes=dtypes)
        layout = layout_of(self.fragments[0])
        in_order = Layout.of(chain(*layout.axes)) == Layout.of([thread_digit(layout.thread_span)])
        is_uniform = all(layout_of(fragment) == layout for fragment in self.fragments)
        is_valid = in_order and is_uniform and layout.thread_span % WARP_SIZE == 0
        require(
            is_valid,
            "each operand has one element in each thread of whole warps, in their order",
            operands=self.fragments,
        )
        return [fragment.type for fragment in self.fragments[6:]]
