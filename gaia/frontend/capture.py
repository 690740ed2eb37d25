"""A speculative trace: the user's function runs on proxies, so that it can read nothing unguarded and change nothing.

Every object from outside reaches the function through `Capture.make_proxy`, with its *source*: the expression by which
the script finds it again in each call. What is not on the allow-list gets an opaque proxy, whose first use aborts the
trace. Nothing real has changed by then, so the call can start again without replay.
"""

from __future__ import annotations

import dataclasses
import operator
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.frontend import allowlist, library_proxies
from gaia.frontend.allowlist import CONTAINER_TYPES, NAMESPACE_TYPES, get_module_name, is_constant
from gaia.frontend.builtin_proxies import BUILTIN_PROXIES
from gaia.frontend.class_proxies import ClassProxies, can_copy_class
from gaia.frontend.effects import call_without_effects
from gaia.frontend.error_state import traps_float_errors
from gaia.frontend.errors import get_user_location, is_library
from gaia.frontend.externals import ArgumentPassing, Externals
from gaia.frontend.function_proxies import FunctionProxies, get_cell_contents
from gaia.frontend.proxy import Opaque, reject_opaque
from gaia.frontend.script import Script
from gaia.frontend.trace import Trace
from gaia.frontend.trees import list_items
from gaia.frontend.values import constant
from gaia.runtime.arrays import is_array
from gaia.runtime.device import DeviceArray

_PROXY_ERRORS = (AttributeError, NameError, TypeError)
"""What Python itself may raise for a proxy where it would not for the real object."""


class ProxyRecord(NamedTuple):
    real: Any
    proxy: Any
    source: str


def is_traceable_array(value: Any) -> bool:
    """A subclass of `np.ndarray` may have arithmetic of its own, and gives its class to results."""
    cls = type(value)
    if issubclass(cls, np.ndarray):
        return cls in (np.ndarray, np.memmap) and value.dtype.newbyteorder("=") in ELEMENT_TYPES
    return cls is DeviceArray or (hasattr(cls, "__dlpack__") and is_array(value))


def _find_errstate_decorator(value: Any) -> np.errstate | None:
    """The `np.errstate` that made `value`, as in `@np.errstate(all="ignore")`."""
    cells = value.__closure__ if type(value) is FunctionType and hasattr(value, "__wrapped__") else None
    return next((value for value in map(get_cell_contents, cells or ()) if type(value) is np.errstate), None)


class Capture(Trace):
    def __init__(self, script: Script, passing: ArgumentPassing, exact_types: bool) -> None:
        super().__init__(script)
        self.exact_types = exact_types
        """Whether traced code gets the real number types and ufuncs, as `is` and `match` need, in place of proxies."""
        self.has_type_proxies = False
        self.externals = Externals(self, passing)
        self.classes = ClassProxies(self)
        self.functions = FunctionProxies(self)
        self.proxied: dict[int, ProxyRecord] = {}
        """By the id of the real object."""
        self.sources: dict[int, str] = {}
        """By the id of the proxy."""
        self._exit_checks: list[Callable[[], None]] = []
        self._outer_exception = sys.exception()

    def make_proxy(self, value: Any, source: str, description: str, location: LocationAttr = UNKNOWN_LOC) -> Any:
        """What traced code sees in place of `value`. `description` and `location` are for the reason of an abort."""
        script = self.script
        if is_constant(value):
            script.expect(source, value)
            return value
        if (known := self.proxied.get(id(value))) is not None:
            script.require(f"{source} is {known.source}")
            return known.proxy
        if (proxy := self._proxy_by_identity(value)) is not None:
            script.require(f"{source} is {script.bind(value)}")
            return self.register(value, script.bind(value), proxy)
        source = script.let(source)
        if issubclass(type(value), type):  # `isinstance` can tell one opaque class from another.
            script.require(f"{source} is {script.bind(value)}")
        elif not script.is_bound(source):
            script.require(f"type({source}) is {script.bind(type(value))}")
        register = partial(self.register, value, source)
        if type(value) in CONTAINER_TYPES:
            return self._copy_container(value, source, description, location, register)
        if type(value) is FunctionType and not is_library(get_module_name(value)):
            return self.functions.copy_function(value, source, register)
        proxy = self._proxy_by_structure(value, source, description)
        return register(Opaque(description) if proxy is None else proxy)

    def register(self, real: Any, source: str, proxy: Any) -> Any:
        self.proxied[id(real)] = ProxyRecord(real, proxy, source)
        self.sources.setdefault(id(proxy), source)
        return proxy

    def _proxy_by_identity(self, value: Any) -> Any:
        """For modules, classes and library functions. None for anything else."""
        cls = type(value)
        if cls is ModuleType:
            return library_proxies.ModuleProxy(value, self)
        if id(value) in BUILTIN_PROXIES:
            return BUILTIN_PROXIES[id(value)]
        if (proxy := library_proxies.find_type_proxy(value)) is not None:
            self.has_type_proxies |= not self.exact_types
            return value if self.exact_types else proxy
        if allowlist.is_pure(value):
            return value
        if issubclass(cls, type) and can_copy_class(value):
            return self.classes.copy_class(value)
        return library_proxies.find_function_proxy(value)

    def _proxy_by_structure(self, value: Any, source: str, description: str) -> Any:
        """For objects that are guarded by their parts. None if `value` is not understood."""
        cls = type(value)

        def proxy_attribute(name: str) -> Any:
            return self.make_proxy(getattr(value, name), f"{source}.{name}", description)

        if is_traceable_array(value):
            return self.externals.capture(source, value)
        if cls is tuple:
            return tuple(self._proxy_items(value, source, description))
        if cls is MethodType:
            return MethodType(proxy_attribute("__func__"), proxy_attribute("__self__"))
        if cls is partial:
            return partial(proxy_attribute("func"), *proxy_attribute("args"), **proxy_attribute("keywords"))
        if cls is property:
            return property(proxy_attribute("fget"), proxy_attribute("fset"))
        if cls is staticmethod or cls is classmethod:
            return cls(proxy_attribute("__func__"))
        if cls.__module__ == "gaia.frontend.jit":  # Its body becomes part of this program.
            return proxy_attribute("__wrapped__")
        if (errstate := _find_errstate_decorator(value)) is not None:
            self.script.require(f"{source} is {self.script.bind(value)}")
            return None if errstate(traps_float_errors)() else errstate(proxy_attribute("__wrapped__"))
        if allowlist.is_pure(cls) and dataclasses.is_dataclass(cls):
            return cls(*(proxy_attribute(field.name) for field in dataclasses.fields(cls)))
        if cls in NAMESPACE_TYPES or (can_copy_class(cls) and not issubclass(cls, BaseException)):
            items = self._proxy_items(value, source, description) if issubclass(cls, tuple) else None
            return self.classes.make_object_proxy(value, source, items)
        return None

    def _proxy_items(self, container: Any, source: str, description: str) -> Sequence[Any]:
        """The proxies of `list_items(container)`."""
        script = self.script
        items = list_items(container)
        if not items and type(container) in CONTAINER_TYPES:
            script.require(f"not {source}")
            return items
        name = script.let(script.call(list_items, source))
        if is_constant(items):
            script.expect(name, items)
            return items
        script.require(f"len({name}) == {len(items)}")
        return [self.make_proxy(item, f"{name}[{n}]", f"an item of {description}") for n, item in enumerate(items)]

    def _copy_container(
        self, real: Any, source: str, description: str, location: LocationAttr, register: Callable[[Any], Any]
    ) -> Any:
        if type(real) is set and not is_constant(list_items(real)):  # A copy would iterate in another order.
            return register(Opaque(description))
        copy = register(real.copy())
        items = self._proxy_items(real, source, description)
        if type(real) is defaultdict:
            copy.default_factory = self.make_proxy(real.default_factory, f"{source}.default_factory", description)
        if isinstance(real, dict):
            copy.clear()
            copy.update(zip(items[: len(real)], items[len(real) :], strict=True))
        elif type(real) is not set:
            copy.clear()
            copy.extend(items)
        self.forbid_writes(partial(list_items, copy), f"the {type(real).__name__} '{description}'", location)
        return copy

    def at_exit(self, check: Callable[[], None]) -> None:
        self._exit_checks.append(check)

    def forbid_writes(
        self, read_state: Callable[[], tuple[Any, ...]], description: str, location: LocationAttr = UNKNOWN_LOC
    ) -> None:
        """Abort at the end of the trace unless `read_state` still gives the same objects."""
        before = read_state()
        location = get_user_location() if location == UNKNOWN_LOC else location

        def check() -> None:
            after = read_state()
            if len(after) != len(before) or not all(map(operator.is_, before, after)):
                self.abort(f"the function writes to {description}", location)

        self.at_exit(check)

    def check_exit(self) -> None:
        """Abort unless the function has left all proxies as it found them."""
        if self.aborted is not None:
            raise self.aborted
        for check in self._exit_checks:
            check()

    def release(self) -> None:
        """The trace is full of cycles, and must not keep the caller's objects until the next collection."""
        for collection in (self.feeds, self.externals.arrays, self.proxied, self._exit_checks):
            collection.clear()
        self.classes.release()
        self._outer_exception = None

    def check_handler(self) -> None:
        """Abort if the function is handling an exception that it might not have met without tracing."""
        if (error := sys.exception()) is self._outer_exception or error is None:
            return
        if self.aborted is not None:
            raise self.aborted
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, _PROXY_ERRORS) or any(is_library(frame.f_globals.get("__name__")) for frame in frames):
            self.abort(f"the function catches an exception from traced code: {getattr(error, 'cause', error)}")

    def get_real_class(self, cls: Any) -> Any:
        if type(cls) is Opaque:
            real = next((record.real for record in self.proxied.values() if record.proxy is cls), None)
            return real if issubclass(type(real), type) and is_library(get_module_name(real)) else reject_opaque(cls)
        return self.classes.get_real_class(cls)

    def get_numpy(self) -> Any:
        return self.make_proxy(np, self.script.bind(np), "numpy")

    def require_pure(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_without_effects, function, lambda value: id(value) in self.sources)

    def wrap_library_result(self, value: Any) -> Any:
        return library_proxies.wrap_result(value)

    def foreign_array(self, value: Any) -> Any:
        """All arrays from outside are traced, so this one was made by the function from constants."""
        if type(value) is Opaque:
            reject_opaque(value)
        if type(value) is not np.ndarray:
            self.abort(f"Gaia cannot compile array arithmetic with a {type(value).__name__}")
        return constant(value)
