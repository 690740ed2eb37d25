"""An ONNX model as a callable, which traces its graph for each combination of input shapes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.elements import F64
from gaia.dialects.errors import GaiaError
from gaia.dynamic_shapes import (
    Call,
    DynamicProgramCache,
    Policy,
    describe_without_sizes,
    get_marked_axes,
    resize_placeholders,
    sizes_of,
)
from gaia.frontend.script import Miss
from gaia.graphs.trace import GraphTrace
from gaia.onnx.importer import OnnxImporter
from gaia.onnx.loading import load_model
from gaia.onnx.support import check_support
from gaia.onnx.types import InputDeclaration, to_numpy_array
from gaia.runtime.arrays import get_array_layout, get_residence, get_signature
from gaia.runtime.device import Launcher
from gaia.runtime.discovery import choose_device, get_device
from gaia.runtime.eviction import insert_with_eviction
from gaia.runtime.plan import ValueSpec

_MAX_KEYS = 256
_MAX_VARIANTS = 16
_MAX_READABLE_ELEMENTS = 32
"""An input of up to this many elements may supply sizes or axes. The program is then specialized on its contents."""


class Model:
    """`source` is a path or a `ModelProto`. The `options` are those of `gaia.compile`.

    `dynamic` and `buckets` are as for `gaia.jit`, except that True marks every dynamic dimension of the model.
    """

    def __init__(
        self,
        source: Any,
        device: str | None = None,
        *,
        dynamic: Any = None,
        buckets: Sequence[int] = (),
        **options: Any,
    ) -> None:
        self._dynamic = dynamic
        self._policy = Policy.of(dynamic, buckets)
        if device is not None:
            get_device(device)
        is_path = isinstance(source, str | os.PathLike)
        self._file = os.fspath(source) if is_path else "<onnx>"
        self._proto = load_model(self._file) if is_path else source
        if not isinstance(self._proto, onnx.ModelProto) or not self._proto.graph.output:
            raise GaiaError(f"{self._file} is not an ONNX model with outputs")
        check_support(self._proto, self._file)
        graph = self._proto.graph
        self._device = device
        self._options = options
        try:
            self._weights = {tensor.name: to_numpy_array(tensor) for tensor in graph.initializer}
        except ValueError as error:
            raise GaiaError(f"{self._file}: an initializer is damaged: {error}") from None
        self.inputs = [InputDeclaration.from_value_info(info) for info in graph.input if info.name not in self._weights]
        self.optional_inputs = {info.name: info for info in graph.input if info.name in self._weights}
        """The `ValueInfoProto` of each input that has a default initializer. A call overrides it by name."""
        self.output_names = [info.name for info in graph.output]
        self._variants: dict[Hashable, tuple[Launcher, ...]] = {}
        self._program_caches: dict[Hashable, DynamicProgramCache] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        constructor = partial(Model, dynamic=self._dynamic, buckets=self._policy.buckets, **self._options)
        return constructor, (self._proto, self._device)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Run the model. Return one array or a tuple of arrays, of the inputs' library."""
        results = self.run(inputs, named)
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        overrides: tuple[str, ...] = ()
        if named or len(inputs) != len(self.inputs):
            overrides = tuple(name for name in self.optional_inputs if name in named)
            inputs = self._order_inputs(inputs, named, overrides)
        key = overrides, *map(get_signature, inputs)
        for variant in self._variants.get(key, ()):
            if not isinstance(results := variant(*inputs), Miss):
                return results
        with self._lock:
            variant = self._build_launcher(inputs, overrides, has_other_values=key in self._variants)
            variants = (variant, *self._variants.pop(key, ()))[:_MAX_VARIANTS]
            insert_with_eviction(self._variants, key, variants, _MAX_KEYS)
        return variant(*inputs)

    def _order_inputs(self, inputs: Sequence[Any], named: Mapping[str, Any], overrides: Sequence[str]) -> list[Any]:
        """Return the required inputs in the model's order, then the optional inputs in `overrides`."""
        names = [declaration.name for declaration in self.inputs]
        remaining_names = [*names[len(inputs) :], *overrides]
        if len(inputs) > len(names) or set(named) != set(remaining_names):
            optional = f" and optionally {list(self.optional_inputs)} by name" if self.optional_inputs else ""
            raise GaiaError(
                f"{self._file} takes {names}{optional}, not {len(inputs)} inputs in order and {list(named)} by name"
            )
        return [*inputs, *(named[name] for name in remaining_names)]

    def _trace_graph(
        self, declarations: Sequence[InputDeclaration], make_input: Callable[[GraphTrace, int], Any]
    ) -> tuple[GraphTrace, ModuleOp]:
        trace = GraphTrace(len(declarations))
        with trace.activate():
            values = {declaration.name: make_input(trace, index) for index, declaration in enumerate(declarations)}
            results = OnnxImporter(trace, self._proto, self._file).import_main_graph(self._weights | values)
            return trace, trace.finish_module("main", results)

    def _build_launcher(self, inputs: Sequence[Any], overrides: Sequence[str], has_other_values: bool) -> Launcher:
        declarations = [
            *self.inputs,
            *(InputDeclaration.from_value_info(self.optional_inputs[name]) for name in overrides),
        ]
        layouts = [get_array_layout(array) for array in inputs]
        for declaration, (shape, dtype, *_) in zip(declarations, layouts, strict=True):
            if not declaration.is_compatible(shape, dtype):
                raise GaiaError(
                    f"{self._file}: input '{declaration.name}' must be {declaration}, not {dtype}{list(shape)}"
                )
        device = choose_device(self._device, map(get_residence, inputs), lambda: any(x.dtype == F64 for x in layouts))
        readable = [len(layout.shape) < 2 and np.prod(layout.shape) <= _MAX_READABLE_ELEMENTS for layout in layouts]

        def trace_inputs(arrays: Sequence[Any]) -> tuple[GraphTrace, ModuleOp]:
            is_readable = [bool(flag) and x is y for flag, x, y in zip(readable, arrays, inputs, strict=True)]
            return self._trace_graph(
                declarations,
                lambda trace, index: trace.add_input(index, arrays[index], device, is_readable=is_readable[index]),
            )

        program_cache = self._program_caches.setdefault(
            (*overrides, *map(describe_without_sizes, inputs)),
            DynamicProgramCache(self._policy, device.name, self._options),
        )
        if has_other_values:
            program_cache.forget_traces()
        trace, module = trace_inputs(inputs)
        call = Call(
            module,
            sizes_of(inputs),
            lambda sizes: trace_inputs(resize_placeholders(inputs, sizes))[1],
            self._list_dynamic_axes(declarations, inputs),
            trace.examples,
        )
        return trace.make_launcher(program_cache.compile(call), device)

    def _list_dynamic_axes(self, declarations: Sequence[InputDeclaration], inputs: Sequence[Any]) -> list[Any]:
        if isinstance(self._dynamic, Mapping):
            input_indices = {
                name: [index] for index, declaration in enumerate(declarations) for name in (index, declaration.name)
            }
            omitted_names = self.optional_inputs.keys() - input_indices.keys()
            dynamic = {name: axes for name, axes in self._dynamic.items() if name not in omitted_names}
            return get_marked_axes(dynamic, input_indices, inputs)
        shapes = enumerate(declaration.shape or () for declaration in declarations if self._dynamic)
        return [
            (index, axis) for index, shape in shapes for axis, size in enumerate(shape) if not isinstance(size, int)
        ]

    def get_input_specs(self, sizes: Mapping[str, int] = {}) -> list[ValueSpec]:
        """Return the input types, with `sizes` for the named dimensions and 1 for every other dynamic dimension."""
        symbols = {size for declaration in self.inputs for size in declaration.shape or () if isinstance(size, str)}
        if unknown := sorted(set(sizes) - symbols):
            raise GaiaError(f"{self._file} has no sizes named {unknown}; its symbols are {sorted(symbols)}")
        specs = []
        for declaration in self.inputs:
            shape = tuple(size if isinstance(size, int) else sizes.get(size, 1) for size in declaration.shape or ())
            specs.append(ValueSpec(shape, declaration.dtype))
        return specs

    def module(self, sizes: Mapping[str, int] = {}) -> ModuleOp:
        """Return the IR for the inputs of `get_input_specs(sizes)`. The weights are further arguments."""
        specs = self.get_input_specs(sizes)
        return self._trace_graph(self.inputs, lambda trace, i: trace.add_placeholder(specs[i].shape, specs[i].dtype))[1]
