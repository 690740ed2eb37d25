"""Reordered and rescaled computations at the ends of the float range, against NumPy."""

import numpy as np
import pytest
from against_numpy import BF16, make_random_array
from scheduled import run_scheduled

import gaia
from gaia import ops
from gaia.frontend.trees import flatten

F32 = np.float32
HUGE = F32(2.0**127)
"""Twice this overflows, and sums of its multiples are exact."""


@pytest.fixture(params=[None, "sm_90a"])
def run(request, compiled_device):
    """Runs a function with the device's own schedules, or with those of an H100."""
    target = request.param
    if target and compiled_device.startswith("cuda"):
        pytest.skip("the device's own schedules are a GPU's")

    def run_function(function, *arguments):
        if target is None:
            return gaia.jit(function, device=compiled_device)(*arguments)
        return run_scheduled(function, arguments, "interpreter", target)[0]

    return run_function


def assert_matches_numpy(run, function, *arguments, rtol=1e-5):
    """Each element within `rtol` of NumPy's. Zeros, infinities and NaN must be equal."""
    with np.errstate(all="ignore"):
        expected = function(*arguments)
    actual = run(function, *arguments)
    for ours, theirs in zip(flatten(actual)[0], flatten(expected)[0], strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=0)
    return actual, expected


def make_factors(dtype, length=600):
    """Rows whose partial products leave the float range in some orders."""
    info = np.finfo(dtype)
    large = 2.0 ** (info.maxexp * 3 // 4)
    near_subnormal = 1.37 * float(info.smallest_subnormal) ** 0.5 * 4
    patterns = [
        ([], np.arange(length)),
        ([], np.arange(length)[::-1]),
        ([], [10, 0.1]),
        ([], [large, 1 / large]),
        ([1 / large], [large, large, 1 / large, 1 / large]),
        ([1 / large, -1 / large], [large]),
        ([1 / large, 1 / large, *[-1] * 40, np.inf], [1]),
        ([large, large, *[-1] * 41], [0.5]),
        ([near_subnormal, large**0.65] * 2, [1]),
        ([info.smallest_subnormal * 3, large], [1]),
        ([info.smallest_subnormal * 20], [0.9]),
        ([-0.0], [large]),
        ([np.nan], [2]),
        ([], [1.001, -0.999]),
    ]
    return np.array([np.concatenate([head, np.resize(tail, length - len(head))]) for head, tail in patterns], dtype)


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(("dtype", "axis", "length"), [(F32, 1, 600), (F32, 0, 75), (np.float64, 1, 333)])
def test_products_match_numpy(run, dtype, axis, length):
    x = np.ascontiguousarray(np.moveaxis(make_factors(dtype, length), 1, axis))
    rounding_bound = length * float(np.finfo(dtype).eps)
    actual, expected = assert_matches_numpy(
        run, lambda x: (x.prod(axis), np.nanprod(x, axis), x.cumprod(axis)), x, rtol=rounding_bound
    )
    is_zero = expected[0] == 0
    np.testing.assert_array_equal(np.signbit(actual[0])[is_zero], np.signbit(expected[0])[is_zero])


def test_short_product_overflows_as_in_numpy(run):
    x = F32([[1e30, 1e30, 1e-30, 1e-30], [1e30, 1e-30, 1e30, 1e-30], [1e-30, 1e-30, 1e30, 1e30]])
    assert_matches_numpy(run, lambda x: x.prod(1), x)


def test_split_product_matches_numpy(run):
    assert_matches_numpy(run, lambda x: x.prod(), np.arange(300_000.0).reshape(600, 500))


def test_complex_products_match_numpy(run):
    x = np.complex64([np.arange(200) * (1 + 1j), np.resize([1e30j, 1e-30], 200), np.resize([1j, -1], 200)])
    assert_matches_numpy(run, lambda x: (x.prod(1), x.cumprod(1)), x, rtol=1e-4)


def test_sum_of_running_product_stays_accurate(run):
    x = np.ones(5000, F32)
    x[0] = 0.1
    x[-1] = 0
    assert_matches_numpy(run, lambda x: x.cumprod().sum(), x, rtol=1e-6)


def test_index_from_running_product_is_not_rejected(run):
    assert_matches_numpy(
        run, lambda x, table: table[x.cumprod().astype(np.int32)], np.arange(99, dtype=F32), make_random_array(3)
    )


def make_terms(shape, dtype=F32):
    """Columns that alternate in sign, so that a sum from top to bottom stays finite. Three columns are ordinary."""
    huge = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x = np.broadcast_to(np.resize([huge, -huge], shape[0])[:, None], shape).astype(dtype, order="C")
    x[:, 0] = np.finfo(dtype).smallest_subnormal
    x[:, 1] = np.arange(shape[0])
    x[:, 2] = huge
    return x


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(("shape", "dtype"), [((301, 4), F32), ((129, 70), np.float64), ((80_001, 4), F32)])
def test_column_sums_stay_finite(run, shape, dtype):
    assert_matches_numpy(run, lambda x: (x.sum(0), x.mean(0)), make_terms(shape, dtype), rtol=1e-4)


def test_row_sums_stay_finite(run):
    """NumPy has 8 accumulators, each of which sees alternating signs here."""
    x = np.tile(np.repeat([HUGE, -HUGE], 8), (3, 64))
    x[1, -1] = 0
    x[2, 5] = np.nan
    assert_matches_numpy(run, lambda x, y: (x.sum(1), np.nansum(x, 1), (x * y).sum(1)), x, np.ones_like(x))


def test_complex_and_bf16_sums_stay_finite(run):
    x = make_terms((301, 6))[:, 3:]
    assert_matches_numpy(run, lambda z: z.sum(0), (x - 1j * x).astype(np.complex64))
    np.testing.assert_array_equal(run(lambda x: x.sum(0), x.astype(BF16)).astype(F32), x.sum(0))


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 700), 1), ((700, 40), 0), pytest.param((40_000,), 0, marks=pytest.mark.full)]
)
def test_running_sums_match_numpy(run, shape, axis):
    x = np.zeros(shape, F32)
    rows = np.moveaxis(x, axis, -1)
    rows[..., :-4] = np.resize([-HUGE, HUGE, HUGE, -HUGE], shape[axis] - 4)
    rows[..., -4:] = [1e-40, HUGE, HUGE, -HUGE]
    assert_matches_numpy(run, lambda x: x.cumsum(axis), x, rtol=0)


def test_running_sums_of_many_rows_match_numpy(run):
    x = make_random_array((40, 1024)).round()
    x[:, 7] = np.resize([-HUGE, HUGE, HUGE, -HUGE], 40)
    assert_matches_numpy(run, lambda x, y: (x.cumsum(0), y.cumsum(1)), x, x.T.copy(), rtol=0)


@pytest.mark.parametrize(("shape", "axis"), [((3, 2048), 1), ((32, 40_960), 1), ((2048, 32), 0), ((1024, 1024), 0)])
def test_centering_stays_finite(run, shape, axis):
    """On a GPU, these rows stay in the registers of a block or a cluster."""
    x = make_random_array(shape).round()
    np.moveaxis(x, axis, -1)[1] = np.resize(np.repeat([HUGE, -HUGE], 8 if axis else 1), shape[axis])
    assert_matches_numpy(run, lambda x: x - x.sum(axis, keepdims=True), x, rtol=0)


def test_initial_value_comes_first(run):
    def reduce(x, y):
        return x.sum(0, initial=-HUGE), y.prod(initial=1e-30), y.prod(1, initial=1e-30, keepdims=True)

    assert_matches_numpy(run, reduce, np.full((2, 3), HUGE), F32([[1e30, 1e30], [1e-30, 2]]))


@pytest.mark.parametrize(
    ("ufunc", "elements"),
    [(np.add, [0, -HUGE, HUGE, HUGE, -HUGE, 1e-45, 1e-45]), (np.multiply, [2, 1e-30, 1e30, 1e30, 0, 1e-30, 1e-12])],
)
def test_reduceat_stays_finite(compiled_device, ufunc, elements):
    def run(function, x):
        return gaia.jit(function, device=compiled_device)(x)

    assert_matches_numpy(run, lambda x: ufunc.reduceat(x, [0, 4, 0, 5]), F32(elements))


def test_index_from_running_sum_is_not_rejected(run):
    def gather(x, table):
        return table[(x.cumsum() / HUGE).astype(np.int32)]

    assert_matches_numpy(run, gather, np.resize([-HUGE, HUGE, HUGE, -HUGE], 200), make_random_array(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x - x.max(1, keepdims=True)).sum(1),
        lambda x: (x * x).mean(1),
        lambda x: np.maximum(x, 0).cumsum(1),
        lambda x: x.astype(np.float16).sum(1),
        lambda x: x @ x[0],
    ],
)
def test_safe_sums_and_matrix_products_get_no_guard(function):
    text = gaia.jit(function).lower(make_random_array((64, 256)), target="sm_90a").ir("opnode")
    assert text.count("opnode.fused") == 1
    assert "select" not in text


@pytest.mark.parametrize(
    ("first", "factor", "term"), [(1e38, 0.5, 0), (1e5, 0.5, 0), (0, 0.5, 1e38), (0, 2, 0), (-3e38, 1, 3e38)]
)
def test_recurrence_matches_loop(run, first, factor, term):
    def scan(factors, terms, first):
        return ops.scan(lambda h, step: (step[0] * h + step[1],) * 2, first, (factors, terms))[1]

    terms = np.zeros((300, 2), F32)
    terms[2:4] = term
    arguments = np.full_like(terms, factor), terms, np.full(2, first, F32)
    np.testing.assert_allclose(run(scan, *arguments), scan(*arguments), rtol=1e-5, atol=0)


def test_softmax_and_logaddexp_accept_extreme_values(run):
    def normalize(x):
        weights = np.exp(x - x.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True), np.logaddexp.reduce(x, 1), np.logaddexp.accumulate(x, 1)

    assert_matches_numpy(run, normalize, F32([np.resize([-3e38, 3e38], 64), np.full(64, -3e38)]))


def test_variance_and_norm_match_numpy(run):
    x = make_random_array((4, 200)) * F32([[1e17], [1e25], [1e-17], [1e-30]])
    assert_matches_numpy(run, lambda x: (x.var(1), np.linalg.norm(x, axis=1), x / F32(3e38), x / F32(1e-40)), x)


def test_pair_distances_do_not_square_coordinates(run):
    points = make_random_array((70, 3)) * F32(1e17) + F32(1e22)
    assert_matches_numpy(run, lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1), points[:40], points[40:])


@pytest.mark.parametrize("ufunc", [np.multiply, np.add])
def test_ordered_scatter_matches_numpy(compiled_device, ufunc):
    def scatter(base, indices, updates):
        result = base.copy()
        ufunc.at(result, indices, updates)
        return result

    if ufunc is np.multiply:
        base = F32([1e-30, 0, 2])
        runs = [[1e30, 1e30, 1e-30, 1e-30], [1e30] * 4, [1, 2, 3, 4]]
    else:
        base = F32([-HUGE, 0, 2])
        runs = [[HUGE, HUGE, -HUGE, -HUGE], [HUGE, -HUGE, -HUGE, HUGE], [1, 2, 3, 4]]

    def run(function, *arguments):
        return gaia.jit(function, device=compiled_device, deterministic=True)(*arguments)

    assert_matches_numpy(run, scatter, base, np.tile(np.arange(3), 4), F32(runs).T.ravel())


@pytest.mark.parametrize(("transform", "length"), [(np.fft.fft, 97), (np.fft.rfft, 64)])
def test_transforms_accept_extreme_values(run, transform, length):
    x = make_random_array((3, length), F32 if transform is np.fft.rfft else np.complex64) * F32([[1e36], [1e-36], [0]])
    x[2, 0] = 3e38 if transform is np.fft.rfft else 1e38
    expected = transform(x)
    assert np.isfinite(expected).all()
    scale = abs(expected).max(1, keepdims=True).astype(float)
    np.testing.assert_allclose(run(lambda x: transform(x), x) / scale, expected / scale, rtol=0, atol=1e-5)
