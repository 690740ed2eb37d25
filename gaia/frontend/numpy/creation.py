"""Making arrays. These are traced even with no traced argument, so that the function can then fill them."""

from __future__ import annotations

import operator
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, I64, kind
from gaia.frontend.numpy.checks import convert_elements, convert_python_int, convert_python_number
from gaia.frontend.registry import Topic, Traced, evaluate_now, make_unsupported_error
from gaia.frontend.scalars import HostScalar
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import (
    Value,
    as_array,
    as_operand,
    as_shape,
    broadcast,
    can_cast,
    cast,
    copy_array,
    emit,
    full,
    get_common_dtype,
    iota,
    reshape_view,
    validate_dtype,
    where,
)
from gaia.frontend.views import Bitcast, Reshape

topic = Topic("Creation and conversion")
creates = partial(topic, creates=True)


def _check_optional_dtype(dtype: Any) -> Any:
    return None if dtype is None else validate_dtype(dtype)


@creates(np.full)
def create_full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Value:
    sizes = as_shape(shape)
    if min(sizes, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    dtype = _check_optional_dtype(dtype)
    value = as_array(fill_value if dtype is None else convert_python_int(fill_value, dtype), dtype)
    if isinstance(fill_value, Traced) or value.shape:
        return copy_array(broadcast(value, sizes), order)
    return copy_array(full(sizes, value.contents(""), value.dtype), order)


@creates(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None, order: str = "C") -> Value:
    return create_full(shape, 0, np.dtype(dtype), order)


@creates(np.ones)
def ones(shape: Any, dtype: Any = None, order: str = "C") -> Value:
    return create_full(shape, 1, np.dtype(dtype), order)


@creates(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", shape: Any = None) -> Value:
    template = as_array(a)
    result = create_full(
        template.shape if shape is None else shape, fill_value, template.dtype if dtype is None else dtype
    )
    return copy_array(result, order, [template])


@creates(np.zeros_like, np.empty_like)
def zeros_like(a: Any, *args: Any, **kwargs: Any) -> Value:
    return full_like(a, 0, *args, **kwargs)


@creates(np.ones_like)
def ones_like(a: Any, *args: Any, **kwargs: Any) -> Value:
    return full_like(a, 1, *args, **kwargs)


@creates(np.eye)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: str = "C") -> Value:
    shape = as_shape((N, N if M is None else M))
    diagonal = operator.index(k) or None
    ones = emit(tensorop.ConstantOp, shape=shape, dtype=validate_dtype(dtype), kind="eye", diagonal=diagonal)
    return copy_array(ones, order)


@creates(np.identity)
def identity(n: int, dtype: Any = None) -> Value:
    return eye(n, dtype=dtype)


@creates(np.tri)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Value:
    rows, columns = as_shape((N, N if M is None else M))
    return cast(iota(rows)[:, None] + k >= iota(columns), validate_dtype(dtype))


@creates(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    bounds = (0, start, step) if stop is None else (0 if start is None else start, stop, step)
    purpose = "it cannot set the length of arange: add it to np.arange(size)"
    start, stop, step = (bound.contents(purpose) if isinstance(bound, Traced) else bound for bound in bounds)
    step = 1 if step is None else step
    dtype = np.result_type(I64, *map(np.asarray, (start, stop, step))) if dtype is None else validate_dtype(dtype)
    if kind(dtype) not in "iuf" or dtype.itemsize < 4:
        return evaluate_now(np.arange, start, stop, step, dtype)
    size = max(0, ceil((stop - start) / step))
    # NumPy steps by the difference of the first two elements, as the dtype holds them.
    first = np.array([start, start + step if size > 1 else start]).astype(dtype)
    return iota(size, dtype, first[0], np.diff(first)[0])


@creates(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if (count := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {count}, must be non-negative.")
    start, stop = as_operand(start), as_operand(stop)
    compute_dtype = get_common_dtype(start, stop, 0.0)
    steps = count - bool(endpoint)
    first, last = as_array(start, compute_dtype), as_array(stop, compute_dtype)
    delta = where(first == last, 0, last - first)  # Equal ends may be infinite.
    index = reshape_view(iota(count), (count,) + (1,) * delta.ndim)
    step = delta / steps if steps > 0 else np.nan
    offsets = cast(index, compute_dtype) * (step if steps > 0 else delta)
    if steps > 0:  # NumPy divides first if a step underflows.
        has_underflow = np.any(step == 0) if delta.ndim else step == 0
        offsets = where(has_underflow, cast(index, compute_dtype) / steps * delta, offsets)
    samples = offsets + first
    if endpoint and count > 1:
        samples = where(index == steps, last, samples)
    if dtype is not None:
        samples = cast(np.floor(samples) if kind(np.dtype(dtype)) in "iu" else samples, validate_dtype(dtype))
    samples = np.moveaxis(samples, 0, axis)
    return (samples, step) if retstep else samples


@creates(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    axes = np.meshgrid(
        *(cast(iota(n), validate_dtype(dtype)) for n in as_shape(dimensions)), indexing="ij", sparse=sparse
    )
    return tuple(axes) if sparse else np.stack(axes)


@creates(np.array)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0) -> Value:
    source = as_array(object)
    dtype = _check_optional_dtype(dtype)
    if isinstance(object, Traced):
        result = source if dtype is None else cast(convert_python_number(source, dtype), dtype)
    else:
        result = source if dtype is None else as_array(convert_elements(object, dtype), dtype)
    has_order = order not in ("C", "F") or (result.storage.is_order_known and result.flags[f"{order}_contiguous"])
    if copy or result is not object or result.is_scalar or not has_order:
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        result = copy_array(result, order or "K", [source])
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@creates(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Value:
    return array(a, dtype, copy=copy, order=order)


@creates(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Value:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@creates(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Value:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@topic(np.copy)
def copy(a: Any, order: str = "K") -> Value:
    return array(a, order=order)


@topic(np.astype, np.ndarray.astype)
def astype(x: Any, dtype: Any, order: str = "K", casting: str = "unsafe", copy: bool = True) -> Value:
    source = as_array(x)
    if not can_cast(source.dtype, validate_dtype(dtype), casting):
        raise TypeError(f"cannot cast from {source.dtype} to {np.dtype(dtype)} with the casting rule '{casting}'")
    result = array(source, np.dtype(dtype), copy=copy or None, order=order)
    return result.as_result() if source.is_scalar else result


@topic(np.ndarray.view)
def view(x: Tracer, dtype: Any = None) -> Value:
    dtype = x.dtype if dtype is None else validate_dtype(dtype)
    if dtype == x.dtype:
        return x.make_view(Reshape(x.shape), x.shape, x.layout)
    if dtype.itemsize != x.itemsize or {kind(dtype), kind(x.dtype)} & set("bc"):
        raise make_unsupported_error(f"a view of {x.dtype} as {dtype}: both must be integers or floats of one size")
    return x.make_view(Bitcast(dtype), x.shape, x.layout, dtype)


@topic(np.diag)
def diag(v: Any, k: int = 0) -> Value:
    source = as_array(v)
    if source.ndim == 2:
        return np.diagonal(source, k)
    if source.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    size = len(source) + abs(k)
    return where(eye(size, k=k, dtype=BOOL), np.pad(source, (max(k, 0), max(-k, 0))), full((), 0, source.dtype))


@topic(np.result_type)
def result_type(*operands: Any) -> Any:
    converted = [as_operand(value) if isinstance(value, Traced) else value for value in operands]
    return get_common_dtype(
        *(value if np.isscalar(value) or isinstance(value, Traced) else np.dtype(value) for value in converted)
    )


@topic(np.can_cast)
def can_cast_(from_: Any, to: Any, casting: str = "safe") -> bool:
    return can_cast(from_.dtype, to, casting)


topic(np.iscomplexobj)(lambda x: kind(as_array(x).dtype) == "c")
topic(np.isrealobj)(lambda x: kind(as_array(x).dtype) != "c")


@topic(np.isscalar)
def isscalar(element: Any) -> bool:
    return isinstance(element, HostScalar) or (isinstance(element, Tracer) and element.is_scalar)
