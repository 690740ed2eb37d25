"""Joining arrays, and splitting one into views."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from gaia.frontend.numpy.axes import expand_dims, index_axis, moveaxis
from gaia.frontend.numpy.shapes import concatenate, implements
from gaia.frontend.values import Value, as_array, as_axes, as_shape, as_strong_array, reshape_view


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return concatenate([as_strong_array(arr), as_strong_array(values)], axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, **options: Any) -> Value:
    parts = [as_array(array) for array in arrays]
    if len(shapes := {part.shape for part in parts}) != 1:
        raise ValueError(f"stack needs one or more arrays of the same shape, not shapes {sorted(shapes)}")
    return concatenate([expand_dims(part, axis) for part in parts], axis, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Value:
    parts = [np.atleast_1d(as_array(array)) for array in tup]
    return concatenate(parts, 0 if parts and parts[0].ndim == 1 else 1, **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Value:
    return concatenate([np.atleast_2d(as_array(array)) for array in tup], 0, **options)


@implements(np.dstack)
def dstack(tup: Any) -> Value:
    return concatenate([np.atleast_3d(as_array(array)) for array in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Value:
    return concatenate(
        [array if array.ndim > 1 else reshape_view(array, (array.size, 1)) for array in map(as_array, tup)], 1
    )


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Value, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    array = as_array(ary)
    (axis,) = as_axes(axis, array.ndim)
    if np.ndim(indices_or_sections):
        bounds = [0, *as_shape(indices_or_sections), array.shape[axis]]
    elif (section_count := int(indices_or_sections)) > 0:
        length, remainder = divmod(array.shape[axis], section_count)
        bounds = [section * length + min(section, remainder) for section in range(section_count + 1)]
    else:
        raise ValueError(f"the number of sections must be positive, not {section_count}")
    return [array[index_axis(axis, slice(start, stop))] for start, stop in pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    length = as_array(ary).shape[axis]
    if not np.ndim(indices_or_sections) and length % int(indices_or_sections):
        raise ValueError(f"an axis of size {length} does not split into {int(indices_or_sections)} equal sections")
    return array_split(ary, indices_or_sections, axis)


def _implement_split(axis: int, minimum_rank: int) -> Callable[..., list[Value]]:
    def split_axis(ary: Any, indices_or_sections: Any) -> list[Value]:
        array = as_array(ary)
        if array.ndim < minimum_rank:
            raise ValueError(f"the array must have rank {minimum_rank} or more, not {array.ndim}")
        return split(array, indices_or_sections, min(axis, array.ndim - 1))

    return split_axis


implements(np.vsplit)(_implement_split(axis=0, minimum_rank=2))
implements(np.hsplit)(_implement_split(axis=1, minimum_rank=1))
implements(np.dsplit)(_implement_split(axis=2, minimum_rank=3))
