"""Changing shapes, joining and repeating. What NumPy gives as a view is a view here."""

from __future__ import annotations

import operator
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaia.dialects import tensorop
from gaia.dialects.elements import I64, Shape, get_real_dtype, kind
from gaia.dialects.rounding import ceil_divide
from gaia.frontend.numpy.checks import convert_python_number
from gaia.frontend.registry import Topic, Traced
from gaia.frontend.scalars import HostScalar
from gaia.frontend.trace import Known
from gaia.frontend.trees import flatten
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    as_shape,
    broadcast,
    cast,
    constant,
    copy_array,
    emit,
    full,
    get_axis_order,
    iota,
    promote_arrays,
    reshape_view,
    store,
    where,
)
from gaia.frontend.views import ComplexPart, Reshape, Strided, Transpose

implements = Topic("Shapes and views")


@implements(np.shape)
def shape(a: Any) -> Any:
    return as_array(a).shape


@implements(np.ndim)
def ndim(a: Any) -> Any:
    return as_array(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    sizes = as_array(a).shape
    return prod(sizes[axis] for axis in as_axes(axis, len(sizes)))


def _merges_axes(old: Shape, new: Shape) -> bool:
    return not {1, *accumulate(old, operator.mul)} <= {1, *accumulate(new, operator.mul)}


def _copy_as_possible_alias(array: Value, sizes: Shape) -> Value:
    alias = copy_array(reshape_view(array, sizes))
    alias.storage.possible_aliases = (array.storage,)
    array.storage.possible_aliases += (alias.storage,)
    return alias


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Value:
    array = as_array(a)
    sizes = as_shape(shape)
    if order == "F" or (order == "A" and array.flags.fnc):
        return reshape(array.T, sizes[::-1], copy=copy).T
    sizes = np.broadcast_to(False, array.shape).reshape(sizes).shape
    if not array.storage.is_order_known and copy is None and _merges_axes(array.shape, sizes):
        return _copy_as_possible_alias(array, sizes)
    if not copy:
        try:
            return array.make_view(Reshape(sizes), sizes, array.make_layout_array().reshape(sizes, copy=False).strides)
        except ValueError:
            if copy is False:
                raise
    return copy_array(reshape_view(array, sizes), "C")


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Value:
    array = as_array(a)
    if order == "F" or (order == "A" and array.flags.fnc):
        array = array.T
    elif order == "K":
        array = transpose(array, get_axis_order(array))
    return reshape(array, -1, copy=(array.storage.is_order_known and not array.flags.c_contiguous) or None)


@implements(np.transpose, np.permute_dims)
def transpose(a: Any, axes: Any = None) -> Value:
    array = as_array(a)
    order = tuple(reversed(range(array.ndim))) if axes is None else as_axes(axes, array.ndim)
    if len(order) != array.ndim:
        raise ValueError(f"the axes {axes} do not match an array of rank {array.ndim}")
    sizes, strides = (tuple(values[axis] for axis in order) for values in (array.shape, array.element_strides))
    return array.make_view(None if order == tuple(range(array.ndim)) else Transpose(order), sizes, strides)


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Value:
    array = as_array(a)
    (first,), (second,) = as_axes(axis1, array.ndim), as_axes(axis2, array.ndim)
    return transpose(array, [{first: second, second: first}.get(axis, axis) for axis in range(array.ndim)])


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Value:
    array = as_array(a)
    return reshape(array, np.squeeze(array.make_layout_array(), axis).shape)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Value:
    view = broadcast(as_array(array), as_shape(shape))[...]
    view.writeable = False
    return view


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    arrays = [as_array(argument) for argument in args]
    sizes = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(broadcast(array, sizes) for array in arrays)


def _make_strided_view(array: Value, rearrange: Any) -> Value:
    """A read-only view that repeats or skips elements. `rearrange` makes it from a NumPy array, by strides alone."""
    contiguous = copy_array(array, "C").make_layout_array()
    target = rearrange(contiguous)
    base = contiguous.__array_interface__["data"][0]
    offset = target.__array_interface__["data"][0] - base if target.size else 0
    layout = rearrange(array.make_layout_array()).strides
    view = array.make_view(Strided(offset, target.shape, target.strides), target.shape, layout)
    view.writeable = False
    return view


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return _make_strided_view(as_array(a), lambda source: source.diagonal(offset, axis1, axis2))


@implements(sliding_window_view)
def sliding_window(x: Any, window_shape: Any, axis: Any = None) -> Value:
    return _make_strided_view(as_array(x), lambda source: sliding_window_view(source, as_shape(window_shape), axis))


def _view_complex_part(array: Value, name: str) -> Value:
    strides = tuple(2 * stride for stride in array.element_strides)
    view = array.make_view(ComplexPart(name), array.shape, strides, get_real_dtype(array.dtype))
    return view.as_result(array.is_weak) if array.is_scalar else view


@implements(np.real)
def real(val: Any) -> Value:
    array = as_array(val)
    return _view_complex_part(array, "real") if kind(array.dtype) == "c" else array


@implements(np.imag)
def imag(val: Any) -> Value:
    array = as_array(val)
    if kind(array.dtype) == "c":
        return _view_complex_part(array, "imag")
    zero = full((), 0, array.dtype)
    is_scalar = array.is_scalar or isinstance(val, HostScalar | int | float | np.generic)
    return zero.as_result() if is_scalar else broadcast_to(zero, array.shape)


@implements(np.concatenate, np.concat)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: str = "same_kind") -> Value:
    if not (parts := list(arrays)):
        raise ValueError("need at least one array to concatenate")
    parts = (
        promote_arrays(*parts) if dtype is None else [as_array(part).astype(dtype, casting=casting) for part in parts]
    )
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    return emit(tensorop.ConcatOp, *parts, axis=as_axes(axis, parts[0].ndim)[0])


@implements(np.block)
def block(arrays: Any) -> Value:
    def get_depth(part: Any) -> int:
        return 1 + get_depth(part[0]) if isinstance(part, list) else 0

    def join_blocks(part: Any, level: int) -> Value:
        if get_depth(part) != level:
            raise ValueError("the lists of a block must be nested to one depth")
        if level:
            return concatenate([join_blocks(part, level - 1) for part in part], -level)
        return copy_array(reshape_view(as_array(part), (1,) * (rank - np.ndim(part)) + np.shape(part)))

    rank = max(get_depth(arrays), *map(np.ndim, flatten(arrays)[0]))
    return join_blocks(arrays, get_depth(arrays))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Value:
    array = as_array(a)
    if axis is None:
        return reshape_view(roll(array.ravel(), shift, 0), array.shape)
    if isinstance(shift, Traced) and as_array(shift).known is not Known.NOW and not np.ndim(shift) + np.ndim(axis):
        length = array.shape[axis]
        return np.take(array, (iota(length) - as_array(shift).astype(int)) % max(length, 1), axis)
    shifts = [0] * array.ndim
    for amount, shift_axis in np.broadcast(as_shape(shift), as_shape(axis)):
        shifts[as_axes(shift_axis, array.ndim)[0]] += int(amount)
    return copy_array(emit(tensorop.RollOp, array, shifts=tuple(shifts)), "K", [array])


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Value:
    array = as_array(a).ravel() if axis is None else as_array(a)
    (axis,) = as_axes(axis, array.ndim)
    counts = as_array(repeats).contents("as counts it gives repeat a shape that depends on data")
    before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if np.size(counts) != 1:
        return np.take(array, constant(np.repeat(np.arange(length), counts)), axis)
    count = int(np.ravel(counts)[0])
    repeated = broadcast(reshape_view(array, (*before, length, 1, *after)), (*before, length, count, *after))
    return copy_array(reshape_view(repeated, (*before, length * count, *after)))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Value:
    array = as_array(A)
    counts = as_shape(reps)
    rank = max(array.ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(sizes)) + sizes for sizes in (counts, array.shape)), strict=True))
    repeated = broadcast(reshape_view(array, [n for _, size in pairs for n in (1, size)]), sum(pairs, ()))
    return copy_array(reshape_view(repeated, [count * size for count, size in pairs]), like=[array])


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Value:
    flat = as_array(a).ravel()
    sizes = as_shape(new_shape)
    if not flat.size:
        return full(sizes, 0, flat.dtype)
    return copy_array(reshape_view(tile(flat, ceil_divide(prod(sizes), flat.size))[: prod(sizes)], sizes))


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Value:
    array = as_array(arr).ravel() if axis is None else as_array(arr)
    removed = obj if isinstance(obj, slice) else np.asarray(obj, None if np.size(obj) else int)
    return np.take(array, constant(np.delete(np.arange(array.shape[axis or 0]), removed)), axis or 0)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Value:
    array = as_array(arr).ravel() if axis is None else as_array(arr)
    (axis,) = as_axes(axis or 0, array.ndim)
    length = array.shape[axis]
    indices = _normalize_insert_indices(obj, length)
    inserted = as_array(convert_python_number(values, array.dtype), array.dtype)
    count = indices.size
    if count == 1:
        inserted = reshape_view(inserted, (1,) * (array.ndim - inserted.ndim) + inserted.shape)
        inserted = inserted if indices.ndim else np.moveaxis(inserted, 0, axis)
        count = inserted.shape[axis]
    store(block := full((*array.shape[:axis], count, *array.shape[axis + 1 :]), 0, array.dtype), inserted)
    if not count or (indices.size == 1 and not isinstance(indices, Traced)):
        before, after = np.split(array, [int(indices.sum())], axis)
        return copy_array(concatenate([before, block, after], axis), "A", [array])
    indices = np.broadcast_to(indices.ravel(), count)
    order = np.argsort(indices, stable=True)
    destinations = as_array(indices[order] + np.arange(count))
    output_index = iota(length + count)
    preceding_count = np.searchsorted(destinations, output_index)
    next_insert = np.minimum(preceding_count, count - 1)
    sources = where(
        destinations[next_insert] == output_index, length + as_array(order)[next_insert], output_index - preceding_count
    )
    return copy_array(concatenate([array, block], axis).take(sources, axis), "A", [array])


def _normalize_insert_indices(obj: Any, length: int) -> Value:
    """The indices in `obj`, from 0 to `length`. They are a NumPy array if they are known at trace time."""
    indices = as_array(np.arange(*obj.indices(length)) if isinstance(obj, slice) else obj)
    if indices.ndim > 1 or (indices.size and kind(indices.dtype) not in "biu"):
        raise ValueError(f"obj must be an integer, a slice or a vector of integers, not {indices}")
    if indices.known is not Known.NOW and kind(indices.dtype) != "b":
        wrapped = where(indices < 0, cast(indices, I64) + length, cast(indices, I64))
        return emit(tensorop.WrapIndexOp, where(wrapped < 0, length + 1, wrapped), size=length + 1)
    values = np.asarray(indices.contents("as a mask it gives insert a shape that depends on data"))
    values = np.flatnonzero(values) if kind(values.dtype) == "b" else values.astype(I64)
    if np.any((values < -length) | (values > length)):
        raise IndexError(f"an index in obj is out of bounds for an axis of size {length}")
    return np.where(values < 0, values + length, values)
