"""Operators on real values that C lacks or defines otherwise, in terms of simpler operators."""

from math import inf, log, pi, sqrt

import numpy as np

from gaia.dialects.elements import (
    BOOL,
    CONVERSIONS,
    F16,
    F32,
    F64,
    HALF_DTYPES,
    I32,
    I64,
    U16,
    U32,
    U64,
    DType,
    get_unsigned_dtype,
    get_value_range,
    kind,
)
from gaia.dialects.scalars.symbolic import Scalar


def identity(x: Scalar) -> Scalar:
    return x


def emit_true(x: Scalar) -> Scalar:
    return x.emit_literal(True, BOOL)


def emit_false(x: Scalar) -> Scalar:
    return x.emit_literal(False, BOOL)


def cast(x: Scalar, to: DType) -> Scalar:
    """Emits NumPy's conversion, using only the C conversions that are defined for every input."""
    if to == BOOL:
        return x.ne(0)
    if kind(x.dtype) != "f" or kind(to) == "f":
        return x.apply("convert", to=to)
    if to == U64:
        return ((x >= 2.0**63) & (x < 2.0**64)).select(x.apply("convert", to=U64), cast(x, I64).cast(U64))
    # As on x86, an out-of-range value becomes the lowest value of the destination register, and then wraps.
    register = I64 if to in (I64, U32) else I32
    lowest, _ = get_value_range(register)
    return (abs(x) < -float(lowest)).select(x.apply("convert", to=register), lowest).cast(to)


def round_to_half(x: Scalar, half: DType) -> Scalar:
    """Returns the f32 that equals `x.astype(half)`."""
    assert half in HALF_DTYPES
    single = x.cast(F32)
    if x.dtype == F64 and half == F16:
        # Rounding to odd first avoids a double-rounding error.
        bits = single.bitcast(U32)
        widened = single.cast(F64)
        truncated = (abs(widened) > abs(x)).select(bits - 1, bits)
        single = (widened.ne(x) & x.eq(x)).select(truncated | 1, bits).bitcast(F32)
    return single.apply(CONVERSIONS[half].to_bits).apply(CONVERSIONS[half].from_bits)


def to_bf16(x: Scalar) -> Scalar:
    bits = x.bitcast(U32)
    return x.ne(x).select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast(U16)


def from_bf16(bits: Scalar) -> Scalar:
    return (bits.cast(U32) << 16).bitcast(F32)


def _make_safe_divisor(y: Scalar) -> Scalar:
    """Replaces with 1 the divisors that can trap: 0, and -1 with the lowest integer as the dividend."""
    return (y.eq(0) | y.eq(-1) if kind(y.dtype) == "i" else y.eq(0)).select(1, y)


def integer_fmod(x: Scalar, y: Scalar) -> Scalar:
    return x.apply("remainder", _make_safe_divisor(y))


def _needs_floor_correction(remainder: Scalar, y: Scalar) -> Scalar:
    return remainder.ne(0) & (remainder < 0).ne(y < 0)


def integer_mod(x: Scalar, y: Scalar) -> Scalar:
    remainder = integer_fmod(x, y)
    return _needs_floor_correction(remainder, y).select(remainder + y, remainder)


def integer_floordiv(x: Scalar, y: Scalar) -> Scalar:
    quotient = x.apply("quotient", _make_safe_divisor(y))
    if kind(x.dtype) == "i":
        quotient = y.eq(-1).select(-x, quotient - _needs_floor_correction(integer_fmod(x, y), y).cast(x.dtype))
    return y.eq(0).select(0, quotient)


def float_mod(x: Scalar, y: Scalar) -> Scalar:
    remainder = x.apply("fmod", y)
    corrected = _needs_floor_correction(remainder, y).select(remainder + y, remainder)
    return remainder.eq(0).select(x.as_scalar(0).apply("copysign", y), corrected)


def float_floordiv(x: Scalar, y: Scalar) -> Scalar:
    remainder = x.apply("fmod", y)
    quotient = (x - remainder) / y - _needs_floor_correction(remainder, y).cast(x.dtype)
    floor = quotient.apply("floor")
    nearest = (quotient - floor > 0.5).select(floor + 1, floor)
    return y.eq(0).select(x / y, quotient.eq(0).select(x.as_scalar(0).apply("copysign", x / y), nearest))


def integer_pow(base: Scalar, exponent: Scalar) -> Scalar:
    """Exponentiation by squaring, which wraps on overflow."""
    result = base.as_scalar(1)
    for bit in range(8 * base.dtype.itemsize):
        result = ((exponent >> bit) & 1).ne(0).select(result * base, result)
        base = base * base
    return result


def _get_unsigned_magnitude(x: Scalar) -> Scalar:
    return abs(x).cast(get_unsigned_dtype(x.dtype))


def signed_popcount(x: Scalar) -> Scalar:
    return _get_unsigned_magnitude(x).apply("popcount")


def gcd(x: Scalar, y: Scalar) -> Scalar:
    """Euclid's algorithm with the least absolute remainder, which at least halves the divisor in each step."""
    a, b = _get_unsigned_magnitude(x), _get_unsigned_magnitude(y)
    for _ in range(8 * x.dtype.itemsize):
        remainder = integer_fmod(a, b)
        a, b = b.eq(0).select(a, b), remainder.apply("min", b - remainder)
    return a.cast(x.dtype)


def lcm(x: Scalar, y: Scalar) -> Scalar:
    quotient = _get_unsigned_magnitude(x).apply("floordiv", _get_unsigned_magnitude(gcd(x, y)))
    return (quotient * _get_unsigned_magnitude(y)).cast(x.dtype)


def _get_bits_dtype(x: Scalar) -> DType:
    return I32 if x.dtype == F32 else I64


def ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    """Multiplies by three powers of two. The largest step comes last, so only that one can round."""
    limits = np.finfo(x.dtype)
    steps = []
    for _ in range(3):
        steps.append(exponent.apply("fmax", limits.minexp).apply("fmin", limits.maxexp - 1))
        exponent = exponent - steps[-1]
    for step in reversed(steps):
        x = x * ((step.apply("convert", to=_get_bits_dtype(x)) + (limits.maxexp - 1)) << limits.nmant).bitcast(x.dtype)
    return x


def _frexp(x: Scalar) -> tuple[Scalar, Scalar]:
    limits = np.finfo(x.dtype)
    is_subnormal = abs(x) < float(limits.tiny)
    is_finite_nonzero = x.ne(0) & x.apply("isfinite")
    bits = is_subnormal.select(x * 2.0**64, x).bitcast(_get_bits_dtype(x))
    exponent = ((bits >> limits.nmant) & (2 * limits.maxexp - 1)) + limits.minexp
    mantissa = (bits - (exponent << limits.nmant)).bitcast(x.dtype)
    return is_finite_nonzero.select(mantissa, x), is_finite_nonzero.select(
        is_subnormal.select(exponent - 64, exponent).cast(I32), 0
    )


def mantissa(x: Scalar) -> Scalar:
    return _frexp(x)[0]


def exponent(x: Scalar) -> Scalar:
    return _frexp(x)[1]


def spacing(x: Scalar) -> Scalar:
    return x.apply("nextafter", (x < 0).select(x.as_scalar(-inf), inf)) - x


def sign(x: Scalar) -> Scalar:
    magnitude = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return x.ne(x).select(x, magnitude) if kind(x.dtype) == "f" else magnitude


def sigmoid(x: Scalar) -> Scalar:
    decay = (-abs(x)).apply("exp")
    return (x < 0).select(decay, 1) / (1 + decay)


def silu(x: Scalar) -> Scalar:
    return x * x.apply("sigmoid")


def gelu_logit(x: Scalar) -> Scalar:
    """Returns 2u for the tanh form of GELU: (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u."""
    return 2 * sqrt(2 / pi) * (x + 0.044715 * x * x * x)


def gelu(x: Scalar) -> Scalar:
    return x * gelu_logit(x).apply("sigmoid")


def gelu_erf(x: Scalar) -> Scalar:
    return 0.5 * x * (1 + (x * sqrt(0.5)).apply("erf"))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """CUDA's f64 function may round up, which takes the largest value to infinity. So a negligible side is dropped."""
    plain = x.apply("plain_hypot", y)
    if x.dtype != F64:
        return plain
    x, y = abs(x), abs(y)
    return (y < x * 2.0**-28).select(x, (x < y * 2.0**-28).select(y, plain))


def logaddexp(x: Scalar, y: Scalar) -> Scalar:
    return x.eq(y).select(x + log(2), x.apply("max", y) + (-abs(x - y)).apply("exp").apply("log1p"))


def logaddexp2(x: Scalar, y: Scalar) -> Scalar:
    return x.eq(y).select(x + 1, x.apply("max", y) + (-abs(x - y)).apply("exp2").apply("log1p") / log(2))


def heaviside(x: Scalar, at_zero: Scalar) -> Scalar:
    return x.ne(x).select(x, x.eq(0).select(at_zero, (x > 0).cast(x.dtype)))
