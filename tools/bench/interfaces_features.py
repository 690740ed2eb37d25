"""Each feature as NumPy code, as PyTorch code and as ONNX nodes, and its inputs at sizes drawn from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rows import Input, Shape
from torch.nn import functional as nn

from gaia import ops

Sizes = Mapping[str, tuple[int, int]]
"""The approximate value of each size in a small input, and in a large input on a CPU."""

GPU_SIZE_FACTOR = 8
"""Multiplies the first size of a large input on a GPU."""


@dataclass(frozen=True)
class Feature:
    name: str
    sizes: Sizes
    inputs: Callable[..., Sequence[Input | Shape]]
    numpy: Callable[..., Any] | None
    torch: Callable[..., Any]
    """In float64, this is the oracle."""
    onnx: str = ""
    """Nodes in ONNX's text form, which take a, b and c and give y. Python's `format` fills in the sizes."""

    def draw_sizes(self, is_large: bool, on_gpu: bool, seed: int) -> dict[str, int]:
        generator, factors = random.Random(f"{self.name} {seed}"), iter([GPU_SIZE_FACTOR] * (is_large and on_gpu))
        return {
            name: round(pair[is_large] * next(factors, 1) * 2 ** generator.uniform(-0.5, 0.5))
            for name, pair in self.sizes.items()
        }


def _softmax(a: Any, axis: int) -> Any:
    weights = np.exp(a - a.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _normalize(a: Any, axes: Any) -> Any:
    return (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 1e-5)


def _scatter_add(a: Any, b: Any, c: Any) -> Any:
    np.add.at(total := a.copy(), b, c)
    return total


def _laplacian(a: Any) -> Any:
    return a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] - 4 * a[1:-1, 1:-1]


def _format_int_lists(**lists: object) -> str:
    return "".join(f"{name} = Constant<value_ints={value}>();" for name, value in lists.items())


def _format_int_scalars(**numbers: int) -> str:
    return "".join(f"{name} = Constant<value_int={value}>();" for name, value in numbers.items())


VECTOR = {"n": (3000, 2_000_000)}
MATRIX = {"m": (40, 2000), "n": (100, 2000)}
TALL = {"m": (300, 200_000), "n": (12, 12)}
ROWS = {"m": (20, 8000), "n": (200, 250)}
LOOKUP = {"n": (2000, 1_000_000), "m": (300, 50_000)}
TABLE = {"k": (100, 50_000), "m": (200, 30_000), "n": (24, 100)}
PRODUCT = {"m": (40, 700), "k": (50, 900), "n": (60, 800)}
IMAGE = {"b": (1, 6), "c": (8, 48), "h": (18, 60), "w": (18, 60)}
SIGNALS = {"m": (4, 1000), "n": (300, 1500)}


def _make_vector_shapes(n: int) -> list[Shape]:
    return [(n,)]


def _make_matrix_shapes(m: int, n: int) -> list[Shape]:
    return [(m, n)]


def _make_image_shapes(b: int, c: int, h: int, w: int) -> list[Shape]:
    return [(b, c, h, w)]


# fmt: off
FEATURES = {each.name: each for each in (
    Feature("map", VECTOR, lambda n: [(n,)] * 2, lambda a, b: np.tanh(a) * b + a, lambda a, b: a.tanh() * b + a,
            "t = Tanh(a); p = Mul(t, b); y = Add(p, a)"),
    Feature("broadcast", TALL, lambda m, n: [(m, n), (n,), (m, 1)], lambda a, b, c: np.where(a > b, a, c),
            lambda a, b, c: torch.where(a > b, a, c), "g = Greater(a, b); y = Where(g, a, c)"),
    Feature("integers", VECTOR, lambda n: [((n,), 1 << 20), ((n,), 1000)], lambda a, b: a % (b + 1),
            lambda a, b: a % (b + 1), _format_int_scalars(one=1) + "d = Add(b, one); y = Mod(a, d)"),
    Feature("sum", VECTOR, _make_vector_shapes, lambda a: (a * a).sum(), lambda a: (a * a).sum(),
            "y = ReduceSumSquare<keepdims=0>(a)"),
    Feature("sum_columns", MATRIX, _make_matrix_shapes, lambda a: a.sum(0), lambda a: a.sum(0),
            _format_int_lists(axes=[0]) + "y = ReduceSum<keepdims=0>(a, axes)"),
    Feature("max_short_rows", TALL, _make_matrix_shapes, lambda a: a.max(1), lambda a: a.amax(1),
            _format_int_lists(axes=[1]) + "y = ReduceMax<keepdims=0>(a, axes)"),
    Feature("mean_channels", IMAGE, _make_image_shapes, lambda a: a.mean((0, 2, 3)), lambda a: a.mean((0, 2, 3)),
            _format_int_lists(axes=[0, 2, 3]) + "y = ReduceMean<keepdims=0>(a, axes)"),
    Feature("argmax", VECTOR, _make_vector_shapes, lambda a: a.argmax(),
            lambda a: a.argmax(), "y = ArgMax<keepdims=0>(a)"),
    Feature("argmax_rows", ROWS, _make_matrix_shapes, lambda a: a.argmax(1), lambda a: a.argmax(1),
            "y = ArgMax<axis=1, keepdims=0>(a)"),
    Feature("softmax", ROWS, _make_matrix_shapes, lambda a: _softmax(a, 1), lambda a: a.softmax(1), "y = Softmax(a)"),
    Feature("softmax_channels", IMAGE, _make_image_shapes, lambda a: _softmax(a, 1), lambda a: a.softmax(1),
            "y = Softmax<axis=1>(a)"),
    Feature("layer_norm", MATRIX, lambda m, n: [(m, n), (n,), (n,)], lambda a, b, c: _normalize(a, 1) * b + c,
            lambda a, b, c: nn.layer_norm(a, b.shape, b, c), "y = LayerNormalization(a, b, c)"),
    Feature("instance_norm", IMAGE, lambda b, c, h, w: [(b, c, h, w), (c,), (c,)],
            lambda a, b, c: _normalize(a, (2, 3)) * b[:, None, None] + c[:, None, None],
            lambda a, b, c: nn.instance_norm(a, weight=b, bias=c), "y = InstanceNormalization(a, b, c)"),
    Feature("cumsum", VECTOR, _make_vector_shapes, lambda a: a.cumsum(), lambda a: a.cumsum(0),
            _format_int_scalars(axis=0) + "y = CumSum(a, axis)"),
    Feature("cumsum_tall", TALL, _make_matrix_shapes, lambda a: a.cumsum(0), lambda a: a.cumsum(0),
            _format_int_scalars(axis=0) + "y = CumSum(a, axis)"),
    Feature("sort", {"n": (3000, 1_000_000)}, _make_vector_shapes, lambda a: np.sort(a), lambda a: a.sort().values,
            "n = Shape(a); y, order = TopK<largest=0>(a, n)"),
    Feature("sort_rows", ROWS, _make_matrix_shapes, lambda a: np.sort(a), lambda a: a.sort().values,
            "n = Shape<start=1>(a); y, order = TopK<largest=0>(a, n)"),
    Feature("argsort", {"n": (3000, 1_000_000)}, _make_vector_shapes, lambda a: np.argsort(a, kind="stable"),
            lambda a: a.argsort(stable=True), "n = Shape(a); values, y = TopK<largest=0>(a, n)"),
    Feature("median", {"m": (20, 2000), "n": (200, 1000)}, _make_matrix_shapes, lambda a: np.median(a, 1),
            lambda a: a.quantile(0.5, 1)),
    Feature("top_k", {"m": (8, 100), "n": (500, 30_000)}, _make_matrix_shapes, lambda a: ops.top_k(a, 10)[0],
            lambda a: a.topk(10).values, _format_int_lists(k=[10]) + "y, order = TopK(a, k)"),
    Feature("isin", LOOKUP, lambda n, m: [((n,), 4 * n), ((m,), 4 * n)], lambda a, b: np.isin(a, b),
            lambda a, b: torch.isin(a, b)),
    Feature("searchsorted", LOOKUP, lambda n, m: [(n,), (m,)], lambda a, b: np.searchsorted(np.sort(b), a),
            lambda a, b: torch.searchsorted(b.sort().values, a)),
    Feature("gather", LOOKUP, lambda n, m: [(m,), ((n,), m)], lambda a, b: a[b], lambda a, b: a[b],
            "y = Gather(a, b)"),
    Feature("gather_rows", TABLE, lambda k, m, n: [(m, n), ((k,), m)], lambda a, b: a[b], lambda a, b: a[b],
            "y = Gather(a, b)"),
    Feature("gather_along", ROWS, lambda m, n: [(m, n), ((m, n), n)], lambda a, b: np.take_along_axis(a, b, 1),
            lambda a, b: a.gather(1, b), "y = GatherElements<axis=1>(a, b)"),
    Feature("scatter_add", LOOKUP, lambda n, m: [(8 * m,), ((n,), 8 * m), (n,)], _scatter_add,
            lambda a, b, c: a.scatter_add(0, b, c), 'y = ScatterElements<reduction="add">(a, b, c)'),
    Feature("scatter_rows", TABLE, lambda k, m, n: [(m, n), ((k,), m), (k, n)], _scatter_add,
            lambda a, b, c: a.index_add(0, b, c),
            _format_int_lists(axes=[1]) + 'rows = Unsqueeze(b, axes); y = ScatterND<reduction="add">(a, rows, c)'),
    Feature("histogram", VECTOR, _make_vector_shapes, lambda a: np.histogram(a, 64, (-4, 4))[0],
            lambda a: a.histc(64, -4, 4)),
    Feature("matmul", PRODUCT, lambda m, k, n: [(m, k), (k, n)], lambda a, b: a @ b, lambda a, b: a @ b,
            "y = MatMul(a, b)"),
    Feature("matmul_batched", {"b": (6, 2000), "m": (12, 24), "n": (12, 24)}, lambda b, m, n: [(b, m, n), (b, n, m)],
            lambda a, b: a @ b, lambda a, b: a @ b, "y = MatMul(a, b)"),
    Feature("gram", TALL, _make_matrix_shapes, lambda a: a.T @ a, lambda a: a.T @ a, "y = Gemm<transA=1>(a, a)"),
    Feature("matvec", MATRIX, lambda m, n: [(m, n), (n,)], lambda a, b: a @ b, lambda a, b: a @ b, "y = MatMul(a, b)"),
    Feature("conv", IMAGE, lambda b, c, h, w: [(b, c, h, w), (c, c, 3, 3)], lambda a, b: ops.conv(a, b, padding=1),
            lambda a, b: nn.conv2d(a, b, padding=1), "y = Conv<pads=[1, 1, 1, 1]>(a, b)"),
    Feature("conv_depthwise", IMAGE, lambda b, c, h, w: [(b, c, h, w), (c, 1, 5, 5)],
            lambda a, b: ops.conv(a, b, stride=2, groups=len(b)), lambda a, b: nn.conv2d(a, b, stride=2, groups=len(b)),
            "y = Conv<strides=[2, 2], group={c}>(a, b)"),
    Feature("correlate", {"n": (3000, 500_000), "m": (20, 100)}, lambda n, m: [(n,), (m,)],
            lambda a, b: np.correlate(a, b), lambda a, b: nn.conv1d(a[None], b[None, None])[0],
            _format_int_lists(axes=[0, 1])
            + "x = Unsqueeze(a, axes); w = Unsqueeze(b, axes); z = Conv(x, w); y = Squeeze(z)"),
    Feature("max_pool", IMAGE, _make_image_shapes, lambda a: ops.max_pool2d(a, 3, 2, 1),
            lambda a: nn.max_pool2d(a, 3, 2, 1),
            "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a)"),
    Feature("average_pool", IMAGE, _make_image_shapes, lambda a: ops.avg_pool2d(a, 2), lambda a: nn.avg_pool2d(a, 2),
            "y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a)"),
    Feature("attention", {"h": (2, 8), "n": (40, 700)}, lambda h, n: [(1, h, n, 64)] * 3,
            lambda a, b, c: ops.attention(a, b, c), lambda a, b, c: nn.scaled_dot_product_attention(a, b, c),
            "y = Attention(a, b, c)"),
    Feature("fft", {"m": (4, 2000)}, lambda m: [(m, 1024)], lambda a: abs(np.fft.rfft(a)),
            lambda a: torch.fft.rfft(a).abs(),
            _format_int_lists(last=[2])
            + "x = Unsqueeze(a, last); z = DFT<onesided=1>(x); y = ReduceL2<keepdims=0>(z, last)"),
    Feature("fft_any_length", SIGNALS, lambda m, n: [((m, n), "complex64")], lambda a: np.fft.fft(a),
            lambda a: torch.fft.fft(a)),
    Feature("fft2", {"b": (1, 6)}, lambda b: [((b, 240, 320), "complex64")], lambda a: np.fft.fft2(a),
            lambda a: torch.fft.fft2(a)),
    Feature("knn", {"q": (50, 1000), "n": (300, 10_000)}, lambda q, n: [(n, 3), (q, 3)],
            lambda a, b: ops.knn(a, b, 8)[1], lambda a, b: torch.cdist(b, a).topk(8, largest=False).values),
    Feature("stencil", MATRIX, _make_matrix_shapes, _laplacian, _laplacian),
    Feature("resize", IMAGE, _make_image_shapes, lambda a: a.repeat(2, 2).repeat(2, 3),
            lambda a: nn.interpolate(a, scale_factor=2),
            "s = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>(); y = Resize(a, , s)"),
    Feature("resize_linear", IMAGE, _make_image_shapes, None,
            lambda a: nn.interpolate(a, scale_factor=1.5, mode="bilinear"),
            's = Constant<value_floats=[1.0, 1.0, 1.5, 1.5]>(); y = Resize<mode="linear">(a, , s)'),
    Feature("transpose", MATRIX, _make_matrix_shapes, lambda a: a.T.copy(),
            lambda a: a.T.contiguous(), "y = Transpose(a)"),
    Feature("channels_last", IMAGE, _make_image_shapes, lambda a: a.transpose(0, 2, 3, 1).copy(),
            lambda a: a.permute(0, 2, 3, 1).contiguous(), "y = Transpose<perm=[0, 2, 3, 1]>(a)"),
    Feature("concatenate", TALL, lambda m, n: [(m, n), (m, 3)], lambda a, b: np.concatenate([a, b], 1),
            lambda a, b: torch.cat([a, b], 1), "y = Concat<axis=1>(a, b)"),
    Feature("pad", IMAGE, _make_image_shapes, lambda a: np.pad(a, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect"),
            lambda a: nn.pad(a, (2, 2, 2, 2), "reflect"),
            _format_int_lists(pads=[0, 0, 2, 2] * 2) + 'y = Pad<mode="reflect">(a, pads)'),
)}
# fmt: on
