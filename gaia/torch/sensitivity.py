"""Keeps a value's bits equal in the graphs that PyTorch partitions a function into.

A backward graph may recompute `y` and compare it with the saved `y.amax()`. `insert-rounding` sees that comparison only
in the backward program, so the forward program must be told which of its results reach one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.graph import Graph
from torch.fx.node import Node
from torch.utils.checkpoint import CheckpointPolicy
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.operation import as_attribute
from gaia.dialects.program import SENSITIVE_ATTRIBUTE, get_host_function
from gaia.torch.nodes import is_aten, list_tensors

_IS_SENSITIVE = "gaia_is_sensitive"
"""A key of `Node.meta`, which the partitioner copies into both graphs."""

_DISCONTINUOUS_OPS = frozenset({
    "ceil", "floor", "trunc", "round", "floor_divide", "remainder", "fmod", "sign", "copysign", "nextafter",
})  # fmt: skip
"""Those with a float result. Every op from floats to integers or bools is discontinuous too."""

_CONTRACTIONS = frozenset({"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward"})

_REORDERED_OPS = frozenset({"sum", "mean", "prod", "var", "cumsum", "cumprod"})
"""The order of their terms depends on the kernel that they are fused into, so a second program may get other bits."""


def _get_op_name(node: Node) -> str:
    return str(node.target.overloadpacket.__name__) if is_aten(node.target) else ""


def _is_attention(node: Node) -> bool:
    return _get_op_name(node).startswith("_scaled_dot_product")


def _is_discontinuous(node: Node) -> bool:
    if not is_aten(node.target) or _is_attention(node):  # Its integer results are the state of a random generator.
        return False
    is_discrete = any(not (tensor.is_floating_point() or tensor.is_complex()) for tensor in list_tensors(node))
    return is_discrete or _get_op_name(node) in _DISCONTINUOUS_OPS


def mark_sensitive_nodes(graph: Graph) -> None:
    """Mark each float node that reaches a discontinuous op, other than through a contraction."""
    for node in reversed(graph.nodes):
        propagates = node.meta.get(_IS_SENSITIVE) and not (_get_op_name(node) in _CONTRACTIONS or _is_attention(node))
        if propagates or _is_discontinuous(node):
            for operand in node.all_input_nodes:
                if any(tensor.is_floating_point() for tensor in list_tensors(operand)):
                    operand.meta[_IS_SENSITIVE] = True


def add_sensitivity_marks(partition: Callable[..., Any]) -> Callable[..., Any]:
    """The partitioner `partition`, preceded by `mark_sensitive_nodes` on its joint graph.

    It does not recompute marked sums and products, unless the user's activation checkpointing asks for that.
    """

    def mark_and_partition(joint_module: Any, *arguments: Any, **options: Any) -> Any:
        mark_sensitive_nodes(joint_module.graph)
        for node in joint_module.graph.nodes:
            is_forward = node.meta.get("partitioner_tag") != "is_backward"
            if is_forward and node.meta.get(_IS_SENSITIVE) and _get_op_name(node) in _REORDERED_OPS:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        return partition(joint_module, *arguments, **options)

    return mark_and_partition


def annotate_sensitive_results(module: ModuleOp, results: Sequence[Node]) -> None:
    """List the marked nodes among `results`, which the program returns in this order, in its `gaia.sensitive`."""
    if indices := [index for index, node in enumerate(results) if node.meta.get(_IS_SENSITIVE)]:
        get_host_function(module).attributes[SENSITIVE_ATTRIBUTE] = as_attribute(indices)
