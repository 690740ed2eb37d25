"""Estimates the bytes that one launch of a `domain` kernel moves, and the operations that it executes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import domain
from gaia.dialects.domain import control, fragments, matrix, memory, tiles
from gaia.dialects.domain.layout import get_common_layout, layout_of
from gaia.dialects.elements import BF16, F32, F64, HALF_DTYPES, Array, DType, bytes_of, dtype_of, get_real_dtype
from gaia.dialects.index import extent_of
from gaia.dialects.index.solving import count_assignments
from gaia.dialects.indexed import PointwiseOp
from gaia.dialects.operation import AccessOp, get_bool, get_ints
from gaia.dialects.target import WARP_SIZE
from gaia.interpreter.vectorized import VectorizedEvaluator

_SAMPLE_COUNT = 4096
_ZERO_COST_OPERATORS = ("cast", "bitcast")


@dataclass(frozen=True)
class KernelWork:
    bytes_read: int
    """An element counts once, however often it is loaded."""
    bytes_written: int
    operation_count: int
    """Scalar operators other than casts. A multiply-add is two."""
    dtype: DType
    """The type whose rate limits the arithmetic."""
    depends_on_data: bool
    """If so, the figures are upper bounds: every branch is taken, and every loop runs to its limit."""

    @property
    def total_bytes(self) -> int:
        return self.bytes_read + self.bytes_written


class ExecutionCounts(VectorizedEvaluator):
    """How often each op of a kernel runs in one launch.

    Counts and conditions may differ between workgroups, threads and iterations, so a stratified sample is averaged.
    """

    def __init__(self, function: domain.FuncOp) -> None:
        super().__init__()
        self.counts_by_op: dict[Operation, float] = {}
        self.depends_on_data = False
        self._random = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            self._visit_block(function.body.block, np.full(_SAMPLE_COUNT, float(prod(function.grid_shape))))

    def _sample_indices(self, extent: int | Array) -> Array:
        return np.asarray((2 * self._random.permutation(_SAMPLE_COUNT) + 1) * extent // (2 * _SAMPLE_COUNT))

    def _visit_block(self, block: Block, weights: Array) -> None:
        execution_count = float(weights.mean())
        for op in block.ops:
            self.counts_by_op[op] = execution_count
            if isinstance(op, tiles.IotaOp | tiles.ThreadIdOp | tiles.GroupIdOp):
                self.values[op.result] = self._sample_indices(extent_of(op.result))
            elif isinstance(op, PointwiseOp | tiles.LiteralOp) and all(
                operand in self.values for operand in op.operands
            ):
                self.values.update(zip(op.results, self.evaluate_op(op), strict=True))
            body_weights = weights * self._sample_trip_counts(op) if isinstance(op, control.ControlOp) else weights
            for region in op.regions:
                self._visit_block(region.block, body_weights)

    def _sample_trip_counts(self, op: control.ControlOp) -> Array:
        is_known = all(symbol in self.values for symbol in op.symbols)
        self.depends_on_data |= not is_known or (isinstance(op, control.ForOp) and get_bool(op.settles))
        if isinstance(op, control.WhenOp):
            return self.evaluate_access(op)[1] if is_known else np.asarray(True)
        counts = np.maximum(self.evaluate_access(op)[0][0] if is_known else op.access.data.indices[0].high, 0)
        self.values.update(dict.fromkeys((region.block.args[0] for region in op.regions), self._sample_indices(counts)))
        return np.asarray(counts)


def _count_tile_elements(value: SSAValue) -> int:
    return prod(layout_of(value).shape)


def _count_operations(op: Operation) -> Iterator[tuple[DType, int]]:
    match op:
        case tiles.ElementwiseOp() if op.operator.data not in _ZERO_COST_OPERATORS:
            yield dtype_of(op.operands[-1]), _count_tile_elements(op.result) * (1 + (op.operator.data == "fma"))
        case tiles.AxisCombinerOp():
            yield dtype_of(op.state[0]), _count_tile_elements(op.state[0]) - _count_tile_elements(op.results[-1])
        case matrix.MmaOp():
            yield dtype_of(op.right), 2 * _count_tile_elements(op.result) * op.k_size
        case fragments.FragmentMmaOp():
            yield BF16, 2 * 16 * 16 * 8 * _count_tile_elements(op.results[0]) // WARP_SIZE
        case memory.StoreOp() if op.combiner:
            yield dtype_of(op.value), prod(get_common_layout(op.operands).shape)


def get_accessed_buffer(op: AccessOp) -> SSAValue:
    return op.buffer if isinstance(op, memory.StoreOp) else op.operands[0]


def _count_accessed_elements(op: AccessOp, execution_count: float) -> float:
    """Return an upper bound on the distinct elements of its buffer that `op` accesses."""
    if isinstance(op, memory.CopyOp):
        return min(prod(get_ints(op.sizes)), execution_count * prod(get_ints(op.box)))
    indices = op.access.data.indices
    iteration_count = count_assignments({variable for index in indices for variable in index.variables})
    box_elements = prod(index.high - index.low + 1 for index in indices)
    tile_elements = prod(get_common_layout(symbol for _, symbol in op.get_bindings()).shape)
    return min(iteration_count, box_elements, execution_count * tile_elements)


def estimate_work(counts: ExecutionCounts) -> KernelWork:
    operations = Counter[DType]()
    moved_bytes = Counter[tuple[SSAValue, bool]]()
    for op, execution_count in counts.counts_by_op.items():
        for dtype, amount in _count_operations(op):
            operations[dtype] += round(execution_count * amount)
        if isinstance(op, memory.LoadOp | memory.StoreOp | memory.CopyOp | memory.AwaitOp | memory.TicketOp):
            buffer = get_accessed_buffer(op)
            is_write = isinstance(op, memory.StoreOp | memory.TicketOp)
            if isinstance(buffer.type, MemRefType) and not memory.is_shared(buffer):
                itemsize = get_real_dtype(dtype_of(buffer)).itemsize
                moved_bytes[buffer, is_write] += round(_count_accessed_elements(op, execution_count)) * itemsize
    totals = Counter[bool]()
    for (buffer, is_write), amount in moved_bytes.items():
        totals[is_write] += min(amount, bytes_of(buffer))
    dtype = next(
        (candidate for candidate in (*HALF_DTYPES, F64) if 10 * operations[candidate] > operations.total()), F32
    )
    return KernelWork(totals[False], totals[True], operations.total(), dtype, counts.depends_on_data)
