"""Scalar operators on register values in a fused node, where a 16-bit float is held as an f32."""

from collections.abc import Callable, Sequence
from math import e, log2

from gaia.dialects.elements import CONVERSIONS, F16, HALF_DTYPES, U16, DType
from gaia.dialects.scalars import Complex, Scalar, real

_SIGMOID_SCALE_LOG2 = 24
_LOG_TAIL_COEFFICIENTS = (
    -1,
    -1.1512135,
    -0.45854565,
    -0.053885014,
    0.0084730116,
    -0.0009219637,
    6.0538891e-05,
    -1.7827686e-06,
)
"""A minimax polynomial for log2 of the normal distribution's tail, with a relative error of 4e-6 up to 5.5.

Further out, 1 + erf is all rounding error in f32, and this falls to 0 a little sooner than the tail does.
"""


def _approximate_exp(x: Scalar) -> Scalar:
    return x.apply("coarse_exp")


def _approximate_div(x: Scalar, y: Scalar) -> Scalar:
    return x.apply("coarse_div", y)


def _approximate_sigmoid(x: Scalar) -> Scalar:
    """The denominator is scaled down, so that it overflows only where the result is below all subnormals."""
    power = x.apply("fma", -log2(e), -_SIGMOID_SCALE_LOG2).apply("coarse_exp2")
    return (power + 2.0**-_SIGMOID_SCALE_LOG2).apply("coarse_recip") * 2.0**-_SIGMOID_SCALE_LOG2


def _approximate_gelu_erf(x: Scalar) -> Scalar:
    magnitude = abs(x)
    logarithm = x.as_scalar(_LOG_TAIL_COEFFICIENTS[-1])
    for coefficient in _LOG_TAIL_COEFFICIENTS[-2::-1]:
        logarithm = logarithm.apply("fma", magnitude, coefficient)
    tail = logarithm.apply("coarse_exp2")
    return x * (x > 0).select(1 - tail, tail)


APPROXIMATE_FORMS: dict[str, Callable[..., Scalar]] = {
    "exp": _approximate_exp,
    "div": _approximate_div,
    "tanh": lambda x: x.apply("coarse_tanh"),
    "sigmoid": _approximate_sigmoid,
    "silu": lambda x: x * _approximate_sigmoid(x),
    "gelu": lambda x: x * _approximate_sigmoid(real.gelu_logit(x)),
    "gelu_erf": _approximate_gelu_erf,
}


def half_from_bits(bits: Scalar, half: DType) -> Scalar:
    return bits.cast(U16).apply(CONVERSIONS[half].from_bits)


def _half_to_bits(x: Scalar, half: DType) -> Scalar:
    return x.apply(CONVERSIONS[half].to_bits)


def cast_register(x: Scalar, to: DType) -> Scalar:
    """Emits `x.astype(to)`. A cast to a 16-bit float rounds, although its result stays an f32."""
    if to not in HALF_DTYPES:
        return x.cast(to)
    return real.round_to_half(x.real if isinstance(x, Complex) else x, to)


def _bitcast_register(x: Scalar, source: DType, to: DType) -> Scalar:
    bits = _half_to_bits(x, source) if source in HALF_DTYPES else x
    return half_from_bits(bits, to) if to in HALF_DTYPES else bits.bitcast(to)


def _emit_half_nextafter(x: Scalar, towards: Scalar, half: DType) -> Scalar:
    x, towards = cast_register(x, half), cast_register(towards, half)
    bits = _half_to_bits(x, half)
    neighbor = half_from_bits((x < towards).eq(x > 0).select(bits + 1, bits - 1), half)
    smallest = half_from_bits(bits.as_scalar(1), half).apply("copysign", towards)
    stepped = x.eq(towards).select(towards, x.eq(0).select(smallest, neighbor))
    return (x.ne(x) | towards.ne(towards)).select(x + towards, stepped)


def _emit_half_spacing(x: Scalar, half: DType) -> Scalar:
    x = cast_register(x, half)
    # NumPy's f16 measures towards infinity, and bf16 away from zero.
    infinity = x.as_scalar(float("inf"))
    towards = infinity if half == F16 else infinity.apply("copysign", x)
    return x.apply("isinf").select(float("nan"), _emit_half_nextafter(x, towards, half) - x)


def apply_in_registers(operator: str, operands: Sequence[Scalar], source: DType, result: DType) -> Scalar:
    """Applies `operator` to register values of the element type `source`, for a result of element type `result`."""
    first, *others = operands
    if operator in ("cast", "convert"):
        return cast_register(first, result)
    if operator == "bitcast":
        return _bitcast_register(first, source, result)
    if source in HALF_DTYPES:
        if operator in APPROXIMATE_FORMS:
            return APPROXIMATE_FORMS[operator](*operands)
        if operator == "nextafter":
            return _emit_half_nextafter(first, others[0], source)
        if operator == "spacing":
            return _emit_half_spacing(first, source)
    return first.apply(operator, *others)
