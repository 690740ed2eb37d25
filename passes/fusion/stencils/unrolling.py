"""Unrolls a counted loop of stencils by as many iterations as one kernel should hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr, IntegerType
from xdsl.ir import Block, Operation, Region, SSAValue

from gaia.dialects.builder import Builder
from gaia.dialects.elements import dtype_of
from gaia.dialects.operation import erase_op, get_terminator, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.program import get_constant_int
from gaia.passes.analysis.schedule_queries import ScheduleQueries
from gaia.passes.fusion.stencils.chains import MapClassification, iter_stencil_chains
from gaia.passes.fusion.stencils.partitioning import StencilPartitioner

MAX_UNROLL_FACTOR = 16


def _emit_unrolled_body(
    builder: Builder, body: Block, counters: Sequence[SSAValue], state: Sequence[SSAValue]
) -> list[SSAValue]:
    """Emit `body` once for each of `counters`, and return the final state. Invariant ops are emitted once."""
    value_map: dict[SSAValue, SSAValue] = {}
    varying: set[SSAValue] = set(body.args)
    for iteration, counter in enumerate(counters):
        value_map.update(zip(body.args, [counter, *state], strict=True))
        for op in list(body.ops)[:-1]:
            if varies := not varying.isdisjoint(get_used_values(op)):
                varying.update(op.results)
            if varies or not iteration:
                with builder.use_location(op.location):
                    builder.add_op(op.clone(value_map))
        state = [value_map.get(value, value) for value in get_terminator(body).operands]
    return list(state)


def _choose_unroll_factor(body: Block, max_factor: int, queries: ScheduleQueries) -> int:
    """Partition a trial unrolling by `max_factor`. Returns 1 unless its iterations form a single chain."""
    trial = Block(arg_types=body.arg_types)
    trial.add_op(scf.YieldOp(*_emit_unrolled_body(Builder(trial), body, trial.args[:1] * max_factor, trial.args[1:])))
    factors: list[int] = []
    for chain in iter_stencil_chains(trial):
        partitioner = StencilPartitioner(chain.node, queries)
        partition = None if factors else partitioner.find_best_partition(0, [])
        factors.append(len(partition.levels) * max_factor // partitioner.level_count if partition else 1)
    trial.erase()
    return factors[0] if len(factors) == 1 else 1


def _emit_offset_counter(builder: Builder, counter: SSAValue, distance: int) -> SSAValue:
    """Return `counter + distance` as a tensor of rank 0, which nodes load just as they do a scalar."""
    if not distance:
        return counter
    node_builder = NodeBuilder(builder.location)
    node_builder.emit_store(
        node_builder.add_output((), dtype_of(counter)), (), node_builder.emit_load(counter, ()) + distance
    )
    return builder.add_op(node_builder.build_node()).results[0]


def unroll_stencil_loop(loop: scf.ForOp, queries: ScheduleQueries) -> None:
    """Replace `loop` by an unrolled loop, followed by the remaining iterations, if that is profitable."""
    body = loop.body.block
    (start, stop, step) = map(get_constant_int, (loop.lb, loop.ub, loop.step))
    counter = body.args[0]
    maps = MapClassification(body)
    body_ops = [op for op in list(body.ops)[:-1] if not isinstance(op, arith.ConstantOp)]
    is_only_loaded = all(isinstance(use.operation, fused.LoadOp) for use in counter.uses)
    if start is None or stop is None or step is None or step < 1:
        return
    if not (maps.stencils and maps.nodes.issuperset(body_ops) and is_only_loaded):
        return
    iterations = range(start, stop, step)
    if (
        len(iterations) < 2
        or (factor := _choose_unroll_factor(body, min(len(iterations), MAX_UNROLL_FACTOR), queries)) < 2
    ):
        return
    assert loop.parent is not None
    builder = Builder(loop.parent, loop.location, insert_before=loop)
    state = list(loop.iter_args)
    is_used = counter.first_use is not None

    def emit_constant(value: int) -> SSAValue:
        return builder.add_op(
            arith.ConstantOp(IntegerAttr(value, cast("IntegerType | IndexType", counter.type)))
        ).result

    if len(iterations) >= 2 * factor:
        iterations = iterations[len(iterations) - len(iterations) % factor :]
        block = Block(arg_types=body.arg_types)
        with builder.enter_block(block):
            counters = [
                _emit_offset_counter(builder, block.args[0], iteration * step * is_used) for iteration in range(factor)
            ]
            builder.add_op(scf.YieldOp(*_emit_unrolled_body(builder, body, counters, block.args[1:])))
        main_loop: Operation = scf.ForOp(
            loop.lb, emit_constant(iterations.start), emit_constant(step * factor), state, Region(block)
        )
        state = list(builder.add_op(main_loop).results)
    state = _emit_unrolled_body(
        builder, body, [emit_constant(value) if is_used else loop.lb for value in iterations], state
    )
    for old, new in zip(loop.results, state, strict=True):
        old.replace_all_uses_with(new)
    erase_op(loop)
