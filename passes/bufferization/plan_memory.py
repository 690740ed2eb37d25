"""`plan-memory`: assigns a buffer to each tensor of a host function."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from gaia.dialects.dense import DenseAttr
from gaia.dialects.domain.host import CallOp
from gaia.dialects.elements import buffer_type, size_of
from gaia.dialects.gpu_attributes import CONTENTS_ATTRIBUTE
from gaia.dialects.program import get_host_functions
from gaia.dialects.symbols import SymbolNamer
from gaia.dialects.tensorop.constants import ConstantOp, ItemOp
from gaia.passes.bufferization.planner import MemoryPlanner, is_tensor

_SUPPORTED_OPS = (CallOp, ItemOp, func.ReturnOp, scf.ForOp, scf.WhileOp, scf.IfOp, scf.YieldOp, scf.ConditionOp)


def _is_supported(op: Operation) -> bool:
    if isinstance(op, ConstantOp):
        return op.kind.data == "dense" or size_of(op.results[0]) == 0
    return isinstance(op, _SUPPORTED_OPS)


def _can_bufferize(function: func.FuncOp) -> bool:
    """Return whether `function` has tensors, and every op on them is already scheduled."""
    if not function.body.blocks:
        return False
    tensor_ops = [op for op in function.body.walk() if any(map(is_tensor, (*op.operands, *op.results)))]
    return all(map(_is_supported, tensor_ops)) and bool(tensor_ops or any(map(is_tensor, function.args)))


@dataclass(frozen=True)
class PlanMemoryPass(ModulePass):
    """Takes a host function of `domain.call`s on tensors, and leaves one of `domain.launch`es on buffers.

    Each result is a `memref.alloc` of its own. Other tensors are views of one arena, where memory is reused once it is
    dead. A dense constant becomes a `memref.global`. An updated argument is written in place where that is safe, and
    is returned in its result's position. A function with any other op on tensors is left alone.
    """

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        namer = SymbolNamer(op)
        names = dict[DenseAttr, str]()

        def get_constant_name(contents: DenseAttr) -> str:
            if contents not in names:
                names[contents] = namer.make_unique_name("constant")
                type_ = buffer_type(contents.data.shape, contents.data.dtype)
                definition = memref.GlobalOp.get(StringAttr(names[contents]), type_, UnitAttr(), constant=UnitAttr())
                definition.attributes[CONTENTS_ATTRIBUTE] = contents
                op.body.block.add_op(definition)
            return names[contents]

        for function in filter(_can_bufferize, get_host_functions(op)):
            MemoryPlanner(function, get_constant_name).rewrite_function()
