"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, I64, DType, kind
from gaia.dialects.scalars import COMBINERS
from gaia.dialects.tensorop.reductions import COMBINERS_WITHOUT_IDENTITY
from gaia.frontend.numpy.extended_range import choose_encoding
from gaia.frontend.registry import Topic, make_unsupported_error
from gaia.frontend.trace import Known
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    broadcast,
    cast,
    copy_array,
    emit,
    full,
    raise_where,
    reshape_view,
    validate_dtype,
    widen_half,
)
from gaia.frontend.values import where as select

implements = Topic("Reductions")
accumulating = partial(implements, accumulates=True)
methods = partial(Topic("Ufunc methods"), accumulates=True)

_UFUNC_COMBINERS: dict[np.ufunc, str] = {
    np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min", np.fmax: "fmax", np.fmin: "fmin",
    np.logical_and: "and", np.logical_or: "or", np.logical_xor: "xor", np.logaddexp: "logaddexp",
    np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor",
}  # fmt: skip
_MAX_UNROLLED_LENGTH = 256
"""A ufunc that is not associative is applied once for each element of the axis."""


def emit_reduction(combiner: str, array: Value, axes: tuple[int, ...], keepdims: bool = False) -> Value:
    if len(axes) == array.ndim:
        result = emit(tensorop.ReduceAllOp, array, combiner=combiner)
    else:
        result = emit(tensorop.ReduceOp, array, combiner=combiner, axes=tuple(sorted(axes)))
    return reshape_view(result, get_keepdims_shape(array, axes)) if keepdims else result


def get_keepdims_shape(array: Value, axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(array.shape)]


def get_reduction_axes(array: Value, axis: Any) -> tuple[int, ...]:
    """NumPy lets a reduction name axis 0 or -1 of a scalar."""
    return () if not array.ndim and axis in (0, -1) else as_axes(axis, array.ndim)


def _resolve_dtype(ufunc: np.ufunc, array: Value, dtype: Any) -> DType:
    return validate_dtype(ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype)


def _cast_operand(ufunc: np.ufunc, array: Value, dtype: DType) -> Value:
    """Integer sums widen in the op, where a cast before it would only hide the narrow type from the schedule."""
    widens = ufunc in (np.add, np.multiply) and kind(array.dtype) in "biu" and dtype.itemsize == 8
    return array if widens and kind(dtype) == ("u" if kind(array.dtype) == "u" else "i") else cast(array, dtype)


def _accumulate_unrolled(ufunc: np.ufunc, rows: list[Value]) -> list[Value]:
    if len(rows) > _MAX_UNROLLED_LENGTH:
        raise make_unsupported_error(
            f"{ufunc.__name__} along more than {_MAX_UNROLLED_LENGTH} elements; use gaia.ops.scan"
        )
    for index in range(1, len(rows)):
        rows[index] = ufunc(rows[index - 1], rows[index])
    return rows


def _prepend_initial(array: Value, axes: tuple[int, ...], initial: Value) -> Value:
    """`initial` and then the elements along `axes`, on axis 0. Without `initial`, their total could overflow."""
    kept = tuple(size for axis, size in enumerate(array.shape) if axis not in axes)
    count = prod(array.shape[axis] for axis in axes)
    rows = reshape_view(np.moveaxis(array, sorted(axes), range(len(axes))), (count, *kept))
    return np.concatenate([broadcast(initial, (1, *kept)), rows])


@methods(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    source = as_array(array)
    axes = get_reduction_axes(source, axis)
    dtype = _resolve_dtype(ufunc, source, dtype)
    if (combiner := _UFUNC_COMBINERS.get(ufunc)) is None:
        if len(axes) != 1 or where is not True or not source.shape[axes[0]]:
            raise make_unsupported_error(
                f"{ufunc.__name__}.reduce over other than one axis with elements, or with a mask"
            )
        start = [] if initial is None else [as_array(initial, dtype)]
        result = _accumulate_unrolled(ufunc, start + list(np.moveaxis(cast(source, dtype), axes[0], 0)))[-1]
        return copy_array(reshape_view(result, get_keepdims_shape(source, axes)) if keepdims else result).as_result()
    source = _cast_operand(ufunc, source, dtype)
    if where is not True:
        if combiner in COMBINERS_WITHOUT_IDENTITY and initial is None:
            raise ValueError(f"{ufunc.__name__} has no identity, so a where mask needs 'initial'")
        identity = full((), COMBINERS[combiner].get_identity([source.dtype])[0], source.dtype)
        source = select(broadcast(as_array(where, BOOL), source.shape), source, identity)
    if initial is not None and any(not source.shape[i] for i in axes):
        result = broadcast(as_array(initial, dtype), emit_reduction("any", source, axes, keepdims).shape)
        return copy_array(result).as_result()
    if initial is not None and combiner in ("sum", "prod") and kind(dtype) in "fc":
        result = emit_reduction(combiner, _prepend_initial(source, axes, as_array(initial, dtype)), (0,))
        return (reshape_view(result, get_keepdims_shape(source, axes)) if keepdims else result).as_result()
    result = cast(emit_reduction(combiner, source, axes, keepdims), dtype)
    return (result if initial is None else ufunc(as_array(initial, dtype), result)).as_result()


@methods(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Value:
    source = as_array(array)
    (axis,) = as_axes(axis, source.ndim)
    dtype = _resolve_dtype(ufunc, source, dtype)
    if (combiner := _UFUNC_COMBINERS.get(ufunc)) is not None:
        return cast(emit(tensorop.ScanOp, _cast_operand(ufunc, source, dtype), combiner=combiner, axis=axis), dtype)
    rows = _accumulate_unrolled(ufunc, list(np.moveaxis(cast(source, dtype), axis, 0)))
    return np.stack(rows, axis) if rows else source.astype(dtype)


@methods(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Value:
    """Each segment combines at most two nodes from each level of a binary tree over the axis. Segments may overlap."""
    if ufunc not in _UFUNC_COMBINERS:
        raise make_unsupported_error(
            f"{ufunc.__name__}.reduceat, which is not associative; use {ufunc.__name__}.reduce on slices"
        )
    source = as_array(array)
    starts = as_array(indices, I64)
    if starts.ndim != 1:
        raise ValueError(f"reduceat takes a vector of indices, not an array of shape {starts.shape}")
    (axis,) = as_axes(axis, source.ndim)
    dtype = _resolve_dtype(ufunc, source, dtype)
    encoding = choose_encoding(ufunc, dtype, source.shape[axis])
    level = encoding.encode(np.moveaxis(widen_half(cast(source, dtype)), axis, 0))
    result = level[select(starts < 0, len(level), starts)]
    low, high = starts + 1, np.append(starts, len(level))[1:]
    while len(level) > 1 and (starts.known is not Known.NOW or np.any(low < high)):
        for end, node in ((low, low), (high, high - 1)):
            is_unpaired = reshape_view((low < high) & (end & 1 == 1), (len(starts),) + (1,) * (level.ndim - 1))
            result = select(is_unpaired, encoding.combine(result, np.take(level, node, 0, mode="clip")), result)
        level = encoding.combine(level[:-1:2], level[1::2])
        low, high = (low + 1) >> 1, high >> 1
    return copy_array(cast(np.moveaxis(encoding.decode(result), 0, axis), dtype))


def replace_nan(a: Any, replacement: float) -> Value:
    array = as_array(a)
    return select(np.isnan(array), replacement, array) if kind(array.dtype) in "fc" else array


def _implement_reduction(ufunc: np.ufunc, prepare: Callable[[Any], Value] = as_array) -> Any:
    def implementation(a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Value:
        return reduce(ufunc, prepare(a), axis, *args, **kwargs)

    return implementation


def _implement_scan(ufunc: np.ufunc, prepare: Callable[[Any], Value] = as_array) -> Any:
    def implementation(a: Any, axis: int | None = None, dtype: Any = None) -> Value:
        return accumulate(ufunc, prepare(a).ravel() if axis is None or not np.ndim(a) else prepare(a), axis or 0, dtype)

    return implementation


def _implement_arg_reduction(combiner: str, prepare: Callable[[Any], Value] = as_array) -> Any:
    def implementation(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Value:
        array = prepare(a)
        return emit_reduction(combiner, array, get_reduction_axes(array, axis), keepdims).as_result()

    return implementation


_zero_for_nan = partial(replace_nan, replacement=0)
_one_for_nan = partial(replace_nan, replacement=1)

accumulating(np.sum)(_implement_reduction(np.add))
accumulating(np.prod)(_implement_reduction(np.multiply))
implements(np.max, np.amax)(_implement_reduction(np.maximum))
implements(np.min, np.amin)(_implement_reduction(np.minimum))
implements(np.all)(_implement_reduction(np.logical_and))
implements(np.any)(_implement_reduction(np.logical_or))
accumulating(np.nansum)(_implement_reduction(np.add, _zero_for_nan))
accumulating(np.nanprod)(_implement_reduction(np.multiply, _one_for_nan))
implements(np.nanmax)(_implement_reduction(np.fmax))
implements(np.nanmin)(_implement_reduction(np.fmin))
accumulating(np.cumsum)(_implement_scan(np.add))
accumulating(np.cumprod)(_implement_scan(np.multiply))
accumulating(np.nancumsum)(_implement_scan(np.add, _zero_for_nan))
accumulating(np.nancumprod)(_implement_scan(np.multiply, _one_for_nan))
implements(np.argmax)(_implement_arg_reduction("argmax"))
implements(np.argmin)(_implement_arg_reduction("argmin"))


def _implement_nan_arg_reduction(combiner: str, replacement: float) -> Any:
    """Like NumPy, the implementation raises `ValueError` for a slice that is all NaN."""
    find_index = _implement_arg_reduction(combiner, partial(replace_nan, replacement=replacement))

    def implementation(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Value:
        index = find_index(a, axis, keepdims=keepdims)
        is_all_nan = np.isnan(a).all(axis, keepdims=keepdims)
        return raise_where(is_all_nan, index, np.size(a, axis), "a slice holds nothing but NaN").as_result()

    return implementation


implements(np.nanargmax)(_implement_nan_arg_reduction("argmax", -np.inf))
implements(np.nanargmin)(_implement_nan_arg_reduction("argmin", np.inf))


def _implement_cumulative(ufunc: np.ufunc) -> Any:
    def implementation(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Value:
        array = np.atleast_1d(as_array(x))
        if axis is None and array.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        (scan_axis,) = as_axes(axis, array.ndim)
        widths = [(int(include_initial and i == scan_axis), 0) for i in range(array.ndim)]
        return np.pad(accumulate(ufunc, array, scan_axis, dtype), widths, constant_values=ufunc.identity)

    return implementation


accumulating(np.cumulative_sum)(_implement_cumulative(np.add))
accumulating(np.cumulative_prod)(_implement_cumulative(np.multiply))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return reduce(np.add, as_array(a, BOOL), axis, I64, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return reduce(np.maximum, a, axis, keepdims=keepdims) - reduce(np.minimum, a, axis, keepdims=keepdims)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return reduce(np.add, np.diagonal(as_array(a), offset, axis1, axis2), -1, dtype)


@implements(np.linalg.trace)
def matrix_trace(x: Any, *, offset: int = 0, dtype: Any = None) -> Value:
    return trace(x, offset, -2, -1, dtype)
