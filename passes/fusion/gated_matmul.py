"""Splits a matmul whose halves are sliced apart and then combined, as in a gated MLP, into two matmuls.

The planner merges those with the op that combines them, so that the full result is never stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import dtype_of, kind, shape_of, size_of
from gaia.dialects.index import Index, extent_of
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.opnode.fused import FusedOp
from gaia.passes.fusion.folding_builder import FoldingBuilder
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.node_emitter import build_merged_node

_MAX_MAP_CHAIN_LENGTH = 4
"""The most maps between one half and the op that combines it with the other."""


def split_gated_matmuls(block: Block) -> None:
    for matmul in [op for op in block.ops if isinstance(op, FusedOp) and op.reduction_axes and len(op.results) == 1]:
        views = list[FusedOp]()
        tensor = matmul.results[0]
        while len(consumers := _get_view_consumers(tensor)) == 1:
            views = [*views, *consumers]
            tensor = consumers[0].results[0]
        are_halves = len(consumers) == 2 and all(
            2 * size_of(consumer.results[0]) == size_of(tensor) for consumer in consumers
        )
        if not are_halves or matmul.inits or kind(dtype_of(tensor)) == "c" or not FusionMember(matmul).is_matmul:
            continue
        if set(_collect_map_chain(consumers[0])).isdisjoint(_collect_map_chain(consumers[1])):
            continue
        halves = [_build_sliced_matmul([matmul, *views, consumer]) for consumer in consumers]
        if None in halves:
            for half in filter(None, halves):
                half.erase()
            continue
        for consumer, half in zip(consumers, filter(None, halves), strict=True):
            block.insert_op_before(half, matmul)
            consumer.results[0].replace_all_uses_with(half.results[0])
        for node in reversed([matmul, *views, *consumers]):
            erase_op(node)


def _get_consumers(tensor: SSAValue) -> list[Operation | None]:
    return [use.operation.parent_op() if isinstance(use.operation, fused.LoadOp) else None for use in tensor.uses]


def _get_view_consumers(tensor: SSAValue) -> list[FusedOp]:
    """Return the consumers of `tensor` if all of them only move its elements; otherwise none."""
    nodes = [
        node for node in _get_consumers(tensor) if isinstance(node, FusedOp) and node.parent is tensor.owner.parent
    ]
    views = [node for node in nodes if len(node.body.block.ops) == 2 and not (node.inits or node.reduction_axes)]
    same_dtype_views = [node for node in views if dtype_of(node.results[0]) == dtype_of(tensor)]
    return same_dtype_views if len(same_dtype_views) == len(_get_consumers(tensor)) else []


def _collect_map_chain(node: FusedOp) -> list[FusedOp]:
    chain = [node]
    for _ in range(_MAX_MAP_CHAIN_LENGTH):
        consumers = [consumer for result in chain[-1].results for consumer in _get_consumers(result)]
        if len(set(consumers)) != 1 or not isinstance(consumers[0], FusedOp) or consumers[0].reduction_axes:
            break
        chain.append(consumers[0])
    return chain


def _build_sliced_matmul(chain: Sequence[FusedOp]) -> FusedOp | None:
    """Return the matmul `chain[0]`, restricted to the points that the views after it select.

    Returns None if an operand would no longer be contiguous.
    """
    matmul = chain[0]
    result = chain[-1].results[0]
    builder = FoldingBuilder(chain[0].location)
    output_indices = indices = tuple(builder.add_parallel_axes(shape_of(result)))
    point: dict[SSAValue, Index] = {}
    for node in reversed(chain):
        member = FusionMember(node)
        output = node.results[0]
        if member.checks or not member.is_stored_once(output) or not (inverses := member.invert_stores(output)):
            return None
        point = dict(zip(node.parallel_axes, inverses[0].get_source_point(indices).indices, strict=False))
        if node is not matmul:
            access = BodyCloner(builder, point).map_access(next(iter(node.iter_loads())))
            if access.guards or any(index.depth > 1 for index in access.indices):
                return None
            indices = access.indices
    strided_axes = {
        axis for axis, index in point.items() if index.terms and all(stride != 1 for _, stride in index.terms)
    }
    for load in matmul.iter_loads():
        innermost = load.access.data.indices[-1].variables if load.access.data.indices else ()
        if any(symbol in strided_axes for variable, symbol in load.get_bindings() if variable in innermost):
            return None
    point.update(
        zip(matmul.reduction_axes, builder.add_reduction_axes(map(extent_of, matmul.reduction_axes)), strict=True)
    )
    (store,) = matmul.iter_stores()
    builder.emit_store(
        builder.add_output(shape_of(result), dtype_of(result)),
        output_indices,
        BodyCloner(builder, point).get_scalar(store.value),
    )
    return build_merged_node(builder, chain)
