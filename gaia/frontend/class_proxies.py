"""Copies of the user's classes, whose instances are the proxies of the user's objects.

Python's own attribute lookup, `super()`, properties and special methods then work on proxies as on real objects.
An attribute is read from the real class or object, and guarded, when traced code first needs it.
"""

from __future__ import annotations

import inspect
from abc import ABC, ABCMeta
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import GetSetDescriptorType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, Generic

from gaia.frontend.allowlist import NAMESPACE_TYPES, get_module_name, is_library_class
from gaia.frontend.proxy import Opaque, reject_opaque
from gaia.frontend.script import MISSING

if TYPE_CHECKING:
    from gaia.frontend.capture import Capture

_OMITTED_BASES = (object, ABC, Generic)
_OMITTED_ATTRIBUTES = {
    "__abstractmethods__",
    "__classcell__",
    "__classdictcell__",
    "__init_subclass__",
    "__slots__",
    "_abc_impl",
}
_SHARED_ATTRIBUTES = {"__dataclass_fields__", "__dataclass_params__", "__doc__"}
_UNSUPPORTED_ATTRIBUTES = {"__del__", "__getattribute__"}
_WHOLE_STATE_ATTRIBUTES = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"}


def can_copy_class(cls: type) -> bool:
    if type(cls) not in (type, ABCMeta) or is_library_class(cls):
        return False
    return all(map(_can_copy_base, cls.__mro__))


def _can_copy_base(base: type) -> bool:
    if not is_library_class(base):
        return _UNSUPPORTED_ATTRIBUTES.isdisjoint(vars(base))
    is_shared = base is tuple or issubclass(base, BaseException) or base.__module__ == "collections.abc"
    return is_shared or base in _OMITTED_BASES


class _ClassAttribute:
    """A descriptor that acts as the proxy of `vars(cls)[name]`."""

    def __init__(self, capture: Capture, cls: type, name: str) -> None:
        self.capture = capture
        self.cls = cls
        self.name = name

    @cached_property
    def proxy(self) -> Any:
        value = vars(self.cls)[self.name]
        description = f"{self.cls.__name__}.{self.name}"
        if self.name == "__exit__":  # It could swallow the abort of the trace.
            self.capture.abort(f"the context manager {self.cls.__name__} is not known to be pure")
        script = self.capture.script
        proxy = self.capture.make_proxy(value, f"{script.bind(vars(self.cls))}[{script.bind(self.name)}]", description)
        if type(proxy) is Opaque and hasattr(type(value), "__get__"):
            reject_opaque(proxy)
        return proxy

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        getter = getattr(type(self.proxy), "__get__", None)
        return self.proxy if getter is None else getter(self.proxy, instance, owner)


class _DataClassAttribute(_ClassAttribute):
    def __set__(self, instance: object, value: object) -> None:
        type(self.proxy).__set__(self.proxy, instance, value)


@dataclass
class _ExternalObject:
    real: object
    source: str
    loaded: dict[str, Any] = field(default_factory=dict)
    """The proxy of each attribute that was looked up; `MISSING` where the instance has none."""


class ClassProxies:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._copies: dict[type, type] = {}
        self._objects: dict[int, _ExternalObject] = {}
        self._base = self._define_base()

    def _define_base(self) -> type:
        proxies = self

        class InstanceProxy:
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                proxies._load_attribute(self, name)
                return super().__getattribute__(name)

            def __setattr__(self, name: str, value: object) -> None:
                proxies._check_write(self, name, value)
                super().__setattr__(name, value)

            def __delattr__(self, name: str) -> None:
                proxies._check_write(self, name, object())
                super().__delattr__(name)

        return InstanceProxy

    def release(self) -> None:
        self._objects.clear()

    def get_real_class(self, cls: Any) -> Any:
        return next((real for real, copy in self._copies.items() if copy is cls), cls)

    def copy_class(self, cls: type) -> type:
        if cls not in self._copies:
            self._copies[cls] = self._copy_namespace_class(cls) if cls in NAMESPACE_TYPES else self._copy_class(cls)
        return self._copies[cls]

    def _copy_namespace_class(self, cls: type) -> type:
        rejected = dict.fromkeys(("__contains__", "__eq__", "__repr__"), Opaque(f"this use of a {cls.__name__}"))
        return type(cls.__name__, (self._base,), rejected)

    def _copy_class(self, cls: type) -> type:
        bases = [base for base in cls.__bases__ if base not in _OMITTED_BASES]
        bases = [base if is_library_class(base) else self.copy_class(base) for base in bases]
        if not any(issubclass(base, self._base) for base in bases):
            bases.insert(0, self._base)
        attributes = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__slotnames__": []}
        for name, value in vars(cls).items():
            if name not in _OMITTED_ATTRIBUTES and type(value) not in (GetSetDescriptorType, MemberDescriptorType):
                attributes.setdefault(name, self._copy_attribute(cls, name, value))
        copy = type(cls.__name__, tuple(bases), attributes)
        script = self.capture.script
        script.require(f"len({script.bind(vars(cls))}) == {len(vars(cls))}")
        self.capture.forbid_writes(lambda: tuple(vars(copy).values()), f"an attribute of the class {cls.__name__}")
        return copy

    def _copy_attribute(self, cls: type, name: str, value: Any) -> Any:
        is_generated = issubclass(cls, tuple) and get_module_name(getattr(value, "__func__", value)) == "collections"
        if name in _SHARED_ATTRIBUTES or is_generated:
            return value
        return (_DataClassAttribute if hasattr(type(value), "__set__") else _ClassAttribute)(self.capture, cls, name)

    def make_object_proxy(self, real: object, source: str, items: Any = None) -> Any:
        """`items` are the proxies of the elements, if `real` is a tuple."""
        cls = self.copy_class(type(real))
        proxy: Any = object.__new__(cls) if items is None else tuple.__new__(cls, items)
        external = self._objects[id(proxy)] = _ExternalObject(real, source)
        self.capture.at_exit(partial(self._check_unchanged, proxy, external))
        return proxy

    def _check_unchanged(self, proxy: object, external: _ExternalObject) -> None:
        """Finds the writes that went around `__setattr__`."""
        state = object.__getattribute__(proxy, "__dict__")
        for name in state.keys() | external.loaded.keys():
            if state.get(name, MISSING) is not external.loaded.get(name, MISSING):
                self._reject_write(proxy, name)

    def _load_attribute(self, proxy: object, name: str) -> None:
        external = self._objects.get(id(proxy))
        if external is None or name in external.loaded or name == "__class__":
            return
        real, source, script = external.real, external.source, self.capture.script
        cls = type(real)
        slots = [
            key
            for base in cls.__mro__
            for key, attribute in vars(base).items()
            if type(attribute) is MemberDescriptorType
        ]
        state = object.__getattribute__(real, "__dict__") if cls.__dictoffset__ else {}
        if name in _WHOLE_STATE_ATTRIBUTES:
            if cls.__dictoffset__:
                script.require(f"tuple({source}.__dict__) == {script.bind(tuple(state))}")
            for key in (*state, *(slot for slot in slots if not slot.startswith("__"))):
                self._load_attribute(proxy, key)
            loaded_state = object.__getattribute__(proxy, "__dict__")
            for key in state:  # Into the real order.
                loaded_state[key] = loaded_state.pop(key)
            return
        if name in slots:
            value = getattr(real, name, MISSING)
            expression = f"getattr({source}, {script.bind(name)}, MISSING)"
        else:
            value = state.get(name, MISSING)
            expression = f"{source}.__dict__.get({script.bind(name)}, MISSING)" if cls.__dictoffset__ else "MISSING"
        if value is MISSING:
            script.require(f"{expression} is MISSING")
        else:
            value = self.capture.make_proxy(value, expression, f"{cls.__name__}.{name}")
            object.__getattribute__(proxy, "__dict__").setdefault(name, value)
        external.loaded[name] = value

    def _check_write(self, proxy: object, name: str, value: object) -> None:
        """`self.weights += x` assigns the array that is already there, which is not an effect."""
        if (external := self._objects.get(id(proxy))) is not None:
            is_computed = isinstance(inspect.getattr_static(type(proxy), name, None), _DataClassAttribute)
            if not is_computed and external.loaded.get(name, MISSING) is not value:
                self._reject_write(proxy, name)

    def _reject_write(self, proxy: object, name: str) -> None:
        self.capture.abort(f"the function writes the attribute {type(proxy).__name__}.{name}")
