"""Coalescing and bank conflict analysis of the addresses that one warp of a `domain` kernel accesses together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from gaia.dialects import domain
from gaia.dialects.domain import memory, tiles
from gaia.dialects.domain.layout import get_common_layout, layout_of
from gaia.dialects.elements import Array, dtype_of, get_real_dtype
from gaia.dialects.index import Access, Index, Variable, as_index, extent_of, make_variable
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.target import SECTOR_BYTES, WARP_SIZE, Target
from gaia.explain.provenance import SourceLine
from gaia.explain.work_estimate import get_accessed_buffer
from gaia.passes.fusion.report import collect_source_lines
from gaia.passes.lowering.memory import compute_address
from gaia.passes.lowering.vector_access import FlatAccess, find_exact_windows, find_windows
from gaia.runtime.plan import ValueSpec, get_value_spec

BANK_COUNT = 32
BANK_BYTES = 4

LoadOrStoreOp = memory.LoadOp | memory.StoreOp


@dataclass(frozen=True)
class WarpTraffic:
    """One warp's loads, or its stores, of one buffer in one block."""

    spec: ValueSpec
    is_shared: bool
    is_store: bool
    lines: tuple[SourceLine, ...]
    vector_bytes: int
    """The widest access of one thread."""
    ideal_transactions: int
    """The minimum number of global memory sectors, or of shared memory transactions."""
    actual_transactions: int
    execution_count: float
    depends_on_data: bool
    """If so, data-dependent indices are assumed to be random."""


def compute_overhead_ratio(traffic: Iterable[WarpTraffic]) -> float | None:
    """Return actual over ideal transactions, weighted by execution count, or None if there is no traffic."""
    actual = ideal = 0.0
    for access in traffic:
        actual += access.execution_count * access.actual_transactions
        ideal += access.execution_count * access.ideal_transactions
    return actual / ideal if ideal else None


class _SampleWarp:
    """The first warp of the middle workgroup, in the first iteration of each loop."""

    def __init__(self, function: domain.FuncOp) -> None:
        self.thread = make_variable("thread", function.thread_count)
        self.lanes = np.arange(min(WARP_SIZE, function.thread_count))
        self.values: dict[Variable, Array] = dict.fromkeys(self.thread.variables, self.lanes)
        self._registers: dict[SSAValue, list[Index]] = {}
        self._random = np.random.default_rng(0)

    def _add_variable(self, extent: int, values: Array | int) -> Index:
        index = make_variable(f"v{len(self.values)}", extent)
        self.values.update(dict.fromkeys(index.variables, np.asarray(values)))
        return index

    def get_registers(self, symbol: SSAValue) -> list[Index]:
        if symbol not in self._registers:
            self._registers[symbol] = self._define_registers(symbol)
        return self._registers[symbol]

    def _define_registers(self, symbol: SSAValue) -> list[Index]:
        layout = layout_of(symbol)
        extent = extent_of(symbol)
        if isinstance(symbol.owner, tiles.IotaOp | tiles.ThreadIdOp):
            return layout.compute_coordinates(0, self.thread) if layout.axes else [as_index(0)]
        if isinstance(symbol.owner, tiles.BroadcastOp):
            source = symbol.owner.input
            return [self.get_registers(source)[register] for register in layout_of(source).broadcast_registers(layout)]
        if not _is_data_dependent(symbol):
            return [self._add_variable(extent, 0 if isinstance(symbol, BlockArgument) else extent // 2)]
        owner_lanes = sum(
            (self.lanes // digit.stride % digit.size * digit.stride for digit in layout.thread_digits), 0 * self.lanes
        )
        # An index with an extent of 2 is a condition, which is assumed to be true.
        draws = self._random.integers(extent == 2, extent, (layout.register_count, WARP_SIZE))
        return [self._add_variable(extent, samples[owner_lanes]) for samples in draws]

    def iter_accesses(self, op: LoadOrStoreOp) -> Iterator[FlatAccess]:
        layout = get_common_layout(op.symbols)
        access = op.access.data
        flat_access = Access((compute_address(get_accessed_buffer(op), access.indices),), access.guards)
        bindings = {
            variable: (self.get_registers(symbol), layout_of(symbol).broadcast_registers(layout))
            for variable, symbol in op.get_bindings()
        }
        for register in range(layout.register_count):
            yield flat_access.substitute(
                {
                    variable: registers[register_map[register]]
                    for variable, (registers, register_map) in bindings.items()
                }
            )

    def evaluate_access(self, access: FlatAccess) -> tuple[Array, Array]:
        """Return the active lanes and their element offsets. If none is active, other warps are, so use all."""
        active = np.ones(len(self.lanes), np.bool_)
        for guard in access.guards:
            active &= guard.evaluate(self.values) >= 0
        active |= ~active.any()
        return self.lanes[active], np.broadcast_to(access.indices[0].evaluate(self.values), active.shape)[active]


def _is_data_dependent(symbol: SSAValue) -> bool:
    if isinstance(symbol, BlockArgument):
        return bool(layout_of(symbol).axes)
    return isinstance(symbol.owner, tiles.PositionOp | tiles.RelayoutOp)


def count_sectors(starts: Array, itemsize: int) -> tuple[int, int]:
    """Return the minimum and the actual number of sectors for elements at the byte addresses `starts`."""
    return ceil_divide(len(np.unique(starts)) * itemsize, SECTOR_BYTES), len(np.unique(starts // SECTOR_BYTES))


def count_bank_passes(lanes: Array, starts: Array, vector_bytes: int) -> tuple[int, int]:
    """Return the shared memory transactions of one instruction: without bank conflicts, and with them.

    The banks serve 128 bytes a transaction, so a wide access runs in phases. Lanes that read one word share it.
    """
    phases = lanes // (BANK_COUNT * BANK_BYTES // max(vector_bytes, BANK_BYTES))
    words = Counter((phase, word % BANK_COUNT) for phase, word in set(zip(phases, starts // BANK_BYTES, strict=True)))
    passes = {
        phase: max(count for (word_phase, _), count in words.items() if word_phase == phase) for phase in set(phases)
    }
    return len(passes), sum(passes.values())


def _compute_traffic(
    warp: _SampleWarp, ops: Sequence[LoadOrStoreOp], target: Target, execution_count: float, is_constant: bool
) -> WarpTraffic:
    buffer = get_accessed_buffer(ops[0])
    first = ops[0]
    itemsize = get_real_dtype(dtype_of(buffer)).itemsize
    is_shared = memory.is_shared(buffer)
    accesses = [access for op in ops for access in warp.iter_accesses(op)]
    max_lanes = target.vector_bytes // itemsize
    if isinstance(first, memory.StoreOp) and first.combiner:
        max_lanes = 1 if is_shared or itemsize != 4 else max(target.float_atomic_lanes, 1)
    ideal = actual = vector_bytes = 0
    for window in (find_windows if is_constant else find_exact_windows)(accesses, max_lanes):
        members = dict(member[::-1] for member in window.members)
        lanes, elements = np.concatenate(
            [warp.evaluate_access(accesses[access_index]) for access_index in members.values()], 1
        )
        width = itemsize * (window.width if len(members) > 1 else 1)
        starts = elements * itemsize
        window_ideal, window_actual = (
            count_bank_passes(lanes, starts, width) if is_shared else count_sectors(starts, itemsize)
        )
        ideal = ideal + window_ideal
        actual = actual + window_actual
        vector_bytes = max(vector_bytes, width)
    index_symbols = (
        symbol
        for op in ops
        for variable, symbol in op.get_bindings()
        if any(variable in index.variables for index in op.access.data.indices)
    )
    return WarpTraffic(
        spec=get_value_spec(buffer.type),
        is_shared=is_shared,
        is_store=isinstance(first, memory.StoreOp),
        lines=collect_source_lines(ops),
        vector_bytes=vector_bytes,
        ideal_transactions=ideal,
        actual_transactions=actual,
        execution_count=execution_count,
        depends_on_data=any(map(_is_data_dependent, index_symbols)),
    )


def analyze_traffic(
    function: domain.FuncOp, execution_counts: Mapping[Operation, float], target: Target
) -> tuple[WarpTraffic, ...]:
    """Analyze each block's loads, and its stores, of each buffer together, since the lowering vectorizes them so."""
    if target.is_cpu:
        return ()
    batches: dict[tuple[Block | None, SSAValue, str], list[LoadOrStoreOp]] = defaultdict(list)
    for op in function.walk():
        if isinstance(op, LoadOrStoreOp) and isinstance(get_accessed_buffer(op).type, MemRefType):
            batches[op.parent, get_accessed_buffer(op), op.name].append(op)
    warp = _SampleWarp(function)
    constants = set(function.parameters) - set(function.output_parameters)
    results = (
        _compute_traffic(warp, ops, target, execution_counts[ops[0]], buffer in constants)
        for (_, buffer, _), ops in batches.items()
    )
    return tuple(traffic for traffic in results if traffic.ideal_transactions)
