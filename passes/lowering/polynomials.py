"""Branch-free polynomial approximations that are faster on a CPU than the OpenCL math library."""

from collections.abc import Sequence
from functools import reduce

from gaia.dialects.elements import F32
from gaia.dialects.scalars import Scalar

# Minimax fits, highest power first.
_ERF_SMALL_COEFFICIENTS = 7.853774e-05, -0.0008010169, 0.005188325, -0.026853811, 0.112835854, -0.37612626, 0.12837917
"""erf(x) / x - 1 as a polynomial in x squared, for |x| < 1."""
_ERF_LARGE_COEFFICIENTS = (
    -2.206573e-05, -1.5945179e-06, 0.0014016782, -0.005609124, -0.003628248, 0.05076392, 0.004334565, -0.41548634,
    0.6297695,
)  # fmt: skip
"""The fourth root of 1 - erf(x) as a polynomial in x - 1, for 1 <= x <= 4. Beyond that, erf rounds to 1."""


def _evaluate_polynomial(coefficients: Sequence[float], x: Scalar) -> Scalar:
    leading = x.as_scalar(coefficients[0])
    return reduce(lambda total, coefficient: total.apply("fma", x, coefficient), coefficients[1:], leading)


def _emit_erf(x: Scalar) -> Scalar:
    """Return erf(`x`), within 2 ulp."""
    magnitude = abs(x)
    root = _evaluate_polynomial(_ERF_LARGE_COEFFICIENTS, (magnitude < 4).select(magnitude, 4) - 1)
    square = root * root
    large_result = (-square).apply("fma", square, 1).apply("copysign", x)
    return (magnitude >= 1).select(
        large_result, x.apply("fma", _evaluate_polynomial(_ERF_SMALL_COEFFICIENTS, x * x), x)
    )


POLYNOMIALS = {("erf", F32): _emit_erf}
