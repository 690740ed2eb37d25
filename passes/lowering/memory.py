"""Lowering rules for loads and stores. Neighboring ops on one buffer are batched, so that they share vectors."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue
from xdsl.traits import Pure

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain import memory
from gaia.dialects.domain.layout import Layout, get_common_layout, layout_of
from gaia.dialects.domain.tiles import PositionOp
from gaia.dialects.elements import BOOL, U64, bytes_of, dtype_of, shape_of
from gaia.dialects.index import Access, Index, IndexLike, as_index, linearize
from gaia.dialects.kernel.memory import PollOp, PrefetchOp
from gaia.dialects.operation import AccessOp, iter_following_ops
from gaia.dialects.opnode.fused import get_indexed_shape
from gaia.dialects.scalars import Scalar
from gaia.passes.lowering import atomics, vector_access
from gaia.passes.lowering.builder import Lane
from gaia.passes.lowering.lanes import emit_any_lane, emit_mask
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering
from gaia.passes.lowering.vector_access import FlatAccess


def compute_unswizzled_address(buffer: SSAValue, indices: Sequence[IndexLike]) -> Index:
    """Return the flat element offset of `indices` in a `domain` buffer, before the swizzle's xor."""
    if not (swizzle := memory.get_swizzle(buffer)):
        return linearize(indices, get_indexed_shape(buffer))
    *outer, row, column = indices
    *sizes, rows, columns = shape_of(buffer)
    swizzle_columns = swizzle // dtype_of(buffer).itemsize
    tiled_indices = [*outer, as_index(column) // swizzle_columns, row, as_index(column) % swizzle_columns]
    return linearize(tiled_indices, [*sizes, columns // swizzle_columns, rows, swizzle_columns])


def compute_address(buffer: SSAValue, indices: Sequence[IndexLike]) -> Index:
    """Return the flat element offset. A swizzle xors each 16-byte chunk's index with that of its 128-byte line."""
    address = compute_unswizzled_address(buffer, indices)
    if not (chunk_count := memory.get_swizzle(buffer) // 16):
        return address
    chunk_size = 16 // dtype_of(buffer).itemsize
    chunk_index = address // chunk_size % chunk_count
    return address + ((chunk_index ^ (address // (8 * chunk_size) % chunk_count)) - chunk_index) * chunk_size


def _get_flat_accesses(state: Lowering, op: AccessOp, buffer: SSAValue, layout: Layout) -> list[FlatAccess]:
    access = op.access.data
    return state.get_accesses(op, layout, Access((compute_address(buffer, access.indices),), access.guards))


def _should_bypass_cache(state: Lowering, buffer: SSAValue) -> bool:
    """Return whether to write `buffer` with non-temporal stores: it is an output too large for a CPU's caches.

    An ordinary store would read each cache line before it overwrites it.
    """
    if (
        not state.target.has_unaligned_vectors
        or bytes_of(buffer) < 2 * state.target.cache_bytes
        or buffer in state.partial_parameters
    ):
        return False
    is_read = any(isinstance(use.operation, memory.LoadOp) for use in buffer.uses)
    return buffer in state.function.output_parameters and not is_read


@register_lowering(memory.SharedOp)
def lower_shared(state: Lowering, op: memory.SharedOp) -> None:
    """Shared buffers are laid out before any op is lowered."""


@register_lowering(memory.LoadOp)
def lower_load(state: Lowering, op: memory.LoadOp) -> None:
    if not isinstance(op.source.type, MemRefType):
        value = state.get_vector(op.source)
        layout = layout_of(op.result)
        mask = state.builder.pack_scalars(
            state.builder.emit_predicate(access.guards) for access in state.get_accesses(op, layout)
        )
        state.value_map[op.result] = mask.select(value, 0) if op.access.data.guards else value
        return
    is_read_only = not memory.is_shared(op.source) and op.source not in state.function.output_parameters
    batch = [op]
    for other in iter_following_ops(op):
        if isinstance(other, memory.LoadOp):
            is_ready = other not in state.lowered_ops and all(symbol in state.value_map for symbol in other.symbols)
            if other.source is op.source and is_ready and (state.producer_ops is None or other in state.producer_ops):
                batch.append(other)
        elif not is_read_only and not other.has_trait(Pure):
            break
    accesses_by_op = [_get_flat_accesses(state, load, op.source, layout_of(load.result)) for load in batch]
    accesses = [access for op_accesses in accesses_by_op for access in op_accesses]
    buffer = state.get_buffer(op.source)
    if op.source in state.partial_parameters:
        lanes = iter(vector_access.emit_partial_loads(state.builder, buffer, accesses))
    else:
        lanes = iter(vector_access.emit_loads(state.builder, buffer, accesses, allow_overread=is_read_only))
    for load, op_accesses in zip(batch, accesses_by_op, strict=True):
        state.value_map[load.result] = state.builder.gather_lanes([next(lanes) for _ in op_accesses])
    state.lowered_ops.update(batch[1:])


@register_lowering(memory.PrefetchOp)
def lower_prefetch(state: Lowering, op: memory.PrefetchOp) -> None:
    builder = state.builder
    buffer = state.get_buffer(op.source)
    accesses = _get_flat_accesses(state, op, op.source, get_common_layout(op.symbols))
    for window in vector_access.find_prefetch_windows(builder, buffer, accesses):
        if _should_bypass_cache(state, op.source) and vector_access.covers_cache_lines(buffer, window):
            continue
        operands = (
            buffer,
            vector_access.emit_base_offset(builder, window),
            *builder.emit_predicate_operands(accesses[window.members[0][0]].guards),
        )
        builder.add_op(PrefetchOp.of(*operands, displacement=window.start or None))


@register_lowering(memory.AwaitOp)
def lower_await(state: Lowering, op: memory.AwaitOp) -> list[LoweredValue]:
    builder = state.builder
    zero = state.builder.emit_literal(0, U64)

    def emit_spin_wait(access: FlatAccess) -> Scalar:
        def emit_poll(_: Scalar) -> tuple[Scalar, Scalar]:
            poll = PollOp.of(state.get_buffer(op.source), to_ssa(builder.emit_index(access.indices[0])))
            value = builder.wrap_value(builder.add_op(poll).result)
            return value.eq(0), value

        predicate = builder.emit_predicate(access.guards)
        return builder.emit_if_else(predicate, lambda: [builder.emit_do_while(zero, emit_poll)], lambda: [zero])[0]

    return [builder.pack_scalars(map(emit_spin_wait, _get_flat_accesses(state, op, op.source, layout_of(op.result))))]


@register_lowering(memory.TicketOp)
def lower_fetch_and_increment(state: Lowering, op: memory.TicketOp) -> list[LoweredValue]:
    accesses = _get_flat_accesses(state, op, op.buffer, layout_of(op.result))
    builder = state.builder
    buffer = state.get_buffer(op.buffer)
    return [builder.pack_scalars(atomics.fetch_and_increment(builder, buffer, access) for access in accesses)]


def _get_store_operands(state: Lowering, op: memory.StoreOp) -> tuple[list[FlatAccess], list[Lane]]:
    layout = get_common_layout([op.value, *op.symbols])
    value = state.get_vector(op.value)
    election_guards = state.elect_thread(layout.thread_digits)
    accesses = [
        Access.of(access.indices, [*access.guards, *election_guards])
        for access in _get_flat_accesses(state, op, op.buffer, layout)
    ]
    return accesses, [(value, register) for register in layout_of(op.value).broadcast_registers(layout)]


def _store_flag(state: Lowering, op: memory.StoreOp) -> None:
    """Store one value to one element if the guards hold in any register, with a single branch."""
    builder = state.builder
    layout = get_common_layout(op.symbols)
    guards = set(op.access.data.guards)
    conditions = []
    for variable, symbol in op.get_bindings():
        # A guard that was made from a condition is tested as that condition, which keeps it in vectors.
        condition_guards = {guard for guard in guards if guard.terms == ((variable, 1),) and guard.offset == -1}
        if condition_guards and isinstance(symbol.owner, PositionOp) and dtype_of(symbol.owner.input) == BOOL:
            conditions.append(state.get_vector(symbol.owner.operands[0], layout))
            guards -= condition_guards
    remaining = Access.of((), [guard for guard in op.access.data.guards if guard in guards])
    mask = reduce(
        and_, conditions, emit_mask(builder, [access.guards for access in state.get_accesses(op, layout, remaining)])
    )
    with builder.emit_if(emit_any_lane(builder, mask)):
        access = Access.of([0], state.elect_thread(layout.thread_digits))
        vector_access.emit_stores(builder, state.get_buffer(op.buffer), [access], [(state.get_vector(op.value), 0)])


@register_lowering(memory.StoreOp)
def lower_store(state: Lowering, op: memory.StoreOp) -> None:
    is_flag = not (op.access.data.indices or op.combiner or layout_of(op.value).axes)
    if is_flag and get_common_layout(op.symbols).register_count > 1:
        _store_flag(state, op)
        return
    accesses, lanes = _get_store_operands(state, op)
    if op.combiner:
        atomics.emit_combining_store(state.builder, state.get_buffer(op.buffer), accesses, lanes, op.combiner.data)
        return
    first_address = accesses[0].indices[0]
    for other in iter_following_ops(op):
        if not isinstance(other, memory.StoreOp) or other.buffer is not op.buffer or other.combiner:
            break
        next_accesses, next_lanes = _get_store_operands(state, other)
        # Stores may be reordered only if their addresses are provably distinct.
        addresses = [access.indices[0] for access in (*accesses, *next_accesses)]
        share_base = all((address - first_address).is_constant for address in addresses)
        if not share_base or len(set(addresses)) < len(addresses):
            break
        accesses = accesses + next_accesses
        lanes = lanes + next_lanes
        state.lowered_ops.add(other)
    if op.buffer in state.partial_parameters:
        vector_access.emit_partial_stores(state.builder, state.get_buffer(op.buffer), accesses, lanes)
    else:
        vector_access.emit_stores(
            state.builder, state.get_buffer(op.buffer), accesses, lanes, _should_bypass_cache(state, op.buffer)
        )
