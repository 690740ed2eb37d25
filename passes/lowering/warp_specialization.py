"""Warp specialization.

On targets with TMA, one thread of an extra producer warp issues copies ahead of the consumers.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import Pure

from gaia.dialects import domain
from gaia.dialects.domain.control import ControlOp, FillOp, PipelineOp, ReleaseOp, TurnOp, YieldOp
from gaia.dialects.domain.fragments import FragmentMmaOp
from gaia.dialects.domain.layout import get_common_layout
from gaia.dialects.domain.matrix import MmaOp
from gaia.dialects.domain.memory import CopyOp, LoadOp, SharedOp, is_shared
from gaia.dialects.index import ZERO, at_least, less_than
from gaia.dialects.kernel import matrix, memory
from gaia.dialects.operation import get_int
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import REGISTERS_PER_COMPUTE_UNIT, WARPGROUP_SIZE, Target
from gaia.passes.lowering import ping_pong, pipeline_stages
from gaia.passes.lowering.collectives import make_subgroup_uniform
from gaia.passes.lowering.copies import can_use_tma, emit_tensor_map, find_multicast_axis
from gaia.passes.lowering.mma import can_use_wgmma
from gaia.passes.lowering.state import Lowering, register_lowering

_PRODUCER_REGISTERS_PER_THREAD = 32
_MAX_ENTRY_REGISTERS_PER_THREAD = 248
_MAX_CONSUMER_REGISTERS_PER_THREAD = 240
_REGISTER_GRANULARITY = 8
"""`setmaxnreg` takes a multiple of this."""


def lower_body(state: Lowering) -> None:
    """Lower the kernel's body, with warp specialization if a producer warp can run its copies."""
    producer_ops = find_producer_ops(state.function, state.target)
    for op in state.function.walk():
        if isinstance(op, FillOp) or (producer_ops and isinstance(op, PipelineOp | ReleaseOp)):
            pipeline_stages.initialize_pipeline_state(state, op)
    if state.uses_wgmma:
        state.warpgroup_index = make_subgroup_uniform(state, state.warpgroup_index)
    if producer_ops:
        _lower_warp_specialized(state, producer_ops)
    else:
        state.lower_ops(state.function.body.block.ops)


def _find_pipelines(function: domain.FuncOp) -> list[PipelineOp | FillOp]:
    return [op for op in function.walk() if isinstance(op, PipelineOp | FillOp)]


def _count_producer_threads(function: domain.FuncOp, target: Target) -> int:
    """Return a warpgroup's size if the consumers need its registers, and otherwise a warp's.

    Only a whole warpgroup can release registers, and only whole accumulator tiles need them.
    """
    reallocates_registers = function.thread_count % WARPGROUP_SIZE == 0 and not any(
        isinstance(op, FragmentMmaOp) for op in function.walk()
    )
    return WARPGROUP_SIZE if reallocates_registers else target.subgroup_size


def find_producer_ops(function: domain.FuncOp, target: Target) -> set[Operation] | None:
    """Return the backward slice of the copies, which the producer warp runs, or None if there can be no such warp."""
    pipelines = _find_pipelines(function)
    whole_warps = (
        function.thread_count % target.subgroup_size == 0 and function.thread_count == function.workgroup_shape[0]
    )
    fits = whole_warps and function.thread_count + _count_producer_threads(function, target) <= 1024
    if not (pipelines and fits and target.has_tma):
        return None
    producer_ops: set[Operation] = set()
    pending: list[Operation] = [op for pipeline in pipelines for op in pipeline.loader.block.ops]
    while pending:
        if (op := pending.pop()) in producer_ops or op is function:
            continue
        producer_ops.add(op)
        operands = op.symbols if isinstance(op, ControlOp) else op.operands
        if isinstance(op, CopyOp):
            is_supported = can_use_tma(op) and isinstance(op.parent_op(), PipelineOp | FillOp)
        elif isinstance(op, LoadOp):
            is_supported = not is_shared(op.source) and op.source not in function.output_parameters
        else:
            is_supported = op.has_trait(Pure) or isinstance(op, ControlOp | FillOp | YieldOp | SharedOp)
        if not is_supported or get_common_layout([*operands, *(() if isinstance(op, ControlOp) else op.results)]).axes:
            return None
        if any(_is_loop_carried(value) for value in operands):
            return None
        pending += [value.owner for value in operands if isinstance(value.owner, Operation)]
        pending += [parent] if (parent := op.parent_op()) else []
    return producer_ops


def _is_loop_carried(value: SSAValue) -> bool:
    """Return whether `value` is part of the state of a loop or a condition."""
    if not isinstance(value.owner, Block):
        return isinstance(value.owner, ControlOp)
    op = value.owner.parent_op()
    return (
        isinstance(op, ControlOp)
        and value in value.owner.args[len(value.owner.args) - len(op.initial) :]
        and value.owner is op.regions[-1].block
    )


def _partition_registers(consumer_count: int, occupancy: int) -> tuple[int, int, int]:
    """Return the registers of a thread at kernel entry, and after `setmaxnreg` of a producer and of a consumer."""

    def divide_registers(register_count: int, thread_count: int) -> int:
        return register_count // thread_count // _REGISTER_GRANULARITY * _REGISTER_GRANULARITY

    launched_count = consumer_count + WARPGROUP_SIZE
    budget = REGISTERS_PER_COMPUTE_UNIT // occupancy
    entry_registers = min(_MAX_ENTRY_REGISTERS_PER_THREAD, divide_registers(budget, launched_count))
    total = entry_registers * launched_count
    consumer_budget = total - _PRODUCER_REGISTERS_PER_THREAD * WARPGROUP_SIZE
    consumer_registers = min(_MAX_CONSUMER_REGISTERS_PER_THREAD, divide_registers(consumer_budget, consumer_count))
    producer_registers = divide_registers(total - consumer_registers * consumer_count, WARPGROUP_SIZE)
    return entry_registers, producer_registers, consumer_registers


def _lower_warp_specialized(state: Lowering, producer_ops: set[Operation]) -> None:
    """Lower the whole body twice: as the producer's branch and as the consumers'."""
    builder = state.builder
    function = state.function
    ping_pong_pipeline = ping_pong.find_ping_pong_pipeline(state)
    consumer_count = function.thread_count * (2 if ping_pong_pipeline else 1)
    producer_count = _count_producer_threads(function, state.target)
    state.workgroup_shape = (consumer_count + producer_count, 1, 1)
    launch_index = builder.emit_id("thread", consumer_count + producer_count)
    copies = [op for op in function.walk() if isinstance(op, CopyOp)]
    state.uses_multicast = function.grid_shape[0] % 2 == 0 and any(map(find_multicast_axis, copies))
    tensor_maps = dict.fromkeys(emit_tensor_map(state, op) for op in copies)
    with builder.emit_if(
        builder.emit_predicate([at_least(launch_index, consumer_count), less_than(launch_index, consumer_count + 1)])
    ):
        for tensor_map in tensor_maps:
            builder.add_op(matrix.PrefetchMapOp.of(tensor_map))
    for op in _find_pipelines(function):
        pipeline_stages.initialize_mbarriers(state, op, launch_index)
    builder.add_op(matrix.OrderOp.of(what="copy_engine"))
    builder.add_op(memory.BarrierOp.of(cluster=state.uses_multicast or None))
    entry_registers, producer_registers, consumer_registers = _partition_registers(
        consumer_count, get_int(function.occupancy, 1)
    )

    def emit_role_branch(role_ops: set[Operation] | None, change: str, registers: int) -> list[Scalar]:
        if consumer_registers > entry_registers and producer_count == WARPGROUP_SIZE:
            builder.add_op(matrix.RegistersOp.of(change=change, count=registers))
        state.producer_ops = role_ops
        outer_values = dict(state.value_map)
        if ping_pong_pipeline and role_ops is None:
            ping_pong.initialize_ping_pong(state, ping_pong_pipeline, launch_index)
        if _can_order_warpgroups(state) and any(isinstance(op, TurnOp) for op in function.walk()):
            with builder.emit_if(
                builder.emit_predicate([at_least(state.thread_index, consumer_count - WARPGROUP_SIZE)])
            ):
                state.emit_named_barrier(ZERO)
        with builder.emit_if(builder.emit_predicate([less_than(launch_index, consumer_count + 1)] if role_ops else [])):
            state.lower_ops(function.body.block.ops)
        state.value_map = outer_values
        return []

    is_producer = builder.emit_predicate([at_least(launch_index, consumer_count)])
    builder.emit_if_else(
        is_producer,
        lambda: emit_role_branch(producer_ops, "dec", producer_registers),
        lambda: emit_role_branch(None, "inc", consumer_registers),
    )
    if state.uses_multicast:  # A workgroup must not exit before its peer's last arrival at its mbarriers.
        builder.add_op(memory.BarrierOp.of(cluster=True))


def _can_order_warpgroups(state: Lowering) -> bool:
    """Return whether consumer warpgroups can run ordered sections.

    Otherwise a fill or an MMA may wait for the whole workgroup, which would deadlock inside an ordered section.
    """
    mma_ops = (op for op in state.function.walk() if isinstance(op, MmaOp))
    has_several_consumers = (
        bool(state.mbarriers) and state.producer_ops is None and state.function.thread_count > WARPGROUP_SIZE
    )
    return has_several_consumers and all(can_use_wgmma(state, op) for op in mma_ops)


@register_lowering(TurnOp)
def lower_ordered_section(state: Lowering, op: TurnOp) -> None:
    if not _can_order_warpgroups(state):
        return
    warpgroup_index = state.warpgroup_index
    if op.edge.data == "begin":
        state.emit_named_barrier(warpgroup_index, wait=True)
    else:
        state.emit_named_barrier((warpgroup_index + 1) % (state.function.thread_count // WARPGROUP_SIZE))
