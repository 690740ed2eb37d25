"""NumPy's functions that pick elements by index or by mask, to read them or to write them."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, I64, kind
from gaia.frontend.numpy.checks import check_value, convert_python_int, convert_python_number
from gaia.frontend.numpy.grids import orient_vectors
from gaia.frontend.numpy.indexing import as_indices, gather, implements, scatter
from gaia.frontend.numpy.selection import NonzeroIndices
from gaia.frontend.registry import evaluate_now, make_unsupported_error
from gaia.frontend.trace import Known
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    as_operand,
    as_shape,
    cast,
    copy_array,
    emit,
    get_common_dtype,
    iota,
    promote_arrays,
    raise_where,
    reshape_view,
    store,
    where,
)


def _apply_index_mode(indices: Any, size: int, mode: str | None) -> Value:
    indices = as_indices(indices)
    if kind(indices.dtype) not in "biu":
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if mode in ("raise", None):
        return cast(indices, I64) if indices.dtype == BOOL else indices
    if mode not in ("wrap", "clip"):
        raise ValueError(f"the mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return cast(indices, I64) % size if mode == "wrap" else np.clip(cast(indices, I64), 0, size - 1)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Value:
    array = as_array(a).ravel() if axis is None else as_array(a)
    (axis,) = as_axes(axis, array.ndim)
    return gather(array, _apply_index_mode(indices, array.shape[axis], mode), axis)


@implements(np.put)
def put(a: Tracer, ind: Any, v: Any, mode: str = "raise") -> None:
    indices = _apply_index_mode(ind, a.size, mode).ravel()
    values = as_array(convert_python_number(v, a.dtype), a.dtype)
    if values.size:
        scatter(reshape_view(a, (a.size,)), indices, 0, np.resize(values, indices.shape), "set")


@implements(np.choose)
def choose(a: Any, choices: Any, mode: str = "raise") -> Value:
    options = promote_arrays(*choices)
    indices = _apply_index_mode(a, len(options), mode)
    is_invalid = mode == "raise" and (indices < 0) | (indices >= len(options))
    checked = check_value(indices, is_invalid, "an entry of choose names no choice")
    return select([checked == position for position in range(len(options))], options, options[0]).as_result()


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    condition = copy_array(as_array(a, BOOL))
    if condition.known is not Known.AT_RUN_TIME:
        return evaluate_now(np.nonzero, condition)
    if not condition.ndim:
        raise ValueError("nonzero takes an array with at least one axis")
    return tuple(NonzeroIndices(condition, axis) for axis in range(condition.ndim))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Value:
    return nonzero(as_array(a).ravel())[0]


@implements(np.where)
def where_(condition: Any, *choices: Any) -> Value:
    if not choices:
        return nonzero(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    operands = [as_operand(choice) for choice in choices]
    dtype = get_common_dtype(*operands)
    return where(condition, *(convert_python_int(operand, dtype) for operand in operands))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    if not (conditions := [as_array(condition) for condition in condlist]):
        raise ValueError("condlist must not be empty")
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError(f"condlist must hold boolean arrays, not {[str(condition.dtype) for condition in conditions]}")
    *choices, result = promote_arrays(*choicelist, default)
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    store(dst, convert_python_int(src, dst.dtype), casting, where)


@implements(np.putmask)
def putmask(a: Tracer, mask: Any, values: Any) -> None:
    is_array = isinstance(values, np.ndarray) or (isinstance(values, Tracer) and not values.is_scalar)
    if is_array and not np.can_cast(values.dtype, a.dtype):
        raise TypeError(f"putmask cannot safely cast values from {values.dtype} to {a.dtype}")
    if (source := as_array(convert_python_number(values, a.dtype), a.dtype)).size:
        store(a, np.resize(source, a.shape), mask=reshape_view(as_array(mask), a.shape))


@implements(np.fill_diagonal)
def fill_diagonal(a: Tracer, val: Any) -> None:
    if a.ndim < 2:
        raise ValueError(f"fill_diagonal needs an array of rank 2 or more, not {a.ndim}")
    if a.ndim > 2:
        raise make_unsupported_error(f"fill_diagonal on an array of rank {a.ndim}")
    rows, columns = a.shape
    if not (values := as_array(convert_python_number(val, a.dtype), a.dtype)).size:
        return
    values = values if values.size == 1 else np.resize(values, (columns,))
    store(a, values.ravel(), mask=emit(tensorop.ConstantOp, shape=(rows, columns), dtype=BOOL, kind="eye"))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Value, ...]:
    shape = as_shape(shape)
    if order == "F":
        return unravel_index(indices, shape[::-1])[::-1]
    size = prod(shape)
    flat = cast(_apply_index_mode(indices, size, "raise"), I64)
    flat = raise_where(flat < 0, flat, size, f"an index is out of bounds for an array of size {size}")
    return tuple(flat // prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape)))


def _index_along_axis(array: Value, indices: Any, axis: int | None) -> tuple[Value, tuple[Value, ...]]:
    """The array to index, and an index with `indices` at `axis` and every position of each other axis."""
    array = array.flat if axis is None else array
    (axis,) = as_axes(axis, array.ndim)
    indices = as_array(indices)
    if kind(indices.dtype) not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    if indices.ndim != array.ndim:
        raise ValueError(f"indices must have rank {array.ndim}, not {indices.ndim}")
    grids = orient_vectors([iota(size) for size in array.shape], range(array.ndim))
    return array, (*grids[:axis], indices, *grids[axis + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    array, index = _index_along_axis(as_array(arr), indices, axis)
    return array[index]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if not isinstance(arr, Tracer):
        store(arr, values)
    array, index = _index_along_axis(arr, indices, axis)
    if axis is None and not arr.flags.c_contiguous:
        raise ValueError("with axis=None, arr must be C-contiguous, or its flattened copy is read-only")
    array[index] = values


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Value, ...]:
    vectors = [as_indices(argument) for argument in args]
    if any(vector.ndim != 1 for vector in vectors):
        raise ValueError(f"ix_ takes vectors, not arrays of shapes {[vector.shape for vector in vectors]}")
    indices = [as_array(flatnonzero(vector)) if vector.dtype == BOOL else vector for vector in vectors]
    return tuple(orient_vectors(indices, range(len(indices))))


def _implement_from_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that reads only the shape of its array."""
    return lambda arr, *args, **kwargs: evaluate_now(function, as_array(arr).make_layout_array(), *args, **kwargs)


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_implement_from_shape(_function))
