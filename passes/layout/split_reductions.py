"""Spreads a few long reductions over the whole device. For a matmul, this is split-K."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.matmul import MatmulMatch, match_matmul
from gaia.passes.analysis.schedule_queries import ScheduleAwarePass, ScheduleQueries
from gaia.passes.fusion import costs
from gaia.passes.fusion.inlining import ProducerInliner
from gaia.passes.fusion.member import FusionMember
from gaia.passes.layout.reduction_splitter import ReductionRounds, ReductionSplit, ReductionSplitter
from gaia.passes.sweeping import sweep

_MATMUL_TILE_EXTENT = 128
"""About the M and N extents of one workgroup's tile."""

_MIN_K_PER_SPLIT = 512
"""A split with a smaller K spends more on storing its tile than it gains."""

_SPLIT_ALIGNMENT_ELEMENTS = 64
"""Splits start at multiples of this, so that vectors and tiles stay aligned."""

_MAX_SMALL_TILE_ELEMENTS = 32 * 32
"""An SM hides the latency of a matmul tile this small by running several workgroups."""

_GPU_WORKGROUPS_PER_SM = 8

_CPU_WORKGROUPS_PER_CORE = 4
"""Fewer than on a GPU, since a core needs no extra workgroups to hide latency."""

_CPU_LAUNCH_COST_FACTOR = 8
"""How many times longer a launch takes on a CPU than on a GPU."""


@dataclass(frozen=True)
class SplitReductionsPass(ScheduleAwarePass):
    """Replaces each `opnode.fused` node whose reductions are too few and too long for the target by several nodes.

    The splits are reduced in parallel (split-K, for a matmul), and their partial results are combined in a fixed order.
    A scan then runs again on each split, starting from the total of those before it.
    """

    name = "split-reductions"

    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None:
        sweep(module, SplitReductionPattern(queries), FusedOp)


@dataclass
class SplitReductionPattern(RewritePattern):
    queries: ScheduleQueries

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FusedOp, rewriter: PatternRewriter) -> None:
        if (split := choose_reduction_split(op, self.queries)) is None:
            return
        accesses = AccessAnalysis(op)
        is_matmul = match_matmul(op) is not None
        order = accesses.sort_by_stride(op.parallel_axes, accesses.find_primary_access(accesses.stores))
        splitter = ReductionSplitter(op, split, is_matmul, order if is_matmul else op.parallel_axes)
        splitter.replace_node(ReductionRounds(op))


def choose_reduction_split(node: FusedOp, queries: ScheduleQueries) -> ReductionSplit | None:
    """Return how to split the reduction axes of `node`, or None to leave them whole."""
    if count_iterations(node.reduction_axes) < 2 * _MIN_K_PER_SPLIT:
        return None
    rounds = ReductionRounds(node)
    matmul = match_matmul(node)
    if (
        not rounds.is_splittable
        or queries.has_single_pass_scan(accesses := AccessAnalysis(node))
        or AttentionProblem.match_node(accesses)
    ):
        return None
    if matmul is None and queries.can_saturate_with_clusters(accesses):
        return None
    if matmul is None:
        split_count, is_split_major = _choose_split_count(node, rounds, queries.target)
    else:
        split_count = _choose_split_k_count(node, matmul, queries.target)
        is_split_major = True
    return (
        _make_split(list(map(extent_of, node.reduction_axes)), split_count, is_split_major)
        if split_count >= 2
        else None
    )


def _choose_split_k_count(node: FusedOp, matmul: MatmulMatch, target: Target) -> int:
    m_size = count_iterations(matmul.m_axes)
    n_size = count_iterations(matmul.n_axes)
    k_size = count_iterations(node.reduction_axes)
    tiles_per_batch = prod(ceil_divide(size, _MATMUL_TILE_EXTENT) for size in (m_size, n_size))
    tile_count = count_iterations(matmul.batch_axes) * tiles_per_batch
    # The partial sums of each term are stored separately, so terms that shared accumulators no longer do.
    is_cheap = k_size >= 8 * _MIN_K_PER_SPLIT and len(matmul.terms) <= 2
    min_split_count = 2 if is_cheap else 4
    if min_split_count * tile_count > target.compute_unit_count or k_size < 4 * _MIN_K_PER_SPLIT:
        return 1
    is_small = not target.is_cpu and m_size * n_size <= _MAX_SMALL_TILE_ELEMENTS
    workgroup_count = target.compute_unit_count * (_GPU_WORKGROUPS_PER_SM if is_small else 1)
    max_split_count = min(workgroup_count // tile_count, k_size // _MIN_K_PER_SPLIT)
    *outer_extents, inner_extent = map(extent_of, node.reduction_axes)
    if max_split_count >= prod(outer_extents) and inner_extent >= _SPLIT_ALIGNMENT_ELEMENTS:
        return max_split_count
    # The axes of a convolution window are split evenly or not at all, so that its taps stay plain matrices.
    even_counts = (
        prod(outer_extents[:axis]) * chunk_count
        for axis, extent in enumerate(outer_extents)
        for chunk_count in range(1, extent + 1)
        if extent % chunk_count == 0
    )
    return max((count for count in even_counts if count <= max_split_count), default=1)


def _choose_split_count(node: FusedOp, rounds: ReductionRounds, target: Target) -> tuple[int, bool]:
    """Return how many splits saturate the device, and whether adjacent elements belong to different rows."""
    row_count = count_iterations(node.parallel_axes)
    reduction_size = count_iterations(node.reduction_axes)
    # A split that reads the input twice is profitable only if most of the device would be idle.
    is_cheap = rounds.is_single_pass and not target.is_cpu
    saturating_workgroups = 2 * target.compute_unit_count if is_cheap else target.compute_unit_count // 2 + 1
    if row_count >= saturating_workgroups * costs.COLUMNS_PER_WORKGROUP:
        return 1, False
    (kernel,) = ProducerInliner([FusionMember(node)], set(node.results), target).plan_kernels()
    rows_per_workgroup = kernel.rows_per_workgroup
    workgroup_count = ceil_divide(row_count, rows_per_workgroup)
    workgroup_elements = reduction_size * rows_per_workgroup * costs.get_element_weight(kernel.instruction_count)
    launch_elements = costs.LONG_REDUCTION_ELEMENTS * (_CPU_LAUNCH_COST_FACTOR if target.is_cpu else 1)
    if workgroup_count >= saturating_workgroups or workgroup_elements <= launch_elements:
        return 1, False
    workgroups_per_unit = _CPU_WORKGROUPS_PER_CORE if target.is_cpu else _GPU_WORKGROUPS_PER_SM
    split_count = min(
        ceil_divide(workgroups_per_unit * target.compute_unit_count, workgroup_count),
        workgroup_elements // (launch_elements // 4),
        reduction_size // _SPLIT_ALIGNMENT_ELEMENTS,
    )
    return split_count, rows_per_workgroup > 1


def _make_split(extents: Sequence[int], split_count: int, is_split_major: bool) -> ReductionSplit:
    """Return about `split_count` splits: the outer axes whole, times chunks of the next, equal if possible."""
    axis = next((axis for axis in range(len(extents)) if prod(extents[: axis + 1]) >= split_count), len(extents) - 1)
    extent = extents[axis]
    chunk_count = max(split_count // prod(extents[:axis]), 1)
    alignment = (
        _SPLIT_ALIGNMENT_ELEMENTS
        if axis == len(extents) - 1 and extent >= chunk_count * _SPLIT_ALIGNMENT_ELEMENTS
        else 1
    )
    even_count = next(
        (count for count in range(chunk_count, chunk_count // 2, -1) if extent % (count * alignment) == 0), None
    )
    return ReductionSplit(
        axis,
        extent // even_count if even_count else ceil_divide(extent, chunk_count * alignment) * alignment,
        is_split_major,
    )
