"""Arguments from libraries other than NumPy. The function sees NumPy arrays, and its writes reach the caller's."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.dialects.errors import GaiaError
from gaia.frontend.capture import is_traceable_array
from gaia.frontend.errors import get_user_location
from gaia.frontend.retrace.lazy_values import LazyContainer, StoredArray, force, is_lazy, resolve
from gaia.frontend.script import MISSING, same
from gaia.frontend.trees import pack_container, unpack_container
from gaia.runtime.arrays import get_residence, is_on_device, may_overlap
from gaia.runtime.device import HOST, DeviceArray
from gaia.runtime.discovery import get_device
from gaia.runtime.libraries import get_library
from gaia.runtime.transfers import to_device

_NUMPY_TYPES = {type(None), bool, int, float, complex, str, np.ndarray, np.float32, np.float64, np.int64}
"""Common types that need no closer look."""


def assign_array(target: Any, source: Any) -> None:
    target[...] = source


class Transfers:
    def __init__(self) -> None:
        self.home: Any = None
        """An array of the library, and on the device, that results are returned in. None for NumPy."""
        self.has_device_arrays = False
        self._arguments: list[tuple[Any, Any]] = []
        """Each array or container that was passed, with the lazy value for it."""
        self._wrappers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._downloads: list[tuple[StoredArray, Any]] = []
        """Each array from outside that the host now has, with the contents that it had."""

    def import_argument(self, value: Any, ancestors: tuple[int, ...] = ()) -> Any:
        """`value` itself, unless it is or holds an array of another library."""
        if type(value) in _NUMPY_TYPES or id(value) in ancestors:
            return value
        if (wrapper := self._wrappers.get(id(value))) is None:
            if (opened := unpack_container(value)) is not None:
                originals = list(opened[1])
                if _NUMPY_TYPES.issuperset(map(type, originals)):
                    return value
                items = [self.import_argument(item, (*ancestors, id(value))) for item in originals]
                if not any(map(is_lazy, items)):
                    return value
                wrapper = self._wrappers[id(value)] = LazyContainer(type(value), opened[0], items)
            elif issubclass(type(value), np.ndarray) or not is_traceable_array(value):
                return value
            else:
                wrapper = self._wrap(value)
                if self.home is None or (is_on_device(value) and not is_on_device(self.home)):
                    self.home = value
            self._arguments.append((value, wrapper))
        return wrapper

    def adopt(self, value: Any) -> Any:
        """A `DeviceArray` has no arithmetic of its own, so one that the function captures becomes lazy too."""
        return resolve(self._wrappers.get(id(value)) or self._wrap(value)) if type(value) is DeviceArray else value

    def _wrap(self, array: Any) -> StoredArray:
        wrapper = self._wrappers[id(array)] = StoredArray.wrap(array)
        self.has_device_arrays |= wrapper.is_on_device
        wrapper.on_download = lambda stored, contents: self._downloads.append((stored, contents.copy()))
        return wrapper

    def export(self, value: Any, ancestors: tuple[int, ...] = ()) -> Any:
        """A result, with its arrays in the arguments' library. Each of its lazy arrays is stored by now."""
        value = resolve(value)
        for original, wrapper in self._arguments:
            if value is wrapper or value is wrapper.value:
                return original
        if self.home is None or id(value) in ancestors:
            return force(value)
        if type(value) is StoredArray and type(value.device_array) is type(self.home):
            return value.device_array
        if type(value) is LazyContainer:
            return pack_container(value.cls, value.keys, list(map(self.export, value.items)))
        value = force(value)
        if (opened := unpack_container(value)) is not None:
            items = [self.export(item, (*ancestors, id(value))) for item in opened[1]]
            return value if all(map(operator.is_, items, opened[1])) else pack_container(type(value), opened[0], items)
        return self._upload(value) if type(value) is np.ndarray and value.dtype in ELEMENT_TYPES else value

    def _upload(self, array: Any) -> Any:
        residence = get_residence(self.home)
        if type(self.home) is DeviceArray:
            return to_device(array, residence)
        return get_library(self.home).from_view(
            array.copy() if residence == HOST else get_device(residence).upload_array(array)
        )

    def write_back(self, jit: Callable[..., Any]) -> None:
        """Apply the function's writes on the host to the caller's arrays and containers."""
        for stored, contents in self._downloads:
            if not same(stored.value, contents):
                self._check_disjoint(stored.device_array)
                jit(assign_array, strict=True)(stored.device_array, stored.value)
        for original, wrapper in self._arguments:
            if type(wrapper) is LazyContainer and wrapper.value is not MISSING and not issubclass(wrapper.cls, tuple):
                self._update_container(original, wrapper)
        self._arguments.clear()  # The wrappers refer to this object, and a cycle would keep the caller's arrays.
        self._downloads.clear()

    def _check_disjoint(self, array: Any) -> None:
        others = (
            original for original, wrapper in self._arguments if type(wrapper) is StoredArray and original is not array
        )
        if any(may_overlap(array, other) for other in others):
            cause = "a function that is not replayed cannot write on the host to device arguments that overlap"
            raise GaiaError(cause, get_user_location())

    def _update_container(self, original: Any, wrapper: LazyContainer) -> None:
        keys, children = unpack_container(wrapper.value) or (None, ())
        items = list(map(self.export, children))
        if type(original) is list:
            original[:] = items
        elif isinstance(original, dict):
            updated = dict(zip(wrapper.value, items, strict=True))
            original.clear()
            original.update(updated)
        else:
            for name, item in zip(keys or (), items, strict=True):
                object.__setattr__(original, name, item)
