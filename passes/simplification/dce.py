"""Dead code elimination, at every tier."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.traits import IsTerminator, Pure

from gaia.dialects.opnode.fused import LoopOp
from gaia.passes.sweeping import sweep


def is_pure(op: Operation) -> bool:
    return op.has_trait(Pure) and not op.has_trait(IsTerminator)


def _is_recursively_pure(op: Operation) -> bool:
    if not isinstance(op, scf.ForOp | scf.IfOp | LoopOp):
        return is_pure(op)
    body_ops = (body_op for region in op.regions for block in region.blocks for body_op in block.ops)
    return all(body_op.has_trait(IsTerminator) or _is_recursively_pure(body_op) for body_op in body_ops)


def is_dead(op: Operation) -> bool:
    return bool(op.results) and all(result.first_use is None for result in op.results) and _is_recursively_pure(op)


class EraseDeadPattern(RewritePattern):
    """Users follow their producers, so one backward sweep erases whole dead chains."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if is_dead(op):
            rewriter.erase(op)


@dataclass(frozen=True)
class DCEPass(ModulePass):
    """Erases pure ops whose results are unused, at any tier. The bounds checks of such an op are erased with it."""

    name = "gaia-dce"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, EraseDeadPattern(), backwards=True)
