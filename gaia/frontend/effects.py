"""Finds writes to Python state by the body of a rolled loop or branch, which is traced once however often it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from gaia.frontend.allowlist import CONTAINER_TYPES, is_constant, is_pure
from gaia.frontend.function_proxies import GlobalsProxy, get_cell_contents
from gaia.frontend.library_proxies import CallableProxy, ModuleProxy, ObjectProxy
from gaia.frontend.proxy import Opaque
from gaia.frontend.registry import Traced
from gaia.frontend.trace import get_current_trace
from gaia.frontend.trees import list_items

_STATELESS_TYPES = (Traced, CallableProxy, ModuleProxy, Opaque, type, np.ufunc)


def _list_referents(value: Any) -> Iterable[Any]:
    cls = type(value)
    if cls is FunctionType:
        is_copy = type(value.__globals__) is GlobalsProxy
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)) if is_copy else ()
    if cls is CellType:
        return (get_cell_contents(value),)
    if issubclass(cls, (tuple, *CONTAINER_TYPES)):
        return list_items(value)
    if cls is MethodType or cls is BuiltinMethodType:
        return () if is_pure(value) else (value.__self__, getattr(value, "__func__", None))
    if cls is partial:
        return value.func, value.args, value.keywords
    if cls is np.ndarray:
        return (value.tobytes(),)
    if cls is ObjectProxy or not cls.__dictoffset__:  # The position of an iterator or a generator cannot be read.
        get_current_trace().abort(f"the body of a loop or branch can reach a {cls.__name__}, which may have state")
    return (vars(value),)


def _snapshot_state(root: object, is_external: Callable[[object], bool]) -> list[Any]:
    references: list[Any] = []
    pending = [root]
    seen: set[int] = set()
    while pending:
        references.append(value := pending.pop())
        if not (id(value) in seen or issubclass(type(value), _STATELESS_TYPES) or is_constant(value)):
            seen.add(id(value))
            pending.extend(() if is_external(value) else _list_referents(value))
    return references


def _is_unchanged(before: object, after: object) -> bool:
    return before is after or (type(before) is type(after) is bytes and operator.eq(before, after))


def call_without_effects(function: Callable[..., Any], is_external: Callable[[object], bool], /, *args: Any) -> Any:
    """Objects for which `is_external` holds are skipped: no part of the trace may write to those."""
    before = _snapshot_state(function, is_external)
    result = function(*args)
    after = _snapshot_state(function, is_external)
    if len(before) != len(after) or not all(map(_is_unchanged, before, after)):
        get_current_trace().abort("the body of a loop or branch writes to a Python variable or object from outside it")
    return result
