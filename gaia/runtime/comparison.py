"""Compares the results of two runs of a program, with a tolerance for rounding."""

import ml_dtypes
import numpy as np

from gaia.dialects.elements import C128, F64, Array, get_real_dtype, kind

_CHUNK_ELEMENTS = 1 << 16
"""The number of elements that are widened at a time, and the sample size for the median."""


def count_mismatches(actual: Array, expected: Array) -> int:
    """Count differing elements. Floats must agree in half of their digits, relative to the median magnitude too."""
    if kind(expected.dtype) not in "fc":
        return int(np.count_nonzero(actual != expected))
    tolerance = float(ml_dtypes.finfo(get_real_dtype(expected.dtype)).eps) ** 0.5
    wide_dtype = C128 if kind(expected.dtype) == "c" else F64
    actual = actual.reshape(-1)
    expected = expected.reshape(-1)
    sample = expected
    if expected.size > _CHUNK_ELEMENTS:
        sample = expected[np.random.default_rng(0).integers(expected.size, size=_CHUNK_ELEMENTS)]
    magnitudes = np.abs(sample.astype(wide_dtype)[np.isfinite(sample)])
    scale = float(np.median(magnitudes)) if magnitudes.size else 0.0
    mismatch_count = 0
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK_ELEMENTS):
            chunks = (array[start : start + _CHUNK_ELEMENTS].astype(wide_dtype) for array in (actual, expected))
            actual_chunk, expected_chunk = chunks
            is_close = np.isclose(actual_chunk, expected_chunk, tolerance, tolerance * scale, equal_nan=True)
            mismatch_count += int(np.count_nonzero(~is_close))
    return mismatch_count
