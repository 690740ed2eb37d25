"""Finds the float values that reach a discontinuous op, whose result can jump when their last bit changes."""

from collections.abc import Iterator, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType, ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.operation import get_terminator
from gaia.dialects.program import get_host_functions, get_sensitive_results
from gaia.dialects.scalars.ops import OperatorOp
from gaia.dialects.tensorop.elementwise import RegionOp
from gaia.passes.sweeping import walk_outside_fused_bodies

_DISCONTINUOUS_OPERATORS = frozenset({
    "ceil", "floor", "trunc", "round", "floordiv", "mod", "fmod", "sign", "heaviside", "copysign", "bitcast",
    "nextafter", "spacing", "mantissa",
})  # fmt: skip
"""The operators with a float result. Every operator from floats to integers or bools is discontinuous too."""

_CONTRACTIONS = (
    tensorop.MatMulOp, tensorop.BatchMatMulOp, tensorop.DotOp, tensorop.ConvOp,
    opnode.MatMulOp, opnode.GemvOp, opnode.Conv2dOp, opnode.AttendOp,
)  # fmt: skip
_SORTS = (tensorop.SortOp, opnode.SortOp, opnode.NeighborOp)


def get_operator_name(op: Operation) -> str | None:
    """The scalar operator that `op` applies to each element, if there is one."""
    if isinstance(op, opnode.ElementwiseOp):
        return op.scalar_operator_name
    return op.operator.data if isinstance(op, OperatorOp) else None


def _is_tensor_computation(op: Operation) -> bool:
    """Whether `op` is a `tensorop` op or a named op. From fused nodes down, every rounding is explicit."""
    return op.dialect_name() == "tensorop" or isinstance(op, opnode.NamedOp)


def _is_float(value: SSAValue) -> bool:
    return not isinstance(value.type, IndexType) and kind(dtype_of(value)) in "fc"


def _is_discontinuous(op: Operation) -> bool:
    if not _is_tensor_computation(op) or isinstance(op, RegionOp):
        return False
    is_listed = isinstance(op, _SORTS) or get_operator_name(op) in _DISCONTINUOUS_OPERATORS
    return is_listed or not all(map(_is_float, op.results))


def _get_yielded_values(op: Operation, index: int) -> list[SSAValue]:
    return [get_terminator(region.block).operands[index] for region in op.regions]


def _get_argument_sources(argument: BlockArgument) -> Sequence[SSAValue]:
    index = argument.index
    match op := argument.block.parent_op():
        case scf.ForOp() if index:
            return [op.results[index - 1]]
        case scf.WhileOp() if argument.block is op.before_region.block:
            return [op.arguments[index], get_terminator(op.after_region.block).operands[index]]
        case scf.WhileOp():
            return [op.results[index]]
        case tensorop.FoldOp() if index == 0:
            return [op.result]
        case RegionOp():
            return [op.operands[index]]
    return []


def _get_sources(value: SSAValue) -> Sequence[SSAValue]:
    """The values from which `value` is computed or copied, other than through a contraction."""
    if isinstance(value, BlockArgument):
        return _get_argument_sources(value)
    op = value.owner
    assert isinstance(op, Operation)
    index = op.results.index(value)
    match op:
        case scf.ForOp():
            return [op.iter_args[index], *_get_yielded_values(op, index)]
        case scf.WhileOp():
            return [get_terminator(op.before_region.block).operands[index + 1]]
        case tensorop.FoldOp():
            return [op.initial, *_get_yielded_values(op, index)]
        case scf.IfOp() | RegionOp():
            return _get_yielded_values(op, index)
        case opnode.FusedOp() if not op.reduction_axes:
            return list(op.inputs)
    return op.operands if _is_tensor_computation(op) and not isinstance(op, _CONTRACTIONS) else []


def iter_sensitive_values(module: ModuleOp) -> Iterator[SSAValue]:
    """Each float value in `module` that reaches a discontinuous op, once.

    The search stops at the result of a contraction: its sums are reordered, so exact operands would not fix its bits.
    """
    worklist = [operand for op in walk_outside_fused_bodies(module) if _is_discontinuous(op) for operand in op.operands]
    worklist += [result for function in get_host_functions(module) for result in get_sensitive_results(function)]
    visited: set[SSAValue] = set()
    while worklist:
        value = worklist.pop()
        if value not in visited and _is_float(value):
            visited.add(value)
            worklist += _get_sources(value)
            yield value
