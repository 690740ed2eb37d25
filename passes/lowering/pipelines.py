"""`domain.pipeline`: warp-specialized where there is a producer warp, and otherwise software-pipelined."""

from __future__ import annotations

from collections.abc import Sequence

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.control import PipelineOp
from gaia.dialects.domain.matrix import MmaWaitOp
from gaia.dialects.index import Index, at_least, less_than
from gaia.dialects.kernel import matrix, memory
from gaia.dialects.operation import get_int
from gaia.dialects.scalars import Scalar
from gaia.passes.lowering import pipeline_stages
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering


@register_lowering(PipelineOp)
def lower_pipeline(state: Lowering, op: PipelineOp) -> Sequence[LoweredValue] | None:
    count = state.get_accesses(op)[0].indices[0]
    emit_pipeline = _emit_warp_specialized_pipeline if op in state.mbarriers else _emit_software_pipeline
    with state.enter_control_flow(op.divergence):
        return emit_pipeline(state, op, count) or None


def _emit_warp_specialized_pipeline(state: Lowering, op: PipelineOp, count: Index) -> list[Scalar]:
    builder = state.builder
    # A wgmma that is still pending after its iteration holds its stage for one more.
    lag = max((get_int(wait.pending) for wait in op.compute.block.ops if isinstance(wait, MmaWaitOp)), default=0)
    lag = min(lag, state.uses_wgmma)

    def emit_iteration(counter: Index, carried: list[Scalar]) -> list[Scalar]:
        current = pipeline_stages.fetch_and_advance_state(state, op)
        if op.in_flight and state.producer_ops is not None:
            pipeline_stages.wait_for_copy_completion(state, op, current, get_int(op.in_flight))
        pipeline_stages.acquire_stage(state, op, current, [counter])
        yielded = state.lower_block(op.compute.block, [counter, current.stage], carried)
        if state.producer_ops is None:
            finished_stage = pipeline_stages.get_previous_stage(state, op, current.stage) if lag else current.stage
            pipeline_stages.release_stage(state, op, finished_stage, [at_least(counter, lag)])
        return yielded

    if state.ping_pong:
        state.emit_named_barrier(state.ping_pong.warpgroup_index, wait=True)
    final = builder.emit_loop(count, state.get_carried_values(op.initial), emit_iteration, unroll=1)
    if state.ping_pong:
        state.emit_named_barrier(1 - state.ping_pong.warpgroup_index)
    if lag and state.producer_ops is None:
        final_wait = builder.add_op(matrix.MmaWaitOp.of(*map(to_ssa, final), pending=0))
        final = [builder.wrap_value(result) for result in final_wait.results]
        next_stage = pipeline_stages.load_pipeline_state(state, op).stage
        pipeline_stages.release_stage(
            state, op, pipeline_stages.get_previous_stage(state, op, next_stage), [at_least(count, 1)]
        )
    return final


def _emit_software_pipeline(state: Lowering, op: PipelineOp, count: Index) -> list[Scalar]:
    """Emit the loop with all threads copying: `stage_count - 1` iterations ahead if the target has async copies."""
    builder = state.builder
    prefetch_distance = op.stage_count - 1 if state.target.has_async_copy else 0

    def emit_stage_copies(counter: Index) -> list[Scalar]:
        with builder.emit_if(builder.emit_predicate([less_than(counter, count)])):
            iteration = builder.make_variable(builder.emit_index(counter), count.high)
            state.lower_block(op.loader.block, [iteration, iteration % op.stage_count], [])
        if state.target.has_async_copy:
            builder.add_op(matrix.OrderOp.of(what="copy_commit"))
        return []

    def emit_iteration(counter: Index, carried: list[Scalar]) -> list[Scalar]:
        if not prefetch_distance:
            state.emit_barrier()
            emit_stage_copies(counter)
        if state.target.has_async_copy:
            builder.add_op(memory.AsyncWaitOp.of(pending=max(prefetch_distance - 1, 0)))
        state.emit_barrier()
        if prefetch_distance:
            emit_stage_copies(counter + prefetch_distance)
        return state.lower_block(op.compute.block, [counter, counter % op.stage_count], carried)

    if prefetch_distance:
        state.emit_barrier()
        builder.emit_loop(prefetch_distance, [], lambda counter, _: emit_stage_copies(counter))
    return builder.emit_loop(count, state.get_carried_values(op.initial), emit_iteration, unroll=1)
