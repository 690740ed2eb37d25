"""Moves one axis of a tensor last. In NHWC layout, each filter tap of a convolution is a plain matmul."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import prod

from xdsl.ir import OpResult, SSAValue
from xdsl.rewriter import Rewriter

from gaia.dialects.elements import dtype_of, shape_of, tensor_type
from gaia.dialects.index import Access, delinearize, less_than, linearize
from gaia.dialects.operation import as_attribute, get_int
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import insert_node
from gaia.passes.fusion.packed_operand import align_row_length

Permutation = tuple[int, ...]


def get_permuted_shape(tensor: SSAValue, order: Permutation) -> list[int]:
    *outer, last = (shape_of(tensor)[axis] for axis in order)
    return [*outer, align_row_length(last, dtype_of(tensor))]


def permute_access(access: Access, order: Permutation) -> Access:
    return Access(tuple(access.indices[axis] for axis in order), access.guards)


def _collect_accesses(tensor: SSAValue) -> Sequence[fused.LoadOp | fused.StoreOp] | None:
    """Return all loads and stores of `tensor`, if one node computes all of it and only nodes use it."""
    node = tensor.owner
    if not (isinstance(tensor, OpResult) and isinstance(node, fused.FusedOp)) or tensor.index in node.inits_by_output:
        return None
    loads = [use.operation for use in tensor.uses if isinstance(use.operation, fused.LoadOp)]
    stores = [store for store in node.iter_stores() if get_int(store.output) == tensor.index]
    return [*loads, *stores] if len(loads) == tensor.uses.get_length() else None


def can_permute_in_place(tensor: SSAValue, order: Permutation) -> bool:
    """Whether the producer of `tensor` can store it in `order`, without adding a division to any address."""
    shape = get_permuted_shape(tensor, order)
    ops = _collect_accesses(tensor)
    if ops is None or prod(shape) != prod(shape_of(tensor)):
        return False
    return all(
        linearize(permute_access(op.access.data, order).indices, shape).depth
        <= linearize(op.access.data.indices, shape_of(tensor)).depth
        for op in ops
    )


def permute_in_place(tensor: SSAValue, order: Permutation) -> None:
    for op in _collect_accesses(tensor) or ():
        op.properties["access"] = as_attribute(permute_access(op.access.data, order))
    Rewriter.replace_value_with_new_type(tensor, tensor_type(get_permuted_shape(tensor, order), dtype_of(tensor)))


def emit_permuted_copy(tensor: SSAValue, order: Permutation, before: fused.FusedOp) -> SSAValue:
    """Insert a node that copies `tensor` in `order`. Axes that stay adjacent are collapsed, for a plain transpose."""
    builder = NodeBuilder(before.location)
    shape = get_permuted_shape(tensor, order)
    runs = [[shape[i] for i, _ in run] for _, run in groupby(enumerate(order), key=lambda pair: pair[1] - pair[0])]
    point = [
        index
        for run, axis in zip(runs, builder.add_parallel_axes(map(prod, runs)), strict=True)
        for index in delinearize(axis, run)
    ]
    source_point = [point[order.index(axis)] for axis in range(len(order))]
    value = builder.emit_load(tensor, source_point, [less_than(point[-1], shape_of(tensor)[order[-1]])])
    builder.emit_store(builder.add_output(shape, dtype_of(tensor)), point, value)
    return insert_node(builder, before, ["pack"]).results[0]
