"""Translates the nodes of an ONNX graph on tracers. A value that depends on no input's contents stays a NumPy array."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper
from xdsl.dialects.builtin import LocationAttr

from gaia.dialects.errors import GaiaError, make_location
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value
from gaia.graphs.normalization import compute_batch_norm_scale, to_compute_dtype
from gaia.graphs.table import call_translation, fill_defaults
from gaia.graphs.trace import GraphTrace
from gaia.onnx.ops import TRANSLATIONS
from gaia.onnx.support import get_domain, get_local_functions, get_opsets, get_schema
from gaia.onnx.types import to_numpy_array

_MAX_NESTING_DEPTH = 64
"""Limits the nesting of functions and subgraphs, so that inlining a recursive function terminates."""


@dataclass(frozen=True)
class GraphScope:
    values: MutableMapping[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """In a function body, the attributes of the calling node."""
    location: LocationAttr | None = None
    """In a function or subgraph, the location of the enclosing node of the main graph."""
    depth: int = 0

    def __getitem__(self, name: str) -> Any:
        if name and name not in self.values:
            raise GaiaError(f"nothing defines the value '{name}' before its use")
        return self.values.get(name)

    def resolve_attributes(self, node: NodeProto, defaults: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
        explicit = {
            attribute.name: self.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            for attribute in node.attribute
        }
        return {**defaults, **{name: attribute for name, attribute in explicit.items() if attribute is not None}}


def _get_default_attributes(schema: Any) -> dict[str, AttributeProto]:
    return {
        name: attribute.default_value for name, attribute in schema.attributes.items() if attribute.default_value.type
    }


def _get_standard_function(schema: Any, node: NodeProto, inputs: Sequence[Value], opset: int) -> Any:
    """Return the function body that the ONNX standard defines for `node`."""

    def find_nearest_version(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        version = find_nearest_version(schema.function_opset_versions)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    if not schema.has_context_dependent_function:
        raise GaiaError("Gaia does not support this op")
    types = [
        TypeProto() if x is None else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for x in inputs
    ]
    version = find_nearest_version(schema.context_dependent_function_opset_versions)
    serialized_types = [type_proto.SerializeToString() for type_proto in types]
    serialized_body = schema.get_context_dependent_function_with_opset_version(
        version, node.SerializeToString(), serialized_types
    )
    if not (function := FunctionProto.FromString(serialized_body)).node:
        raise GaiaError("the standard does not define it for these inputs and attributes")
    return function


def _reset_layout(value: Any) -> Value:
    """Drop the view structure of `value`, so that no translation depends on the layout of another's result."""
    return Tracer.of(value.ssa) if isinstance(value, Tracer) else None if value is None else np.asarray(value)


def _count_uses(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> Counter[str]:
    counts = Counter([*outputs, *(name for node in nodes for name in node.input)])
    for graph in (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        counts += _count_uses(graph.node, [output.name for output in graph.output])
    return counts


class OnnxImporter:
    def __init__(self, trace: GraphTrace, model: ModelProto, file: str) -> None:
        self.trace = trace
        self.model = model
        self.file = file
        self.functions = get_local_functions(model)

    def import_main_graph(self, values: dict[str, Any]) -> list[Value]:
        graph = self.model.graph
        scope = GraphScope(values, get_opsets(self.model))
        return self._import_nodes(graph.node, [output.name for output in graph.output], scope)

    def _import_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: GraphScope) -> list[Value]:
        """Translate `nodes` and return `outputs`. A location's line is the 1-based node index in the main graph."""
        if scope.depth > _MAX_NESTING_DEPTH:
            raise GaiaError("functions or subgraphs nest too deeply")
        use_counts = _count_uses(nodes, outputs)
        folded = set[str]()
        batch_norms = {
            node.input[0]: node
            for node in nodes
            if node.op_type == "BatchNormalization" and node.input and use_counts[node.input[0]] == 1
        }
        for line, node in enumerate(nodes, 1):
            location = scope.location or make_location(self.file, line)
            node_scope = replace(scope, location=location)
            with self.trace.enter_node(f"{node.op_type} '{node.name}'" if node.name else node.op_type, location):
                if node.op_type == "BatchNormalization" and node.input[0] in folded:
                    scope.values[node.output[0]] = scope[node.input[0]]
                    continue
                inputs = [scope[name] for name in node.input]
                batch_norm = (
                    batch_norms.get(node.output[0]) if (node.op_type, get_domain(node)) == ("Conv", "") else None
                )
                if batch_norm is not None and (weights := self._fold_batch_norm(inputs[1:], batch_norm, node_scope)):
                    inputs[1:] = weights
                    folded.add(node.output[0])
                self._bind_outputs(node.output, self._import_node(node, inputs, node_scope), scope)
        return [scope[name] for name in outputs]

    @staticmethod
    def _bind_outputs(names: Sequence[str], results: Any, scope: GraphScope) -> None:
        results = results if isinstance(results, list | tuple) else [results]
        if any(names[len(results) :]):
            raise GaiaError(f"Gaia gives only {len(results)} of its {len(names)} outputs")
        scope.values.update({name: _reset_layout(result) for name, result in zip(names, results, strict=False) if name})

    def _fold_batch_norm(self, weights: Sequence[Value], norm: NodeProto, scope: GraphScope) -> list[Value] | None:
        """Return a convolution's weight and bias with `norm` folded in, or None unless all are static."""
        weight, conv_bias = fill_defaults(weights, None, None)
        conv_bias = np.zeros((), weight.dtype) if conv_bias is None else conv_bias
        parameters = [scope.values.get(name) for name in norm.input[1:]]
        options = self._decode_attributes(norm, scope)
        is_static = all(isinstance(array, np.ndarray) for array in (weight, conv_bias, *parameters))
        if not is_static or len(norm.output) > 1 or options.get("training_mode") or not options.get("spatial", 1):
            return None
        gain, bias, mean, variance = map(to_compute_dtype, parameters)
        scale = compute_batch_norm_scale(variance, gain, options["epsilon"])
        folded_weight = (to_compute_dtype(weight).T * scale).T
        folded_bias = (to_compute_dtype(conv_bias) - mean) * scale + bias
        return [folded_weight.astype(weight.dtype), folded_bias.astype(weight.dtype)]

    def _decode_attributes(self, node: NodeProto, scope: GraphScope) -> dict[str, Any]:
        attributes = scope.resolve_attributes(node, _get_default_attributes(get_schema(node, scope.opsets)))
        return {
            name: self._decode_attribute(attribute, scope)
            for name, attribute in attributes.items()
            if name != "consumed_inputs"
        }

    def _decode_attribute(self, attribute: AttributeProto, scope: GraphScope) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [string.decode() for string in value]
            case AttributeProto.TENSOR:
                return to_numpy_array(value)
            case AttributeProto.GRAPH:
                return partial(self._import_subgraph, value, scope)
        return value

    def _import_node(self, node: NodeProto, inputs: list[Value], scope: GraphScope) -> Any:
        if (function := self.functions.get((node.domain, node.op_type, node.overload))) is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline_function(function, node, inputs, scope, defaults)
        if (schema := get_schema(node, scope.opsets)) is None:
            raise GaiaError("Gaia does not support this op")
        opset = scope.opsets[get_domain(node)]
        if not get_domain(node) and (translation := TRANSLATIONS.get(node.op_type)) is not None:
            results = call_translation(
                translation, inputs, self._decode_attributes(node, scope), opset=opset, outputs=len(node.output)
            )
            if results is not NotImplemented:
                return results
        resolved = helper.make_node(node.op_type, node.input, node.output, domain=get_domain(node))
        for name, attribute in scope.resolve_attributes(node, {}).items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        function = _get_standard_function(schema, resolved, inputs, opset)
        return self._inline_function(function, node, inputs, scope, _get_default_attributes(schema))

    def _inline_function(
        self, function: FunctionProto, node: NodeProto, inputs: list[Value], scope: GraphScope, defaults: Any
    ) -> Any:
        values = dict.fromkeys([*function.input, *function.output]) | dict(zip(function.input, inputs, strict=False))
        opsets = {**scope.opsets, **get_opsets(function)}
        attributes = scope.resolve_attributes(node, defaults)
        body_scope = GraphScope(values, opsets, attributes, scope.location, scope.depth + 1)
        return self._import_nodes(function.node, function.output, body_scope)

    def _import_subgraph(self, graph: GraphProto, scope: GraphScope, *inputs: Value) -> list[Value]:
        values = {tensor.name: to_numpy_array(tensor) for tensor in graph.initializer}
        input_names = (info.name for info in graph.input if info.name not in values)
        values.update(zip(input_names, map(_reset_layout, inputs), strict=True))
        body_scope = replace(scope, values=ChainMap(values, scope.values), depth=scope.depth + 1)
        return self._import_nodes(graph.node, [output.name for output in graph.output], body_scope)
