"""The single-pass pattern driver."""

from collections.abc import Iterator
from types import UnionType

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from gaia.dialects.operation import collect_op_classes
from gaia.dialects.opnode import fused
from gaia.passes.error_locations import attach_error_location

_FUSED_BODY_OPS = set(collect_op_classes(fused)) - {fused.FusedOp}


def walk_outside_fused_bodies(root: Operation) -> Iterator[Operation]:
    """Yields the ops within `root` in order. It skips the bodies of fused nodes, which hold most of a program's ops."""
    for op in (op for region in root.regions for block in region.blocks for op in block.ops):
        yield op
        if op.regions and not isinstance(op, fused.FusedOp):
            yield from walk_outside_fused_bodies(op)


def sweep(
    root: Operation, pattern: RewritePattern, kind: type | UnionType = Operation, backwards: bool = False
) -> None:
    """Applies `pattern` once to each op of type `kind` within `root`, in program order or `backwards`.

    xDSL's walker iterates to a fixed point, and puts the whole module in every error. Gaia's patterns need one visit,
    so this takes linear time. An exception keeps its type, and gets the location of the op attached.
    """
    enters_fused_bodies = any(issubclass(op_class, kind) for op_class in _FUSED_BODY_OPS)
    candidates = root.walk() if enters_fused_bodies else walk_outside_fused_bodies(root)
    ops = [op for op in candidates if isinstance(op, kind) and op is not root]
    for op in reversed(ops) if backwards else ops:
        if op.parent is not None:
            try:
                pattern.match_and_rewrite(op, PatternRewriter(op))
            except Exception as error:
                attach_error_location(error, op)
                raise
