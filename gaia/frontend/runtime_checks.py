"""Finds the run-time checks of a traced module that may fail, and derives the programs that protect its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.builder import Builder
from gaia.dialects.elements import bytes_of, dtype_of, kind, shape_of, size_of
from gaia.dialects.operation import get_int, get_terminator
from gaia.dialects.program import get_host_function, get_updated_arguments
from gaia.dialects.tensorop.contractions import ContractionOp
from gaia.frontend.trace import as_module
from gaia.passes.analysis.value_ranges import ValueRangeAnalysis


class DerivedProgram(NamedTuple):
    """A program that writes no argument, and takes the traced module's arguments at `argument_indices`."""

    module: ModuleOp
    argument_indices: tuple[int, ...]


def _get_checked_indices(op: Operation) -> tuple[SSAValue, int] | None:
    """The indices that `op` checks, and the size of the axis that they index."""
    match op:
        case tensorop.GatherOp() | tensorop.ScatterOp():
            return op.indices, shape_of(op.operands[0])[op.normalized_axis]
        case tensorop.WrapIndexOp() | opnode.ScatterAccumOp():
            return op.indices, get_int(op.size)
        case opnode.GatherDequantOp():
            return op.indices, op.matrix_shape[0]
    return None


def can_raise(op: Operation) -> bool:
    """Whether `op` checks an index, or the sign of an integer exponent, when the program runs."""
    if isinstance(op, tensorop.BinaryOp):
        return op.operator.data == "pow" and kind(dtype_of(op.result)) == "i"
    return _get_checked_indices(op) is not None


def _is_proven(op: Operation, value_ranges: ValueRangeAnalysis) -> bool:
    if (checked := _get_checked_indices(op)) is None:
        return not size_of(op.results[0]) or value_ranges[op.operands[1]].low >= 0
    indices, axis_size = checked
    low, high = value_ranges[indices]
    return not size_of(indices) or (low >= -axis_size and high < axis_size)


def _collect_dependencies(values: Sequence[SSAValue]) -> set[Operation]:
    """The ops that `values` depend on, including all ops in the regions of those."""
    ops: set[Operation] = set()
    pending = list(values)
    while pending:
        if isinstance(owner := pending.pop().owner, Operation) and owner not in ops:
            for op in owner.walk():
                ops.add(op)
                pending += op.operands
    return ops


def find_unproven_checks(module: ModuleOp) -> list[Operation]:
    """The ops, in program order, that a result depends on and whose check may fail."""
    value_ranges = ValueRangeAnalysis(module)
    live_ops = _collect_dependencies(get_terminator(get_host_function(module).body.block).operands)
    return [op for op in module.walk() if op in live_ops and can_raise(op) and not _is_proven(op, value_ranges)]


def _get_checked_value(op: Operation) -> SSAValue:
    """The value that a program must compute to perform the check of `op`."""
    checked = _get_checked_indices(op)
    return op.results[0] if checked is None else checked[0]


def _is_reproducible(op: Operation) -> bool:
    """Whether `op` gives the same bits in any program. The schedule decides the order of a float accumulation."""
    if op.dialect_name() != "tensorop":
        return False
    match op:
        case tensorop.ReductionOp() | tensorop.ScanOp():
            is_accumulation = op.combiner.data in ("sum", "prod", "mean")
        case tensorop.ScatterOp():
            is_accumulation = op.mode.data in ("add", "mul")
        case _:
            is_accumulation = isinstance(op, ContractionOp | tensorop.ConvOp | tensorop.FoldOp)
    return not is_accumulation or kind(dtype_of(op.results[0])) in "biu"


def estimate_check_bytes(module: ModuleOp, checks: Sequence[Operation]) -> int | None:
    """The bytes that the check program reads and computes. None if no such program can predict `checks` exactly."""
    values = list(map(_get_checked_value, checks))
    ops = _collect_dependencies(values)
    body = get_host_function(module).body.block
    if any(op.parent is not body for op in checks) or not all(map(_is_reproducible, ops)):
        return None
    return sum(map(bytes_of, {*values, *(result for op in ops for result in op.results)}))


def build_check_program(module: ModuleOp) -> DerivedProgram:
    """A program that performs the unproven checks of `module`, and computes only what those depend on."""
    function = get_host_function(module)
    checks = find_unproven_checks(module)
    values = list(map(_get_checked_value, checks))
    dependencies = _collect_dependencies(values)
    ops = [op for op in function.body.block.ops if op in dependencies]
    operands = {*values, *(operand for op in ops for operand in op.operands)}
    arguments = [argument for argument in function.args if argument in operands]
    block = Block(arg_types=[argument.type for argument in arguments])
    clones: dict[SSAValue, SSAValue] = dict(zip(arguments, block.args, strict=True))
    block.add_ops([op.clone(clones) for op in ops])
    builder = Builder(block, function.location)
    # The result is the sum of all checked values, which keeps every check live.
    sums = []
    for op, value in zip(checks, map(clones.__getitem__, values), strict=True):
        checked = _get_checked_indices(op)
        summand = value if checked is None else builder.emit_pure(tensorop.WrapIndexOp, value, size=checked[1])
        sums.append(builder.emit_pure(tensorop.ReduceAllOp, summand, combiner="sum"))
    results = [reduce(partial(builder.emit_pure, tensorop.BinaryOp, operator="add"), sums)] if sums else []
    return DerivedProgram(as_module("check", block, results), tuple(argument.index for argument in arguments))


def build_backup_program(module: ModuleOp) -> DerivedProgram:
    """A program that returns a copy of each argument that `module` updates."""
    function = get_host_function(module)
    updated_indices = get_updated_arguments(function)
    block = Block(arg_types=[function.args[index].type for index in updated_indices])
    return DerivedProgram(as_module("backup", block, block.args), updated_indices)
