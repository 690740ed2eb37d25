"""Flash attention. A workgroup loops a query tile over the key tiles that its mask keeps, with an online softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import e as euler
from math import inf, log2
from typing import NamedTuple

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant, to_ssa
from gaia.dialects.domain.layout import Layout
from gaia.dialects.elements import BF16, BOOL, F32, HALF_DTYPES, I32, dtype_of
from gaia.dialects.index import ZERO, Index, extent_of, less_than
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.ops import OperatorOp
from gaia.passes.analysis.accesses import delinearize_axes
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.strided_views import StridedView
from gaia.passes.scheduling.common.attention_masks import AttentionMask, TileMask
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.common.softmax_normalization import (
    compute_normalizer,
    compute_rescaling,
    count_headroom_bits,
)
from gaia.passes.scheduling.gpu.attention_tile_order import QueryTileOrder
from gaia.passes.scheduling.gpu.matmul import emit_box_copy
from gaia.passes.scheduling.gpu.tiled_axes import AxisTiling

Q, K, V = range(3)

_MAX_EXACT_EXPONENT = 2.0**12
"""Past this, the rounding error of a scaled maximum would show in 16-bit weights."""


@dataclass(frozen=True)
class OperandBuffer:
    view: StridedView
    shape: tuple[int, int, int]
    """(stages, rows, columns)."""
    swizzle: int


@dataclass(frozen=True)
class AttentionConfig:
    buffers: tuple[OperandBuffer, ...]
    """The buffers of Q, K and V, in that order."""
    thread_count: int
    score_layout: Layout
    accumulator_layout: Layout
    epilogue_layout: Layout
    """Distributes rows as `accumulator_layout` does."""
    tile_order: QueryTileOrder
    overlaps_softmax: bool = False
    """Whether a tile's softmax overlaps with the previous tile's PV matmul and with other warpgroups' matmuls."""
    occupancy: int | None = None


class SoftmaxState(NamedTuple):
    """For each query, over the keys so far: the maximum score before scaling, and the sum of the weights."""

    maximum: Scalar
    weight_sum: Scalar


def emit_attention(kernel: KernelBuilder, attention: AttentionProblem, config: AttentionConfig) -> LaunchConfig:
    builder = kernel.builder
    mask = AttentionMask(attention)
    buffers = [
        builder.allocate_shared(buffer.shape, dtype_of(buffer.view.tensor), buffer.swizzle) for buffer in config.buffers
    ]
    order = config.tile_order
    workgroup_id = builder.emit_workgroup_id(order.workgroup_count)
    launch_guards = [kernel.enable_retry().has_work] if mask.needs_retry(*config.score_layout.shape) else []

    def emit_tile_if_needed(tile_index: Index) -> None:
        batch_index, query_tile = order.compute_tile_coordinates(kernel.clamp_index(tile_index, order.tile_count))
        queries_per_tile = config.score_layout.shape[0]
        origin = {
            **delinearize_axes(batch_index, attention.batch_axes),
            attention.query_axis: query_tile * queries_per_tile,
        }
        kernel.valid_region.emit_if_valid(
            origin, {attention.query_axis: queries_per_tile}, lambda: emit_tile(batch_index, query_tile)
        )

    def emit_tile(batch_index: Index, query_tile: Index) -> None:
        tile = QueryTileEmitter(kernel, attention, config, mask, buffers, batch_index, query_tile)
        tile.emit_epilogue(*(tile.emit_overlapped_loop() if config.overlaps_softmax else tile.emit_sequential_loop()))

    def emit_wave(wave: Index) -> None:
        tile_index = order.compute_tile_index(wave, workgroup_id)
        guards = [less_than(tile_index, order.tile_count)] if order.tile_count % order.workgroup_count else []
        builder.emit_if(guards, (), lambda _: emit_tile_if_needed(tile_index))

    builder.emit_if(launch_guards, (), lambda _: builder.emit_for_each(order.wave_count, emit_wave, unroll=1))
    return LaunchConfig(order.workgroup_count, config.thread_count, config.occupancy)


class QueryTileEmitter:
    def __init__(
        self,
        kernel: KernelBuilder,
        attention: AttentionProblem,
        config: AttentionConfig,
        mask: AttentionMask,
        buffers: Sequence[SSAValue],
        batch_index: Index,
        query_tile: Index,
    ) -> None:
        self.kernel = kernel
        self.builder = kernel.builder
        self.attention = attention
        self.config = config
        self.buffers = buffers
        self.queries_per_tile, self.keys_per_tile = config.score_layout.shape
        self.batch_indices = delinearize_axes(batch_index, attention.batch_axes)
        self.first_query = query_tile * self.queries_per_tile
        self.mask = TileMask(
            mask, TileBody(kernel, self.batch_indices), self.first_query, self.queries_per_tile, self.keys_per_tile
        )
        self.first_key_tile, self.extra_tile_count = self.mask.compute_key_tile_range()
        self.uses_fast_math = dtype_of(buffers[V]) in HALF_DTYPES
        """Whether the weights are rounded to 16 bits, which hides the error of approximate intrinsics."""
        self.scale = 1.0
        """The constant factor of the scores that is folded into the exponential."""
        self.headroom_bits = count_headroom_bits(extent_of(attention.key_axis)) if dtype_of(buffers[V]) == BF16 else 0
        """bf16 weights are at most 2 ** -headroom_bits. Sums of f16 values cannot overflow, so they need none."""

    def compute_first_key(self, step: Index) -> Index:
        tile_count = ceil_divide(extent_of(self.attention.key_axis), self.keys_per_tile)
        return self.kernel.clamp_index(self.first_key_tile + step, tile_count) * self.keys_per_tile

    def copy_operand(self, operand: int, first_row: Index, stage: Index) -> None:
        axes = self.attention.operand_axes[operand]
        buffer = self.config.buffers[operand]
        tilings = [AxisTiling((axis,), size, (size,)) for axis, size in zip(axes, buffer.shape[1:], strict=True)]
        origin = {**self.batch_indices, axes[0]: first_row, axes[1]: ZERO}
        emit_box_copy(self.kernel, buffer.view, tilings, origin, self.buffers[operand], stage)

    def acquire_stage(self, operand: int, first_row: Index) -> Index:
        return self.builder.acquire_stage(self.buffers[operand], partial(self.copy_operand, operand, first_row))

    def emit_splat(self, value: float, original: SSAValue, layout: Layout) -> Scalar:
        return self.builder.emit_broadcast(self.builder.emit_literal(value, dtype_of(original)), layout)

    def make_initial_state(self) -> tuple[Scalar, SoftmaxState]:
        attention = self.attention
        row_layout = self.config.score_layout.keep_axis(-2)
        softmax = SoftmaxState(
            self.emit_splat(-inf, attention.score, row_layout), self.emit_splat(0, attention.score, row_layout)
        )
        return self.emit_splat(0, attention.weighted_sum, self.config.accumulator_layout), softmax

    def emit_qk_matmul(self, query_stage: Index, key_stage: Index) -> Scalar:
        zeros = self.emit_splat(0, self.attention.dot, self.config.score_layout)
        return self.builder.emit_mma(zeros, self.buffers[Q], self.buffers[K], [query_stage, key_stage], (False, True))

    def emit_pv_matmul(self, sums: Scalar, weights: Scalar, value_stage: Index) -> Scalar:
        return self.builder.emit_mma(sums, to_ssa(weights), self.buffers[V], [0, value_stage])

    def emit_sequential_loop(self) -> tuple[Scalar, SoftmaxState]:
        builder = self.builder
        query_stage = self.acquire_stage(Q, self.first_query)

        def emit_producer(step: Index, stage: Index) -> None:
            for operand in (K, V):
                self.copy_operand(operand, self.compute_first_key(step), stage)

        def emit_consumer(step: Index, stage: Index, state: list[Scalar]) -> list[Scalar]:
            (dots,) = builder.emit_mma_wait([self.emit_qk_matmul(query_stage, stage)])
            weights, decay, softmax = self.emit_online_softmax(dots, step, SoftmaxState(*state[1:]))
            return [*builder.emit_mma_wait([self.emit_pv_matmul(state[0] * decay, weights, stage)]), *softmax]

        sums, softmax = self.make_initial_state()
        stage_count = self.config.buffers[K].shape[0]
        sums, *final_state = builder.emit_pipeline(
            self.extra_tile_count + 1, stage_count, [sums, *softmax], emit_producer, emit_consumer
        )
        builder.release_stage(self.buffers[Q])
        return sums, SoftmaxState(*final_state)

    def emit_overlapped_loop(self) -> tuple[Scalar, SoftmaxState]:
        """Each iteration issues QK for its own keys and PV for the previous keys, and then runs its softmax."""
        builder = self.builder
        query_stage = self.acquire_stage(Q, self.first_query)
        weight_dtype = dtype_of(self.buffers[V])
        key_stage = self.acquire_stage(K, self.compute_first_key(ZERO))
        builder.emit_ordered_section("begin")
        dots = self.emit_qk_matmul(query_stage, key_stage)
        builder.emit_ordered_section("end")
        (dots,) = builder.emit_mma_wait([dots])
        builder.release_stage(self.buffers[K])
        sums, softmax = self.make_initial_state()
        weights, _, softmax = self.emit_online_softmax(dots, ZERO, softmax)

        def acquire_values(step: Index) -> Scalar:
            return builder.emit_index(self.acquire_stage(V, self.compute_first_key(step)), I32)

        def emit_pv_matmul(sums: Scalar, weights: Scalar, stage: Scalar) -> Scalar:
            return self.emit_pv_matmul(sums, weights, builder.clamp_index(stage, self.config.buffers[V].shape[0]))

        def emit_iteration(iteration: Index, state: list[Scalar]) -> list[Scalar]:
            key_stage = self.acquire_stage(K, self.compute_first_key(iteration + 1))
            builder.emit_ordered_section("begin")
            dots = self.emit_qk_matmul(query_stage, key_stage)
            sums = emit_pv_matmul(*state[:3])
            builder.emit_ordered_section("end")
            (dots,) = builder.emit_mma_wait([dots], pending=1)
            builder.release_stage(self.buffers[K])
            weights, decay, softmax = self.emit_online_softmax(dots, iteration + 1, SoftmaxState(*state[3:]))
            # This wait is a branch, which keeps ptxas from moving the next wait ahead of the softmax.
            stage = acquire_values(iteration + 1)
            (sums,) = builder.emit_mma_wait([sums])
            builder.release_stage(self.buffers[V])
            return [sums * decay, builder.emit_pack_halves(weights, weight_dtype), stage, *softmax]

        initial_state = [sums, builder.emit_pack_halves(weights, weight_dtype), acquire_values(ZERO), *softmax]
        state = builder.emit_loop(
            self.extra_tile_count,
            initial_state,
            emit_iteration,
            unroll=1,
        )
        builder.release_stage(self.buffers[Q])
        (sums,) = builder.emit_mma_wait([emit_pv_matmul(*state[:3])])
        builder.release_stage(self.buffers[V])
        return sums, SoftmaxState(*state[3:])

    def make_body(self, layout: Layout, column_axis: SSAValue, first_column: Index) -> TileBody:
        """Return the node's body on a tile of queries by `column_axis`, whose columns start at `first_column`."""
        row, column = self.builder.emit_iotas(layout, 2)
        point = {self.attention.query_axis: self.first_query + row, column_axis: first_column + column}
        axis_guards = [([axis], less_than(index, extent_of(axis))) for axis, index in point.items()]
        return TileBody(self.kernel, {**self.batch_indices, **point}, axis_guards)

    def emit_scores(self, dots: Scalar, step: Index) -> Scalar:
        """Return the masked scores of key tile `step`. Only partially masked tiles evaluate the mask."""
        builder = self.builder
        attention = self.attention
        layout = self.config.score_layout
        first_key = self.compute_first_key(step)
        body = self.make_body(layout, attention.key_axis, first_key)
        body.value_map |= {**self.mask.assumed_conditions, attention.dot: dots}
        scores = body.get_scalar(attention.score)
        if self.uses_fast_math:
            scores, self.scale = _extract_scale(scores, builder.wrap_value)
        query, key = builder.emit_iotas(layout, 2)
        guards = self.mask.make_guards(self.first_query + query, first_key + key)
        is_partially_masked = builder.emit_guard(~self.mask.is_unmasked(first_key))
        (masked,) = builder.emit_if(
            [is_partially_masked], [scores], lambda unmasked: [builder.emit_predicate(guards).select(unmasked[0], -inf)]
        )
        return builder.emit_broadcast(masked, layout)

    def emit_online_softmax(
        self, dots: Scalar, step: Index, previous: SoftmaxState
    ) -> tuple[Scalar, Scalar, SoftmaxState]:
        """Return a tile's weights, the factor that rescales earlier sums to the new maximum, and the new state."""
        builder = self.builder
        layout = self.config.score_layout
        scores = self.emit_scores(dots, step)
        maximum = previous.maximum.apply("max", builder.emit_reduce("max", [scores], layout, -1)[0])
        finite_maximum = maximum.eq(-inf).select(0, maximum)
        weights = self.emit_exponential(scores, finite_maximum)
        difference = previous.maximum - finite_maximum
        decay = (
            (difference * (self.scale * log2(euler))).apply("coarse_exp2")
            if self.uses_fast_math
            else difference.apply("exp")
        )
        total = previous.weight_sum.apply("fma", decay, builder.emit_reduce("sum", [weights], layout, -1)[0])
        if not self.uses_fast_math:
            weight_factor, decay = compute_rescaling(decay, previous.weight_sum, total)
            weights = weights * weight_factor
        return weights, decay, SoftmaxState(maximum, total)

    def emit_exponential(self, scores: Scalar, maximum: Scalar) -> Scalar:
        """Return exp(scores - maximum); with fast math, times a factor that is constant along each row.

        The fast path takes one FMA for each score. A thread with a large maximum subtracts it first, in a loop of one
        iteration.
        """
        if not self.uses_fast_math:
            return (scores - maximum).apply("exp")
        factor = self.scale * log2(euler)
        is_large = abs(maximum) > _MAX_EXACT_EXPONENT / factor

        def subtract_maximum(_: Index, state: list[Scalar]) -> list[Scalar]:
            return [self.builder.emit_literal(True, BOOL), state[1] - state[0].select(0, maximum)]

        _, scores = self.builder.emit_loop(2, [~is_large, scores], subtract_maximum, early_exit=True)
        offset = is_large.select(0, maximum).apply("fma", -factor, -self.headroom_bits)
        return scores.apply("fma", factor, offset).apply("coarse_exp2")

    def emit_epilogue(self, sums: Scalar, softmax: SoftmaxState) -> None:
        builder = self.builder
        attention = self.attention
        config = self.config
        # `correction` cancels the row factor of `emit_exponential`. As in NumPy, it is NaN for a fully masked row.
        maximum = softmax.maximum
        divide = "coarse_div" if self.uses_fast_math else "div"
        correction = maximum.as_scalar(1).apply(divide, self.emit_exponential(maximum, maximum))
        row_values = {attention.maximum: maximum * self.scale}
        row_values |= {attention.weight_sum: softmax.weight_sum * correction} if attention.weight_sum else {}
        row_body = self.make_body(config.accumulator_layout, attention.value_axis, ZERO)
        row_body.value_map |= row_values
        if not self.uses_fast_math:
            correction = correction * compute_normalizer(softmax.weight_sum)[0]
        correction = attention.apply_scale_factors(correction, row_body.get_scalar, divide)
        if retry := self.kernel.retry:
            (checksum,) = builder.emit_reduce("sum", [sums], config.accumulator_layout, -1)
            retry.request_if(~checksum.apply("isfinite"))
        body = self.make_body(config.epilogue_layout, attention.value_axis, ZERO)
        body.value_map |= row_values
        body.value_map[attention.weighted_sum] = builder.emit_relayout(sums * correction, config.epilogue_layout)
        body.emit_outputs()


def _extract_scale(scores: Scalar, wrap_value: Callable[[SSAValue], Scalar]) -> tuple[Scalar, float]:
    """Factor `scores` into a value and a positive constant of moderate magnitude, and return both."""
    value = to_ssa(scores)
    scale = 1.0
    while isinstance(op := value.owner, OperatorOp) and len(op.operands) == 2 and dtype_of(value) == F32:
        operator = op.operator.data
        x, y = op.operands
        x, y = (y, x) if operator in ("mul", "add") and get_constant(x) is not None else (x, y)
        if (literal := get_constant(y)) is None:
            break
        constant = float(literal)
        factor = {"mul": constant, "add": float(constant == 0)}.get(operator, 0)
        factor = 1 / constant if operator in ("div", "coarse_div") and constant else factor
        if not 2**-20 < scale * factor < 2**20:
            break
        value = x
        scale = scale * factor
    return wrap_value(value), scale
