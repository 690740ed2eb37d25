"""Calls that NumPy rejects raise the same exception class, whether the bad value is known while tracing or later."""

import copy
import math
import warnings

import numpy as np
import pytest
from against_numpy import check_against_numpy, make_random_array
from numpy_calls import apply_in_place, assign_item
from test_numpy_functions import inputs_of

import gaia
from gaia.dialects.errors import CHECK_ERRORS, format_check_message, make_check_error
from gaia.ops import fori_loop

SAMPLES = np.array([0.5, -0.0, 2.0, 1.25])
TABLE = make_random_array((2, 3), np.float64)
NAN, INF = np.nan, np.inf

VALUE_CHECKS = {
    # The function of one array, a valid array, and invalid ones.
    "histogram_samples": (lambda x: np.histogram(x, 3), [0.0, 1, 2], [0, 1, NAN], [0, 1, INF], [1e30] * 3),
    "histogram_edges": (lambda x: np.histogram(SAMPLES, x)[0], [0.0, 1, 1, INF], [0.0, 2, 1, 3]),
    "histogram_range": (lambda x: np.histogram(SAMPLES, 1, x)[0], [1.0, 1], [2.0, 1], [0, INF], [-INF, 0], [INF, INF]),
    "digitize": (lambda x: np.digitize(SAMPLES, x), [2.0, 2, 0], [0.0, 2, 1]),
    "bincount": (lambda x: np.bincount(x, minlength=3), [0, 2, 2], [0, -1, 2]),
    "average": (lambda x: np.average(TABLE, 1, x), [1.0, -1, 2], [1.0, -1, 0]),
    "cov_fweights": (lambda x: np.cov(TABLE, fweights=x), [1.0, 0, 3], [1, 0.5, 3], [1.0, -1, 3], [0.0, 0, 0]),
    "cov_aweights": (lambda x: np.cov(TABLE, None, True, False, 2, [2, 3, 4], x), [1, 0.5, 3], [1, -0.5, 3]),
    "quantile": (lambda x: np.quantile(SAMPLES, x), [0, 0.3, 1], [0, 0.3, 1.1], [0, NAN, 1]),
    "percentile": (lambda x: np.nanpercentile(TABLE, x[0], 1), [30.0], [-1.0]),
    "choose": (lambda x: np.choose(x, [3, 4]), [1, 0], [2, 0], [-1, 0]),
    "unravel_index": (lambda x: np.unravel_index(x, (2, 3), "F"), [5, 1], [6, 1], [-1, 1]),
    "partition": (lambda x: np.partition(SAMPLES, x[0])[3], [3], [4], [-5]),
    "sorter": (lambda x: np.searchsorted(TABLE[0], 0.3, sorter=x), [1, 0, 2], [1, 3, 2], [1, -1, 2]),
    "pad": (lambda x: np.pad(np.ones(1, np.int8), 1, constant_values=x[0]), [-128], [-129]),
    "python_int_operand": (lambda x: np.ones(2, np.uint8) + x[0].item(), [255], [256], [-1]),
    "python_int_choice": (lambda x: np.where(SAMPLES > 1, x[0].item(), np.int8(1)), [127], [128]),
    "python_int_fill": (lambda x: np.full(2, x[0].item(), np.uint64), [0], [-1]),
    "element": (lambda x: assign_item(np.zeros(2, np.int8), 0, x[0]), [-128.9], [128.0], [NAN], [-INF]),
    "element_list": (lambda x: np.array([x[0], 1], np.int16), [32767], [32768]),
    "python_division": (lambda x: 1 / x[0].item(), [-4.0], [-0.0]),
    "python_divmod": (lambda x: divmod(7, x[0].item()), [-2], [0]),
    "python_power": (lambda x: x[0].item() ** x[1].item(), [INF, 2], [0.0, -1], [1e200, 2]),
    "python_round": (lambda x: round(x[0]), [2.5], [NAN], [-INF]),
    "math_sqrt": (lambda x: math.sqrt(x[0]), [NAN], [-1.0]),
    "math_log": (lambda x: math.log(x[0]), [INF], [0.0], [-1.0]),
    "math_sin": (lambda x: math.sin(x[0]), [1.0], [INF]),
    "math_exp": (lambda x: math.exp(x[0]), [INF], [1000.0]),
    "math_pow": (lambda x: math.pow(x[0], x[1]), [-2.0, 3], [0.0, -1], [-1, 0.5], [1e200, 2]),
    "python_shift": (lambda x: 1 << x[0].item(), [3], [-1]),
}

STATIC_ERRORS = [
    lambda x: np.sum(x, 5),
    lambda x: np.linalg.matrix_power(x, 2),
    lambda e: np.average(e, 1),
    lambda v: np.histogram(v, 3, (1, 0)),
    lambda v: np.histogram(v, 3, (0, INF)),
    lambda v: np.histogram(v, [1, 0])[0],
    lambda x, y: np.histogram(x, 3, weights=y.T),
    lambda i: np.bincount(i, minlength=-1),
    lambda n: np.bincount(n, minlength=9),
    lambda x, v: np.average(x, weights=v),
    lambda t: np.cov(t),
    lambda x, v: np.cov(x, aweights=v),
    lambda e: np.quantile(e, 0.5),
    lambda z: np.quantile(z, 0.5),
    lambda x: np.quantile(x, 0.5, method="unknown"),
    lambda v: np.repeat(v, -1),
    lambda v: np.pad(v, 1.5),
    lambda v: np.pad(v, 1, "unknown"),
    lambda v: np.pad(v, 1, "maximum", stat_length=0),
    lambda u: np.pad(u.view(np.int8), 1, constant_values=300),
    lambda m, u: np.where(m, 300, u),
    lambda m, u, n: np.putmask(u, m, n),
    lambda x: np.select([x], [x]),
    lambda x: np.clip(x, 0),
    lambda x: np.einsum("ii", x[:1]),
    lambda q: np.einsum("ij,ij", q, q, dtype=np.float32),
    lambda t: np.linalg.norm(t, axis=(0, 1, 2)),
    lambda x, v: np.linalg.outer(x, v),
    lambda t, x: np.tensordot(t, x),
    lambda x, v: np.stack([x, v]),
    lambda v: np.split(v, 2),
    lambda v: np.vsplit(v, 7),
    lambda x: np.gradient(x, 1, 2, 3),
    lambda v: np.gradient(v[:2], edge_order=2),
    lambda x: np.take_along_axis(x, x, 0),
    lambda x: np.sort(x, kind="unknown"),
    lambda x: np.std(x, ddof=1, correction=1),
    lambda g: np.nanmean(g, dtype=int),
]


def assert_raises_as_numpy(function, compiled, *arguments):
    with warnings.catch_warnings(action="ignore"), pytest.raises((*CHECK_ERRORS.values(), IndexError)) as expected:
        function(*copy.deepcopy(arguments))
    with pytest.raises(expected.type) as actual:
        compiled(*copy.deepcopy(arguments))
    return actual


@pytest.mark.parametrize("name", VALUE_CHECKS)
def test_invalid_value_raises_from_the_call(device, name):
    function, valid, *invalid = VALUE_CHECKS[name]
    compiled = gaia.jit(function, device=device)
    for values in invalid:
        error = assert_raises_as_numpy(function, compiled, np.array(values))
        assert error.match(r"\.py:\d+: ")
    check_against_numpy(device, function, np.array(valid))


@pytest.mark.parametrize("function", STATIC_ERRORS, ids=lambda each: f"line{each.__code__.co_firstlineno}")
def test_invalid_argument_raises_numpy_class(function):
    assert_raises_as_numpy(function, gaia.jit(function, device="interpreter"), *inputs_of(function))


def test_scalar_argument_is_checked_in_every_call(device):
    def function(x, high):
        return np.histogram(x, 2, (0, high)), np.quantile(x, high / 4)

    compiled = gaia.jit(function, device=device)
    np.testing.assert_equal(compiled(SAMPLES, 2.0), function(SAMPLES, 2.0))
    for high in (-1.0, INF, 5.0):
        with pytest.raises(ValueError, match=r"range"):
            compiled(SAMPLES, high)


def test_check_holds_at_run_time_sizes(device):
    compiled = gaia.jit(lambda x: np.average(x, weights=x), device=device, dynamic={"x": 0})
    assert compiled(np.full(5, 2.0)) == 2
    with pytest.raises(ZeroDivisionError):
        compiled(np.array([1.0, -1] * 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.histogram(x, 64, (-4, 4)),
        lambda x: np.histogram(x, [0, 1, 3]),
        lambda x: np.digitize(x, [3, 1, 0]),
        lambda x: np.average(x, weights=[1, 2, 3, 4]),
        lambda x: np.quantile(x, [0.25, 1]),
        lambda x: assign_item(np.zeros(2, np.int8), 0, x.argmax()),
        lambda x: fori_loop(0, 9, lambda i, total: total + i + 1 / (i + 1) + i // 2, x),
    ],
)
def test_decidable_check_emits_no_code(function):
    assert "opnode.require" not in gaia.jit(function).lower(SAMPLES, target="opencl-cpu").ir("opnode")


@pytest.mark.parametrize("error_class", [IndexError, *CHECK_ERRORS.values()])
def test_check_message_names_its_class(error_class):
    error = make_check_error(f"program.py:3: {format_check_message(error_class, 'the cause')}")
    assert (type(error), str(error)) == (error_class, "program.py:3: the cause")


@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum])
@pytest.mark.parametrize("values", [[-1, 9, 7, 2], [-300, 9, -200, 2], [300, 9, 200, 50], [-129, 128, 3, 1 << 40]])
def test_extreme_at_wraps_in_order(device, ufunc, values):
    check_against_numpy(
        device,
        lambda x, y: apply_in_place(lambda x: ufunc.at(x, [0, 1, 1, 0], y), x),
        np.int8([5, 5]),
        np.array(values),
    )
