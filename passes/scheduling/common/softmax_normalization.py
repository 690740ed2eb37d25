"""Keeps the running sum of weight x value from overflowing where its normalised value is finite.

Online softmax divides by the sum of the weights last. Until then, the weights are scaled by a power of two, which is
exact, so that they add up to at most 1.
"""

from __future__ import annotations

import numpy as np

from gaia.dialects.elements import get_unsigned_dtype
from gaia.dialects.scalars import Scalar


def count_headroom_bits(key_count: int) -> int:
    """Returns n such that `key_count` weights of at most 2^-n add up to less than 1."""
    return key_count.bit_length()


def compute_normalizer(total: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the least power of two above `total` and its reciprocal. `total` is a sum of softmax weights."""
    limits = np.finfo(total.dtype)
    biased_exponent = total.apply("max", 1).bitcast(get_unsigned_dtype(total.dtype)) >> limits.nmant
    exponents = biased_exponent + 1, 2 * (limits.maxexp - 1) - 1 - biased_exponent
    power, reciprocal = ((exponent << limits.nmant).bitcast(total.dtype) for exponent in exponents)
    return power, reciprocal


def compute_rescaling(decay: Scalar, previous_total: Scalar, total: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the factors of a step's weights and of the earlier sums, for sums that are divided by the normalizer."""
    weight_factor = compute_normalizer(total)[1]
    return weight_factor, decay * (compute_normalizer(previous_total)[0] * weight_factor)
