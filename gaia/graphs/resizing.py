"""Resampling. For static sample points, NumPy computes the filter taps and weights at trace time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce
from math import ceil
from typing import Any

import numpy as np

from gaia.dialects.elements import I64, Array
from gaia.frontend.values import Value, as_array, iota
from gaia.graphs.indexing import align_to_axis, take
from gaia.graphs.normalization import to_compute_dtype

InterpolationKernel = tuple[Callable[[Any], Any], int]
"""The weight as a function of distance, and the radius of its support."""

LINEAR_KERNEL: InterpolationKernel = (lambda distance: np.maximum(1 - distance, 0), 1)


def make_cubic_kernel(a: float) -> InterpolationKernel:
    """Return Keys' cubic convolution kernel with the coefficient `a`."""

    def compute_weight(distance: Any) -> Any:
        return np.where(
            distance <= 1,
            ((a + 2) * distance - (a + 3)) * distance * distance + 1,
            np.where(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * a, 0),
        )

    return compute_weight, 2


def sum_weighted_taps(x: Value, axis: int, sources: Array, weights: Array) -> Value:
    """Element i along `axis` is the sum over j of weights[i, j] x the element at sources[i, j]."""
    axis %= x.ndim
    x = to_compute_dtype(as_array(x))
    factors = weights.astype(x.dtype).reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    terms = take(x, np.clip(sources, 0, x.shape[axis] - 1), axis) * factors
    # A tap of weight 0 must not turn an infinity into NaN.
    return (terms if weights.all() else np.where(as_array(factors) != 0, terms, 0)).sum(axis + 1)


def resample_axis(
    x: Value, axis: int, points: Array, kernel: InterpolationKernel, stretch: float = 1, exclude_outside: bool = False
) -> Value:
    """Interpolate `x` at the fractional coordinates `points` along `axis`.

    Taps out of bounds read the edge element, or have weight 0 if `exclude_outside`. A `stretch` above 1 widens
    `kernel`, which antialiases a downsampled image.
    """
    compute_weight = kernel[0]
    radius = ceil(kernel[1] * stretch)
    sources = np.floor(points).astype(I64)[:, None] + np.arange(1 - radius, radius + 1)
    weights = compute_weight(abs(sources - points[:, None]) / stretch)
    if exclude_outside:
        weights = weights * ((sources >= 0) & (sources < x.shape[axis]))
    return sum_weighted_taps(x, axis, sources, weights / weights.sum(1, keepdims=True))


def _compute_bins(size: int, bin_count: int) -> tuple[Array, Array]:
    """Divide `size` elements into `bin_count` bins. Return a padded row of indices for each, and its validity mask."""
    starts = np.arange(bin_count) * size // bin_count
    stops = -(-np.arange(1, bin_count + 1) * size // bin_count)
    sources = starts[:, None] + np.arange((stops - starts).max())
    return sources, sources < stops[:, None]


def adaptive_average_pool(x: Value, axis: int, output_size: int) -> Value:
    sources, is_in_bin = _compute_bins(x.shape[axis], output_size)
    return sum_weighted_taps(x, axis, sources, is_in_bin / is_in_bin.sum(1, keepdims=True))


def adaptive_average_pool_adjoint(x: Value, axis: int, size: int) -> Value:
    """Return the gradient for an input of `size` elements along `axis`, given the output gradient `x`.

    The bins that contain an element are the members of its own bin when the input and output sizes are swapped.
    """
    bin_lengths = _compute_bins(size, x.shape[axis])[1].sum(1)
    bins, is_in_bin = _compute_bins(x.shape[axis], size)
    return sum_weighted_taps(x, axis, bins, is_in_bin / bin_lengths.take(bins, mode="clip"))


def _apply_padding_mode(points: Value, size: int, padding: str, align_corners: bool) -> Value:
    if padding == "reflection":
        low, length = (0, size - 1) if align_corners else (-0.5, size)
        points = low + length - abs((points - low) % (2 * length) - length) if length else points * 0
    return points if padding == "zeros" else np.clip(points, 0, size - 1)


def _compute_taps(points: Value, size: int, mode: str, padding: str, align_corners: bool) -> list[tuple[Value, Value]]:
    """Return an (index, weight) pair for each filter tap of `points` along an axis of `size` elements."""
    points = (points + 1) / 2 * (size - 1) if align_corners else ((points + 1) * size - 1) / 2
    if mode == "nearest":
        return [(np.rint(_apply_padding_mode(points, size, padding, align_corners)), 1)]
    compute_weight, radius = make_cubic_kernel(-0.75) if mode == "cubic" else LINEAR_KERNEL
    points = points if mode == "cubic" else _apply_padding_mode(points, size, padding, align_corners)
    sources = [np.floor(points) + offset for offset in range(1 - radius, radius + 1)]
    return [
        (_apply_padding_mode(source, size, padding, align_corners), compute_weight(abs(source - points)))
        for source in sources
    ]


def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """Sample `x` [batch, channels, *spatial] at the points of `grid` [batch, ..., spatial rank].

    Coordinates are normalized to [-1, 1], and list the last axis first.
    """
    x = np.moveaxis(to_compute_dtype(as_array(x)), 1, -1)
    grid = to_compute_dtype(as_array(grid))
    spatial_shape = x.shape[1:-1]
    total = as_array(0, x.dtype)
    taps = [
        _compute_taps(grid[..., -1 - axis], size, mode, padding, align_corners)
        for axis, size in enumerate(spatial_shape)
    ]
    for corner in itertools.product(*taps):
        indices = [align_to_axis(iota(len(x)), 0, grid.ndim - 1)]
        in_bounds = True
        for (source, _), size in zip(corner, spatial_shape, strict=True):
            indices.append(np.clip(source.astype(I64), 0, size - 1))
            in_bounds = in_bounds & (source >= 0) & (source < size)
        weight = as_array(reduce(np.multiply, (tap_weight for _, tap_weight in corner)), x.dtype)
        total = total + np.where(as_array(in_bounds)[..., None], x[tuple(indices)] * weight[..., None], 0)
    return np.moveaxis(total, -1, 1)
