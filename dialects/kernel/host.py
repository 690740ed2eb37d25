"""`kernel.func`, and the ops that need support from the host: dependent launch, traps and TMA descriptors."""

from __future__ import annotations

from collections.abc import Container
from typing import ClassVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, MemRefType, StringAttr
from xdsl.ir import Block, BlockArgument, Operation, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from gaia.dialects.elements import dtype_of, size_of
from gaia.dialects.errors import require
from gaia.dialects.kernel.memory import PrefetchOp
from gaia.dialects.kernel_function import KernelFunction
from gaia.dialects.operation import Op, Types, get_bool, get_int, get_ints


@irdl_op_definition
class FuncOp(KernelFunction):
    """A kernel, as the program of one thread. With `overlaps`, it uses programmatic dependent launch.

    It may then start before the previous kernel has finished. Before its grid dependency wait, it may access only the
    parameters with no pending writer, which `settled` lists.
    """

    name = "kernel.func"

    overlaps = opt_prop_def(IntegerAttr)
    settled = opt_prop_def(DenseArrayBase)

    def verify_(self) -> None:
        super().verify_()
        if get_bool(self.overlaps):
            settled = get_ints(self.settled)
            ready_parameters = {value for value in self.parameters if value.index in settled} - {
                *self.output_parameters
            }
            waits = _waits_before_access(self.body.block, ready_parameters)
            require(waits, "a kernel that overlaps must run await_earlier before it accesses memory", settled=settled)


@irdl_op_definition
class OverlapOp(Op):
    """Programmatic dependent launch (`griddepcontrol`).

    `await_earlier` waits until the previous kernel has finished. `allow_later` lets the next kernel start.
    """

    name = "kernel.overlap"
    MNEMONIC: ClassVar = "what"
    CHOICES: ClassVar = {"what": ["await_earlier", "allow_later"]}

    what = prop_def(StringAttr)


def is_grid_dependency_wait(op: Operation) -> bool:
    return isinstance(op, OverlapOp) and op.what.data == "await_earlier"


def _waits_before_access(block: Block, ready_parameters: Container[SSAValue]) -> bool:
    """Returns whether the grid dependency wait precedes every access to other than `ready_parameters`.

    Under warp specialization, a branch that makes no such access needs no wait.
    """
    first = next((op for op in block.ops if is_grid_dependency_wait(op) or uses_arguments(op, ready_parameters)), None)
    if first is None or is_grid_dependency_wait(first):
        return first is not None
    branch = find_dependent_branch(first, ready_parameters)
    return branch is not None and _waits_before_access(branch, ready_parameters)


def find_dependent_branch(op: Operation, ready_parameters: Container[SSAValue]) -> Block | None:
    """Returns the branch of an `scf.if` that alone in the kernel accesses other than `ready_parameters`, or None."""
    if not (isinstance(op, scf.IfOp) and isinstance(function := op.parent_op(), FuncOp)):
        return None
    if any(uses_arguments(other, ready_parameters) for other in function.body.block.ops if other is not op):
        return None
    branches = [block for region in op.regions for block in region.blocks]
    dependent = [
        branch for branch in branches if any(uses_arguments(nested_op, ready_parameters) for nested_op in branch.ops)
    ]
    return dependent[0] if len(branches) == 2 and len(dependent) == 1 else None


def uses_arguments(op: Operation, ignored: Container[SSAValue] = ()) -> bool:
    """Returns whether `op` or an op nested in it may access the memory of a kernel argument not in `ignored`."""
    non_accessing_ops = (DescribeOp.name, PrefetchOp.name, "kernel.prefetch_map")
    operands = (value for inner in op.walk() if inner.name not in non_accessing_ops for value in inner.operands)
    buffers = (value.owner.buffer if isinstance(value.owner, DescribeOp) else value for value in operands)
    return any(
        isinstance(value.type, MemRefType | TensorMapType) and isinstance(value, BlockArgument)
        for value in buffers
        if value not in ignored
    )


@irdl_op_definition
class TrapOp(Op):
    """Makes the call raise `IndexError(message)` after it finishes. The thread continues.

    A hardware trap would destroy the context, so outlining turns this into a store to a status buffer.
    """

    name = "kernel.trap"

    message = prop_def(StringAttr)


@irdl_attr_definition
class TensorMapType(ParametrizedAttribute, TypeAttribute):
    """A tensor map: the 128-byte TMA descriptor of a buffer. A kernel takes it by value."""

    name = "kernel.tensor_map"


@irdl_op_definition
class DescribeOp(Op):
    """Creates a tensor map (TMA descriptor). Only the host can encode one, so outlining makes it a parameter.

    `sizes`, `strides` and `box` count elements, innermost axis first; the first stride is 1. A copy moves one box
    of elements `steps` apart, gives zeros outside `sizes`, and swizzles rows of `swizzle` bytes.
    """

    name = "kernel.describe"

    buffer = operand_def(MemRefType)
    offset = prop_def(IntegerAttr)
    sizes = prop_def(DenseArrayBase)
    strides = prop_def(DenseArrayBase)
    box = prop_def(DenseArrayBase)
    steps = opt_prop_def(DenseArrayBase)
    swizzle = prop_def(IntegerAttr)
    result = result_def(TensorMapType)
    traits = traits_def(Pure())

    @property
    def step_sizes(self) -> tuple[int, ...]:
        return get_ints(self.steps) or (1,) * len(self.box)

    def infer(self) -> Types:
        sizes, strides, box = get_ints(self.sizes), get_ints(self.strides), get_ints(self.box)
        steps = self.step_sizes
        require(
            len(steps) == len(self.box) and steps[0] == 1,
            "each axis has a step, and the first is 1",
            steps=steps,
            box=box,
        )
        require(all(1 <= step <= 8 for step in steps), "a step is from 1 to 8", steps=steps)
        require(
            1 <= len(sizes) == len(strides) == len(box) <= 5,
            "sizes, strides and box have one rank, from 1 to 5",
            sizes=sizes,
            strides=strides,
            box=box,
        )
        require(
            strides[0] == 1 and min(sizes + strides) >= 1,
            "sizes and strides are positive, and the first stride is 1",
            sizes=sizes,
            strides=strides,
        )
        itemsize = dtype_of(self.buffer).itemsize
        offset = get_int(self.offset)
        is_aligned = all(step * itemsize % 16 == 0 for step in (offset, box[0], *strides[1:]))
        require(
            is_aligned,
            "the offset, the outer strides and the box's rows must be multiples of 16 bytes",
            offset=offset,
            strides=strides,
            box=box,
            itemsize=itemsize,
        )
        require(
            all(1 <= size * step <= 256 for size, step in zip(box, steps, strict=True)),
            f"a box of {list(box)} is past 256 a side",
        )
        require(
            get_int(self.swizzle) in (0, 32, 64, 128),
            "the swizzle is 0, 32, 64 or 128 bytes",
            swizzle=get_int(self.swizzle),
        )
        last_index = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        require(
            offset >= 0 and last_index < size_of(self.buffer),
            "the map reaches outside its buffer",
            offset=offset,
            last_index=last_index,
            buffer=self.buffer,
        )
        return TensorMapType()
