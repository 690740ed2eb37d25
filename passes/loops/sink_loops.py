"""Fuses a host loop into its kernel, so that the state stays in registers and there is one launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr, IntegerType, ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.builder import Builder
from gaia.dialects.index import Index
from gaia.dialects.operation import get_int, get_terminator
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import emit_cleared_flag, emit_flag_guard, insert_node
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target, get_target
from gaia.passes.loops.chunking import choose_chunk_length
from gaia.passes.loops.pointwise import PointwiseLoop, get_state_access, match_pointwise_loop
from gaia.passes.loops.recurrences import emit_affine_scan, match_linear_recurrence
from gaia.passes.simplification.dce import is_dead
from gaia.passes.sweeping import sweep

_MIN_SCAN_ITERATIONS = 256
_SATURATING_POINTS_PER_COMPUTE_UNIT = 1024
"""With this many points for each SM, sequential loops already saturate a GPU."""


def emit_sequential_loop(
    loop: PointwiseLoop, inits: Mapping[int, SSAValue | None], flag: SSAValue | None = None
) -> fused.FusedOp:
    """Insert a node in which each point runs all iterations. Given a `flag`, it does nothing unless that is set."""
    builder = NodeBuilder(loop.node.location)
    point = loop.declare_axes_and_outputs(builder, inits)
    guards = [] if flag is None else [emit_flag_guard(builder, flag)]
    accesses = [get_state_access(scalar, builder, point) for scalar in loop.carried_scalars]

    def emit_iteration(iteration: Index, state: list[Scalar]) -> Sequence[Scalar]:
        cloner = loop.create_iteration_cloner(builder, point, iteration, guards)
        cloner.value_map.update(
            {
                load.result: value
                for scalar, value in zip(loop.carried_scalars, state, strict=True)
                for load in scalar.loads
            }
        )
        loop.emit_iteration_effects(cloner)
        return [scalar.round_to_storage(cloner.get_scalar(scalar.store.value)) for scalar in loop.carried_scalars]

    initial = [
        builder.emit_real_load(scalar.initial_tensor, access)
        for scalar, access in zip(loop.carried_scalars, accesses, strict=True)
    ]
    final = builder.emit_loop(len(loop.iterations), initial, emit_iteration)
    for scalar, access, value in zip(loop.carried_scalars, accesses, final, strict=True):
        builder.emit_real_store(get_int(scalar.store.output), access.add_guards(guards), value)
    return insert_node(builder, loop.loop, loop.node.member_names)


def _emit_chunked_loop(loop: PointwiseLoop, chunk_length: int) -> Sequence[SSAValue]:
    """Emit a node for the first 1 to `chunk_length` iterations, then a host loop over chunks. Returns the outputs."""
    head_length = (len(loop.iterations) - 1) % chunk_length + 1
    head = emit_sequential_loop(replace(loop, iterations=loop.iterations[:head_length]), loop.stacked_outputs)
    if not (tail := loop.iterations[head_length:]):
        return head.results
    block = Block(arg_types=[loop.induction_variable.type, *head.result_types])
    offset, *state = block.args
    chunk = replace(
        loop,
        iterations=range(0, chunk_length * tail.step, tail.step),
        carried_scalars=tuple(
            replace(scalar, initial_tensor=state[get_int(scalar.store.output)]) for scalar in loop.carried_scalars
        ),
        offset=offset,
    )
    node = emit_sequential_loop(chunk, {index: state[index] for index in loop.stacked_outputs})
    node.detach()  # type: ignore[no-untyped-call]
    block.add_ops([node, scf.YieldOp(*node.results)])
    assert loop.loop.parent is not None
    builder = Builder(loop.loop.parent, loop.loop.location, insert_before=loop.loop)
    counter_type = cast("IntegerType | IndexType", offset.type)
    start, stride = (
        builder.add_op(arith.ConstantOp(IntegerAttr(value, counter_type)))
        for value in (tail.start, chunk.iterations.stop)
    )
    return builder.add_op(scf.ForOp(start, loop.loop.ub, stride, head.results, Region(block))).results


@dataclass
class SinkLoopPattern(RewritePattern):
    target: Target

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: scf.ForOp, rewriter: PatternRewriter) -> None:
        if (loop := match_pointwise_loop(op)) is None:
            return
        saturating_points = _SATURATING_POINTS_PER_COMPUTE_UNIT * self.target.compute_unit_count
        is_underutilized = not self.target.is_cpu and loop.point_count < saturating_points
        prefers_scan = is_underutilized and len(loop.iterations) >= _MIN_SCAN_ITERATIONS
        if prefers_scan and (path := match_linear_recurrence(loop)) is not None:
            *scan_results, flag = emit_affine_scan(loop, path, emit_cleared_flag(op)).results
            results: Sequence[SSAValue] = emit_sequential_loop(loop, dict(enumerate(scan_results)), flag).results
        elif (chunk_length := choose_chunk_length(loop, self.target)) > 1:
            results = _emit_chunked_loop(loop, chunk_length)
        else:
            return
        initializers = {value.owner for value in op.iter_args if isinstance(value.owner, fused.FusedOp)}
        yielded = get_terminator(op.body.block).operands
        rewriter.replace(op, [], [results[loop.node.results.index(value)] for value in yielded])
        for unused in filter(is_dead, initializers):
            rewriter.erase(unused)


@dataclass(frozen=True)
class SinkLoopsPass(ModulePass):
    """Turns each counted `scf.for` whose body is one `opnode.fused` map of independent points into one node.

    A long linear recurrence over few points becomes a scan. A loop that would run for more than some tens of
    milliseconds keeps a host loop over chunks of its iterations, so that it can be interrupted.
    """

    name = "sink-loops"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, SinkLoopPattern(get_target(self.target)), scf.ForOp, backwards=True)
