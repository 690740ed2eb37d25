"""Finds every unsupported op and type in a model before translation starts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, defs

from gaia.dialects.errors import GaiaError
from gaia.onnx.ops import TRANSLATIONS
from gaia.onnx.types import DTYPES, format_element_type

MAX_OPSET = 29
"""A later version of an op may have different semantics, so it is rejected."""


def get_opsets(owner: Any) -> dict[str, int]:
    return {get_domain(entry): entry.version for entry in owner.opset_import}


def get_domain(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


@cache
def _lookup_schema(name: str, version: int, domain: str) -> Any:
    try:
        schema = defs.get_schema(name, version, domain)
    except defs.SchemaError:
        return None
    return schema if schema.since_version <= MAX_OPSET and version <= defs.onnx_opset_version() else None


def get_schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    return _lookup_schema(node.op_type, opsets.get(get_domain(node), 0), get_domain(node))


def get_local_functions(model: ModelProto) -> dict[tuple[str, str, str], Any]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def _iter_unsupported_in_nodes(nodes: Iterable[NodeProto], opsets: Mapping[str, int], functions: Any) -> Iterator[str]:
    for node in nodes:
        schema = get_schema(node, opsets)
        domain = get_domain(node)
        is_translated = not domain and node.op_type in TRANSLATIONS
        if (node.domain, node.op_type, node.overload) in functions:
            pass
        elif schema is None and is_translated:
            yield f"{node.op_type} in opset {opsets.get('')}"
        elif schema is None or not (is_translated or schema.has_function or schema.has_context_dependent_function):
            yield f"{domain}.{node.op_type}".lstrip(".")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iter_unsupported_in_graph(attribute.g, opsets, functions)


def _iter_unsupported_in_graph(graph: GraphProto, opsets: Mapping[str, int], functions: Any) -> Iterator[str]:
    yield from _iter_unsupported_in_nodes(graph.node, opsets, functions)
    codes = [tensor.data_type for tensor in graph.initializer]
    for value in (*graph.input, *graph.output):
        if (type_kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            yield f"values of {type_kind.replace('_', ' ')}"
        codes.append(value.type.tensor_type.elem_type)
    yield from (format_element_type(code) for code in codes if code and code not in DTYPES)
    if graph.sparse_initializer:
        yield "sparse initializers"


def check_support(model: ModelProto, file: str) -> None:
    functions = get_local_functions(model)
    unsupported = set(_iter_unsupported_in_graph(model.graph, get_opsets(model), functions))
    for function in model.functions:
        unsupported.update(_iter_unsupported_in_nodes(function.node, get_opsets(function), functions))
    if unsupported:
        raise GaiaError(f"{file}: Gaia does not support {', '.join(sorted(unsupported))}")
