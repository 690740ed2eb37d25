"""The first stage of fusion."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from gaia.passes.fusion.elementwise import fuse_block
from gaia.passes.fusion.graph import get_host_blocks


@dataclass(frozen=True)
class FuseElementwisePass(ModulePass):
    """Turns each group of connected `opnode.elementwise` ops of one shape into an `opnode.fused` node.

    A barrier stays as it is, a value that is read outside its group becomes another output, and no merge makes a cycle.
    A group that is too large for one kernel is partitioned.
    """

    name = "fuse-elementwise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in get_host_blocks(op):
            fuse_block(block)
