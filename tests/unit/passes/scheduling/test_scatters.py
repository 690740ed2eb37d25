"""Scatters through private bins and through buckets, against `ufunc.at`. Small whole numbers make every sum exact."""

from unittest import mock

import numpy as np
import pytest
from scheduled import run_tiles

import gaia
from gaia.passes.scheduling.gpu import scatter_buckets


def scheduled(function, arguments, device, target="sm_90a"):
    """The tiles for a GPU, and a function that runs them on the device."""
    tiles = gaia.jit(function).lower(*arguments, target=target).ir("domain")
    return tiles, lambda *given: run_tiles(tiles, given, device, target)


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def indices(count, size, seed=1, skew=1):
    """With a skew, low positions take most of the updates. Half are counted from the end."""
    generator = np.random.default_rng(seed)
    return ((generator.random(count) ** skew * size).astype(int) - size * generator.integers(0, 2, count)).astype("i4")


def merged(ufunc):
    def program(base, at, updates):
        out = base.copy()
        ufunc.at(out, at, updates)
        return out

    return program


@pytest.mark.parametrize(
    ("ufunc", "dtype", "shape", "count"),
    [
        (np.add, "float32", (50,), 300_007),
        (np.add, "float64", (300,), 200_000),
        (np.add, "complex64", (7,), 20_001),
        (np.add, "int64", (5, 33), 4001),
        (np.maximum, "float32", (9, 4), 30_000),
        (np.minimum, "int16", (11,), 20_000),
    ],
)
def test_private_bins(compiled_device, ufunc, dtype, shape, count):
    arguments = numbers(shape, dtype, 2), indices(count, shape[0]), numbers((count, *shape[1:]), dtype)
    tiles, program = scheduled(merged(ufunc), arguments, compiled_device)
    assert "domain.shared" in tiles
    np.testing.assert_array_equal(program(*arguments), merged(ufunc)(*arguments), strict=True)


def test_bins_that_get_nothing_keep_their_bits(compiled_device):
    base = np.array([-0.0, 1e-42, np.nan, -0.0, 0], np.float32)
    arguments = base, np.full(20_000, 4), np.full(20_000, 2.0**-140, np.float32)
    arguments[1][7], arguments[2][7] = 3, 0
    result = scheduled(merged(np.add), arguments, compiled_device)[1](*arguments)
    np.testing.assert_array_equal(result.view("u4"), merged(np.add)(*arguments).view("u4"))


@pytest.mark.parametrize(("bins", "limits"), [(36, (-1, 2)), (100, None), (3, (0.1, 0.7))])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_histograms_put_values_on_edges_where_numpy_does(compiled_device, bins, limits, dtype):
    def counts(x):
        return np.histogram(x, bins, limits)[0]

    x = np.random.default_rng(0).uniform(-3, 3, 60_000).astype(dtype)
    edges = np.histogram_bin_edges(x, bins, limits)[1:-1]
    x[: 2 * len(edges)] = *edges, *np.nextafter(edges, -9)
    x[-3:] = (np.nan, np.inf, limits[1]) if limits else 0
    np.testing.assert_array_equal(scheduled(counts, [x], compiled_device)[1](x), counts(x), strict=True)


@pytest.fixture
def buckets_for_small_inputs():
    with mock.patch.multiple(scatter_buckets, MIN_POINTS=1, MIN_POINTS_PER_COMPUTE_UNIT=1):
        yield


def messages(x, weights, sources, destinations):
    out = np.zeros_like(x)
    np.add.at(out, destinations, weights[:, None] * np.maximum(x[sources], 0))
    return out


@pytest.mark.usefixtures("buckets_for_small_inputs")
@pytest.mark.parametrize(("dtype", "columns", "skew"), [("float32", 64, 1), ("float32", 37, 4), ("float64", 150, 3)])
def test_buckets_of_gathered_rows(compiled_device, dtype, columns, skew):
    arguments = numbers((101, columns), dtype), numbers(1003, dtype), indices(1003, 101), indices(1003, 101, 2, skew)
    tiles, program = scheduled(messages, arguments, compiled_device)
    assert "domain.ticket" in tiles
    np.testing.assert_array_equal(program(*arguments), messages(*arguments), strict=True)


@pytest.mark.usefixtures("buckets_for_small_inputs")
@pytest.mark.parametrize(("ufunc", "dtype"), [(np.add, "int32"), (np.maximum, "float32")])
def test_buckets_of_given_rows(device, ufunc, dtype):
    arguments = numbers((20, 4, 8), dtype, 2), indices(200, 20, skew=3).reshape(8, 25), numbers((8, 25, 4, 8), dtype)
    tiles, program = scheduled(merged(ufunc), arguments, device)
    assert "domain.ticket" in tiles
    np.testing.assert_array_equal(program(*arguments), merged(ufunc)(*arguments), strict=True)


@pytest.mark.usefixtures("buckets_for_small_inputs")
@pytest.mark.parametrize("wrong", [2, 3])
def test_buckets_check_both_kinds_of_index(compiled_device, wrong):
    arguments = numbers((101, 32), "f4"), numbers(1003, "f4"), indices(1003, 101), indices(1003, 101, 2)
    arguments[wrong][-1] = 101
    with pytest.raises(IndexError, match="size 101"):
        scheduled(messages, arguments, compiled_device)[1](*arguments)


def test_bins_check_their_indices(compiled_device):
    arguments = np.zeros(5, "f4"), indices(20_001, 5), numbers(20_001, "f4")
    arguments[1][-1] = -6
    with pytest.raises(IndexError, match="size 5"):
        scheduled(merged(np.add), arguments, compiled_device)[1](*arguments)
