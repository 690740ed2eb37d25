"""The first stage of fusion: groups of connected elementwise ops, and the node for each."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import Shape, dtype_of, kind, shape_of
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import ElementwiseOp, FusedOp
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.emitter import load_broadcast
from gaia.passes.fusion import costs
from gaia.passes.fusion.folding_builder import FoldingBuilder
from gaia.passes.fusion.graph import FusionGraph, replace_ops

_BOUNDARY_CONTEXT_OPS = 8
"""How many ops before a boundary are hashed, so that all iterations of an unrolled loop are split alike."""

_COMPLEX_OP_COUNT = 6
"""The real ops that one complex op counts as."""


def fuse_block(block: Block) -> dict[FusedOp, Sequence[ElementwiseOp]]:
    """Replace the elementwise ops of `block` by fused nodes. Returns the ops that each node replaces."""
    shapes = {op: shape_of(op.result) for op in block.ops if isinstance(op, ElementwiseOp)}
    # An op with an empty result gets no node.
    fusible: dict[Operation | Block, Shape] = {op: shape for op, shape in shapes.items() if 0 not in shape}
    if not fusible:
        return {}
    positions = {op: position for position, op in enumerate(block.ops)}
    ops: list[Operation] = []
    results: list[tuple[SSAValue, SSAValue]] = []
    nodes: dict[FusedOp, Sequence[ElementwiseOp]] = {}
    for group in _group_connected_ops(block, fusible).iter_topological():
        if group.ops[0] not in fusible:
            ops += group.ops
            continue
        connected = [op for op in sorted(group.ops, key=positions.__getitem__) if isinstance(op, ElementwiseOp)]
        for partition in _partition_group(connected):
            members = set[Operation](partition)
            outputs = [op.result for op in partition if _is_used_outside(op, members)]
            node = _build_node(partition, outputs)
            results += zip(outputs, node.results, strict=True)
            nodes[node] = partition
            ops.append(node)
    replace_ops(block, ops, results)
    return nodes


def _group_connected_ops(block: Block, fusible: dict[Operation | Block, Shape]) -> FusionGraph:
    graph = FusionGraph()
    for op in block.ops:
        group = graph.add_op(op, get_used_values(op))
        owners = [
            operand.owner for operand in op.operands if op in fusible and fusible.get(operand.owner) == fusible[op]
        ]
        for owner in sorted(owners, key=lambda owner: -graph.group_by_op[owner].level):
            producer = graph.group_by_op[owner]
            if producer is not group and not graph.would_create_cycle(producer, group):
                group = graph.merge_groups(producer, group)
    return graph


def _is_used_outside(op: ElementwiseOp, members: set[Operation]) -> bool:
    """An unused result counts too: dead code elimination is another pass's job."""
    return op.result.first_use is None or any(use.operation not in members for use in op.result.uses)


def _partition_group(ops: Sequence[ElementwiseOp]) -> Iterator[Sequence[ElementwiseOp]]:
    """Split a group into consecutive partitions that fit a kernel, at positions where few values are live."""
    if len(ops) == 1:
        yield ops
        return
    positions: dict[Operation, int] = {op: position for position, op in enumerate(ops)}
    last_use = [max((positions.get(use.operation, len(ops)) for use in op.result.uses), default=len(ops)) for op in ops]
    live_deltas = [0] * (len(ops) + 2)
    for position, last in enumerate(last_use):
        live_deltas[position + 1] += 1
        live_deltas[last + 1] -= 1
    live_counts = list(accumulate(live_deltas))

    def score_boundary(boundary: int) -> tuple[int, int, int]:
        context = " ".join(op.label for op in ops[max(boundary - _BOUNDARY_CONTEXT_OPS, 0) : boundary])
        return live_counts[boundary], zlib.crc32(context.encode()), -boundary

    start = 0
    while start < len(ops):
        stop = _find_partition_end(ops, start, positions, last_use)
        if stop < len(ops):
            stop = min(range((start + stop) // 2 + 1, stop + 1), key=score_boundary)
        yield ops[start:stop]
        start = stop


def _find_partition_end(
    ops: Sequence[ElementwiseOp], start: int, positions: dict[Operation, int], last_use: list[int]
) -> int:
    """Return the end of the longest partition from `start` that fits a kernel, as do all shorter ones."""
    inputs: set[SSAValue] = set()
    outputs: set[SSAValue] = set()
    op_count = 0
    for position in range(start, len(ops)):
        op = ops[position]
        for operand in op.operands:
            definition = positions.get(operand.owner, -1) if isinstance(operand.owner, Operation) else -1
            if definition < start:
                inputs.add(operand)
            elif last_use[definition] == position:
                outputs.discard(operand)
        outputs.add(op.result)
        op_count += _COMPLEX_OP_COUNT if kind(dtype_of(op.operands[-1])) == "c" else 1 + (op.alpha is not None)
        parameter_count = len(inputs) + len(outputs)
        if op_count + parameter_count > costs.MAX_BODY_OPS or parameter_count > costs.get_parameter_limit():
            return position
    return len(ops)


def _build_node(ops: Sequence[ElementwiseOp], outputs: Sequence[SSAValue]) -> FusedOp:
    shape = shape_of(ops[0].result)
    builder = FoldingBuilder()
    point = builder.add_parallel_axes(shape)
    members = set[Operation](ops)
    values: dict[SSAValue, Scalar] = {}
    for op in ops:
        builder.location = op.location
        for operand in op.operands:
            if operand not in values:
                values[operand] = load_broadcast(builder, operand, point)
        values[op.result] = op.emit_element([values[operand] for operand in op.operands])
        if op.result in outputs and any(use.operation in members for use in op.result.uses):
            # Its users in this node must see the same bits as those outside.
            values[op.result] = builder.round_to_storage(values[op.result], dtype_of(op.result))
    for output in outputs:
        builder.emit_store(builder.add_output(shape, dtype_of(output)), point, values[output])
    return builder.build_node([op.label for op in ops])
