"""The dependence graph of one block, whose ops are merged into groups without creating a cycle."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import is_side_effect_free

from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.program import get_host_functions

_MAX_CYCLE_SEARCH_STEPS = 256
"""A longer search counts as finding a cycle, which keeps fusion linear in time."""

_MAX_RELEVELED_PRODUCERS = 8


@dataclass(eq=False)
class FusionGroup:
    """Ops that run as one kernel. The dicts are ordered sets."""

    ops: list[Operation]
    position: int
    """The position of its last op in the block."""
    level: int = 0
    """Higher than that of every producer."""
    producers: dict[FusionGroup, None] = field(default_factory=dict)
    consumers: dict[FusionGroup, None] = field(default_factory=dict)


class FusionGraph:
    def __init__(self) -> None:
        self.group_by_op: dict[Operation | Block, FusionGroup] = {}
        self._last_effect: list[Operation] = []

    def add_op(self, op: Operation, operands: Iterable[SSAValue]) -> FusionGroup:
        """Return a new group that holds only `op`. Ops must be added in block order."""
        owners = [operand.owner for operand in operands]
        if not is_side_effect_free(op):
            owners += self._last_effect
            self._last_effect = [op]
        group = FusionGroup([op], len(self.group_by_op))
        for producer in filter(None, map(self.group_by_op.get, owners)):
            group.producers[producer] = producer.consumers[group] = None
            group.level = max(group.level, producer.level + 1)
        self.group_by_op[op] = group
        return group

    def would_create_cycle(self, first: FusionGroup, second: FusionGroup) -> bool:
        """Whether a third group lies on a path between the two."""
        low, high = sorted((first, second), key=lambda group: group.level)
        if high.level - low.level < 2:
            return False
        forward = len(low.consumers) <= len(high.producers)
        start, goal = (low, high) if forward else (high, low)
        worklist = [start]
        visited = {start}
        step_count = 0
        while worklist:
            group = worklist.pop()
            for neighbor in group.consumers if forward else group.producers:
                step_count += 1
                if (neighbor is goal and group is not start) or step_count > _MAX_CYCLE_SEARCH_STEPS:
                    return True
                if low.level < neighbor.level < high.level and neighbor not in visited:
                    visited.add(neighbor)
                    worklist.append(neighbor)
        return False

    def merge_groups(self, first: FusionGroup, second: FusionGroup) -> FusionGroup:
        """Return the one of `first` and `second` that now holds the ops of both."""
        low, high = sorted((first, second), key=lambda group: group.level)
        level = high.level
        if len(high.producers) <= _MAX_RELEVELED_PRODUCERS:
            level = max([low.level, *(producer.level + 1 for producer in high.producers if producer is not low)])
        displaced = [consumer for consumer in low.consumers if consumer is not high] if level > low.level else []
        absorbed, kept = sorted((first, second), key=lambda group: len(group.ops))
        for producer in absorbed.producers:
            del producer.consumers[absorbed]
            if producer is not kept:
                kept.producers[producer] = producer.consumers[kept] = None
        for consumer in absorbed.consumers:
            del consumer.producers[absorbed]
            if consumer is not kept:
                kept.consumers[consumer] = consumer.producers[kept] = None
        kept.ops += absorbed.ops
        kept.level = level
        kept.position = max(kept.position, absorbed.position)
        self.group_by_op.update(dict.fromkeys(absorbed.ops, kept))
        _propagate_levels(displaced, level)
        return kept

    def iter_topological(self) -> Iterator[FusionGroup]:
        """Yield each group after its producers, and otherwise in block order.

        A group moves up to its first consumer. Otherwise that one would wait while others extended the live tensors.
        """
        pending_counts = {group: len(group.producers) for group in self.group_by_op.values()}
        deadlines: dict[FusionGroup, int] = {}
        for group in sorted(pending_counts, key=lambda group: -group.level):
            deadlines[group] = min([group.position, *(deadlines[consumer] for consumer in group.consumers)])
        ready = [(deadlines[group], group.position, group) for group, count in pending_counts.items() if not count]
        heapq.heapify(ready)
        while ready:
            *_, group = heapq.heappop(ready)
            yield group
            for consumer in group.consumers:
                pending_counts[consumer] -= 1
                if not pending_counts[consumer]:
                    heapq.heappush(ready, (deadlines[consumer], consumer.position, consumer))


def _propagate_levels(groups: Sequence[FusionGroup], level: int) -> None:
    worklist = [(group, level) for group in groups]
    while worklist:
        group, producer_level = worklist.pop()
        if group.level <= producer_level:
            group.level = producer_level + 1
            worklist += [(consumer, group.level) for consumer in group.consumers]


def get_host_blocks(module: ModuleOp) -> list[Block]:
    """The blocks of the host functions and of their control flow, outermost first."""
    blocks = [block for function in get_host_functions(module) for block in function.body.blocks]
    for block in blocks:
        nested = (op for op in block.ops if op.regions and not isinstance(op, FusedOp))
        blocks += [inner for op in nested for region in op.regions for inner in region.blocks]
    return blocks


def get_op_position(op: Operation | None, positions: Mapping[Operation, int]) -> int:
    """Return the entry in `positions` of `op` or of its nearest ancestor that has one; otherwise -1."""
    while op is not None and op not in positions:
        op = op.parent_op()
    return -1 if op is None else positions[op]


def replace_ops(block: Block, ops: Sequence[Operation], results: Iterable[tuple[SSAValue, SSAValue]]) -> None:
    """Make `ops` the contents of `block`. Each pair of `results` is an old value and its replacement."""
    kept = set(ops)
    for op in list(block.ops):
        block.detach_op(op)
        if op not in kept:
            op.drop_all_references()
    block.add_ops(ops)
    for old, new in results:
        old.replace_all_uses_with(new)
