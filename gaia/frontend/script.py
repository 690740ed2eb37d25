"""The host code of a call, as straight-line Python: guards, scalar arithmetic, the launch and the results.

It is recorded while tracing and compiled once, which minimizes the overhead of a cached call. The source holds only
generated names; each of the user's objects is bound to one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from enum import Enum
from fractions import Fraction
from typing import Any

import numpy as np


class Miss(Enum):
    """What a script returns in place of a result."""

    GUARD_FAILED = "the program does not hold for this call"
    RETRACE = "no program can compute this call"


MISSING: Any = object()
"""The value of a variable or an attribute that is not there."""


def same(first: object, second: object) -> bool:
    """Whether a program traced with one value holds for the other. Unlike `==`, it tells 0.0 from -0.0 and 1."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, float | complex | np.generic | np.ndarray):
        x, y = np.asarray(first), np.asarray(second)
        return (x.shape, x.dtype) == (y.shape, y.dtype) and x.tobytes() == y.tobytes()
    if isinstance(first, tuple) and isinstance(second, tuple):
        identical = all(map(operator.is_, first, second))
        return len(first) == len(second) and (identical or all(map(same, first, second)))
    return isinstance(first, int | str | bytes | frozenset | range | slice | Fraction | np.dtype) and first == second


class Script:
    def __init__(self, parameter_count: int) -> None:
        self.parameters = [f"p{index}" for index in range(parameter_count)]
        self._objects: dict[str, Any] = {"same": same, "MISSING": MISSING, **Miss.__members__}
        self._names: dict[object, str] = {}
        self._lines: dict[str, None] = {}
        self.guard_count = 0

    def bind(self, value: object) -> str:
        """A name for an object that is the same in every call."""
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self._names)}"
            self._objects[name] = value
        return self._names[id(value)]

    def is_bound(self, name: str) -> bool:
        return name in self._objects

    def rebind(self, name: str, value: object) -> None:
        self._objects[name] = value

    def let(self, expression: str) -> str:
        """A name for the value that `expression` has in each call."""
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = name = f"v{len(self._names)}"
            self.assign(name, expression)
        return self._names[expression]

    def assign(self, name: str, expression: str) -> None:
        self._lines[f"{name} = {expression}"] = None

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.bind(function)}({', '.join(arguments)})"

    def require(self, condition: str) -> None:
        """Add a guard: the program holds only for calls in which `condition` is true."""
        self.guard_count += 1
        self._lines[f"if not ({condition}): return GUARD_FAILED"] = None

    def expect(self, expression: str, value: object) -> None:
        """Add a guard that `expression` is the `same` as `value`."""
        if expression != (name := self.bind(value)):
            self.require(f"(x := {expression}) is {name} or same(x, {name})")

    def build(self, epilogue: Sequence[str]) -> Callable[..., Any]:
        """Compile the script, followed by the lines of `epilogue`.

        An exception in a guard or a scalar operation counts as a failed guard, so that the user's function sees it.
        """
        guards = ["try:", *(f"    {line}" for line in self._lines or ["pass"]), "except Exception: return GUARD_FAILED"]
        namespace = dict(self._objects)
        exec("\n    ".join([f"def call({', '.join(self.parameters)}):", *guards, *epilogue]), namespace)
        function: Callable[..., Any] = namespace.pop("call")
        return function
