"""Splits the reduction axes of a node into ranges that run in parallel.

Each round of mutually independent reductions and scans takes two nodes. A split phase, with the splits among its
parallel axes, computes a partial result for each. A combine phase merges those into the result of a reduction, or into
the carry of a scan. A final node stores along the reduction axes, if anything does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.index import Access, Guard, Index, at_least, extent_of, less_than, linearize
from gaia.dialects.operation import erase_op, get_int, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import has_effects
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.opnode.fused import FusedOp, PrefixOp, ReductionAxesOp
from gaia.dialects.opnode.matching import match_apply
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.fusion import costs
from gaia.passes.fusion.folding_builder import FoldingBuilder
from gaia.passes.fusion.node_emitter import build_merged_node


@dataclass(frozen=True)
class ReductionSplit:
    """Reduction axis `axis` is split into chunks of `chunk_length`.

    A split is a chunk at one point of the outer axes.
    """

    axis: int
    chunk_length: int
    is_split_major: bool
    """Whether the partial results of one split are contiguous in memory, rather than those of one row."""


class SplitPhaseCloner(BodyCloner):
    """Clones the body into one of the new nodes, where it loads what the earlier rounds have combined."""

    def __init__(
        self, splitter: ReductionSplitter, builder: FoldingBuilder, point: Sequence[Index], guards: Sequence[Guard] = ()
    ) -> None:
        super().__init__(builder, dict(zip(splitter.node.body.block.args, point, strict=False)), guards)
        self.splitter = splitter
        self.parallel_indices = point[: len(splitter.parallel_extents)]
        self.split_index: Index | None = None
        self.output_indices: dict[int, int] = {}

    def get_dependencies(self, op: Operation) -> Iterable[SSAValue]:
        return () if isinstance(op, fused.AccumulateOp) else super().get_dependencies(op)

    def emit_op(self, op: Operation) -> Sequence[Index | Scalar]:
        if isinstance(op, fused.AccumulateOp):
            return [
                self.builder.emit_real_load(total, Access.of(self.parallel_indices))
                for total in self.splitter.combined_tensors[op]
            ]
        return super().emit_op(op)

    def emit_combiner_op(self, op: ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        builder = self.builder
        split_index = self.split_index
        assert split_index is not None, "only a split phase has the original reduction axes"
        local = builder.emit_prefix(op.combiner.data, *state)
        has_carry = [at_least(split_index, 1)]
        carry = [
            builder.emit_load(
                tensor, self.splitter.get_partial_indices(self.parallel_indices, split_index - 1), has_carry
            )
            for tensor in self.splitter.combined_tensors[op]
        ]
        return [
            builder.emit_predicate(has_carry).select(*pair)
            for pair in zip(op.scalar_combiner.combine_states(carry, local), local, strict=True)
        ]

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        output_index = self.declare_output(get_int(op.output))
        self.builder.emit_real_store(output_index, access, value, op.combiner_name)

    def declare_output(self, output: int) -> int:
        """Return the index in the new node of the old node's `output`, which is declared on first use."""
        if output not in self.output_indices:
            node = self.splitter.node
            result = node.results[output]
            init = node.inits_by_output.get(output)
            self.output_indices[output] = self.builder.add_output(shape_of(result), dtype_of(result), init)
        return self.output_indices[output]

    def store_intermediates(self, values: Sequence[Scalar], shape: Sequence[int], point: Sequence[Index]) -> list[int]:
        """Store `values` at `point` of new outputs, for a later node. Returns the indices of those outputs."""
        output_indices = [self.builder.add_output(shape, value.dtype) for value in values]
        for output_index, value in zip(output_indices, values, strict=True):
            self.builder.emit_store(output_index, point, value)
        return output_indices

    def emit_masked_terms(self, op: ReductionAxesOp) -> list[Scalar]:
        """Return the terms that `op` combines, with its identity past the end of the split axis."""
        builder = self.builder
        in_bounds = self.builder.emit_predicate(self.guards)
        if self.splitter.is_matmul:
            left, right = (in_bounds.select(self.get_scalar(factor), 0) for factor in match_apply(op.state[0], "mul"))
            return [left * right]
        state = list(map(self.get_scalar, op.state))
        identity = op.scalar_combiner.get_identity([value.dtype for value in state])
        return [
            in_bounds.select(value, builder.emit_literal(start, value.dtype))
            for value, start in zip(state, identity, strict=True)
        ]

    def insert_node(self) -> Sequence[SSAValue]:
        node = build_merged_node(self.builder, [self.splitter.node])
        Rewriter.insert_op(node, InsertPoint.before(self.splitter.node))
        self.splitter.results.update(
            {output: node.results[output_index] for output, output_index in self.output_indices.items()}
        )
        return node.results


class ReductionRounds:
    """Assigns the ops of a node's body to rounds. A round depends only on the reductions of earlier ones."""

    def __init__(self, node: FusedOp) -> None:
        axes = node.compute_axis_dependences()
        reduction_axes = frozenset(node.reduction_axes)
        ready_rounds: dict[SSAValue, int] = {}
        self.ops_by_round: list[list[ReductionAxesOp]] = []
        self.inner_effects: list[Operation] = []
        """The stores and checks that depend on the reduction axes."""
        self.inner_effect_round = 0
        self.outer_effects: list[Operation] = []
        for op in node.body.block.ops:
            used = get_used_values(op)
            round_index = max((ready_rounds.get(value, 0) for value in used), default=0)
            if isinstance(op, ReductionAxesOp):
                if round_index == len(self.ops_by_round):
                    self.ops_by_round.append([])
                self.ops_by_round[round_index].append(op)
                round_index += 1
            elif has_effects(op) and any(axes.get(value, frozenset()) & reduction_axes for value in used):
                self.inner_effects.append(op)
                self.inner_effect_round = max(self.inner_effect_round, round_index)
            elif has_effects(op):
                self.outer_effects.append(op)
            ready_rounds.update(dict.fromkeys(op.results, round_index))

    @property
    def is_single_pass(self) -> bool:
        """Whether the input would still be read only once after a split."""
        return len(self.ops_by_round) == 1 and self.inner_effect_round == 0

    @property
    def is_splittable(self) -> bool:
        """False if a loop with effects could be needed in two nodes, or if two nodes would store to one output."""
        inner_outputs, outer_outputs = (
            {get_int(op.output) for op in ops if isinstance(op, fused.StoreOp)}
            for ops in (self.inner_effects, self.outer_effects)
        )
        are_commutative = all(op.scalar_combiner.is_commutative for ops in self.ops_by_round for op in ops)
        return (
            bool(self.ops_by_round)
            and are_commutative
            and inner_outputs.isdisjoint(outer_outputs)
            and not any(op.regions for op in self.inner_effects + self.outer_effects)
        )


class ReductionSplitter:
    def __init__(self, node: FusedOp, split: ReductionSplit, is_matmul: bool, order: Sequence[SSAValue]) -> None:
        """`order` lists the parallel axes in the memory order of the partial results."""
        self.node = node
        self.split = split
        self.is_matmul = is_matmul
        self.parallel_extents = list(map(extent_of, node.parallel_axes))
        self.reduction_extents = list(map(extent_of, node.reduction_axes))
        self.split_extents = [
            *self.reduction_extents[: split.axis],
            ceil_divide(self.reduction_extents[split.axis], split.chunk_length),
        ]
        self.split_count = prod(self.split_extents)
        self.axis_order = [node.parallel_axes.index(axis) for axis in order]
        stored = map(extent_of, order)
        self.partials_shape = (self.split_count, *stored) if split.is_split_major else (*stored, self.split_count)
        self.combined_tensors: dict[Operation, list[SSAValue]] = {}
        self.results: dict[int, SSAValue] = dict(node.inits_by_output)
        """The replacement for each output of the old node."""

    def get_partial_indices(self, parallel: Sequence[Index], split_index: Index) -> tuple[Index, ...]:
        ordered = (parallel[axis_index] for axis_index in self.axis_order)
        return (split_index, *ordered) if self.split.is_split_major else (*ordered, split_index)

    def replace_node(self, rounds: ReductionRounds) -> None:
        """Replace `node` by the phases of `rounds`."""
        last_round = len(rounds.ops_by_round) - 1
        for index, ops in enumerate(rounds.ops_by_round):
            partials = self._emit_partial_reductions(
                ops, rounds.inner_effects if index == rounds.inner_effect_round else ()
            )
            is_needed_later = index < last_round or rounds.inner_effect_round > last_round
            self._combine_partials(partials, rounds.outer_effects if index == last_round else (), is_needed_later)
        if rounds.inner_effect_round > last_round:
            has_scan = any(isinstance(op, PrefixOp) for ops in rounds.ops_by_round for op in ops)
            phase = self._create_split_phase() if has_scan else self._create_map_phase()
            phase.emit_effects(rounds.inner_effects)
            phase.insert_node()
        for index, result in enumerate(self.node.results):
            result.replace_all_uses_with(self.results[index])
        erase_op(self.node)

    def _create_map_phase(self) -> SplitPhaseCloner:
        builder = FoldingBuilder(self.node.location)
        return SplitPhaseCloner(
            self, builder, builder.add_parallel_axes(self.parallel_extents + self.reduction_extents)
        )

    def _create_split_phase(self) -> SplitPhaseCloner:
        builder = FoldingBuilder(self.node.location)
        split = self.split
        if split.is_split_major:
            split_indices = builder.add_parallel_axes(self.split_extents)
            parallel = builder.add_parallel_axes(self.parallel_extents)
        else:
            parallel = builder.add_parallel_axes(self.parallel_extents)
            split_indices = builder.add_parallel_axes(self.split_extents)
        step, *inner = builder.add_reduction_axes([split.chunk_length, *self.reduction_extents[split.axis + 1 :]])
        index = split_indices[-1] * split.chunk_length + step
        guards = Access.of((), [less_than(index, self.reduction_extents[split.axis])]).guards
        phase = SplitPhaseCloner(self, builder, [*parallel, *split_indices[:-1], index, *inner], guards)
        phase.split_index = linearize(split_indices, self.split_extents)
        return phase

    def _emit_partial_reductions(
        self, ops: Sequence[ReductionAxesOp], effects: Sequence[Operation]
    ) -> dict[ReductionAxesOp, list[SSAValue]]:
        phase = self._create_split_phase()
        assert phase.split_index is not None
        phase.emit_effects(effects)
        point = self.get_partial_indices(phase.parallel_indices, phase.split_index)
        output_indices: dict[ReductionAxesOp, list[int]] = {}
        for op in ops:
            partials = phase.builder.emit_accumulate(op.combiner.data, *phase.emit_masked_terms(op))
            output_indices[op] = phase.store_intermediates(partials, self.partials_shape, point)
        results = phase.insert_node()
        return {op: [results[output_index] for output_index in indices] for op, indices in output_indices.items()}

    def _combine_partials(
        self, partials: dict[ReductionAxesOp, list[SSAValue]], effects: Sequence[Operation], is_needed_later: bool
    ) -> None:
        builder = FoldingBuilder(self.node.location)
        phase = SplitPhaseCloner(self, builder, builder.add_parallel_axes(self.parallel_extents))
        is_serial = self.split_count <= costs.MAX_SERIAL_REDUCTION_LENGTH and not any(
            isinstance(op, PrefixOp) for op in partials
        )
        split_indices = () if is_serial else builder.add_reduction_axes([self.split_count])

        def make_partial_loader(op: ReductionAxesOp) -> Callable[[Index], list[Scalar]]:
            return lambda split_index: [
                builder.emit_load(tensor, self.get_partial_indices(phase.parallel_indices, split_index))
                for tensor in partials[op]
            ]

        output_indices: dict[Operation, list[int]] = {}
        for op in partials:
            combiner = op.combiner.data
            if isinstance(op, PrefixOp):
                point = self.get_partial_indices(phase.parallel_indices, *split_indices)
                carries = builder.emit_prefix(combiner, *make_partial_loader(op)(*split_indices))
                output_indices[op] = phase.store_intermediates(carries, self.partials_shape, point)
                continue
            if is_serial:
                dtypes = list(map(dtype_of, op.state))
                combined = builder.reduce_serially(combiner, [self.split_count], dtypes, make_partial_loader(op))
            else:
                combined = builder.emit_accumulate(combiner, *make_partial_loader(op)(*split_indices))
            phase.value_map.update(zip(op.results, combined, strict=True))
            output_indices[op] = (
                phase.store_intermediates(combined, self.parallel_extents, phase.parallel_indices)
                if is_needed_later
                else []
            )
        phase.emit_effects(effects)
        results = phase.insert_node()
        self.combined_tensors.update(
            {op: [results[output_index] for output_index in indices] for op, indices in output_indices.items()}
        )
