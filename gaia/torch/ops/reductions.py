"""Reductions, scans, sorting and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import Shape, kind
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, as_axes
from gaia.graphs import normalization
from gaia.graphs.table import Translation
from gaia.torch.ops.table import as_vector, converted, translates
from gaia.torch.types import TensorMetadata


def _normalize_dims(x: Value, dim: Any) -> Shape:
    """Return `dim` as a tuple of axes. None or an empty list selects all axes."""
    return as_axes(None if dim is None or not np.size(dim) or not x.ndim else dim, x.ndim)


def _wrap_reduction(function: Callable[..., Value]) -> Translation:
    def translate_op(
        x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, expected: TensorMetadata
    ) -> Any:
        return function(converted(x, expected.dtype), _normalize_dims(x, dim), keepdims=keepdim)

    return translate_op


def _wrap_logical_reduction(function: Callable[..., Value]) -> Translation:
    return lambda x, dim=None, keepdim=False: function(
        x, () if dim == [] else _normalize_dims(x, dim), keepdims=keepdim
    )


def _wrap_cumulative(function: Callable[..., Value]) -> Translation:
    def translate_op(x: Value, dim: int, *, dtype: Any = None, expected: TensorMetadata) -> Value:
        return function(as_vector(converted(x, expected.dtype)), dim).reshape(x.shape)

    return translate_op


def _wrap_arg_reduction(function: Callable[..., Value]) -> Translation:
    return lambda x, dim=None, keepdim=False: function(x, dim if x.ndim else None, keepdims=keepdim)


def _wrap_with_indices(reduce_values: Callable[..., Value], reduce_indices: Callable[..., Value]) -> Translation:
    return lambda x, dim, keepdim=False: [
        _wrap_arg_reduction(function)(x, dim, keepdim) for function in (reduce_values, reduce_indices)
    ]


translates.add_all(
    {"sum": np.sum, "prod": np.prod, "mean": np.mean, "amax max.default": np.max, "amin min.default": np.min},
    _wrap_reduction,
)
translates.add_all({"any": np.any, "all": np.all}, _wrap_logical_reduction)
translates.add_all({"argmax": np.argmax, "argmin": np.argmin}, _wrap_arg_reduction)
translates.add_all({"max.dim": _wrap_with_indices(np.max, np.argmax), "min.dim": _wrap_with_indices(np.min, np.argmin)})
translates.add_all(
    {"cumsum": np.cumsum, "cumprod": np.cumprod, "logcumsumexp": np.logaddexp.accumulate}, _wrap_cumulative
)


@translates("logsumexp")
def logsumexp(x: Value, dim: Any, keepdim: bool = False, *, expected: TensorMetadata) -> Value:
    if kind(x.dtype) == "c":
        raise make_unsupported_error("logsumexp of complex numbers")
    return normalization.log_sum_exp(converted(x, expected.dtype), _normalize_dims(x, dim), keepdim)


@translates("var_mean.correction")
def var_mean(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> list[Value]:
    if kind(x.dtype) == "c":
        raise make_unsupported_error("the variance of complex numbers")
    mean, variance = normalization.compute_moments(x, _normalize_dims(x, dim), 1 if correction is None else correction)
    return [moment if keepdim else np.squeeze(moment, _normalize_dims(x, dim)) for moment in (variance, mean)]


translates("var.correction")(lambda *args, **options: var_mean(*args, **options)[0])


@translates("topk")
def topk(x: Value, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> list[Value]:
    return [result if x.ndim else result.reshape(()) for result in ops.top_k(as_vector(x), k, dim, largest=largest)]


@translates("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    return topk(x, as_vector(x).shape[dim], dim, descending)


_FORWARD_NORMS: Any = ("backward", "ortho", "forward")
"""NumPy's names for PyTorch's 0, 1 and 2: no scaling, by the root of the length, and by the length."""


@translates("_fft_c2c")
def fft_c2c(x: Value, dims: Sequence[int], norm: int, forward: bool) -> Value:
    if forward:
        return np.fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[norm])
    return np.fft.ifftn(x, axes=dims, norm=_FORWARD_NORMS[2 - norm])


@translates("_fft_r2c")
def fft_r2c(x: Value, dims: Sequence[int], norm: int, onesided: bool) -> Value:
    return (np.fft.rfftn if onesided else np.fft.fftn)(x, axes=dims, norm=_FORWARD_NORMS[norm])


@translates("_fft_c2r")
def fft_c2r(x: Value, dims: Sequence[int], norm: int, length: int) -> Value:
    return np.fft.irfftn(x, [*(x.shape[dim] for dim in dims[:-1]), length], dims, _FORWARD_NORMS[2 - norm])
