"""The built-in schedule rules of each kind of target, in priority order."""

from collections.abc import Callable, Mapping, Sequence

from gaia.dialects.opnode import fused
from gaia.dialects.target import Target, TargetKind
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig
from gaia.passes.scheduling.common.stencil import emit_stencil
from gaia.passes.scheduling.cpu import attention as cpu_attention
from gaia.passes.scheduling.cpu import elementwise as cpu_elementwise
from gaia.passes.scheduling.cpu import matmul as cpu_matmul
from gaia.passes.scheduling.cpu import matmul_tiles as cpu_matmul_tiles
from gaia.passes.scheduling.cpu import reduction as cpu_reduction
from gaia.passes.scheduling.cpu import reduction_tiles as cpu_reduction_tiles
from gaia.passes.scheduling.cpu import scatter as cpu_scatter
from gaia.passes.scheduling.driver import Rule, ScheduleRule, SubgraphRule
from gaia.passes.scheduling.gpu.all_pairs import choose_all_pairs_config, emit_all_pairs
from gaia.passes.scheduling.gpu.attention import AttentionConfig, emit_attention
from gaia.passes.scheduling.gpu.attention_tiles import choose_attention_config
from gaia.passes.scheduling.gpu.elementwise import choose_elementwise_config, emit_elementwise
from gaia.passes.scheduling.gpu.matmul import MatmulConfig, emit_matmul
from gaia.passes.scheduling.gpu.matmul_tiles import choose_matmul_config
from gaia.passes.scheduling.gpu.reduction import emit_reduction
from gaia.passes.scheduling.gpu.reduction_tiles import choose_reduction_config
from gaia.passes.scheduling.gpu.scan import choose_scan_config, emit_scan
from gaia.passes.scheduling.gpu.scatter import choose_scatter_config, emit_scatter
from gaia.passes.scheduling.gpu.sliding_window import choose_sliding_window_config, emit_sliding_window
from gaia.passes.scheduling.gpu.transpose import choose_transpose_config, emit_transpose
from gaia.passes.scheduling.schedule_chains import schedule_cpu_chains, schedule_gpu_chains
from gaia.passes.scheduling.schedule_decoding import schedule_cpu_decode_ops, schedule_gpu_decode_ops
from gaia.passes.scheduling.schedule_layers import schedule_fused_mlps
from gaia.passes.scheduling.schedule_scatters import schedule_bucketed_scatters
from gaia.passes.scheduling.schedule_sorts import schedule_cpu_sorts, schedule_gpu_sorts

type _NodePredicate = Callable[[fused.FusedOp], bool]


def _make_rule[Config](
    name: str,
    choose_config: Callable[[AccessAnalysis, Target], Config | None],
    emit_kernel: Callable[[KernelBuilder, Config], LaunchConfig],
    requires: _NodePredicate = lambda _: True,
) -> ScheduleRule[Config]:
    """Returns a rule with a single candidate configuration, for the nodes that satisfy `requires`."""
    return ScheduleRule(
        name,
        lambda accesses, target, _: choose_config(accesses, target) if requires(accesses.node) else None,
        emit_kernel,
    )


def _make_unconfigured_rule(
    name: str, emit_kernel: Callable[[KernelBuilder], LaunchConfig], requires: _NodePredicate
) -> ScheduleRule[bool]:
    """Returns a rule whose `emit_kernel` chooses its own tiles, for the nodes that satisfy `requires`."""
    return _make_rule(name, lambda _accesses, _target: True, lambda kernel, _: emit_kernel(kernel), requires)


def _add_early_exit[Config](rule: ScheduleRule[Config]) -> ScheduleRule[Config]:
    """Returns `rule` with its whole kernel under the node's uniform guards."""

    def emit_kernel(kernel: KernelBuilder, config: Config) -> LaunchConfig:
        launches = [LaunchConfig(1, 1)]  # The body is not emitted if a guard is statically false.
        guards = kernel.find_uniform_guards()
        kernel.builder.emit_if(guards, (), lambda _: launches.append(rule.emit_kernel(kernel, config)))
        return launches[-1]

    return ScheduleRule(rule.name, rule.choose_config, emit_kernel)


def _is_stencil(node: fused.FusedOp) -> bool:
    return bool(node.first_shift)


def _is_map(node: fused.FusedOp) -> bool:
    return node.is_map


def _has_no_reduction(node: fused.FusedOp) -> bool:
    return not node.reduction_axes and not any(isinstance(op, fused.ReductionAxesOp) for op in node.body.block.ops)


def _is_scatter(node: fused.FusedOp) -> bool:
    return _has_no_reduction(node) and any(store.combiner for store in node.iter_stores())


def _choose_gpu_attention(
    accesses: AccessAnalysis, target: Target, candidate_index: int
) -> tuple[AttentionProblem, AttentionConfig] | None:
    problem = AttentionProblem.match_node(accesses)
    if problem and (config := choose_attention_config(problem, target, candidate_index)):
        return problem, config
    return None


def _choose_gpu_matmul(accesses: AccessAnalysis, target: Target, candidate_index: int) -> MatmulConfig | None:
    problem = MatmulProblem.match_node(accesses)
    return choose_matmul_config(problem, target, candidate_index) if problem else None


def _choose_cpu_attention(accesses: AccessAnalysis, target: Target) -> AttentionProblem | None:
    problem = AttentionProblem.match_node(accesses)
    return problem if problem and cpu_attention.is_supported_on_cpu(problem) else None


def _choose_cpu_matmul(accesses: AccessAnalysis, target: Target) -> cpu_matmul.CpuMatmulConfig | None:
    matmul = match_matmul(accesses.node)
    return cpu_matmul_tiles.choose_matmul_config(accesses, matmul, target) if matmul else None


def _choose_cpu_reduction(accesses: AccessAnalysis, target: Target) -> cpu_reduction.CpuReductionConfig:
    return cpu_reduction_tiles.choose_reduction_config(accesses)


_STENCIL = _make_unconfigured_rule("stencil", emit_stencil, requires=_is_stencil)

SCHEDULE_RULES: Mapping[TargetKind, Sequence[Rule]] = {
    TargetKind.GPU: [
        SubgraphRule("schedule-decoding", schedule_gpu_decode_ops),
        SubgraphRule("schedule-scatters", schedule_bucketed_scatters),
        SubgraphRule("schedule-sorts", schedule_gpu_sorts),
        SubgraphRule("schedule-chains", schedule_gpu_chains),
        SubgraphRule("schedule-layers", schedule_fused_mlps),
        _STENCIL,
        ScheduleRule("attention", _choose_gpu_attention, lambda kernel, choice: emit_attention(kernel, *choice)),
        _make_rule("sliding-window", choose_sliding_window_config, emit_sliding_window),
        _make_rule("scatter", choose_scatter_config, emit_scatter, requires=_is_map),
        _make_rule("transpose", choose_transpose_config, emit_transpose, requires=_is_map),
        _make_rule("elementwise", choose_elementwise_config, emit_elementwise, requires=_is_map),
        ScheduleRule("matmul", _choose_gpu_matmul, emit_matmul),
        _make_rule("all-pairs", choose_all_pairs_config, emit_all_pairs),
        _make_rule("scan", choose_scan_config, emit_scan),
        _make_rule("reduction", choose_reduction_config, emit_reduction),
    ],
    TargetKind.CPU: [
        SubgraphRule("schedule-decoding", schedule_cpu_decode_ops),
        SubgraphRule("schedule-sorts", schedule_cpu_sorts),
        SubgraphRule("schedule-chains", schedule_cpu_chains),
        _STENCIL,
        _add_early_exit(_make_unconfigured_rule("scatter", cpu_scatter.emit_scatter, requires=_is_scatter)),
        _add_early_exit(_make_unconfigured_rule("elementwise", cpu_elementwise.emit_elementwise, _has_no_reduction)),
        _add_early_exit(_make_rule("attention", _choose_cpu_attention, cpu_attention.emit_attention)),
        _add_early_exit(_make_rule("matmul", _choose_cpu_matmul, cpu_matmul.emit_matmul)),
        _add_early_exit(_make_rule("reduction", _choose_cpu_reduction, cpu_reduction.emit_reduction)),
    ],
}
