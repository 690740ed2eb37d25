"""`domain.func`, and the ops that run a kernel from the host function: on tensors, and later on buffers."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, SymbolRefAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import Pure

from gaia.dialects.errors import require
from gaia.dialects.kernel_function import KernelFunction
from gaia.dialects.operation import Op, Types, check_inits, get_int, get_ints
from gaia.dialects.target import WARP_SIZE


@irdl_op_definition
class FuncOp(KernelFunction):
    """A kernel, as the program of one workgroup (thread block) on tiles."""

    name = "domain.func"

    def verify_(self) -> None:
        super().verify_()
        if (cluster := get_int(self.cluster, 1)) != 1:
            shape = self.workgroup_shape
            is_divisible = cluster > 0 and shape[0] == self.thread_count and shape[0] % (WARP_SIZE * cluster) == 0
            require(is_divisible, f"a group of {list(shape)} threads cannot be spread over a cluster of {cluster}")
            for op in self.walk():
                is_block_local = op.name in ("domain.shared", "domain.barrier", "domain.relayout")
                require(not is_block_local, "only reductions and scans reach across a cluster", op=op.name)


@irdl_op_definition
class CallOp(Op):
    """Runs a kernel on tensors and scalars. The results are the kernel's outputs.

    The last operands are not kernel arguments: they are the initial values of the outputs listed in `initialized`.
    `reuses` lists pairs of an input and an output that may alias, because each thread reads only the elements that it
    then writes.
    """

    name = "domain.call"
    MNEMONIC: ClassVar = "callee"

    callee = prop_def(SymbolRefAttr)
    arguments = var_operand_def()
    initialized = opt_prop_def(DenseArrayBase)
    reuses = opt_prop_def(DenseArrayBase)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def inputs(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands[: len(self.operands) - len(get_ints(self.initialized))])

    @property
    def inits_by_output(self) -> dict[int, SSAValue]:
        return dict(zip(get_ints(self.initialized), self.operands[len(self.inputs) :], strict=True))

    @property
    def reuse_pairs(self) -> list[tuple[int, int]]:
        """The (input index, output index) pairs that may alias."""
        indices = get_ints(self.reuses)
        return list(zip(indices[::2], indices[1::2], strict=True))

    def infer(self) -> Types:
        require(
            len(get_ints(self.initialized)) <= len(self.operands),
            "each initialized output needs an operand",
            initialized=get_ints(self.initialized),
            operand_count=len(self.operands),
        )
        check_inits(self.inits_by_output, self.result_types)
        require(len(get_ints(self.reuses)) % 2 == 0, "`reuses` lists pairs", reuses=get_ints(self.reuses))
        for source, output in self.reuse_pairs:
            require(
                0 <= source < len(self.inputs) and 0 <= output < len(self.results), f"cannot pair {source} and {output}"
            )
            require(
                self.inputs[source].type == self.results[output].type, f"output {output} cannot reuse input {source}"
            )
        return self.result_types


@irdl_op_definition
class LaunchOp(Op):
    """Runs a `domain.func` or a `kernel.func` on buffers and scalars, one for each of its parameters."""

    name = "domain.launch"
    MNEMONIC: ClassVar = "callee"

    callee = prop_def(SymbolRefAttr)
    arguments = var_operand_def()
