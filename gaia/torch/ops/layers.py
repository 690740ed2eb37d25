"""Matmul, convolution, normalization, pooling and resampling, with the gradients that PyTorch does not decompose."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import kind
from gaia.frontend.values import Value, full, iota
from gaia.graphs import normalization, resizing, windows
from gaia.graphs.indexing import scatter_copy
from gaia.graphs.normalization import to_compute_dtype
from gaia.graphs.table import Translation
from gaia.graphs.windows import SlidingWindow
from gaia.torch.ops.table import as_vector, converted, translates
from gaia.torch.types import TensorMetadata

translates("mm.default bmm.default mv dot")(np.matmul)


@translates("addmm.default baddbmm.default")
def addmm(bias: Value, x: Value, y: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    def scale_term(term: Value, factor: Any) -> Value:
        return term if factor == 1 else to_compute_dtype(term) * converted(factor, to_compute_dtype(term).dtype)

    return scale_term(x @ y, alpha) if beta == 0 else scale_term(x @ y, alpha) + scale_term(bias, beta)


@translates("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False, *, expected: TensorMetadata) -> Value:
    return ops.softmax(as_vector(converted(x, expected.dtype)), dim).reshape(x.shape) if x.size else x


@translates("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: Any = None, *, expected: TensorMetadata) -> Value:
    result = softmax(x, dim, expected=expected)
    return np.where(np.all(x == -np.inf, dim if x.ndim else None, keepdims=True), 0, result)


@translates("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return normalization.log_softmax(as_vector(x), dim).reshape(x.shape)


@translates("native_layer_norm")
def layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Sequence[Value]:
    return normalization.layer_norm(x, range(-len(shape), 0), weight, bias, epsilon)


@translates("native_group_norm")
def group_norm(x: Value, weight: Any, bias: Any, n: int, c: int, area: int, groups: int, epsilon: float) -> Any:
    return normalization.group_norm(x, groups, weight, bias, epsilon)


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Value, weight: Any, bias: Any, mean: Value, variance: Value, _: float, epsilon: float, *, expected: Any
) -> Sequence[Value]:
    """The statistics are returned on a GPU only."""
    saved = (
        (mean, normalization.compute_batch_norm_scale(variance, None, epsilon))
        if expected[1].shape[0]
        else (None, None)
    )
    return normalization.batch_norm(x, mean, variance, weight, bias, epsilon), *saved


def _expand_per_axis(values: Any, spatial_rank: int) -> list[int]:
    return np.broadcast_to(values, spatial_rank).tolist()  # type: ignore[no-any-return]


def _make_window(
    spatial_rank: int, sizes: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> SlidingWindow:
    sizes, stride, padding, dilation = (
        _expand_per_axis(values, spatial_rank) for values in (sizes, stride or sizes, padding, dilation)
    )
    return SlidingWindow(sizes, stride, dilation, [(width, width) for width in padding], ceil_mode)


def _make_filter_window(weight: Value, *spacing: Any) -> SlidingWindow:
    return _make_window(weight.ndim - 2, weight.shape[2:], *spacing)


@translates("convolution")
def convolution(x: Value, weight: Value, bias: Any, *options: Any) -> Value:
    *spacing, transposed, output_padding, groups = options
    window = _make_filter_window(weight, *spacing)
    if not transposed:
        return ops.conv(x, weight, bias, window.strides, window.padding, window.dilations, groups)
    output_shape = windows.compute_transposed_shape(x.shape, window, _expand_per_axis(output_padding, x.ndim - 2))
    return windows.conv_transpose(x, weight, bias, window, output_shape, groups)


@translates("convolution_backward")
def convolution_backward(gradient: Value, x: Value, weight: Value, _: Any, *options: Any) -> Sequence[Value]:
    *spacing, transposed, output_padding, groups, output_mask = options
    window = _make_filter_window(weight, *spacing)
    gradient_functions: Sequence[Translation] = (
        lambda: (
            convolution(gradient, weight, None, *spacing, False, output_padding, groups)[
                (..., *map(slice, x.shape[2:]))
            ]
            if transposed
            else windows.conv_transpose(gradient, weight, None, window, x.shape[2:], groups)
        ),
        lambda: windows.conv_weight_gradient(*((gradient, x) if transposed else (x, gradient)), window, groups),
        lambda: gradient.sum((0, *range(2, x.ndim))),
    )
    return [
        compute() if is_requested else None
        for compute, is_requested in zip(gradient_functions, output_mask, strict=True)
    ]


def _make_pooling_translations(spatial_rank: int) -> dict[str, Translation]:
    """Return the translations of the pooling ops with `spatial_rank` spatial axes, by name."""

    def max_pool(x: Value, *options: Any) -> Sequence[Value]:
        maxima = windows.max_pool(x, window := _make_window(spatial_rank, *options))
        return maxima, lambda: windows.max_pool_indices(x, maxima, window)

    def max_pool_backward(gradient: Value, x: Value, *options: Any) -> Value:
        plane_count = prod(x.shape[:-spatial_rank])
        plane_size = prod(x.shape[-spatial_rank:])
        shape = plane_count, prod(gradient.shape[-spatial_rank:])
        index = iota(plane_count)[:, None], np.clip(options[-1].reshape(shape), 0, plane_size - 1)
        updates = to_compute_dtype(gradient).reshape(shape)
        return scatter_copy(full((plane_count, plane_size), 0, updates.dtype), index, updates, "sum").reshape(x.shape)

    def average_pool(
        x: Value,
        sizes: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        padded: bool = True,
        by: Any = None,
    ) -> Value:
        window = _make_window(spatial_rank, sizes, stride, padding, 1, ceil)
        if kind(x.dtype) != "f":
            raise TypeError(f"cannot average {x.dtype}")
        return windows.average_pool(x, window, padded) if by is None else windows.sum_pool(x, window) / by

    def average_pool_backward(gradient: Value, x: Value, sizes: Any, stride: Any, padding: Any, *options: Any) -> Value:
        ceil_mode, count_include_pad, divisor = options
        window = _make_window(spatial_rank, sizes, stride, padding, 1, ceil_mode)
        scaled_gradient = to_compute_dtype(gradient) / (
            window.count_window_elements(x.shape, count_include_pad) if divisor is None else divisor
        )
        scaled_gradient = scaled_gradient.reshape(prod(x.shape[:-spatial_rank]), 1, *gradient.shape[-spatial_rank:])
        ones = full((1, 1, *window.sizes), 1, scaled_gradient.dtype)
        return windows.conv_transpose(scaled_gradient, ones, None, window, x.shape[-spatial_rank:], 1).reshape(x.shape)

    def adaptive_avg_pool(x: Value, sizes: Sequence[int]) -> Value:
        for axis in range(-spatial_rank, 0):
            x = resizing.adaptive_average_pool(x, axis, sizes[axis])
        return x

    def adaptive_avg_pool_backward(gradient: Value, x: Value) -> Value:
        for axis in range(-spatial_rank, 0):
            gradient = resizing.adaptive_average_pool_adjoint(gradient, axis, x.shape[axis])
        return gradient

    return {
        f"max_pool{spatial_rank}d_with_indices": max_pool,
        f"max_pool{spatial_rank}d_with_indices_backward": max_pool_backward,
        f"avg_pool{spatial_rank}d": average_pool,
        f"avg_pool{spatial_rank}d_backward": average_pool_backward,
        f"_adaptive_avg_pool{spatial_rank}d": adaptive_avg_pool,
        f"_adaptive_avg_pool{spatial_rank}d_backward": adaptive_avg_pool_backward,
    }


translates.add_all(_make_pooling_translations(2) | _make_pooling_translations(3))


def _make_antialiased_upsample(kernel: resizing.InterpolationKernel) -> Translation:
    def translate_op(x: Value, sizes: Sequence[int], corners: bool, *scales: float | None) -> Value:
        if kind(x.dtype) != "f" or corners:
            raise TypeError(f"antialiasing requires floats and align_corners=False, not {x.dtype} and {corners}")
        for axis, size, scale in zip((-2, -1), sizes, (*scales, None, None), strict=False):
            if size != x.shape[axis]:
                step = 1 / scale if scale else x.shape[axis] / size
                points = (np.arange(size) + 0.5) * step - 0.5
                x = resizing.resample_axis(x, axis, points, kernel, max(step, 1), exclude_outside=True)
        return x

    return translate_op


translates.add_all(
    {
        "_upsample_bilinear2d_aa.default": resizing.LINEAR_KERNEL,
        "_upsample_bicubic2d_aa.default": resizing.make_cubic_kernel(-0.5),
    },
    _make_antialiased_upsample,
)


@translates("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    modes = ("linear", "nearest", "cubic")
    paddings = ("zeros", "border", "reflection")
    return resizing.grid_sample(x, grid, modes[mode], paddings[padding], corners)
