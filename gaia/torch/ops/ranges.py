"""Evenly spaced values. A result of f32 or less is computed without f64, which some GPUs lack."""

from __future__ import annotations

from math import ceil, frexp, ldexp
from typing import Any

import numpy as np

from gaia.dialects.elements import F32, F64, I64, get_compute_dtype, kind
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, iota
from gaia.torch.ops.table import converted, translates
from gaia.torch.types import TensorMetadata

_HIGH_PART_BITS = 12
"""Half of f32's significand. The product of such a number and an integer below 4096 is exact."""


def _split_float(value: float) -> tuple[float, float]:
    """Two terms whose sum is `value`. The first has `_HIGH_PART_BITS` significant bits."""
    mantissa, exponent = frexp(value)
    high = ldexp(int(ldexp(mantissa, _HIGH_PART_BITS)), exponent - _HIGH_PART_BITS)
    return high, value - high


def _compute_f32_range(count: int, start: float, step: float) -> Value:
    """`start + index * step` to within an ulp or two, as if computed in f64.

    Offsets count from the element nearest to 0, so that the terms do not cancel.
    """
    origin_index = round(min(max(-start / step, 0), max(count - 1, 0)))
    origin_high, origin_low = _split_float(start + origin_index * step)
    step_high, step_low = _split_float(step)
    offsets = iota(count, I64, -origin_index).astype(F32)
    return (offsets * step_high + origin_high) + (offsets * step_low + origin_low)


@translates("arange")
def arange(*bounds: Any, dtype: Any = None, expected: TensorMetadata) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if kind(expected.dtype) != "f" and not all(isinstance(bound, int) for bound in bounds):
        raise make_unsupported_error("a range of integers with fractional bounds")
    count = max(ceil((stop - start) / step), 0)
    if isinstance(start, int) and isinstance(step, int):
        return iota(count, I64, start, step)
    if expected.dtype == F32:
        return _compute_f32_range(count, start, step)
    return iota(count, get_compute_dtype(expected.dtype), start, step)


def _interpolate_bounds(start: Any, stop: Any, indices: Value) -> Value:
    """Each half counts from its own end, as in eager mode. The bounds and `indices` may be static or traced."""
    count = len(indices)
    step = (stop - start) / max(count - 1, 1)
    return np.where(indices < max(count // 2, 1), start + step * indices, stop - step * (count - 1 - indices))


def _are_static(*bounds: Any) -> bool:
    return not any(isinstance(bound, Tracer) for bound in bounds)


@translates("linspace")
def linspace(start: Any, stop: Any, count: int, *, dtype: Any = None, expected: TensorMetadata) -> Value:
    """PyTorch's decomposition computes in f64, and rounds integers otherwise than eager mode."""
    if kind(expected.dtype) in "fc":
        start, stop = (converted(bound, get_compute_dtype(expected.dtype)) for bound in (start, stop))
        return _interpolate_bounds(start, stop, iota(count).astype(start.real.dtype))
    if not _are_static(start, stop):
        raise make_unsupported_error("a linspace of integers with tensors as bounds")
    return _interpolate_bounds(int(start), int(stop), np.arange(count, dtype=F64)).astype(expected.dtype)


@translates("logspace")
def logspace(
    start: Any, stop: Any, count: int, base: float = 10, *, dtype: Any = None, expected: TensorMetadata
) -> Value:
    """The power amplifies the rounding error of its exponent, so NumPy computes static bounds in f64."""
    if kind(expected.dtype) in "iu" and _are_static(start, stop):
        start, stop = int(start), int(stop)
    if _are_static(start, stop):
        return (base ** _interpolate_bounds(start, stop, np.arange(count, dtype=F64))).astype(expected.dtype)
    if kind(expected.dtype) in "iu":
        raise make_unsupported_error("a logspace of integers with tensors as bounds")
    return base ** linspace(start, stop, count, expected=expected)
