"""Ops that compute tiles. `iota` declares a layout, which propagates forward from there.

As in a fused node, values are real, and 16-bit floats exist only in memory. Axes count from the end.
"""

from __future__ import annotations

from abc import ABC

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Attribute, Operation
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import Pure

from gaia.dialects import indexed
from gaia.dialects.domain.host import FuncOp
from gaia.dialects.domain.layout import (
    Layout,
    get_common_layout,
    get_element_type,
    join_layouts,
    layout_of,
    thread_digit,
    tile_type,
)
from gaia.dialects.elements import HALF_DTYPES, dtype_of, element_type, get_row_major_strides, kind
from gaia.dialects.errors import require
from gaia.dialects.index import bounded_type
from gaia.dialects.operation import AccessOp, Op, Types, get_int
from gaia.dialects.scalars.ops import CombinerOp, OperatorOp, ScalarLiteralOp


def get_enclosing_kernel(op: Operation) -> FuncOp:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, FuncOp):
        parent = parent.parent_op()
    require(parent is not None, f"{op.name} must stand in a domain.func")
    assert parent is not None
    return parent


class CollectiveOp(Op, ABC):
    """An op that the whole workgroup executes together, so it must not be under divergent control flow."""

    def verify_(self) -> None:
        super().verify_()
        kernel = get_enclosing_kernel(self)
        parent = self.parent_op()
        while parent is not None and parent is not kernel:
            symbols = [symbol for _, symbol in parent.get_bindings()] if isinstance(parent, AccessOp) else []
            diverges = get_common_layout(symbols).thread_digits
            require(not diverges, f"{self.name} stands under a {parent.name} that differs between threads")
            parent = parent.parent_op()


class PointwiseTileOp(indexed.PointwiseOp, ABC):
    def make_result_type(self, element: Attribute) -> Attribute:
        return tile_type(get_common_layout(self.operands), element)


class ExplicitLayoutOp(Op, ABC):
    """An op whose result layout is declared, not inferred."""

    result = result_def()

    def verify_(self) -> None:
        super().verify_()
        layout = layout_of(self.result)
        thread_count = get_enclosing_kernel(self).thread_count
        if thread_count % layout.thread_span:
            require(False, f"<{layout}> does not fit a group of {thread_count} threads")


@irdl_op_definition
class LiteralOp(ScalarLiteralOp):
    """A constant scalar."""

    name = "domain.literal"


@irdl_op_definition
class ElementwiseOp(OperatorOp, PointwiseTileOp):
    """A scalar operator on each element."""

    name = "domain.elementwise"

    arguments = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        dtype = self.infer_result_dtype()
        require(kind(dtype) != "c" and dtype not in HALF_DTYPES, f"a tile holds no {dtype} values")
        return self.make_result_type(element_type(dtype))


@irdl_op_definition
class IndexOp(PointwiseTileOp, indexed.IndexValueOp):
    """The values of an index expression, as integers."""

    name = "domain.index"


@irdl_op_definition
class HoldsOp(PointwiseTileOp, indexed.PredicateOp):
    """Evaluates a predicate: true where all guards hold."""

    name = "domain.holds"


@irdl_op_definition
class PositionOp(PointwiseTileOp, indexed.ClampIndexOp):
    """Clamps integers to bounded indices, for use in index expressions. With `wrap`, negatives count from the end."""

    name = "domain.position"


@irdl_op_definition
class RequireOp(indexed.RuntimeCheckOp):
    """Makes the call raise `IndexError` if, anywhere, the guards hold and the condition does not."""

    name = "domain.require"


@irdl_op_definition
class IotaOp(ExplicitLayoutOp):
    """Each element's index along the tile's first axis. The other axes have size 1."""

    name = "domain.iota"

    traits = traits_def(Pure())

    def infer(self) -> Types:
        layout = layout_of(self.declared_type)
        require(layout.axes and not any(layout.axes[1:]), "an iota varies along its first axis only", layout=layout)
        return tile_type(layout, bounded_type(layout.shape[0]))


@irdl_op_definition
class BroadcastOp(ExplicitLayoutOp):
    """Repeats a scalar or a tile along axes of size 1."""

    name = "domain.broadcast"

    input = operand_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        layout = join_layouts([layout_of(self.input), layout_of(self.declared_type)])
        return tile_type(layout, get_element_type(self.input))


@irdl_op_definition
class RelayoutOp(ExplicitLayoutOp, CollectiveOp):
    """Layout conversion: the same elements, distributed differently over threads."""

    name = "domain.relayout"

    input = operand_def()

    def infer(self) -> Types:
        source, layout = layout_of(self.input), layout_of(self.declared_type)
        require(source.shape == layout.shape, f"cannot lay {list(source.shape)} out as {list(layout.shape)}")
        return tile_type(layout, get_element_type(self.input))


@irdl_op_definition
class ShiftOp(CollectiveOp):
    """For each element, the one `distance` further along `axis`. It is undefined where that is outside the tile."""

    name = "domain.shift"

    input = operand_def()
    axis = prop_def(IntegerAttr)
    distance = prop_def(IntegerAttr)
    result = result_def()

    def infer(self) -> Types:
        digits = layout_of(self.input).get_digits(get_int(self.axis)) if get_int(self.axis) < 0 else ()
        require(digits, f"there is no axis {get_int(self.axis)} from the end")
        require(
            not any(digit.stride for digit in digits[1:]),
            "a thread must hold adjacent elements of a shifted axis",
            input=self.input,
        )
        return tile_type(layout_of(self.input), element_type(dtype_of(self.input)))


class AxisCombinerOp(CombinerOp, CollectiveOp, ABC):
    state = var_operand_def()
    axis = prop_def(IntegerAttr)
    combined = var_result_def()

    @property
    def layout(self) -> Layout:
        return layout_of(self.state[0])

    def get_state_types(self, layout: Layout) -> list[Attribute]:
        return [tile_type(layout, get_element_type(value)) for value in self.state]

    def infer_reduced_types(self) -> list[Attribute]:
        self.check_state(self.state)
        require(
            all(layout_of(value) == self.layout for value in self.state), "a state has one layout", state=self.state
        )
        require(-len(self.layout.axes) <= get_int(self.axis) < 0, f"there is no axis {get_int(self.axis)} from the end")
        return self.get_state_types(self.layout.replace_axis(get_int(self.axis)))


@irdl_op_definition
class ReduceOp(AxisCombinerOp):
    """Reduces a state along `axis`, which keeps size 1."""

    name = "domain.reduce"

    def infer(self) -> Types:
        combiner = self.scalar_combiner
        require(combiner.is_commutative, f"{combiner.name} depends on the order, so only a scan can use it")
        return self.infer_reduced_types()


@irdl_op_definition
class ScanOp(AxisCombinerOp):
    """The inclusive scan of a state along `axis`, and then its total."""

    name = "domain.scan"

    def infer(self) -> Types:
        totals = self.infer_reduced_types()
        return [*self.get_state_types(self.layout), *totals]


class LaunchQueryOp(Op, ABC):
    dimension = prop_def(IntegerAttr)
    result = result_def()
    traits = traits_def(Pure())

    def get_result_type(self, kernel: FuncOp) -> Attribute:
        return i64

    def infer(self) -> Types:
        require(0 <= get_int(self.dimension) <= 2, f"the dimension is 0, 1 or 2, not {get_int(self.dimension)}")
        return self.get_result_type(get_enclosing_kernel(self)) if self.parent else self.declared_type


@irdl_op_definition
class ThreadIdOp(LaunchQueryOp):
    """A tile of each thread's index along one dimension of the workgroup. Dimension 0 is the last axis."""

    name = "domain.thread_id"

    def get_result_type(self, kernel: FuncOp) -> Attribute:
        axis = -1 - get_int(self.dimension)
        sizes = kernel.workgroup_shape[::-1]
        layout = Layout().replace_axis(axis, [thread_digit(sizes[axis], get_row_major_strides(sizes)[axis])])
        return tile_type(layout, bounded_type(sizes[axis]))


@irdl_op_definition
class GroupIdOp(LaunchQueryOp):
    """The workgroup (thread block) index along one dimension of the grid."""

    name = "domain.group_id"

    def get_result_type(self, kernel: FuncOp) -> Attribute:
        return bounded_type(kernel.grid_shape[get_int(self.dimension)])


@irdl_op_definition
class GroupSizeOp(LaunchQueryOp):
    """The workgroup size, in threads, along one dimension."""

    name = "domain.group_size"
