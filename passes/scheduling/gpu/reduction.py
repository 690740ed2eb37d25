"""The schedule for nodes with reduction axes: reductions, scans and the ops that use their results.

A tile is some parallel points by part of the reduction axes. If those axes fit in one tile, the data stays in registers
and is read from memory once. Otherwise the workgroup loops over them, once for each reduction that depends on an
earlier one. Row and column reductions differ only in the layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout
from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.index import ZERO, Index, count_iterations, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.matching import match_accumulate, match_apply
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.accesses import Axis, delinearize_axes
from gaia.passes.analysis.reduction_passes import ReductionPass, plan_reduction_passes
from gaia.passes.analysis.reduction_states import split_states
from gaia.passes.analysis.scaled_sum_matching import match_scaled_sum
from gaia.passes.fusion.scaled_sums import emit_overflow_guard
from gaia.passes.scheduling.common.kernel_builder import AxisGuard, KernelBuilder, LaunchConfig, TileBody

MAX_SUM_BLOCK_LENGTH = 64
"""Longer floating-point sums are blocked, which keeps their error close to that of NumPy's pairwise sum."""


@dataclass(frozen=True)
class ReductionConfig:
    parallel_axes: tuple[Axis, ...]
    reduction_axes: tuple[Axis, ...]
    thread_count: int
    layout: Layout
    occupancy: int | None = None
    cluster_size: int | None = None
    prefetch_distance: int = 0
    """In tiles. Prefetching keeps the memory system busy while a whole cluster waits at a barrier."""
    padding_period: tuple[int, int] | None = None
    """(tile positions, reduction points): each period of the tile holds that many points, and then padding."""


def emit_identity(kernel: KernelBuilder, op: fused.ReductionAxesOp) -> list[Scalar]:
    dtypes = [dtype_of(value) for value in op.state]
    return [
        kernel.builder.emit_literal(identity, dtype)
        for identity, dtype in zip(op.scalar_combiner.get_identity(dtypes), dtypes, strict=True)
    ]


class ReductionBody(TileBody):
    """Emits the node's body on one tile. `carries` maps each scan to its total over the preceding tiles."""

    def __init__(
        self,
        kernel: KernelBuilder,
        value_map: Mapping[SSAValue, Index | Scalar],
        axis_guards: Iterable[AxisGuard],
        layout: Layout,
    ) -> None:
        super().__init__(kernel, value_map, axis_guards)
        self.layout = layout
        self.carries: dict[fused.ReductionAxesOp, Sequence[Scalar]] = {}

    def mask_state(self, state: Sequence[Scalar], fallback: Sequence[Scalar]) -> list[Scalar]:
        """Return `state` inside the bounds of the reduction axes, and `fallback` outside them."""
        in_bounds = self.builder.emit_predicate(self.get_guards(self.kernel.node.reduction_axes))
        return [in_bounds.select(value, other) for value, other in zip(state, fallback, strict=True)]

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        if (scaled_sum := match_scaled_sum(op)) and self._has_rows_in_one_subgroup():
            return self._reduce_scaled_sum(op, state[0], scaled_sum.scale)
        builder = self.builder
        state = self.mask_state(state, emit_identity(self.kernel, op))
        if isinstance(op, fused.AccumulateOp):
            return builder.emit_reduce(op.combiner.data, state, self.layout, -1)
        running, total = builder.emit_scan(op.combiner.data, state, self.layout, -1)
        if (carry := self.carries.get(op)) is None:
            return running
        self.carries[op] = op.scalar_combiner.combine_states(carry, total)
        return op.scalar_combiner.combine_states(carry, running)

    def _has_rows_in_one_subgroup(self) -> bool:
        """Whether each subgroup holds part of every row of the tile, so that it can test all totals with no barrier."""
        digits = self.layout.replace_axis(-1).thread_digits
        return all(digit.stride * digit.size <= self.kernel.target.subgroup_size for digit in digits)

    def _reduce_scaled_sum(self, op: fused.ReductionAxesOp, term: Scalar, scale: float) -> list[Scalar]:
        """Return the plain and the scaled total. The terms stay in registers, so the second is computed on overflow."""
        builder = self.builder

        def add_terms(value: Scalar) -> list[Scalar]:
            return builder.emit_reduce(
                "sum", self.mask_state([value], emit_identity(self.kernel, op)[:1]), self.layout, -1
            )

        (total,) = add_terms(term)
        return [
            total,
            *builder.emit_if([emit_overflow_guard(builder, [total])], [total], lambda _: add_terms(term * scale)),
        ]

    def accumulate_tile(self, op: fused.AccumulateOp, partial: Sequence[Scalar]) -> list[Scalar]:
        """Return `partial`, one state for each register, combined with this tile's elements."""
        term = match_accumulate(op.results[0], "sum")
        with self.builder.use_location(op.location):
            if term and (factors := match_apply(term, "mul")):
                x, y = map(self.get_scalar, factors)
                return self.mask_state([x.apply("fma", y, partial[0])], partial)
            combined = op.scalar_combiner.combine_states(partial, [self.get_scalar(value) for value in op.state])
            return self.mask_state(combined, partial)


def emit_reduction(kernel: KernelBuilder, config: ReductionConfig) -> LaunchConfig:
    builder = kernel.builder
    layout = config.layout
    row_count = count_iterations(config.parallel_axes)
    length = count_iterations(config.reduction_axes)
    tile_rows, tile_length = (1, 1, *layout.shape)[-2:]
    period_positions, period_points = config.padding_period or (1, 1)
    step_count = ceil_divide(ceil_divide(length, period_points) * period_positions, tile_length)

    def compute_reduction_indices(step: Index) -> tuple[dict[Axis, Index], list[AxisGuard]]:
        position = step * tile_length + builder.emit_iota(layout, -1)
        reduction_index = position // period_positions * period_points + position % period_positions
        bounds = ((reduction_index, length), (position % period_positions, period_points))
        return delinearize_axes(reduction_index, config.reduction_axes), [
            (config.reduction_axes, less_than(*bound)) for bound in bounds
        ]

    def emit_tile_if_needed(tile_index: Index) -> None:
        row_index = tile_index * tile_rows + builder.emit_iota(layout, -2)
        kernel.valid_region.emit_if_valid(
            delinearize_axes(row_index, config.parallel_axes), {}, lambda: emit_tile(row_index)
        )

    def emit_tile(row_index: Index) -> None:
        outer_body = TileBody(
            kernel,
            delinearize_axes(row_index, config.parallel_axes),
            [(config.parallel_axes, less_than(row_index, row_count))],
        )

        def make_body(step: Index) -> ReductionBody:
            point, axis_guards = compute_reduction_indices(step)
            return ReductionBody(
                kernel, {**outer_body.value_map, **point}, [*outer_body.axis_guards, *axis_guards], layout
            )

        if step_count == 1:
            body = make_body(ZERO)
            if config.prefetch_distance:
                prefetch_row = row_index + config.prefetch_distance * tile_rows
                point, axis_guards = compute_reduction_indices(ZERO)
                axis_guards.append((config.parallel_axes, less_than(prefetch_row, row_count)))
                prefetch_point = delinearize_axes(prefetch_row, config.parallel_axes) | point
                TileBody(kernel, prefetch_point, axis_guards).prefetch_loads()
            body.emit_outputs()
            return
        passes = plan_reduction_passes(kernel.accesses)
        for reduction_pass in passes:
            for op, partial in _emit_reduction_loop(kernel, reduction_pass, step_count, make_body).items():
                with builder.use_location(op.location):
                    totals = builder.emit_reduce(op.combiner.data, partial, layout, -1)
                    outer_body.value_map.update(zip(op.results, totals, strict=True))
        emitted_effects = {op for reduction_pass in passes for op in reduction_pass.effects}
        outer_body.emit_outputs(op for op in kernel.node.body.block.ops if op not in emitted_effects)

    distribute_tiles = kernel.distribute_tiles if config.cluster_size else kernel.distribute_valid_tiles
    workgroup_count = distribute_tiles(ceil_divide(row_count, tile_rows), tile_rows * length, emit_tile_if_needed)
    return LaunchConfig(
        workgroup_count, config.thread_count, config.occupancy, config.cluster_size, is_pointwise=step_count == 1
    )


ReductionStates = dict[fused.ReductionAxesOp, Sequence[Scalar]]


def _emit_reduction_loop(
    kernel: KernelBuilder, reduction_pass: ReductionPass, step_count: int, make_body: Callable[[Index], ReductionBody]
) -> ReductionStates:
    """Emit `reduction_pass` over `step_count` tiles, and return the partial results of each accumulate."""
    ops: list[fused.ReductionAxesOp] = [*reduction_pass.accumulates, *reduction_pass.prefixes]
    is_blocked = any(
        op.combiner.data == "sum" and kind(dtype_of(op.state[0])) == "f" for op in reduction_pass.accumulates
    )

    def emit_loop(
        count: int, states: ReductionStates, body: Callable[[Index, ReductionStates], ReductionStates]
    ) -> ReductionStates:
        def unflatten_states(values: Sequence[Scalar]) -> ReductionStates:
            return dict(split_states(ops, values))

        def flatten_states(states: ReductionStates) -> list[Scalar]:
            return [value for op in ops for value in states[op]]

        return unflatten_states(
            kernel.builder.emit_loop(
                count,
                flatten_states(states),
                lambda iteration, loop_state: flatten_states(body(iteration, unflatten_states(loop_state))),
            )
        )

    def emit_tile(step: Index, states: ReductionStates) -> ReductionStates:
        body = make_body(step)
        body.carries = {op: states[op] for op in reduction_pass.prefixes}
        partials: ReductionStates = {op: body.accumulate_tile(op, states[op]) for op in reduction_pass.accumulates}
        body.emit_outputs(reduction_pass.effects)
        return partials | body.carries

    def emit_nest(first_step: Index, counts: Sequence[int], states: ReductionStates) -> ReductionStates:
        def emit_block(iteration: Index, loop_state: ReductionStates) -> ReductionStates:
            initial_states = loop_state | {op: emit_identity(kernel, op) for op in reduction_pass.accumulates}
            inner = emit_nest((first_step + iteration) * counts[1], counts[1:], initial_states)
            return inner | {
                op: op.scalar_combiner.combine_states(loop_state[op], inner[op]) for op in reduction_pass.accumulates
            }

        return emit_loop(
            counts[0],
            states,
            emit_block if counts[1:] else lambda iteration, loop_state: emit_tile(first_step + iteration, loop_state),
        )

    trip_counts = _choose_trip_counts(step_count) if is_blocked else [step_count]
    final_states = emit_nest(ZERO, trip_counts, {op: emit_identity(kernel, op) for op in ops})
    return {op: final_states[op] for op in reduction_pass.accumulates}


def _choose_trip_counts(step_count: int) -> list[int]:
    """Return trip counts of at most `MAX_SUM_BLOCK_LENGTH` for nested loops that cover `step_count` most tightly."""
    if step_count <= MAX_SUM_BLOCK_LENGTH:
        return [step_count]
    inner = min(range(MAX_SUM_BLOCK_LENGTH, MAX_SUM_BLOCK_LENGTH // 4 - 1, -1), key=lambda count: -step_count % count)
    return [*_choose_trip_counts(ceil_divide(step_count, inner)), inner]
