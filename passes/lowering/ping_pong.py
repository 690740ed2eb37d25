"""The ping-pong schedule: two consumer warpgroups run alternate iterations of a region, fed by one producer warp.

A warpgroup starts its pipeline once the other has issued its last step. The tensor cores therefore stay busy, and one
warpgroup's epilogue overlaps the other's main loop.
"""

from __future__ import annotations

from xdsl.ir import Operation

from gaia.dialects.domain.control import PipelineOp, WhenOp
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.domain.matrix import MmaOp, MmaWaitOp
from gaia.dialects.domain.memory import StoreOp, is_shared
from gaia.dialects.domain.tiles import CollectiveOp, RelayoutOp
from gaia.dialects.elements import I32
from gaia.dialects.index import ZERO, Index, less_than
from gaia.dialects.operation import get_bool
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import WARPGROUP_SIZE
from gaia.passes.lowering import pipeline_stages, vector_access
from gaia.passes.lowering.collectives import make_subgroup_uniform
from gaia.passes.lowering.mma import can_use_wgmma
from gaia.passes.lowering.relayouts import plan_register_exchanges
from gaia.passes.lowering.state import Lowering, PingPongState


def find_ping_pong_pipeline(state: Lowering) -> PipelineOp | None:
    """Return the pipeline of the kernel's `domain.when relay`, or None if two warpgroups cannot alternate on it.

    They must share no barrier, and no shared memory but the pipeline's stages.
    """
    ops = list(state.function.walk())
    pipeline = next((op for op in ops if isinstance(op, PipelineOp)), None)
    if not (pipeline and isinstance(region_op := pipeline.parent_op(), WhenOp) and get_bool(region_op.relay)):
        return None

    def is_supported(op: Operation) -> bool:
        match op:
            case MmaOp():
                return can_use_wgmma(state, op) and pipeline.is_ancestor(op)
            case RelayoutOp():
                return plan_register_exchanges(state, layout_of(op.input), layout_of(op.result)) is not None
            case StoreOp():
                return region_op.is_ancestor(op) and not is_shared(op.buffer)
        return op is pipeline or isinstance(op, MmaWaitOp) or not isinstance(op, CollectiveOp)

    has_static_shape = state.function.thread_count == WARPGROUP_SIZE and pipeline.access.data.indices[0].is_constant
    return pipeline if has_static_shape and all(map(is_supported, ops)) else None


def initialize_ping_pong(state: Lowering, pipeline: PipelineOp, launch_index: Index) -> None:
    """Set up `state` in the consumer branch. Warpgroup 1 arrives at the barrier of warpgroup 0, which runs first."""
    builder = state.builder
    warpgroup_index = make_subgroup_uniform(state, launch_index // WARPGROUP_SIZE % 2)
    state.thread_index = launch_index % WARPGROUP_SIZE
    state.ping_pong = PingPongState(pipeline, warpgroup_index, builder.allocate_private([1], I32))
    _store_idle_flag(state, state.ping_pong, warpgroup_index)
    with builder.emit_if(builder.emit_predicate([warpgroup_index - 1])):
        state.emit_named_barrier(ZERO)


def _store_idle_flag(state: Lowering, ping_pong: PingPongState, is_idle: Index) -> None:
    vector_access.store_private_index(state.builder, ping_pong.idle_flag, state.builder.emit_index(is_idle, I32))


def lower_ping_pong_region(state: Lowering, ping_pong: PingPongState, op: WhenOp) -> None:
    """Emit `op.body` for the active consumer warpgroup. The idle one only advances its pipeline stage and phase."""
    builder = state.builder
    is_idle = vector_access.load_private_index(builder, ping_pong.idle_flag, 2)
    _store_idle_flag(state, ping_pong, 1 - is_idle)

    def emit_active_branch() -> list[Scalar]:
        return state.lower_block(op.body.block, [], [])

    def emit_idle_branch() -> list[Scalar]:
        pipeline_stages.advance_pipeline(state, ping_pong.pipeline, ping_pong.pipeline.access.data.indices[0].offset)
        return []

    builder.emit_if_else(builder.emit_predicate([less_than(is_idle, 1)]), emit_active_branch, emit_idle_branch)
