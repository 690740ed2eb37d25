"""Traces a graph node by node. NumPy arrays are static: one that is combined with a tracer becomes a weight."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from gaia.compiler import Executable
from gaia.dialects.builder import Builder
from gaia.dialects.dense import MAX_DECIMAL_ELEMENTS
from gaia.dialects.elements import U8, Array, DType, Shape, kind, tensor_type
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import as_attribute
from gaia.dialects.program import UPDATES_ATTRIBUTE, get_host_function
from gaia.dynamic_shapes import NarrowedProgram
from gaia.frontend import numpy as _  # noqa: F401 (it fills the registry)
from gaia.frontend.script import Script
from gaia.frontend.trace import Feed, Known, Trace, as_module
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, as_array, constant, validate_dtype
from gaia.frontend.views import Strided
from gaia.runtime.arrays import get_array_layout, get_flat_span, get_residence
from gaia.runtime.device import HOST, Device, DeviceArray, Launcher, to_contiguous
from gaia.runtime.libraries import NUMPY, get_library
from gaia.runtime.transfers import to_host

_TRANSLATION_ERRORS = (GaiaError, VerifyException, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_device_weights: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def _upload_weight(weight: Array, device: Device) -> Any:
    """Return the copy of `weight` on `device`. It is cached by contents, so the programs for all shapes share it."""
    weight = to_contiguous(weight)
    key = device, weight.shape, weight.dtype, hashlib.sha256(weight.reshape(-1).view(U8).data).digest()
    if (uploaded := _device_weights.get(key)) is None:
        memory = device.upload_array(weight)
        uploaded = memory if device.shares_host_memory else DeviceArray(device, memory, weight.shape, weight.dtype)
        _device_weights[key] = uploaded
    return uploaded


class _GraphNodeBuilder(Builder):
    """Gives each op the location of the graph node, not of the Python line that translates it."""

    node_location: LocationAttr = UNKNOWN_LOC

    def add_op[OperationT: Operation](self, op: OperationT) -> OperationT:
        self.location = self.node_location
        return super().add_op(op)


class GraphTrace(Trace):
    builder: _GraphNodeBuilder

    def __init__(self, input_count: int = 0) -> None:
        super().__init__(Script(input_count))
        self.builder = _GraphNodeBuilder(self.block)
        self.weights: list[Feed] = []

    def foreign_array(self, value: Any) -> Value:
        array = np.asarray(value)
        if array.size <= (MAX_DECIMAL_ELEMENTS if kind(validate_dtype(array.dtype)) in "biu" else 1):
            return constant(array)
        feed = Feed(self.script.bind(array), array)
        argument = self.argument(tensor_type(array.shape, array.dtype), feed, Known.NOW)
        if self.feeds[argument] is feed:
            self.weights.append(feed)
        return Tracer.of(argument)

    def add_placeholder(self, shape: Shape, dtype: DType) -> Value:
        """Add an argument to a program that is only lowered, never launched."""
        feed = Feed(f"unfed{len(self.feeds)}", None)
        return Tracer.of(self.argument(tensor_type(shape, dtype), feed, Known.AT_RUN_TIME))

    def add_input(
        self, index: int, array: Any, device: Device, is_written: bool = False, is_readable: bool = False
    ) -> Value:
        """Add an argument for input `index`, specialized on the layout of `array`.

        A strided array is read in place, unless `is_written`. If `is_readable`, a translation may read its contents,
        which adds a guard on them.
        """
        name = self.script.parameters[index]
        layout = get_array_layout(array)
        script = self.script
        feed = Feed(name, array)
        known = Known.AT_RUN_TIME
        if is_readable:
            known = Known.WITH_GUARD
            feed.specialize = lambda: script.expect(script.call(to_host, name), to_host(array).copy())
        if layout.is_plain or is_written or is_readable:
            argument = self.argument(tensor_type(layout.shape, layout.dtype), feed, known)
            return Tracer.of(argument)
        # The launcher reads only the address of an array that is passed to it directly.
        is_passed_directly = (
            not layout.offset
            and get_residence(array) == device.name
            and get_library(array).can_pass_directly(device.name)
        )
        feed = Feed(
            name if is_passed_directly else script.call(get_flat_span, name, script.bind(layout)),
            get_flat_span(array, layout),
        )
        flat_span = self.argument(tensor_type((layout.span_length,), layout.dtype), feed, known)
        return Tracer.of(Strided(layout.offset, layout.shape, layout.strides).read(self, flat_span))

    def _input_contents(self, value: SSAValue) -> Any:
        """Once the contents of `value` are guarded, further reads need no new guard."""
        self._known[value] = Known.NOW
        return to_host(super()._input_contents(value))

    @contextmanager
    def enter_node(self, name: str, location: LocationAttr) -> Iterator[None]:
        """Give `location` to the ops built in this context, and wrap errors in a `GaiaError` that names the node."""
        outer_location = self.builder.node_location
        self.builder.node_location = location
        try:
            with np.errstate(all="ignore"):
                yield
        except _TRANSLATION_ERRORS as error:
            raise GaiaError(f"{name}: {getattr(error, 'cause', error)}", location) from error
        finally:
            self.builder.node_location = outer_location

    def finish_module(self, name: str, results: Sequence[Any], updates: Mapping[SSAValue, Value] = {}) -> ModuleOp:
        """Return the module that computes `results`. `updates` maps each mutated argument to its new value."""
        module = as_module(name, self.block, [as_array(value).ssa for value in (*results, *updates.values())])
        if updates:
            argument_indices = [self.block.args.index(argument) for argument in updates]
            get_host_function(module).attributes[UPDATES_ATTRIBUTE] = as_attribute(argument_indices)
        return module

    @property
    def examples(self) -> list[Any]:
        """The program's arguments in the traced call."""
        return [feed.example for feed in self.feeds.values()]

    def make_launcher(self, executable: Executable | NarrowedProgram, device: Device) -> Launcher:
        """Return a function of the inputs. It guards only contents that were read, and returns `Miss` on failure."""
        inputs = [feed.example for feed in self.feeds.values() if all(feed is not weight for weight in self.weights)]
        for feed in self.weights:
            feed.example = _upload_weight(feed.example, device)
            self.script.rebind(feed.expression, feed.example)
        launch = executable.launcher(*self.examples)
        for feed in self.feeds.values():
            feed.example = None  # The trace is a cycle, and would hold the caller's arrays until it is collected.
        if self.weights and not device.shares_host_memory and all(get_residence(array) == HOST for array in inputs):
            launch = _add_result_download(launch, (get_library(inputs[0]) if inputs else NUMPY).from_view)
        call = self.script.call(launch, *(feed.expression for feed in self.feeds.values()))
        return self.script.build([f"return {call}"])


def _add_result_download(launch: Launcher, from_numpy: Callable[[Array], Any]) -> Launcher:
    """Wrap `launch` to return host arrays, like its inputs. Otherwise the results would stay on the weights' device."""
    return lambda *arguments: tuple(from_numpy(np.asarray(result)) for result in launch(*arguments))
