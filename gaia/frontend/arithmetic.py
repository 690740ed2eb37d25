"""Python's operators, for every kind of traced value."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gaia.frontend.registry import Traced

Operator = Callable[..., Any]

UFUNCS: dict[Operator, np.ufunc] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide,
    operator.floordiv: np.floor_divide, operator.mod: np.mod, operator.pow: np.power, divmod: np.divmod,
    operator.matmul: np.matmul, operator.and_: np.bitwise_and, operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor, operator.lshift: np.left_shift, operator.rshift: np.right_shift,
    operator.lt: np.less, operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal,
    operator.eq: np.equal, operator.ne: np.not_equal,
    operator.neg: np.negative, operator.pos: np.positive, operator.abs: np.absolute, operator.invert: np.invert,
}  # fmt: skip
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)

PYTHON_CHECKS: dict[Operator, Callable[..., Any]] = {}
"""For each operator that raises on Python numbers where its ufunc does not: from (result, *operands), the result."""


class Arithmetic(Traced):
    """Has all of Python's operators, each as a call of `apply_operator` or `apply_in_place`."""

    __slots__ = ()

    def apply_operator(self, function: Operator, *operands: Any) -> Any:
        result = self.__array_ufunc__(UFUNCS[function], "__call__", *operands)
        return PYTHON_CHECKS[function](result, *operands) if function in PYTHON_CHECKS else result

    def apply_in_place(self, function: Operator, other: Any) -> Any:
        return self.__array_ufunc__(UFUNCS[function], "__call__", self, other, out=(self,))


def _defers_to_operand(traced: Traced, other: Any) -> bool:
    """As in NumPy, a class that sets `__array_ufunc__` to None handles the operator itself."""
    if other is None or isinstance(other, str | list | tuple):
        return not issubclass(traced.apparent_type, np.ndarray | np.generic)
    return getattr(type(other), "__array_ufunc__", True) is None


def _install_operator(function: Operator) -> None:
    name = function.__name__.rstrip("_")

    def forward(self: Arithmetic, *others: Any) -> Any:
        if any(_defers_to_operand(self, other) for other in others):
            return NotImplemented
        return self.apply_operator(function, self, *others)

    setattr(Arithmetic, f"__{name}__", forward)
    if UFUNCS[function].nin == 2 and function not in COMPARISONS:
        setattr(Arithmetic, f"__r{name}__", lambda self, other: self.apply_operator(function, other, self))
        setattr(Arithmetic, f"__i{name}__", lambda self, other: self.apply_in_place(function, other))


for _function in UFUNCS:
    _install_operator(_function)
