"""Normalization layers. They compute in at least f32, and the caller rounds the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import get_compute_dtype
from gaia.frontend.values import Value


def to_compute_dtype(x: Value) -> Value:
    """Convert 16-bit floats to f32. A static array stays static."""
    return x if get_compute_dtype(x.dtype) == x.dtype else x.astype(get_compute_dtype(x.dtype))


def align_to_channels(vector: Value, rank: int) -> Value:
    """Reshape `vector`, unless it is None, to broadcast along axis 1 of an array of rank `rank`."""
    return None if vector is None else vector.reshape(vector.shape + (1,) * (rank - 2))


def compute_moments(x: Value, axes: Sequence[int], correction: float = 0) -> tuple[Value, Value]:
    """Return the mean and the variance over `axes`, which are kept with size 1."""
    x = to_compute_dtype(x)
    axes = tuple(axes)
    count = int(np.prod([x.shape[axis] for axis in axes]))
    mean = x.sum(axes, keepdims=True) / count
    return mean, np.square(x - mean).sum(axes, keepdims=True) / max(count - correction, 0)


def apply_affine(x: Value, weight: Any, bias: Any) -> Value:
    x = x if weight is None else x * to_compute_dtype(weight)
    return x if bias is None else x + to_compute_dtype(bias)


def layer_norm(x: Value, axes: Sequence[int], weight: Any, bias: Any, epsilon: float) -> tuple[Value, Value, Value]:
    """Return `x` normalized over `axes`, the mean, and the reciprocal of the standard deviation."""
    mean, variance = compute_moments(x, axes)
    scale = ops.rsqrt(variance + epsilon)
    return apply_affine((to_compute_dtype(x) - mean) * scale, weight, bias), mean, scale


def group_norm(x: Value, groups: int, weight: Any, bias: Any, epsilon: float) -> tuple[Value, Value, Value]:
    """As `layer_norm`, over groups of channels. The statistics are [batch, groups]."""
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    result, mean, scale = layer_norm(grouped, range(2, grouped.ndim), None, None, epsilon)
    result = apply_affine(result.reshape(x.shape), align_to_channels(weight, x.ndim), align_to_channels(bias, x.ndim))
    return result, mean.reshape(len(x), groups), scale.reshape(len(x), groups)


def compute_batch_norm_scale(variance: Value, weight: Any, epsilon: float) -> Value:
    shifted = to_compute_dtype(variance) + epsilon
    return apply_affine(1 / np.sqrt(shifted) if isinstance(shifted, np.ndarray) else ops.rsqrt(shifted), weight, None)


def batch_norm(x: Value, mean: Value, variance: Value, weight: Any, bias: Any, epsilon: float) -> Value:
    """Normalize `x` with the per-channel statistics `mean` and `variance`. The channels are axis 1."""
    scale = align_to_channels(compute_batch_norm_scale(variance, weight, epsilon), x.ndim)
    return apply_affine(
        to_compute_dtype(x) - to_compute_dtype(align_to_channels(mean, x.ndim)), scale, align_to_channels(bias, x.ndim)
    )


def log_softmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    shifted = to_compute_dtype(x) - to_compute_dtype(x).max(axis, keepdims=True)
    # The largest term is 1, which would absorb the others in the log-probability of a likely class.
    is_maximum = shifted == 0
    others = np.where(is_maximum, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (is_maximum.astype(shifted.dtype).sum(axis, keepdims=True) - 1))


def log_sum_exp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    maximum = to_compute_dtype(x).max(axes, keepdims=True, initial=None if x.size else -np.inf)
    maximum = np.where(np.isinf(maximum), 0, maximum)
    result = np.log(np.exp(to_compute_dtype(x) - maximum).sum(axes, keepdims=True)) + maximum
    return result if keepdims else result.squeeze(axes)
