"""Elementwise ops. Each result has the type of the first input, unless it is boolean."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import BOOL, kind
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value
from gaia.graphs.normalization import to_compute_dtype
from gaia.graphs.table import Translation
from gaia.onnx.ops.table import to_static_scalar, translates
from gaia.onnx.types import to_numpy_dtype

_NUMPY_NAMED_OPS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Reciprocal Sign Sin
    Sinh Sqrt Tan Tanh"""


def _preserve_dtype(function: Callable[..., Value]) -> Translation:
    return lambda x, *others, **options: function(x, *others, **options).astype(x.dtype)


def _wrap_binary(function: Callable[..., Value]) -> Translation:
    """Before opset 7, `axis` is the axis of the first input at which the second input's axes start."""

    def translate_op(x: Value, y: Value, *, broadcast: int = 0, axis: int | None = None, **options: Any) -> Value:
        if broadcast and axis is not None:
            y = y.reshape(y.shape + (1,) * (x.ndim - axis % x.ndim - y.ndim))
        result = function(x, y, **options)
        return result if result.dtype == BOOL else result.astype(x.dtype)

    return translate_op


def _div(x: Value, y: Value) -> Value:
    return x / y if kind(x.dtype) == "f" else (x - np.fmod(x, y)) // y


def _pow(x: Value, y: Value) -> Value:
    """A static exponent is passed as a Python number, so that a square becomes a multiplication."""
    if kind(x.dtype) != "f":
        return x**y
    is_number = isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim
    if is_number and float(y.item()) == 3:
        return x * x * x
    return to_compute_dtype(x) ** (float(y.item()) if is_number else y.astype(to_compute_dtype(x).dtype))


def _is_inf(x: Value, detect_negative: int, detect_positive: int) -> Value:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


def _prelu(x: Value, slope: Value, *, opset: int) -> Value:
    """Before opset 7, a vector of slopes is for the channels."""
    slope = slope.reshape(-1, *[1] * (x.ndim - 2)) if opset < 7 and slope.ndim == 1 else slope
    return np.where(x < 0, x * slope, x)


translates.add_all({name: getattr(np, name.lower()) for name in _NUMPY_NAMED_OPS.split()}, _preserve_dtype)
translates.add_all(
    {
        "Neg": np.negative,
        "Round": np.rint,
        "Not BitwiseNot": np.invert,
        "Erf": ops.erf,
        "Relu": ops.relu,
        "Sigmoid": ops.sigmoid,
        "Gelu": ops.gelu,
        "Softplus": lambda x: np.logaddexp(x, 0),
        "LeakyRelu": lambda x, alpha: np.where(x < 0, to_compute_dtype(x) * alpha, to_compute_dtype(x)),
        "Max": lambda *inputs: reduce(np.maximum, inputs),
        "Min": lambda *inputs: reduce(np.minimum, inputs),
        "Sum": lambda *inputs: reduce(np.add, inputs),
        "Mean": lambda *inputs: reduce(np.add, map(to_compute_dtype, inputs)) / len(inputs),
    },
    _preserve_dtype,
)
translates.add_all(
    {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Div": _div,
        "Pow": _pow,
        "Mod": lambda x, y, fmod: np.fmod(x, y) if fmod else x % y,
        "And BitwiseAnd": np.bitwise_and,
        "Or BitwiseOr": np.bitwise_or,
        "Xor BitwiseXor": np.bitwise_xor,
        "BitShift": lambda x, y, direction: {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y),
        "Equal": np.equal,
        "Less": np.less,
        "LessOrEqual": np.less_equal,
        "Greater": np.greater,
        "GreaterOrEqual": np.greater_equal,
    },
    _wrap_binary,
)
translates.add_all(
    {
        "IsNaN": np.isnan,
        "IsInf": _is_inf,
        "Where": np.where,
        "PRelu": _prelu,
        "Identity": lambda x: x,
        # The other attributes concern only 8-bit floats.
        "Cast": lambda x, to, saturate=1, round_mode="up": x.astype(to_numpy_dtype(to)),
        "CastLike": lambda x, like, saturate=1, round_mode="up": x.astype(like.dtype),
        "BitCast": lambda x, to: x.view(to_numpy_dtype(to)),
    }
)


@translates("Clip")
def clip(x: Value, min: Any = None, max: Any = None) -> Value:
    clamped_below = x if min is None else np.maximum(x, min)
    return (clamped_below if max is None else np.minimum(clamped_below, max)).astype(x.dtype)


@translates("Dropout")
def dropout(x: Value, ratio: Any = None, training: Any = None, *, seed: int = 0, is_test: int = 1) -> list[Value]:
    if training is not None and to_static_scalar(training) and (ratio is None or to_static_scalar(ratio)):
        raise make_unsupported_error("dropout in training, which draws random numbers")
    return [x, np.ones_like(x, BOOL)]
