"""Converts an object graph to nested dicts that compare equal if types, values and aliasing are equal."""

import collections
import functools
import io
import itertools
import logging
import types

import numpy as np

ATOMIC_TYPES = (bool, int, float, complex, str, bytes, range, slice, itertools.count, itertools.repeat)
OPAQUE_TYPES = (
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    np.ufunc,
    property,
)


def take_snapshot(root, module_name, inexact_values=None):
    """Snapshot all that `root` reaches. Classes and functions are entered only if `module_name` defines them.

    If `inexact_values` is a list, floating-point values are appended to it and only their types are recorded, so that
    the caller can compare them with a tolerance.
    """
    visited = {}

    def visit(value):
        value_type = type(value)
        if value is None:
            return None
        is_numeric = value_type in (float, np.ndarray) or issubclass(value_type, np.inexact)
        if inexact_values is not None and is_numeric and (array := np.array(value)).dtype.kind in "fc":
            inexact_values.append(array)
            return f"{value_type.__name__} {array.dtype} {array.shape}"
        if value_type in ATOMIC_TYPES or issubclass(value_type, np.generic | np.dtype):
            return repr(value)
        if issubclass(value_type, BaseException):
            # Gaia's errors derive from the class that NumPy raises, and have their own messages.
            base = next(base for base in value_type.__mro__ if not base.__module__.startswith(("gaia", "xdsl")))
            return {"type": base.__name__, "args": visit(value.args) if base.__module__ == module_name else None}
        if value_type.__module__.startswith("gaia"):
            return visit(value.__wrapped__) if callable(value) else f"an instance of {value_type}"
        if not issubclass(value_type, tuple | frozenset):
            if id(value) in visited:
                return f"alias of object {visited[id(value)][0]}"
            visited[id(value)] = (len(visited), value)
        children = list_children(value, module_name)
        return {"type": value_type.__qualname__} | {str(key): visit(child) for key, child in children.items()}

    return visit(root)


def list_children(value, module_name):
    match value:
        case type():
            attributes = vars(value) if value.__module__ == module_name else {}
            return {"name": value.__name__} | {key: item for key, item in attributes.items() if key[0] != "_"}
        case types.FunctionType() if value.__globals__["__name__"] == module_name:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            attributes = {key: item for key, item in vars(value).items() if key[0] != "_"}
            return {"cells": cells, "defaults": value.__defaults__, "keywords": value.__kwdefaults__} | attributes
        case types.GeneratorType():
            return dict(value.gi_frame.f_locals) if value.gi_frame else {}
        case functools._lru_cache_wrapper():
            return {"cache_info": str(value.cache_info())}
        case np.random.Generator():
            return {"state": str(value.bit_generator.state)}
        case np.random.RandomState():
            return {"state": value.get_state()[2:]}
        case logging.Logger():
            return {"streams": [handler.stream for handler in value.handlers]}
        case io.StringIO():
            return {"text": value.getvalue(), "position": value.tell()}
        case np.ndarray():
            return {"array": f"{value.dtype} {value.shape} {value.tolist()}", "writeable": value.flags.writeable}
        case dict():
            items = {key if type(key) is str else repr(key): item for key, item in dict.items(value)}
            return {"keys": tuple(dict.keys(value))} | items | getattr(value, "__dict__", {})
        case list() | tuple() | collections.deque():
            base = next(base for base in (list, tuple, collections.deque) if isinstance(value, base))
            return dict(enumerate(base.__iter__(value))) | getattr(value, "__dict__", {})
        case set() | frozenset():
            return dict(enumerate(sorted(value, key=repr)))
        case types.ModuleType() if not value.__spec__:
            return dict(vars(value))
    if isinstance(value, OPAQUE_TYPES) or type(value).__module__.startswith(("scipy.stats", "scipy.interpolate")):
        return {}
    if type(value).__module__ == module_name:
        return {"state": object.__getstate__(value)}
    try:
        return {"state": value.__reduce_ex__(4)[1:3]}
    except TypeError:  # The object cannot be pickled.
        return dict(getattr(value, "__dict__", {}))


def find_difference(expected, actual, path=""):
    """Describe the first difference between two snapshots; None if they are equal."""
    if expected == actual:
        return None
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        key = next(key for key in expected if expected[key] != actual[key])
        return find_difference(expected[key], actual[key], f"{path}/{key}")
    return f"{path}: expected {expected!s:.300}, got {actual!s:.300}"
