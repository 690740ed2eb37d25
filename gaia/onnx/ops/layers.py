"""Matmul, attention, convolution, pooling and normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import BOOL
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, as_array, iota
from gaia.graphs import normalization, windows
from gaia.graphs.indexing import align_to_axis
from gaia.graphs.normalization import to_compute_dtype
from gaia.graphs.table import Translation
from gaia.graphs.windows import SlidingWindow
from gaia.onnx.ops.table import translates
from gaia.onnx.types import to_numpy_dtype

translates.add_all(
    {
        "MatMul": lambda x, y: (x @ y).astype(x.dtype),
        "Einsum": lambda *inputs, equation: np.einsum(equation.replace(" ", ""), *map(as_array, inputs)),
    }
)


@translates("Gemm")
def gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float, beta: float, transA: int, transB: int, broadcast: int = 1
) -> Value:
    def scale_term(term: Value, factor: float) -> Value:
        return term if factor == 1 else to_compute_dtype(term) * factor

    result = scale_term((a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b), alpha)
    return (result if c is None or beta == 0 else result + scale_term(c, beta)).astype(a.dtype)


@translates("Attention")
def attention(q: Value, k: Value, v: Value, mask: Value = None, *cache: Value, outputs: int, **options: Any) -> Value:
    """The plain case is one fused op. KV caches, sliding windows and soft capping use the standard's function body."""
    head_counts = (options.pop("q_num_heads", 0), options.pop("kv_num_heads", 0))
    causal = options.pop("is_causal")
    scale = options.pop("scale", None)
    is_plain = all(value == (-1 if name.endswith("window_size") else 0) for name, value in options.items())
    is_mask_supported = mask is None or (mask.shape[-1] == k.shape[-2] and mask.dtype in (BOOL, q.dtype))
    if outputs > 1 or any(past is not None for past in cache) or not (is_plain and is_mask_supported):
        return NotImplemented
    if q.ndim == 4:
        return ops.attention(q, k, v, mask=mask, causal=bool(causal), scale=scale).astype(q.dtype)
    split = (
        x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)
        for x, head_count in zip((q, k, v), (*head_counts, head_counts[1]), strict=True)
    )
    result = ops.attention(*split, mask=mask, causal=bool(causal), scale=scale)
    return result.swapaxes(1, 2).reshape(*q.shape[:2], -1).astype(q.dtype)


def _wrap_softmax(function: Callable[[Value, int], Value]) -> Translation:
    """Before opset 13, the axes from `axis` on are flattened into one."""

    def translate_op(x: Value, axis: int, opset: int) -> Value:
        if not x.size:
            return x
        rows, axis = (x, axis) if opset >= 13 else (x.reshape(*x.shape[:axis], -1), -1)
        return function(as_array(rows), axis).reshape(x.shape).astype(x.dtype)

    return translate_op


translates.add_all(
    {
        "Softmax": ops.softmax,
        "LogSoftmax": normalization.log_softmax,
        "Hardmax": lambda x, axis: (
            np.argmax(x, axis, keepdims=True) == align_to_axis(iota(x.shape[axis]), axis, x.ndim)
        ),
    },
    _wrap_softmax,
)


def _split_padding(totals: Sequence[int], auto_pad: str) -> list[tuple[int, int]]:
    pairs = [(total // 2, total - total // 2) for total in totals]
    return pairs if auto_pad == "SAME_UPPER" else [(after, before) for before, after in pairs]


def _make_window(
    x: Value,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    ceil_mode: int = 0,
) -> SlidingWindow:
    ones = [1] * len(kernel_shape)
    spatial_rank = len(kernel_shape)
    padding = list(zip(pads[:spatial_rank], pads[spatial_rank:], strict=True)) or [(0, 0)] * spatial_rank
    window = SlidingWindow(
        kernel_shape, strides or ones, dilations or ones, padding, bool(ceil_mode) and auto_pad == "NOTSET"
    )
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.extents, strict=True)
    totals = [max((size - 1) // stride * stride + extent - size, 0) for size, stride, extent in axes]
    return replace(window, padding=_split_padding(totals, auto_pad))


@translates("Conv")
def conv(x: Value, weight: Value, bias: Value = None, *, group: int, kernel_shape: Any = None, **spacing: Any) -> Value:
    window = _make_window(x, weight.shape[2:], **spacing)
    return ops.conv(x, weight, bias, window.strides, window.padding, window.dilations, group)


@translates("ConvTranspose")
def conv_transpose(x: Value, weight: Value, bias: Value = None, *, group: int, auto_pad: str, **spacing: Any) -> Value:
    output_shape = spacing.pop("output_shape", None)
    output_padding = spacing.pop("output_padding", [0] * (x.ndim - 2))
    window = _make_window(x, **{**spacing, "kernel_shape": weight.shape[2:], "auto_pad": "NOTSET"})
    if output_shape is None and not auto_pad.startswith("SAME"):
        output_shape = windows.compute_transposed_shape(x.shape, window, output_padding)
        return windows.conv_transpose(x, weight, bias, window, output_shape, group)
    output_shape = (
        np.multiply(x.shape[2:], window.strides).tolist() if output_shape is None else output_shape[2 - x.ndim :]
    )
    unpadded = windows.compute_transposed_shape(
        x.shape, replace(window, padding=[(0, 0)] * len(output_shape)), output_padding
    )
    totals = np.maximum(np.subtract(unpadded, output_shape), 0).tolist()
    window = replace(window, padding=_split_padding(totals, auto_pad))
    return windows.conv_transpose(x, weight, bias, window, output_shape, group)


@translates("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, outputs: int, **spacing: Any) -> list[Value]:
    maxima = windows.max_pool(x, window := _make_window(x, **spacing))
    if outputs == 1:
        return [maxima]
    indices = windows.max_pool_indices(x, maxima, window)
    plane = x.shape[2:]
    if storage_order:
        indices = sum(indices // prod(plane[axis + 1 :]) % size * prod(plane[:axis]) for axis, size in enumerate(plane))
    return [maxima, indices + iota(prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(plane)) * prod(plane)]


@translates("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **spacing: Any) -> Value:
    window = _make_window(x, **spacing)
    overhangs = window.compute_output_shape(x.shape) != replace(window, ceil_mode=False).compute_output_shape(x.shape)
    if count_include_pad and overhangs and max(window.dilations) > 1:
        raise make_unsupported_error(
            "a dilated window that overhangs counted padding, as the standard and onnxruntime disagree on it"
        )
    return windows.average_pool(x, window, bool(count_include_pad)).astype(x.dtype)


@translates("LpPool")
def lp_pool(x: Value, *, p: float, **spacing: Any) -> Value:
    return (windows.sum_pool(abs(to_compute_dtype(x)) ** p, _make_window(x, **spacing)) ** (1 / p)).astype(x.dtype)


def _compute_lp_norm(x: Value, axes: Any, p: float) -> Value:
    return np.sum(abs(to_compute_dtype(x)) ** p, axes, keepdims=True) ** (1 / p)


def _get_spatial_axes(x: Value) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


translates.add_all(
    {
        "GlobalAveragePool": lambda x: np.mean(x, _get_spatial_axes(x), keepdims=True),
        "GlobalMaxPool": lambda x: np.max(x, _get_spatial_axes(x), keepdims=True),
        "GlobalLpPool": lambda x, p: _compute_lp_norm(x, _get_spatial_axes(x), p).astype(x.dtype),
    }
)


@translates("LpNormalization")
def lp_normalization(x: Value, axis: int, p: int) -> Value:
    norm = _compute_lp_norm(x, axis, p)
    return np.where(norm == 0, 0, to_compute_dtype(x) / norm).astype(x.dtype)


@translates("LRN")
def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    window = SlidingWindow([size], [1], [1], [((size - 1) // 2, size // 2)])
    sums = np.moveaxis(windows.sum_pool(np.moveaxis(np.square(to_compute_dtype(x)), 1, -1), window), -1, 1)
    return (to_compute_dtype(x) / (bias + alpha / size * sums) ** beta).astype(x.dtype)


@translates("LayerNormalization")
def layer_norm(x: Value, scale: Value, bias: Value = None, *, axis: int, epsilon: float, stash_type: int) -> Any:
    result, *statistics = normalization.layer_norm(x, range(x.ndim)[axis:], scale, bias, epsilon)
    return result.astype(x.dtype), *(statistic.astype(to_numpy_dtype(stash_type)) for statistic in statistics)


@translates("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    return normalization.group_norm(x, x.shape[1], scale, bias, epsilon)[0].astype(x.dtype)


@translates("GroupNormalization")
def group_norm(x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float, stash_type: int = 1) -> Value:
    """Before opset 21, the scale and the bias are for each group."""
    scale, bias = (np.repeat(vector, x.shape[1] // len(vector)) for vector in (scale, bias))
    return normalization.group_norm(x, num_groups, scale, bias, epsilon)[0].astype(x.dtype)


@translates("BatchNormalization")
def batch_norm(
    x: Value,
    *parameters: Value,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Any:
    scale, bias, *running = parameters
    if not spatial:
        raise make_unsupported_error("statistics for each element")
    if not training_mode:
        return normalization.batch_norm(x, running[0], running[1], scale, bias, epsilon).astype(x.dtype)
    mean, variance = (moment.ravel() for moment in normalization.compute_moments(x, (0, *_get_spatial_axes(x))))
    pairs = zip(running, (mean, variance), strict=True)
    updated = [(to_compute_dtype(old) * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]
    return normalization.batch_norm(x, mean, variance, scale, bias, epsilon).astype(x.dtype), *updated
