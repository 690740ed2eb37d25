"""The dimension sizes of a call's arguments, and placeholder arguments for tracing at other sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.lib.stride_tricks import as_strided

from gaia.dialects.elements import Array, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.tensorop.movement import compute_strided_range
from gaia.runtime.arrays import get_array_layout, get_residence, is_array
from gaia.runtime.device import allocate_host_array

type Sizes = Mapping[Any, int]
"""The size of each dimension, under a key that the frontend chooses, such as (argument index, axis)."""


def sizes_of(arguments: Sequence[Any]) -> Sizes:
    """The size of each dimension of the array `arguments`, keyed by (argument index, axis)."""
    shapes = (
        (index, get_array_layout(argument).shape) for index, argument in enumerate(arguments) if is_array(argument)
    )
    return {(index, axis): size for index, shape in shapes for axis, size in enumerate(shape)}


def get_marked_axes(
    dynamic: Mapping[Any, Any], argument_indices: Mapping[Any, Sequence[int]], arguments: Sequence[Any]
) -> list[Any]:
    """The (argument index, axis) pairs that the `dynamic` option names.

    `argument_indices` maps each name that the option may use to indices into `arguments`.
    """
    marked = []
    for name, axes in dynamic.items():
        if not (array_indices := [index for index in argument_indices.get(name, ()) if is_array(arguments[index])]):
            raise GaiaError(f"dynamic names {name!r}, which is not an array argument of this call")
        for index in array_indices:
            rank = len(get_array_layout(arguments[index]).shape)
            for axis in axes if isinstance(axes, Sequence) else [axes]:
                if not isinstance(axis, int) or not -rank <= axis < rank:
                    raise GaiaError(f"dynamic names axis {axis!r} of {name!r}, which has {rank} axes")
                marked.append((index, axis % rank))
    return marked


def describe_without_sizes(array: Any) -> tuple[Any, ...]:
    """The properties of `array` that calls of one dynamic program share: everything but its sizes and strides."""
    layout = get_array_layout(array)
    return type(array), get_residence(array), layout.dtype, len(layout.shape), layout.is_plain


def resize_placeholders(arguments: Sequence[Any], sizes: Sizes) -> list[Any]:
    """`arguments`, with each array replaced by a placeholder that has the dimensions in `sizes`."""
    shapes: dict[int, Shape] = {}
    for (index, _), size in sizes.items():
        shapes[index] = (*shapes.get(index, ()), size)
    return [
        make_placeholder(argument, shapes[argument_index]) if argument_index in shapes else argument
        for argument_index, argument in enumerate(arguments)
    ]


def make_placeholder(array: Any, shape: Shape) -> Any:
    """A placeholder for tracing, with the dtype and the stride order of `array`. Its memory is never accessed."""
    if (layout := get_array_layout(array)).shape == shape:
        return array
    if layout.is_plain:
        return allocate_host_array(shape, layout.dtype)
    strides = list(layout.strides)
    old_span = new_span = 1
    for axis in sorted((i for i, stride in enumerate(strides) if stride), key=lambda i: abs(strides[i])):
        stride = abs(strides[axis])
        # Padding between rows is preserved, so that a strided array does not become contiguous.
        padding = 0 if stride == old_span else max(new_span // 16, 1)
        new_stride = stride if old_span == new_span else new_span + padding
        strides[axis] = strides[axis] // stride * new_stride
        old_span = stride * layout.shape[axis]
        new_span = new_stride * shape[axis]
    leading_count = layout.offset + compute_strided_range(0, layout.shape, layout.strides).start
    offsets = compute_strided_range(0, shape, strides)
    byte_strides = [stride * layout.dtype.itemsize for stride in strides]
    memory: Array = allocate_host_array((leading_count + len(offsets),), layout.dtype)
    return as_strided(memory[leading_count - offsets.start :], shape, byte_strides)
