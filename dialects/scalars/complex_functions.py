"""Elementary functions of a complex value, with C99's branch cuts and special values, which are NumPy's too.

The inverse functions and tanh follow Kahan, "Branch Cuts for Complex Elementary Functions".
"""

from collections.abc import Callable
from math import inf, log2, nan, pi
from math import log as real_log

import numpy as np

from gaia.dialects.elements import I32
from gaia.dialects.scalars.symbolic import Complex, Scalar

ComplexFunction = Callable[[Complex], Complex]

LN2 = real_log(2)


def _select_complex(condition: Scalar, z: Complex, w: Complex) -> Complex:
    return Complex(condition.select(z.real, w.real), condition.select(z.imag, w.imag))


def _get_max_component(z: Complex) -> Scalar:
    """Returns the larger magnitude of the two parts, ignoring a NaN."""
    return abs(z.real).apply("fmax", abs(z.imag))


def _multiply_absorbing_zero(x: Scalar, y: Scalar) -> Scalar:
    """Returns x * y, except that zero times infinity or NaN is zero."""
    return ((x * y).apply("isnan") & (x.eq(0) | y.eq(0))).select(x.eq(0).select(x, y), x * y)


def _rescale_magnitude(z: Complex) -> tuple[Complex, Scalar]:
    """Returns z / 4^n and n, such that the magnitude neither overflows nor is subnormal."""
    limits = np.finfo(z.real.dtype)
    size = _get_max_component(z)
    is_large = size > float(limits.max) / 4
    is_small = size < float(limits.tiny) * 4
    factor = is_large.select(0.25, is_small.select(size.as_scalar(4.0**28), 1))
    return Complex(z.real * factor, z.imag * factor), is_large.select(1, is_small.select(size.as_scalar(-28), 0))


def sqrt(z: Complex) -> Complex:
    w, exponent = _rescale_magnitude(z)
    scaled_root = ((abs(w.real) + abs(w)) * 0.5).apply("sqrt")
    larger = scaled_root * exponent.eq(0).select(1, (exponent > 0).select(2, exponent.as_scalar(2.0**-28)))
    smaller = larger.eq(0).select(z.imag, z.imag / (2 * larger))
    root = _select_complex(
        z.real < 0, Complex(abs(smaller), larger.apply("copysign", z.imag)), Complex(larger, smaller)
    )
    return _select_complex(z.imag.apply("isinf"), Complex(z.real.as_scalar(inf), z.imag), root)


def log(z: Complex) -> Complex:
    w, exponent = _rescale_magnitude(z)
    large = _get_max_component(z)
    small = abs(z.real).apply("min", abs(z.imag))
    magnitude = abs(w)
    near_one = ((large - 1) * (large + 1) + small * small).apply("log1p") * 0.5
    real = ((magnitude > 0.7) & (magnitude < 1.7)).select(near_one, magnitude.apply("log") + exponent * (2 * LN2))
    return Complex(real, z.imag.apply("atan2", z.real))


def make_logarithm(base: float) -> ComplexFunction:
    def emit_log(z: Complex) -> Complex:
        natural = log(z)
        factor = 1 / real_log(base)
        return Complex(natural.real * factor, natural.imag * factor)

    return emit_log


def log1p(z: Complex) -> Complex:
    return log(Complex(z.real + 1, z.imag))


def _multiply_by_exp(factor: Scalar, x: Scalar, function: str) -> Scalar:
    """Returns factor * function(x) for exp, sinh or cosh. The product may be finite where function(x) overflows."""
    limit = log2(np.finfo(x.dtype).max) * LN2 - 1
    exponent, half = (x, x.as_scalar(1)) if function == "exp" else (abs(x), x.as_scalar(0.5))
    root = (exponent * 0.5).apply("exp")
    scale = half.apply("copysign", x) if function == "sinh" else half
    large = _multiply_absorbing_zero(_multiply_absorbing_zero(factor * scale, root), root)
    return (exponent > limit).select(large, _multiply_absorbing_zero(factor, x.apply(function)))


def _emit_exponential(z: Complex, real_function: str, imaginary_function: str) -> Complex:
    x, y = z.real, z.imag
    real = _multiply_by_exp(y.apply("cos"), x, real_function)
    unbounded = x.apply(real_function).apply("isinf") & x.apply("isinf") & ~y.apply("isfinite")
    return Complex(unbounded.select(inf, real), _multiply_by_exp(y.apply("sin"), x, imaginary_function))


def exp(z: Complex) -> Complex:
    undefined = z.real.apply("isfinite") & ~z.imag.apply("isfinite")
    return _select_complex(
        undefined, Complex(z.real.as_scalar(nan), z.real.as_scalar(nan)), _emit_exponential(z, "exp", "exp")
    )


def exp2(z: Complex) -> Complex:
    return exp(Complex(z.real * LN2, z.imag * LN2))


def expm1(z: Complex) -> Complex:
    x, y = z.real, z.imag
    sine = (z.imag * 0.5).apply("sin")
    return Complex(x.apply("expm1") * y.apply("cos") - 2 * sine * sine, x.apply("exp") * y.apply("sin"))


def sinh(z: Complex) -> Complex:
    return _emit_exponential(z, "sinh", "cosh")


def cosh(z: Complex) -> Complex:
    return _emit_exponential(z, "cosh", "sinh")


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tanh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    tangent = y.apply("tan")
    sine = x.apply("sinh")
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sine * sine
    near = Complex(secant_squared * x.apply("cosh") * sine / divisor, tangent / divisor)
    tail = 4 * y.apply("sin") * y.apply("cos") * (-2 * abs(x)).apply("exp")
    far = Complex(x.as_scalar(1).apply("copysign", x), y.apply("isfinite").select(tail, 0))
    result = _select_complex((abs(x) > 22) & (y.apply("isfinite") | x.apply("isinf")), far, near)
    return Complex(x.eq(0).select(x, result.real), y.eq(0).select(y, result.imag))


def _is_large(z: Complex) -> Scalar:
    """Returns whether 1 is negligible in a sum with z."""
    return _get_max_component(z) > 1 / float(np.finfo(z.real.dtype).eps)


def _compute_asin_acos_parts(z: Complex) -> tuple[Scalar, Scalar, Scalar]:
    """Returns the real parts of asin and acos, and the imaginary part of asin, which acos negates."""
    x, y = z.real, z.imag
    far = _is_large(z)
    below = sqrt(Complex(1 - x, -y))
    above = sqrt(Complex(1 + x, y))
    sine = far.select(x.apply("atan2", abs(y)), x.apply("atan2", below.real * above.real - below.imag * above.imag))
    cosine = far.select(abs(y).apply("atan2", x), 2 * below.real.apply("atan2", above.real))
    imag = far.select(log(z).real + LN2, (below.real * above.imag - below.imag * above.real).apply("asinh"))
    return x.eq(0).select(x, sine), x.eq(0).select(pi / 2, cosine), imag.apply("copysign", y)


def asin(z: Complex) -> Complex:
    sine, _, imag = _compute_asin_acos_parts(z)
    return Complex(sine, imag)


def acos(z: Complex) -> Complex:
    _, cosine, imag = _compute_asin_acos_parts(z)
    return Complex(cosine, -imag)


def acosh(z: Complex) -> Complex:
    _, cosine, imag = _compute_asin_acos_parts(z)
    return Complex(abs(imag), cosine.apply("copysign", z.imag))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    magnitude = abs(z)
    at_pole = (4 + y * y).apply("log") * 0.25 - abs(y).apply("log") * 0.5
    real = x.eq(1).select(at_pole, (4 * x / ((1 - x) * (1 - x) + y * y)).apply("log1p") * 0.25)
    near = Complex(x.eq(0).select(x, real), (2 * y).apply("atan2", (1 - x) * (1 + x) - y * y) * 0.5)
    far_real = (magnitude.apply("isinf") | x.eq(0)).select(0, x / magnitude / magnitude)
    undefined = y.ne(y) | (x.ne(x) & y.apply("isfinite"))
    result = _select_complex(
        _is_large(z), Complex(far_real, undefined.select(nan, y.as_scalar(pi / 2).apply("copysign", y))), near
    )
    return Complex(result.real.apply("copysign", z.real), result.imag)


def make_rotated_function(function: ComplexFunction) -> ComplexFunction:
    """Returns z -> -i f(iz) for an odd f, which maps a circular function to its hyperbolic counterpart and back."""

    def emit_rotated(z: Complex) -> Complex:
        result = function(Complex(z.imag, z.real))
        return Complex(result.imag, result.real)

    return emit_rotated


def power(z: Complex, w: Complex) -> Scalar:
    """Returns z ** w. As in NumPy, an integer exponent below 100 uses repeated squaring."""
    exponent = abs(w.real).cast(I32)
    product: Scalar = z.as_scalar(1)
    square: Scalar = z
    for bit in range(7):
        is_lowest_set_bit = (exponent & (1 << bit) - 1).eq(0)
        product = (exponent & 1 << bit).ne(0).select(is_lowest_set_bit.select(square, product * square), product)
        square = square * square
    is_small_integer = w.imag.eq(0) & (abs(w.real) < 100) & w.real.eq(w.real.apply("trunc"))
    result = is_small_integer.select((w.real < 0).select(1 / product, product), (w * log(z)).apply("exp"))
    return w.eq(0).select(1, z.eq(0).select((w.real > 0).select(0, z.as_scalar(complex(nan, nan))), result))
