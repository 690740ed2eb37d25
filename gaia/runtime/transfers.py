"""Transfers arguments to the device that runs a program, and results back to the arguments' library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaia.dialects.elements import F64, Array, get_real_dtype
from gaia.dialects.errors import GaiaError
from gaia.runtime.arrays import get_array_layout, get_flat_span, get_residence, is_dense
from gaia.runtime.device import HOST, Device, DeviceArray, Launcher, Memory, Program
from gaia.runtime.discovery import choose_device, get_device
from gaia.runtime.libraries import NUMPY, RESIDENT, ArrayLibrary, get_library, is_torch_tensor
from gaia.runtime.plan import Interface, ValueSpec


class _TransferPath:
    """Moves data between `device` and arrays like `example`, which must be dense unless it is on the host."""

    def __init__(self, example: object, device: Device) -> None:
        self.library: ArrayLibrary = get_library(example)
        geometry = self.library.get_geometry(example)
        self.residence = geometry.residence
        self.device = device
        self.source_device = None if self.residence == HOST else get_device(self.residence)
        self.shares_memory = self.source_device is device or (self.source_device is None and device.shares_host_memory)
        self.is_in_place = self.shares_memory and is_dense(geometry)
        self.is_passed_directly = self.is_in_place and self.library.can_pass_directly(self.residence)

    def make_input_converter(self, spec: ValueSpec) -> Callable[[Any], Memory] | None:
        if self.is_in_place:
            return None if self.is_passed_directly else self.library.to_view
        return lambda array: self.device.upload_array(self._read_to_host(array, spec))

    def _read_to_host(self, array: object, spec: ValueSpec) -> Array:
        view = self.library.to_view(array)
        return view if self.source_device is None else self.source_device.download_array(view, spec.shape, spec.dtype)

    def write_back(self, array: object, memory: Memory, spec: ValueSpec) -> None:
        contents = self.device.download_array(memory, spec.shape, spec.dtype)
        view = self.library.to_view(array)
        if self.source_device is None:
            view[...] = contents
        else:
            self.source_device.overwrite_array(view, contents)

    def convert_result(self, memory: Memory, spec: ValueSpec) -> Any:
        """Return a result as an array with the library and residence of `example`."""
        if self.library is RESIDENT:
            return DeviceArray(self.device, memory, spec.shape, spec.dtype)
        if self.source_device is not self.device:
            memory = self.device.download_array(memory, spec.shape, spec.dtype)
            memory = memory if self.source_device is None else self.source_device.upload_array(memory)
        return self.library.from_view(memory)


def _get_result_priority(path: _TransferPath) -> tuple[bool, bool, bool]:
    """Results follow a device array before a host array, and any other library before NumPy or CuPy."""
    is_on_device = path.source_device is not None
    return is_on_device, is_on_device and path.is_passed_directly, path.library.needs_conversion


def add_transfers(program: Program, interface: Interface, device: Device, examples: Sequence[Any]) -> Launcher:
    """Return a launcher for arguments like `examples`. If no transfer is needed, it is the program's own launcher."""
    specs = interface.arguments
    paths = {index: _TransferPath(example, device) for index, example in enumerate(examples) if specs[index].is_tensor}
    result_path = max(paths.values(), key=_get_result_priority) if paths else _TransferPath(np.empty(0), device)
    kinds = [
        type(example) if index in paths and paths[index].is_passed_directly else None
        for index, example in enumerate(examples)
    ]
    launch = program.make_launcher(kinds, interface)
    converters = [
        (index, convert)
        for index, path in paths.items()
        if (convert := path.make_input_converter(specs[index])) is not None
    ]
    write_back_indices = [index for index in interface.updated_indices if not paths[index].is_in_place]
    returns_directly = result_path.shares_memory and (result_path.is_passed_directly or result_path.library is NUMPY)
    if returns_directly and not converters:
        return launch

    def launch_with_transfers(*arguments: Any) -> tuple[Any, ...]:
        memories = list(arguments)
        for index, convert in converters:
            memories[index] = convert(arguments[index])
        results = launch(*memories)
        for index in write_back_indices:
            paths[index].write_back(arguments[index], memories[index], specs[index])
        return results if returns_directly else tuple(map(result_path.convert_result, results, interface.results))

    return launch_with_transfers


def track_versions(launch: Launcher, updated_indices: Sequence[int], examples: Sequence[Any]) -> Launcher:
    """Wrap `launch` to increment the version counter of each torch tensor that it writes, which autograd checks."""
    tensor_indices = [index for index in updated_indices if is_torch_tensor(examples[index])]
    if not tensor_indices:
        return launch
    increment_version = sys.modules["torch"].autograd.graph.increment_version

    def launch_with_versions(*arguments: Any) -> tuple[Any, ...]:
        increment_version([arguments[index] for index in tensor_indices])  # A call that raises may have written too.
        return launch(*arguments)

    return launch_with_versions


def to_host(array: object) -> Array:
    """Return an array of any library, residence and layout as a NumPy array. A host array is not copied."""
    library = get_library(array)
    layout = get_array_layout(array)
    if (residence := library.get_geometry(array).residence) == HOST:
        return library.to_view(array)  # type: ignore[no-any-return]
    if layout.is_plain:
        return get_device(residence).download_array(library.to_view(array), layout.shape, layout.dtype)
    span = to_host(get_flat_span(array, layout))
    itemsize = layout.dtype.itemsize
    byte_strides = [stride * itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, span, layout.offset * itemsize, byte_strides)


def to_device(array: object, device: str | None = None) -> DeviceArray:
    """Copy `array` to a device. A call with such an argument runs there, and leaves its results there."""
    if isinstance(array, bool | int | float | complex | list | tuple):
        array = np.asarray(array)
    layout = get_array_layout(array)
    destination = choose_device(device, [get_residence(array)], lambda: get_real_dtype(layout.dtype) == F64)
    try:
        return DeviceArray(destination, destination.upload_array(to_host(array)), layout.shape, layout.dtype)
    except destination.memory_errors as error:
        raise GaiaError(f"{destination.name} is out of memory: {error}") from None
