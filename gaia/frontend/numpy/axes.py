"""Moving, adding and reversing axes. Every result is a view."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gaia.frontend.numpy.shapes import diagonal, implements, reshape, swapaxes, transpose
from gaia.frontend.values import Value, as_array, as_axes, as_shape, reshape_view


def index_axis(axis: int, entry: int | slice) -> tuple[int | slice, ...]:
    """The index that applies `entry` to the non-negative `axis` and keeps the other axes whole."""
    return (*[slice(None)] * axis, entry)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Value:
    array = as_array(a)
    sources = as_axes(as_shape(source), array.ndim)
    destinations = as_axes(as_shape(destination), array.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"source={source} and destination={destination} must have the same number of axes")
    moved = dict(zip(destinations, sources, strict=True))
    unmoved = (axis for axis in range(array.ndim) if axis not in sources)
    return transpose(array, [moved[axis] if axis in moved else next(unmoved) for axis in range(array.ndim)])


def merge_axes(array: Value, axes: tuple[int, ...]) -> Value:
    """`array` with `axes` flattened into one last axis."""
    rows = moveaxis(array, axes, range(-len(axes), 0))
    return reshape_view(rows, (*rows.shape[: array.ndim - len(axes)], prod(array.shape[axis] for axis in axes)))


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Value:
    array = as_array(a)
    (source,) = as_axes(axis, array.ndim)
    (successor,) = (start,) if start == array.ndim else as_axes(start, array.ndim)
    return moveaxis(array, source, successor - (source < successor))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Value:
    return swapaxes(x, -1, -2)


@implements(np.linalg.diagonal)
def matrix_diagonal(x: Any, *, offset: int = 0) -> Value:
    return diagonal(x, offset, -2, -1)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Value:
    array = as_array(a)
    return reshape(array, np.expand_dims(array.make_layout_array(), as_shape(axis)).shape)


def _implement_minimum_rank(function: Callable[..., Any]) -> Callable[..., Any]:
    def raise_rank(value: Any) -> Value:
        array = as_array(value)
        shape = function(array.make_layout_array()).shape
        return array if shape == array.shape else reshape(array, shape)

    return lambda *arrays: raise_rank(*arrays) if len(arrays) == 1 else tuple(map(raise_rank, arrays))


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(_implement_minimum_rank(_function))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Value:
    array = as_array(m)
    axes = as_axes(axis, array.ndim)
    return array[tuple(slice(None, None, -1 if i in axes else 1) for i in range(array.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Value:
    array = as_array(m)
    if len(plane := as_axes(axes, array.ndim)) != 2:
        raise ValueError(f"axes={axes} must name two axes")
    turn_count = operator.index(k) % 4
    flipped = flip(array, ((), plane[1], plane, plane[0])[turn_count])
    return swapaxes(flipped, *plane) if turn_count % 2 else flipped
