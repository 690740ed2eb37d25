"""Answers the `ScheduleQueries` of earlier stages with the functions that choose each schedule's configuration."""

from dataclasses import dataclass
from math import inf

from xdsl.ir import Operation

from gaia.dialects.index import count_iterations
from gaia.dialects.opnode import AttendOp
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.stencil_dataflow import StencilDataflow
from gaia.passes.layout.split_reductions import choose_reduction_split
from gaia.passes.scheduling import decoding_support
from gaia.passes.scheduling.common.stencil_tiles import choose_stencil_config
from gaia.passes.scheduling.cpu import reduction_tiles as cpu_reduction_tiles
from gaia.passes.scheduling.cpu.attention import is_supported_on_cpu
from gaia.passes.scheduling.gpu import reduction_tiles as gpu_reduction_tiles
from gaia.passes.scheduling.gpu.attention_tiles import choose_attention_config
from gaia.passes.scheduling.gpu.scan import choose_scan_config

_MIN_BUSY_SM_FRACTION = 0.25
"""Clusters read each row once, which beats a split reduction if they occupy at least this fraction of the SMs."""


@dataclass(frozen=True)
class TargetScheduleQueries:
    target: Target

    def can_schedule_attention(self, attention: AttentionProblem) -> bool:
        if self.target.is_cpu:
            return is_supported_on_cpu(attention)
        return choose_attention_config(attention, self.target) is not None

    def can_saturate_with_clusters(self, accesses: AccessAnalysis) -> bool:
        if self.target.max_cluster_size == 1:
            return False
        config = gpu_reduction_tiles.choose_reduction_config(accesses, self.target)
        if not config.cluster_size:
            return False
        rows_per_cluster = (1, *config.layout.shape)[-2]
        cluster_count = count_iterations(accesses.node.parallel_axes) / rows_per_cluster
        return cluster_count * config.cluster_size >= _MIN_BUSY_SM_FRACTION * self.target.compute_unit_count

    def has_single_pass_scan(self, accesses: AccessAnalysis) -> bool:
        return choose_scan_config(accesses, self.target) is not None

    def is_scanned_in_sequence(self, node: FusedOp) -> bool:
        """True on a CPU if the rows are not split and the vector lanes run across rows."""
        if not self.target.is_cpu or choose_reduction_split(node, self):
            return False
        config = cpu_reduction_tiles.choose_reduction_config(AccessAnalysis(node))
        return config.tile.sizes.keys().isdisjoint(node.reduction_axes)

    def has_decoding_schedule(self, op: Operation) -> bool:
        return decoding_support.has_decoding_schedule(op, self.target)

    def choose_kv_split_count(self, op: AttendOp) -> int:
        return decoding_support.choose_kv_split_count(op, self.target)

    def get_max_resident_length(self) -> int:
        return gpu_reduction_tiles.get_max_resident_length(self.target)

    def estimate_stencil_time(self, dataflow: StencilDataflow) -> float:
        config = choose_stencil_config(dataflow, self.target)
        return config.cost if config else inf
