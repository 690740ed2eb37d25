"""Groups the work of a fused node into passes over its reduction axes."""

from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.passes.analysis.accesses import AccessAnalysis


@dataclass
class ReductionPass:
    """One loop over the reduction axes."""

    accumulates: list[fused.AccumulateOp] = field(default_factory=list)
    effects: list[Operation] = field(default_factory=list)
    prefixes: dict[fused.PrefixOp, None] = field(default_factory=dict)
    """The scans on which `accumulates` and `effects` depend, as an ordered set."""


def plan_reduction_passes(accesses: AccessAnalysis) -> list[ReductionPass]:
    """Assign each reduction, store and check along the reduction axes to the first pass that has its operands."""
    reduction_axes = frozenset(accesses.node.reduction_axes)
    passes = list[ReductionPass]()
    pass_indices: dict[SSAValue, int] = {}
    prefixes: dict[SSAValue, dict[fused.PrefixOp, None]] = {}
    for op in accesses.node.body.block.ops:
        used = get_used_values(op)
        pass_index = max((pass_indices.get(value, 0) for value in used), default=0)
        required_prefixes = {prefix: None for value in used for prefix in prefixes.get(value, ())}
        is_accumulate = isinstance(op, fused.AccumulateOp)
        if is_accumulate or (
            has_effects(op) and any(accesses.axes_of.get(value, frozenset()) & reduction_axes for value in used)
        ):
            passes += [ReductionPass() for _ in range(len(passes), pass_index + 1)]
            passes[pass_index].prefixes.update(required_prefixes)
            if isinstance(op, fused.AccumulateOp):
                passes[pass_index].accumulates.append(op)
            else:
                passes[pass_index].effects.append(op)
        pass_indices.update(dict.fromkeys(op.results, pass_index + is_accumulate))
        if not is_accumulate:
            prefixes.update(
                dict.fromkeys(
                    op.results, {**required_prefixes, op: None} if isinstance(op, fused.PrefixOp) else required_prefixes
                )
            )
    return passes
