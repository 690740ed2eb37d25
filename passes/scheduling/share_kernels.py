"""Lets the iterations of an unrolled loop share one kernel, even if each has different literals."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import I64, dtype_of, get_unsigned_dtype, kind
from gaia.dialects.index import Access
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.structural_key import compute_structural_key
from gaia.dialects.target import Target
from gaia.passes.sweeping import walk_outside_fused_bodies

MIN_NODE_COUNT = 4
"""A literal makes a slightly faster kernel than a parameter does, which is worth a few more compilations."""


def _hoist_literal(literal: fused.LiteralOp, node: fused.FusedOp) -> SSAValue:
    """Returns a load of `literal` from the host function. It is passed as its bits, which IR text keeps exactly."""
    value = literal.literal.array
    bits_dtype = get_unsigned_dtype(value.dtype)
    constant = arith.ConstantOp(IntegerAttr(int(value.view(bits_dtype).astype(I64)), i64))
    constant.location = literal.location
    Rewriter.insert_op(constant, InsertPoint.before(node))
    builder = NodeBuilder(literal.location)
    builder.block = InsertPoint.before(literal).block
    builder.insert_before = literal
    return to_ssa(builder.emit_real_load(constant.result, Access(())).cast(bits_dtype).bitcast(value.dtype))


def _hoist_differing_literals(nodes: Sequence[fused.FusedOp]) -> None:
    literals = [[op for op in node.body.walk() if isinstance(op, fused.LiteralOp)] for node in nodes]
    differing = [column for column in zip(*literals, strict=True) if len({op.literal for op in column}) > 1]
    parameter_count = len(nodes[0].inputs) + len(nodes[0].results) + len(differing)
    if parameter_count < Target.max_parameters and all(kind(dtype_of(column[0].result)) != "b" for column in differing):
        for column in differing:
            for literal, node in zip(column, nodes, strict=True):
                Rewriter.replace_op(literal, [], [_hoist_literal(literal, node)])


@dataclass(frozen=True)
class ShareKernelsPass(ModulePass):
    """Where several `opnode.fused` nodes differ only in literals, hoists those into the host function."""

    name = "share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        nodes = [
            node for node in walk_outside_fused_bodies(op) if isinstance(node, fused.FusedOp) and not node.first_shift
        ]
        if len(nodes) < MIN_NODE_COUNT:
            return
        groups: dict[Hashable, list[fused.FusedOp]] = defaultdict(list)
        for node in nodes:
            groups[compute_structural_key(node, ignored=("literal",))].append(node)
        for group in groups.values():
            if len(group) >= MIN_NODE_COUNT:
                _hoist_differing_literals(group)
