"""Keeps every random op of a graph, once and in order, so that PyTorch's generators advance as in eager mode.

By default, AOTAutograd eliminates a random op whose result is unused, and may merge two with equal arguments.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch.compile_utils import rand_ops
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch.fx.node import Node

from gaia.torch import nodes

aten = torch.ops.aten

_IN_PLACE_FILLS = {
    aten.bernoulli.p: aten.bernoulli_.float,
    aten.bernoulli.Tensor: aten.bernoulli_.Tensor,
    aten.normal_functional.default: aten.normal_.default,
}
"""By the functional op that AOTAutograd substitutes. The other fills draw in the same order for any dense copy."""


def is_seeded(op: Any) -> bool:
    return nodes.is_aten(op) and torch.Tag.nondeterministic_seeded in op.tags


def advances_generator(node: Node) -> bool:
    """Attention ops are tagged as seeded, but draw numbers only for dropout."""
    if not is_seeded(node.target):
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "dropout_p" not in names or arguments.get("dropout_p", 0) != 0


@contextmanager
def keep_unused_random_ops(enabled: bool = True) -> Iterator[None]:
    """FX's dead code elimination reads Inductor's `fallback_random`, whichever backend is compiling.

    The rematerialization pass for graphs with no separate backward graph rejects random ops in a checkpoint.
    """
    with (
        inductor_config.patch(fallback_random=enabled),
        autograd_config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False),
    ):
        yield


def decompose_dropout(x: Any, probability: float, train: bool | None) -> Any:
    """Eager dropout draws no numbers if it drops every element, but `native_dropout` does."""
    if probability != 1 or train is False:
        return NotImplemented
    return x * 0, torch.zeros_like(x, dtype=torch.bool)


def _is_functionalized_fill(node: Node) -> bool:
    """`bernoulli.p` stands for `bernoulli_`, except where the user has called `bernoulli`."""
    if node.target is aten.bernoulli.p:
        _, source = (node.meta.get("source_fn_stack") or [(None, None)])[-1]
        return bool(getattr(source, "__name__", source) != "bernoulli")
    return node.target in _IN_PLACE_FILLS


def _create_strided_fill(functional_op: Any) -> Any:
    def fill_with_strides(x: Any, *args: Any, **kwargs: Any) -> Any:
        filled = _IN_PLACE_FILLS[functional_op](x.new_empty_strided(x.shape, x.stride()), *args, **kwargs)
        return filled.contiguous() if functional_op.overloadpacket is aten.bernoulli else filled.clone()

    return fill_with_strides


def restore_strided_fills(graph: Any) -> None:
    """What an op such as `normal_` draws depends on the strides of its tensor, which its functional form drops."""
    for node in graph.nodes:
        if _is_functionalized_fill(node):
            node.target = _create_strided_fill(node.target)


def _splice_outputs(module: Any, start: int, stop: int, replacement: Sequence[Node] = ()) -> None:
    """Assigns `replacement` to `outputs[start:stop]`, and keeps their descriptors in step."""
    output = module.graph.output_node()
    values = list(output.args[0])
    values[start:stop] = replacement
    output.args = (tuple(values),)
    for key in output.meta.keys() & {"desc", "output_stack_traces"}:
        entries = list(output.meta[key])
        entries[start:stop] = [None] * len(replacement)
        output.meta[key] = entries
    module.recompile()


def partition_joint_graph(module: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    """PyTorch's min-cut partition into a forward and a backward graph. Each random op stays in its own pass.

    The ops are temporary outputs. `keep_unused_random_ops` alone would copy those of the forward pass into both graphs.
    """
    random_nodes = list(filter(advances_generator, module.graph.nodes))
    forward_nodes = [node for node in random_nodes if node.meta.get("partitioner_tag") == "is_forward"]
    backward_nodes = [node for node in random_nodes if node not in forward_nodes]
    for node in backward_nodes:
        node.meta["partitioner_tag"] = "must_be_in_backward"
    gradient_count = len(module.graph.output_node().args[0]) - num_fwd_outputs
    forward_count = num_fwd_outputs + len(forward_nodes)
    _splice_outputs(module, num_fwd_outputs, num_fwd_outputs, forward_nodes)
    _splice_outputs(module, forward_count + gradient_count, forward_count + gradient_count, backward_nodes)

    # Common subexpression elimination exempts only `rand_ops`. Graph-safe generators have other states than eager's.
    can_merge = autograd_config.cse and all(node.target.overloadpacket in rand_ops for node in random_nodes)
    with keep_unused_random_ops(False), autograd_config.patch(cse=can_merge, graphsafe_rng_functionalization=False):
        forward, backward = min_cut_rematerialization_partition(
            module, inputs, num_fwd_outputs=forward_count, **options
        )
    _splice_outputs(forward, num_fwd_outputs, forward_count)
    _splice_outputs(backward, gradient_count, gradient_count + len(backward_nodes))
    return forward, backward
