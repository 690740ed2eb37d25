"""Partitions an ATen graph into segments that Gaia compiles, with fallback ops between them.

Views and size arithmetic belong to no segment: each segment rematerializes those that it reads. PyTorch computes those
that a fallback op or the caller reads, so that they alias as in eager mode and need no copy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import Node

from gaia.dialects.errors import prefix_location
from gaia.torch import nodes
from gaia.torch.rng import restore_strided_fills
from gaia.torch.scalars import split_host_scalars
from gaia.torch.types import extract_metadata


@dataclass(eq=False)
class SegmentNodes:
    device: Any
    """The torch device of its results."""
    members: list[Node] = field(default_factory=list)
    """In graph order."""
    static_inputs: list[Node] = field(default_factory=list)
    """The input tensors whose sizes and strides are the same in every call."""
    dynamic_inputs: list[Node] = field(default_factory=list)
    scalar_inputs: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    scalar_results: list[Node] = field(default_factory=list)
    """The results that are not tensors. They are returned after the others."""


class GraphPartitioner:
    def __init__(self, module: Any, inputs_are_guarded: bool) -> None:
        self.module = module
        self.inputs_are_guarded = inputs_are_guarded
        self.compiled_ops: set[str] = set()
        self.fallbacks: dict[str, str] = {}
        self._host_scalars = split_host_scalars(module.graph)
        self._hoisted: set[Node] = set()
        self._node_indices = {node: index for index, node in enumerate(module.graph.nodes)}
        self._rematerialized: set[Node] = set()
        self._segments_by_node: dict[Node, SegmentNodes] = {}
        self._steps: list[SegmentNodes | Node] = []
        self._support_checker = nodes.OperatorSupportChecker()
        self._has_gpu = any(tensor.is_cuda for node in self._node_indices for tensor in nodes.list_tensors(node))
        for node in self._node_indices:
            self._assign_node(node)
        self._connect_segments()

    def _assign_node(self, node: Node) -> None:
        if node.op == "get_attr":
            self._hoisted.add(node)
            constant = operator.attrgetter(node.target)(self.module)
            if isinstance(constant, torch.Tensor):
                node.meta.setdefault("val", constant)
        if node.op != "call_function":
            self._steps.append(node)
        elif nodes.is_getitem(node) and node.args[0] in self._segments_by_node:
            self._add_to_segment(node, self._segments_by_node[node.args[0]])
        elif nodes.is_getitem(node) and node.args[0] not in self._rematerialized:
            self._steps.append(node)
        elif nodes.is_getitem(node) or (not nodes.is_aten(node.target) and nodes.is_number(node)):
            self._rematerialized.add(node)
        elif node in self._host_scalars:
            self._steps.append(node)
            if all(
                source in self._hoisted or source.op == "placeholder" for source in self._collect_sources([node])[1]
            ):
                self._hoisted.add(node)
        elif self._is_host_only(node):
            self._steps.append(node)
        elif (reason := self._support_checker.find_unsupported_reason(node)) is not None:
            self._steps.append(node)
            name = nodes.get_target_name(node)
            self.fallbacks.setdefault(name, prefix_location(f"{name}: {reason}", nodes.get_node_location(node)))
        else:
            self.compiled_ops.add(nodes.get_target_name(node))
            if nodes.is_view(node) or not nodes.list_tensors(node):
                self._rematerialized.add(node)
            else:
                self._add_to_segment(node, self._get_open_segment(nodes.list_tensors(node)[0].device))

    def _is_host_only(self, node: Node) -> bool:
        """Whether `node` queries strides or a storage offset, or computes on CPU scalars in a GPU graph."""
        tensors = [tensor for owner in (node, *node.all_input_nodes) for tensor in nodes.list_tensors(owner)]
        is_host_scalar = self._has_gpu and all(not tensor.is_cuda and not tensor.ndim for tensor in tensors)
        is_layout_query = nodes.get_target_name(node).startswith(("aten.sym_stride", "aten.sym_storage_offset"))
        return is_host_scalar or is_layout_query

    def _get_open_segment(self, device: Any) -> SegmentNodes:
        """Return the last segment if it can take a node on `device`, or else a new one.

        Hoisted nodes depend on no segment, so they do not end one.
        """
        last = next((step for step in reversed(self._steps) if step not in self._hoisted), None)
        if isinstance(last, SegmentNodes) and last.device == device:
            self._steps.remove(last)
        else:
            last = SegmentNodes(device)
        self._steps.append(last)
        return last

    def _add_to_segment(self, node: Node, segment: SegmentNodes) -> None:
        self._segments_by_node[node] = segment
        segment.members.append(node)

    def _collect_sources(self, users: Iterable[Node]) -> tuple[list[Node], list[Node]]:
        """Return the rematerialized nodes that `users` depend on, and the other nodes that either group reads."""
        visited: set[Node] = set()
        worklist = [operand for user in users for operand in user.all_input_nodes]
        while worklist:
            if (node := worklist.pop()) not in visited:
                visited.add(node)
                worklist += node.all_input_nodes if node in self._rematerialized else ()
        ordered = sorted(visited, key=self._node_indices.__getitem__)
        rematerialized = [node for node in ordered if node in self._rematerialized]
        sources = [node for node in ordered if node not in self._rematerialized]
        return rematerialized, sources

    def _connect_segments(self) -> None:
        exported: set[Node] = set()
        for step in self._steps:
            rematerialized, sources = self._collect_sources(step.members if isinstance(step, SegmentNodes) else [step])
            sources = [source for source in sources if self._segments_by_node.get(source) is not step]
            exported.update(sources)
            if isinstance(step, SegmentNodes):
                step.members = sorted([*rematerialized, *step.members], key=self._node_indices.__getitem__)
                for source in sources:
                    self._select_input_list(step, source).append(source)
        for node, segment in self._segments_by_node.items():
            if node in exported and not nodes.is_mutation(node):
                (segment.results if nodes.list_tensors(node) else segment.scalar_results).append(node)

    def _select_input_list(self, segment: SegmentNodes, node: Node) -> list[Node]:
        if not nodes.list_tensors(node):
            return segment.scalar_inputs
        has_known_layout = (
            node in self._segments_by_node
            or node.op == "get_attr"
            or (node.op == "placeholder" and self.inputs_are_guarded)
        )
        is_static = has_known_layout and extract_metadata(nodes.get_example(node)).is_static
        return segment.static_inputs if is_static else segment.dynamic_inputs

    def build_module(self, compile_segment: Callable[[SegmentNodes], Callable[..., Any]]) -> Any:
        """Return a `GraphModule` in which a call to `compile_segment(segment)` replaces each segment."""
        graph = Graph()
        copies = dict[Node, Node]()
        for step in self._steps:
            if isinstance(step, Node):
                for node in (*self._collect_sources([step])[0], step):
                    if node not in copies:
                        copies[node] = graph.node_copy(node, copies.__getitem__)
                continue
            inputs = (
                tuple(map(copies.__getitem__, group))
                for group in (step.static_inputs, step.dynamic_inputs, step.scalar_inputs)
            )
            call = graph.call_function(_as_function(compile_segment(step)), tuple(inputs))
            for index, node in enumerate(step.results + step.scalar_results):
                copies[node] = graph.call_function(operator.getitem, (call, index))
            copies.update({node: copies[node.args[0]] for node in step.members if nodes.is_mutation(node)})
        restore_strided_fills(graph)
        return GraphModule(self.module, graph)


def _as_function(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `call` in a plain function, the only kind of callable that FX's generated code can name."""

    def run_compiled(*arguments: Any) -> Any:
        return call(*arguments)

    return run_compiled
