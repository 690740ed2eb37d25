"""A fast path from Dynamo's graph to ATen, for inference with static shapes.

AOTAutograd runs the whole network twice, through three layers of tensor subclasses. Here each distinct call is traced
once, and repeated layers are cloned. A graph with gradients, aliasing or side effects falls back to AOTAutograd.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule
from torch.fx.node import Node, map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from gaia.torch import nodes
from gaia.torch.rng import advances_generator, is_seeded
from gaia.torch.types import DTYPES, extract_metadata


class _RequiresAotAutogradError(Exception):
    """The graph needs AOTAutograd."""


def _require_traceable(condition: object) -> None:
    if not condition:
        raise _RequiresAotAutogradError


def _get_example(node: Node) -> Any:
    return node.meta.get("example_value")


def _list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves


class _AtenRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Records the ATen ops that one call decomposes into.

    A mutating op is recorded with the old value and the new value as its arguments.
    """

    def __init__(self, examples: Sequence[Any], decompositions: Mapping[Any, Any]) -> None:
        super().__init__()
        self.graph = Graph()
        self._decompositions = decompositions
        self._nodes_by_id = {id(example): self.graph.placeholder("input") for example in examples}
        _require_traceable(len(self._nodes_by_id) == len(examples))

    def map_to_nodes(self, value: Any) -> Any:
        _require_traceable(
            all(id(leaf) in self._nodes_by_id for leaf in _list_leaves(value) if isinstance(leaf, torch.Tensor))
        )
        return map_aggregate(
            value, lambda leaf: self._nodes_by_id[id(leaf)] if isinstance(leaf, torch.Tensor) else leaf
        )

    def _add_node(self, value: Any, target: Any, args: Any, kwargs: Any = None) -> None:
        node = self.graph.call_function(target, args, kwargs)
        _require_traceable(not advances_generator(node))
        node.meta["val"] = value
        self._nodes_by_id[id(value)] = node
        for index, element in enumerate(value) if isinstance(value, tuple | list) else ():
            self._add_node(element, operator.getitem, (node, index))

    def _functionalize_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Record the in-place `op` as its functional form.

        `add_` becomes `add` if the result has the same metadata. `t_` becomes `t` if this call created the tensor.
        """
        name = op.overloadpacket.__name__
        mutated, *_ = args
        _require_traceable(name.endswith("_") and {torch.Tag.pointwise, torch.Tag.inplace_view}.intersection(op.tags))
        functional_op = getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None)
        _require_traceable(functional_op is not None)
        result = self.__torch_dispatch__(functional_op, (), args, kwargs)
        old, new = self.map_to_nodes((mutated, result))
        if torch.Tag.inplace_view in op.tags:
            _require_traceable(nodes.is_aten(old.target) and not old.target._schema.is_mutable)
            old.meta["val"] = mutated.detach()
            op(*args, **kwargs)
        else:
            new = self.graph.call_function(op, (old, new))
        _require_traceable(extract_metadata(result) == extract_metadata(mutated))
        self._nodes_by_id[id(mutated)] = new
        return mutated

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op._schema.is_mutable:
            return self._functionalize_op(op, args, kwargs)
        if nodes.find_translation(op) is None:
            _require_traceable(op in self._decompositions and not is_seeded(op))
            with self:
                result = self._decompositions[op](*args, **kwargs)
            _require_traceable(result is not NotImplemented)
            return result
        arguments = self.map_to_nodes((args, kwargs))
        self._add_node(result := op(*args, **kwargs), op, *arguments)
        return result


class _AtenGraphBuilder:
    """Builds the ATen graph, call by call."""

    def __init__(self, decompositions: Mapping[Any, Any]) -> None:
        self.graph = Graph()
        self._decompositions = decompositions
        self._values: dict[Node, Any] = {}
        self._recorded: dict[Hashable, Graph] = {}
        self._overwritten: dict[Node, Node] = {}
        self._viewed: set[Node] = set()

    def _get_latest_version(self, node: Node) -> Node:
        while node in self._overwritten:
            node = self._overwritten[node]
        return node

    def _get_value(self, node: Node) -> Any:
        return map_arg(self._values[node], self._get_latest_version)

    def _map_arguments(self, node: Node, function: Callable[[Node], Any]) -> Any:
        """Return the args and kwargs of `node`, with `function` applied to the ATen nodes of each operand."""
        return map_arg((node.args, node.kwargs), lambda operand: map_arg(self._get_value(operand), function))

    def add_node(self, node: Node) -> None:
        if node.op == "placeholder":
            self._values[node] = self.graph.placeholder(node.name)
            self._values[node].meta["val"] = _get_example(node)
        elif node.op == "output":
            results = map_arg(node.args[0], self._get_value)
            bases = [nodes.get_view_base(result) for result in results]
            _require_traceable(len(set(bases)) == len(bases) and all(base.op != "placeholder" for base in bases))
            self.graph.output(results)
        elif nodes.is_getitem(node) and isinstance(elements := self._values[node.args[0]], tuple | list):
            self._values[node] = elements[node.args[1]]
        else:
            self._values[node] = self._expand_call(node)

    def _expand_call(self, node: Node) -> Any:
        inputs: dict[Node, Any] = {}
        for source in node.all_input_nodes:
            for value, example in zip(
                _list_leaves(self._get_value(source)), _list_leaves(_get_example(source)), strict=True
            ):
                inputs.setdefault(value, example)
        indices = {value: index for index, value in enumerate(inputs)}
        # A set marks an input's index, so that it differs from an integer argument.
        signature = self._map_arguments(node, lambda value: {indices[value]})
        metadata = [(extract_metadata(tensor), tensor.device, tensor.requires_grad) for tensor in inputs.values()]
        key = node.target, repr(signature), *metadata
        if key not in self._recorded:
            self._recorded[key] = self._record_call(node, inputs)
        return self._inline_graph(self._recorded[key], list(inputs), node.meta.get("stack_trace"))

    def _record_call(self, node: Node, inputs: Mapping[Node, Any]) -> Graph:
        args, kwargs = self._map_arguments(node, inputs.__getitem__)
        expected = _get_example(node)
        recorder = _AtenRecorder(list(inputs.values()), self._decompositions)
        with _list_leaves(expected)[0].fake_mode, enable_python_dispatcher(), recorder:
            if node.op == "call_method":
                result = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                result = node.target(*args, **kwargs)
        _require_traceable(extract_metadata(result) == extract_metadata(expected))
        recorder.graph.output(recorder.map_to_nodes(tuple(result) if isinstance(result, tuple) else result))
        return recorder.graph

    def _inline_graph(self, recorded: Graph, inputs: Sequence[Node], stack_trace: str | None) -> Any:
        *steps, output = recorded.nodes
        copies = dict(zip(steps, inputs, strict=False))
        for step in steps[len(inputs) :]:
            args, kwargs = map_arg((step.args, step.kwargs), lambda operand: self._get_latest_version(copies[operand]))
            if nodes.is_aten(step.target) and step.target._schema.is_mutable:
                old, new = args
                _require_traceable(
                    old.op != "placeholder" and nodes.get_view_base(old) is old and old not in self._viewed
                )
                _require_traceable(nodes.get_view_base(new) is new and new not in inputs)
                copies[step] = self._overwritten[old] = new
                continue
            copies[step] = copy = self.graph.call_function(step.target, args, kwargs)
            copy.meta.update(val=step.meta["val"], stack_trace=stack_trace)
            if nodes.is_view(copy):
                self._viewed.add(args[0])
        return map_arg(output.args[0], copies.__getitem__)


def _is_static_inference(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Whether `graph` has only calls that return static-shape tensors, with no gradients and no autocast."""
    *steps, output = graph.nodes
    examples = [tensor for node in steps for tensor in _list_leaves(_get_example(node)) or [None]]
    grad_candidates = examples if torch.is_grad_enabled() else map(_get_example, output.all_input_nodes)
    return (
        all(node.op in ("placeholder", "call_function", "call_method") for node in steps)
        and all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in inputs)
        and all(type(tensor) is FakeTensor and tensor.layout == torch.strided for tensor in examples)
        and all(tensor.dtype in DTYPES for tensor in examples)
        and not any(tensor._has_symbolic_sizes_strides or tensor.is_conj() or tensor.is_neg() for tensor in examples)
        and not any(tensor.requires_grad for tensor in grad_candidates)
        and not torch._C._is_any_autocast_enabled()
    )


def trace_aten_graph(module: Any, inputs: Sequence[Any], decompositions: Mapping[Any, Any]) -> Any:
    """Return the module that AOTAutograd would pass to an inference compiler, or None if AOTAutograd is required."""
    builder = _AtenGraphBuilder(decompositions)
    try:
        _require_traceable(_is_static_inference(module.graph, inputs))
        for node in module.graph.nodes:
            builder.add_node(node)
    except (_RequiresAotAutogradError, RuntimeError):
        # PyTorch raises RuntimeError for what it cannot trace, and AOTAutograd then reports the cause.
        return None
    except Exception as error:
        message = f"internal error in Gaia's inference tracer, so AOTAutograd traces this graph: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    builder.graph.eliminate_dead_code()
    return GraphModule(module, builder.graph)
