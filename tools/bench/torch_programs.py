"""The PyTorch implementation of each row. On float64 inputs, these are also the oracle."""

from functools import cache
from typing import Any

import torch
from torch.nn import functional


def chain(x: Any, y: Any, z: Any) -> Any:
    return torch.tanh((x * y + z).relu() - x) / 2 + y.sigmoid() / (z * z + 2)


def softmax(x: Any) -> Any:
    return x.softmax(-1)


def add_rmsnorm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return total, functional.rms_norm(total, weight.shape, weight, eps=1e-5)


def transpose_add(x: Any, y: Any) -> Any:
    return torch.add(y, x.T).contiguous()


def rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def resize_pool(x: Any) -> Any:
    return functional.max_pool2d(functional.interpolate(x, [size * 3 // 2 for size in x.shape[2:]]), 3, 2)


def resize_pool_exactly(x: Any) -> Any:
    """PyTorch finds the nearest pixel in floating point, which at some sizes is the one before."""
    rows, columns = (torch.arange(size * 3 // 2, device=x.device) * size // (size * 3 // 2) for size in x.shape[2:])
    return functional.max_pool2d(x[:, :, rows][..., columns], 3, 2)


def product(a: Any, b: Any) -> Any:
    return a @ b


def standardize_cols(x: Any) -> Any:
    deviation, mean = torch.std_mean(x, 0, correction=0)
    return (x - mean) / deviation


def cumsum_relu(x: Any) -> Any:
    return x.relu().cumsum(0)


def cumsum_cols(x: Any) -> Any:
    return x.cumsum(0)


def gather_scatter(x: Any, sources: Any, destinations: Any) -> Any:
    return torch.zeros_like(x).index_add_(0, destinations, x[sources])


def histogram(weights: Any, bins: Any) -> Any:
    return torch.bincount(bins, weights, 256)


def heat16(u: Any) -> Any:
    for _ in range(16):
        u = u + 0.1 * (sum(u.roll(shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u)
    return u


def fft(x: Any) -> Any:
    return torch.fft.fft(x)


def fft_conv(x: Any, spectrum: Any) -> Any:
    return torch.fft.ifft(torch.fft.fft(x) * spectrum)


def knn(queries: Any, points: Any) -> Any:
    return (queries.unsqueeze(1) - points).square().sum(-1).topk(16, largest=False).values.sqrt()


def depthwise(x: Any, weight: Any) -> Any:
    return functional.conv2d(x, weight, padding=3, groups=x.shape[1])


def gemm_skinny(x: Any, weight: Any) -> Any:
    return functional.linear(x, weight)


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def tiny_mlp(x: Any, *weights: Any) -> Any:
    for weight in weights:
        x = (x @ weight).relu()
    return x


def attention(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _is_in_window(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (query >= key) & (query - key < 1024)


def _cap_score(score: Any, *_: Any) -> Any:
    return 30 * torch.tanh(score / 30)


@torch.compiler.disable
@cache
def _make_window_block_mask(length: int, device: Any) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(_is_in_window, None, None, length, length, device)


def attention_window(q: Any, k: Any, v: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(
        q, k, v, lambda score, b, h, i, j: _cap_score(score), _make_window_block_mask(q.shape[-2], q.device)
    )


def attention_window_exactly(q: Any, k: Any, v: Any) -> Any:
    at = torch.arange(q.shape[-2], device=q.device)
    scores = _cap_score(q @ k.mT * q.shape[-1] ** -0.5)
    return scores.masked_fill(~_is_in_window(0, 0, at.unsqueeze(1), at), -torch.inf).softmax(-1) @ v


def conv_relu_pool(x: Any, weight: Any, bias: Any) -> Any:
    return functional.max_pool2d(functional.conv2d(x, weight, bias, padding=1).relu(), 2)
