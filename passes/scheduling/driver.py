"""The schedule driver: the two types of rule, and the `Scheduler` that applies them to a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from gaia.dialects import tensorop
from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import I32, DType, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import delinearize
from gaia.dialects.opnode import FusedOp
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.structural_key import compute_structural_key
from gaia.dialects.program import get_host_functions
from gaia.dialects.target import Target, TargetKind
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig
from gaia.passes.scheduling.common.retry import FIRST_ATTEMPT
from gaia.passes.scheduling.in_place import find_reuse_pairs
from gaia.passes.scheduling.registry import KernelRegistry
from gaia.passes.sweeping import sweep


@dataclass(frozen=True)
class ScheduleRule[Config]:
    """Turns one `opnode.fused` node into one kernel. The `schedule` pass uses the first rule that applies to a node."""

    name: str
    choose_config: Callable[[AccessAnalysis, Target, int], Config | None]
    """Takes the analysis of a node (which is its `node`), the target and a candidate index. Returns None if the rule
    does not apply. Candidate 0 has the lowest estimated cost; a rule with one configuration ignores the index."""
    emit_kernel: Callable[[KernelBuilder, Config], LaunchConfig]
    """Emits the tile ops of one workgroup, and returns the number and size of the workgroups."""


@dataclass(frozen=True)
class SubgraphRule:
    """Replaces a named op or several nodes by kernels, or one node by several. It runs before any `ScheduleRule`."""

    pass_name: str
    """The pass that applies the rule."""
    rewrite_module: Callable[[Scheduler], None]


type Rule = ScheduleRule[Any] | SubgraphRule

_registered_rules: dict[TargetKind, list[ScheduleRule[Any]]] = {kind: [] for kind in TargetKind}


def register_schedule(rule: ScheduleRule[Any], kind: TargetKind) -> None:
    """Adds `rule` for targets of `kind`, with priority over the built-in `ScheduleRule`s and earlier registrations.

    It replaces a registered rule of the same name, so a plugin may be imported twice.
    """
    _registered_rules[kind] = [rule, *(other for other in _registered_rules[kind] if other.name != rule.name)]


def has_registered_schedules() -> bool:
    """Whether a plugin has added a rule, so that generated code depends on more than Gaia's own source."""
    return any(_registered_rules.values())


@dataclass(frozen=True)
class _NodeKernel:
    """What a call needs to know about the kernel of a node."""

    name: str
    reuse_pairs: list[int]
    scratch_types: list[tuple[Shape, DType]]
    has_retry: bool


class Scheduler(RewritePattern):
    """Applies a table of rules to a module. As a pattern, it replaces one node by a call of its kernel."""

    def __init__(self, module: ModuleOp, target: Target, rules: Sequence[Rule], candidate_index: int = 0) -> None:
        self.module = module
        self.target = target
        self.registry = KernelRegistry(module)
        self._rules = [*_registered_rules[target.kind], *rules]
        self._candidate_index = candidate_index

    def schedule_subgraphs(self, pass_name: str) -> None:
        """Applies the `SubgraphRule`s of the pass `pass_name`."""
        for rule in self._rules:
            if isinstance(rule, SubgraphRule) and rule.pass_name == pass_name:
                rule.rewrite_module(self)

    def schedule_nodes(self) -> None:
        """Applies a `ScheduleRule` to every remaining node."""
        for function in get_host_functions(self.module):
            sweep(function, self, FusedOp)

    def emit_kernel(self, kernel: KernelBuilder) -> LaunchConfig:
        """Emits the body of `kernel` with the first `ScheduleRule` that applies to its node."""
        for rule in self._rules:
            if isinstance(rule, ScheduleRule):
                config = rule.choose_config(kernel.accesses, self.target, self._candidate_index)
                if config is not None:
                    return rule.emit_kernel(kernel, config)
        raise GaiaError(f"no schedule rule applies on target '{self.target.name}'", kernel.node.location)

    def emit_zeros(self, shape: Shape, dtype: DType, before: Operation) -> SSAValue:
        """Inserts a call of a kernel that fills a tensor with zeros before the op `before`, and returns the tensor."""
        builder = NodeBuilder(before.location)
        (index,) = builder.add_parallel_axes([prod(shape)])
        builder.emit_store(builder.add_output(shape, dtype), delinearize(index, shape), builder.emit_literal(0, dtype))
        node = builder.build_node(["zeros"])
        Rewriter.insert_op(node, InsertPoint.before(before))
        results = self._emit_calls(node)
        Rewriter.replace_op(node, [], results)
        return results[0]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FusedOp, rewriter: PatternRewriter) -> None:
        rewriter.replace(op, [], self._emit_calls(op))

    def _define_kernel(self, node: FusedOp) -> _NodeKernel:
        kernel = KernelBuilder(node, self.target)
        launch = self.emit_kernel(kernel)
        output_count = len(node.results) + len(kernel.scratch_types)
        name = self.registry.define_kernel(kernel.block, launch, output_count, [node])
        reuse_pairs = find_reuse_pairs(kernel.accesses) if launch.is_pointwise else []
        return _NodeKernel(name, reuse_pairs, kernel.scratch_types, kernel.retry is not None)

    def _emit_calls(self, node: FusedOp) -> Sequence[SSAValue]:
        """Inserts the calls that compute `node` before it, and returns the values of its results."""
        kernel = self.registry.get_or_define(node, compute_structural_key(node), lambda: self._define_kernel(node))
        scratch = [self.emit_zeros(shape, dtype, node) for shape, dtype in kernel.scratch_types]
        result_types = [*node.result_types, *(tensor.type for tensor in scratch)]
        inits = {**node.inits_by_output, **dict(enumerate(scratch, len(node.results)))}

        def emit_call(*status: SSAValue, inits: dict[int, SSAValue]) -> Sequence[SSAValue]:
            inputs = [*node.inputs, *status]
            return self.registry.emit_call(
                kernel.name, inputs, result_types, before=node, inits=inits, reuse_pairs=kernel.reuse_pairs
            ).results

        if not kernel.has_retry:
            return emit_call(inits=inits)[: len(node.results)]
        first_status = tensorop.ConstantOp.of(
            to=scratch[-1].type, location=node.location, kind="dense", literal=DenseAttr.of([FIRST_ATTEMPT], I32)
        )
        Rewriter.insert_op(first_status, InsertPoint.before(node))
        *outputs, second_status = emit_call(first_status.result, inits=inits)
        return emit_call(second_status, inits=dict(enumerate(outputs)))[: len(node.results)]
