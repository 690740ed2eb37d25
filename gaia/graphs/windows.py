"""Pooling and transposed convolution, over the last axes of an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaia import ops
from gaia.dialects.elements import Shape, get_value_range
from gaia.frontend.values import Value, as_array, iota
from gaia.graphs.indexing import pad_or_crop
from gaia.graphs.normalization import to_compute_dtype

PaddingPairs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class SlidingWindow:
    """Each field has an entry for each spatial axis."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: PaddingPairs
    ceil_mode: bool = False
    """Whether the last window may extend past the padding, provided that it does not start in the trailing padding."""

    @property
    def axes(self) -> Shape:
        return tuple(range(-len(self.sizes), 0))

    @property
    def extents(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True))

    def compute_output_shape(self, shape: Shape) -> Shape:
        """Return the number of window positions along each spatial axis of `shape`."""
        counts = []
        for axis, extent in zip(self.axes, self.extents, strict=True):
            stride = self.strides[axis]
            before, after = self.padding[axis]
            count = (shape[axis] + before + after - extent + self.ceil_mode * (stride - 1)) // stride + 1
            counts.append(count - (self.ceil_mode and (count - 1) * stride >= shape[axis] + before))
        return tuple(counts)

    def extract_windows(self, x: Value, fill: Any) -> Value:
        """Return the windows of `x`, padded with `fill`, as [..., *output shape, *window sizes]."""
        widths = []
        for axis, count in zip(self.axes, self.compute_output_shape(x.shape), strict=True):
            before = self.padding[axis][0]
            covered = (count - 1) * self.strides[axis] + self.extents[axis]
            widths.append((before, covered - before - x.shape[axis]))
        windows: Value = sliding_window_view(pad_or_crop(as_array(x), widths, fill), self.extents, self.axes)
        return windows[(..., *(slice(None, None, step) for step in (*self.strides, *self.dilations)))]

    def count_window_elements(self, shape: Shape, count_padding: bool) -> Any:
        """Return the number of elements in each window: an int if it is the same for all."""
        factors = []
        for axis, count in zip(self.axes, self.compute_output_shape(shape), strict=True):
            before, after = self.padding[axis]
            size = shape[axis]
            starts = np.arange(count)[:, None] * self.strides[axis] - before
            indices = starts + np.arange(self.sizes[axis]) * self.dilations[axis]
            is_counted = indices < size + after if count_padding else (indices >= 0) & (indices < size)
            factors.append(is_counted.sum(1))
        counts = reduce(np.multiply.outer, factors)
        return int(counts.max()) if counts.min() == counts.max() else counts.astype(np.float32)

    def is_native_pool2d(self, shape: Shape) -> bool:
        """Whether the 2D pooling ops of `gaia.ops` support this window on an input of `shape`."""
        is_symmetric = all(
            before == after < size for (before, after), size in zip(self.padding, self.sizes, strict=True)
        )
        return is_symmetric and (len(shape), len(self.sizes), max(self.dilations), self.ceil_mode) == (4, 2, 1, False)


def max_pool(x: Value, window: SlidingWindow) -> Value:
    if window.is_native_pool2d(x.shape):
        return ops.max_pool2d(x, window.sizes, window.strides, [before for before, _ in window.padding])
    return window.extract_windows(x, x.dtype.type(get_value_range(x.dtype)[0])).max(window.axes)


def max_pool_indices(x: Value, maxima: Value, window: SlidingWindow) -> Value:
    """Return the row-major spatial index of the first element of each window that equals `maxima` or is NaN."""
    spatial_shape = x.shape[-len(window.sizes) :]
    values = window.extract_windows(x, 0)
    indices = window.extract_windows(iota(prod(spatial_shape)).reshape(spatial_shape), prod(spatial_shape))
    is_maximum = (values == np.expand_dims(maxima, window.axes)) | (values != values)
    return np.where(is_maximum, indices, prod(spatial_shape)).min(window.axes)


def sum_pool(x: Value, window: SlidingWindow) -> Value:
    return window.extract_windows(to_compute_dtype(x), 0).sum(window.axes)


def average_pool(x: Value, window: SlidingWindow, count_padding: bool) -> Value:
    if window.is_native_pool2d(x.shape) and (count_padding or not np.any(window.padding)):
        return ops.avg_pool2d(x, window.sizes, window.strides, [before for before, _ in window.padding])
    return sum_pool(x, window) / window.count_window_elements(x.shape, count_padding)


def _dilate_input(x: Value, strides: Sequence[int]) -> Value:
    """Insert `stride - 1` zeros after each element along each spatial axis."""
    for axis, stride in enumerate(strides, x.ndim - len(strides)):
        if stride > 1:
            widths = [(0, (stride - 1) * (padded_axis == axis + 1)) for padded_axis in range(x.ndim + 1)]
            padded = np.pad(np.expand_dims(x, axis + 1), widths)
            x = padded.reshape(*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :])
    return x


def conv_transpose(
    x: Value, weight: Value, bias: Any, window: SlidingWindow, output_shape: Sequence[int], groups: int
) -> Value:
    """Apply the adjoint of a convolution by `window` whose input has the spatial shape `output_shape`."""
    channels, filters, *sizes = weight.shape
    swapped = weight.reshape(groups, channels // groups, filters, *sizes).swapaxes(1, 2)
    flipped = np.flip(swapped.reshape(groups * filters, channels // groups, *sizes), window.axes)
    dilated = _dilate_input(as_array(x), window.strides)
    widths = []
    for axis, extent in zip(window.axes, window.extents, strict=True):
        before = extent - 1 - window.padding[axis][0]
        widths.append((before, output_shape[axis] + extent - 1 - before - dilated.shape[axis]))
    cropped = pad_or_crop(dilated, [(min(before, 0), min(after, 0)) for before, after in widths], 0)
    padding = [(max(before, 0), max(after, 0)) for before, after in widths]
    return ops.conv(cropped, flipped, bias, 1, padding, window.dilations, groups)


def compute_transposed_shape(shape: Shape, window: SlidingWindow, output_padding: Sequence[int]) -> list[int]:
    """Return the smallest spatial shape that `window` maps to `shape`, plus `output_padding`."""
    return [
        (shape[axis] - 1) * window.strides[axis]
        + window.extents[axis]
        - sum(window.padding[axis])
        + output_padding[axis]
        for axis in window.axes
    ]


def conv_weight_gradient(x: Value, gradient: Value, window: SlidingWindow, groups: int) -> Value:
    """Compute the weight gradient as a convolution of `x` by `gradient`, with batch and channel axes swapped."""
    batch, channels, *spatial_shape = x.shape
    images = x.reshape(batch, groups, channels // groups, *spatial_shape).swapaxes(0, 2)
    images = images.reshape(channels // groups, groups * batch, *spatial_shape)
    result = ops.conv(images, gradient.swapaxes(0, 1), None, window.dilations, window.padding, window.strides, groups)
    return result.swapaxes(0, 1)[(..., *map(slice, window.sizes))]
