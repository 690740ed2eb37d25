"""Reductions over pairs, selections and neighbour searches."""

import re
from math import prod

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scheduled import run_scheduled
from scipy.spatial import KDTree

import gaia
from gaia import ops

f32, f64 = np.float32, np.float64


def noise(*shape, dtype=f32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def lattice(*shape, dtype=f32):
    """Small whole numbers: distances are exact, and many are equal."""
    return np.random.default_rng(shape).integers(-6, 7, shape).astype(dtype)


def largest_tensor(ir):
    return max(prod(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)", ir))


def squared_distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def forces(targets, sources):
    offsets = sources - targets[:, None]
    squared = (offsets**2).sum(-1) + 0.01
    return (offsets / (squared * np.sqrt(squared))[..., None]).sum(1)


def log_density(queries, samples):
    exponents = -squared_distances(queries, samples)
    peak = exponents.max(1)
    return np.log(np.exp(exponents - peak[:, None]).sum(1)) + peak


def nearest_centre(points, centres):
    distances = squared_distances(points, centres)
    return distances.argmin(1) + distances.min(1)


REDUCTIONS = {
    "forces": (forces, (333, 3), (1001, 3)),
    "two passes": (log_density, (100, 2), (700, 2)),
    "k-means": (nearest_centre, (1000, 24), (101, 24)),
    "many coordinates": (lambda p, c: np.abs(p[:, None] - c).sum(-1).min(1), (300, 70), (301, 70)),
    "batched": (lambda a, b: np.abs(a[:, :, None] - b[:, None]).max(-1), (3, 70), (3, 50)),
    "few queries": (lambda q, p: np.exp(-squared_distances(q, p)).mean(1), (40, 2), (50_000, 2)),
    "least distances": (lambda q, p: np.sort(squared_distances(q, p))[:, :5], (70, 3), (3001, 3)),
    "top of a kernel": (lambda q, p: ops.top_k(1 / (1 + squared_distances(q, p)), 3)[0], (70, 2), (512, 2)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_matrix_of_pairs_is_never_stored(compiled_device, name):
    function, left, right = REDUCTIONS[name]
    arguments = [noise(*left), noise(*right)]
    result, tiles = run_scheduled(function, arguments, compiled_device)
    exact = function(*(x.astype(f64) for x in arguments))
    np.testing.assert_allclose(result, exact, rtol=2e-6, atol=2e-6 * np.abs(exact).max())
    assert largest_tensor(tiles) <= max(prod(left), prod(right), left[0] * right[0] // 4)


def test_recomputed_distances_are_equal_in_every_kernel(compiled_device):
    def ties(a, b):
        distances = squared_distances(a, b)
        return (distances == distances.min(0)).sum(1)

    assert run_scheduled(ties, [noise(200, 20), noise(300, 20)], compiled_device)[0].sum() == 300


def awkward_rows(shape, dtype):
    x = lattice(*shape, dtype=dtype) if np.dtype(dtype).kind != "b" else noise(*shape) > 2
    if np.dtype(dtype).kind in "iu":
        x[0], x[1, ::2] = np.iinfo(dtype).max, np.iinfo(dtype).min
    elif np.dtype(dtype).kind != "b":
        x[0, 3:], x[1, ::97], x[2, :3], x[3] = np.nan, -np.nan, (np.inf, -np.inf, -0.0), np.where(x[3] > 0, 0.0, -0.0)
    return x


ENDS = {
    "first": lambda x: np.argsort(x, stable=True)[:, :7],
    "last": lambda x: np.argsort(x, stable=True)[:, -7:],
    "backwards": lambda x: np.argsort(x, stable=True)[:, ::-1][:, 2:9:3] + 1,
    "columns": lambda x: np.argsort(x.T, 0, stable=True)[:1],
}


@pytest.mark.parametrize("dtype", [f32, f64, np.float16, np.int8, np.uint32, np.int64, np.bool_])
@pytest.mark.parametrize("name", ["first", "last"])
def test_end_of_a_sort_keeps_ties_and_nan_in_order(name, dtype):
    x = awkward_rows((5, 1003), dtype)
    np.testing.assert_array_equal(gaia.jit(ENDS[name], "interpreter")(x), ENDS[name](x))


@pytest.mark.parametrize("name", ENDS)
def test_end_of_a_sort_is_a_selection(name):
    x = awkward_rows((4, 20_011), f32)
    nodes = gaia.jit(ENDS[name]).lower(x, target="sm_90a").ir("opnode")
    np.testing.assert_array_equal(gaia.compile(nodes, "interpreter")(x), ENDS[name](x))
    assert not re.search(r"20011x(4x)?i32", nodes)


def test_top_k_of_halves_agrees_with_a_sort(device):
    x = noise(3, 5000, dtype=bfloat16)
    values, indices = gaia.jit(lambda x: ops.top_k(x, 100), device)(x)
    np.testing.assert_array_equal(indices, np.argsort(-x.astype(f32), stable=True)[:, :100])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))


def test_sort_is_whole_if_any_use_needs_more():
    def both(x, table):
        order = np.argsort(x, stable=True)
        return order[:3] + order[-3:], table[np.argsort(-x)][:3]

    x, table = noise(500), noise(500, 2)
    for result, expected in zip(gaia.jit(both, "interpreter")(x, table), both(x, table), strict=True):
        np.testing.assert_array_equal(result, expected)
    with pytest.raises(IndexError):
        gaia.jit(both, "interpreter")(np.arange(500, 0, -1, dtype=f32), table[:499])


def awkward_cloud(count, dims, dtype):
    x = lattice(count, dims, dtype=dtype)
    x[1, 0], x[2], x[3, -1], x[4, 0], x[5] = np.nan, np.inf, -np.inf, np.inf, 1000
    return x


def check_nearest(device, points, queries, k, enc):
    indices, distances = gaia.jit(lambda p, q: ops.knn(p, q, k, enc=enc), device)(points, queries)
    with np.errstate(invalid="ignore"):
        squares = squared_distances(queries.astype(f64), points.astype(f64))
    np.testing.assert_array_equal(indices, np.argsort(squares, stable=True)[:, :k])
    np.testing.assert_allclose(distances, np.sqrt(np.sort(squares)[:, :k]), rtol=np.finfo(points.dtype).eps)


@pytest.mark.parametrize("enc", [None, "native3d"])
def test_knn_breaks_ties_by_index_and_puts_nan_last(device, enc):
    check_nearest(device, awkward_cloud(150, 3, f32), awkward_cloud(70, 3, f32), 5, enc)


@pytest.mark.parametrize(
    ("count", "dims", "k", "dtype"), [(6, 1, 6, f32), (17, 2, 1, f64), (20, 3, 20, f32), (67, 5, 3, np.float16)]
)
@pytest.mark.parametrize("enc", [None, "project"])
def test_knn_at_other_sizes(count, dims, k, dtype, enc):
    check_nearest("interpreter", awkward_cloud(count, dims, dtype), awkward_cloud(33, dims, dtype), k, enc)


@pytest.mark.parametrize("enc", [None, "native3d"])
@pytest.mark.parametrize("search", [ops.frnn, ops.range_search])
def test_radius_search_gives_the_first_points_and_true_counts(device, search, enc):
    points, queries = awkward_cloud(150, 2, f32), awkward_cloud(70, 2, f32)
    indices, counts = gaia.jit(lambda p, q: search(p, q, 2, 9, enc=enc), device)(points, queries)
    with np.errstate(invalid="ignore"):
        near = np.linalg.norm(queries[:, None] - points, 2 if search is ops.frnn else np.inf, -1) <= 2
    np.testing.assert_array_equal(counts, near.sum(1))
    expected = np.where(np.arange(9) < counts[:, None], np.argsort(~near, stable=True)[:, :9], -1)
    np.testing.assert_array_equal(indices, expected)


def test_large_search_agrees_with_a_kd_tree(compiled_device):
    points, queries = noise(20_000, 3), 2 * noise(70_000, 3)
    _, distances = gaia.jit(lambda p, q: ops.knn(p, q, 4), compiled_device)(points, queries)
    np.testing.assert_allclose(distances, KDTree(points).query(queries, 4)[0], rtol=1e-6)


@pytest.mark.parametrize("dims", [3, 16])
def test_memory_is_linear_for_a_million_points_and_queries(dims):
    cloud = np.empty((1 << 20, dims), f32)
    tiles = gaia.jit(lambda p, q: ops.knn(p, q, 16)).lower(cloud, cloud, target="sm_90a").ir("domain")
    assert largest_tensor(tiles) <= 8 * 16 * len(cloud)
