"""Every scalar operator, in every type that it takes, on special and ordinary values, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from single_ops import DTYPES, TOLERANCES, build_module, check_ops, format_argument_name, run_module, to_compute_dtype
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.elements import BF16, BOOL, F16, get_real_dtype, kind, tensor_type
from gaia.dialects.scalars import OPERATORS

UNCHECKED = {"convert", "plus", "times", "quotient", "remainder"}
"""C's own operators, which are defined only for the inputs that the others give them."""

FINITE_ONLY = {"pow", "mul", "fma"}
"""On complex values, NumPy's own results for huge and infinite operands vary with the processor."""


def samples(dtype):
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 12, 31, 32, 64, 90, -1, -2, -7, low, low + 1, high - 1, high, high // 3]
        return np.array([value for value in values if low <= value <= high], dtype)
    if kind(dtype) == "c":
        parts = np.array(
            [0, -0.0, 1, -1, 0.3, -2.5, 3, 1e-20, -1e30, 89, np.inf, -np.inf, np.nan], get_real_dtype(dtype)
        )
        return np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()
    limits = ml_dtypes.finfo(dtype)
    values = [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 7, 20, 100, limits.smallest_subnormal, limits.tiny, limits.max, np.inf]
    return np.array([np.nan, *(sign * float(value) for value in values for sign in (1, -1))], dtype)


def operands_of(name, dtype):
    """All combinations of samples."""
    values, arity = samples(dtype), OPERATORS[name].arity
    if kind(dtype) == "c" and name in FINITE_ONLY:
        values = values[abs(values) < 4]
    columns = [values[:: 1 if arity < 3 else 3]] * arity
    if name == "select":
        columns[0] = samples(BOOL)
    elif name == "ldexp":
        columns[1] = np.array([0, 1, -3, 30, -24, 140, -140, -149, 256, -1074, 2048, -60000], dtype)
    elif name == "pow" and kind(dtype) == "i":
        columns[1] = values[values >= 0]
    elif name == "pow" and kind(dtype) == "c":
        columns = [values[(abs(values) > 0.1) | (values == 0)]] * 2
    elif name == "plain_hypot" or (name == "hypot" and dtype != np.float64):
        # One rounding of error takes the largest value to infinity.
        columns = [
            np.where(abs(to_compute_dtype(values)) == ml_dtypes.finfo(dtype).max, values / dtype.type(2), values)
        ] * 2
    elif name == "nextafter" and dtype == F16:
        # Which of two equal zeros it gives depends on NumPy's version.
        columns[1] = values[values != 0]
    elif name == "recip" and kind(dtype) in "iu":
        columns = [values[values != 0]]
    elif name in ("sinpi", "cospi", "gelu", "fma") and kind(dtype) == "f":
        columns = [column[~(abs(to_compute_dtype(column)) > 100)] for column in columns]
    return [each.ravel() for each in np.meshgrid(*columns)]


def takes(name, dtype):
    dtypes = [dtype] * OPERATORS[name].arity
    try:
        OPERATORS[name].infer_result_dtype([BOOL, *dtypes[1:]] if name == "select" else dtypes)
    except VerifyException:
        return False
    return True


def assert_close(name, result, expected):
    assert result.dtype == expected.dtype, name
    if name in ("to_f16", "to_bf16"):
        # A NaN has many spellings.
        result, expected = (each.view(F16 if name == "to_f16" else BF16) for each in (result, expected))
    if kind(expected.dtype) in "biu":
        np.testing.assert_array_equal(result, expected, name)
        return
    tolerance, found, wanted = TOLERANCES[expected.dtype], to_compute_dtype(result), to_compute_dtype(expected)
    if name == "coarse_tanh":
        tolerance = 2**-11  # What its definition allows the hardware.
    floor = float(ml_dtypes.finfo(get_real_dtype(expected.dtype)).smallest_subnormal)
    if kind(expected.dtype) == "c":
        # C leaves the sign of an infinity open where the other part is NaN.
        found, wanted = (np.where(np.isnan(each), abs(each.real) + 0j, each) for each in (found, wanted))
        found, wanted = (each.view(each.real.dtype).reshape(-1, 2) for each in (found, wanted))
        floor = floor + 2 * tolerance * np.nan_to_num(abs(wanted), posinf=0).max(1, keepdims=True)
        assert np.array_equal(np.isnan(result.imag), np.isnan(expected.imag)), name
    elif name not in ("max", "min", "fmax", "fmin", "relu", "sinpi", "cospi"):
        zeros = (found == 0) & (wanted == 0)
        np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(wanted[zeros]), name)
    if name == "coarse_recip":
        floor = float(np.finfo(np.float32).tiny)  # Its definition lets the hardware flush subnormals.
    if name in ("sigmoid", "silu", "gelu", "gelu_erf", "fma", "logaddexp", "logaddexp2"):
        floor = tolerance / 4
    with np.errstate(all="ignore"):
        close = (abs(found - wanted) <= floor + tolerance * abs(wanted)) & np.isfinite(wanted)
    wrong = ~(close | (found == wanted) | (np.isnan(found) & np.isnan(wanted)))
    assert not wrong.any(), f"{name} at {np.argwhere(wrong)[:5, 0]}: {found[wrong][:5]} is not {wanted[wrong][:5]}"


NAMES = [name for name, each in OPERATORS.items() if each.result_type_rule is not None and name not in UNCHECKED]


def check_all(device, cases):
    """One program for all cases, each an operator, its operands and its stated result type."""
    lines, arrays = [], []
    for name, operands, to in cases:
        names = ", ".join(format_argument_name(len(arrays) + number) for number in range(len(operands)))
        stated = "" if to is None else f": {tensor_type(operands[0].shape, to)}"
        lines.append(f"%r{len(lines)} = opnode.elementwise {name} {names} {stated}")
        arrays += operands
    failures = []
    for (name, operands, to), result in zip(
        cases, run_module(device, build_module("\n".join(lines), *arrays), *arrays), strict=True
    ):
        try:
            assert_close(name, result, OPERATORS[name].evaluate(operands, to))
        except AssertionError as failure:
            failures.append(f"{name} to {result.dtype}: {failure}")
    assert not failures, "\n".join(failures)


ALWAYS_TESTED = ("bool", "int32", "uint8", "bfloat16", "float32", "complex64")
SAMPLED = pytest.mark.sampled(one_in=4)
SAMPLED_DTYPES = [pytest.param(dtype, marks=() if str(dtype) in ALWAYS_TESTED else SAMPLED) for dtype in DTYPES]


@pytest.mark.parametrize("dtype", SAMPLED_DTYPES, ids=str)
def test_operators(device, dtype):
    check_all(device, [(name, operands_of(name, dtype), None) for name in NAMES if takes(name, dtype)])


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(device, source):
    values, cases = samples(source), []
    for to in DTYPES:
        # NumPy leaves it to the processor what a float becomes in an integer type that cannot hold it.
        truncates = kind(source) in "fc" and kind(to) in "iu"
        fits = (
            (to_compute_dtype(values).real > (-1 if kind(to) == "u" else -128)) & (to_compute_dtype(values).real < 128)
            if truncates
            else ...
        )
        cases.append(("cast", [values[fits]], to))
        if to.itemsize == source.itemsize and {kind(source), kind(to)} <= set("iuf"):
            numbers = values[~np.isnan(to_compute_dtype(values)) & ~np.isnan(to_compute_dtype(values.view(to)))]
            cases.append(("bitcast", [numbers], to))
    check_all(device, cases)


def test_cast_to_a_half_is_kept(device):
    lines = "%h = opnode.elementwise cast %a : tensor<3xf16>\nopnode.elementwise cast %h : tensor<3xf64>"
    check_ops(device, lines, [[1.0001, 70000, 1 + 2.0**-11 + 2.0**-40]], [1, np.inf, 1 + 2.0**-10], exact=True)
