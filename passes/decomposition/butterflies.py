"""FFT butterflies as straight-line code, with every multiplication folded into an fma."""

from collections.abc import Sequence
from math import cos, pi, sin, tan

from gaia.dialects.scalars import Complex, Scalar

RADIX_PRIMES = (31, 29, 23, 19, 17, 13, 11, 7, 5, 3, 2)
"""The primes that have a butterfly, largest first."""


def multiply_complex(z: Scalar, w: Scalar) -> Scalar:
    assert isinstance(z, Complex)
    assert isinstance(w, Complex)
    # Intel's OpenCL driver treats a negation that is live across a barrier as uniform, so no part of `w` is negated.
    return Complex((-z.imag).apply("fma", w.imag, z.real * w.real), z.real.apply("fma", w.imag, z.imag * w.real))


def _add_scaled(z: Scalar, factor: float, w: Scalar) -> Scalar:
    """Return z + factor w, for a real `factor`."""
    assert isinstance(z, Complex)
    assert isinstance(w, Complex)
    if abs(factor) == 1:
        return z + w if factor > 0 else z - w
    return Complex(w.real.apply("fma", factor, z.real), w.imag.apply("fma", factor, z.imag))


def multiply_by_i_power(z: Scalar, quarter_turns: int) -> Scalar:
    assert isinstance(z, Complex)
    if quarter_turns % 2:
        return Complex(-z.imag, z.real) if quarter_turns % 4 == 1 else Complex(z.imag, -z.real)
    return -z if quarter_turns % 4 else z


def _apply_twiddle(z: Scalar, power: int, order: int) -> tuple[float, Scalar]:
    """Return z exp(2 pi i power / order) as a real factor and a value. The next fma absorbs the factor."""
    quarter_turns = round(4 * power / order)
    z = multiply_by_i_power(z, quarter_turns)
    angle = pi * (4 * power - quarter_turns * order) / (2 * order)
    return (cos(angle), _add_scaled(z, tan(angle), multiply_by_i_power(z, 1))) if angle else (1, z)


def _scale_complex(factor: float, z: Scalar) -> Scalar:
    assert isinstance(z, Complex)
    return z if factor == 1 else Complex(z.real * factor, z.imag * factor)


def emit_butterfly(x: Sequence[Scalar], sign: int) -> list[Scalar]:
    """Element k of the result is the sum of x[j] exp(sign 2 pi i j k / length)."""
    length = len(x)
    if length == 1:
        return list(x)
    prime = min(radix for radix in RADIX_PRIMES if length % radix == 0)
    subtransforms = [emit_butterfly(x[leg::prime], sign) for leg in range(prime)]
    columns = []
    for k in range(length // prime):
        twiddled = [_apply_twiddle(bins[k], sign * k * leg, length) for leg, bins in enumerate(subtransforms)]
        if prime == 2:
            (_, even), (factor, odd) = twiddled
            columns.append([_add_scaled(even, factor, odd), _add_scaled(even, -factor, odd)])
        else:
            columns.append(_emit_odd_butterfly([_scale_complex(factor, z) for factor, z in twiddled], sign))
    return [column[leg] for leg in range(prime) for column in columns]


def _emit_odd_butterfly(x: Sequence[Scalar], sign: int) -> list[Scalar]:
    """Outputs k and -k share their cosine terms, and differ in the sign of their sine terms."""
    length = len(x)
    pairs = range(1, length // 2 + 1)
    sums = {j: x[j] + x[-j] for j in pairs}
    differences = {j: x[j] - x[-j] for j in pairs}
    result = [sum(sums.values(), x[0])] * length
    for k in pairs:
        cosine_sum = x[0]
        sine_sum = _scale_complex(sin(2 * pi * k / length), differences[1])
        for j in pairs:
            angle = 2 * pi * (j * k % length) / length
            cosine_sum = _add_scaled(cosine_sum, cos(angle), sums[j])
            if j > 1:
                sine_sum = _add_scaled(sine_sum, sin(angle), differences[j])
        result[k] = cosine_sum + multiply_by_i_power(sine_sum, sign)
        result[-k] = cosine_sum - multiply_by_i_power(sine_sum, sign)
    return result
