"""Schedules stencils (nodes with shifts). A workgroup holds one row of a tile with its halo, and streams down the rows.

Each value is computed once per row and stays in registers until its last use, so that all the steps of a stencil run
as one pipeline, each a few rows behind the one before. Neighbors within a row come from shifts of the tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from xdsl.ir import Operation, SSAValue

from gaia.dialects.domain.layout import Layout, register_digit
from gaia.dialects.elements import dtype_of
from gaia.dialects.index import Guard, Index, at_least, delinearize, less_than
from gaia.dialects.operation import get_ints
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.stencil_dataflow import StencilDataflow
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.common.stencil_tiles import StencilConfig, choose_stencil_config, make_fallback_config

CPU_PREFETCH_SPACING = 16
"""Elements of four bytes in a cache line."""


class StencilRowStep:
    """One iteration of the streaming loop. It stores at `point`, which may lie outside the axes: they wrap around."""

    def __init__(
        self, kernel: KernelBuilder, dataflow: StencilDataflow, config: StencilConfig, point: Sequence[Index]
    ) -> None:
        self.kernel = kernel
        self.dataflow = dataflow
        self.config = config
        self.point = point
        self.invariants: dict[SSAValue, Scalar] = {}
        """The values that are the same in all rows."""
        self.previous_rows: Mapping[SSAValue, Sequence[Scalar]] = {}
        """For each streamed value: its earlier rows, the latest first."""
        self._row_bodies: dict[int, StencilRowBody] = {}

    def get_row_offset(self, value: SSAValue) -> int:
        """Returns how many rows ahead of the stores `value` is computed."""
        load_distance = self.config.load_distance if isinstance(value.owner, fused.LoadOp) else 0
        return self.dataflow.get_row_offset(value) + load_distance

    def get_row_body(self, row_offset: int) -> StencilRowBody:
        if row_offset not in self._row_bodies:
            dataflow = self.dataflow
            shifted = (index + row_offset * (axis == dataflow.streaming_axis) for axis, index in enumerate(self.point))
            point = (index % extent for index, extent in zip(shifted, dataflow.shape, strict=True))
            axis_indices = dict(zip(dataflow.axes, point, strict=True))
            self._row_bodies[row_offset] = StencilRowBody(self, row_offset, {**self.invariants, **axis_indices})
        return self._row_bodies[row_offset]

    def prefetch_rows(self) -> None:
        """Each thread prefetches its first point: the others lie in the same cache line or in the next thread's."""
        kernel = self.kernel
        builder = kernel.builder
        dataflow = self.dataflow
        layout = self.config.layout
        if self.config.thread_count == 1:
            # A single thread's points fill many lines, so it prefetches each of them, and one more if it is unaligned.
            spacing = min(CPU_PREFETCH_SPACING, layout.shape[-1])
            lane = builder.emit_iota(Layout.of([register_digit(layout.shape[-1] // spacing + 1)]), -1)
        else:
            spacing = layout.register_shape[-1]
            lane = builder.emit_iota(Layout.of(layout.get_digits(-1)[:1]), -1)
        load_columns = dict.fromkeys(builder.emit_iota(layout, -1).variables, lane * spacing)
        for value in dataflow.loaded_values:
            op = value.owner
            if isinstance(op, fused.LoadOp) and dataflow.is_streamed(value) and dataflow.count_register_words(value):
                access = self.get_row_body(self.get_row_offset(value) + self.config.prefetch_distance).map_access(op)
                builder.emit_prefetch(kernel.parameters[op.source], access.substitute(load_columns))
        if not kernel.target.is_cpu:
            return
        # A CPU reads a cache line before it writes to it.
        store_columns = {variable: column + self.config.tilings[-1].halo for variable, column in load_columns.items()}
        for store in kernel.node.iter_stores():
            if all(symbol in dataflow.axes for symbol in store.symbols):
                access = self.get_row_body(self.config.prefetch_distance).map_access(store)
                builder.emit_prefetch(kernel.parameters[store.destination], access.substitute(store_columns))

    def emit_stores(self, guards: Sequence[Guard]) -> None:
        stores = list(self.kernel.node.iter_stores())
        value_map: dict[SSAValue, Index | Scalar] = {
            store.value: self.get_row_body(0).get_scalar(store.value) for store in stores
        }
        value_map.update(zip(self.dataflow.axes, self.point, strict=True))
        body = TileBody(self.kernel, value_map)
        body.guards = tuple(guards)
        body.emit_outputs(stores)


class StencilRowBody(TileBody):
    """The node's body, `row_offset` rows ahead of the stores."""

    def __init__(self, row_step: StencilRowStep, row_offset: int, value_map: Mapping[SSAValue, Index | Scalar]) -> None:
        super().__init__(row_step.kernel, value_map)
        self.row_step = row_step
        self.row_offset = row_offset

    def _get_age(self, value: SSAValue) -> int:
        """Returns how many iterations ago this row of `value` was computed."""
        return self.row_step.get_row_offset(value) - self.row_offset if self.row_step.dataflow.is_streamed(value) else 0

    def get_dependencies(self, op: Operation) -> Iterable[SSAValue]:
        return () if isinstance(op, fused.ShiftOp) or self._get_age(op.results[0]) else super().get_dependencies(op)

    def emit_op(self, op: Operation) -> Sequence[Index | Scalar]:
        row_step = self.row_step
        if age := self._get_age(op.results[0]):
            return [row_step.previous_rows[op.results[0]][age - 1]]
        if not isinstance(op, fused.ShiftOp):
            return super().emit_op(op)
        offsets = get_ints(op.offsets)
        streaming_axis = row_step.dataflow.streaming_axis
        row_shift = 0 if streaming_axis is None else offsets[streaming_axis]
        value = row_step.get_row_body(self.row_offset + row_shift).get_scalar(op.input)
        for tile_axis, tiling in enumerate(row_step.config.tilings, -len(row_step.config.tilings)):
            value = self.builder.emit_shift(value, tile_axis, offsets[tiling.axis])
        return [value]


def analyze_dataflow(kernel: KernelBuilder) -> StencilDataflow:
    node = kernel.node
    stored_values = [store.value for store in node.iter_stores()]
    return StencilDataflow(node.parallel_axes, kernel.accesses.axes_of, list(node.body.block.ops), stored_values)


def emit_stencil(kernel: KernelBuilder) -> LaunchConfig:
    dataflow = analyze_dataflow(kernel)
    config = choose_stencil_config(dataflow, kernel.target) or make_fallback_config(dataflow)
    tile_shape = [1] * len(dataflow.shape)
    for tiling in config.tilings:
        tile_shape[tiling.axis] = tiling.interior_size
    if dataflow.streaming_axis is not None:
        tile_shape[dataflow.streaming_axis] = config.rows_per_tile
    tile_counts = [ceil_divide(extent, size) for extent, size in zip(dataflow.shape, tile_shape, strict=True)]

    def emit_tile(tile_index: Index) -> None:
        coordinates = delinearize(tile_index, tile_counts)
        _emit_tile(
            kernel, dataflow, config, [index * size for index, size in zip(coordinates, tile_shape, strict=True)]
        )

    workgroup_count = kernel.distribute_tiles(prod(tile_counts), prod(tile_shape), emit_tile)
    return LaunchConfig(workgroup_count, config.thread_count, config.occupancy)


def _emit_tile(kernel: KernelBuilder, dataflow: StencilDataflow, config: StencilConfig, origin: list[Index]) -> None:
    """Emits the tile whose first stored point is `origin`."""
    point = list(origin)
    guards: list[Guard] = []
    local_indices = kernel.builder.emit_iotas(config.layout, len(config.tilings))
    for tiling, local_index in zip(config.tilings, local_indices, strict=True):
        point[tiling.axis] += local_index - tiling.halo
        guards += [
            at_least(local_index, tiling.halo),
            less_than(local_index, tiling.halo + tiling.interior_size),
            less_than(point[tiling.axis], dataflow.shape[tiling.axis]),
        ]
    first_step = StencilRowStep(kernel, dataflow, config, point)
    streaming_axis = dataflow.streaming_axis
    for value in _get_required_values(dataflow):
        if streaming_axis is None or dataflow.axes[streaming_axis] not in dataflow.axes_of[value]:
            first_step.invariants[value] = first_step.get_row_body(0).get_scalar(value)
    if streaming_axis is None:
        first_step.emit_stores(guards)
    else:
        _emit_streaming_loop(first_step, streaming_axis, guards)


def _get_required_values(dataflow: StencilDataflow) -> list[SSAValue]:
    """Returns the values that the stores depend on, in program order."""
    return [op.results[0] for op in dataflow.ops if op.results[0] in dataflow.required_offsets]


def _emit_streaming_loop(first_step: StencilRowStep, streaming_axis: int, guards: Sequence[Guard]) -> None:
    """The pipeline starts some rows early, filled with zeros, and stores nothing until those have drained."""
    kernel = first_step.kernel
    builder = kernel.builder
    dataflow = first_step.dataflow
    config = first_step.config
    row_offsets = {
        value: first_step.get_row_offset(value)
        for value in _get_required_values(dataflow)
        if dataflow.is_streamed(value)
    }
    warmup_rows = max(
        (offset - dataflow.required_offsets[value].low[streaming_axis] for value, offset in row_offsets.items()),
        default=0,
    )
    depths = {value: offset - dataflow.last_use[value] for value, offset in row_offsets.items()}

    def emit_zeros(value: SSAValue) -> Scalar:
        tiled_axes = (tiling.axis for tiling in config.tilings)
        indices = [first_step.point[axis] for axis in tiled_axes if dataflow.axes[axis] in dataflow.axes_of[value]]
        return builder.emit_broadcast(builder.emit_literal(0, dtype_of(value)), builder.get_index_layout(indices))

    def emit_iteration(counter: Index, state: list[Scalar]) -> list[Scalar]:
        point = list(first_step.point)
        point[streaming_axis] = point[streaming_axis] + counter - warmup_rows
        step = StencilRowStep(kernel, dataflow, config, point)
        step.invariants = first_step.invariants
        carried_rows = iter(state)
        step.previous_rows = {value: [next(carried_rows) for _ in range(depth)] for value, depth in depths.items()}
        if config.prefetch_distance:
            step.prefetch_rows()
        new_rows = {value: step.get_row_body(offset).get_scalar(value) for value, offset in row_offsets.items()}
        is_warm = at_least(counter, warmup_rows)
        step.emit_stores([*guards, is_warm, less_than(point[streaming_axis], dataflow.shape[streaming_axis])])
        return [row for value, new_row in new_rows.items() for row in [new_row, *step.previous_rows[value]][:-1]]

    initial_state = [emit_zeros(value) for value, depth in depths.items() for _ in range(depth)]
    builder.emit_loop(warmup_rows + config.rows_per_tile, initial_state, emit_iteration, config.unroll_factor)
