"""What the expressions of a rewritten function call. Each hook records an array operation, or does what Python does.

Before Python does anything that might write to an array or run other code, the hook forces its operands and runs the
tape. Only what is known to do neither, such as arithmetic on numbers, leaves the tape pending.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from math import prod
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.frontend.allowlist import get_module_name, is_numeric_ufunc
from gaia.frontend.errors import is_library
from gaia.frontend.registry import REGISTRY
from gaia.frontend.retrace.lazy_values import LazyArray, LazyContainer, LazyMethod, force, is_lazy, resolve
from gaia.frontend.retrace.rewriter import rewrite_function
from gaia.frontend.retrace.tape import Tape, is_large_array
from gaia.frontend.retrace.transfers import Transfers
from gaia.frontend.script import MISSING
from gaia.frontend.tracer import METHODS
from gaia.frontend.trees import unpack_container

_SCALAR_TYPES = {
    NoneType,
    EllipsisType,
    bool,
    int,
    float,
    complex,
    str,
    range,
    *(dtype.type for dtype in ELEMENT_TYPES),
}
_INERT_TYPES = {*_SCALAR_TYPES, np.ndarray, slice}
"""Reading such a value runs no Python code."""
_READ_ONLY_BUILTINS = (abs, float, int, len, max, min, range)
_ARRAY_METHODS = {*METHODS, "clip", "conj", "copy", "fill", "flatten", "reshape", "transpose"}
_VIEW_ATTRIBUTES = {name: operator.attrgetter(name) for name in ("T", "mT", "real", "imag")}
_METADATA: dict[str, Callable[[Any], Any]] = {
    "shape": operator.attrgetter("shape"),
    "dtype": operator.attrgetter("dtype"),
    "ndim": lambda array_type: len(array_type.shape),
    "size": lambda array_type: prod(array_type.shape),
}
_MAX_SPECULATIVE_HOOKS = 1000
"""After so many hook calls, a helper function is rewritten only if it is passed an array that could be deferred."""


@cache
def _make_method_caller(name: str) -> Callable[..., Any]:
    return lambda array, /, *args, **kwargs: getattr(array, name)(*args, **kwargs)


def _is_inert(value: Any) -> bool:
    return type(value) in _INERT_TYPES and (type(value) is not np.ndarray or not value.dtype.hasobject)


def _is_candidate(value: Any) -> bool:
    return is_lazy(value) or is_large_array(value)


def _is_array_function(function: Any) -> bool:
    if type(function) is FunctionType:
        return function in REGISTRY or get_module_name(function) == "gaia.ops.eager"
    is_compiled = type(function) in (type(np.sum), BuiltinFunctionType)
    return function in REGISTRY if is_compiled else is_numeric_ufunc(function)


class Hooks:
    def __init__(self, tape: Tape, transfers: Transfers) -> None:
        self.call_count = 0
        self.flush = tape.flush
        self._tape = tape
        self._transfers = transfers

    def force(self, value: Any) -> Any:
        if type(value) not in _SCALAR_TYPES:
            self.flush()
        return force(value)

    def _resolve(self, value: Any) -> Any:
        return self._transfers.adopt(resolve(value))

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """For an operator, whose operands may be anything."""
        if any(map(_is_candidate, operands)) and (result := self._tape.record(function, operands, {})) is not MISSING:
            return result
        self.flush()
        return function(*[force(self._transfers.adopt(operand)) for operand in operands])

    def pack(self, display: Any) -> Any:
        """`display` is a new tuple, list or dict."""
        keys, items = unpack_container(display) or (None, ())
        return LazyContainer(type(display), keys, list(items)) if any(map(is_lazy, items)) else display

    def get_iterable(self, value: Any) -> Any:
        """What to iterate over or unpack, where the targets may hold lazy values."""
        return value if type(resolve(value)) in (LazyContainer, tuple) else self.force(value)

    def operate(self, name: str, *operands: Any) -> Any:
        self.call_count += 1
        if all(_is_inert(operand) and not is_large_array(operand) for operand in operands):
            return getattr(operator, name)(*operands)
        return self._apply(getattr(operator, name), *operands)

    def operate_in_place(self, name: str, target: Any, value: Any) -> Any:
        if type(target) in _SCALAR_TYPES:
            return self.operate(name, target, value)
        self.call_count += 1
        return self._apply(getattr(operator, name), target, value)

    def get_attribute(self, owner: Any, name: str) -> Any:
        self.call_count += 1
        owner = self._resolve(owner)
        cls = type(owner)
        if issubclass(cls, LazyArray) and name in _METADATA:
            return _METADATA[name](owner.array_type)
        if issubclass(cls, LazyArray) or cls is np.ndarray:
            if name in _ARRAY_METHODS:
                return LazyMethod(owner, name, _make_method_caller(name))
            if cls is np.ndarray and (name in _METADATA or name in _VIEW_ATTRIBUTES):
                return getattr(owner, name)
            if name in _VIEW_ATTRIBUTES:
                return self._apply(_VIEW_ATTRIBUTES[name], owner)
        elif cls is LazyContainer and hasattr(owner.cls, "__dataclass_fields__"):
            definition = getattr(owner.cls, name, None)
            if name in owner.keys and not isinstance(definition, property):
                return owner.items[owner.keys.index(name)]
        elif _has_plain_attribute(owner, name):
            return getattr(owner, name)
        return getattr(self.force(owner), name)

    def get_item(self, container: Any, key: Any) -> Any:
        self.call_count += 1
        container = self._resolve(container)
        cls = type(container)
        if cls is LazyContainer and type(key) in (int, str):
            if container.cls is dict and key in container.keys:
                return container.items[container.keys.index(key)]
            if container.cls in (tuple, list) and type(key) is int and abs(key) < len(container.items):
                return container.items[key]
        elif cls in (np.ndarray, tuple, list, dict) and all(map(_is_inert, key if type(key) is tuple else [key])):
            return container[key]
        return self._apply(operator.getitem, container, key)

    def set_item(self, value: Any, container: Any, key: Any) -> None:
        self.call_count += 1
        container = self._resolve(container)
        if issubclass(type(container), LazyArray):
            self._apply(operator.setitem, container, key, value)
        else:
            self.flush()
            force(container)[force(key)] = force(value)

    def load_item_target(self, container: Any, key: Any) -> tuple[Any, Callable[[Any], None]]:
        """The value of an augmented assignment's target, and the function that stores the new one."""
        return self.get_item(container, key), lambda value: self.set_item(value, container, key)

    def load_attribute_target(self, owner: Any, name: str) -> tuple[Any, Callable[[Any], None]]:
        return self.get_attribute(owner, name), lambda value: setattr(self.force(owner), name, force(value))

    def update_target(self, name: str, target: tuple[Any, Callable[[Any], None]], value: Any) -> None:
        current, store = target
        updated = self.operate_in_place(name, current, value)
        store(current if updated is self._resolve(current) else updated)

    def bind_call(self, function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A function of no arguments that gives the result of the call."""
        self.call_count += 1
        arguments = (*args, *kwargs.values())
        if type(function) is LazyMethod:
            recorded = self._record_call(function.function, (function.owner, *args), kwargs)
        elif _is_array_function(function):
            recorded = self._record_call(function, args, kwargs)
        else:
            recorded = self._call_builtin(function, args) if not kwargs else MISSING
        if recorded is not MISSING:
            return lambda: recorded
        may_defer = self.call_count < _MAX_SPECULATIVE_HOOKS or any(map(_is_candidate, arguments))
        if may_defer and (rewritten := self.rewrite(function)) is not None:
            return partial(rewritten, *args, **kwargs)
        self.flush()
        return partial(
            force(function), *map(force, args), **{name: force(argument) for name, argument in kwargs.items()}
        )

    def _record_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_candidate = any(
            _is_candidate(argument) or type(argument) in (tuple, list) for argument in (*args, *kwargs.values())
        )
        return self._tape.record(function, args, kwargs) if has_candidate else MISSING

    def _call_builtin(self, function: Any, args: tuple[Any, ...]) -> Any:
        """`MISSING` unless `function` is a builtin that only reads these arguments."""
        if not (any(function is candidate for candidate in _READ_ONLY_BUILTINS) or _is_math_function(function)):
            return MISSING
        if function is abs and len(args) == 1:
            return self.operate("abs", *args)
        if function is len and len(args) == 1 and issubclass(type(array := self._resolve(args[0])), LazyArray):
            return array.array_type.shape[0] if array.array_type.shape else MISSING
        return function(*args) if all(map(_is_inert, args)) else MISSING

    def rewrite(self, function: Any) -> Callable[..., Any] | None:
        """The version of a function or a method of the user's that takes and returns lazy values."""
        if type(function) is MethodType:
            rewritten = self.rewrite(function.__func__)
            return rewritten and MethodType(rewritten, function.__self__)
        if type(function) is FunctionType and not is_library(get_module_name(function)):
            return rewrite_function(function, self)
        if type(function).__module__ == "gaia.frontend.jit" and self._transfers.home is not None:
            return self.rewrite(function.__wrapped__)  # Its own call would take the arrays from the host.
        return None


def _is_math_function(function: Any) -> bool:
    return type(function) is BuiltinFunctionType and function.__self__ is math


def _has_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no Python code."""
    cls = type(owner)
    if cls is ModuleType:
        return name in vars(owner)
    attribute_lookup: object = cls.__getattribute__
    if is_lazy(owner) or attribute_lookup is not object.__getattribute__:
        return False
    definition = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)
    if definition is MISSING:
        return bool(cls.__dictoffset__) and name in vars(owner)
    return type(definition) is FunctionType or _is_inert(definition)
