"""Reductions, scans, sorting and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaia import ops
from gaia.dialects.elements import F64, I64, Shape, get_value_range, kind
from gaia.frontend.values import Value, apply, as_array, as_axes
from gaia.graphs.indexing import index_axis
from gaia.graphs.normalization import log_sum_exp, to_compute_dtype
from gaia.graphs.table import Translation
from gaia.onnx.ops.table import to_static, to_static_scalar, translates


def _wrap_reduction(function: Callable[..., Value]) -> Translation:
    def translate_op(x: Value, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        reduced_axes = to_static(axes)
        reduced_axes = as_axes(
            (() if noop_with_empty_axes else None) if reduced_axes in (None, []) else reduced_axes, x.ndim
        )
        return function(x, reduced_axes, keepdims=bool(keepdims)).astype(x.dtype)

    return translate_op


def _add_empty_identity(function: Callable[..., Value], bound_index: int) -> Callable[..., Value]:
    """Make an empty reduction return the dtype's minimum if `bound_index` is 0, or its maximum if it is 1."""

    def reduce_axes(x: Value, axes: Shape, keepdims: bool) -> Value:
        return function(
            x, axes, keepdims=keepdims, **({} if x.size else {"initial": get_value_range(x.dtype)[bound_index]})
        )

    return reduce_axes


def _to_float(x: Value) -> Value:
    return to_compute_dtype(x) if kind(x.dtype) == "f" else x.astype(F64)


translates.add_all(
    {
        "ReduceSum": np.sum,
        "ReduceProd": np.prod,
        "ReduceMean": np.mean,
        "ReduceMax": _add_empty_identity(np.max, 0),
        "ReduceMin": _add_empty_identity(np.min, 1),
        "ReduceL1": lambda x, axes, keepdims: np.sum(abs(x), axes, keepdims=keepdims),
        "ReduceSumSquare": lambda x, axes, keepdims: np.sum(np.square(to_compute_dtype(x)), axes, keepdims=keepdims),
        "ReduceL2": lambda x, axes, keepdims: np.sqrt(np.sum(np.square(_to_float(x)), axes, keepdims=keepdims)),
        "ReduceLogSum": lambda x, axes, keepdims: np.log(np.sum(_to_float(x), axes, keepdims=keepdims)),
        "ReduceLogSumExp": lambda x, axes, keepdims: log_sum_exp(as_array(_to_float(x)), axes, keepdims),
    },
    _wrap_reduction,
)


def _wrap_arg_reduction(function: Callable[..., Value]) -> Translation:
    def translate_op(x: Value, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        indices = function(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return (x.shape[axis] - 1 - indices if select_last_index else indices).astype(I64)

    return translate_op


def _wrap_cumulative(function: Callable[..., Value]) -> Translation:
    def translate_op(x: Value, axis: Value, exclusive: int, reverse: int) -> Value:
        order = index_axis(axis := to_static_scalar(axis), slice(None, None, -1 if reverse else 1))
        result = function(x[order], axis=axis, include_initial=bool(exclusive))
        return result[index_axis(axis, slice(x.shape[axis]))][order].astype(x.dtype)

    return translate_op


translates.add_all({"ArgMax": np.argmax, "ArgMin": np.argmin}, _wrap_arg_reduction)
_CUMULATIVE_FUNCTIONS: dict[str, Any] = {"CumSum": np.cumulative_sum, "CumProd": np.cumulative_prod}
translates.add_all(_CUMULATIVE_FUNCTIONS, _wrap_cumulative)


@translates("TopK")
def top_k(x: Value, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    return ops.top_k(x, to_static_scalar(k), axis, largest=bool(largest))


def _pack_complex(x: Value) -> Value:
    """Combine the last axis of `x`, which holds a real part and optionally an imaginary part, into one value."""
    parts = as_array(to_compute_dtype(x))
    return parts[..., 0] if x.shape[-1] == 1 else apply("complex", parts[..., 0], parts[..., 1])


def _unpack_complex(x: Value, like: Value) -> Value:
    return np.stack([x.real, x.imag] if kind(x.dtype) == "c" else [x], -1).astype(like.dtype)


@translates("DFT")
def dft(x: Value, length: Any = None, axis: Any = None, *, inverse: int, onesided: int) -> Value:
    transforms: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))
    along_axis = (-2 if axis is None else to_static_scalar(axis)) % x.ndim
    return _unpack_complex(transforms[inverse][onesided](_pack_complex(x), to_static(length), along_axis), x)


@translates("STFT")
def stft(x: Value, step: Value, window: Value = None, length: Value = None, *, onesided: int) -> Value:
    frames = sliding_window_view(_pack_complex(x), len(window) if length is None else to_static_scalar(length), -1)
    frames = frames[:, :: to_static_scalar(step)] * (1 if window is None else to_compute_dtype(window))
    return _unpack_complex((np.fft.rfft if onesided else np.fft.fft)(frames), x)
