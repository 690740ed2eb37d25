"""The fused MLP schedule. A workgroup loads all weights into shared memory, then runs row tiles through all layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.domain.matrix import make_accumulator_layout
from gaia.dialects.elements import F32, shape_of
from gaia.dialects.index import ZERO, Access, Index, count_iterations, delinearize, extent_of, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, largest_power_of_two_divisor
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import Axis, compute_backward_slice
from gaia.passes.scheduling.common.kernel_builder import (
    KernelBuilder,
    KernelScope,
    LaunchConfig,
    TileBody,
    strip_redundant_rounding,
)
from gaia.passes.scheduling.gpu.fused_mlp_matching import K_TILE_SIZE, FusedMlp, MlpLayer, get_padded_extent
from gaia.passes.scheduling.gpu.matmul import emit_box_copy
from gaia.passes.scheduling.gpu.matmul_costs import MAX_SWIZZLE_BYTES
from gaia.passes.scheduling.gpu.matmul_tiles import choose_store_layout
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling

_VECTOR_WIDTH = 8

_RESERVED_SHARED_BYTES = 2048
"""Shared memory that each workgroup leaves for mbarriers and alignment."""


@dataclass(frozen=True)
class FusedMlpConfig:
    rows_per_tile: int
    """Each warp takes 16 of these rows through the layers, independently of the other warps."""
    stage_count: int
    workgroup_count: int
    occupancy: int


def choose_fused_mlp_config(mlp: FusedMlp, target: Target) -> FusedMlpConfig:
    """Each layer depends on the previous one, so an SM needs as many warps as its registers allow to hide latency."""
    first_layer = mlp.layers[0]
    max_width = max(get_padded_extent(layer.n_axis) * len(layer.matmuls) for layer in mlp.layers)
    rows = 128 if first_layer.m_size > 64 * target.compute_unit_count else 64
    stage_bytes = rows * K_TILE_SIZE * first_layer.dtype.itemsize
    max_occupancy = target.shared_bytes // (mlp.weight_bytes + 2 * stage_bytes + _RESERVED_SHARED_BYTES)
    occupancy = clamp(max_occupancy, 1, 2 if max_width <= 64 else 1)
    available_bytes = target.shared_bytes // occupancy - mlp.weight_bytes - _RESERVED_SHARED_BYTES
    workgroup_count = min(ceil_divide(first_layer.m_size, rows), occupancy * target.compute_unit_count)
    return FusedMlpConfig(rows, clamp(available_bytes // stage_bytes, 1, 4), workgroup_count, occupancy)


class _MlpLayerBody(TileBody):
    """A layer's body, whose loads and stores of the layers' results go through the registers in `activations`."""

    def __init__(
        self,
        kernel: KernelBuilder,
        positions: Sequence[tuple[AxisTiling, Index, Index]],
        activations: dict[SSAValue, Scalar],
    ) -> None:
        points = [tiling.compute_indices(tile_index, offset) for tiling, tile_index, offset in positions]
        value_map = {axis: index for point, _ in points for axis, index in point.items()}
        super().__init__(kernel, value_map, [guard for _, axis_guards in points for guard in axis_guards])
        self.activations = activations

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        return self.activations[op.source] if op.source in self.activations else super().emit_load(op, access)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        self.activations[op.destination] = value
        if op.destination in self.kernel.parameters:
            super().emit_store(op, access, value)


class FusedMlpKernel(KernelScope):
    def __init__(self, mlp: FusedMlp, config: FusedMlpConfig, target: Target) -> None:
        super().__init__([*mlp.inputs, *mlp.outputs], mlp.nodes[-1].location, target)
        self.mlp = mlp
        self.config = config
        self.thread_count = 2 * config.rows_per_tile
        self.layer_builders = {
            layer: KernelBuilder(layer.accesses.node, target, self, layer.accesses) for layer in mlp.layers
        }
        self.weights: dict[SSAValue, tuple[SSAValue, bool]] = {}
        """For each right operand: its buffer, and whether that is K-major."""

    def emit_kernel(self) -> LaunchConfig:
        builder = self.builder
        config = self.config
        first_layer = self.mlp.layers[0]
        input_buffer = (
            builder.allocate_shared(
                [config.stage_count, config.rows_per_tile, K_TILE_SIZE], first_layer.dtype, MAX_SWIZZLE_BYTES
            )
            if first_layer.input_view
            else None
        )
        for layer in self.mlp.layers:
            for value in dict.fromkeys(matmul.right for matmul in layer.matmuls):
                k_step = K_TILE_SIZE if input_buffer and layer is first_layer else get_padded_extent(layer.k_axis)
                self.load_weights(layer, value, k_step)
        builder.emit_barrier()

        def emit_tile(tile_index: Index) -> None:
            activations: dict[SSAValue, Scalar] = {}
            for layer in self.mlp.layers:
                if input_buffer and layer is first_layer:
                    sums = self.emit_pipelined_layer(layer, tile_index, input_buffer)
                else:
                    sums = self.emit_register_layer(layer, tile_index, activations)
                self.emit_epilogue(layer, tile_index, builder.emit_mma_wait(sums), activations)

        tile_count = ceil_divide(first_layer.m_size, config.rows_per_tile)
        self.layer_builders[first_layer].emit_persistent_loop(tile_count, config.workgroup_count, emit_tile)
        return LaunchConfig(config.workgroup_count, self.thread_count, config.occupancy)

    def make_layout(self, column_axis: Axis) -> Layout:
        rows = self.config.rows_per_tile
        return make_accumulator_layout(rows // 16, 1, rows, get_padded_extent(column_axis))

    def make_accumulators(self, layer: MlpLayer) -> list[Scalar]:
        zeros = self.builder.emit_broadcast(self.builder.emit_literal(0, F32), self.make_layout(layer.n_axis))
        return [zeros] * len(layer.matmuls)

    def make_body(
        self, layer: MlpLayer, tile_index: Index, column_axis: Axis, layout: Layout, activations: dict[SSAValue, Scalar]
    ) -> _MlpLayerBody:
        tilings = (
            AxisTiling(layer.m_axes, self.config.rows_per_tile),
            AxisTiling((column_axis,), get_padded_extent(column_axis)),
        )
        positions = list(zip(tilings, (tile_index, ZERO), self.builder.emit_iotas(layout, 2), strict=True))
        return _MlpLayerBody(self.layer_builders[layer], positions, activations)

    def load_weights(self, layer: MlpLayer, value: SSAValue, k_step: int) -> None:
        """Load `value` into shared memory, zero-padded, in stages of `k_step` along K and with the same major axis."""
        builder = self.builder
        sources = compute_backward_slice([value])
        is_k_major = any(
            access.fastest_axis is layer.k_axis for access in layer.accesses.memory_accesses if access.op in sources
        )
        width = get_padded_extent(layer.n_axis)
        stage_count = ceil_divide(extent_of(layer.k_axis), k_step)
        shape = (stage_count, width, k_step) if is_k_major else (stage_count, k_step, width)
        row_bytes = shape[-1] * layer.dtype.itemsize
        buffer = builder.allocate_shared(
            shape, layer.dtype, min(largest_power_of_two_divisor(row_bytes), MAX_SWIZZLE_BYTES)
        )
        self.weights[value] = buffer, is_k_major

        def copy_vector(iteration: Index) -> None:
            vector_layout = Layout.of([thread_digit(self.thread_count), register_digit(_VECTOR_WIDTH)])
            element = iteration * self.thread_count * _VECTOR_WIDTH + builder.emit_iota(vector_layout, -1)
            indices = delinearize(element, shape)
            column, k = indices[1:] if is_k_major else indices[:0:-1]
            positions = [
                (AxisTiling((layer.n_axis,), width), ZERO, column),
                (AxisTiling((layer.k_axis,), k_step), indices[0], k),
            ]
            body = _MlpLayerBody(self.layer_builders[layer], positions, {})
            in_bounds = less_than(element, prod(shape))
            body.axis_guards += [([layer.k_axis], in_bounds)] * (in_bounds.low < 0)
            weight = builder.emit_predicate(guard for _, guard in body.axis_guards).select(body.get_scalar(value), 0)
            builder.emit_store(buffer, indices, weight, [in_bounds])

        builder.emit_for_each(ceil_divide(prod(shape), self.thread_count * _VECTOR_WIDTH), copy_vector, unroll=4)

    def emit_mma(self, sums: Scalar, left: SSAValue, right: SSAValue, stages: Sequence[Index]) -> Scalar:
        buffer, is_k_major = self.weights[right]
        return self.builder.emit_mma(sums, left, buffer, stages, (False, is_k_major))

    def emit_pipelined_layer(self, layer: MlpLayer, tile_index: Index, input_buffer: SSAValue) -> list[Scalar]:
        (axis,) = layer.m_axes
        _, rows, _ = shape_of(input_buffer)

        def emit_producer(step: Index, stage: Index) -> None:
            assert layer.input_view is not None
            tilings = AxisTiling((axis,), rows, (rows,)), AxisTiling((layer.k_axis,), K_TILE_SIZE, (K_TILE_SIZE,))
            origin = {axis: tile_index * rows, layer.k_axis: step * K_TILE_SIZE}
            emit_box_copy(
                self.layer_builders[layer],
                layer.input_view,
                tilings,
                origin,
                input_buffer,
                stage,
                total_elements=count_iterations([axis, layer.k_axis]),
            )

        def emit_consumer(step: Index, stage: Index, sums: list[Scalar]) -> list[Scalar]:
            pairs = zip(sums, layer.matmuls, strict=True)
            return self.builder.emit_mma_wait(
                [self.emit_mma(total, input_buffer, matmul.right, [stage, step]) for total, matmul in pairs]
            )

        step_count = ceil_divide(extent_of(layer.k_axis), K_TILE_SIZE)
        if step_count > 1:
            return self.builder.emit_pipeline(
                step_count, self.config.stage_count, self.make_accumulators(layer), emit_producer, emit_consumer
            )
        input_stage = self.builder.acquire_stage(input_buffer, lambda stage: emit_producer(ZERO, stage))
        sums = emit_consumer(ZERO, input_stage, self.make_accumulators(layer))
        self.builder.release_stage(input_buffer)
        return sums

    def emit_register_layer(
        self, layer: MlpLayer, tile_index: Index, activations: dict[SSAValue, Scalar]
    ) -> list[Scalar]:
        builder = self.builder
        layout = self.make_layout(layer.k_axis)
        sums = []
        body = self.make_body(layer, tile_index, layer.k_axis, layout, activations)
        in_bounds = builder.emit_predicate(body.get_guards([layer.k_axis]))
        for zeros, matmul in zip(self.make_accumulators(layer), layer.matmuls, strict=True):
            left = in_bounds.select(strip_redundant_rounding(body.get_scalar(matmul.left), layer.dtype), 0)
            sums.append(self.emit_mma(zeros, to_ssa(builder.emit_broadcast(left, layout)), matmul.right, [ZERO, ZERO]))
        return sums

    def emit_epilogue(
        self, layer: MlpLayer, tile_index: Index, sums: Sequence[Scalar], activations: dict[SSAValue, Scalar]
    ) -> None:
        """Only the last layer may move its sums to a layout that suits the stores: the others feed the next MMA."""
        builder = self.builder
        layout = self.make_layout(layer.n_axis)
        width = get_padded_extent(layer.n_axis)
        if layer is self.mlp.layers[-1] and activations.keys().isdisjoint(self.find_epilogue_inputs(layer)):
            layout = choose_store_layout(layer.accesses, layout, AxisTiling((layer.n_axis,), width), width)
        body = self.make_body(layer, tile_index, layer.n_axis, layout, activations)
        for matmul, total in zip(layer.matmuls, sums, strict=True):
            body.value_map[matmul.accumulate.results[0]] = builder.emit_relayout(total, layout)
        body.emit_outputs()

    def find_epilogue_inputs(self, layer: MlpLayer) -> list[SSAValue]:
        return [
            load.source for load in layer.node.iter_loads() if layer.k_axis not in layer.accesses.axes_of[load.result]
        ]
