"""The ops in the body of a fused node.

A body holds real scalars only. 16-bit floats widen to f32 when loaded and round when stored, and a complex tensor has
one more index: 0 for the real part, 1 for the imaginary.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, cast

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, Pure

from gaia.dialects import indexed
from gaia.dialects.elements import (
    HALF_DTYPES,
    DType,
    Shape,
    dtype_of,
    element_type,
    get_compute_dtype,
    get_real_dtype,
    kind,
    shape_of,
)
from gaia.dialects.errors import require
from gaia.dialects.index import BoundedType, extent_of
from gaia.dialects.operation import AccessOp, Op, Types, check_early_exit, check_region, get_int, get_ints
from gaia.dialects.scalars import COMBINERS
from gaia.dialects.scalars.ops import CombinerOp, OperatorOp, ScalarLiteralOp

if TYPE_CHECKING:
    from gaia.dialects.opnode.fused import FusedOp

NODE_NAME = "opnode.fused"


def get_indexed_shape(tensor: SSAValue | Attribute) -> Shape:
    """Returns the shape that loads and stores index, which has a last axis of 2 for a complex tensor."""
    return (*shape_of(tensor), 2) if kind(dtype_of(tensor)) == "c" else shape_of(tensor)


def get_register_dtype(tensor: SSAValue | Attribute) -> DType:
    """Returns the dtype of a value loaded from or stored to `tensor`."""
    return get_compute_dtype(get_real_dtype(dtype_of(tensor)))


def _is_node(op: Operation | None) -> bool:
    return op is not None and op.name == NODE_NAME


def _check_outside_loops(op: Operation) -> None:
    require(_is_node(op.parent_op()), f"{op.name} must stand directly in a fused node")


def get_enclosing_node(op: Operation) -> FusedOp:
    parent = op.parent_op()
    while isinstance(parent, LoopOp):
        parent = parent.parent_op()
    require(_is_node(parent), f"{op.name} must stand in a fused node")
    return cast("FusedOp", parent)


@irdl_op_definition
class LiteralOp(ScalarLiteralOp):
    """A constant scalar."""

    name = "opnode.literal"


@irdl_op_definition
class ApplyOp(OperatorOp):
    """A scalar operator."""

    name = "opnode.apply"

    arguments = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        dtype = self.infer_result_dtype()
        require(kind(dtype) != "c" and dtype not in HALF_DTYPES, f"a fused node holds no {dtype} values")
        return element_type(dtype)


@irdl_op_definition
class IndexOp(indexed.IndexValueOp):
    """The value of an index expression, as an integer."""

    name = "opnode.index"


@irdl_op_definition
class HoldsOp(indexed.PredicateOp):
    """Evaluates a predicate: true where all guards hold."""

    name = "opnode.holds"


@irdl_op_definition
class PositionOp(indexed.ClampIndexOp):
    """Clamps an integer to a bounded index, for use in index expressions. With `wrap`, negatives count from the end."""

    name = "opnode.position"


def find_dynamic_size(value: SSAValue) -> BlockArgument | None:
    """Returns the host function's dynamic size argument that `value` is, possibly loaded and clamped, or None."""
    value = value.owner.input if isinstance(value.owner, PositionOp) else value
    value = value.owner.source if isinstance(value.owner, LoadOp) else value
    is_size = isinstance(value, BlockArgument) and isinstance(value.type, BoundedType)
    return cast(BlockArgument, value) if is_size and isinstance(value.owner.parent_op(), FuncOp) else None


@irdl_op_definition
class WithinOp(AccessOp):
    """A valid-region hint for dynamic shapes: the schedule may skip the iterations where a guard is false.

    Nothing reads what those iterations store, they run no checks, and their terms do not change any `accumulate`.
    """

    name = "opnode.within"

    symbols = var_operand_def(BoundedType)

    def infer(self) -> Types:
        self.check_access(self.symbols, 0)
        return ()

    def verify_(self) -> None:
        super().verify_()
        _check_outside_loops(self)
        for symbol in self.symbols:
            is_valid = symbol.owner is self.parent or find_dynamic_size(symbol)
            require(is_valid, "the guards may use only axes and run-time sizes", symbol=symbol)


@irdl_op_definition
class RequireOp(indexed.RuntimeCheckOp):
    """Makes the call raise `IndexError` where the guards hold and the condition does not.

    A message that starts with an exception class, such as "ValueError: " or "OverflowError: ", raises that instead.
    """

    name = "opnode.require"


@irdl_op_definition
class LoadOp(AccessOp):
    """Loads a tensor element or a host scalar. Where a guard is false, it reads nothing and returns 0."""

    name = "opnode.load"

    source = operand_def()
    symbols = var_operand_def(BoundedType)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        self.check_access(self.symbols, len(get_indexed_shape(self.source)))
        return element_type(get_register_dtype(self.source))


@irdl_op_definition
class StoreOp(AccessOp):
    """Stores to an output where the guards hold. Iterations that store to one element must store the same value.

    With a combiner, each parallel iteration instead combines its value into the element, in any order.
    """

    name = "opnode.store"
    CHOICES: ClassVar = {"combiner": [name for name, combiner in COMBINERS.items() if combiner.width == 1]}

    value = operand_def()
    symbols = var_operand_def(BoundedType)
    output = prop_def(IntegerAttr)
    combiner = opt_prop_def(StringAttr)

    @property
    def destination(self) -> SSAValue:
        return get_enclosing_node(self).results[get_int(self.output)]

    @property
    def combiner_name(self) -> str | None:
        return self.combiner.data if self.combiner else None

    def infer(self) -> Types:
        if self.combiner:
            COMBINERS[self.combiner.data].check_dtypes([dtype_of(self.value)])
        return ()

    def verify_(self) -> None:
        super().verify_()
        output_index = get_int(self.output)
        require(0 <= output_index < len(get_enclosing_node(self).results), f"there is no output {output_index}")
        self.check_access(self.symbols, len(get_indexed_shape(self.destination)))
        expected = get_register_dtype(self.destination)
        require(dtype_of(self.value) == expected, f"the output takes {expected}, not {dtype_of(self.value)}")


class ReductionAxesOp(CombinerOp):
    state = var_operand_def()
    combined = var_result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        self.check_state(self.state)
        return [value.type for value in self.state]

    def verify_(self) -> None:
        super().verify_()
        _check_outside_loops(self)


@irdl_op_definition
class AccumulateOp(ReductionAxesOp):
    """Reduces a state over all reduction axes."""

    name = "opnode.accumulate"

    def infer(self) -> Types:
        combiner = self.scalar_combiner
        require(combiner.is_commutative, f"{combiner.name} depends on the order, so only a prefix can use it")
        return super().infer()


@irdl_op_definition
class PrefixOp(ReductionAxesOp):
    """An inclusive scan of a state over the reduction axes, in row-major order."""

    name = "opnode.prefix"


@irdl_op_definition
class ShiftOp(Op):
    """The value of `input` at the iteration `offsets` further along each axis, with wraparound."""

    name = "opnode.shift"

    input = operand_def()
    offsets = prop_def(DenseArrayBase)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        return element_type(dtype_of(self.input))

    def verify_(self) -> None:
        super().verify_()
        node = cast("FusedOp", self.parent_op())
        require(
            _is_node(node) and not node.reduction_axes,
            "a shift must be directly inside a fused node with no reduction axes",
            parent=getattr(node, "name", None),
            reduction_rank=len(node.reduction_axes) if _is_node(node) else 0,
        )
        offsets = get_ints(self.offsets)
        rank = len(node.parallel_axes)
        require(len(offsets) == rank > 0, "a shift has one offset for each axis", offsets=offsets, rank=rank)
        for op in node.body.block.ops if self is node.first_shift else ():
            is_allowed = isinstance(op, STATIC_MAP_OPS | ShiftOp) and "combiner" not in op.properties
            require(is_allowed, f"this {op.name} cannot stand in a node with shifts")


STATIC_MAP_OPS = LiteralOp | ApplyOp | IndexOp | HoldsOp | LoadOp | StoreOp
"""The ops of a map whose addresses do not depend on data."""


@irdl_op_definition
class YieldOp(Op):
    """The state for the next iteration of a loop."""

    name = "opnode.yield"

    state = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())


@irdl_op_definition
class LoopOp(Op):
    """A sequential loop. The block takes the counter and the state, and yields the next state.

    `settles` allows an early exit: once the first value of the state is true, later iterations change nothing.
    """

    name = "opnode.loop"

    initial = var_operand_def()
    settles = opt_prop_def(IntegerAttr)
    final = var_result_def()
    body = region_def("single_block")

    @property
    def extent(self) -> int:
        return extent_of(self.body.block.args[0])

    def infer(self) -> Types:
        require(self.body.block.args, "the region must take a counter")
        types = [value.type for value in self.initial]
        check_region(self.body.block, [BoundedType(self.extent), *types], types)
        check_early_exit(self.settles, self.initial)
        return types


BODY_OPS = (
    LiteralOp, ApplyOp, IndexOp, HoldsOp, PositionOp, WithinOp, RequireOp, LoadOp, StoreOp, AccumulateOp, PrefixOp,
    ShiftOp, LoopOp, YieldOp,
)  # fmt: skip
