"""Partitions a long node with shifts into kernels, each of as many steps as are profitable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.index import extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.rounding import ceil_divide
from gaia.passes.analysis.schedule_queries import ScheduleQueries
from gaia.passes.analysis.stencil_dataflow import StencilDataflow
from gaia.passes.fusion import costs

MAX_LEVELS_PER_KERNEL = 32

_REPEAT_TOLERANCE = 1.05
"""A partition of as many levels as the previous one is accepted if it is at most this factor slower."""


@dataclass(frozen=True)
class StencilPartition:
    """Consecutive levels that run as one kernel."""

    levels: range
    stores: list[fused.StoreOp]
    live_outs: list[SSAValue]
    """The values that later kernels need."""
    dataflow: StencilDataflow
    estimated_time: float
    """Infinite if no kernel can hold it."""


class StencilPartitioner:
    """A value's level is the most shifts on any path from it to a store, so the last step has level 0.

    Only arithmetic on loaded fields belongs to a level. All else is rematerialized in each kernel that uses it.
    """

    def __init__(self, node: FusedOp, queries: ScheduleQueries) -> None:
        self.node = node
        self.queries = queries
        self.axes_by_value = node.compute_axis_dependences()
        self.op_positions = {op: position for position, op in enumerate(node.body.block.ops)}
        self.level_by_value: dict[SSAValue, int] = {op.value: 0 for op in node.iter_stores()}
        fields: set[SSAValue] = set()
        for op in self.op_positions:
            is_field = isinstance(op, fused.LoadOp) and len(self.axes_by_value[op.result]) == len(node.parallel_axes)
            fields.update(op.results if is_field or not fields.isdisjoint(op.operands) else ())
        for op in reversed(self.op_positions):
            if isinstance(op, fused.ApplyOp | fused.ShiftOp):
                level = self.level_by_value[op.result] + (isinstance(op, fused.ShiftOp) and op.result in fields)
                self.level_by_value.update(
                    {operand: max(self.level_by_value.get(operand, 0), level) for operand in op.operands}
                )
        self.level_count = max((self.level_by_value[value] for value in fields), default=0)
        self.computed_levels = {
            value: min(self.level_by_value[value], self.level_count - 1)
            for value in fields
            if isinstance(value.owner, fused.ApplyOp)
        }
        self.stores_by_level: dict[int, list[fused.StoreOp]] = defaultdict(list)
        for _, group in groupby(node.iter_stores(), key=lambda op: op.output):
            stores = list(group)
            self.stores_by_level[min(self.computed_levels.get(op.value, 0) for op in stores)] += stores

    def make_partition(self, levels: range, live_values: Sequence[SSAValue]) -> StencilPartition:
        """Return the partition of `levels`. `live_values` are those that the later kernels load."""
        stores = [op for level in levels for op in self.stores_by_level.get(level, ())]
        live_outs = [value for value in live_values if self.computed_levels[value] in levels]
        results = [*(op.value for op in stores), *live_outs]
        ops = set[Operation]()
        worklist = list(results)
        while worklist:
            op = (value := worklist.pop()).owner
            if isinstance(op, Operation) and op not in ops and self.computed_levels.get(value, levels.start) in levels:
                ops.add(op)
                worklist += op.operands if isinstance(op, fused.ApplyOp | fused.ShiftOp) else ()
        ordered_ops = sorted(ops, key=self.op_positions.__getitem__)
        dataflow = StencilDataflow(self.node.parallel_axes, self.axes_by_value, ordered_ops, results)
        sources = {op.source for op in ops if isinstance(op, fused.LoadOp)}
        fits_parameters = (
            0
            < len(results)
            <= costs.get_parameter_limit(self.queries.target) - len(sources) - len(dataflow.loaded_values)
        )
        time = self.queries.estimate_stencil_time(dataflow) if fits_parameters else inf
        return StencilPartition(levels, stores, live_outs, dataflow, time)

    def choose_partitions(self) -> list[StencilPartition] | None:
        """Return the partitions in execution order, or None unless some kernel would hold several steps."""
        partitions: list[StencilPartition] = []
        live_values: list[SSAValue] = []
        while (next_level := partitions[-1].levels.stop if partitions else 0) < self.level_count:
            partition = self._try_repeat_partition(partitions[-1], live_values) if partitions else None
            if (partition := partition or self.find_best_partition(next_level, live_values)) is None:
                return None
            partitions.append(partition)
            loaded = (value for value in partition.dataflow.loaded_values if value in self.computed_levels)
            live_values = [
                value for value in dict.fromkeys([*live_values, *loaded]) if value not in partition.live_outs
            ]
        return partitions[::-1] if len(partitions) < self.level_count else None

    def _try_repeat_partition(
        self, previous: StencilPartition, live_values: Sequence[SSAValue]
    ) -> StencilPartition | None:
        """Return the next partition of the same length, if it is as fast. Repeated steps then need no search."""
        levels = range(previous.levels.stop, previous.levels.stop + len(previous.levels))
        partition = (
            self.make_partition(levels, live_values) if len(levels) > 1 and levels.stop <= self.level_count else None
        )
        return (
            partition if partition and partition.estimated_time <= _REPEAT_TOLERANCE * previous.estimated_time else None
        )

    def find_best_partition(self, first_level: int, live_values: Sequence[SSAValue]) -> StencilPartition | None:
        """Return the partition from `first_level` that is fastest if all remaining levels were partitioned alike."""
        remaining_levels = self.level_count - first_level
        candidates = list[StencilPartition]()
        for level_count in range(1, min(remaining_levels, MAX_LEVELS_PER_KERNEL) + 1):
            if (
                partition := self.make_partition(range(first_level, first_level + level_count), live_values)
            ).estimated_time == inf:
                break
            candidates.append(partition)
        return min(
            candidates,
            key=lambda candidate: candidate.estimated_time * ceil_divide(remaining_levels, len(candidate.levels)),
            default=None,
        )

    def build_nodes(self, partitions: Sequence[StencilPartition]) -> tuple[list[FusedOp], list[SSAValue]]:
        """Return a node for each partition, and the values that replace the results of `node`."""
        node = self.node
        shape = list(map(extent_of, self.node.parallel_axes))
        nodes = []
        stored = dict[SSAValue, SSAValue]()
        results = dict[SSAValue, SSAValue]()
        names = list(dict.fromkeys(node.member_names))
        for partition in partitions:
            builder = NodeBuilder(node.location)
            point = builder.add_parallel_axes(shape)
            cloner = BodyCloner(builder, dict(zip(node.parallel_axes, point, strict=True)))
            cloner.value_map.update(
                {
                    value: builder.emit_load(stored[value], point)
                    for value in partition.dataflow.loaded_values
                    if value in stored
                }
            )
            for op in partition.dataflow.ops:
                cloner.get_scalar(op.results[0])
            outputs = list(dict.fromkeys(op.destination for op in partition.stores))
            output_indices = {output: builder.add_output(shape_of(output), dtype_of(output)) for output in outputs}
            for op in partition.stores:
                builder.emit_real_store(
                    output_indices[op.destination], cloner.map_access(op), cloner.get_scalar(op.value)
                )
            for value in partition.live_outs:
                builder.emit_store(builder.add_output(shape, dtype_of(value)), point, cloner.get_scalar(value))
            nodes.append(builder.build_node(names))
            results.update(zip(outputs, nodes[-1].results, strict=False))
            stored.update(zip(partition.live_outs, nodes[-1].results[len(outputs) :], strict=True))
        return nodes, [results[result] for result in node.results]
