"""Lowering rules for loops, conditions and barriers."""

from collections.abc import Sequence

from gaia.dialects.domain import control
from gaia.dialects.index import Index
from gaia.dialects.operation import get_bool, get_int
from gaia.dialects.scalars import Scalar
from gaia.passes.lowering import ping_pong
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering


@register_lowering(control.BarrierOp)
def lower_barrier(state: Lowering, op: control.BarrierOp) -> None:
    state.emit_barrier()


@register_lowering(control.ForOp)
def lower_for(state: Lowering, op: control.ForOp) -> Sequence[LoweredValue] | None:
    count = state.get_accesses(op)[0].indices[0]
    initial = state.get_carried_values(op.initial)

    def lower_iteration(counter: Index, carried: list[Scalar]) -> list[Scalar]:
        return state.lower_block(op.body.block, [counter], carried)

    with state.enter_control_flow(op.divergence):
        if get_bool(op.settles):
            return state.builder.emit_early_exit_loop(count, initial, lower_iteration)
        final = state.builder.emit_loop(count, initial, lower_iteration, get_int(op.unroll))
    return final or None


@register_lowering(control.WhenOp)
def lower_when(state: Lowering, op: control.WhenOp) -> Sequence[LoweredValue] | None:
    if state.ping_pong and op is state.ping_pong.pipeline.parent_op():
        ping_pong.lower_ping_pong_region(state, state.ping_pong, op)
        return None
    condition = state.builder.emit_predicate(state.get_accesses(op)[0].guards)
    initial = state.get_carried_values(op.initial)
    with state.enter_control_flow(op.divergence, repeats=False):
        final = state.builder.emit_if_else(
            condition, lambda: state.lower_block(op.body.block, [], initial), lambda: initial
        )
    return final or None
