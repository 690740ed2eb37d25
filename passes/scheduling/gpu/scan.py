"""Single-pass scan with look-back, for a few long rows. Each workgroup scans a tile and adds the preceding totals.

Totals are published in a tree with one level for each digit of the tile index. At each level, a workgroup combines the
preceding entries of its own tree node. No sum depends on the order in which workgroups run, so the result is
deterministic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import BOOL, U32, U64, DType, get_unsigned_dtype
from gaia.dialects.index import Index, as_index, at_least, count_iterations, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, largest_power_of_two_divisor
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import WARP_SIZE, Target
from gaia.passes.analysis.accesses import AccessAnalysis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig
from gaia.passes.scheduling.gpu.reduction import ReductionBody, emit_identity

_WARP_COUNT = 8

_READY_FLAG = 1 << 32
"""Set in a 64-bit status word beside 32 bits of a total, so that one load reads both."""

_UNROLL_BUDGET_INSTRUCTIONS = 2048
"""A thread holds fewer elements if the unrolled body would be longer than this."""

_MIN_LENGTH = 1 << 15
"""In elements. A shorter row is scanned by one workgroup."""


@dataclass(frozen=True)
class ScanConfig:
    thread_count: int
    layout: Layout
    vector_width: int


def _encode_words(state: Sequence[Scalar]) -> list[Scalar]:
    words = []
    for value in state:
        bits = (value if value.dtype == BOOL else value.bitcast(get_unsigned_dtype(value.dtype))).cast(U64)
        words += [(bits >> shift).cast(U32).cast(U64) | _READY_FLAG for shift in range(0, 8 * value.dtype.itemsize, 32)]
    return words


def _decode_words(words: Iterator[Scalar], dtype: DType) -> Scalar:
    bits = next(words).cast(U32) if dtype.itemsize <= 4 else next(words).cast(U32).cast(U64) | next(words) << 32
    return bits.cast(dtype) if dtype == BOOL else bits.cast(get_unsigned_dtype(dtype)).bitcast(dtype)


class LookbackScanBody(ReductionBody):
    def __init__(
        self,
        kernel: KernelBuilder,
        value_map: Mapping[SSAValue, Index],
        axis_guards: Iterable[AxisGuard],
        config: ScanConfig,
        position: tuple[Index, Index],
        status_buffers: dict[fused.ReductionAxesOp, SSAValue],
    ) -> None:
        super().__init__(kernel, value_map, axis_guards, config.layout)
        self.radix = config.thread_count
        self.row_index, self.tile_index = position
        self.status_buffers = status_buffers

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        identity = emit_identity(self.kernel, op)
        running, total = self.builder.emit_scan(op.combiner.data, self.mask_state(state, identity), self.layout, -1)
        level_spans = list(
            takewhile(
                lambda tiles_per_entry: tiles_per_entry <= self.tile_index.high,
                (self.radix**level for level in count()),
            )
        )
        if op not in self.status_buffers:
            shape = self.row_index.high + 1, len(level_spans), len(_encode_words(total)), self.tile_index.high + 1
            self.status_buffers[op] = self.kernel.add_scratch_output(shape, U64)
        status_buffer = self.status_buffers[op]
        prefix = identity
        for level, tiles_per_entry in enumerate(level_spans):
            preceding = self.emit_lookback(op, total, status_buffer, level, tiles_per_entry)
            prefix = op.scalar_combiner.combine_states(preceding, prefix)
            total = op.scalar_combiner.combine_states(preceding, total)
        return op.scalar_combiner.combine_states(prefix, running)

    def emit_lookback(
        self,
        op: fused.ReductionAxesOp,
        total: Sequence[Scalar],
        status_buffer: SSAValue,
        level: int,
        tiles_per_entry: int,
    ) -> list[Scalar]:
        """Return the combination of the preceding entries of this tile's tree node at `level`.

        An entry covers `tiles_per_entry` tiles. The workgroup with the last of them publishes `total` as that entry.
        """
        builder = self.builder
        entry = self.tile_index // tiles_per_entry
        layout = Layout.of([thread_digit(self.radix)])
        thread = builder.emit_iota(layout, -1)
        words = _encode_words(total)
        for word_index, word in enumerate(words):
            is_last_tile = at_least(self.tile_index % tiles_per_entry, tiles_per_entry - 1)
            builder.emit_store(
                status_buffer,
                [self.row_index, level, word_index, entry],
                word,
                [is_last_tile],
                "or",
            )
        peer_guards = [less_than(thread, entry % self.radix)]
        peer_entry = entry - entry % self.radix + thread
        peer_words = iter(
            [
                builder.emit_await(status_buffer, [self.row_index, level, word_index, peer_entry], peer_guards)
                for word_index in range(len(words))
            ]
        )
        peer_totals = [
            builder.emit_predicate(peer_guards).select(_decode_words(peer_words, identity.dtype), identity)
            for identity in emit_identity(self.kernel, op)
        ]
        if op.scalar_combiner.is_commutative:
            return builder.emit_reduce(op.combiner.data, peer_totals, layout, -1)
        return builder.emit_scan(op.combiner.data, peer_totals, layout, -1)[1]


def emit_scan(kernel: KernelBuilder, config: ScanConfig) -> LaunchConfig:
    node = kernel.node
    tile_size = config.layout.shape[-1]
    row_count = count_iterations(node.parallel_axes)
    length = count_iterations(node.reduction_axes)
    tiles_per_row = ceil_divide(length, tile_size)

    status_buffers: dict[fused.ReductionAxesOp, SSAValue] = {}

    def emit_tile(tile_index: Index) -> None:
        row = tile_index // tiles_per_row
        tile = tile_index % tiles_per_row

        def emit_body(row_tile: Index) -> None:
            reduction_index = row_tile * tile_size + kernel.builder.emit_iota(config.layout, -1)
            point = delinearize_axes(row, node.parallel_axes) | delinearize_axes(reduction_index, node.reduction_axes)
            axis_guards = [(node.reduction_axes, less_than(reduction_index, length))]
            LookbackScanBody(kernel, point, axis_guards, config, (row, tile), status_buffers).emit_outputs()

        if length % config.vector_width == 0:
            emit_body(tile)
            return
        # Only the last tile has a partial vector.
        kernel.builder.emit_if(
            [less_than(tile, tiles_per_row - 1)], (), lambda _: emit_body(kernel.clamp_index(tile, tiles_per_row - 1))
        )
        kernel.builder.emit_if(
            [at_least(tile, tiles_per_row - 1)], (), lambda _: emit_body(as_index(tiles_per_row - 1))
        )

    return LaunchConfig(
        kernel.distribute_tiles(row_count * tiles_per_row, tile_size, emit_tile), config.thread_count, is_pointwise=True
    )


def choose_scan_config(accesses: AccessAnalysis, target: Target) -> ScanConfig | None:
    """Return None unless the node only scans rows that are contiguous, long, and too few to fill the device."""
    node = accesses.node
    primary_access = accesses.find_primary_access()
    combiner_ops = [op for op in node.body.block.ops if isinstance(op, fused.ReductionAxesOp)]
    row_count = count_iterations(node.parallel_axes)
    length = count_iterations(node.reduction_axes)
    has_only_scans = combiner_ops and all(isinstance(op, fused.PrefixOp) for op in combiner_ops)
    if not (
        target.has_ordered_workgroups
        and has_only_scans
        and primary_access
        and primary_access.fastest_axis in node.reduction_axes
    ):
        return None
    if row_count >= 4 * target.compute_unit_count or length < _MIN_LENGTH:
        return None
    width = accesses.choose_vector_width(node.reduction_axes, target.vector_bytes)
    width = width if row_count == 1 else min(width, largest_power_of_two_divisor(length))
    itemsize = max(primary_access.itemsize, 4)
    max_elements = min(128 // itemsize, _UNROLL_BUDGET_INSTRUCTIONS // (accesses.static_instructions + 1))
    vectors_per_thread = clamp(max_elements // width, 1, 8 if width > 1 else 64 // itemsize)
    # Each warp takes a contiguous range, so that warps exchange only one total each.
    digits = [
        thread_digit(_WARP_COUNT, WARP_SIZE),
        register_digit(vectors_per_thread),
        thread_digit(WARP_SIZE),
        register_digit(width),
    ]
    return ScanConfig(_WARP_COUNT * WARP_SIZE, Layout.of(digits), width)
