"""Elementwise ops, under PyTorch's promotion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import HALF_DTYPES, DType, get_compute_dtype, kind
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, broadcast
from gaia.graphs.normalization import to_compute_dtype
from gaia.graphs.table import Translation
from gaia.torch.ops.table import converted, translates
from gaia.torch.types import TensorMetadata, promote_dtypes


def _is_representable(operand: Any, dtype: DType) -> bool:
    if isinstance(operand, Tracer):
        return bool(operand.ndim) or operand.dtype == dtype
    return operand is None or float(np.array(operand).astype(dtype)) == operand


def _convert_operands(values: tuple[Any, ...], dtype: DType) -> list[Value]:
    """Convert `values` to `dtype`, or to f32 if a 16-bit `dtype` would round a scalar operand, as PyTorch does."""
    if dtype in HALF_DTYPES and not all(_is_representable(value, dtype) for value in values):
        dtype = get_compute_dtype(dtype)
    return [None if value is None else converted(value, dtype) for value in values]


def _cast_to_result_dtype(function: Callable[..., Value]) -> Translation:
    return lambda *values, expected: function(*_convert_operands(values, expected.dtype))


def _cast_to_promoted_dtype(function: Callable[..., Value]) -> Translation:
    return lambda x, y: function(*(converted(operand, promote_dtypes(x, y)) for operand in (x, y)))


def _wrap_rounding(function: Callable[[Value], Value]) -> Translation:
    return lambda x: function(x) if kind(x.dtype) == "f" else x


_NUMPY_NAMED_OPS = """acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor copysign
    cos cosh exp exp2 expm1 fmax fmin fmod gcd hypot log log10 log1p log2 maximum minimum nextafter reciprocal remainder
    sin sinh sqrt tan tanh"""

translates.add_all(
    {name: getattr(np, name.replace("bitwise_not", "invert")) for name in _NUMPY_NAMED_OPS.split()},
    _cast_to_result_dtype,
)
translates.add_all(
    {
        "mul": np.multiply,
        "prims.fma": lambda x, y, addend: x * y + addend,
        "neg": np.negative,
        "floor_divide": np.floor_divide,
        "bitwise_left_shift __lshift__": np.left_shift,
        "bitwise_right_shift __rshift__": np.right_shift,
        "erf": ops.erf,
        "relu": ops.relu,
        "rsqrt": ops.rsqrt,
        "sigmoid": ops.sigmoid,
        "silu": ops.silu,
        "clamp": lambda x, low=None, high=None: np.clip(x, low, high),
        "clamp_min": np.maximum,
        "clamp_max": np.minimum,
        "hardtanh": lambda x, low=-1, high=1: np.clip(x, low, high),
    },
    _cast_to_result_dtype,
)
translates.add_all(
    {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    _cast_to_promoted_dtype,
)
translates.add_all({"ceil": np.ceil, "floor": np.floor, "trunc": np.trunc, "round.default": np.rint}, _wrap_rounding)
translates.add_all(
    {
        **{name: getattr(np, name) for name in ("isinf", "isnan", "abs")},
        **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
        "signbit": lambda x: np.signbit(x) if kind(x.dtype) == "f" else x < 0,
        "sign": lambda x: x if kind(x.dtype) == "b" else np.where(x != x, 0, np.sign(x)),
        "round.decimals": lambda x, decimals: np.round(to_compute_dtype(x), decimals),
        "gelu": lambda x, approximate="none": ops.gelu(x, approximate),
        "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, to_compute_dtype(x) * slope),
        "_conj_physical": np.conjugate,
    }
)


def _combine_with_alpha(combine: np.ufunc, x: Any, y: Any, alpha: Any, dtype: DType) -> Value:
    if alpha == 1:
        return combine(*_convert_operands((x, y), dtype))
    x, y, alpha = (converted(operand, get_compute_dtype(dtype)) for operand in (x, y, alpha))
    return combine(x, alpha * y)


@translates("add")
def add(x: Any, y: Any, alpha: Any = 1, *, expected: TensorMetadata) -> Value:
    return _combine_with_alpha(np.add, x, y, alpha, expected.dtype)


@translates("sub")
def subtract(x: Any, y: Any, alpha: Any = 1, *, expected: TensorMetadata) -> Value:
    return _combine_with_alpha(np.subtract, x, y, alpha, expected.dtype)


@translates("div true_divide")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, expected: TensorMetadata) -> Value:
    x, y = _convert_operands((x, y), expected.dtype)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    return np.trunc(x / y) if kind(x.dtype) == "f" else (x - np.fmod(x, y)) // y


_SPECIAL_EXPONENTS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: np.square,
    3: lambda x: x * x * x,
    0.5: np.sqrt,
    -0.5: ops.rsqrt,
    -1: np.reciprocal,
    -2: lambda x: 1 / (x * x),
}
"""The exponents that PyTorch special-cases."""


@translates("pow")
def power(x: Any, y: Any, *, expected: TensorMetadata) -> Value:
    if isinstance(y, int | float) and y in _SPECIAL_EXPONENTS:
        return _SPECIAL_EXPONENTS[y](converted(x, expected.dtype))
    x, y = _convert_operands((x, y), expected.dtype)
    if kind(x.dtype) != "i":
        return x**y
    return np.where((y >= 0) | (x == 1) | (x == -1), x ** np.where(y < 0, y & 1, y), 0)


@translates("where.self")
def where(condition: Value, x: Value, y: Value, *, expected: TensorMetadata) -> Value:
    return np.where(condition, converted(x, expected.dtype), converted(y, expected.dtype))


@translates("masked_fill")
def masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return np.where(mask, converted(value, x.dtype), x)


@translates("_to_copy prims.convert_element_type")
def to_copy(x: Value, dtype: Any = None, *, expected: TensorMetadata) -> Value:
    return converted(x, expected.dtype)


@translates("copy copy_")
def copy(x: Value, source: Any, non_blocking: bool = False) -> Value:
    value = converted(source, x.dtype)
    return broadcast(value.reshape(value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


@translates("complex")
def complex_(real: Value, imaginary: Value, *, expected: TensorMetadata) -> Value:
    result = broadcast(converted(real, expected.dtype), np.broadcast_shapes(real.shape, imaginary.shape)).copy()
    result.imag = imaginary
    return result


translates("view_as_real")(lambda x: np.stack([x.real, x.imag], -1))
translates("view_as_complex")(lambda x, expected: complex_(x[..., 0], x[..., 1], expected=expected))
