"""Rewrites of single nodes that give the planner more to choose from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import dtype_of, kind, shape_of, size_of
from gaia.dialects.index import Access, as_index, extent_of
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.opnode.fused import FusedOp
from gaia.passes.fusion import costs
from gaia.passes.fusion.folding_builder import FoldingBuilder, is_exactly_representable
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.node_emitter import build_merged_node

_MAX_PEELED_OPS = 8

_SELECT_INSTRUCTIONS = 8
"""The cost of a guard, a load and a select."""


def convert_updates_to_selects(block: Block) -> None:
    """Turn each update of the small result of a map into a select, so that it needs no launch of its own."""
    for node in [op for op in block.ops if isinstance(op, FusedOp) and op.operands and len(op.results) == 1]:
        (base,) = node.inits
        (output,) = node.results
        producer = base.owner
        is_map = isinstance(producer, FusedOp) and not (producer.reduction_axes or producer.operands)
        is_profitable = size_of(base) * _SELECT_INSTRUCTIONS <= costs.LAUNCH_INSTRUCTIONS
        if is_map and producer.parent is block and base.has_one_use() and is_profitable and not node.reduction_axes:
            member = FusionMember(node)
            if not member.checks and not member.reduction_ops and member.invert_stores(output):
                select_node = _build_select_node(member, base, output)
                block.insert_op_before(select_node, node)
                output.replace_all_uses_with(select_node.results[0])
                erase_op(node)


def _build_select_node(member: FusionMember, base: SSAValue, output: SSAValue) -> FusedOp:
    builder = FoldingBuilder(member.node.location)
    point = builder.add_parallel_axes(shape_of(output))
    output_index = builder.add_output(shape_of(output), dtype_of(output))
    for indices in [(*point, as_index(part)) for part in (0, 1)] if kind(dtype_of(output)) == "c" else [point]:
        value = builder.emit_real_load(base, Access(indices))
        for inverse in member.invert_stores(output) or ():
            if not (source_point := inverse.get_source_point(indices)).is_unreachable:
                cloner = BodyCloner(
                    builder, dict(zip(member.arguments, source_point.indices, strict=True)), source_point.guards
                )
                value = builder.emit_predicate(source_point.guards).select(
                    cloner.get_scalar(inverse.store.value), value
                )
        builder.emit_real_store(output_index, Access(indices), value)
    return build_merged_node(builder, [member.node])


def peel_outputs(block: Block) -> None:
    """Move each output of a map that is a few ops away from its other outputs into a node of its own.

    `fuse-elementwise` puts `h` and `h * h` in one node. Apart, `h * h` can be recomputed in its consumer, so that only
    `h` is stored. Where that is not profitable, the two are merged again. The old outputs stay, without uses.
    """
    for node in [op for op in block.ops if isinstance(op, FusedOp) and len(op.results) > 1 and not op.reduction_axes]:
        member = FusionMember(node)
        stores = [
            output_stores[0]
            for output, output_stores in member.stores.items()
            if len(output_stores) == 1 and member.is_stored_once(output)
        ]
        # Of several outputs of one value, the narrowest comes last and is kept.
        stores.sort(key=lambda store: -dtype_of(store.destination).itemsize)
        store_by_value = {
            store.value: store for store in stores if is_exactly_representable(store.value, dtype_of(store.destination))
        }
        # In reverse order, each new node is inserted before those that load its result.
        for store in sorted(stores, key=lambda store: -member.slice_masks.get(cast(Operation, store.value.owner), 0)):
            output = store.destination
            if output.first_use is not None and all(isinstance(use.operation, fused.LoadOp) for use in output.uses):
                _peel_output(block, member, store, store_by_value)


def _peel_output(
    block: Block, member: FusionMember, store: fused.StoreOp, store_by_value: Mapping[SSAValue, fused.StoreOp]
) -> None:
    ops: set[Operation] = set()
    sources: dict[fused.StoreOp, None] = {}
    worklist = [store.value]
    while worklist and len(ops) <= _MAX_PEELED_OPS:
        value = worklist.pop()
        if store_by_value.get(value, store) is not store:
            sources[store_by_value[value]] = None
        elif isinstance(value.owner, fused.ApplyOp) and value.owner not in ops:
            ops.add(value.owner)
            worklist += value.owner.operands
        elif not isinstance(value.owner, fused.ApplyOp | fused.LiteralOp | fused.LoadOp):
            return
    if worklist or not sources:
        return
    builder = NodeBuilder(store.location)
    node = member.node
    point = builder.add_parallel_axes(map(extent_of, member.arguments))
    cloner = BodyCloner(builder, dict(zip(member.arguments, point, strict=True)))
    for source in sources:
        cloner.value_map[source.value] = builder.emit_real_load(source.destination, cloner.map_access(source))
    output = store.destination
    stored = cloner.get_scalar(store.value)
    builder.emit_real_store(builder.add_output(shape_of(output), dtype_of(output)), cloner.map_access(store), stored)
    peeled = builder.build_node()
    block.insert_op_after(peeled, node)
    output.replace_all_uses_with(peeled.results[0])
