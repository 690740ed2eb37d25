"""A program is a module with one `func.func`, the host function, and the kernels that it calls.

The host function takes tensors and by-value scalars, and returns tensors. Its control flow is `scf.for`, `scf.while`
and `scf.if`. If it has the attribute `gaia.updates = array<i64: a, b, ...>`, its last results are not returned: they
are the new contents of arguments a, b, ...

A program with dynamic dimensions takes their sizes as scalars of a bounded type, and has the attribute `gaia.partial`.
It lists the flat arguments and results, by their index in arguments + results, for which a call may pass only a
prefix of the elements. The program must not access the remaining elements.

The attribute `gaia.sensitive` lists results that reach a discontinuous op in another program, as a value that is saved
for a backward pass may. `insert-rounding` treats them as it treats the operands of a comparison.
"""

from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import get_int, get_ints, get_terminator

UPDATES_ATTRIBUTE = "gaia.updates"
PARTIAL_ATTRIBUTE = "gaia.partial"
SENSITIVE_ATTRIBUTE = "gaia.sensitive"


def get_host_functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]


def get_host_function(module: ModuleOp) -> FuncOp:
    """Returns the only function, or else the one named `main`."""
    functions = get_host_functions(module)
    candidates = functions if len(functions) == 1 else [op for op in functions if op.sym_name.data == "main"]
    if not candidates:
        raise GaiaError(f"a program needs one func.func, or one named @main; this has {len(functions)}")
    return candidates[0]


def get_constant_int(value: SSAValue) -> int | None:
    """Returns the value of an integer `arith.constant`, or None."""
    op = value.owner
    return get_int(op.value) if isinstance(op, arith.ConstantOp) and isinstance(op.value, IntegerAttr) else None


def get_updated_arguments(function: FuncOp) -> tuple[int, ...]:
    updates = function.attributes.get(UPDATES_ATTRIBUTE)
    return get_ints(updates) if isinstance(updates, DenseArrayBase) else ()


def get_sensitive_results(function: FuncOp) -> list[SSAValue]:
    if not isinstance(indices := function.attributes.get(SENSITIVE_ATTRIBUTE), DenseArrayBase):
        return []
    return [get_terminator(function.body.block).operands[index] for index in get_ints(indices)]


def get_partial_values(function: FuncOp) -> list[SSAValue]:
    if not isinstance(indices := function.attributes.get(PARTIAL_ATTRIBUTE), DenseArrayBase):
        return []
    values = [*function.args, *get_terminator(function.body.block).operands]
    return [values[index] for index in get_ints(indices)]
