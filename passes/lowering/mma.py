"""`domain.mma`: by wgmma, by warp-level MMA or by FMAs, as the target and the accumulator layout allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant, to_ssa
from gaia.dialects.domain.control import PipelineOp
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.domain.matrix import MmaOp, MmaWaitOp, PairOp, make_accumulator_layout
from gaia.dialects.domain.memory import get_swizzle, is_shared
from gaia.dialects.domain.tiles import BroadcastOp
from gaia.dialects.elements import F64, HALF_DTYPES, I32, MMA_FORMATS, U32, U64, dtype_of, shape_of
from gaia.dialects.index import Access, Index, IndexLike
from gaia.dialects.kernel import matrix
from gaia.dialects.operation import get_bool, get_int
from gaia.dialects.opnode.half_precision import half_from_bits
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.real import round_to_half
from gaia.dialects.target import WARP_SIZE, MmaScope
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.memory import compute_address, compute_unswizzled_address
from gaia.passes.lowering.relayouts import stage_in_shared
from gaia.passes.lowering.state import LoweredValue, Lowering, register_lowering

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class SharedMmaOperand:
    """One pipeline stage of a shared buffer, indexed by the M or N coordinate (`outer`) and the K coordinate."""

    buffer: SSAValue
    stage: Index
    is_k_major: bool

    def get_indices(self, outer: IndexLike, k: IndexLike) -> list[IndexLike]:
        return [self.stage, outer, k] if self.is_k_major else [self.stage, k, outer]

    def compute_address(self, outer: IndexLike, k: IndexLike) -> Index:
        return compute_address(self.buffer, self.get_indices(outer, k))


@dataclass(frozen=True)
class WarpGrid:
    """The rows and columns of warps over which accumulators in a tensor-core layout are distributed."""

    row_count: int
    column_count: int

    @staticmethod
    def from_op(op: MmaOp, thread_count: int) -> WarpGrid | None:
        """Return the grid whose accumulator layout `op` has, or None if tensor cores cannot run `op`."""
        rows, columns = (1, *shape_of(op.result))[-2:]
        if dtype_of(op.right) not in (*HALF_DTYPES, F64) or op.k_size % 16 or thread_count % WARP_SIZE:
            return None
        warp_count = thread_count // WARP_SIZE
        for grid_columns in (count for count in range(1, warp_count + 1) if warp_count % count == 0):
            grid_rows = warp_count // grid_columns
            fits = rows % (16 * grid_rows) == 0 and columns % (8 * grid_columns) == 0
            if fits and layout_of(op.result) == make_accumulator_layout(grid_rows, grid_columns, rows, columns):
                is_fragment = grid_columns == 1 and layout_of(op.left) == make_accumulator_layout(
                    grid_rows, 1, rows, op.k_size
                )
                return WarpGrid(grid_rows, grid_columns) if is_shared(op.left) or is_fragment else None
        return None


def can_use_wgmma(state: Lowering, op: MmaOp) -> bool:
    """Return whether `op` can run as warpgroup MMAs that read their operands directly from shared memory."""
    warps = WarpGrid.from_op(op, state.function.thread_count)
    wgmma = state.target.find_mma(dtype_of(op.right), MmaScope.WARPGROUP)
    if not (warps and wgmma and warps.row_count % 4 == 0):
        return False
    columns = shape_of(op.result)[-1] // warps.column_count
    column_multiple = 8 if get_bool(op.transpose_right) or warps.column_count == 1 else get_swizzle(op.right) // 2
    is_swizzled = get_swizzle(op.right) and (
        not is_shared(op.left)
        or get_swizzle(op.left) == 128
        or (get_swizzle(op.left) and not get_bool(op.transpose_left))
    )
    return bool(is_swizzled) and columns <= wgmma.shape[1] and columns % column_multiple == 0


@register_lowering(MmaOp)
def lower_mma(state: Lowering, op: MmaOp) -> Sequence[LoweredValue]:
    stages = state.get_accesses(op)[0].indices
    left = SharedMmaOperand(op.left, stages[0], not get_bool(op.transpose_left))
    right = SharedMmaOperand(op.right, stages[1], get_bool(op.transpose_right))
    warps = WarpGrid.from_op(op, state.function.thread_count)
    if warps and can_use_wgmma(state, op):
        return [_emit_wgmma(state, op, left, right, warps)]
    if dtype_of(op.right) == F64:
        has_f64_mma = warps and state.target.find_mma(F64) and is_shared(op.left)
        return [(_emit_f64_mma if has_f64_mma else _emulate_mma)(state, op, left, right)]
    has_warp_mma = state.target.find_mma(dtype_of(op.right), MmaScope.WARP) is not None
    if warps and has_warp_mma and shape_of(op.result)[-1] // warps.column_count % 16 == 0:
        return [_emit_warp_mma(state, op, left, right, warps)]
    return [_emulate_mma(state, op, left, right)]


@register_lowering(MmaWaitOp)
def lower_mma_wait(state: Lowering, op: MmaWaitOp) -> Sequence[LoweredValue]:
    values = [state.get_full_vector(tile) for tile in op.accumulators]
    if not state.uses_wgmma:
        return values
    pending = get_int(op.pending)
    pipeline = op.parent_op()
    while pipeline is not None and not isinstance(pipeline, PipelineOp):
        pipeline = pipeline.parent_op()
    if pipeline is not None:
        # Only a warp-specialized pipeline holds a stage for pending MMAs, and only for one iteration.
        is_warp_specialized = pipeline in state.mbarriers and pipeline is op.parent_op()
        pending = min(
            pending, sum(isinstance(inner, MmaOp) for inner in pipeline.compute.block.ops) if is_warp_specialized else 0
        )
    wait = matrix.MmaWaitOp.of(*map(to_ssa, values), pending=pending)
    return [state.builder.wrap_value(result) for result in state.builder.add_op(wait).results]


@register_lowering(PairOp)
def lower_pack_halves(state: Lowering, op: PairOp) -> Sequence[LoweredValue]:
    builder = state.builder
    values = state.get_full_vector(op.input)
    lanes = range(layout_of(op.input).register_count)
    if state.target.has_tensor_cores:
        words: Scalar = builder.wrap_value(builder.emit_pure(matrix.PairOp, to_ssa(values), format=op.format))
    else:
        low, high = (
            builder.extract_lanes(values, lanes[half::2]).apply(f"to_{op.format.data}").cast(U32) for half in (0, 1)
        )
        words = low | high << 16
    return [builder.gather_lanes((words, lane // 2) for lane in lanes)]


def _get_block_registers(row_block: int, column_blocks: Sequence[int], width: int) -> list[int]:
    """Return a thread's registers of some 16 x 8 blocks, in MMA operand order. A row has `width` registers."""
    return [
        (2 * row_block + half) * width + 2 * block + lane
        for block in column_blocks
        for half in (0, 1)
        for lane in (0, 1)
    ]


def _emit_left_fragment(state: Lowering, op: MmaOp, row_block: int, k: int) -> SSAValue:
    """Return a 16 x 16 fragment of a left operand in registers. Two accumulator blocks already have its layout."""
    lanes = _get_block_registers(row_block, [k // 8, k // 8 + 1], op.k_size // 4)
    if dtype_of(op.left) == U32:
        return to_ssa(state.builder.gather_lanes((state.get_full_vector(op.left), lane) for lane in lanes[::2]))
    values = state.builder.extract_lanes(state.get_full_vector(op.left), lanes)
    return state.builder.emit_pure(matrix.PairOp, to_ssa(values), format=MMA_FORMATS[dtype_of(op.right)])


def _emit_matrix_descriptor(state: Lowering, operand: SharedMmaOperand, outer: IndexLike, k: int) -> SSAValue:
    """Return the wgmma shared memory descriptor of 16 steps of K from (`outer`, `k`).

    Its fields, in units of 16 bytes, are the start address, the leading dimension offset, and the stride of 8 rows.
    """
    builder = state.builder
    swizzle = get_swizzle(operand.buffer)
    leading_offset = 1 if operand.is_k_major else shape_of(operand.buffer)[-2] * swizzle // 16
    high_word = 8 * swizzle // 16 << 32 | _SWIZZLE_MODES[swizzle] << 62
    base = builder.wrap_value(builder.emit_pure(matrix.SharedAddressOp, state.get_buffer(operand.buffer)))
    start = compute_unswizzled_address(operand.buffer, operand.get_indices(outer, k)) // 8
    dynamic_start = ((base & 0x3FFFF) >> 4).apply("plus", builder.emit_index(start - start.offset, base.dtype))
    return to_ssa(dynamic_start.apply("plus", (leading_offset << 16) + start.offset).cast(U64) | high_word)


def _emit_wgmma(state: Lowering, op: MmaOp, left: SharedMmaOperand, right: SharedMmaOperand, warps: WarpGrid) -> Scalar:
    builder = state.builder
    rows, columns = shape_of(op.result)
    warp = state.warpgroup_index * 4
    width = columns // warps.column_count // 4
    accumulators = state.get_full_vector(op.accumulators)
    blocks = range(rows // (16 * warps.row_count))
    orders = [_get_block_registers(block, range(width // 2), width) for block in blocks]
    sums = [to_ssa(builder.extract_lanes(accumulators, order)) for order in orders]
    steps = list(product(range(0, op.k_size, 16), blocks))
    first_row = warp % warps.row_count // 4 * 64
    first_column = warp // warps.row_count * (columns // warps.column_count)
    lefts = [
        _emit_matrix_descriptor(state, left, first_row + block * 16 * warps.row_count, k)
        if is_shared(op.left)
        else _emit_left_fragment(state, op, block, k)
        for k, block in steps
    ]
    is_zero = isinstance(op.accumulators.owner, BroadcastOp) and get_constant(op.accumulators.owner.input) == 0
    live_sums = [] if is_zero else sums
    fenced: list[SSAValue] = list(
        builder.add_op(matrix.MmaBeginOp.of(*live_sums, *(() if is_shared(op.left) else lefts))).results
    )
    sums = fenced[: len(live_sums)] or sums
    lefts = fenced[len(live_sums) :] or lefts
    for (k, block), fragment in zip(steps, lefts, strict=True):
        mma = matrix.GroupMmaOp.of(
            sums[block],
            fragment,
            _emit_matrix_descriptor(state, right, first_column, k),
            format=MMA_FORMATS[dtype_of(op.right)],
            transpose_left=not left.is_k_major or None,
            transpose_right=not right.is_k_major or None,
            fresh=(is_zero and k == 0) or None,
        )
        sums[block] = builder.add_op(mma).result
    builder.add_op(matrix.OrderOp.of(what="mma_commit"))
    lanes_by_register = {
        register: (builder.wrap_value(sums[block]), lane)
        for block in blocks
        for lane, register in enumerate(orders[block])
    }
    return builder.gather_lanes(lanes_by_register[register] for register in range(len(lanes_by_register)))


def _emit_warp_mma(
    state: Lowering, op: MmaOp, left: SharedMmaOperand, right: SharedMmaOperand, warps: WarpGrid
) -> Scalar:
    builder = state.builder
    rows, columns = shape_of(op.result)
    warp = state.thread_index // WARP_SIZE
    lane = state.thread_index % WARP_SIZE
    width = columns // warps.column_count // 4
    accumulators = state.get_full_vector(op.accumulators)
    sums = [
        to_ssa(builder.extract_lanes(accumulators, [register]))
        for register in range(layout_of(op.result).register_count)
    ]

    def load_fragments(operand: SharedMmaOperand, outer: Index, k: IndexLike) -> SSAValue:
        """Emit `ldmatrix`. Each lane supplies the address of one row of the 8 x 8 block at (`outer`, `k`)."""
        coordinates = (outer + lane % 8, k) if operand.is_k_major else (outer, k + lane % 8)
        offset = to_ssa(builder.emit_index(operand.compute_address(*coordinates), I32))
        buffer = state.get_buffer(operand.buffer)
        return builder.add_op(matrix.LoadMatrixOp.of(buffer, offset, transpose=not operand.is_k_major or None)).result

    for k in range(0, op.k_size, 16):
        lefts = [
            load_fragments(
                left, (block * warps.row_count + warp % warps.row_count) * 16 + lane // 8 % 2 * 8, k + lane // 16 * 8
            )
            if is_shared(op.left)
            else _emit_left_fragment(state, op, block, k)
            for block in range(rows // (16 * warps.row_count))
        ]
        for pair in range(width // 4):
            first_column = warp // warps.row_count * (columns // warps.column_count) + 16 * pair
            right_fragments = builder.wrap_value(
                load_fragments(right, first_column + lane // 16 * 8, k + lane // 8 % 2 * 8)
            )
            for (block, fragment), half in product(enumerate(lefts), (0, 1)):
                registers = _get_block_registers(block, [2 * pair + half], width)
                operands = (
                    fragment,
                    to_ssa(builder.extract_lanes(right_fragments, [2 * half, 2 * half + 1])),
                    *(sums[register] for register in registers),
                )
                mma = builder.add_op(matrix.MmaOp.of(*operands, format=MMA_FORMATS[dtype_of(op.right)]))
                for register, result in zip(registers, mma.results, strict=True):
                    sums[register] = result
    return builder.pack_scalars(map(builder.wrap_value, sums))


def _emit_f64_mma(state: Lowering, op: MmaOp, left: SharedMmaOperand, right: SharedMmaOperand) -> Scalar:
    builder = state.builder
    layout = layout_of(op.result)
    lane = state.thread_index % WARP_SIZE
    rows = layout.compute_coordinates(-2, state.thread_index)
    width = layout.register_shape[-1]
    columns = [first - lane % 4 * 2 + lane // 4 for first in layout.compute_coordinates(-1, state.thread_index)[::2]]
    blocks = {
        block: _get_block_registers(block[0], [block[1]], width)
        for block in product(range(len(rows) // 2), range(len(columns)))
    }
    sums = {
        block: builder.extract_lanes(state.get_full_vector(op.accumulators), registers)
        for block, registers in blocks.items()
    }
    for k in (first + lane % 4 for first in range(0, op.k_size, 4)):
        lefts, rights = (
            vector_access.emit_loads(
                builder,
                state.get_buffer(operand.buffer),
                [Access.of([operand.compute_address(coordinate, k)]) for coordinate in outer],
            )
            for operand, outer in ((left, rows), (right, columns))
        )
        for row, column in blocks:
            operands = (
                builder.gather_lanes(lefts[2 * row : 2 * row + 2]),
                builder.gather_lanes([rights[column]]),
                sums[row, column],
            )
            sums[row, column] = builder.wrap_value(builder.add_op(matrix.DoubleMmaOp.of(*map(to_ssa, operands))).result)
    lanes_by_register = {
        register: (sums[block], position)
        for block, registers in blocks.items()
        for position, register in enumerate(registers)
    }
    return builder.gather_lanes(lanes_by_register[register] for register in range(len(lanes_by_register)))


def _emulate_mma(state: Lowering, op: MmaOp, left: SharedMmaOperand, right: SharedMmaOperand) -> Scalar:
    """Emit FMAs. Each thread loads the rows and columns that its own accumulators need."""
    builder = state.builder
    layout = layout_of(op.result)
    k_unroll = gcd(op.k_size, 4)
    rows = layout.compute_coordinates(-2, state.thread_index)
    columns = layout.compute_coordinates(-1, state.thread_index)
    if is_shared(op.left):
        left_buffer = state.get_buffer(op.left)
    else:
        value = state.get_vector(op.left)
        operand_dtype = dtype_of(op.right)
        if value.dtype == U32:
            shifts = builder.pack_scalars(
                builder.emit_literal(lane % 2 * 16, U32) for lane in range(layout_of(op.left).register_count)
            )
            value = half_from_bits(value >> shifts, operand_dtype)
        elif operand_dtype in HALF_DTYPES:
            value = round_to_half(value, operand_dtype)
        left_buffer = stage_in_shared(state, value, layout_of(op.left), shape_of(op.left))

    def compute_left_address(row: Index, k: Index) -> Index:
        return left.compute_address(row, k) if is_shared(op.left) else row * op.k_size + k

    def emit_k_step(counter: Index, carried: list[Scalar]) -> list[Scalar]:
        k_indices = [counter * k_unroll + offset for offset in range(k_unroll)]
        (total,) = carried
        lefts = vector_access.emit_loads(
            builder, left_buffer, [Access.of([compute_left_address(row, k)]) for k in k_indices for row in rows]
        )
        right_accesses = [Access.of([right.compute_address(column, k)]) for k in k_indices for column in columns]
        rights = vector_access.emit_loads(builder, state.get_buffer(op.right), right_accesses)
        pairs = list(product(range(len(rows)), range(len(columns))))
        for step in range(k_unroll):
            x = builder.gather_lanes(lefts[step * len(rows) + row] for row, _ in pairs)
            y = builder.gather_lanes(rights[step * len(columns) + column] for _, column in pairs)
            total = x.apply("fma", y, total)
        return [total]

    return builder.emit_loop(op.k_size // k_unroll, [state.get_full_vector(op.accumulators)], emit_k_step)[0]
