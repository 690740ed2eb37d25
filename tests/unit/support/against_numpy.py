"""Runs a function with and without `gaia.jit`, and compares the results and the final state of the arguments."""

import copy
import warnings

import ml_dtypes
import numpy as np

import gaia
from gaia.frontend.trees import flatten

BF16 = np.dtype(ml_dtypes.bfloat16)


def make_random_array(shape, dtype=np.float32, seed=0):
    """Return standard normal floats, integers in [-9, 9] ([0, 9] if unsigned), or uniform bools."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(rng.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape), dtype)
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def assert_matches(actual, expected, roundings=16):
    """Assert equal structure, types and shapes. The tolerance is `roundings` epsilons of the largest finite value."""
    (actuals, structure), (expecteds, expected_structure) = flatten(actual), flatten(expected)
    assert structure == expected_structure
    for number, (ours, theirs) in enumerate(zip(actuals, expecteds, strict=True)):
        where = f"result {number}"
        assert type(ours) is type(theirs), where
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if theirs.dtype.kind in "fcV":
            epsilon = roundings * float(ml_dtypes.finfo(ours.dtype.type).eps)
            ours, theirs = (each.astype(np.complex128 if each.dtype.kind == "c" else float) for each in (ours, theirs))
            scale = np.max(abs(theirs), where=np.isfinite(theirs), initial=0)
            np.testing.assert_allclose(ours, theirs, epsilon, epsilon * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=where)


def check_against_numpy(device, function, *arguments, roundings=16, **keywords):
    theirs, ours = copy.deepcopy((arguments, keywords)), copy.deepcopy((arguments, keywords))
    with warnings.catch_warnings(action="ignore"):
        expected = function(*theirs[0], **theirs[1])
    actual = gaia.jit(function, device=device, strict=True)(*ours[0], **ours[1])
    assert_matches(actual, expected, roundings)
    assert_matches(ours, theirs, roundings)
    return actual
