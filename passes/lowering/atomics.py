"""Combining stores: one atomic instruction where the target has it, and otherwise a compare-and-swap loop."""

from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import F32, I32, get_unsigned_dtype, kind
from gaia.dialects.index import Index
from gaia.dialects.kernel import memory
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.passes.lowering.builder import Lane, ThreadBuilder
from gaia.passes.lowering.vector_access import (
    FlatAccess,
    VectorWindow,
    emit_base_offset,
    emit_read_modify_write,
    find_exact_windows,
)

_MIN_FLUSH_SAFE_TERM = 2.0**-102
"""An atomic f32 add in global memory flushes subnormals to zero. With a term this large, the result is unaffected."""


def emit_combining_store(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], lanes: Sequence[Lane], combiner: str
) -> None:
    if isinstance(buffer.owner, memory.PrivateOp):
        emit_read_modify_write(builder, buffer, accesses, lanes, COMBINERS[combiner])
        return
    dtype = memory.get_storage_dtype(buffer)
    is_shared = isinstance(buffer.owner, memory.SharedOp)
    if kind(dtype) == "f":
        is_native = combiner == "sum" and builder.target.float_atomic_lanes > 0
    else:
        is_native = combiner in memory.AtomicOp.CHOICES["combiner"]
    flushes_subnormals = is_native and dtype == F32 and not is_shared
    are_distinct = len(set(accesses)) == len(accesses)
    max_width = builder.target.float_atomic_lanes if flushes_subnormals and are_distinct else 1
    for window in find_exact_windows(accesses, max_width):
        with builder.emit_if(builder.emit_predicate(accesses[window.members[0][0]].guards)):
            if window.width > 1:
                _emit_atomic_vector_add(
                    builder, buffer, window, [lanes[access_index] for access_index in window.access_indices]
                )
                continue
            for access_index, _ in window.members:
                if flushes_subnormals:
                    _emit_atomic_vector_add(builder, buffer, window, [lanes[access_index]])
                elif is_native:
                    _emit_atomic(builder, buffer, window, builder.gather_lanes([lanes[access_index]]), combiner)
                else:
                    _emit_compare_exchange_loop(
                        builder, buffer, window.address, builder.gather_lanes([lanes[access_index]]), combiner
                    )


def fetch_and_increment(builder: ThreadBuilder, buffer: SSAValue, access: FlatAccess) -> Scalar:
    def emit_increment() -> list[Scalar]:
        op = memory.TicketOp.of(buffer, to_ssa(builder.emit_index(access.indices[0])))
        return [builder.wrap_value(builder.add_op(op).result)]

    return builder.emit_if_else(
        builder.emit_predicate(access.guards), emit_increment, lambda: [builder.emit_literal(0, I32)]
    )[0]


def _emit_atomic(builder: ThreadBuilder, buffer: SSAValue, window: VectorWindow, value: Scalar, combiner: str) -> None:
    offset = emit_base_offset(builder, window)
    builder.add_op(
        memory.AtomicOp.of(to_ssa(value), buffer, offset, combiner=combiner, displacement=window.start or None)
    )


def _emit_atomic_vector_add(
    builder: ThreadBuilder, buffer: SSAValue, window: VectorWindow, lanes: Sequence[Lane]
) -> None:
    """Atomically add f32 `lanes` to `window`. A term that a flush could affect uses compare-and-swap instead."""
    terms = [builder.gather_lanes([lane]) for lane in lanes]

    def emit_exact_path() -> list[Scalar]:
        for lane, term in enumerate(terms):
            if len(terms) > 1:
                _emit_atomic_vector_add(
                    builder, buffer, VectorWindow(window.base, window.start + lane, 1, []), [(term, 0)]
                )
            else:
                _emit_compare_exchange_loop(builder, buffer, window.address, term, "sum")
        return []

    def emit_fast_path() -> list[Scalar]:
        _emit_atomic(builder, buffer, window, builder.pack_scalars(terms), "sum")
        return []

    has_tiny_term = reduce(lambda x, y: x | y, (abs(term) < _MIN_FLUSH_SAFE_TERM for term in terms))
    builder.emit_if_else(has_tiny_term, emit_exact_path, emit_fast_path)


def _emit_compare_exchange_loop(
    builder: ThreadBuilder, buffer: SSAValue, address: Index, value: Scalar, combiner: str
) -> None:
    bits_dtype = get_unsigned_dtype(value.dtype)
    offset = to_ssa(builder.emit_index(address))

    def combine_bits(old: Scalar) -> Scalar:
        return COMBINERS[combiner].combine_states([old.bitcast(value.dtype)], [value])[0].bitcast(bits_dtype)

    def try_exchange(expected: Scalar) -> tuple[Scalar, Scalar]:
        op = memory.CompareExchangeOp.of(buffer, offset, to_ssa(expected), to_ssa(combine_bits(expected)))
        actual = builder.wrap_value(builder.add_op(op).result)
        return actual.ne(expected) & combine_bits(actual).ne(actual), actual

    builder.emit_do_while(builder.emit_literal(0, bits_dtype), try_exchange)
