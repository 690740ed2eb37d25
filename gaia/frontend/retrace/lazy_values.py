"""The values that the local variables of a rewritten function may hold in place of real ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from gaia.frontend.retrace.inference import ArrayType, DeferredOperation
from gaia.frontend.script import MISSING
from gaia.frontend.trees import pack_container
from gaia.runtime.arrays import is_on_device
from gaia.runtime.transfers import to_host


class Lazy:
    value: Any = MISSING
    """The real value, once there is one. From then on it alone counts."""

    def compute(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return cast(Iterator[Any], iter(force(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """For a library that reads its caller's variables, as numexpr does."""
        return np.array(force(self), dtype, copy=copy)


def is_lazy(value: object) -> bool:
    return issubclass(type(value), Lazy)


def force(value: Any) -> Any:
    """The real value: the same object each time."""
    if not issubclass(type(value), Lazy):
        return value
    if value.value is MISSING:
        value.value = value.compute()
    return value.value


class LazyArray(Lazy):
    array_type: ArrayType
    is_on_device: bool


class StoredArray(LazyArray):
    """A new array from an operation on the tape, or an array of a library other than NumPy."""

    def __init__(self, array_type: ArrayType, is_on_device: bool, flush: Callable[[], None] | None = None) -> None:
        self.array_type = array_type
        self.is_on_device = is_on_device
        self.flush = flush
        """Runs the tape, which then calls `store`."""
        self.device_array: Any = None
        self.on_download: Callable[[StoredArray, Any], None] | None = None

    @staticmethod
    def wrap(array: Any) -> StoredArray:
        stored = StoredArray(ArrayType.describe(array), False)
        stored.store(array)
        return stored

    def store(self, array: Any) -> None:
        self.flush = None
        self.is_on_device = is_on_device(array)
        if self.is_on_device:
            self.device_array = array
        else:
            self.value = array if isinstance(array, np.ndarray | np.generic) else to_host(array)

    def compute(self) -> Any:
        if self.flush is not None:
            self.flush()
        if self.value is not MISSING:
            return self.value
        array = np.array(to_host(self.device_array))
        if self.on_download is not None:
            self.on_download(self, array)
        return array[()] if self.array_type.is_scalar else array


class LazyView(LazyArray):
    """A view of a lazy array. Each program that uses it derives it again, as NumPy does when it is forced."""

    def __init__(self, array_type: ArrayType, operation: DeferredOperation, base: LazyArray) -> None:
        self.array_type = array_type
        self.operation = operation
        self.base = base

    @property
    def is_on_device(self) -> bool:  # type: ignore[override]
        return self.base.is_on_device

    def compute(self) -> Any:
        return self.operation.apply([force(self.base)])


class LazyContainer(Lazy):
    """A tuple, list, dict or dataclass with lazy items."""

    def __init__(self, cls: type, keys: Any, items: list[Any]) -> None:
        self.cls = cls
        self.keys = keys
        self.items = items

    def compute(self) -> Any:
        return pack_container(self.cls, self.keys, list(map(force, self.items)))

    def __iter__(self) -> Iterator[Any]:
        return (
            cast(Iterator[Any], iter(force(self)))
            if self.keys is not None or self.value is not MISSING
            else self._iterate_items()
        )

    def _iterate_items(self) -> Iterator[Any]:
        index = 0
        while index < len(items := self.items if self.value is MISSING else self.value):  # A list may change meanwhile.
            yield items[index]
            index += 1


class LazyMethod(Lazy):
    """The attribute `name` of `owner`, which is `function` with `owner` as its first argument."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self.owner = owner
        self.name = name
        self.function = function

    def compute(self) -> Any:
        return getattr(force(self.owner), self.name)


def list_lazy_arrays(value: Any) -> list[LazyArray]:
    if type(value) is LazyContainer:
        return [array for item in value.items for array in list_lazy_arrays(item)]
    return [value] if issubclass(type(value), LazyArray) else []


def resolve(value: Any) -> Any:
    """The real value if it can be had without running or downloading anything, and otherwise `value`."""
    if not issubclass(type(value), Lazy):
        return value
    if type(value) is LazyView and not is_lazy(resolve(value.base)):
        return force(value)
    return value if value.value is MISSING else value.value
