"""`domain.fragment_mma`: one `mma.sync` instruction, or without tensor cores an emulation through shared memory."""

from collections.abc import Sequence
from itertools import product

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.fragments import FragmentMmaOp
from gaia.dialects.elements import BF16, U32
from gaia.dialects.index import Access, Index
from gaia.dialects.kernel import matrix
from gaia.dialects.opnode.half_precision import half_from_bits
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import WARP_SIZE
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering


@register_lowering(FragmentMmaOp)
def lower_fragment_mma(state: Lowering, op: FragmentMmaOp) -> Sequence[LoweredValue]:
    builder = state.builder
    operands = [state.get_vector(fragment) for fragment in op.fragments]
    words = operands[:6]
    sums = operands[6:]
    if not state.target.has_tensor_cores:
        return _emulate_fragment_mma(state, words, sums)
    mma = matrix.MmaOp.of(
        to_ssa(builder.pack_scalars(words[:4])),
        to_ssa(builder.pack_scalars(words[4:])),
        *map(to_ssa, sums),
        format="bf16",
    )
    return [builder.wrap_value(result) for result in builder.add_op(mma).results]


def _emulate_fragment_mma(state: Lowering, words: Sequence[Scalar], sums: Sequence[Scalar]) -> list[Scalar]:
    builder = state.builder
    thread = state.thread_index
    word_count = len(words)
    (buffer,) = state.allocate_scratch(state.function.thread_count * word_count, [U32])
    accesses = [Access.of([thread * word_count + word_index]) for word_index in range(word_count)]
    vector_access.emit_stores(builder, buffer, accesses, [(word, 0) for word in words])
    state.emit_barrier()

    def load_bf16_pair(lane: Index, word_index: int) -> list[Scalar]:
        access = Access.of([(thread // WARP_SIZE * WARP_SIZE + lane) * word_count + word_index])
        word = builder.gather_lanes(vector_access.emit_loads(builder, buffer, [access]))
        return [half_from_bits(word >> shift, BF16) for shift in (0, 16)]

    def emit_k_step(quarter: Index, totals: list[Scalar]) -> list[Scalar]:
        for row_half, column, k_half in product((0, 1), repeat=3):
            lefts = load_bf16_pair(thread % WARP_SIZE // 4 * 4 + quarter, 2 * k_half + row_half)
            for x, y in zip(lefts, load_bf16_pair((thread % 4 * 2 + column) * 4 + quarter, 4 + k_half), strict=True):
                totals[2 * row_half + column] = x.apply("fma", y, totals[2 * row_half + column])
        return totals

    return builder.emit_loop(4, sums, emit_k_step)
