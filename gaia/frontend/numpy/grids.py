"""Coordinate grids, and triangular and Vandermonde matrices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaia.dialects.elements import BOOL, I64, Shape
from gaia.frontend.numpy.creation import linspace, ones, topic, tri
from gaia.frontend.values import Value, as_array, as_operand, broadcast, cast, copy_array, full, where


def orient_vectors(vectors: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    """Each vector as a view that extends along its entry of `axes`, so that together they broadcast to a grid."""
    rank = len(vectors)
    pairs = zip(vectors, axes, strict=True)
    return [vector.reshape([vector.size if i == axis else 1 for i in range(rank)]) for vector, axis in pairs]


@topic(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = orient_vectors([as_array(array) for array in xi], axes)
    if not sparse:
        shape = np.broadcast_shapes(*(grid.shape for grid in grids))
        grids = [broadcast(grid, shape) for grid in grids]
    return tuple(copy_array(grid, "C") if copy else grid for grid in grids)


@topic(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Value:
    base = as_operand(base)
    if np.ndim(base):
        arrays = [as_array(operand) for operand in (start, stop, base)]
        rank = max(array.ndim for array in arrays)
        start, stop, base = (array[(None,) * (rank - array.ndim)] for array in arrays)
        base = np.expand_dims(base, axis)
    powers = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else powers.astype(dtype)


def _mask_lower_triangle(shape: Shape, diagonal: Any) -> Value:
    """A vector stands for the square matrix that repeats it in each row."""
    if not shape:
        raise TypeError("a triangle needs an array of rank 1 or more, not 0")
    return tri(shape[-2:][0], shape[-1], diagonal, BOOL)


@topic(np.tril)
def tril(m: Any, k: int = 0) -> Value:
    array = as_array(m)
    return where(_mask_lower_triangle(array.shape, k), array, full((), 0, array.dtype))


@topic(np.triu)
def triu(m: Any, k: int = 0) -> Value:
    array = as_array(m)
    return where(_mask_lower_triangle(array.shape, k - 1), full((), 0, array.dtype), array)


@topic(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Value:
    bases = as_array(x)
    if bases.ndim != 1:
        raise ValueError(f"x must be a vector, not an array of shape {bases.shape}")
    column_count = len(bases) if N is None else operator.index(N)
    powers = ones((len(bases), column_count), np.promote_types(bases.dtype, I64))
    if column_count > 1:
        powers[:, 1:] = np.cumprod(broadcast(cast(bases, powers.dtype)[:, None], powers[:, 1:].shape), 1)
    return powers if increasing else copy_array(powers[:, ::-1])
