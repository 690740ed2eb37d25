"""Scalar arguments, and what Python computes from them. That arithmetic runs on the host, in each call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.frontend.arithmetic import Arithmetic, Operator
from gaia.frontend.trace import Trace, get_current_trace, make_escape_error

NUMBERS = (int, float, complex, np.generic)
_RUN_TIME_SCALAR_TYPES = {float, complex, np.longlong, np.ulonglong, *(dtype.type for dtype in ELEMENT_TYPES)}


def is_run_time_scalar(cls: type) -> bool:
    """Python ints and bools are static, because sizes and branches are made of them."""
    return cls in _RUN_TIME_SCALAR_TYPES


class HostScalar(Arithmetic):
    """A Python or NumPy number. Its type is fixed; its value is guarded only once the code asks for it."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    def contents(self, purpose: str = "") -> Any:
        self.trace.script.expect(self.name, self.value)
        return self.value

    def apply_operator(self, function: Operator, *operands: Any) -> Any:
        if are_on_host(operands):
            return compute_on_host(function, *operands)
        other = next((operand for operand in operands if isinstance(operand, Arithmetic) and operand is not self), None)
        return (
            super().apply_operator(function, *operands) if other is None else other.apply_operator(function, *operands)
        )

    def apply_in_place(self, function: Operator, other: Any) -> Any:
        return self.apply_operator(function, self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and are_on_host(inputs):
            return compute_on_host(ufunc, *inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.value, name)
        if callable(attribute):
            return lambda *args, **kwargs: compute_on_host(operator.methodcaller(name, *args, **kwargs), self)
        return compute_on_host(operator.attrgetter(name), self) if name in ("real", "imag", "T") else attribute

    def __getitem__(self, index: Any) -> Any:
        return get_current_trace().get_numpy().asarray(self)[index]

    def __round__(self, digits: int | None = None) -> Any:
        return compute_on_host(round, self, digits)

    def __floor__(self) -> Any:
        return compute_on_host(math.floor, self)

    def __ceil__(self) -> Any:
        return compute_on_host(math.ceil, self)

    def __hash__(self) -> int:
        return hash(self.contents())

    @property
    def apparent_type(self) -> type:
        return type(self.value)

    def describe(self) -> str:
        return f"<traced {type(self.value).__name__}>"


def are_on_host(values: Any) -> bool:
    return all(isinstance(operand, (HostScalar, *NUMBERS)) for operand in values)


def compute_on_host(function: Callable[..., Any], *operands: Any) -> Any:
    """Call `function` now, and again in every call, on host scalars and constants."""
    trace = get_current_trace()
    script = trace.script
    if any(isinstance(operand, HostScalar) and operand.trace is not trace for operand in operands):
        raise make_escape_error()
    value = function(*(operand.value if isinstance(operand, HostScalar) else operand for operand in operands))
    arguments = (operand.name if isinstance(operand, HostScalar) else script.bind(operand) for operand in operands)
    name = script.let(script.call(function, *arguments))
    if function is operator.pow:
        # A negative base can make a Python power complex.
        script.expect(f"type({name})", type(value))
    if isinstance(value, tuple):
        return tuple(HostScalar(trace, f"{name}[{index}]", item) for index, item in enumerate(value))
    result = HostScalar(trace, name, value)
    # Python ints and bools are static here too: a branch is guarded on its outcome, not on the floats compared.
    return result if is_run_time_scalar(type(value)) else result.contents()
