"""The second stage of fusion."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from gaia.dialects.opnode import FusedOp
from gaia.dialects.target import get_target
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.fusion.plan import FusionPlan


@dataclass(frozen=True)
class FuseBarriersPass(ModulePass):
    """Decides what is stored between the `opnode.fused` nodes of each block, and leaves one node for each kernel.

    A producer is recomputed at its consumers' loads where that is cheaper than storing it. Nodes with the same
    iteration space are merged. Every node is left with as few axes, and addresses as linear, as its accesses allow.
    """

    name = "fuse-barriers"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = get_target(self.target)
        for block in get_host_blocks(op):
            if any(isinstance(node, FusedOp) for node in block.ops):
                FusionPlan(block, target).apply()
