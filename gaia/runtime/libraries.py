"""Adapters for the array libraries that arguments come from. None runs a kernel or imports an unused library."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gaia.dialects.elements import BF16, ELEMENT_TYPES, DType, Shape, get_row_major_strides
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.runtime.device import HOST, DeviceArray, Memory

_DLPACK_CPU = 1
_DLPACK_CUDA = 2


class ArrayGeometry(NamedTuple):
    """An array's residence, address and layout. Strides are in bytes."""

    residence: str
    address: int
    shape: Shape
    strides: Shape
    dtype: DType


class ArrayLibrary:
    """The adapter for NumPy, and the base class of the other adapters."""

    needs_conversion = False
    """Whether `to_view` returns an object of another library."""

    def get_signature(self, array: Any) -> Hashable:
        """Return a key that is equal for arrays that can share a launcher. It runs on every call, so must be fast."""
        return array.shape, array.dtype, array.strides, array.ctypes.data % BUFFER_ALIGNMENT, array.flags.writeable

    def to_view(self, array: Any) -> Memory:
        """Return the same memory as a NumPy array, or as a CuPy array if it is on a CUDA device."""
        return array

    def from_view(self, view: Memory) -> Any:
        """The inverse of `to_view`."""
        return view

    def get_geometry(self, array: Any) -> ArrayGeometry:
        view = self.to_view(array)
        if isinstance(view, np.ndarray):
            return ArrayGeometry(HOST, view.ctypes.data, view.shape, view.strides, view.dtype)
        return ArrayGeometry(f"cuda:{view.data.device_id}", view.data.ptr, view.shape, view.strides, view.dtype)

    def get_flat_span(self, array: Any, offset: int, length: int) -> Any:
        """Return a flat view of `length` elements that starts `offset` elements before `array`'s first."""
        view = self.to_view(array)
        if isinstance(view, np.ndarray):
            return self.from_view(np.asarray(_HostBytes(view, offset, length)).view(view.dtype))
        return self.from_view(type(view)((length,), view.dtype, view.data - offset * view.itemsize))

    def can_pass_directly(self, residence: str) -> bool:
        """Whether a launcher takes this library's arrays at `residence` without `to_view`."""
        return residence == HOST


class _HostBytes:
    """Exposes memory around `owner` through the array interface, and keeps `owner` alive."""

    def __init__(self, owner: Any, offset: int, length: int) -> None:
        self.owner = owner
        data = owner.ctypes.data - offset * owner.itemsize, not owner.flags.writeable
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (length * owner.itemsize,), "data": data}


class _NumPyScalarLibrary(ArrayLibrary):
    def get_signature(self, array: Any) -> Hashable:
        return array.dtype, "scalar"

    def to_view(self, array: Any) -> Memory:
        view = np.array(array)
        view.flags.writeable = False
        return view

    def can_pass_directly(self, residence: str) -> bool:
        return False


class _CuPyLibrary(ArrayLibrary):
    def get_signature(self, array: Any) -> Hashable:
        data = array.data
        return array.shape, array.dtype, array.strides, data.ptr % BUFFER_ALIGNMENT, data.device_id, "cupy"

    def can_pass_directly(self, residence: str) -> bool:
        return True


class _TorchLibrary(ArrayLibrary):
    needs_conversion = True

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.dtypes = {getattr(self.torch, dtype.name): dtype for dtype in ELEMENT_TYPES}

    def get_signature(self, array: Any) -> Hashable:
        alignment = array.data_ptr() % BUFFER_ALIGNMENT
        is_lazy = array.is_conj() or array.is_neg()
        return array.shape, array.dtype, array.stride(), alignment, array.is_cuda, array.get_device(), is_lazy

    def get_geometry(self, array: Any) -> ArrayGeometry:
        if array.dtype not in self.dtypes:
            raise GaiaError(f"{array.dtype} is not an element type that Gaia supports")
        if array.device.type not in ("cpu", "cuda") or array.layout != self.torch.strided:
            raise GaiaError(f"Gaia takes dense tensors on the CPU or CUDA, not {array.layout} on {array.device}")
        if array.is_conj() or array.is_neg():
            raise GaiaError("this tensor is conjugated or negated lazily: pass `x.resolve_conj().resolve_neg()`")
        dtype = self.dtypes[array.dtype]
        residence = str(array.device) if array.is_cuda else HOST
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return ArrayGeometry(residence, array.data_ptr(), tuple(array.shape), strides, dtype)

    # Neither NumPy's nor CuPy's DLPack is sure to carry bf16, so it is exchanged as int16.
    def to_view(self, array: Any) -> Memory:
        dtype = self.dtypes[array.dtype]
        array = array.detach()
        bits = array.view(self.torch.int16) if dtype == BF16 else array
        view = _import_cupy().from_dlpack(bits) if array.is_cuda else bits.numpy()
        return view.view(dtype) if dtype == BF16 else view

    def from_view(self, view: Memory) -> Any:
        bits = view.view(np.int16) if view.dtype == BF16 else view
        tensor = self.torch.from_numpy(bits) if isinstance(view, np.ndarray) else self.torch.from_dlpack(bits)
        return tensor.view(self.torch.bfloat16) if view.dtype == BF16 else tensor

    def get_flat_span(self, array: Any, offset: int, length: int) -> Any:
        if (start := array.storage_offset() - offset) < 0:
            flat = array.detach()
            flat.data = super().get_flat_span(array, offset, length)  # It keeps the version counter of `array`.
            return flat
        return array.detach().as_strided((length,), (1,), start)

    def can_pass_directly(self, residence: str) -> bool:
        return residence != HOST


class _DLPackLibrary(ArrayLibrary):
    """Any other producer. Results are its arrays if it follows the array API standard."""

    needs_conversion = True

    def __init__(self, example: Any) -> None:
        self.namespace = example.__array_namespace__() if hasattr(example, "__array_namespace__") else None

    def get_signature(self, array: Any) -> Hashable:
        view = self.to_view(array)
        return id(self), get_library(view).get_signature(view)

    def to_view(self, array: Any) -> Memory:
        device_type, _ = array.__dlpack_device__()
        if device_type not in (_DLPACK_CPU, _DLPACK_CUDA):
            raise GaiaError(f"Gaia takes DLPack arrays on the CPU or CUDA, not on device type {device_type}")
        try:
            return np.from_dlpack(array) if device_type == _DLPACK_CPU else _import_cupy().from_dlpack(array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise GaiaError(f"cannot read a {type(array).__name__} through DLPack: {error}") from None

    def from_view(self, view: Memory) -> Any:
        return view if self.namespace is None else self.namespace.from_dlpack(view)

    def can_pass_directly(self, residence: str) -> bool:
        return False


class _DeviceArrayLibrary(ArrayLibrary):
    def get_signature(self, array: DeviceArray) -> Hashable:
        return array.shape, array.dtype, array.device

    def to_view(self, array: DeviceArray) -> Memory:
        return array.memory

    def get_geometry(self, array: DeviceArray) -> ArrayGeometry:
        strides = tuple(stride * array.dtype.itemsize for stride in get_row_major_strides(array.shape))
        return ArrayGeometry(array.device.name, 0, array.shape, strides, array.dtype)

    def can_pass_directly(self, residence: str) -> bool:
        return False


NUMPY = ArrayLibrary()
RESIDENT = _DeviceArrayLibrary()
_LIBRARIES_BY_TYPE: dict[type, ArrayLibrary] = {np.ndarray: NUMPY, DeviceArray: RESIDENT}


@lru_cache(maxsize=1)
def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise GaiaError("arrays on a CUDA device need the cuda extra: pip install 'gaia-compiler[cuda]'") from None
    return cupy


def _is_instance_of(array: object, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def is_torch_tensor(array: object) -> bool:
    return _is_instance_of(array, "torch", "Tensor")


def find_library(array: object) -> ArrayLibrary | None:
    if (library := _LIBRARIES_BY_TYPE.get(type(array))) is not None:
        return library
    if isinstance(array, np.matrix) or _is_instance_of(array, "numpy.ma", "MaskedArray"):
        raise GaiaError(f"a {type(array).__name__} has arithmetic of its own: pass a plain array")
    if isinstance(array, np.ndarray):
        library = NUMPY
    elif isinstance(array, np.generic):
        library = _NumPyScalarLibrary()
    elif _is_instance_of(array, "cupy", "ndarray"):
        library = _CuPyLibrary()
    elif is_torch_tensor(array):
        library = _TorchLibrary()
    elif hasattr(type(array), "__dlpack__"):
        library = _DLPackLibrary(array)
    else:
        return None
    return _LIBRARIES_BY_TYPE.setdefault(type(array), library)


def get_library(array: object) -> ArrayLibrary:
    if (library := find_library(array)) is None:
        raise GaiaError(f"expected a NumPy, CuPy, torch or other DLPack array, not {type(array).__name__}")
    return library
