"""What is known to be immutable or pure. A function that uses anything else from a library is not replayed."""

from __future__ import annotations

import argparse
import bisect
import builtins
import collections
import copy
import dataclasses
import functools
import heapq
import inspect
import operator
import typing
from enum import Enum
from fractions import Fraction
from types import EllipsisType, FunctionType, NoneType, NotImplementedType, SimpleNamespace
from typing import Any

import numpy as np
from xdsl.ir import Operation

from gaia.frontend.errors import is_library
from gaia.frontend.registry import REGISTRY

CONTAINER_TYPES = (list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict)
NAMESPACE_TYPES = (SimpleNamespace, argparse.Namespace)
SEEDED_TYPES = (
    np.random.default_rng, np.random.Generator, np.random.RandomState, np.random.SeedSequence, np.random.MT19937,
    np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64,
)  # fmt: skip
"""Pure when they are given a seed."""
DISTRIBUTION_METHODS = {"cdf", "isf", "logcdf", "logpdf", "logpmf", "logsf", "pdf", "pmf", "ppf", "sf"}

_IMMUTABLE_TYPES = {NoneType, EllipsisType, NotImplementedType, bool, int, float, complex, str, bytes, range, Fraction}
_HEAP_TYPE_FLAG = 1 << 9
_BUILTIN_NAMES = """
    abs all any ascii bin bool bytes chr dict divmod enumerate filter format frozenset hex iter len list map max min
    next object oct ord pow range repr reversed round set slice sorted str sum super tuple zip
"""
_PURE_OBJECTS = (
    *(getattr(builtins, name) for name in _BUILTIN_NAMES.split()),
    *(getattr(operator, name) for name in operator.__all__ if not name.startswith("is_")),
    *CONTAINER_TYPES, *NAMESPACE_TYPES, Fraction, collections.Counter,
    bisect.bisect_left, bisect.bisect_right, bisect.insort, copy.copy, copy.deepcopy, dataclasses.replace,
    functools.partial, functools.reduce, functools.wraps, object.__new__, tuple.__new__, typing.cast,
    heapq.heapify, heapq.heappop, heapq.heappush, heapq.nlargest, heapq.nsmallest,
    np.dtype, np.finfo, np.iinfo, np.index_exp, np.ndindex, np.s_, np.ufunc,
)  # fmt: skip
_PURE_IDS = set(map(id, _PURE_OBJECTS))
_PURE_MODULES = {"cmath", "collections.abc", "itertools", "numbers"}
_COMPILER_MODULES = ("gaia.ops", "gaia.frontend", "gaia.dialects.dense", "gaia.dialects.elements")

_ARRAY_FUNCTIONS = (
    np.bincount, np.broadcast_shapes, np.fromiter, np.isdtype, np.issubdtype, np.lexsort, np.min_scalar_type,
    np.ndenumerate, np.packbits, np.poly1d, np.promote_types, np.ravel_multi_index, np.unpackbits, np.unravel_index,
    np.vectorize,
)  # fmt: skip
_ARRAY_MODULES = (
    *(f"numpy._core.{name}" for name in ("einsumfunc", "fromnumeric", "function_base", "numeric.", "shape_base")),
    *(
        f"numpy.lib._{name}_impl"
        for name in (
            "arraypad", "arraysetops", "function_base", "histograms", "index_tricks", "nanfunctions", "polynomial",
            "scimath", "shape_base", "twodim_base", "type_check", "ufunclike",
        )
    ),
    "numpy.fft.", "numpy.linalg.", "numpy.polynomial.", "scipy.constants.", "scipy.fft._basic", "scipy.fft._helper",
    "scipy.fft._realtransforms", "scipy.integrate.", "scipy.interpolate.", "scipy.linalg.", "scipy.ndimage.",
    "scipy.signal.", "scipy.spatial.distance.", "scipy.special._basic", "scipy.special._logsumexp",
    "scipy.special._orthogonal", "scipy.special._spherical_bessel",
)  # fmt: skip
"""Prefixes of the modules whose functions compute arrays from their arguments alone."""
_DISTRIBUTION_MODULES = ("scipy.stats._continuous_distns", "scipy.stats._discrete_distns")
_RANDOM_PARAMETERS = {"random_state", "rng", "seed"}


def is_constant(value: object) -> bool:
    """Whether `value` is immutable all the way down, and runs none of the user's code."""
    cls = type(value)
    if cls in _IMMUTABLE_TYPES or cls is np.finfo or cls is np.iinfo:
        return True
    if cls is tuple or cls is frozenset:
        return all(map(is_constant, typing.cast(tuple[object, ...], value)))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(cls, np.generic | np.dtype):
        return cls is not np.void and is_library_class(cls)
    return issubclass(cls, Enum) and is_plain_enum(cls)


def is_plain_enum(cls: type[Enum]) -> bool:
    """Whether its members are constants, and it has no methods of the user's."""
    entries = [entry for base in cls.__mro__ if not is_library_class(base) for entry in vars(base).items()]
    has_methods = any(
        not is_library(getattr(getattr(value, "fget", value), "__module__", None))
        for _, value in entries
        if isinstance(value, FunctionType | property | classmethod | staticmethod)
    )
    return not has_methods and all(is_constant(member.value) for member in cls)


def get_module_name(value: Any) -> str:
    """The module that defines a function or a class, or else the class of `value`."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    cls = value if issubclass(type(value), type) else type(value)
    # A class that `exec` defines in a namespace with no name takes that of the builtins.
    is_anonymous = (
        cls.__module__ == "builtins" and cls.__flags__ & _HEAP_TYPE_FLAG and cls.__name__ not in vars(builtins)
    )
    return "__main__" if is_anonymous else str(cls.__module__)


def is_library_class(cls: type) -> bool:
    return is_library(get_module_name(cls))


def is_pure(value: Any) -> bool:
    """Whether traced code can use this library object as it is: it acts only on what it is passed."""
    if id(value) in _PURE_IDS:
        return True
    module = get_module_name(value)
    if issubclass(type(value), type):
        if issubclass(value, Operation) or (issubclass(value, Enum) and is_plain_enum(value)):
            return True
        if is_library(module) and issubclass(value, BaseException | np.generic | np.dtype):
            return True
    elif type(value) is not FunctionType:
        return inspect.isbuiltin(value) and value.__module__ in _PURE_MODULES
    return module in _PURE_MODULES or module.startswith(_COMPILER_MODULES)


def is_array_function(value: Any) -> bool:
    """Whether it is a function or a class of NumPy or SciPy that is traced, or that is pure on constant arrays."""
    if not is_library(get_module_name(value)) or not callable(value) or type(value).__hash__ is None:
        return False
    if value in REGISTRY or value in _ARRAY_FUNCTIONS:
        return True
    definition = inspect.unwrap(value)
    if not isinstance(definition, FunctionType | type) or not _is_array_module(get_module_name(definition)):
        return False
    return isinstance(definition, type) or _RANDOM_PARAMETERS.isdisjoint(inspect.signature(definition).parameters)


def _is_array_module(name: str) -> bool:
    return f"{name}.".startswith(_ARRAY_MODULES)


def is_numeric_ufunc(value: object) -> bool:
    """A ufunc from `np.frompyfunc` has only a loop over objects, which calls the user's code."""
    return type(value) is np.ufunc and not all("O" in loop for loop in value.types or ["f"])


def is_distribution(value: object) -> bool:
    """Whether it is one of `scipy.stats`' own distributions, such as `norm`."""
    cls = type(value)
    return cls.__module__ in _DISTRIBUTION_MODULES and cls.__name__.endswith("_gen")
