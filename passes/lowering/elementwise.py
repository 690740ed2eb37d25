"""Lowering rules for ops that need no communication between threads."""

from gaia.dialects.builder import get_constant
from gaia.dialects.domain import tiles
from gaia.dialects.domain.layout import get_common_layout, layout_of
from gaia.dialects.elements import I32, I64, U32, U64, dtype_of, kind
from gaia.dialects.index import extent_of
from gaia.dialects.kernel.host import TrapOp
from gaia.dialects.operation import get_bool, get_int
from gaia.passes.lowering import lanes
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering


@register_lowering(tiles.LiteralOp)
def lower_literal(state: Lowering, op: tiles.LiteralOp) -> list[LoweredValue]:
    return [state.builder.emit_literal(op.literal.array, op.literal.data.dtype)]


@register_lowering(tiles.ElementwiseOp)
def lower_elementwise(state: Lowering, op: tiles.ElementwiseOp) -> list[LoweredValue]:
    operands = [state.get_vector(operand, layout_of(op.result)) for operand in op.operands]
    return [state.builder.apply(op.operator.data, operands, op.declared_dtype)]


@register_lowering(tiles.BroadcastOp)
def lower_broadcast(state: Lowering, op: tiles.BroadcastOp) -> list[LoweredValue]:
    return [state.get_vector(op.input, layout_of(op.result))]


@register_lowering(tiles.IotaOp, tiles.ThreadIdOp)
def lower_iota(state: Lowering, op: tiles.IotaOp | tiles.ThreadIdOp) -> list[LoweredValue]:
    return [layout_of(op.result).compute_coordinates(0, state.thread_index)]


@register_lowering(tiles.GroupIdOp)
def lower_workgroup_id(state: Lowering, op: tiles.GroupIdOp) -> list[LoweredValue]:
    cluster_size = state.cluster_size if get_int(op.dimension) == 0 else 1
    return [
        [state.builder.emit_id("group", extent_of(op.result) * cluster_size, get_int(op.dimension)) // cluster_size]
    ]


@register_lowering(tiles.GroupSizeOp)
def lower_workgroup_size(state: Lowering, op: tiles.GroupSizeOp) -> list[LoweredValue]:
    return [state.builder.emit_literal(state.function.workgroup_shape[get_int(op.dimension)], I64)]


@register_lowering(tiles.IndexOp)
def lower_index(state: Lowering, op: tiles.IndexOp) -> list[LoweredValue]:
    indices = [access.indices[0] for access in state.get_accesses(op)]
    return [lanes.emit_index_vector(state.builder, indices, dtype_of(op.result))]


@register_lowering(tiles.HoldsOp)
def lower_predicate(state: Lowering, op: tiles.HoldsOp) -> list[LoweredValue]:
    return [lanes.emit_mask(state.builder, [access.guards for access in state.get_accesses(op)])]


@register_lowering(tiles.PositionOp)
def lower_clamp_index(state: Lowering, op: tiles.PositionOp) -> list[LoweredValue]:
    value = state.get_vector(op.input)
    extent = extent_of(op.result)
    is_result_32_bit = extent < 1 << 31
    is_input_32_bit = is_result_32_bit and value.dtype.itemsize <= 4
    if kind(value.dtype) == "i":
        value = value.cast(I32 if is_input_32_bit else I64)
        value = (value < 0).select(value + extent, value) if get_bool(op.wrap) else value
        if state.builder.target.has_unaligned_vectors:
            return [value.apply("max", 0).apply("min", extent - 1).cast(I32 if is_result_32_bit else I64)]
    # A negative value, cast to unsigned, exceeds the extent.
    bounded = value.cast(U32 if is_input_32_bit else U64).apply("min", extent - 1)
    clamped = (value < 0).select(0, bounded) if kind(value.dtype) == "i" else bounded
    return [clamped.cast(I32 if is_result_32_bit else I64)]


@register_lowering(tiles.RequireOp)
def lower_require(state: Lowering, op: tiles.RequireOp) -> None:
    builder = state.builder
    layout = get_common_layout(op.operands)
    failed = ~state.get_vector(op.condition, layout)
    mask = lanes.emit_mask(builder, [access.guards for access in state.get_accesses(op, layout)])
    any_failed = lanes.emit_any_lane(builder, failed & mask)
    if (constant := get_constant(any_failed)) is None or constant:
        with builder.emit_if(any_failed):
            builder.add_op(TrapOp.of(message=op.message))
