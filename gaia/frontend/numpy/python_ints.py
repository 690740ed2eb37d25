"""Python ints are unbounded, and one that comes from an array has 64 bits. A call that needs more is not replayed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import F64, I64, kind
from gaia.dialects.errors import NEGATIVE_POWER_MESSAGE
from gaia.frontend.arithmetic import PYTHON_CHECKS, UFUNCS
from gaia.frontend.numpy import python_numbers as _  # noqa: F401 (its checks come first)
from gaia.frontend.numpy.checks import check_value, convert_scalar
from gaia.frontend.trace import get_current_trace
from gaia.frontend.tracer import Tracer, is_weak
from gaia.frontend.values import Value, as_array

NUMBER_ERROR_CAUSE = "a Python number does not fit the type that the program holds it in"
INT_OVERFLOW = "a Python int needs more than 64 bits"
_MAX_SAFE_MAGNITUDE = 2.0**63 * (1 - 2.0**-40)
"""Leaves room for the rounding of the float64 estimate."""
_COMPLEX_POWER = "a negative Python float to a fractional power is complex"
_CHECK_MESSAGES = (INT_OVERFLOW, _COMPLEX_POWER, f"does not fit {I64}", NEGATIVE_POWER_MESSAGE.partition(": ")[2])


def is_python_number_error(error: Exception) -> bool:
    """Whether a program raised `error` where Python would have gone on with a larger int, or with another type."""
    return str(error).endswith(_CHECK_MESSAGES)


def convert_to_int(scalar: Value) -> Value:
    get_current_trace().checks_python_numbers = True
    if scalar.dtype == np.uint64:
        return scalar.as_result(weak=True)
    return convert_scalar(scalar.as_result(), I64).astype(I64).as_result(weak=True)


def _is_made_of_counters(value: SSAValue) -> bool:
    owner = value.owner
    if isinstance(owner, tensorop.SplatOp):
        return not isinstance(owner.input.owner, Operation) and owner.input not in get_current_trace().feeds
    return isinstance(owner, Operation) and all(map(_is_made_of_counters, owner.operands))


def _check_overflow(function: Callable[..., Any], other_check: Any, result: Any, *operands: Any) -> Any:
    result = result if other_check is None else other_check(result, *operands)
    if not (isinstance(result, Tracer) and all(map(is_weak, operands)) and kind(result.dtype) in "iu"):
        return result
    trace = get_current_trace()
    is_sum = function in (operator.add, operator.sub, operator.neg)
    if trace.scope is not trace.root and (is_sum or (function is operator.mul and _is_made_of_counters(result.ssa))):
        return result  # No loop runs long enough to count that far.
    trace.checks_python_numbers = True
    floats = [as_array(operand, F64) for operand in operands]
    estimate = floats[0] * np.exp2(floats[1]) if function is operator.lshift else UFUNCS[function](*floats)
    is_invalid = (np.abs(estimate) >= _MAX_SAFE_MAGNITUDE) | ((estimate < 0) & (kind(result.dtype) == "u"))
    return check_value(result, is_invalid, INT_OVERFLOW, OverflowError)


def _check_real_power(other_check: Any, result: Any, base: Any, exponent: Any) -> Any:
    result = other_check(result, base, exponent)
    is_real = type(exponent) is int or (type(exponent) is float and exponent.is_integer())
    if is_real or not (isinstance(result, Tracer) and is_weak(base) and is_weak(exponent) and result.dtype == F64):
        return result
    get_current_trace().checks_python_numbers = True
    base, exponent = as_array(base, F64), as_array(exponent, F64)
    return check_value(result, (base < 0) & np.isfinite(base) & (np.floor(exponent) < exponent), _COMPLEX_POWER)


PYTHON_CHECKS[operator.pow] = partial(_check_real_power, PYTHON_CHECKS[operator.pow])
for _function in (operator.add, operator.sub, operator.neg, operator.mul, operator.pow, operator.lshift):
    PYTHON_CHECKS[_function] = partial(_check_overflow, _function, PYTHON_CHECKS.get(_function))
