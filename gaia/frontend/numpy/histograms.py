"""Counting values into bins."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from gaia.dialects.elements import BOOL, F64, I32, I64, DType, get_compute_dtype, kind
from gaia.frontend.numpy.checks import check_value, fold_condition
from gaia.frontend.numpy.statistics import implements
from gaia.frontend.registry import call, has_traced, make_unsupported_error
from gaia.frontend.scalars import are_on_host, compute_on_host
from gaia.frontend.trace import Known
from gaia.frontend.values import Value, as_array, as_operand, cast, constant, full, get_common_dtype, promote_arrays
from gaia.frontend.values import where as select


def _check_weights_shape(weights: Any, samples: Value) -> None:
    if weights is not None and as_array(weights).shape != samples.shape:
        raise ValueError(f"weights must have shape {samples.shape}, not {as_array(weights).shape}")


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Value:
    indices = as_array(x)
    if indices.ndim != 1:
        raise ValueError(f"bincount takes a vector, not an array of shape {indices.shape}")
    if kind(indices.dtype) not in "biu":
        raise TypeError(f"bincount takes integers, not {indices.dtype}")
    if (size := operator.index(minlength)) < 0:
        raise ValueError(f"minlength must be non-negative, not {size}")
    _check_weights_shape(weights, indices)
    if indices.known is Known.NOW or not size:
        advice = "the length of bincount would depend on it: give minlength, above every value"
        size = max(size, int(np.max(indices.contents(advice), initial=-1)) + 1)
    if kind(indices.dtype) == "i":
        indices = check_value(indices, indices < 0, "bincount cannot count a negative element")
    counts = full((size,), 0, I64 if weights is None else F64)
    amounts = 1 if weights is None else as_array(weights).astype(F64, casting="safe")
    np.add.at(counts, cast(indices, I64) if indices.dtype == BOOL else indices, amounts)
    return counts


def _validate_host_range(dtype: DType, bin_count: int, low: Any, high: Any) -> bool:
    """Raises NumPy's own error for a range that it rejects."""
    np.histogram_bin_edges(np.empty(0, dtype), bin_count, (low, high))
    return True


def _compute_uniform_edges(samples: Value, bin_count: int, low: Any, high: Any) -> Value:
    dtype = get_common_dtype(as_operand(low), as_operand(high), samples, 0.0)
    is_empty = low == high
    if isinstance(is_empty, bool):
        low, high = low - is_empty / 2, high + is_empty / 2
    else:
        low, high = select(is_empty, low - 0.5, low), select(is_empty, high + 0.5, high)
    return call(np.linspace, low, high, bin_count + 1, dtype=dtype)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Value:
    if isinstance(bins, str):
        raise make_unsupported_error(
            f"bins={bins!r}, as the number of bins would depend on data; give a number or the edges"
        )
    samples = as_array(a)
    samples = cast(samples, np.dtype(np.uint8)) if samples.dtype == BOOL else samples
    _check_weights_shape(weights, samples)
    if np.ndim(bins) > 1:
        raise ValueError(f"bins must be a number or a vector, not an array of shape {np.shape(bins)}")
    if np.ndim(bins):
        edges = as_array(bins)
        return check_value(edges, np.any(edges[:-1] > edges[1:]), "`bins` must increase monotonically")
    if (bin_count := operator.index(bins)) < 1:
        raise ValueError("`bins` must be positive, when an integer")
    low, high = range if range is not None else (samples.min(), samples.max()) if samples.size else (0, 1)
    edges = _compute_uniform_edges(samples, bin_count, low, high)
    if are_on_host((low, high)):
        validate = partial(_validate_host_range, np.promote_types(samples.dtype, edges.dtype), bin_count)
        (compute_on_host if has_traced(low, high) else operator.call)(validate, low, high)
        return edges
    # A bound that is NaN or infinite makes an edge NaN.
    cause = "the range of a histogram must be finite, increasing, and wide enough for its bins"
    return check_value(edges, ~np.all(edges[:-1] < edges[1:]), cause)


def _find_uniform_bin(values: Value, edges: Value) -> Value:
    """The bin of each value, as NumPy computes it: by division, corrected for rounding against the bin's edges."""
    count = len(edges) - 1
    compute_dtype = F64 if len(edges) > 1 << 20 else get_compute_dtype(values.dtype)
    first, last = cast(edges[0], compute_dtype), cast(edges[-1], compute_dtype)
    estimate = np.fmin(np.fmax((cast(values, compute_dtype) - first) / (last - first) * count, 0), count - 1)
    index = np.clip(cast(estimate, I32), 0, count - 1)
    return np.clip(index - (values < edges[:-1][index]) + (values >= edges[1:][index]), 0, count - 1)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None) -> Any:
    samples = as_array(a).ravel()
    edges = histogram_bin_edges(a, bins, range, weights)
    count, (values, bounds) = len(edges) - 1, promote_arrays(samples, edges)
    if bounds.known is Known.NOW:
        bounds = constant(bounds.contents(""))  # A table is cheaper to read than its formula in f64 is to compute.
    # The last bin holds its right edge. What lies outside the edges adds zero to the nearest bin.
    positions = np.searchsorted(bounds[1:-1], values, "right") if np.ndim(bins) else _find_uniform_bin(values, bounds)
    inside = (values >= bounds[0]) & (values <= bounds[-1])
    amounts = cast(inside, I64) if weights is None else as_array(weights).ravel()
    totals = full((count,), 0, amounts.dtype)
    np.add.at(totals, positions, amounts if weights is None else select(inside, amounts, 0))
    return totals / cast(np.diff(edges), F64) / totals.sum() if density else totals, edges


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Value:
    values, edges = as_array(x), as_array(bins)
    if "c" in (kind(values.dtype), kind(edges.dtype)):
        raise TypeError(f"digitize takes real numbers, not x of {values.dtype} and bins of {edges.dtype}")
    if edges.ndim != 1:
        raise ValueError(f"bins must be a vector, not an array of shape {edges.shape}")
    is_rising = np.all(edges[:-1] <= edges[1:])
    is_monotonic = is_rising | np.all(edges[:-1] >= edges[1:])
    cause = "bins must be monotonically increasing or decreasing"
    is_rising = check_value(fold_condition(is_rising), ~is_monotonic, cause)
    side: Any = "left" if right else "right"
    rising, falling = (np.searchsorted(table, values, side) for table in (edges, edges[::-1]))
    return select(is_rising, rising, len(edges) - falling).as_result()
