"""Type tests for traced code. Each answers for a traced value or a proxy as it would for the real object."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import UnionType
from typing import Any

from gaia.frontend.library_proxies import CallableProxy, TypeProxy
from gaia.frontend.proxy import LibraryProxy, Opaque, reject_opaque, unwrap_proxy
from gaia.frontend.registry import Traced
from gaia.frontend.script import MISSING
from gaia.frontend.trace import get_current_trace


def get_apparent_type(value: Any) -> type:
    """The type that the undecorated function would find, or the copy of it if it is a class of the user's."""
    cls = type(value)
    if cls is Opaque:
        reject_opaque(value)
    if issubclass(cls, Traced):
        apparent_type: type = value.apparent_type
        return apparent_type
    return type(unwrap_proxy(value)) if issubclass(cls, LibraryProxy) else cls


def _issubclass(cls: Any, classes: Any) -> bool:
    return issubclass(_get_real_classes(unwrap_proxy(cls)), _get_real_classes(unwrap_proxy(classes)))


def _get_real_classes(classes: Any) -> Any:
    """The real classes know their virtual subclasses."""
    members = classes if type(classes) is tuple else classes.__args__ if type(classes) is UnionType else None
    if members is None:
        return get_current_trace().get_real_class(classes)
    return tuple(map(_get_real_classes, members))


def _isinstance(value: Any, classes: Any) -> bool:
    return _issubclass(get_apparent_type(value), classes)


def _type(value: Any, *rest: Any) -> type:
    if rest:
        get_current_trace().abort("creating a class is not known to be pure")
    return get_apparent_type(value)


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(get_apparent_type(value) if issubclass(type(value), Traced) else value, name)


def _getattr(value: Any, name: str, default: Any = MISSING) -> Any:
    return getattr(value, name) if default is MISSING or _hasattr(value, name) else default


def _callable(value: Any) -> bool:
    return any("__call__" in vars(base) for base in get_apparent_type(value).__mro__)


BUILTIN_PROXIES: dict[int, Callable[..., Any]] = {
    id(callable): CallableProxy(callable, _callable),
    id(getattr): CallableProxy(getattr, _getattr),
    id(hasattr): CallableProxy(hasattr, _hasattr),
    id(isinstance): CallableProxy(isinstance, _isinstance),
    id(issubclass): CallableProxy(issubclass, _issubclass),
    id(setattr): setattr,
    id(type): TypeProxy(type, _type),
    id(vars): CallableProxy(vars, operator.attrgetter("__dict__")),
}
"""By the id of the real builtin."""
