"""Emits one pass over a node's reduction axes, block by block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from xdsl.ir import Operation, SSAValue

from gaia.dialects.domain.builder import State
from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.index import ZERO, BoundedType, Index
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.matching import match_apply, match_constant
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.combiners import add_rounding_error, compute_rounding_error
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, MemoryAccess
from gaia.passes.analysis.reduction_passes import ReductionPass
from gaia.passes.analysis.scaled_sum_matching import match_scaled_sum
from gaia.passes.fusion.scaled_sums import emit_overflow_guard
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, TileBody
from gaia.passes.scheduling.cpu.loop_nests import AxisIndices, Blocking, VectorTile, emit_loop_nest, make_axis_guards
from gaia.passes.scheduling.cpu.prefetch import prefetch_along_axis, prefetch_streams
from gaia.passes.scheduling.gpu.reduction import MAX_SUM_BLOCK_LENGTH, ReductionBody, emit_identity

MIN_CACHED_INSTRUCTIONS = 8
"""A value with a shorter critical path, in instructions, is recomputed in a later pass and not cached."""

_PLAIN_PART = slice(0, 1)
_SCALED_PART = slice(1, 2)


def iter_required_values(
    accesses: AccessAnalysis, reduction_pass: ReductionPass, cached: Mapping[SSAValue, object]
) -> Iterator[SSAValue]:
    """Yield the values that `reduction_pass` needs. The search stops at loop invariants and at `cached` values."""
    reduction_axes = accesses.node.reduction_axes
    block = accesses.node.body.block
    pending: list[Operation] = [*reduction_pass.accumulates, *reduction_pass.effects]
    visited: set[SSAValue] = set()
    while pending:
        for value in get_used_values(pending.pop()):
            if value not in visited and isinstance(value.owner, Operation) and value.owner.parent is block:
                visited.add(value)
                yield value
                pending += (
                    [] if value in cached or accesses.axes_of[value].isdisjoint(reduction_axes) else [value.owner]
                )


def find_values_to_cache(accesses: AccessAnalysis, passes: Sequence[ReductionPass]) -> dict[SSAValue, ReductionPass]:
    """Return the expensive values that several of `passes` need, each with the first pass that computes it."""
    path_lengths: dict[SSAValue, int] = {}
    for op in accesses.node.body.block.ops:
        if isinstance(op, fused.ApplyOp):
            path_length = op.scalar_operator.instruction_count
        else:
            path_length = MIN_CACHED_INSTRUCTIONS if op.regions else 0
        path_length += max((path_lengths.get(value, 0) for value in get_used_values(op)), default=0)
        for value in op.results:
            varies = not accesses.axes_of[value].isdisjoint(accesses.node.reduction_axes)
            path_lengths[value] = path_length if varies and not isinstance(value.type, BoundedType) else 0
    first_passes: dict[SSAValue, ReductionPass] = {}
    producers: dict[SSAValue, ReductionPass] = {}
    for reduction_pass in passes:
        values = [
            value
            for value in iter_required_values(accesses, reduction_pass, first_passes)
            if path_lengths[value] >= MIN_CACHED_INSTRUCTIONS
        ]
        producers.update((value, first_passes[value]) for value in values if value in first_passes)
        first_passes = dict.fromkeys(values, reduction_pass) | first_passes
    return producers


class ReductionLoopEmitter:
    """The loop of one pass. Its state is a flat list: each op's state, then the rounding errors of long float sums.

    Each block is summed from zero, and many blocks are added with compensation, so the error stays near NumPy's. For a
    sum with a scaled accumulator, only the plain part is computed. The scaled part needs a second loop, which runs only
    on overflow.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        reduction_pass: ReductionPass,
        blocking: Blocking,
        tile: VectorTile,
        unrolled_axes: Axes = (),
    ) -> None:
        self.kernel = kernel
        self.reduction_pass = reduction_pass
        self.blocking = blocking
        self.tile = tile
        self.unrolled_axes = unrolled_axes
        self.ops: list[fused.ReductionAxesOp] = [*reduction_pass.accumulates, *reduction_pass.prefixes]
        sums = [
            op for op in reduction_pass.accumulates if op.combiner.data == "sum" and kind(dtype_of(op.state[0])) == "f"
        ]
        self.float_sums = sums
        self.compensated_sums = sums if blocking.block_count > MAX_SUM_BLOCK_LENGTH else []
        self.scaled_sums = [op for op in sums if match_scaled_sum(op)]
        self.scaled_sum_part = _PLAIN_PART
        self.prefetched_accesses: list[MemoryAccess] = []
        self.is_column_blocked = False
        """Whether each pass prefetches the rows of its next block."""
        self.input_caches: dict[SSAValue, SSAValue] = {}
        self.output_caches: dict[SSAValue, SSAValue] = {}
        """By value, the buffer that this pass writes for later ones. It reads those of `input_caches`."""

    def _get_part(self, op: fused.ReductionAxesOp) -> slice:
        """Return the slice of `op.state` that this loop combines."""
        return self.scaled_sum_part if op in self.scaled_sums else slice(None)

    def _emit_identity(self, op: fused.ReductionAxesOp) -> list[Scalar]:
        layout = self.tile.layout.replace_axis(-1) if isinstance(op, fused.PrefixOp) else self.tile.layout
        return [
            self.kernel.builder.emit_broadcast(value, layout)
            for value in emit_identity(self.kernel, op)[self._get_part(op)]
        ]

    def _unflatten_state(self, flat: State) -> list[list[Scalar]]:
        rest = iter(flat)
        return [list(islice(rest, len(op.state[self._get_part(op)]))) for op in [*self.ops, *self.compensated_sums]]

    def make_initial_state(self) -> list[Scalar]:
        return [value for op in [*self.ops, *self.compensated_sums] for value in self._emit_identity(op)]

    def hoist_invariants(self, outer_body: TileBody) -> None:
        """Emit, before the loops, the values that do not vary with the reduction axes."""
        accesses = self.kernel.accesses
        for value in iter_required_values(accesses, self.reduction_pass, self.input_caches):
            if accesses.axes_of[value].isdisjoint(accesses.node.reduction_axes):
                outer_body.get_scalar(value)

    def accumulate_block(self, outer_body: TileBody, block_index: Index, running_state: State) -> list[Scalar]:
        """Return `running_state` after combining block `block_index`."""
        old_states = dict(zip(self.ops, self._unflatten_state(running_state), strict=False))
        initial = [
            value for op in self.ops for value in (self._emit_identity(op) if op in self.float_sums else old_states[op])
        ]

        def emit_iteration(point: AxisIndices, state: State) -> State:
            return self._emit_tile(outer_body, point, dict(zip(self.ops, self._unflatten_state(state), strict=False)))

        final = emit_loop_nest(
            self.kernel,
            self.blocking,
            self.blocking.compute_origin(block_index),
            self.tile,
            emit_iteration,
            initial,
            self.unrolled_axes,
            skips_reduction_padding=True,
        )
        new_states = dict(zip(self.ops, self._unflatten_state(final), strict=False))
        errors = []
        error_states = self._unflatten_state(running_state)[len(self.ops) :]
        for op, old_errors in zip(self.compensated_sums, error_states, strict=True):
            errors += [
                error + compute_rounding_error(x, y)
                for error, x, y in zip(old_errors, old_states[op], new_states[op], strict=True)
            ]
        new_states.update(
            (op, op.scalar_combiner.combine_states(old_states[op], new_states[op]))
            for op in self.float_sums
            if self.blocking.block_count > 1
        )
        return [*(value for op in self.ops for value in new_states[op]), *errors]

    def _emit_tile(
        self, outer_body: TileBody, point: AxisIndices, states: Mapping[fused.ReductionAxesOp, State]
    ) -> State:
        builder = self.kernel.builder
        indices = list(point.values())
        body = ReductionBody(
            self.kernel,
            {**outer_body.value_map, **point},
            [*outer_body.axis_guards, *make_axis_guards(point)],
            self.tile.layout,
        )
        if self.is_column_blocked:
            prefetch_along_axis(body, self.prefetched_accesses, list(point)[-1], self.blocking.shape[-1])
        elif all(point[axis] is ZERO for axis in self.unrolled_axes):
            prefetch_streams(body, self.prefetched_accesses)
        body.carries = {op: states[op] for op in self.reduction_pass.prefixes}
        body.value_map.update(
            (value, builder.emit_load(buffer, indices)) for value, buffer in self.input_caches.items()
        )
        partials = [
            value for op in self.reduction_pass.accumulates for value in self._accumulate_tile(body, op, states[op])
        ]
        for value, buffer in self.output_caches.items():
            builder.emit_store(buffer, indices, body.get_scalar(value))
        body.emit_outputs(self.reduction_pass.effects)
        return [*partials, *(value for op in self.reduction_pass.prefixes for value in body.carries[op])]

    def _accumulate_tile(self, body: ReductionBody, op: fused.AccumulateOp, state: State) -> list[Scalar]:
        """Return `state` combined with one tile.

        If positions increase along the axis, a tie keeps the earlier element without comparing them.
        """
        if op in self.scaled_sums:
            with self.kernel.builder.use_location(op.location):
                (term,) = op.state[self.scaled_sum_part]
                return body.mask_state([state[0] + body.get_scalar(term)], state)
        if not _has_increasing_indices(self.kernel.accesses, op):
            return body.accumulate_tile(op, state)
        with self.kernel.builder.use_location(op.location):
            best, best_position = state
            value, position = map(body.get_scalar, op.state)
            keeps_best = op.scalar_combiner.is_preferred_or_equal(best, value)
            best_position = keeps_best.select(
                best_position.apply("min", position), position
            )  # The identity has no valid position.
            return body.mask_state([keeps_best.select(best, value), best_position], state)

    def emit_pass(self, outer_body: TileBody) -> dict[SSAValue, Scalar]:
        """Emit the loop over all blocks, and return the reduced value of each result."""
        self.hoist_invariants(outer_body)
        emit_block = partial(self.accumulate_block, outer_body)
        final = self.kernel.builder.emit_loop(self.blocking.block_count, self.make_initial_state(), emit_block)
        return self.finalize_results(outer_body, final)

    def finalize_results(self, outer_body: TileBody, running_state: State) -> dict[SSAValue, Scalar]:
        """Return the reduced value of each result, given `running_state` after the last block."""
        totals = self._reduce_lanes(running_state)
        if not self.scaled_sums or self.scaled_sum_part is _SCALED_PART:
            return totals
        builder = self.kernel.builder
        reduction_pass = ReductionPass(self.scaled_sums, prefixes=self.reduction_pass.prefixes)
        retry = ReductionLoopEmitter(self.kernel, reduction_pass, self.blocking, self.tile, self.unrolled_axes)
        retry.scaled_sum_part = _SCALED_PART
        retry.input_caches = self.input_caches
        plain = [totals[op.results[0]] for op in self.scaled_sums]
        scaled = builder.emit_if(
            [emit_overflow_guard(builder, plain)], plain, lambda _: list(retry.emit_pass(outer_body).values())
        )
        return totals | {op.results[1]: total for op, total in zip(self.scaled_sums, scaled, strict=True)}

    def _reduce_lanes(self, running_state: State) -> dict[SSAValue, Scalar]:
        builder = self.kernel.builder
        states = self._unflatten_state(running_state)
        totals = dict[SSAValue, Scalar]()
        errors = dict(zip(self.compensated_sums, states[len(self.ops) :], strict=True))
        for op, state in zip(self.reduction_pass.accumulates, states, strict=False):
            with builder.use_location(op.location):
                for part, error in enumerate(errors.get(op, ())):
                    state[part] = add_rounding_error(state[part], error)
                for axis, group in enumerate(self.tile.axis_groups, -len(self.tile.axis_groups)):
                    if not group.keys().isdisjoint(self.blocking.sizes):
                        state[:] = builder.emit_reduce(op.combiner.data, state, self.tile.layout, axis)
                totals.update(zip(op.results[self._get_part(op)], state, strict=True))
        return totals


def _has_increasing_indices(accesses: AccessAnalysis, op: fused.AccumulateOp) -> bool:
    """Return whether `op` is a real argmax or argmin over one axis, whose positions increase along that axis."""
    reduction_axes = accesses.node.reduction_axes
    if op.combiner.data not in ("argmax", "argmin") or len(op.state) > 2 or len(reduction_axes) > 1:
        return False
    position = op.state[1]
    value_select, position_select = (match_apply(operand, "select") for operand in op.state)
    identity = op.scalar_combiner.get_identity([dtype_of(operand) for operand in op.state])
    if (
        value_select
        and position_select
        and value_select[0] is position_select[0]
        and [match_constant(value_select[2]), match_constant(position_select[2])] == identity
    ):
        position = position_select[1]  # A split reduction is padded with the identity.
    if not isinstance(source := position.owner, fused.IndexOp):
        return False
    index = source.substitute_symbols(accesses.get_variable).indices[0]
    is_plain = not index.depth and all(symbol.owner is accesses.node.body.block for symbol in source.symbols)
    fits = index.low >= 0 and index.high < identity[1]
    return is_plain and fits and dict(index.terms).get(accesses.get_atom(reduction_axes[0]), 0) > 0
