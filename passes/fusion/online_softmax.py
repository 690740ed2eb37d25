"""Online softmax, which saves one of the three passes over a row that does not fit in registers."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.index import count_iterations
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.cloning import AxisBindings, BodyCloner, clone_node
from gaia.dialects.opnode.matching import match_accumulate, match_softmax_numerator
from gaia.passes.analysis.schedule_queries import ScheduleAwarePass, ScheduleQueries
from gaia.passes.sweeping import sweep


@dataclass
class OnlineSoftmaxPattern(RewritePattern):
    max_resident_length: int

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fused.FusedOp, rewriter: PatternRewriter) -> None:
        if count_iterations(op.reduction_axes) <= self.max_resident_length:
            return
        terms = {total: match_accumulate(total, "sum") for inner in op.body.block.ops for total in inner.results}
        matches = {total: pair for total, term in terms.items() if term and (pair := match_softmax_numerator(term))}

        def override_values(cloner: BodyCloner, point: AxisBindings) -> None:
            for total, (x, maximum) in matches.items():
                value = cloner.get_scalar(x)
                online_maximum, online_sum = cloner.builder.emit_accumulate("softmax", value, value.as_scalar(1))
                # With an infinite maximum, the sum as written has a term of inf - inf.
                cloner.value_map[maximum] = online_maximum
                cloner.value_map[total] = online_sum + (online_maximum - online_maximum)

        if matches:
            rewriter.replace(op, [], clone_node(op, op.reduction_axes, op.inits_by_output, override_values).results)


@dataclass(frozen=True)
class OnlineSoftmaxPass(ScheduleAwarePass):
    """Computes max(x) and sum(exp(x - max(x))) in one pass, in each `opnode.fused` whose rows exceed the registers."""

    name = "online-softmax"

    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None:
        if not queries.target.is_cpu:
            sweep(module, OnlineSoftmaxPattern(queries.get_max_resident_length()), fused.FusedOp)
