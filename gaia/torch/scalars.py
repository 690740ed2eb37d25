"""Python floats in a graph. Dynamo passes them as f64 tensors of rank 0, which must not reach an f32 kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import Node

from gaia.torch import nodes
from gaia.torch.rng import is_seeded

_NARROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)


def _is_f64(node: Node) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in nodes.list_tensors(node))


def _find_host_scalars(graph: Any) -> list[Node]:
    """The host tensors of rank 0 that depend on no other kind of tensor, in the order of `graph`."""
    scalars: dict[Node, None] = {}
    for node in graph.nodes:
        example = nodes.get_example(node)
        if not isinstance(example, torch.Tensor) or not example.is_cpu or example.ndim:
            continue
        is_pure = nodes.is_aten(node.target) and not node.target._schema.is_mutable and not is_seeded(node.target)
        reads_scalars = all(operand in scalars or nodes.is_number(operand) for operand in node.all_input_nodes)
        if node.op != "call_function" or (is_pure and reads_scalars):
            scalars[node] = None
    return list(scalars)


def _converts_operands_to_narrow(node: Node) -> bool:
    """Whether `node` computes in f32 or less, although an operand of rank 0 may be f64."""
    if not nodes.is_aten(node.target) or torch.Tag.pointwise not in node.target.tags:
        return False
    operands = [tensor for operand in node.all_input_nodes for tensor in nodes.list_tensors(operand) if tensor.ndim]
    dtypes = {tensor.dtype for tensor in (*operands, *nodes.list_tensors(node))} - {torch.bool}
    return bool(operands and dtypes) and dtypes.issubset(_NARROW_DTYPES)


def _insert_f32_conversion(scalar: Node, users: Sequence[Node]) -> Node:
    with scalar.graph.inserting_before(min(users)):
        conversion = scalar.graph.call_function(torch.ops.aten._to_copy.default, (scalar,), {"dtype": torch.float32})
    conversion.meta["val"] = nodes.get_example(scalar).float()
    for user in users:
        user.replace_input_with(scalar, conversion)
    return conversion


def split_host_scalars(graph: Any) -> set[Node]:
    """Returns the nodes of f64 arithmetic on scalar inputs and constants, which PyTorch is to run on the host.

    Where an f32 op reads such a scalar, a conversion to f32 is inserted, and returned too.
    """
    host_nodes: set[Node] = set()
    for node in reversed(_find_host_scalars(graph)):
        if any(map(_is_f64, (node, *node.all_input_nodes))) or not host_nodes.isdisjoint(node.users):
            host_nodes.add(node)
        if _is_f64(node) and (users := list(filter(_converts_operands_to_narrow, node.users))):
            host_nodes.add(_insert_f32_conversion(node, users))
    return host_nodes
