"""Operators on complex values, in terms of real operators."""

from collections.abc import Callable
from math import nan

import numpy as np

from gaia.dialects.elements import BOOL, DType, get_real_dtype, kind
from gaia.dialects.scalars.symbolic import Complex, Scalar

with np.errstate(all="ignore"):
    _RECIPROCAL_OF_ZERO = complex(np.reciprocal(0j))
    """The installed NumPy's: its real part is NaN up to 2.5, and infinite from 2.6 on."""


def make_componentwise(operator: str) -> Callable[..., Scalar]:
    """Returns an expansion that applies `operator` to the real parts and to the imaginary parts."""

    def expand_operator(z: Complex, *others: Complex) -> Scalar:
        return Complex(
            z.real.apply(operator, *(other.real for other in others)),
            z.imag.apply(operator, *(other.imag for other in others)),
        )

    return expand_operator


def cast(z: Scalar, to: DType) -> Scalar:
    real, imag = (z.real, z.imag) if isinstance(z, Complex) else (z, z.as_scalar(0))
    if kind(to) == "c":
        return Complex(real.cast(get_real_dtype(to)), imag.cast(get_real_dtype(to)))
    return real.ne(0) | imag.ne(0) if to == BOOL else real.cast(to)


def select(condition: Scalar, z: Complex, w: Complex) -> Scalar:
    return Complex(condition.select(z.real, w.real), condition.select(z.imag, w.imag))


def mul(z: Complex, w: Complex) -> Scalar:
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def div(z: Complex, w: Complex) -> Scalar:
    """Smith's method, which divides by the larger part so that nothing overflows early."""
    is_real_larger = abs(w.real) >= abs(w.imag)
    large, small = is_real_larger.select(w.real, w.imag), is_real_larger.select(w.imag, w.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = is_real_larger.select(z.real + z.imag * ratio, z.real * ratio + z.imag) * scale
    imag = is_real_larger.select(z.imag - z.real * ratio, z.imag * ratio - z.real) * scale
    return w.eq(0).select(Complex(z.real / abs(w.real), z.imag / abs(w.real)), Complex(real, imag))


def eq(z: Complex, w: Complex) -> Scalar:
    return z.real.eq(w.real) & z.imag.eq(w.imag)


def make_comparison(operator: str) -> Callable[[Complex, Complex], Scalar]:
    """Returns an expansion of `operator` in NumPy's order: by real part, then by imaginary part."""

    def expand_comparison(z: Complex, w: Complex) -> Scalar:
        by_real_part = z.real.apply(operator[0] + "t", w.real) & z.imag.eq(z.imag) & w.imag.eq(w.imag)
        return by_real_part | (z.real.eq(w.real) & z.imag.apply(operator, w.imag))

    return expand_comparison


def make_any_component(operator: str) -> Callable[[Complex], Scalar]:
    return lambda z: z.real.apply(operator) | z.imag.apply(operator)


def recip(z: Complex) -> Scalar:
    is_real_larger = abs(z.real) >= abs(z.imag)
    large, small = is_real_larger.select(z.real, z.imag), is_real_larger.select(z.imag, z.real)
    ratio = small / large
    divisor = large + small * ratio
    real = z.eq(0).select(_RECIPROCAL_OF_ZERO.real, is_real_larger.select(1, ratio) / divisor)
    return Complex(real, -is_real_larger.select(ratio, 1) / divisor)


def sign(z: Complex) -> Scalar:
    """z / |z|. One infinite part alone gives the direction."""
    magnitude = abs(z)

    def compute_component(part: Scalar, other: Scalar) -> Scalar:
        at_infinity = part.apply("isinf").select(other.apply("isinf").select(nan, part.apply("sign")), 0)
        is_infinite = part.apply("isinf") | other.apply("isinf")
        return is_infinite.select(at_infinity, magnitude.eq(0).select(0, part / magnitude))

    return Complex(compute_component(z.real, z.imag), compute_component(z.imag, z.real))
