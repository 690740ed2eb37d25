"""Multistage buffers in shared memory, and the ops that acquire and release one stage at a time.

Under warp specialization, each stage has two mbarriers: `full` tells the consumers that its TMA copies have completed,
and `empty` tells the producer that the consumers have released it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.control import FillOp, PipelineOp, ReleaseOp
from gaia.dialects.domain.layout import SCALAR_LAYOUT
from gaia.dialects.domain.memory import CopyOp
from gaia.dialects.elements import I32, U64, dtype_of
from gaia.dialects.errors import require
from gaia.dialects.index import Guard, Index, at_least, less_than
from gaia.dialects.kernel import matrix, memory
from gaia.dialects.operation import get_ints
from gaia.dialects.scalars import Scalar
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering

StageAdvancingOp = PipelineOp | FillOp | ReleaseOp


class PipelineState(NamedTuple):
    stage: Index
    phase: Index


class StageMbarriers(NamedTuple):
    full: SSAValue
    empty: SSAValue


def get_pipeline_key(op: PipelineOp | FillOp) -> Hashable:
    """Return the key of `op` in `Lowering.mbarriers`. All fills of one buffer share their mbarriers."""
    return op.buffer if isinstance(op, FillOp) else op


def initialize_mbarriers(state: Lowering, op: PipelineOp | FillOp, launch_index: Index) -> None:
    """Allocate the mbarriers of `op`, and initialize them in the thread whose `launch_index` is 0."""
    if get_pipeline_key(op) in state.mbarriers:
        return
    max_stage_count = state.target.shared_bytes // (2 * U64.itemsize)
    require(
        op.stage_count <= max_stage_count,
        f"the mbarriers of {op.stage_count} stages do not fit the shared memory of {state.target.name}",
    )
    builder = state.builder
    warp_count = state.function.thread_count // state.target.subgroup_size
    full, empty = (state.allocate_shared([op.stage_count], U64) for _ in range(2))
    state.mbarriers[get_pipeline_key(op)] = StageMbarriers(full, empty)
    with builder.emit_if(builder.emit_predicate([less_than(launch_index, 1)])):
        for stage in (to_ssa(builder.emit_index(stage)) for stage in range(op.stage_count)):
            builder.add_op(matrix.SignalInitOp.of(full, stage, arrivals=1))
            builder.add_op(matrix.SignalInitOp.of(empty, stage, arrivals=warp_count << state.uses_multicast))


def initialize_pipeline_state(state: Lowering, op: StageAdvancingOp) -> None:
    if (key := _get_counter_key(op)) not in state.stage_counters:
        state.stage_counters[key] = [state.builder.allocate_private([1], I32) for _ in range(2)]
        _store_pipeline_state(state, op, [state.builder.emit_literal(0, I32)] * 2)


def _get_counter_key(op: StageAdvancingOp) -> Hashable:
    return op if isinstance(op, PipelineOp) else (op.name, op.buffer)


def _store_pipeline_state(state: Lowering, op: StageAdvancingOp, values: Sequence[Scalar]) -> None:
    for counter, value in zip(state.stage_counters[_get_counter_key(op)], values, strict=True):
        vector_access.store_private_index(state.builder, counter, value)


def load_pipeline_state(state: Lowering, op: StageAdvancingOp) -> PipelineState:
    stage, phase = state.stage_counters[_get_counter_key(op)]
    return PipelineState(
        vector_access.load_private_index(state.builder, stage, op.stage_count),
        vector_access.load_private_index(state.builder, phase, 2),
    )


def fetch_and_advance_state(state: Lowering, op: StageAdvancingOp) -> PipelineState:
    """Return the current stage and phase, and advance them.

    The stage wraps by comparison, since a remainder by 5 or 7 takes a long chain of instructions.
    """
    builder = state.builder
    current = load_pipeline_state(state, op)
    wraps = builder.emit_predicate([at_least(current.stage, op.stage_count - 1)])
    phase = builder.emit_index(current.phase)
    _store_pipeline_state(
        state, op, [wraps.select(0, builder.emit_index(current.stage + 1)), wraps.select(phase ^ 1, phase)]
    )
    return current


def advance_pipeline(state: Lowering, op: PipelineOp, step_count: int) -> None:
    """Advance the stage and phase past `step_count` iterations that another warpgroup runs."""
    stage, phase = load_pipeline_state(state, op)
    wrap_count = (stage + step_count) // op.stage_count
    stage = (stage + step_count) % op.stage_count
    _store_pipeline_state(
        state, op, [state.builder.emit_index(index, I32) for index in (stage, (phase + wrap_count) % 2)]
    )


def get_previous_stage(state: Lowering, op: StageAdvancingOp, stage: Index) -> Index:
    builder = state.builder
    previous = builder.emit_predicate([less_than(stage, 1)]).select(op.stage_count - 1, builder.emit_index(stage - 1))
    return builder.make_variable(previous, op.stage_count)


def wait_for_copy_completion(state: Lowering, op: PipelineOp, pipeline_state: PipelineState, distance: int) -> None:
    """In the producer, wait for the copies issued `distance` iterations ago. If there are none, it does not block."""
    position = pipeline_state.phase * op.stage_count + pipeline_state.stage + 2 * op.stage_count - distance
    stage, phase = (
        to_ssa(state.builder.emit_index(index)) for index in (position % op.stage_count, position // op.stage_count % 2)
    )
    state.builder.add_op(matrix.SignalWaitOp.of(state.mbarriers[op].full, stage, phase))


def acquire_stage(
    state: Lowering, op: PipelineOp | FillOp, pipeline_state: PipelineState, counters: Sequence[Index]
) -> None:
    """In the producer, wait until the stage is empty and issue its copies. In a consumer, wait until it is full."""
    builder = state.builder
    mbarriers = state.mbarriers[get_pipeline_key(op)]
    stage, phase = pipeline_state
    if state.producer_ops is None:
        builder.add_op(
            matrix.SignalWaitOp.of(mbarriers.full, to_ssa(builder.emit_index(stage)), to_ssa(builder.emit_index(phase)))
        )
        return
    copies = [copy for copy in op.loader.block.ops if isinstance(copy, CopyOp)]
    byte_count = sum(prod(get_ints(copy.box)) * dtype_of(copy.source).itemsize for copy in copies)
    builder.add_op(
        matrix.SignalWaitOp.of(
            mbarriers.empty, to_ssa(builder.emit_index(stage)), to_ssa(builder.emit_index(1 - phase))
        )
    )
    builder.add_op(matrix.SignalArriveOp.of(mbarriers.full, to_ssa(builder.emit_index(stage)), bytes=byte_count))
    state.lower_block(op.loader.block, [*counters, stage], [])


def release_stage(state: Lowering, pipeline_key: Hashable, stage: Index, guards: Sequence[Guard] = ()) -> None:
    """Arrive at the `empty` mbarrier of `stage` once for each warp; with multicast, in both workgroups."""
    builder = state.builder
    lane = state.thread_index % state.target.subgroup_size
    builder.add_op(matrix.OrderOp.of(what="subgroup"))
    with builder.emit_if(builder.emit_predicate([less_than(lane, 1 + state.uses_multicast), *guards])):
        rank = [to_ssa(builder.emit_index(lane))] if state.uses_multicast else []
        builder.add_op(
            matrix.SignalArriveOp.of(state.mbarriers[pipeline_key].empty, to_ssa(builder.emit_index(stage)), *rank)
        )


@register_lowering(FillOp)
def lower_fill(state: Lowering, op: FillOp) -> Sequence[LoweredValue]:
    pipeline_state = fetch_and_advance_state(state, op)
    if state.mbarriers:
        acquire_stage(state, op, pipeline_state, ())
        return [[pipeline_state.stage]]
    state.emit_barrier()
    with state.enter_control_flow(SCALAR_LAYOUT):
        state.lower_block(op.loader.block, [pipeline_state.stage], [])
    if state.target.has_async_copy:
        state.builder.add_op(matrix.OrderOp.of(what="copy_commit"))
        state.builder.add_op(memory.AsyncWaitOp.of(pending=0))
    state.emit_barrier()
    return [[pipeline_state.stage]]


@register_lowering(ReleaseOp)
def lower_release(state: Lowering, op: ReleaseOp) -> None:
    if op.buffer in state.mbarriers:
        release_stage(state, op.buffer, fetch_and_advance_state(state, op).stage)
