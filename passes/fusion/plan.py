"""The second stage of fusion for one block: plans its kernels, and then rewrites it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import HALF_DTYPES, dtype_of
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.target import Target
from gaia.passes.fusion.gated_matmul import split_gated_matmuls
from gaia.passes.fusion.graph import replace_ops
from gaia.passes.fusion.inlining import ProducerInliner
from gaia.passes.fusion.iteration_space import IterationSpace, choose_iteration_space
from gaia.passes.fusion.kernel_merging import KernelMerger
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.node_emitter import FusedNodeEmitter
from gaia.passes.fusion.planned_kernel import PlannedKernel, get_axis_variables
from gaia.passes.fusion.preprocessing import convert_updates_to_selects, peel_outputs


class FusionPlan:
    """Constructing a plan preprocesses individual nodes. Nothing else changes until `apply`."""

    def __init__(self, block: Block, target: Target) -> None:
        self.block = block
        convert_updates_to_selects(block)
        split_gated_matmuls(block)
        peel_outputs(block)
        operands = {op: get_used_values(op) for op in block.ops if not isinstance(op, FusedOp) or op.first_shift}
        nodes = enumerate(block.ops)
        members = [
            FusionMember(op, position) for position, op in nodes if isinstance(op, FusedOp) and op not in operands
        ]
        escaping_values = {value for values in operands.values() for value in values}
        self.inliner = ProducerInliner(members, escaping_values, target)
        kernels: dict[Operation, PlannedKernel] = {
            kernel.roots[0].member.node: kernel for kernel in self.inliner.plan_kernels()
        }
        self.merger = KernelMerger(kernels.values(), escaping_values, target)
        for op in block.ops:
            if op in kernels:
                self.merger.add_kernel(kernels[op])
            elif op in operands:
                self.merger.graph.add_op(op, operands[op])

    def iter_steps(self) -> Iterator[PlannedKernel | Operation]:
        """Yield the kernels and the other ops of the block in a topological order."""
        return (self.merger.kernel_by_group.get(group, group.ops[0]) for group in self.merger.graph.iter_topological())

    def _find_rounded_members(self) -> set[FusionMember]:
        """Return the members whose 16-bit results must be rounded even when they stay in registers.

        They are those that several kernels compute, or whose result both leaves the block and is read in its own
        kernel. Their producers in those kernels are included: x - max(x) must round both or neither.
        """
        kernels = [set(kernel.members) for kernel in self.merger.kernel_by_group.values()]
        counts = Counter(member for members in kernels for member in members)
        rounded = {member for member, count in counts.items() if count > 1}
        for kernel in self.merger.kernel_by_group.values():
            inputs = {tensor for root in kernel.roots for tensor in root.inputs}
            results = inputs.intersection(self.inliner.escaping_values, self.merger.get_stored_outputs(kernel.roots))
            rounded.update(self.inliner.producers[tensor] for tensor in results if dtype_of(tensor) in HALF_DTYPES)
        for members in kernels:
            worklist = list(members & rounded)
            while worklist:
                sources = {self.inliner.producers.get(tensor) for tensor in worklist.pop().node.inputs}
                worklist += (unvisited := (members & sources) - rounded)
                rounded |= unvisited
        return rounded

    def apply(self) -> None:
        rounded_members = self._find_rounded_members()
        ops: list[Operation] = []
        results: list[tuple[SSAValue, SSAValue]] = []
        for step in self.iter_steps():
            if isinstance(step, PlannedKernel):
                space = choose_iteration_space(step)
                outputs = self.merger.get_stored_outputs(step.roots)
                if _is_unchanged(step, space):
                    step = step.roots[0].member.node
                else:
                    step = FusedNodeEmitter(step, self.inliner.producers, rounded_members).build_node(space, outputs)
                    results += zip(outputs, step.results, strict=True)
            ops.append(step)
        replace_ops(self.block, ops, results)


def _is_unchanged(kernel: PlannedKernel, space: IterationSpace) -> bool:
    root, *others = kernel.roots
    member = root.member
    has_same_axes = [*space.parallel_axes, *space.reduction_axes] == [
        (axis,) for axis in get_axis_variables(member.axes)
    ]
    has_same_loads = {op.source for op, _ in member.summary.loads} == set(root.inputs)
    is_complete = len(root.outputs) == len(member.node.results) and all(axis.terms for axis in member.axes)
    return has_same_axes and has_same_loads and is_complete and not others and not root.inlined_members
