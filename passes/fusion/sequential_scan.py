"""Rebuilds a fused node as a map in which each point loops over the reduction axes in order, as NumPy's scans do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from xdsl.ir import SSAValue

from gaia.dialects.elements import dtype_of, kind, shape_of
from gaia.dialects.index import Index, count_iterations, extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner, emit_flag_guard, insert_node
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.combiners import add_rounding_error, compute_rounding_error
from gaia.passes.analysis.accesses import AccessAnalysis, delinearize_axes
from gaia.passes.analysis.reduction_passes import ReductionPass, plan_reduction_passes
from gaia.passes.analysis.reduction_states import split_states


class _SequentialStepCloner(BodyCloner):
    """Clones the body at one reduction index, and advances the state of each op in `states` past that index."""

    states: dict[fused.ReductionAxesOp, list[Scalar]]

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        self.states[op] = op.scalar_combiner.combine_states(self.states[op], state)
        return self.states[op]


def emit_sequential_node(node: fused.FusedOp, inits: Mapping[int, SSAValue], flag: SSAValue | None) -> fused.FusedOp:
    """Insert the sequential node before `node`. Given a `flag`, it does nothing unless that is set."""
    builder = NodeBuilder(node.location)
    indices = builder.add_parallel_axes(map(extent_of, node.parallel_axes))
    point: dict[SSAValue, Index] = dict(zip(node.parallel_axes, indices, strict=True))
    for output_index, result in enumerate(node.results):
        builder.add_output(shape_of(result), dtype_of(result), inits.get(output_index))
    outer = BodyCloner(builder, point, [] if flag is None else [emit_flag_guard(builder, flag)])
    passes = plan_reduction_passes(AccessAnalysis(node))
    for reduction_pass in passes:
        _emit_reduction_loop(outer, node, reduction_pass)
    loop_effects = {op for reduction_pass in passes for op in reduction_pass.effects}
    outer.emit_effects(op for op in node.body.block.ops if op not in loop_effects)
    return insert_node(builder, node, node.member_names)


def _emit_reduction_loop(outer: BodyCloner, node: fused.FusedOp, reduction_pass: ReductionPass) -> None:
    """Emit one pass as a loop that carries the state of each op, and then the rounding errors of the float sums."""
    builder = outer.builder
    ops: list[fused.ReductionAxesOp] = [*reduction_pass.accumulates, *reduction_pass.prefixes]
    sums = [op for op in reduction_pass.accumulates if op.combiner.data == "sum" and kind(dtype_of(op.state[0])) == "f"]
    split_state = partial(split_states, [*ops, *sums])

    def emit_step(index: Index, state: list[Scalar]) -> list[Scalar]:
        bindings = {**outer.value_map, **delinearize_axes(index, node.reduction_axes)}
        step = _SequentialStepCloner(builder, bindings, outer.guards)
        previous_states = dict(split_state(state)[: len(ops)])
        step.states = dict(previous_states)
        for op in ops:
            step.get_scalar(op.results[0])
        step.emit_effects(reduction_pass.effects)
        errors = [
            error + compute_rounding_error(total, step.get_scalar(term))
            for op, previous_errors in split_state(state)[len(ops) :]
            for error, total, term in zip(previous_errors, previous_states[op], op.state, strict=True)
        ]
        return [*(value for op in ops for value in step.states[op]), *errors]

    initial = [
        builder.emit_literal(identity, dtype_of(value))
        for op in [*ops, *sums]
        for identity, value in zip(
            op.scalar_combiner.get_identity(list(map(dtype_of, op.state))), op.state, strict=True
        )
    ]
    final = split_state(builder.emit_loop(count_iterations(node.reduction_axes), initial, emit_step))
    for op, state in final[: len(reduction_pass.accumulates)]:
        outer.value_map.update(zip(op.results, state, strict=True))
    for op, errors in final[len(ops) :]:
        for result, error in zip(op.results, errors, strict=True):
            outer.value_map[result] = add_rounding_error(outer.get_scalar(result), error)
