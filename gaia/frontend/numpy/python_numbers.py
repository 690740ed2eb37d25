"""Python's operators and `math` on numbers that come from arrays. They raise where a ufunc gives NaN or infinity."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gaia.dialects.elements import F64, kind
from gaia.frontend.arithmetic import PYTHON_CHECKS
from gaia.frontend.numpy.checks import check_value
from gaia.frontend.tracer import Tracer, is_weak
from gaia.frontend.values import Value, as_array

_RESTRICTED_DOMAIN = {
    math.acos, math.acosh, math.asin, math.atanh, math.cos, math.fmod, math.log, math.log10, math.log1p, math.log2,
    math.pow, math.sin, math.sqrt, math.tan,
}  # fmt: skip
_CAN_OVERFLOW = {math.cosh, math.exp, math.exp2, math.expm1, math.pow, math.sinh}


def _is_overflow(result: Value, *operands: Value) -> Value:
    return reduce(operator.and_, map(np.isfinite, operands), np.isinf(result))


def call_math(function: Callable[..., Any], *arguments: Any) -> Value:
    """A function of `math` that NumPy has as a ufunc of the same name, on scalars."""
    operands = [as_array(argument, F64) for argument in arguments]
    result = getattr(np, function.__name__)(*operands).as_result(weak=True)
    is_infinite = _is_overflow(result, *operands)
    # An infinity from finite operands is a pole, as in log(0) and pow(0, -1), or else an overflow.
    is_pole = is_infinite & (operands[0] == 0) if function in _CAN_OVERFLOW else is_infinite
    is_undefined = reduce(operator.and_, (~np.isnan(operand) for operand in operands), np.isnan(result))
    if function in _RESTRICTED_DOMAIN:
        result = check_value(result, is_undefined | is_pole, f"math domain error in {function.__name__}")
    if function in _CAN_OVERFLOW:
        result = check_value(result, is_infinite & ~is_pole, f"math range error in {function.__name__}", OverflowError)
    return result


def _check_division(result: Any, _: Any, divisor: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_check_division(value, _, divisor) for value in result)
    return check_value(result, divisor == 0, "division by zero", ZeroDivisionError)


def _check_power(result: Value, base: Any, exponent: Any) -> Value:
    if kind(result.dtype) != "f":
        return result
    base, exponent = as_array(base, F64), as_array(exponent, F64)
    is_infinite = _is_overflow(result, base, exponent)
    result = check_value(result, is_infinite & (base == 0), "zero to a negative power", ZeroDivisionError)
    return check_value(result, is_infinite & (base != 0), "the result of ** is out of range", OverflowError)


def _check_shift(result: Value, _: Any, count: Any) -> Value:
    return check_value(result, count < 0, "negative shift count")


def _register_check(check: Callable[..., Any], *functions: Callable[..., Any]) -> None:
    def check_python_numbers(result: Any, *operands: Any) -> Any:
        is_traced = any(isinstance(operand, Tracer) for operand in operands)
        return check(result, *operands) if is_traced and all(map(is_weak, operands)) else result

    PYTHON_CHECKS.update(dict.fromkeys(functions, check_python_numbers))


_register_check(_check_division, operator.truediv, operator.floordiv, operator.mod, divmod)
_register_check(_check_power, operator.pow)
_register_check(_check_shift, operator.lshift, operator.rshift)
