"""Fuses attention into one node, so that its scores are never stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from gaia.dialects.elements import DType, dtype_of
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.cloning import AxisBindings, BodyCloner, clone_node
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.matmul_problem import infer_half_dtype
from gaia.passes.analysis.schedule_queries import ScheduleAwarePass, ScheduleQueries
from gaia.passes.fusion.attention_chain import AttentionChain
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.fusion.packed_operand import PackedOperand

_MIN_QUERIES = 16
"""Fewer queries leave most of a tile empty, and their scores are small beside the keys."""

_QUERY_TILE_EXTENT = 64

_MAX_KEYS_PER_QUERY = 16

_MAX_SHORT_KEY_COUNT = 1024
"""Up to this many keys, or `_MAX_KEYS_PER_QUERY` for each query, splitting the keys gains little."""

_MIN_BUSY_SM_FRACTION = 0.25
"""With many keys, the query tiles must occupy more than this fraction of the SMs."""


def _is_profitable(attention: AttentionProblem, target: Target) -> bool:
    """A few query tiles against many keys would leave most SMs idle, whereas unfused nodes can split the keys."""
    query_count = extent_of(attention.query_axis)
    key_count = extent_of(attention.key_axis)
    tile_count = count_iterations(attention.batch_axes) * ceil_divide(query_count, _QUERY_TILE_EXTENT)
    is_decode_step = query_count < _MIN_QUERIES and key_count > _MIN_QUERIES
    has_few_keys = key_count <= max(_MAX_KEYS_PER_QUERY * query_count, _MAX_SHORT_KEY_COUNT)
    return not is_decode_step and (has_few_keys or tile_count > _MIN_BUSY_SM_FRACTION * target.compute_unit_count)


def _get_operand_dtypes(attention: AttentionProblem) -> list[DType]:
    """Return the types in which q, k and v are multiplied."""
    half_dtypes = {infer_half_dtype(value) for value in attention.operands[:2]}
    qk_dtype = (half_dtypes.pop() if len(half_dtypes) == 1 else None) or dtype_of(attention.dot)
    return [qk_dtype, qk_dtype, attention.weight_dtype or dtype_of(attention.weighted_sum)]


def _pack_operands(attention: AttentionProblem) -> list[Operation]:
    """Insert nodes that pack the operands that are not aligned views. Returns them, then a node that uses them."""
    node = attention.accesses.node
    accesses = attention.accesses
    packed = {}
    for operand_index, (value, dtype) in enumerate(
        zip(attention.operands, _get_operand_dtypes(attention), strict=True)
    ):
        if not ((view := attention.find_operand_view(operand_index)) and dtype_of(view.tensor) == dtype):
            batch_axes = [axis for axis in attention.batch_axes if axis in accesses.axes_of[value]]
            packed_operand = PackedOperand(node, value, (*batch_axes, *attention.operand_axes[operand_index]))
            packed[value] = packed_operand, packed_operand.emit_pack_node(dtype, lambda _, x: [x])[0]

    def override_values(cloner: BodyCloner, point: AxisBindings) -> None:
        cloner.value_map[attention.dot] = cloner.emit_dot_product(
            attention.head_axis,
            dtype_of(attention.dot),
            lambda inner, index: [
                load_operand(inner, operand_index, {**point, attention.head_axis: index}) for operand_index in (0, 1)
            ],
        )
        cloner.value_map[attention.operands[2]] = load_operand(cloner, 2, point)

    def load_operand(cloner: BodyCloner, operand_index: int, point: AxisBindings) -> Scalar:
        if (value := attention.operands[operand_index]) not in packed:
            return cloner.get_scalar(value)
        return packed[value][0].emit_load(cloner.builder, packed[value][1], point)

    stores = [cast(Operation, tensor.owner) for _, tensor in packed.values()]
    return [*stores, clone_node(node, node.reduction_axes, node.inits_by_output, override_values)] if packed else []


def _try_fuse_attention(node: fused.FusedOp, queries: ScheduleQueries, positions: Mapping[Operation, int]) -> None:
    if not ((chain := AttentionChain.match_from_consumer(node, positions)) and (merged := chain.emit_merged_node())):
        return
    new_ops: list[Operation] = [merged]
    attention = AttentionProblem.match_node(AccessAnalysis(merged))
    if (
        attention
        and _is_profitable(attention, queries.target)
        and attention.weight_dtype in (None, infer_half_dtype(attention.operands[2]))
    ):
        if not queries.target.is_cpu and (packed := _pack_operands(attention)):
            erase_op(merged)
            new_ops = packed
        attention = AttentionProblem.match_node(AccessAnalysis(merged := cast(fused.FusedOp, new_ops[-1])))
        if attention and queries.can_schedule_attention(attention):
            chain.replace_with(merged)
            return
    for op in reversed(new_ops):
        erase_op(op)


@dataclass(frozen=True)
class FuseAttentionPass(ScheduleAwarePass):
    """Merges three `opnode.fused` nodes into one: a matmul, a softmax of its rows, and a matmul with that.

    The new node reduces over the keys, and the first matmul is a loop in it. Operands that are not aligned strided
    views are packed first. Nodes that no attention kernel of the target supports are unchanged.
    """

    name = "fuse-attention"

    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None:
        for block in get_host_blocks(module):
            positions = {op: position for position, op in enumerate(block.ops)}
            for node in positions:
                if isinstance(node, fused.FusedOp) and node.reduction_axes:
                    _try_fuse_attention(node, queries, positions)
