"""Fuses a pooling op into the epilogue of the convolution before it, so that the large image is never stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.elements import dtype_of, shape_of, size_of
from gaia.dialects.index import Access, Index, as_index, count_iterations, extent_of
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner, insert_node
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import get_target
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.node_emitter import collect_member_names
from gaia.passes.sweeping import sweep

MAX_WINDOW_ELEMENTS = 4
"""Each element of the window takes a tile of accumulators."""


def _has_single_store(member: FusionMember) -> bool:
    """Whether each point of the node stores one element of its one output, and checks nothing."""
    output, *others = member.node.results
    return (
        not (others or member.checks) and member.is_stored_once(output) and len(member.invert_stores(output) or ()) == 1
    )


def _invert_store(
    member: FusionMember, element: Sequence[Index], reduction_indices: Sequence[Index] = ()
) -> dict[SSAValue, Index]:
    """Return the iteration point at which `member`, which has one store, stores `element`."""
    (inverse,) = member.invert_stores(member.node.results[0]) or []
    return dict(zip(member.arguments, (*inverse.get_source_point(element).indices, *reduction_indices), strict=True))


class PoolingCloner(BodyCloner):
    """Clones the pool's body with its loops unrolled, and a convolution in place of each load of the image."""

    def __init__(self, builder: NodeBuilder, pool: FusionMember, convolution: FusionMember) -> None:
        # The pool's own axes may be collapsed, whereas the convolution needs them apart.
        super().__init__(builder, _invert_store(pool, builder.add_parallel_axes(shape_of(pool.node.results[0]))))
        self.convolution = convolution
        self.reduction_indices = builder.add_reduction_axes(map(extent_of, convolution.node.reduction_axes))

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        if op.source.owner is not self.convolution.node:
            return super().emit_load(op, access)
        (store,) = self.convolution.node.iter_stores()
        point = _invert_store(self.convolution, access.indices, self.reduction_indices)
        return BodyCloner(self.builder, point).get_scalar(store.value)

    def emit_loop(self, op: fused.LoopOp) -> Sequence[Scalar]:
        state = [self.get_scalar(value) for value in op.initial]
        for counter in range(op.extent):
            state = self.emit_iteration(op, as_index(counter), state)
        return state


def _find_pool_consumer(image: SSAValue) -> fused.FusedOp | None:
    """Return the only consumer of `image` if it is a map that reads small windows that do not overlap."""
    load = image.get_user_of_unique_use()
    if not isinstance(load, fused.LoadOp) or load.access.data.guards:
        return None
    pool = fused.get_enclosing_node(load)
    window_size = prod(op.extent for op in pool.body.walk() if isinstance(op, fused.LoopOp))
    is_disjoint = window_size * count_iterations(pool.parallel_axes) <= size_of(image)
    is_map = not (pool.reduction_axes or pool.first_shift) and pool.parent is cast(Operation, image.owner).parent
    return pool if 1 < window_size <= MAX_WINDOW_ELEMENTS and is_disjoint and is_map else None


class FusePoolingPattern(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fused.FusedOp, rewriter: PatternRewriter) -> None:
        if not op.reduction_axes or len(op.results) > 1 or (pool := _find_pool_consumer(op.results[0])) is None:
            return
        members = (FusionMember(pool), FusionMember(op))
        problem = MatmulProblem.match_node(AccessAnalysis(op))
        if not (problem and problem.half_dtype and len(problem.sums) == 1 and all(map(_has_single_store, members))):
            return
        builder = NodeBuilder(op.location)
        builder.add_output(shape_of(pool.results[0]), dtype_of(pool.results[0]))
        PoolingCloner(builder, *members).emit_effects(pool.body.block.ops)
        node = insert_node(builder, pool, collect_member_names([op, pool]))
        if MatmulProblem.match_node(AccessAnalysis(node)) is None:
            erase_op(node)
            return
        rewriter.replace(pool, [], node.results)
        rewriter.erase(op)


@dataclass(frozen=True)
class FusePoolingPass(ModulePass):
    """Merges an `opnode.fused` tensor-core convolution with its pool, as one matmul for each window element."""

    name = "fuse-pooling"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if get_target(self.target).has_tensor_cores:
            sweep(op, FusePoolingPattern(), fused.FusedOp)
