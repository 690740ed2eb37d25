"""`domain-to-kernel`: lowers workgroup-level tile ops to thread-level register ops."""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects import domain, kernel
from gaia.dialects.domain.matrix import MmaOp
from gaia.dialects.domain.memory import CopyOp, SharedOp, get_swizzle
from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import erase_unused_ops, get_int, get_ints
from gaia.dialects.program import get_host_functions, get_partial_values
from gaia.dialects.target import Target, set_module_target
from gaia.passes.lowering import Lowering
from gaia.passes.lowering.mma import can_use_wgmma
from gaia.passes.lowering.warp_specialization import lower_body


def _find_partial_parameters(module: ModuleOp) -> set[SSAValue]:
    """Return the kernel parameters that some launch binds to a partially allocated tensor."""
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, domain.FuncOp)}
    uses = (use for host in get_host_functions(module) for value in get_partial_values(host) for use in value.uses)
    calls = (
        (use.operation.callee.string_value(), use.index) for use in uses if isinstance(use.operation, domain.LaunchOp)
    )
    return {kernels[name].parameters[index] for name, index in calls if name in kernels}


@dataclass
class LowerKernelPattern(RewritePattern):
    target: Target
    partial_parameters: set[SSAValue]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: domain.FuncOp, rewriter: PatternRewriter) -> None:
        state = Lowering(op, self.target)
        state.partial_parameters = self.partial_parameters
        for inner in op.walk():
            if isinstance(inner, SharedOp):
                # A swizzle is a function of the address bits, so the buffer is aligned to the pattern's period.
                alignment = max(128, 8 * get_swizzle(inner.result))
                state.value_map[inner.result] = state.allocate_shared(
                    shape_of(inner.result), dtype_of(inner.result), alignment
                )
            if isinstance(inner, CopyOp) and inner.source in self.partial_parameters:
                raise GaiaError(
                    f"a copy would read past the end of a partial tensor, {inner.source.type}", inner.location
                )
            state.uses_wgmma |= isinstance(inner, MmaOp) and can_use_wgmma(state, inner)
        lower_body(state)
        shared_bytes = state.finalize_shared_memory()
        if self.target.subgroup_size > 1 and (
            prod(state.workgroup_shape) > self.target.max_threads or shared_bytes > self.target.shared_bytes
        ):
            required = f"{prod(state.workgroup_shape)} threads and {shared_bytes} bytes of shared memory"
            available = f"{self.target.max_threads} and {self.target.shared_bytes}"
            raise GaiaError(
                f"a workgroup of @{op.sym_name.data} needs {required}; {self.target.name} has {available}", op.location
            )
        erase_unused_ops(state.body)
        lowered = kernel.FuncOp.of(
            regions=[Region(state.body)],
            location=op.location,
            sym_name=op.sym_name,
            grid=[op.grid_shape[0] * state.cluster_size, *get_ints(op.grid)[1:]],
            group=state.workgroup_shape if state.workgroup_shape != op.workgroup_shape else op.group,
            outputs=op.outputs,
            occupancy=get_int(op.occupancy, 1) if state.mbarriers else op.occupancy,
            shared=shared_bytes or None,
            cluster=2 if state.uses_multicast else state.cluster_size if state.cluster_size > 1 else None,
        )
        rewriter.replace(op, lowered)


@dataclass(frozen=True)
class DomainToKernelPass(ModulePass):
    """Turns each `domain.func` into a `kernel.func` for the target, whichever target it was scheduled for.

    Tiles become vectors of registers, and shared memory is laid out. Where the target lacks shuffles, tensor cores or
    TMA, the same tile ops lower to plain loads, stores and barriers.
    """

    name = "domain-to-kernel"

    target: str = "sm_90a"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = LowerKernelPattern(set_module_target(op, self.target), _find_partial_parameters(op))
        for function in list(op.ops):
            pattern.match_and_rewrite(function, PatternRewriter(function))
