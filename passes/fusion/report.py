"""Reports the kernels that fusion makes of a program, and the reason for each boundary between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import bytes_of, dtype_of
from gaia.dialects.index import Index, count_iterations
from gaia.dialects.index.solving import count_assignments
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import ElementwiseOp, FusedOp
from gaia.dialects.opnode.fused import ApplyOp, ShiftOp
from gaia.dialects.target import get_target
from gaia.passes.decomposition.expand_classes import ExpandClassesPass
from gaia.passes.decomposition.tensorop_to_opnode import TensorOpToOpNodePass
from gaia.passes.fusion.elementwise import fuse_block
from gaia.passes.fusion.fuse_stencils import FuseStencilsPass
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.fusion.node_emitter import collect_member_names
from gaia.passes.fusion.plan import FusionPlan
from gaia.passes.fusion.planned_kernel import FusionRoot, PlannedKernel

_STENCIL_REASON = "a stencil of several steps fuses no further"


@dataclass(frozen=True)
class FusionBoundary:
    """A value that one kernel stores and another loads."""

    type: str
    producer: int
    """The index of the kernel that stores it."""
    reason: str


@dataclass(frozen=True)
class KernelReport:
    members: tuple[str, ...]
    """The names of the ops that it replaces."""
    lines: tuple[tuple[str, int], ...]
    """The file and line of each of those ops."""
    bytes_before: int
    """The size of the operands and results of its members, if each were a kernel."""
    bytes_after: int
    cuts: tuple[FusionBoundary, ...]
    """Why it is not fused with the kernels whose results it loads."""


def fusion_plan(module: ModuleOp, target: str) -> list[KernelReport]:
    """Return the kernels that fusion makes of a `tensorop` or `opnode` program, before reductions are split.

    They are listed block by block, in execution order. `module` is not changed.
    """
    module = module.clone()
    TensorOpToOpNodePass().apply(Context(), module)
    unfused_bytes: dict[FusedOp, int] = {}
    for block in get_host_blocks(module):
        op_bytes = {
            op: sum(map(bytes_of, {*op.operands, op.result})) for op in block.ops if isinstance(op, ElementwiseOp)
        }
        unfused_bytes.update({node: sum(op_bytes[op] for op in ops) for node, ops in fuse_block(block).items()})
    ExpandClassesPass().apply(Context(), module)
    FuseStencilsPass(target).apply(Context(), module)
    plans = [FusionPlan(block, get_target(target)) for block in get_host_blocks(module)]
    kernels = [
        (plan, step) for plan in plans for step in plan.iter_steps() if isinstance(step, PlannedKernel | FusedOp)
    ]
    kernel_indices = {output: index for index, (_, kernel) in enumerate(kernels) for output in _get_outputs(kernel)}
    return [
        _report_kernel(plan, kernel, unfused_bytes, kernel_indices)
        if isinstance(kernel, PlannedKernel)
        else _report_stencil(kernel, kernel_indices)
        for plan, kernel in kernels
    ]


def iter_boundary_reasons(module: ModuleOp, target: str) -> Iterator[tuple[SSAValue, Sequence[SSAValue], str]]:
    """Yield each loaded tensor, the outputs of the kernel that loads it, and why it is not fused.

    `module` must be the input of `fuse-barriers`. The values are those of a clone, with the same name hints.
    """
    for block in get_host_blocks(module.clone()):
        plan = FusionPlan(block, get_target(target))
        for step in plan.iter_steps():
            if isinstance(step, FusedOp):
                yield from ((tensor, step.results, _STENCIL_REASON) for tensor in get_used_values(step))
            elif isinstance(step, PlannedKernel):
                produced = _get_outputs(step)
                for root in step.roots:
                    loaded = (tensor for tensor in (*root.inputs, *root.inits) if tensor not in produced)
                    yield from ((tensor, produced, _explain_boundary(plan, root, tensor)) for tensor in loaded)


def _get_outputs(kernel: PlannedKernel | FusedOp) -> Sequence[SSAValue]:
    return (
        kernel.results if isinstance(kernel, FusedOp) else [output for root in kernel.roots for output in root.outputs]
    )


def collect_source_lines(nodes: Sequence[Operation]) -> tuple[tuple[str, int], ...]:
    locations = (op.location for node in nodes for op in node.walk())
    return tuple(
        sorted(
            {
                (location.filename.data, location.line.data)
                for location in locations
                if isinstance(location, FileLineColLoc)
            }
        )
    )


def _report_stencil(node: FusedOp, kernel_indices: Mapping[SSAValue, int]) -> KernelReport:
    """Report a node with shifts. Before fusion, each of its operators and shifts counts as a kernel."""
    axes_of = node.compute_axis_dependences()
    values = (
        value for op in node.body.block.ops if isinstance(op, ApplyOp | ShiftOp) for value in (*op.operands, op.result)
    )
    bytes_before = sum(dtype_of(value).itemsize * count_iterations(axes_of[value]) for value in values)
    boundaries = (
        FusionBoundary(str(tensor.type), kernel_indices[tensor], _STENCIL_REASON)
        for tensor in node.inputs
        if tensor in kernel_indices
    )
    bytes_after = sum(map(bytes_of, (*node.inputs, *node.results)))
    return KernelReport(
        tuple(collect_member_names([node])), collect_source_lines([node]), bytes_before, bytes_after, tuple(boundaries)
    )


def _report_kernel(
    plan: FusionPlan,
    kernel: PlannedKernel,
    unfused_bytes: Mapping[FusedOp, int],
    kernel_indices: Mapping[SSAValue, int],
) -> KernelReport:
    nodes = [member.node for member in kernel.members]
    produced = {output for root in kernel.roots for output in root.outputs}
    boundaries = {
        tensor: FusionBoundary(str(tensor.type), kernel_indices[tensor], _explain_boundary(plan, root, tensor))
        for root in kernel.roots
        for tensor in (*root.inputs, *root.inits)
        if tensor in kernel_indices and tensor not in produced
    }
    return KernelReport(
        tuple(collect_member_names(nodes)),
        collect_source_lines(nodes),
        sum(unfused_bytes.get(node) or sum(map(bytes_of, (*node.inputs, *node.results))) for node in nodes),
        _count_traffic_bytes(kernel, produced, plan.merger.get_stored_outputs(kernel.roots)),
        tuple(boundaries.values()),
    )


def _explain_boundary(plan: FusionPlan, root: FusionRoot, tensor: SSAValue) -> str:
    if (producer := plan.inliner.producers.get(tensor)) is None:
        is_stencil = isinstance(tensor.owner, FusedOp) and tensor.owner.parent is plan.block
        return _STENCIL_REASON if is_stencil else "it comes from outside the loop or branch"
    if tensor not in root.inputs:
        return "the kernel updates part of it"
    inlining_reason = plan.inliner.rejection_reasons[producer]
    merging_reason = plan.merger.rejection_reasons[root, tensor]
    return f"not recomputed: {inlining_reason}; not joined: {merging_reason}"


def _count_traffic_bytes(kernel: PlannedKernel, produced: set[SSAValue], stored_outputs: Sequence[SSAValue]) -> int:
    """Each element that the kernel loads or stores counts once."""
    addresses: dict[SSAValue, set[Index]] = {}
    for access in kernel.loads + kernel.stores:
        if access.tensor in stored_outputs or access.tensor not in produced:
            addresses.setdefault(access.tensor, set()).add(access.address)
    return sum(
        min(
            bytes_of(tensor),
            sum(count_assignments(address.variables) for address in tensor_addresses) * dtype_of(tensor).itemsize,
        )
        for tensor, tensor_addresses in addresses.items()
    )
