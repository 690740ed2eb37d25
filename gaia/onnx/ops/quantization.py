"""Linear quantization to 8 and 16 bits, and quantized matmul and convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.dialects.elements import I32, U8, get_value_range, kind
from gaia.frontend.values import Value
from gaia.graphs.indexing import align_to_axis, index_axis
from gaia.graphs.normalization import to_compute_dtype
from gaia.graphs.table import fill_defaults
from gaia.onnx.ops.layers import conv
from gaia.onnx.ops.table import translates
from gaia.onnx.types import to_numpy_dtype


def _broadcast_parameter(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shape a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    if block_size:
        return np.repeat(parameter, block_size, axis)[index_axis(axis, slice(x.shape[axis]))]
    if parameter.size == 1:
        return parameter.reshape(())
    return align_to_axis(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _subtract_zero_point(x: Value, zero_point: Value, axis: int, block_size: int = 0) -> Value:
    return (
        x.astype(I32)
        if zero_point is None
        else x.astype(I32) - _broadcast_parameter(zero_point, x, axis, block_size).astype(I32)
    )


def _round_and_saturate(x: Value, zero_point: Any, dtype: Any) -> Value:
    if kind(dtype) not in "iu":
        raise TypeError(f"Gaia cannot quantize to {dtype}")
    return np.clip(np.rint(to_compute_dtype(x)) + zero_point, *get_value_range(dtype)).astype(dtype)


@translates("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    division_dtype = to_numpy_dtype(precision) if precision else scale.dtype
    scaled = (
        x.astype(division_dtype) / _broadcast_parameter(scale, x, axis, block_size).astype(division_dtype)
    ).astype(division_dtype)
    if zero is None:
        return _round_and_saturate(scaled, 0, to_numpy_dtype(output_dtype) if output_dtype else U8)
    return _round_and_saturate(scaled, _broadcast_parameter(zero, x, axis, block_size), zero.dtype)


@translates("DequantizeLinear")
def dequantize_linear(
    x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    factors = to_compute_dtype(_broadcast_parameter(scale, x, axis, block_size))
    result = _subtract_zero_point(x, zero, axis, block_size).astype(factors.dtype) * factors
    return result.astype(to_numpy_dtype(output_dtype) if output_dtype else scale.dtype)


@translates("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Value:
    return _subtract_zero_point(a, a_zero, -2) @ _subtract_zero_point(b, b_zero, -1)


@translates("ConvInteger")
def conv_integer(x: Value, weight: Value, x_zero: Value = None, weight_zero: Value = None, **options: Any) -> Value:
    return conv(_subtract_zero_point(x, x_zero, 1), _subtract_zero_point(weight, weight_zero, 0), **options)


@translates("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *result: Value
) -> Any:
    scale, zero = result
    factors = (
        to_compute_dtype(_broadcast_parameter(a_scale, a, -2))
        * to_compute_dtype(_broadcast_parameter(b_scale, b, -1))
        / to_compute_dtype(scale)
    )
    return _round_and_saturate(matmul_integer(a, b, a_zero, b_zero).astype(factors.dtype) * factors, zero, zero.dtype)


@translates("QLinearConv")
def qlinear_conv(x: Value, x_scale: Value, x_zero: Value, weight: Value, *rest: Value, **options: Any) -> Value:
    weight_scale, weight_zero, scale, zero, bias = fill_defaults(rest, *[None] * 5)
    sums = conv(_subtract_zero_point(x, x_zero, 1), _subtract_zero_point(weight, weight_zero, 0), bias, **options)
    factors = x_scale * _broadcast_parameter(weight_scale, sums, 1) / scale
    return _round_and_saturate(sums.astype(factors.dtype) * factors, zero, zero.dtype)
