"""The Gaia implementation of each row, as a user would write it."""

from typing import Any

import numpy as np

from gaia import ops


def chain(x: Any, y: Any, z: Any) -> Any:
    return 0.5 * np.tanh(np.maximum(x * y + z, 0) - x) + 1 / (1 + np.exp(-y)) / (2 + z * z)


def softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def add_rmsnorm(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return h, (h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5) * weight).astype(x.dtype)


def transpose_add(x: Any, y: Any) -> Any:
    return x.T + y


def rope(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    a, b, c, s = x[..., :half], x[..., half:], cos[:, None], sin[:, None]
    return np.concatenate([a * c - b * s, a * s + b * c], -1).astype(x.dtype)


def resize_pool(x: Any) -> Any:
    return ops.max_pool2d(ops.resize2d(x, (x.shape[2] * 3 // 2, x.shape[3] * 3 // 2)), 3, 2)


def product(a: Any, b: Any) -> Any:
    return a @ b


def standardize_cols(x: Any) -> Any:
    return (x - x.mean(0)) / x.std(0)


def cumsum_relu(x: Any) -> Any:
    return np.cumsum(np.maximum(x, 0))


def cumsum_cols(x: Any) -> Any:
    return np.cumsum(x, 0)


def gather_scatter(x: Any, sources: Any, destinations: Any) -> Any:
    out = np.zeros_like(x)
    np.add.at(out, destinations, x[sources])
    return out


def histogram(weights: Any, bins: Any) -> Any:
    out = np.zeros(256, weights.dtype)
    np.add.at(out, bins, weights)
    return out


def heat16(u: Any) -> Any:
    for _ in range(16):
        u = u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


def fft(x: Any) -> Any:
    return np.fft.fft(x)


def fft_conv(x: Any, spectrum: Any) -> Any:
    return np.fft.ifft(np.fft.fft(x) * spectrum)


def knn(queries: Any, points: Any) -> Any:
    return ops.knn(points, queries, 16)[1]


def depthwise(x: Any, weight: Any) -> Any:
    return ops.conv2d(x, weight, padding=3, groups=x.shape[1])


def gemm_skinny(x: Any, weight: Any) -> Any:
    return x @ weight.T


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return ops.silu(x @ gate.T) * (x @ up.T)


def tiny_mlp(x: Any, *weights: Any) -> Any:
    for weight in weights:
        x = np.maximum(x @ weight, 0)
    return x


def attention(q: Any, k: Any, v: Any) -> Any:
    return ops.attention(q, k, v, causal=True)


def attention_window(q: Any, k: Any, v: Any) -> Any:
    distance = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    scores = 30 * np.tanh(q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 / 30))
    return softmax(np.where((distance >= 0) & (distance < 1024), scores, -np.inf)).astype(v.dtype) @ v


def conv_relu_pool(x: Any, weight: Any, bias: Any) -> Any:
    return ops.max_pool2d(np.maximum(ops.conv2d(x, weight, bias, padding=1), 0), 2)
