"""What traced code sees in place of modules, NumPy, SciPy and `math`. The real ones are never changed.

NumPy's protocols dispatch only on traced arguments, so `np.zeros(n)` and `np.asarray(x)` need a proxy.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.frontend import allowlist
from gaia.frontend.arithmetic import UFUNCS
from gaia.frontend.error_state import SILENT_MODES, TRAP_CAUSE
from gaia.frontend.errors import is_library
from gaia.frontend.numpy.checks import convert_python_number
from gaia.frontend.numpy.index_tricks import SUBSCRIPTS
from gaia.frontend.numpy.python_ints import convert_to_int
from gaia.frontend.numpy.python_numbers import call_math
from gaia.frontend.proxy import LibraryProxy, unwrap_proxy
from gaia.frontend.registry import REGISTRY, Traced, call, evaluate_now, has_traced
from gaia.frontend.scalars import are_on_host, compute_on_host
from gaia.frontend.script import MISSING
from gaia.frontend.trace import Known, get_current_trace
from gaia.frontend.trees import flatten
from gaia.frontend.values import as_array

if TYPE_CHECKING:
    from gaia.frontend.capture import Capture

_UFUNC_METHODS = ("reduce", "accumulate", "outer", "at")
_MATH_AS_UFUNC = {
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos", "cosh", "degrees", "exp",
    "exp2", "expm1", "fabs", "fmod", "hypot", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "pow",
    "radians", "sin", "sinh", "sqrt", "tan", "tanh",
}  # fmt: skip
_UNGUARDED_PACKAGES = {"gaia", "math", "ml_dtypes", "numpy", "scipy"}
"""Their attributes are taken never to be rebound."""


class ModuleProxy(LibraryProxy):
    def __init__(self, module: ModuleType, capture: Capture) -> None:
        vars(self).update(__real__=module, _capture=capture)

    def __getattr__(self, name: str) -> Any:
        module, capture = self.__real__, self._capture
        script = capture.script
        description = f"{module.__name__}.{name}"
        if module.__name__.partition(".")[0] in _UNGUARDED_PACKAGES:
            value = getattr(module, name)
            source = script.bind(value)
        else:
            source = f"{script.bind(vars(module))}.get({script.bind(name)}, MISSING)"
            if (value := vars(module).get(name, MISSING)) is MISSING:
                script.require(f"{source} is MISSING")
                if "__getattr__" in vars(module):
                    capture.abort(f"{description} is not known to be pure")
                raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
        vars(self)[name] = proxy = capture.make_proxy(value, source, description)
        return proxy


class CallableProxy(LibraryProxy):
    def __init__(self, real: Any, on_call: Callable[..., Any]) -> None:
        vars(self).update(__real__=real, _on_call=on_call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return wrap_result(getattr(self.__real__, name))

    def __eq__(self, other: object) -> bool:
        return bool(self.__real__ == unwrap_proxy(other))

    def __hash__(self) -> int:
        return hash(self.__real__)


class TypeProxy(CallableProxy):
    """For `float`, `np.float32` and the like, whose calls would otherwise demand a traced value's contents."""

    @property
    def dtype(self) -> Any:
        return np.dtype(self.__real__)

    def __getitem__(self, parameter: Any) -> Any:
        return self.__real__[parameter]

    def __or__(self, other: Any) -> Any:
        return self.__real__ | unwrap_proxy(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__real__


class UfuncProxy(CallableProxy):
    """NumPy does not look for traced values inside a list, as in `np.maximum.reduce([x, y])`."""

    def __init__(self, ufunc: np.ufunc) -> None:
        super().__init__(ufunc, partial(_call_ufunc, ufunc, "__call__"))

    def __getattr__(self, name: str) -> Any:
        return partial(_call_ufunc, self.__real__, name) if name in _UFUNC_METHODS else getattr(self.__real__, name)


class ObjectProxy(LibraryProxy):
    """An object that the function made from constants, such as a seeded generator or a polynomial."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = evaluate_now(getattr, self, name)
        for array in flatten(value)[0]:
            if isinstance(array, Traced):
                array.freeze()  # It is a copy of the object's array.
        return value

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = evaluate_now(list, self)
        return iter(items)


def _make_forwarder(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: evaluate_now(function, *args, **kwargs)


_FORWARDED: tuple[Callable[..., Any], ...] = (*UFUNCS, operator.call, operator.getitem, bool, len)
for _function in _FORWARDED:
    setattr(ObjectProxy, f"__{_function.__name__.rstrip('_')}__", _make_forwarder(_function))


class SubscriptProxy(LibraryProxy):
    """For `np.mgrid` and the like."""

    def __getitem__(self, key: Any) -> Any:
        return SUBSCRIPTS[self.__real__](key)


class DistributionProxy(LibraryProxy):
    """A distribution of `scipy.stats`, of which only the deterministic methods are pure."""

    def __getattr__(self, name: str) -> Any:
        if name not in allowlist.DISTRIBUTION_METHODS:
            self._reject(f"the method {name} of a distribution")
        return _make_forwarder(getattr(self.__real__, name))

    def __call__(self, *_: Any, **__: Any) -> Any:
        self._reject("a frozen distribution")


def wrap_result(value: Any) -> Any:
    """For what a library gives that is not a numeric array."""
    if allowlist.is_constant(value) or allowlist.is_pure(value) or _is_proxied(value):
        return value
    owner = getattr(value, "__self__", value)
    if (
        type(owner) in allowlist.SEEDED_TYPES
        or allowlist.is_array_function(type(owner))
        or allowlist.is_array_function(owner)
    ):
        return ObjectProxy(value)
    if owner is not value and (owner in _TYPE_PROXIES or allowlist.is_pure(owner)):
        return value
    return get_current_trace().abort(f"Gaia cannot trace a {type(value).__name__} that a library returns")


def _is_proxied(value: Any) -> bool:
    """Whether a library has handed back one of the function's own objects, which is traced or a proxy already."""
    return not is_library(allowlist.get_module_name(value)) or type(value).__module__.startswith("gaia.")


def _call_ufunc(ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Traced):
        return args[0].__array_ufunc__(ufunc, method, *args, **kwargs)
    if has_traced(args, kwargs) and not are_on_host(args):
        return call(getattr(np.ufunc, method), ufunc, *args, **kwargs)
    function = getattr(ufunc, method)
    return function(*args, **kwargs) if has_traced(args, kwargs) else evaluate_now(function, *args, **kwargs)


def _convert_number(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not has_traced(args):
        return cls(*args, **kwargs)
    if are_on_host(args):
        return compute_on_host(cls, *args)
    array = as_array(args[0])
    is_python = cls in (int, float, complex)
    if len(args) > 1 or (is_python and (array.ndim or array.known is Known.NOW)):
        return cls(*args)
    if cls is int:
        return convert_to_int(array)
    return convert_python_number(array, np.dtype(cls)).astype(cls).as_result(weak=is_python)


_NUMBER_TYPES: list[type] = [int, float, complex, *(dtype.type for dtype in ELEMENT_TYPES)]
_TYPE_PROXIES = {cls: TypeProxy(cls, partial(_convert_number, cls)) for cls in _NUMBER_TYPES}
_TYPE_PROXIES[np.ndarray] = TypeProxy(np.ndarray, partial(call, np.empty))


def find_type_proxy(value: Any) -> CallableProxy | None:
    """For number types, `np.ndarray` and ufuncs, which are pure but trace better through a proxy."""
    if allowlist.is_numeric_ufunc(value):
        return UfuncProxy(value)
    return _TYPE_PROXIES.get(value) if type(value) is type else None


def _call_array_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Traced):
        return args[0].__array_function__(function, (), args, kwargs)
    entry = REGISTRY.get(function)
    is_traced = entry is not None and (entry.creates or has_traced(args, kwargs))
    return call(function, *args, **kwargs) if is_traced else evaluate_now(function, *args, **kwargs)


def _call_math(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and has_traced(args):
        if are_on_host(args):
            return compute_on_host(function, *args)
        name = function.__name__
        if name in _MATH_AS_UFUNC and getattr(np, name).nin == len(args) and not any(map(np.ndim, args)):
            return call_math(function, *args)
    return function(*args, **kwargs)


def _call_seeded(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    seed = args[0] if args else next((kwargs[name] for name in ("seed", "entropy") if name in kwargs), None)
    if seed is None:
        get_current_trace().abort(f"{function.__name__} without a seed gives other random numbers in each call")
    return evaluate_now(function, *args, **kwargs)


def _call_errstate(**modes: Any) -> Any:
    if not SILENT_MODES.issuperset(modes.values()):
        get_current_trace().abort(TRAP_CAUSE)
    return np.errstate(**modes)


def find_function_proxy(value: Any) -> Any:
    """None unless `value` is a function or an object of a library that is on the allow-list."""
    if type(value) is BuiltinFunctionType and value.__self__ is math:
        return CallableProxy(value, partial(_call_math, value))
    if any(value is cls for cls in allowlist.SEEDED_TYPES):
        return TypeProxy(value, partial(_call_seeded, value))
    if value is np.errstate:
        return CallableProxy(value, _call_errstate)
    if any(value is candidate for candidate in SUBSCRIPTS):
        return SubscriptProxy(value)
    if allowlist.is_distribution(value):
        return DistributionProxy(value)
    return CallableProxy(value, partial(_call_array_function, value)) if allowlist.is_array_function(value) else None
