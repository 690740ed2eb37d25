"""One segment of a graph as a Gaia program, which is traced for each combination of input sizes and strides."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import islice
from math import gcd
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.fx.node import Node
from xdsl.dialects.builtin import ModuleOp

from gaia import compiler
from gaia.dialects.elements import Shape, get_row_major_strides
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.dynamic_shapes import (
    Call,
    DynamicProgramCache,
    NarrowedProgram,
    Policy,
    Sizes,
    describe_without_sizes,
    make_placeholder,
)
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value
from gaia.graphs.trace import GraphTrace
from gaia.runtime.device import Device, Launcher
from gaia.runtime.discovery import choose_device, find_devices
from gaia.runtime.eviction import insert_with_eviction
from gaia.torch import nodes
from gaia.torch.partition import SegmentNodes
from gaia.torch.sensitivity import annotate_sensitive_results
from gaia.torch.types import TensorMetadata, bind_symbols, evaluate_symbolic, extract_metadata

_MAX_VARIANTS = 256
_get_address = torch.Tensor.data_ptr


def _select_device(torch_device: Any, name: str | None) -> Device:
    """Return the device named `name`, or the default for `torch_device`. CPU tensors use OpenCL even if CUDA exists."""
    if torch_device.type == "cuda":
        return choose_device(name, [str(torch_device)])
    has_opencl = not os.environ.get("GAIA_DEVICE") and not isinstance(find_devices("opencl"), str)
    return choose_device(name or ("opencl" if has_opencl else None))


def _copy_to_strided(stored: Any, shape: Shape, strides: Shape, expected: TensorMetadata) -> Any:
    """Copy `stored` to the non-dense strides of `expected`, which an op such as `empty_strided` can request."""
    strided = torch.empty_strided(shape, expected.strides, dtype=stored.dtype, device=stored.device)
    return strided.copy_(stored.as_strided(shape, strides))


def _to_storage_order(value: Value, expected: TensorMetadata) -> tuple[Value, Callable[[Any], Any] | None]:
    """Transpose `value` to PyTorch's memory order. Also return the function, if any, that restrides the result."""
    shape = value.shape
    strides = expected.compute_dense_strides(value.shape)
    if expected.is_static and not expected.is_dense and 0 not in expected.strides:
        restride = partial(_copy_to_strided, shape=shape, strides=strides, expected=expected)
        return value.transpose(expected.axis_order), restride
    strides = expected.strides if expected.is_static and expected.is_dense else strides
    if strides == get_row_major_strides(shape) and value.size:
        return value, None
    return value.transpose(expected.axis_order), lambda stored: stored.as_strided(shape, strides)


class _TracedSegment(NamedTuple):
    trace: GraphTrace
    module: ModuleOp
    restride_steps: Sequence[tuple[int, Callable[[Any], Any]]]
    """Pairs of a result's index and its restriding function from `_to_storage_order`."""
    scalar_results: Sequence[Any]


class CompiledSegment:
    def __init__(
        self, segment: SegmentNodes, options: Mapping[str, Any], programs: list[compiler.Lowered] | None
    ) -> None:
        self.segment_nodes = segment
        self.options = dict(options)
        self.programs = programs
        self.device = _select_device(segment.device, self.options.pop("device", None))
        if not isinstance(dynamic := self.options.pop("dynamic", None), bool | None):
            raise GaiaError("the option `dynamic` is True or False: choose axes with torch._dynamo.mark_dynamic")
        # PyTorch makes a size symbolic only after it has changed or has been marked dynamic.
        self.policy = Policy.of(dynamic, self.options.pop("buckets", ()), static_program_limit=1)
        self._program_caches: dict[Hashable, DynamicProgramCache] = {}
        self._reported: WeakSet[object] = WeakSet()
        self._variants: dict[Hashable, Launcher] = {}
        self._lock = threading.Lock()

    def launch(
        self, static_tensors: tuple[Any, ...], dynamic_tensors: tuple[Any, ...], scalars: tuple[Any, ...]
    ) -> Sequence[Any]:
        """Run the segment. The cache key holds what Dynamo does not guard: scalars, dynamic layouts and alignment."""
        tensors = static_tensors + dynamic_tensors
        key: Hashable = (repr(scalars), *[(tensor.shape, tensor.stride()) for tensor in dynamic_tensors])
        if gcd(BUFFER_ALIGNMENT, *map(_get_address, tensors)) != BUFFER_ALIGNMENT:
            key = key, *[_get_address(tensor) % BUFFER_ALIGNMENT for tensor in tensors]
        if (variant := self._variants.get(key)) is None:
            with self._lock:
                variant = self._variants.get(key) or self._build_launcher(tensors, scalars)
                insert_with_eviction(self._variants, key, variant, _MAX_VARIANTS)
        return variant(*tensors)

    def _trace_nodes(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> _TracedSegment:
        segment = self.segment_nodes
        inputs = segment.static_inputs + segment.dynamic_inputs
        trace = GraphTrace(len(tensors))
        values = dict[Node, Any](zip(segment.scalar_inputs, scalars, strict=True))
        mutated = {node.args[0] for node in segment.members if nodes.is_mutation(node)}
        with trace.activate():
            for input_index, (node, tensor) in enumerate(zip([*inputs, None], tensors, strict=False)):
                values[node] = trace.add_input(input_index, tensor, self.device, is_written=node in mutated)
            arguments = {node: values[node].ssa for node in inputs if node in mutated}
            stored: dict[Node, Any] = dict.fromkeys(segment.results)
            for node in segment.members:
                values[node] = nodes.translate_node(trace, node, values.__getitem__)
                if node in stored:
                    # A kernel runs at its last op, so transposing at the end would keep its operands live until then.
                    value, restride = _to_storage_order(values[node], extract_metadata(nodes.get_example(node)))
                    stored[node] = Tracer.of(value.ssa), restride
                if nodes.is_mutation(node):
                    values[node.args[0]] = values[node]
            updates = {argument: values[node] for node, argument in arguments.items()}
            module = trace.finish_module("graph", [value for value, _ in stored.values()], updates)
        annotate_sensitive_results(module, list(stored))
        restride_steps = [
            (index, restride) for index, (_, restride) in enumerate(stored.values()) if restride is not None
        ]
        return _TracedSegment(trace, module, restride_steps, [values[node] for node in segment.scalar_results])

    def _compile_trace(
        self, traced: _TracedSegment, tensors: Sequence[Any], scalars: Sequence[Any]
    ) -> compiler.Executable | NarrowedProgram:
        """Compile `traced`, or reuse a dynamic-shape program. PyTorch's symbols relate the sizes of the inputs."""
        segment = self.segment_nodes
        static_count = len(segment.static_inputs)
        shapes = [nodes.get_example(node).shape for node in segment.dynamic_inputs]
        examples = [*map(nodes.get_example, segment.scalar_inputs), *(size for shape in shapes for size in shape)]
        dynamic_tensors = tensors[static_count : static_count + len(shapes)]
        actual = [*scalars, *(size for tensor in dynamic_tensors for size in tensor.shape)]

        def retrace_at_sizes(sizes: Sizes) -> ModuleOp:
            new_values = iter([evaluate_symbolic(*pair, sizes) for pair in zip(examples, actual, strict=True)])
            new_tensors = list(tensors)
            new_scalars = list(islice(new_values, len(scalars)))
            for index, shape in enumerate(shapes, static_count):
                new_tensors[index] = make_placeholder(tensors[index], tuple(islice(new_values, len(shape))))
            return self._trace_nodes(new_tensors, new_scalars).module

        key = repr([scalar for scalar in scalars if type(scalar) is not int]), *map(describe_without_sizes, tensors)
        program_cache = insert_with_eviction(
            self._program_caches, key, DynamicProgramCache(self.policy, self.device.name, self.options)
        )
        return program_cache.compile(
            Call(traced.module, bind_symbols(examples, actual), retrace_at_sizes, arguments=traced.trace.examples)
        )

    @compiler.pause_garbage_collection()
    def _build_launcher(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Launcher:
        # Results are placed on the arguments' device, so at least one argument must be on the segment's.
        torch_device = self.segment_nodes.device
        dummy_inputs = (
            [] if any(tensor.device == torch_device for tensor in tensors) else [torch.empty(0, device=torch_device)]
        )
        trace, module, restride_steps, scalar_results = traced = self._trace_nodes([*tensors, *dummy_inputs], scalars)
        executable = compiled = self._compile_trace(traced, [*tensors, *dummy_inputs], scalars)
        if isinstance(executable, NarrowedProgram):
            compiled = executable.executable
            module = executable.padded.module
        if self.programs is not None and compiled not in self._reported:
            self._reported.add(compiled)
            options = {name: value for name, value in self.options.items() if name != "tune"}
            self.programs.append(compiler.lower(module, **{"target": self.device.target, **options}))
        launch = trace.make_launcher(executable, self.device)

        def launch_and_restride(*arguments: Any) -> Any:
            results = [*launch(*arguments, *dummy_inputs), *scalar_results]
            for index, restride in restride_steps:
                results[index] = restride(results[index])
            return results

        return launch_and_restride if restride_steps or dummy_inputs or scalar_results else launch
