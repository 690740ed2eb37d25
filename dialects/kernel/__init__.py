"""The `kernel` dialect: the program of one thread. Its control flow is `scf.for`, `scf.while` and `scf.if`."""

from xdsl.ir import Dialect

from gaia.dialects.kernel import host, matrix, memory, values
from gaia.dialects.kernel.host import DescribeOp, FuncOp, TensorMapType, TrapOp
from gaia.dialects.kernel.memory import StoreOp
from gaia.dialects.kernel.values import LiteralOp
from gaia.dialects.operation import collect_op_classes

__all__ = ["DescribeOp", "FuncOp", "Kernel", "LiteralOp", "StoreOp", "TensorMapType", "TrapOp"]

Kernel = Dialect("kernel", collect_op_classes(host, values, memory, matrix), [TensorMapType])
