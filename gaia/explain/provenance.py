"""Tracks a program through the passes, to find each kernel's source lines and the reasons for its fusion boundaries.

A pass that replaces a tensor preserves its name hint, so each tensor gets a unique name that identifies it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from xdsl.dialects import func, gpu, scf
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from gaia.dialects import domain, kernel, make_context
from gaia.dialects.domain.host import CallOp
from gaia.dialects.operation import get_terminator
from gaia.dialects.opnode import FusedOp
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.fusion.report import collect_source_lines, iter_boundary_reasons
from gaia.passes.pipeline import TIERS, run_pass
from gaia.runtime.plan import ValueSpec, get_value_spec

type SourceLine = tuple[str, int]
"""A file and a line."""

_INPUT_IR_REASON = "the boundary is in the input IR"
_CONTROL_FLOW_REASON = "it passes into or out of a loop or branch"
_REASONS_BY_PASS = {
    "split-reductions": "the reduction has too few rows to fill the device, so it is split",
    "pack-operands": "an operand is packed or checked for the matmul",
    "schedule": "it is scratch memory that must be zero-initialized",
    "schedule-scatters": "the scatter is done in stages",
}


@dataclass(frozen=True)
class KernelDependency:
    """A tensor that one kernel stores and another loads."""

    tensor: str
    """Its name in the report's IR."""
    spec: ValueSpec
    producer: str
    """The name of the kernel that stores it."""
    reason: str


@dataclass
class KernelProvenance:
    """What the upper tiers record about a kernel. It is empty if the input IR is below those tiers."""

    function: domain.FuncOp | None = None
    lines: set[SourceLine] = field(default_factory=set)
    dependencies: dict[tuple[str, ValueSpec, str], str] = field(default_factory=dict)
    """By producer, type and reason: the name of the first such tensor."""


def _iter_host_ops(module: ModuleOp) -> Iterator[Operation]:
    return (op for block in get_host_blocks(module) for op in block.ops)


def _get_forwarded_values(value: SSAValue) -> Sequence[SSAValue]:
    """Return the values that a host op, other than a kernel call, can forward as `value`."""
    assert isinstance(value, OpResult | BlockArgument)
    owner = value.op if isinstance(value, OpResult) else value.block.parent_op()
    if owner is None or isinstance(owner, func.FuncOp):
        return ()
    yielded = [get_terminator(block).operands for region in owner.regions for block in region.blocks]
    if isinstance(owner, scf.ForOp):
        index = value.index - isinstance(value, BlockArgument)
        return owner.iter_args[index], yielded[0][index]
    if isinstance(owner, scf.WhileOp):
        if value.owner is owner.before_region.block:
            return owner.arguments[value.index], yielded[1][value.index]
        return (yielded[0][value.index + 1],)
    return [operands[value.index] for operands in yielded] or owner.operands


def _iter_producers(tensor: SSAValue) -> Iterator[tuple[CallOp, SSAValue]]:
    """Yield each kernel call, with its result, that can reach `tensor` through control flow."""
    worklist = [tensor]
    for value in worklist:
        if isinstance(value.owner, CallOp):
            yield value.owner, value
        elif isinstance(value.type, TensorType):
            worklist += [source for source in _get_forwarded_values(value) if source not in worklist]


class ProvenanceTracker:
    """Runs the pipeline on a copy of `module`. `passes_until(tier)` returns the passes up to `tier`."""

    def __init__(self, module: ModuleOp, target: str, passes_until: Callable[[str], Sequence[ModulePass]]) -> None:
        self.tiers: dict[str, ModuleOp] = {}
        self.provenance: dict[str, KernelProvenance] = {}
        """By the name that a kernel has before it is outlined."""
        self.outlined_names: dict[str, str] = {}
        self._defining_passes: dict[str, str] = {}
        self._reasons: dict[str, dict[str | None, str]] = {}
        """By a tensor's name, and then by that of a result of a kernel that consumes it."""
        self._lines: dict[str | None, Sequence[SourceLine]] = {}
        self._fresh_names = (f"t{index}" for index in count())

        module = module.clone()
        context = make_context()
        pass_count = 0
        for tier in TIERS:
            passes = passes_until(tier)
            for module_pass in passes[pass_count:]:
                self._record_before_pass(module_pass.name, module, target)
                kernels = [op.sym_name.data for op in module.ops if isinstance(op, kernel.FuncOp)]
                run_pass(module_pass, context, module)
                if self._defining_passes:
                    self._name_tensors(module, module_pass.name)
                if module_pass.name == "outline":
                    outlined = (op.sym_name.data for op in module.walk() if isinstance(op, gpu.FuncOp))
                    self.outlined_names = dict(zip(kernels, outlined, strict=False))
            pass_count = len(passes)
            self.tiers[tier] = module.clone()

    def _record_before_pass(self, name: str, module: ModuleOp, target: str) -> None:
        if name == "fuse-barriers":
            self._name_tensors(module, "")
            for tensor, outputs, reason in iter_boundary_reasons(module, target):
                if tensor.name_hint:
                    reasons_by_consumer = self._reasons.setdefault(tensor.name_hint, {})
                    reasons_by_consumer.update((output.name_hint, reason) for output in outputs)
        elif name == TIERS["domain"][0]:
            for node in (op for op in _iter_host_ops(module) if isinstance(op, FusedOp)):
                lines = collect_source_lines([node])
                self._lines.update((result.name_hint, lines) for result in node.results)
        elif name == "plan-memory":
            for call in (op for op in _iter_host_ops(module) if isinstance(op, CallOp)):
                self._record_call(call)
        elif name == "domain-to-kernel":
            for function in (op for op in module.ops if isinstance(op, domain.FuncOp)):
                self.provenance.setdefault(function.sym_name.data, KernelProvenance()).function = function.clone()

    def _name_tensors(self, module: ModuleOp, pass_name: str) -> None:
        used_names: set[str] = set()
        kernel_ops = (op for op in _iter_host_ops(module) if isinstance(op, FusedOp | CallOp))
        for tensor in (result for op in kernel_ops for result in op.results):
            name = tensor.name_hint
            if not name or name in used_names:
                name = tensor.name_hint = next(
                    fresh for fresh in self._fresh_names if fresh not in self._defining_passes
                )
            used_names.add(name)
            self._defining_passes.setdefault(name, pass_name)

    def _record_call(self, call: CallOp) -> None:
        provenance = self.provenance.setdefault(call.callee.string_value(), KernelProvenance())
        provenance.lines.update(line for result in call.results for line in self._lines.get(result.name_hint, ()))
        for tensor in call.operands:
            for producer, stored in _iter_producers(tensor):
                reason = (
                    self._get_boundary_reason(stored, call)
                    if producer.parent is call.parent and stored is tensor
                    else _CONTROL_FLOW_REASON
                )
                key = producer.callee.string_value(), get_value_spec(stored.type), reason
                provenance.dependencies.setdefault(key, stored.name_hint)

    def _get_boundary_reason(self, tensor: SSAValue, call: CallOp) -> str:
        reasons_by_consumer = self._reasons.get(tensor.name_hint, {})
        for result in call.results:
            if result.name_hint in reasons_by_consumer:
                return reasons_by_consumer[result.name_hint]
        if reasons_by_consumer:  # A later pass has split the consumer, or merged it with another kernel.
            return next(iter(reasons_by_consumer.values()))
        pass_name = self._defining_passes.get(tensor.name_hint)
        if pass_name == "fuse-barriers":
            return "it is a result that fusion gave a kernel of its own"
        return (
            f"{pass_name}: {_REASONS_BY_PASS.get(pass_name, 'the pass made this tensor')}"
            if pass_name
            else _INPUT_IR_REASON
        )
