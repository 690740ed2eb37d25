"""The registry of traced implementations of NumPy's functions, and the dispatch to them."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gaia.dialects.errors import GaiaError
from gaia.frontend.errors import find_library_call, is_called_by_user
from gaia.frontend.proxy import unwrap_proxy
from gaia.frontend.trace import get_current_trace
from gaia.frontend.trees import flatten, map_leaves, unflatten

Function = Callable[..., Any]

NO_VALUE = inspect.signature(np.sum).parameters["initial"].default
"""NumPy's default for an optional parameter that was not given."""
_IGNORED_KEYWORDS = ("subok", "like", "device")


@dataclass(frozen=True)
class RegistryEntry:
    implementation: Function
    topic: str
    """The heading in the manual."""
    creates: bool = False
    """Whether the function is traced even with no traced argument, so that its array is made on the device."""
    handles_out: bool = False
    """Whether the implementation takes `out` itself. Otherwise that is assigned afterwards."""
    accumulates: bool = False
    """Whether the function works in the dtype of `out`, where that is wider than its array's."""


REGISTRY: dict[Function, RegistryEntry] = {}


@dataclass(frozen=True)
class Topic:
    name: str

    def __call__[FunctionT: Function](self, *functions: Any, **flags: bool) -> Callable[[FunctionT], FunctionT]:
        """Decorates the implementation of `functions`. The `flags` are those of `RegistryEntry`."""

        def register(implementation: FunctionT) -> FunctionT:
            REGISTRY.update(dict.fromkeys(functions, RegistryEntry(implementation, self.name, **flags)))
            return implementation

        return register


class Traced:
    """The base class of traced values. NumPy's dispatch protocols forward calls on them to `REGISTRY`."""

    __slots__ = ()
    __array_priority__ = 1000

    def contents(self, purpose: str) -> Any:
        """The concrete value, if it is available at trace time. Otherwise `purpose` completes the error message."""
        raise NotImplementedError

    @property
    def apparent_type(self) -> type:
        """The type that the user's code would see without tracing."""
        return np.ndarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`apparent_type` for the user's code, so that class patterns match, and the real type for Gaia's code."""
        return self.apparent_type if is_called_by_user() else type(self)

    def __repr__(self) -> str:
        return repr(self.contents("it cannot be formatted")) if is_called_by_user() else self.describe()

    def __str__(self) -> str:
        return str(self.contents("it cannot be formatted")) if is_called_by_user() else self.describe()

    def __format__(self, specification: str) -> str:
        is_needed = specification or is_called_by_user()
        return format(self.contents("it cannot be formatted"), specification) if is_needed else self.describe()

    def describe(self) -> str:
        """A short description for error messages."""
        return "<traced array>"

    def freeze(self) -> None:
        """Make later writes to this value's memory raise an error."""

    def materialize(self) -> Any:
        """This value as a `Tracer`. Subclasses with another representation implement it."""
        raise NotImplementedError

    def __array_function__(self, function: Function, _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call(getattr(np.ufunc, method), ufunc, *inputs, **kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return get_current_trace().get_numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        purpose = f"Gaia cannot compile {find_library_call() or 'this code'}, which needs it as a NumPy array"
        return np.array(self.contents(purpose), dtype, copy=True if copy else None)

    def __bool__(self) -> bool:
        advice = "use np.where, gaia.ops.cond or gaia.ops.while_loop"
        return bool(self.contents(f"Python's if, while, and, or and not cannot branch on it: {advice}"))

    def __index__(self) -> int:
        advice = "pass a Python int, index with `start + np.arange(size)`, or use gaia.ops.fori_loop"
        index: int = self.contents(f"it cannot be a size, a slice bound or a Python index: {advice}").__index__()
        return index

    def __int__(self) -> int:
        return int(self.contents("it cannot become a Python int: use .astype(int)"))

    def __float__(self) -> float:
        return float(self.contents("it cannot become a Python float: use NumPy's functions on it"))

    def __complex__(self) -> complex:
        return complex(self.contents("it cannot become a Python complex: use NumPy's functions on it"))


def get_public_name(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    return str(name) if isinstance(function, np.ufunc) else f"{module}.{name}"


def has_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Traced) for leaf in flatten(trees)[0])


@cache
def _find_out_parameter(function: Function) -> tuple[int, list[str]]:
    """The index of `out`, and the parameter names from `out` on, which implementations take as keywords."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return sys.maxsize, []
    names = [name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (sys.maxsize, [])


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the traced implementation of the NumPy `function`, or evaluate it now if it has none."""
    if (entry := REGISTRY.get(function)) is None:
        return evaluate_now(function, *args, **kwargs)
    if len(args) > 1 and not entry.handles_out:
        out_index, names = _find_out_parameter(function)
        args, kwargs = args[:out_index], dict(zip(names, args[out_index:], strict=False)) | kwargs
    if not kwargs:
        return entry.implementation(*args)
    kwargs = {name: value for name, value in kwargs.items() if value is not NO_VALUE and name not in _IGNORED_KEYWORDS}
    out = None if entry.handles_out else kwargs.pop("out", None)
    if out is None:
        return entry.implementation(*args, **kwargs)
    (out,) = out if isinstance(out, tuple) else (out,)
    if entry.accumulates and args:
        index = int(isinstance(args[0], np.ufunc))
        array = call(np.asarray, args[index])
        args = (*args[:index], array.astype(np.result_type(array.dtype, out.dtype)), *args[index + 1 :])
    result = entry.implementation(*args, **kwargs)
    if np.shape(out) != result.shape:
        raise ValueError(f"the output must have shape {result.shape}, not {np.shape(out)}")
    call(np.copyto, out, result, "unsafe")
    return out


def evaluate_now(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Constant-fold `function` by calling it on the contents of its arguments, which must be known at trace time."""
    trace = get_current_trace()

    def get_contents(leaf: Any) -> Any:
        if isinstance(leaf, Traced):
            return leaf.contents(f"Gaia cannot compile {get_public_name(function)}{_ADVICE.get(function, '')}")
        return unwrap_proxy(leaf)

    def wrap_result(leaf: Any) -> Any:
        if type(leaf) is not np.ndarray or leaf.dtype.kind not in "biufc":
            return trace.wrap_library_result(leaf)
        array = call(np.array, ConstantArray(leaf))
        if any(type(operand) is np.ndarray and np.may_share_memory(operand, leaf) for operand in inputs):
            # NumPy's result is a view, and this one is a copy, so a write to either would not reach the other.
            for operand in (array, *leaves):
                if isinstance(operand, Traced):
                    operand.freeze()
        return array

    leaves, structure = flatten((args, kwargs))
    inputs = list(map(get_contents, leaves))
    args, kwargs = unflatten(structure, inputs)
    result = function(*args, **kwargs)
    inputs_after, structure_after = flatten((args, kwargs))
    if structure_after != structure or not all(map(operator.is_, inputs, inputs_after)):
        raise make_unsupported_error(f"{get_public_name(function)}, which changes its argument")
    return map_leaves(wrap_result, result)


class ConstantArray:
    """Marks an array that was computed at trace time, and that no other code can modify."""

    def __init__(self, array: Any) -> None:
        self.array = array


DATA_DEPENDENT = "the shape of its result depends on data; keep the full shape and mask with np.where"
_ADVICE: dict[Function, str] = dict.fromkeys(
    (np.argwhere, np.unique, np.extract, np.compress, np.trim_zeros), f": {DATA_DEPENDENT}"
)


def make_unsupported_error(description: str) -> GaiaError:
    return GaiaError(f"Gaia cannot compile {description}")
