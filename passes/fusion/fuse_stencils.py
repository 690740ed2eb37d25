"""Temporal blocking: fuses several steps of a stencil into one kernel."""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp

from gaia.passes.analysis.schedule_queries import ScheduleAwarePass, ScheduleQueries
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.fusion.stencils.chains import iter_stencil_chains
from gaia.passes.fusion.stencils.partitioning import StencilPartitioner
from gaia.passes.fusion.stencils.unrolling import unroll_stencil_loop


@dataclass(frozen=True)
class FuseStencilsPass(ScheduleAwarePass):
    """Takes `opnode.fused` maps that read each other's neighboring elements, and leaves nodes with `opnode.shift`.

    Each holds as many steps as are profitable on the target, and computes every value once, with the same operations in
    the same order. A loop of such steps with constant bounds is first unrolled by that many. Single steps are
    unchanged.
    """

    name = "fuse-stencils"

    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None:
        loops = [op for block in get_host_blocks(module) for op in block.ops if isinstance(op, scf.ForOp)]
        for loop in reversed(loops):
            unroll_stencil_loop(loop, queries)
        for block in get_host_blocks(module):
            for chain in iter_stencil_chains(block):
                partitioner = StencilPartitioner(chain.node, queries)
                if partitions := partitioner.choose_partitions():
                    chain.replace_with(*partitioner.build_nodes(partitions))
