"""The two kinds of proxy that stand for a library's object: one that is understood, and one that is not."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

from gaia.frontend.trace import get_current_trace

_PROTOCOLS = """
    array bool buffer bytes call complex delattr enter exit float format fspath getattribute hash index int iter len
    next repr reversed round setattr str
"""
_BINARY_OPERATORS = "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor"


class LibraryProxy:
    """Stands for `__real__`, which is on the allow-list."""

    __real__: Any

    def __init__(self, real: Any) -> None:
        vars(self)["__real__"] = real

    def __setattr__(self, name: str, value: object) -> None:
        if vars(self).get(name, self) is not value:  # `module.weights += x` assigns the array that is already there.
            self._reject(f"assigning the attribute '{name}'")

    def __delattr__(self, name: str) -> None:
        self._reject(f"deleting the attribute '{name}'")

    def __repr__(self) -> str:
        return repr(self.__real__)

    def _reject(self, description: str) -> NoReturn:
        reject_opaque(Opaque(description))


def unwrap_proxy(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(unwrap_proxy, value))
    return value.__real__ if issubclass(type(value), LibraryProxy) else value


class Opaque:
    """Stands for an object that is not on the allow-list. It can be passed around, and any other use aborts."""

    __slots__ = ("description",)

    def __init__(self, description: str) -> None:
        object.__setattr__(self, "description", description)


def reject_opaque(opaque: Opaque, *_: Any, **__: Any) -> NoReturn:
    description = object.__getattribute__(opaque, "description")
    get_current_trace().abort(f"{description} is not known to be pure")


for _name in (
    *_PROTOCOLS.split(),
    *(name.strip("_") for name in vars(operator) if name.startswith("__") and name.strip("_") in operator.__all__),
    *(f"{prefix}{name}" for name in _BINARY_OPERATORS.split() for prefix in ("", "r")),
):
    setattr(Opaque, f"__{_name}__", reject_opaque)
