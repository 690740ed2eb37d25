"""Functions of elements and of their neighbours that are not ufuncs."""

from __future__ import annotations

import operator
from typing import Any

import ml_dtypes
import numpy as np

from gaia.dialects.elements import HALF_DTYPES, get_value_range, kind
from gaia.frontend.registry import NO_VALUE, Topic
from gaia.frontend.scalars import NUMBERS
from gaia.frontend.values import (
    Value,
    apply,
    as_array,
    as_inexact,
    as_operand,
    as_strong_array,
    cast,
    copy_array,
    is_run_time_int,
    where,
    widen_half,
)

implements = Topic("Other elementwise functions, and differences")


def _normalize_bound(bound: Any, is_past: Any, limit: Any) -> Any:
    """A Python int beyond the dtype's `limit` has no effect: it becomes None, or `limit` if it is traced."""
    if is_run_time_int(bound) and np.can_cast(np.min_scalar_type(limit), bound.dtype):
        return where(is_past(bound, limit), limit, bound).as_result(weak=True)
    return None if type(bound) is int and is_past(bound, limit) else bound


def _clip_to_scalars(array: Value, low: Any, high: Any) -> Value:
    """Between scalar bounds, NumPy keeps the sign of a zero that equals a bound."""
    clipped = np.minimum(high, np.maximum(low, array))
    # A tie gives the second operand, except on CUDA. A comparison would make 16-bit producers round op by op.
    if clipped.dtype in HALF_DTYPES or all(isinstance(bound, NUMBERS) and bound != 0 for bound in (low, high)):
        return clipped
    return copy_array(where(clipped == array, array, clipped), "K", [array]).as_result()


@implements(np.clip)
def clip(a: Any, a_min: Any = NO_VALUE, a_max: Any = NO_VALUE, *, min: Any = None, max: Any = None) -> Value:
    if (a_min is NO_VALUE) != (a_max is NO_VALUE):
        raise TypeError("clip takes both a_min and a_max, or neither")
    if a_min is not NO_VALUE and (min is not None or max is not None):
        raise ValueError("clip takes a_min and a_max, or min and max, but not both pairs")
    result = copy_array(as_array(a), "K")
    low, high = (min, max) if a_min is NO_VALUE else (a_min, a_max)
    if kind(result.dtype) in "iu":
        lowest, highest = get_value_range(result.dtype)
        low, high = _normalize_bound(low, operator.le, lowest), _normalize_bound(high, operator.ge, highest)
    if kind(result.dtype) == "f" and not any(bound is None or np.ndim(bound) for bound in (low, high)):
        return _clip_to_scalars(result, low, high)
    result = result if low is None else np.maximum(result, low)
    return (result if high is None else np.minimum(result, high)).as_result()


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Value:
    array = as_array(a)
    digits = operator.index(decimals)
    if kind(array.dtype) == "c":
        return apply("complex", round_(array.real, digits), round_(array.imag, digits)).as_result()
    if kind(array.dtype) in "iu" and digits >= 0:
        return array.copy().as_result()
    if digits == 0:
        return np.rint(array)
    if kind(array.dtype) == "b":
        raise TypeError(f"cannot round bool to {digits} decimals")
    source = as_inexact(array)
    scale = 10.0 ** abs(digits)
    # The scaled value rounds to its type before it rounds to a whole number.
    scaled = cast(widen_half(source) * scale if digits > 0 else widen_half(source) / scale, source.dtype)
    return cast(np.rint(scaled) / scale if digits > 0 else np.rint(scaled) * scale, array.dtype).as_result()


@implements(np.fix)
def fix(x: Any) -> Value:
    return np.trunc(as_array(x))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    array = result = as_array(x)
    if kind(array.dtype) == "c":
        result = apply("complex", *(nan_to_num(part, True, nan, posinf, neginf) for part in (array.real, array.imag)))
    elif kind(array.dtype) == "f":
        largest = float(ml_dtypes.finfo(array.dtype).max)
        result = where(np.isnan(array), as_array(nan, array.dtype), array)
        for infinity, given in ((np.inf, posinf), (-np.inf, neginf)):
            replacement = as_array(np.copysign(largest, infinity) if given is None else given, array.dtype)
            result = where(array == infinity, replacement, result)
    if copy:
        return copy_array(result).as_result()
    array[...] = result
    return array


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    x, y = as_operand(a), as_operand(b)
    y = as_inexact(y) if np.ndim(y) else y * 1.0
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | np.isnan(x) & np.isnan(y) if equal_nan else close


@implements(np.allclose)
def allclose(*args: Any, **kwargs: Any) -> Value:
    return as_array(isclose(*args, **kwargs)).all().as_result(weak=True)


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Value:
    x, y = as_array(a1), as_array(a2)
    if x.shape != y.shape:
        return False
    is_equal = (x == y) | np.isnan(x) & np.isnan(y) if equal_nan else x == y
    return is_equal.all().as_result(weak=True)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Value:
    array = as_array(z)
    radians = np.arctan2(array.imag, array.real)
    return radians * (180 / np.pi) if deg else radians


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Value:
    points = as_array(x)
    result = np.zeros_like(points)
    for coefficient in as_array(p):
        result = result * points + coefficient
    return result


@implements(np.sinc)
def sinc(x: Any) -> Value:
    angles = np.pi * as_strong_array(x)
    return where(angles == 0, 1, np.sin(angles) / angles).as_result()


implements(np.iscomplex)(lambda x: as_array(x).imag != 0)
implements(np.isreal)(lambda x: as_array(x).imag == 0)
implements(np.isneginf)(lambda x: np.isinf(as_array(x)) & np.signbit(as_array(x)))
implements(np.isposinf)(lambda x: np.isinf(as_array(x)) & ~np.signbit(as_array(x)))
