"""NumPy's checks on values. One that cannot be decided while tracing runs in the kernels, and the call raises."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import I64, DType, get_value_range, kind
from gaia.dialects.errors import format_check_message
from gaia.frontend.trace import Known
from gaia.frontend.tracer import Tracer
from gaia.frontend.trees import map_leaves
from gaia.frontend.values import Value, as_array, as_strong_array, cast, emit, full, is_run_time_int, where, widen_half


def check_value(value: Value, is_invalid: Any, cause: str, error_class: type[Exception] = ValueError) -> Value:
    """`value`, such that a call which needs it raises `error_class(cause)` if any element of `is_invalid` holds.

    The check fuses with the elements of `value` if the two have the same shape, and is otherwise a reduction.
    """
    if not isinstance(is_invalid, Tracer):
        if is_invalid:
            raise error_class(cause)
        return value
    if is_invalid.known is Known.NOW and not np.any(is_invalid.contents("")):
        return value
    array = as_array(value)
    flags = cast(is_invalid if is_invalid.shape == array.shape else np.any(is_invalid), I64)
    # A flag is an index into an axis of size 1. The select keeps its bounds check live, and changes no bit.
    index = emit(tensorop.WrapIndexOp, flags, size=1, message=format_check_message(error_class, cause))
    result = where(index == 0, array, full((), 0, array.dtype))
    return result.as_result(array.is_weak) if array.is_scalar else result


def fold_condition(condition: Value) -> Value:
    """A boolean scalar as a Python bool if it is known while tracing, so that no kernel computes it."""
    return bool(condition) if condition.known is Known.NOW else condition


def is_out_of_range(values: Value, dtype: DType) -> Any:
    """Whether each integral element of `values` is outside the integer type `dtype`. False if none can be."""
    low, high = get_value_range(dtype)
    values = as_strong_array(values)
    if kind(values.dtype) == "f":
        # Both bounds are 0 or a power of two, and so exact.
        return (widen_half(values) < float(low)) | (widen_half(values) >= float(high + 1))
    least, most = get_value_range(values.dtype)
    return (least < low or most > high) and (values < max(low, least)) | (values > min(high, most))


def convert_scalar(value: Any, dtype: DType) -> Any:
    """A traced scalar in an integer `dtype` by way of Python's `int`, which raises where a cast would wrap.

    Any other `value` or `dtype` leaves `value` as it is.
    """
    if not (isinstance(value, Tracer) and value.is_scalar and kind(value.dtype) in "iuf" and kind(dtype) in "iu"):
        return value
    integral = np.trunc(value) if kind(value.dtype) == "f" else value
    result = cast(value, dtype)
    if kind(value.dtype) == "f":
        result = check_value(result, np.isnan(value), "cannot convert float NaN to integer")
    return check_value(result, is_out_of_range(integral, dtype), f"a number does not fit {dtype}", OverflowError)


def convert_python_int(value: Any, dtype: DType) -> Any:
    """As `convert_scalar`, where NumPy checks only a Python int."""
    return convert_scalar(value, dtype) if is_run_time_int(value) else value


def convert_python_number(value: Any, dtype: DType) -> Any:
    """As `convert_scalar`, where NumPy checks a Python number or the elements of a list, but casts its own scalars."""
    if isinstance(value, list | tuple):
        return convert_elements(value, dtype)
    return convert_scalar(value, dtype) if isinstance(value, Tracer) and value.is_weak else value


def convert_elements(value: Any, dtype: DType) -> Any:
    """As `convert_scalar`, for assigning a scalar or a nested list. NumPy checks its own scalars for signed types."""
    convert = convert_scalar if kind(dtype) == "i" else convert_python_number
    return map_leaves(lambda element: convert(element, dtype), value) if kind(dtype) in "iu" else value
