"""One node of an ATen graph: its example value, its translation, and whether Gaia supports it."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import Node, map_aggregate, map_arg
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

from gaia.dialects.errors import GaiaError, make_location
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import as_array, full
from gaia.graphs.table import Translation, call_translation
from gaia.graphs.trace import GraphTrace
from gaia.torch.ops import TRANSLATIONS
from gaia.torch.types import DTYPES, TensorMetadata, extract_metadata

_SCALAR_TYPES = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_STORAGE_OPTIONS = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
"""Options that only select the device and layout of a result, which the node's example value already has."""


def is_aten(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def find_translation(target: Any) -> Translation | None:
    if not is_aten(target) or target.namespace not in ("aten", "prims"):
        return None
    overload = str(target).removeprefix("aten.")
    return TRANSLATIONS.get(overload) or TRANSLATIONS.get(overload.rpartition(".")[0])


def get_target_name(node: Node) -> str:
    return str(node.target if is_aten(node.target) else getattr(node.target, "__name__", node.target))


def get_example(node: Node) -> Any:
    """Return the value of `node` as fake tensors and symbolic numbers."""
    return node.meta.get("val")


def list_tensors(node: Node) -> list[Any]:
    example = get_example(node)
    values = example if isinstance(example, tuple | list) else [example]
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(get_example(node), _SCALAR_TYPES)


def is_view(node: Node) -> bool:
    return is_aten(node.target) and (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default)


def is_getitem(node: Node) -> bool:
    """Whether `node` selects one result of a node with several."""
    return node.target is operator.getitem


def get_view_base(node: Node) -> Node:
    """Return the node that owns the storage of `node`."""
    while is_view(node) or (is_getitem(node) and is_view(node.args[0])):
        node = node.args[0]
    return node


def is_mutation(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


@lru_cache(maxsize=1024)
def _parse_user_location(stack_trace: str) -> LocationAttr:
    frames = re.findall(r'File "([^"]+)", line (\d+)', stack_trace)
    user_frames = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    if not user_frames:
        return UNKNOWN_LOC
    file, line_number = user_frames[-1]
    return make_location(file, int(line_number))


def get_node_location(node: Node) -> LocationAttr:
    return _parse_user_location(node.meta.get("stack_trace") or "")


def _conform_result(result: Any, expected: Any) -> Any:
    """Return `result` as an unaliased tracer of the dtype of `expected`. None, an unspecified result, becomes zeros."""
    if not isinstance(expected, TensorMetadata):
        return result
    array = full(expected.shape, 0, expected.dtype) if result is None else as_array(result, expected.dtype)
    return Tracer.of(array.ssa)


def translate_node(trace: GraphTrace, node: Node, lookup: Callable[[Node], Any]) -> Any:
    """Emit the ops of `node` and return its value. `lookup` returns the value of an earlier node."""
    args = map_arg(node.args, lookup)
    kwargs = map_arg(node.kwargs, lookup)
    if not is_aten(node.target):
        return node.target(*args, **kwargs)
    with trace.enter_node(get_target_name(node), get_node_location(node)):
        translation = find_translation(node.target)
        expected = extract_metadata(get_example(node))
        assert translation is not None
        args, kwargs = map_aggregate((args, kwargs), lambda x: DTYPES[x] if isinstance(x, torch.dtype) else x)
        options = {name: value for name, value in kwargs.items() if name not in _STORAGE_OPTIONS}
        first_example = (
            extract_metadata(get_example(node.args[0])) if node.args and isinstance(node.args[0], Node) else None
        )
        result = call_translation(translation, args, options, expected=expected, first_example=first_example)
        if not isinstance(get_example(node), tuple | list):
            return _conform_result(result, expected)
        used_indices = _get_used_results(node)
        return [
            _conform_result(element() if callable(element) else element, metadata) if index in used_indices else None
            for index, (element, metadata) in enumerate(zip(result, expected, strict=True))
        ]


def _find_unsupported_value(node: Node) -> str | None:
    for owner in (node, *node.all_input_nodes):
        if free_unbacked_symbols([*list_tensors(owner), *([get_example(owner)] if is_number(owner) else [])]):
            return "a size or a number depends on data"
        for tensor in list_tensors(owner):
            if tensor.dtype not in DTYPES:
                return f"Gaia has no {tensor.dtype}"
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                return "a tensor is sparse, or conjugated or negated lazily"
    devices = {tensor.device for owner in node.all_input_nodes for tensor in list_tensors(owner) if tensor.ndim}
    devices.update(tensor.device for tensor in list_tensors(node)[:1])
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        return f"its tensors are on {' and '.join(sorted(map(str, devices)))}"
    return None


def _make_placeholder(trace: GraphTrace, metadata: Any) -> Any:
    if isinstance(metadata, TensorMetadata):
        return trace.add_placeholder(metadata.shape, metadata.dtype)
    return [_make_placeholder(trace, item) for item in metadata] if isinstance(metadata, tuple) else metadata


def _get_used_results(node: Node) -> tuple[int, ...]:
    """Return the indices of the results of `node` that have users."""
    return tuple(user.args[1] for user in node.users if is_getitem(user) and user.users)


def _uses_input_storage_offset(node: Node) -> bool:
    """`as_strided` counts from the start of the storage, and no guard covers the storage offset of an input."""
    offset_index = {"as_strided": 3, "as_strided_copy": 3, "as_strided_scatter": 4}.get(
        node.target.overloadpacket.__name__
    )
    if offset_index is None or len(node.args) <= offset_index or node.args[offset_index] is None:
        return False
    return bool(get_view_base(node.args[0]).op == "placeholder")


def _try_translation(node: Node) -> str | None:
    """Translate `node` alone at the example's sizes. Return the error or shape mismatch, or None on success."""
    trace = GraphTrace()
    expected = extract_metadata(get_example(node))

    def make_operand(operand: Node) -> Any:
        return _make_placeholder(trace, extract_metadata(get_example(operand)))

    with trace.activate():
        try:
            result = translate_node(trace, node, make_operand)
        except GaiaError as error:
            return error.cause.removeprefix(f"{get_target_name(node)}: ")
    pairs = (
        [(result[index], expected[index]) for index in _get_used_results(node)]
        if isinstance(result, list)
        else [(result, expected)]
    )
    for value, metadata in pairs:
        if isinstance(metadata, TensorMetadata) and np.shape(value) != metadata.shape:
            return f"Gaia would give the shape {value.shape}, not {metadata.shape}"
    return None


class OperatorSupportChecker:
    """Finds why a node cannot be compiled. Trial translations are cached, so a repeated layer is tried once."""

    def __init__(self) -> None:
        self._cached_reasons: dict[Hashable, str | None] = {}

    def find_unsupported_reason(self, node: Node) -> str | None:
        if find_translation(node.target) is None or "val" not in node.meta:
            return "Gaia has no such op"
        if is_mutation(node) and node.args[0].op != "placeholder":
            return "it writes to a view"
        if _uses_input_storage_offset(node):
            return "it depends on where in its storage an argument starts"
        if (reason := _find_unsupported_value(node)) is not None:
            return reason
        key = (
            node.target,
            _get_used_results(node),
            repr(map_arg((node.args, node.kwargs, node), lambda operand: extract_metadata(get_example(operand)))),
        )
        if key not in self._cached_reasons:
            self._cached_reasons[key] = _try_translation(node)
        return self._cached_reasons[key]
