"""A single-pass driver for the canonicalization patterns that ops declare."""

from collections import deque
from dataclasses import dataclass
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.traits import HasCanonicalizationPatternsTrait

from gaia.dialects.operation import Op
from gaia.passes.simplification.dce import EraseDeadPattern
from gaia.passes.sweeping import sweep


@cache
def _get_patterns(op_class: type[Operation]) -> tuple[RewritePattern, ...]:
    traits = op_class.get_traits_of_type(HasCanonicalizationPatternsTrait)  # type: ignore[type-abstract]
    return tuple(pattern for trait in traits for pattern in trait.get_patterns(op_class))


class CanonicalizePattern(RewritePattern):
    """Applies the first matching pattern of an op, then revisits the op and the ops that the pattern inserted."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        worklist = deque([op])
        while worklist:
            root = worklist.popleft()
            if root.parent is None or not isinstance(root, Op) or not (patterns := _get_patterns(type(root))):
                continue
            root_rewriter = PatternRewriter(root)
            root_rewriter.operation_insertion_handler.append(worklist.append)
            for pattern in patterns:
                pattern.match_and_rewrite(root, root_rewriter)
                if root_rewriter.has_done_action:
                    worklist.append(root)
                    break


@dataclass(frozen=True)
class CanonicalizePass(ModulePass):
    """Applies the canonicalization patterns of Gaia's ops and of plugins' ops, at any tier, then erases dead ops.

    Gaia's patterns compose views of views and maps of maps, and fold identity views and casts. Upstream ops, such as
    `scf.for`, are left as they are.
    """

    name = "gaia-canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, CanonicalizePattern())
        sweep(op, EraseDeadPattern(), backwards=True)
