"""The JAX implementation of each row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def chain(x: Any, y: Any, z: Any) -> Any:
    return jnp.tanh(jax.nn.relu(x * y + z) - x) / 2 + jax.nn.sigmoid(y) / (z * z + 2)


def _widen_precision(x: Any) -> Any:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def softmax(x: Any) -> Any:
    return jax.nn.softmax(_widen_precision(x)).astype(x.dtype)


def add_rmsnorm(x: Any, residual: Any, weight: Any) -> Any:
    total = _widen_precision(x + residual)
    scale = lax.rsqrt(jnp.square(total).mean(-1, keepdims=True) + 1e-5)
    return total.astype(x.dtype), (total * scale * weight).astype(x.dtype)


def transpose_add(x: Any, y: Any) -> Any:
    return y + x.T


def rope(x: Any, cos: Any, sin: Any) -> Any:
    (first, second), cos, sin = jnp.split(x, 2, -1), cos[:, None], sin[:, None]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


def _max_pool(x: Any, window: int, stride: int) -> Any:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, window, window), (1, 1, stride, stride), "VALID")


def resize_pool(x: Any) -> Any:
    return _max_pool(jax.image.resize(x, (*x.shape[:2], *(size * 3 // 2 for size in x.shape[2:])), "nearest"), 3, 2)


def product(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest")


def standardize_cols(x: Any) -> Any:
    return (x - jnp.mean(x, 0)) / jnp.std(x, 0)


def cumsum_relu(x: Any) -> Any:
    return jax.nn.relu(x).cumsum()


def cumsum_cols(x: Any) -> Any:
    return x.cumsum(0)


def gather_scatter(x: Any, sources: Any, destinations: Any) -> Any:
    return jnp.zeros_like(x).at[destinations].add(x[sources])


def histogram(weights: Any, bins: Any) -> Any:
    return jnp.bincount(bins, weights, length=256)


def heat16(u: Any) -> Any:
    def step(_: int, u: Any) -> Any:
        return u + 0.1 * (sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u)

    return lax.fori_loop(0, 16, step, u)


def fft(x: Any) -> Any:
    return jnp.fft.fft(x)


def fft_conv(x: Any, spectrum: Any) -> Any:
    return jnp.fft.ifft(jnp.fft.fft(x) * spectrum)


def knn(queries: Any, points: Any) -> Any:
    return jnp.sqrt(-lax.top_k(-jnp.square(queries[:, None] - points).sum(-1), 16)[0])


def depthwise(x: Any, weight: Any) -> Any:
    return lax.conv_general_dilated(x, weight, (1, 1), "SAME", feature_group_count=x.shape[1])


def gemm_skinny(x: Any, weight: Any) -> Any:
    return product(x, weight.T)


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return jax.nn.silu(product(x, gate.T)) * product(x, up.T)


def tiny_mlp(x: Any, *weights: Any) -> Any:
    for weight in weights:
        x = jax.nn.relu(product(x, weight))
    return x


def attention(q: Any, k: Any, v: Any) -> Any:
    """JAX uses the (batch, position, head, feature) layout, so it reads the same bytes in that order."""
    batch, heads, length, width = q.shape
    how = "cudnn" if jax.default_backend() == "gpu" else "xla"
    own = [each.reshape(batch, length, heads, width) for each in (q, k, v)]
    return jax.nn.dot_product_attention(*own, is_causal=True, implementation=how)


def attention_window(q: Any, k: Any, v: Any) -> Any:
    distance = jnp.arange(q.shape[-2])[:, None] - jnp.arange(k.shape[-2])
    scores = 30 * jnp.tanh(q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 / 30))
    return softmax(jnp.where((distance >= 0) & (distance < 1024), scores, -jnp.inf)) @ v


def conv_relu_pool(x: Any, weight: Any, bias: Any) -> Any:
    return _max_pool(jax.nn.relu(lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None]), 2, 2)
