"""Sorting, searching and order statistics."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, F64, I64, kind
from gaia.frontend.numpy.axes import merge_axes
from gaia.frontend.numpy.checks import check_value
from gaia.frontend.numpy.reductions import get_keepdims_shape
from gaia.frontend.registry import Topic, has_traced, make_unsupported_error
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    as_inexact,
    as_operand,
    as_strong_array,
    broadcast,
    cast,
    emit,
    full,
    promote_arrays,
    raise_where,
    reshape_view,
    where,
    widen_half,
)

implements = Topic("Sorting and searching")

_MAX_LINEAR_SEARCH_LENGTH = 64
"""`isin` compares with each of this many elements, and searches more."""

_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
"""The methods of quantiles that pick one element."""


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Value:
    np.empty(0).sort(kind=kind, order=order, stable=stable)  # NumPy validates the options.
    array = as_array(a)
    array, axis = (array.ravel(), 0) if axis is None or not array.ndim else (array, axis)
    if np.iscomplexobj(array):
        return lexsort((array.imag, array.real, np.isnan(array.imag), np.isnan(array.real)), axis)
    return emit(tensorop.ArgsortOp, array, axis=as_axes(axis, array.ndim)[0])


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Value:
    np.empty(0).sort(kind=kind, order=order, stable=stable)  # NumPy validates the options.
    array = as_array(a).ravel() if axis is None else as_array(a)
    (sort_axis,) = as_axes(0 if axis is None else axis, array.ndim)
    # Of real numbers, only zeros show whether a sort is stable.
    if np.iscomplexobj(array) or (array.dtype.kind not in "biu" and (stable or kind in ("stable", "mergesort"))):
        return np.take_along_axis(array, argsort(array, sort_axis), sort_axis)
    return emit(tensorop.SortOp, array, axis=sort_axis)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Value:
    if not len(keys):
        raise TypeError("lexsort needs at least one key")
    first, *others = map(as_array, keys)
    order = argsort(first, axis)
    for key in others:
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order


def _check_kth(result: Value, kth: Any, axis: int | None) -> Value:
    length = result.shape[axis or 0]
    if not has_traced(kth):
        np.partition(np.zeros(length, bool), kth)
        return result
    indices = as_array(kth)
    if kind(indices.dtype) not in "iu":
        raise TypeError(f"kth must be integers, not {indices.dtype}")
    return check_value(result, (indices < -length) | (indices >= length), "kth is out of bounds")


@implements(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    """A sorted array is partitioned at every position."""
    return _check_kth(sort(a, axis), kth, axis)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    return _check_kth(argsort(a, axis), kth, axis)


def _apply_sorter(table: Value, sorter: Value) -> Value:
    if kind(sorter.dtype) not in "iu":
        raise TypeError(f"sorter must be integers, not {sorter.dtype}")
    if sorter.shape != table.shape:
        raise ValueError(f"sorter must have shape {table.shape}, not {sorter.shape}")
    return table[raise_where(sorter < 0, cast(sorter, I64), len(table), "an index in sorter is out of range")]


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Value:
    table = as_array(a) if sorter is None else _apply_sorter(as_array(a), as_array(sorter))
    return emit(tensorop.SearchSortedOp, *promote_arrays(table, as_strong_array(v)), side=side).as_result()


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Value:
    values, members = as_array(element), as_array(test_elements).ravel()
    if len(members) <= _MAX_LINEAR_SEARCH_LENGTH or kind(np.result_type(values, members)) == "c":
        is_member = np.any(values[..., None] == members, -1)
    else:
        members = sort(members)
        is_member = members[searchsorted(members[:-1], values)] == values
    return ~is_member if invert else is_member


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Value:
    points, knots = (as_array(operand).astype(F64, casting="safe") for operand in (x, xp))
    heights = cast(as_array(fp), np.result_type(as_array(fp).dtype, F64))
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ValueError(f"xp and fp must be vectors of one length, not {knots.shape} and {heights.shape}")
    result = heights[-1]
    if len(knots) > 1:
        lower = searchsorted(knots[1:-1], points, "right")
        start, end, first, last = knots[lower], knots[lower + 1], heights[lower], heights[lower + 1]
        slope = (last - first) / (end - start)
        # Beside an infinite height, NumPy tries the line from its other end too.
        forward, backward = slope * (points - start) + first, slope * (points - end) + last
        backward = where(np.isnan(backward) & (first == last) & ~np.isnan(points), first, backward)
        between = where(points == start, first, where(np.isnan(forward), backward, forward))
        result = where(points == knots[-1], result, between)
    result = where(points < knots[0], heights[0] if left is None else left, result)
    return where(points > knots[-1], heights[-1] if right is None else right, result).as_result()


def _compute_order_statistic(
    a: Any, axis: Any, keepdims: bool, skip_nan: bool, fraction: Any = None, method: str = "linear"
) -> Value:
    """A quantile, or without a `fraction` the median."""
    # An integer fraction is 0 or 1, and picks an element too.
    if method == "linear" and fraction is not None and kind(as_array(fraction).dtype) in "biu":
        method = "lower"
    array = as_array(a) if method in _ROUNDINGS else as_inexact(a)
    axes = as_axes(axis, array.ndim)
    rows = sort(merge_axes(widen_half(array), axes))
    fractions = as_array(0.5 if fraction is None else fraction, F64)
    dtype = array.dtype if fraction is None or method in _ROUNDINGS else promote_arrays(array, fraction)[0].dtype
    shape = (*fractions.shape, *(get_keepdims_shape(array, axes) if keepdims else rows.shape[:-1]))
    if not rows.shape[-1]:
        if fraction is not None and not skip_nan:
            raise IndexError(f"cannot take a quantile over the empty axes {axes} of shape {array.shape}")
        return full(shape, np.nan, dtype).as_result()
    last = np.maximum(np.sum(~np.isnan(rows), -1, keepdims=True) - 1, 0) if skip_nan else rows.shape[-1] - 1
    position = reshape_view(fractions, (1,) * (rows.ndim - 1) + (fractions.size,)) * last
    if fraction is None:  # In integers, so that a median needs no f64.
        low_index, high_index = (broadcast(as_array(index // 2, I64), position.shape) for index in (last, last + 1))
    else:
        low_index = cast(_ROUNDINGS.get(method, np.floor)(position), I64)
        high_index = low_index + 1
    low, high = (np.take_along_axis(rows, np.clip(index, 0, last), -1) for index in (low_index, high_index))
    if method in _ROUNDINGS:
        result = low
    elif fraction is None:
        result = where(low_index == high_index, low, (low + high) / 2)
    else:
        remainder = np.ceil(position % 1) / 2 if method == "midpoint" else position % 1
        weight = cast(remainder, np.result_type(rows.dtype, dtype))
        gap = high - low
        result = where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    result = result if skip_nan or kind(dtype) != "f" else where(np.isnan(rows[..., -1:]), np.nan, result)
    return cast(reshape_view(np.moveaxis(result, -1, 0), shape), dtype).as_result()


def _implement_median(skip_nan: bool) -> Any:
    def implementation(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Value:
        return _compute_order_statistic(a, axis, keepdims, skip_nan)

    return implementation


def _implement_quantile(max_q: int, skip_nan: bool) -> Any:
    def implementation(a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: bool = False) -> Value:
        if method not in ("linear", "midpoint", *_ROUNDINGS):
            np.quantile([0], 0, method=method)  # NumPy raises for a method that does not exist.
            raise make_unsupported_error(f"quantiles by the method {method!r}")
        if kind(dtype := as_array(a).dtype) == "c" or (dtype == BOOL and method not in _ROUNDINGS):
            raise TypeError(f"the method {method!r} cannot take quantiles of {dtype}")
        fraction = as_operand(q) if max_q == 1 else as_operand(q) / max_q
        if np.ndim(fraction) > 2:
            raise ValueError(f"q must have at most 2 axes, not shape {fraction.shape}")
        is_invalid = ((fraction >= 0) & (fraction <= 1)) ^ True
        fraction = check_value(fraction, is_invalid, f"q must be in the range [0, {max_q}]")
        return _compute_order_statistic(a, axis, keepdims, skip_nan, fraction, method)

    return implementation


statistics = Topic("Statistics")
statistics(np.median)(_implement_median(skip_nan=False))
statistics(np.nanmedian)(_implement_median(skip_nan=True))
statistics(np.quantile)(_implement_quantile(1, skip_nan=False))
statistics(np.nanquantile)(_implement_quantile(1, skip_nan=True))
statistics(np.percentile)(_implement_quantile(100, skip_nan=False))
statistics(np.nanpercentile)(_implement_quantile(100, skip_nan=True))
