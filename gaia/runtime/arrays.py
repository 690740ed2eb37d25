"""The signature, layout and residence of an argument from any array library."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES, DType, Shape, get_row_major_strides
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.dialects.tensorop.movement import compute_strided_range
from gaia.runtime.device import HOST, to_native_dtype
from gaia.runtime.libraries import ArrayGeometry, find_library, get_library

_MAX_HOST_SPAN_RATIO = 4
"""A host array whose span is more than this many times its size is cheaper to copy than to read in place."""


class _SignatureTable(dict[type, Any]):
    def __missing__(self, array_type: type) -> Any:
        def register_and_call(array: object) -> Hashable:
            self[array_type] = get_library(array).get_signature
            return self[array_type](array)  # type: ignore[no-any-return]

        return register_and_call


SIGNATURES = _SignatureTable()
"""`SIGNATURES[type(x)](x)` is `get_signature(x)`, with one Python call fewer."""


def is_array(value: object) -> bool:
    """NumPy's scalars are not arrays here, though they may be passed for a tensor of rank 0."""
    return not isinstance(value, np.generic) and find_library(value) is not None


def get_signature(array: object) -> Hashable:
    """Return a key that determines the array's library, residence and `ArrayLayout`."""
    return SIGNATURES[type(array)](array)  # type: ignore[no-any-return]


class ArrayLayout(NamedTuple):
    """An array as a view of a flat span: element (i, j, ...) is at `offset + i * strides[0] + ...`."""

    shape: Shape
    dtype: DType
    """In native byte order."""
    strides: Shape
    offset: int
    span_length: int
    is_plain: bool
    """Whether a launcher takes the array itself, and not its flat span."""


def is_dense(geometry: ArrayGeometry) -> bool:
    """Whether the array is row-major, aligned and in native byte order, so that a kernel can use it in place."""
    _, address, shape, strides, dtype = geometry
    dimensions = zip(shape, strides, get_row_major_strides(shape), strict=True)
    is_row_major = all(size == 1 or stride == expected * dtype.itemsize for size, stride, expected in dimensions)
    return dtype.isnative and (0 in shape or (is_row_major and address % BUFFER_ALIGNMENT == 0))


def get_array_layout(array: object) -> ArrayLayout:
    geometry = residence, address, shape, byte_strides, stored_dtype = get_library(array).get_geometry(array)
    dtype = to_native_dtype(stored_dtype)
    if dtype not in ELEMENT_TYPES:
        raise GaiaError(f"{dtype} is not an element type that Gaia supports")
    size = prod(shape)
    plain_layout = ArrayLayout(shape, dtype, get_row_major_strides(shape), 0, size, True)
    if is_dense(geometry):
        return plain_layout
    byte_strides = tuple(0 if count == 1 else stride for count, stride in zip(shape, byte_strides, strict=True))
    if not stored_dtype.isnative or any(step % dtype.itemsize for step in (address, *byte_strides)):
        if residence != HOST:
            raise GaiaError(f"the address and strides of a {dtype} array on {residence} must be whole elements")
        return plain_layout
    strides = tuple(stride // dtype.itemsize for stride in byte_strides)
    offsets = compute_strided_range(0, shape, strides)
    offset = (address + offsets.start * dtype.itemsize) % BUFFER_ALIGNMENT // dtype.itemsize - offsets.start
    if residence == HOST and len(offsets) > _MAX_HOST_SPAN_RATIO * size:
        return plain_layout
    return ArrayLayout(shape, dtype, strides, offset, offset + offsets.stop, False)


def get_flat_span(array: object, layout: ArrayLayout | None = None) -> Any:
    """Return a flat, aligned view, in the same library, that covers every element of a strided `array`."""
    layout = layout or get_array_layout(array)
    return get_library(array).get_flat_span(array, layout.offset, layout.span_length)


def get_residence(array: object) -> str:
    """`HOST`, or the name of the device that holds the array."""
    return get_library(array).get_geometry(array).residence


def is_on_device(value: object) -> bool:
    return is_array(value) and get_residence(value) != HOST


def get_address_range(array: object) -> tuple[Hashable, range]:
    """Return an address space, and the range in it from the array's lowest byte to its highest."""
    library = get_library(array)
    residence, address, shape, strides, dtype = library.get_geometry(array)
    if 0 in shape:
        return residence, range(0)
    addresses = compute_strided_range(address, shape, strides)
    # A `DeviceArray` reports address 0, and aliases no other array.
    address_space = residence if address else id(library.to_view(array))
    return address_space, range(addresses.start, addresses.stop - 1 + dtype.itemsize)


def may_overlap(first: object, second: object) -> bool:
    first_space, first_range = get_address_range(first)
    second_space, second_range = get_address_range(second)
    start = max(first_range.start, second_range.start)
    return first_space == second_space and start < min(first_range.stop, second_range.stop)
